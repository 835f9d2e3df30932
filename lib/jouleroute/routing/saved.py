"""A router on disk: its router.json or an export's config.json, and the files that they list.

Reading either needs no PyTorch.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from jouleroute import files
from jouleroute.backbones.sources import ModelSpec
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate
from jouleroute.files import (
    content_hash,
    file_hash,
    files_in,
    read_json,
    require_format,
    write_json,
)
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing.guarantee import Guarantee

FORMAT, EXPORT_FORMAT = 4, 3
ROUTER, HEADS, LEXICAL = "router.json", "heads.safetensors", "lexical.safetensors"
RECOMMENDED = "router-recommended"  # where earlier releases saved a rival that they recommended
EXPORTED = "exported"  # in a run folder: the routers that were exported, which no run replaces
REFERENCE = "reference"  # the subfolder for the router that a rival is counted against
EXPORT, GRAPH, TOKENIZER, README = "config.json", "model.onnx", "tokenizer.json", "README.md"
T = TypeVar("T")
_SEALED_SPEC = ("adapter", "prompt", "max_tokens")
_FORMAT_1_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "config.json")


@dataclass(frozen=True)
class Description:
    """`model` is None for an earlier release's TF-IDF, and `pairs` where any text will do."""

    model: ModelSpec | None
    fingerprint: str | None
    classes: list[str]
    gate: Gate
    guarantee: Guarantee | None
    pairs: bool | None
    columns: dict[str, Any] | None = None
    trained_on: TrainedOn | None = None  # None before format 4


def write(folder: Path, description: Description) -> None:
    """Write router.json beside the files that are already in `folder`."""
    if type(description.gate) is not Gate:
        raise JouleRouteError(
            f"A router with the gate {type(description.gate).__name__} cannot be saved: a file "
            "holds only a Gate's kind and numbers, so it would route differently once loaded."
        )
    content = asdict(replace(description, trained_on=None))
    if description.trained_on is not None:
        content["trained_on"] = description.trained_on.stored()
    seal(folder / ROUTER, {"format": FORMAT, **content})


def read(folder: Path) -> Description:
    """Refuses a router whose description or files are not as they were saved."""
    path = folder / ROUTER
    if not path.exists():
        raise JouleRouteError(f"{folder} is not a router: a run saves one in RUN/router.")
    stored = read_json(path)
    require_format(stored, FORMAT, path)
    with refusing_damage(path):
        if stored["format"] == 1:
            _require_files(folder, {HEADS: stored["heads_sha256"]})
        else:
            require_sealed(path, stored)
        return Description(
            ModelSpec.from_json(stored["model"]) if stored["model"] else None,
            stored["fingerprint"],
            list(stored["classes"]),
            Gate(**stored["gate"]),
            Guarantee.from_json(stored["guarantee"]) if stored["guarantee"] else None,
            stored.get("pairs", False),
            stored.get("columns"),
            TrainedOn.parse(stored["trained_on"], str(path)) if stored.get("trained_on") else None,
        )


@dataclass(frozen=True)
class Export:
    """What an export's config.json holds. `router` is the way back to the one it was made from."""

    classes: list[str]
    gate: Gate
    guarantee: Guarantee | None
    pairs: bool
    arithmetic: str
    layers: tuple[int, ...]
    router: str | None  # a path from the export's folder
    router_sha256: str | None  # of its router.json
    columns: dict[str, Any] | None = None
    max_error: float | None = None  # with one, the graph has the output `answered`

    @property
    def certificate(self) -> dict[str, Any] | None:
        held = self.guarantee
        return held.summary(self.gate, self.arithmetic, self.max_error) if held else None


@dataclass(frozen=True)
class Home:
    """What a router's place in a run folder says of it. Elsewhere, it says nothing."""

    copies: Path | None = None  # where an exported router is kept, since a new run replaces it
    stands_in: bool = False  # whether it was recommended in place of a larger model
    reference: Path | None = None  # that model's router, for one that was saved with no counts


def home(folder: Path) -> Home:
    stands_in = folder.name.startswith(RECOMMENDED)
    with suppress(JouleRouteError, OSError):
        if "stages" in read_json(folder.parent / "manifest.json"):
            return Home(folder.parent / EXPORTED, stands_in, folder.parent / "router")
    return Home(stands_in=stands_in)


def is_export(folder: Path) -> bool:
    return (folder / GRAPH).exists() and not (folder / ROUTER).exists()


def read_whole(folder: Path, read: Callable[[], T]) -> T:
    """What `read` makes of the folder, tried again if the folder is replaced meanwhile."""
    while True:
        version, stirring = _version(folder), _stirring(folder)
        try:
            result = read()
        except (JouleRouteError, OSError):
            # A switch moves each file more than once, and a reader may miss it as it moves.
            if (version, stirring) == (_version(folder), _stirring(folder)):
                raise
        else:
            if version == _version(folder):
                return result


