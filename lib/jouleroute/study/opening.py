"""Which settings a run has, and which folder it goes to."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.files import BUNDLED, content_hash
from jouleroute.study import inputs, manifest
from jouleroute.study import settings as studies
from jouleroute.study.folder import DRAFT
from jouleroute.study.manifest import Manifest, stored
from jouleroute.study.settings import ANALYSIS, Settings


def begun(folder: str | Path | None) -> Manifest | None:
    """The folder's manifest or, if its first run stopped before any result, its draft's."""
    return stored(folder) or stored(folder and Path(folder, DRAFT))


def settle(
    study: str | None, folder: str | Path | None, changes: Mapping[str, Any], keep_settings: bool
) -> tuple[Path, Settings, str | None]:
    """The folder, the settings, and why this study. With `keep_settings`, a folder's own stay."""
    reason, earlier = None, begun(folder)
    if study:
        settings = studies.load(study)
    elif changes.get("data") and not (earlier and keep_settings and earlier["settings"]["data"]):
        settings = studies.for_data(str(changes["data"]))
    elif earlier:
        settings, keep_settings = Settings(**earlier["settings"]), True
    else:
        settings, reason = inputs.first_available()
        print(reason, file=sys.stderr)
    if changes.get("data") and not settings.own_data:
        raise JouleRouteError(f"The study {settings.study} has its own data. Name no study.")
    # Two files of one name would otherwise share a folder, and the second replace the first.
    # A run that starts from another's model must not replace that model either.
    origins = _origins(settings.changed(changes))
    folder = folder or first_free(
        runs_folder() / settings.study,
        lambda other: _origins(Settings(**other["settings"])) == origins,
    )
    earlier = begun(folder)
    if keep_settings and earlier and earlier["settings"]["study"] == settings.study:
        settings, reason = Settings(**earlier["settings"]), reason or earlier["reason"]
    return Path(folder), settings.changed(changes), reason


def _origins(settings: Settings) -> list[str | None]:
    """The data, and those of the models that lie in a run folder."""
    paths = [path for path in map(Path, settings.models()) if path.is_absolute()]
    of_runs = [p for p in paths if any((above / manifest.NAME).exists() for above in p.parents)]
    return [settings.data, *map(str, of_runs)]


def settle_on_evidence(
    evidence: Path,
    study: str | None,
    folder: str | Path | None,
    changes: Mapping[str, Any],
    keep_settings: bool,
) -> tuple[Path, Settings, str | None]:
    """As `settle`, for a run that reads another's measurements and takes none of its own."""
    source = manifest.read(evidence)
    measured = Settings(**source["settings"])
    wanted = asdict(measured.changed(changes)) | {"study": Path(study or measured.study).stem}
    for name, value in asdict(measured).items():
        if wanted[name] != value and name not in ANALYSIS:
            raise JouleRouteError(
                f"Changing {name} needs a new measurement, and this run reads the evidence in "
                f"{evidence}. There, only {', '.join(ANALYSIS)} can change. To measure, name a "
                "study and no evidence."
            )
    folder = Path(folder or runs_folder() / f"{measured.study}-evidence").expanduser()
    earlier = stored(folder)
    if folder.resolve() == evidence.resolve() or (
        earlier and not all("borrowed" in entry for entry in earlier["stages"].values())
    ):
        raise JouleRouteError(f"{folder} holds measurements of its own. Give another folder.")
    kept = {name: earlier["settings"].get(name) for name in ANALYSIS} if earlier else {}
    return folder, measured.changed((kept if keep_settings else {}) | dict(changes)), None


def settle_from(earlier: Path, settings: Settings, out: str | Path | None) -> tuple[Path, str]:
    """The folder for `--from`, which is empty or holds what the same command began, and its key."""
    key = content_hash([str(earlier.resolve()), asdict(settings)])
    folder = Path(out or first_free(earlier.resolve(), lambda other: other.get("branch") == key))
    folder = folder.expanduser()
    other = begun(folder)
    if other.get("branch") != key if other else any(folder.glob("[!.]*")):
        raise JouleRouteError(f"--from starts a new run folder, and {folder} is not empty.")
    return folder, key


def first_free(base: Path, is_this_run: Callable[[Manifest], bool]) -> Path:
    """BASE, BASE-2 and so on: the first that holds no run, or holds this one."""
    folders = (base if number == 1 else Path(f"{base}-{number}") for number in count(1))
    return next(path for path in folders if not (other := begun(path)) or is_this_run(other))


def runs_folder() -> Path:
    # Jupyter starts a kernel in its notebook's folder; the command starts at the top.
    inside_notebooks = Path.cwd().is_relative_to((BUNDLED / "notebooks").resolve())
    return BUNDLED / "runs" if inside_notebooks else Path("runs")
