"""Download models, data sets and pinned files, and say plainly why one cannot be had.

The Hub's clients wait without limit for a server that never answers, and retry a refused
connection many times. So each download starts with one quick request to its host.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jouleroute.errors import JouleRouteError

PATIENCE_SECONDS = 6.0
REMEMBER_SECONDS = 30.0  # A study asks for many things, and should wait for a dead host only once.
_OUTAGES: dict[str, tuple[float, str]] = {}  # by host: until when it counts as down, and why


def outage(url: str) -> str | None:
    """Why the host of `url` cannot be reached, or None if it gives any answer at all."""
    from huggingface_hub import get_session

    host = urlsplit(url).netloc
    if host not in _OUTAGES or time.monotonic() > _OUTAGES[host][0]:
        try:
            get_session().head(url, timeout=PATIENCE_SECONDS, follow_redirects=False)
            return None
        except Exception as error:  # The client's package, and so its classes, vary by release.
            _OUTAGES[host] = time.monotonic() + REMEMBER_SECONDS, _cause(error)
    return f"it cannot be reached ({_OUTAGES[host][1]})"


def model_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder in the Hub's cache with those of the model's top-level files that match."""
    from huggingface_hub import constants, snapshot_download

    if not (why := outage(f"{constants.ENDPOINT}/{name}/resolve/{revision or 'main'}/config.json")):
        try:
            wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": "*/*"}
            return Path(snapshot_download(name, revision=revision, **wanted))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            why = _failure(error)
    raise JouleRouteError(
        f"The model {name} is not a folder or in the Hugging Face cache, and on the Hub {why}. "
        "Check the name, or download it and give its folder."
    )


def dataset(name: str, advice: str, **options: Any) -> Any:
    """The `DatasetDict` of `owner/name` or `owner/name:config`.

    Without the Hub, the cache gives its latest copy whatever the `revision`. So callers that pin
    a revision also check a hash.
    """
    import datasets
    from huggingface_hub import constants

    repository, _, config = name.partition(":")
    why = outage(f"{constants.ENDPOINT}/api/datasets/{repository}")
    try:
        with _offline(bool(why)):
            return datasets.load_dataset(repository, config or None, **options)
    except Exception as error:  # datasets, its HTTP client and Arrow share no base class.
        if why:
            why += ", and the cache holds no usable copy"
        elif status := _status(error):
            why = f"it answers HTTP {status} ({_cause(error)})"
        else:
            why = _cause(error)
        raise JouleRouteError(f"Cannot get {name} from the Hub: {why}. {advice}") from None


def pinned_file(url: str, sha256: str, path: Path, advice: str) -> None:
    """Download `url` to `path`, if what it serves has this hash."""
    import pooch

    if not (why := outage(url)):
        files = pooch.create(
            path.parent, "", registry={path.name: sha256}, urls={path.name: url}, retry_if_failed=2
        )
        try:
            files.fetch(path.name, downloader=pooch.HTTPDownloader(timeout=PATIENCE_SECONDS))
            return
        except (OSError, ValueError) as error:  # requests' errors, and a hash that differs
            why = _failure(error)
    raise JouleRouteError(f"Cannot get {path.name} from {urlsplit(url).netloc}: {why}. {advice}")


@contextmanager
def _offline(wanted: bool) -> Iterator[None]:
    """Both libraries read HF_HUB_OFFLINE on import, so setting the variable would be too late."""
    from datasets import config
    from huggingface_hub import constants

    before = config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    if wanted:
        config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before


def _failure(error: Exception) -> str:
    status = _status(error)
    return f"it answers HTTP {status}" if status else f"the download failed ({_cause(error)})"


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. The clients wrap it in errors of their own."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return (
        _status(error.__context__ or error.__cause__) if response is None else response.status_code
    )


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