def _version(folder: Path) -> list[tuple[int, int]]:
    """Changes whenever the router or the export is replaced, even by an equal one."""
    found = []
    for name in (ROUTER, EXPORT):
        with suppress(OSError):
            status = (folder / name).stat()
            found.append((status.st_ino, status.st_mtime_ns))
    return found


def _stirring(folder: Path) -> list[int]:
    """Changes whenever a file is put into the folder or its subfolders, or taken out."""
    changed = []
    for place, _, _ in os.walk(folder):
        with suppress(OSError):
            changed.append(os.stat(place).st_mtime_ns)
    return changed


def write_export(folder: Path, export: Export) -> None:
    """The first keys are for whoever serves the graph; `jouleroute` is for this package."""
    gate = export.gate
    content = {
        "format": EXPORT_FORMAT,
        "id2label": dict(enumerate(export.classes)),
        "precision": export.arithmetic.partition("-")[0],
        "gate": gate.kind,
        "threshold": gate.threshold,
        "certificate": export.certificate,
        "columns": export.columns and export.columns["text"],
        "jouleroute": asdict(export),
    }
    seal(folder / EXPORT, content | {"certified": content["certificate"] is not None})


def read_export(folder: Path) -> Export:
    stored = read_json(path := folder / EXPORT)
    require_format(stored, EXPORT_FORMAT, path)
    with refusing_damage(path):
        require_sealed(path, stored)
        own = stored["jouleroute"]
        guarantee = Guarantee.from_json(own["guarantee"]) if own["guarantee"] else None
        return Export(**own | {"gate": Gate(**own["gate"]), "guarantee": guarantee})


def seal(path: Path, content: dict[str, Any]) -> None:
    """Write `content` with the hash of every file in its folder, and a checksum of the whole."""
    hashes = {name: file_hash(path.parent / name) for name in files_in(path.parent)}
    write_json(path, content | {"files": hashes})
    written = read_json(path)  # as a reader will see it: tuples as lists, and no NumPy types
    write_json(path, written | {"checksum": _checksum(written)})


def require_sealed(path: Path, stored: dict[str, Any]) -> None:
    if stored["checksum"] != _checksum(stored):
        raise JouleRouteError(
            f"{path} was edited or is damaged, so its classes and certificate cannot be trusted. "
            "Restore it. To change a router, load it, set its threshold or classes, and save it."
        )
    _require_files(path.parent, stored["files"])


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise JouleRouteError(f"{path} is damaged: {error!r}") from None


@contextmanager
def replacing(folder: Path, index: str) -> Iterator[Path]:
    """Yield a scratch folder whose files, once all are written, replace those that `index` lists.

    Any other file in `folder` stays, and one that is in the way is a refusal. At every moment,
    `folder` holds the old result or the new one, whole.
    """
    owned_files(folder, index)  # refuses a file before anything is written
    with files.replacing(folder) as (new, removed):
        yield new
        require_room(folder, index, files_in(new))
        removed += owned_files(folder, index)


def require_room(folder: Path, index: str, names: list[str]) -> None:
    """Refuse a folder where writing `names` would overwrite what an earlier save did not write."""
    owned, other_kind = owned_files(folder, index), GRAPH if index == ROUTER else ROUTER
    for name in [*names, other_kind]:
        path = folder / name
        if os.path.lexists(path) and name not in owned and not files.is_switching(path):
            kind = "a router" if index == ROUTER else "an export"
            raise JouleRouteError(
                f"{path} is in the way, and is not as we wrote it for {kind}. Move it away, or "
                "choose another folder."
            )


def owned_files(folder: Path, index: str) -> list[str]:
    """The files that an earlier save left in `folder`; none if `index` is not one of ours."""
    if folder.exists() and not folder.is_dir():
        raise JouleRouteError(f"{folder} is a file, not a folder.")
    try:
        stored = read_json(folder / index)
        if "heads_sha256" in stored:
            adapter = _FORMAT_1_ADAPTER if stored["model"]["adapter"] else ()
            listed = {HEADS, *(f"adapter/{name}" for name in adapter)}
        else:
            listed = set(stored["files"]) if stored["checksum"] else set()
    except (JouleRouteError, KeyError, TypeError):
        return []
    readme = folder / README
    if README in listed and readme.exists() and file_hash(readme) != stored["files"][README]:
        listed.remove(README)  # someone has reworded it, so it is theirs
    # Only what is really inside the folder, whatever paths the list holds.
    return [name for name in files_in(folder) if name in listed or name == index]


def _require_files(folder: Path, hashes: dict[str, str]) -> None:
    for name, digest in hashes.items():
        # An export's README is for people, who may well reword it.
        if name != README and (not (folder / name).is_file() or file_hash(folder / name) != digest):
            raise JouleRouteError(f"{folder / name} is missing or damaged.")


def _checksum(stored: dict[str, Any]) -> str:
    content = {key: value for key, value in stored.items() if key != "checksum"}
    if model := content.get("model"):
        # Where the backbone is may change, since the fingerprint says what it is.
        content["model"] = [getattr(ModelSpec(**model), key) for key in _SEALED_SPEC]
    return content_hash(content)
