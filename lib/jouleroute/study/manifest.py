"""A run folder's manifest: its format, and reading it whichever release wrote it."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.files import content_hash, read_json, require_format
from jouleroute.study import upgrade
from jouleroute.study.settings import Settings

FORMAT = 2
NAME = "manifest.json"
REPORT_FILES = ("index.html", "index.pdf", "notebooks.html")
Manifest = dict[str, Any]
_SECTIONS = ("settings", "models", "data", "stages", "report")
_ENTRY = {"settings": dict, "inputs": dict, "files": dict, "products": list, "product_files": dict}


def empty() -> Manifest:
    return {"format": FORMAT, "reason": None, "models": {}, "data": {}, "stages": {}, "report": {}}


def new_entry(settings: dict[str, Any], inputs: dict[str, str | None]) -> dict[str, Any]:
    """A stage that has begun. Files map to their SHA-256, or to None until they are written."""
    blank = {name: kind() for name, kind in _ENTRY.items()}
    return blank | {"settings": settings, "inputs": inputs, "identity": None, "context": None}


def identity(entry: dict[str, Any]) -> str:
    """What later stages record of this one, so that they notice when it changes."""
    return content_hash([entry[key] for key in ("settings", "inputs", "files")])


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.exists():
        raise JouleRouteError(f"{folder} is not a run folder: it has no {NAME}.")
    manifest = read_json(path)
    require_format(manifest, FORMAT, path)
    try:
        _check(upgrade.manifest(manifest, folder))
    except KeyError as error:
        raise JouleRouteError(f"{path} is damaged: it has no {error}.") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise JouleRouteError(f"{path} is damaged: {error}.") from None
    return manifest


def _check(manifest: Manifest) -> None:
    shapes: list[tuple[Any, Any]] = [
        (manifest, dict.fromkeys(_SECTIONS, dict) | {"reason": object})
    ]
    shapes += [(entry, _ENTRY | {"identity": object}) for entry in manifest["stages"].values()]
    for part, shape in shapes:
        for key, kind in shape.items():
            if not isinstance(part[key], kind):
                raise TypeError(f"its {key} is not a {kind.__name__}")
    if unknown := set(manifest["settings"]) - {field.name for field in fields(Settings)}:
        raise ValueError(f"there is no setting {unknown.pop()!r}")
    Settings(**manifest["settings"])
    # A manifest may have come from someone else, and it names what gets copied and deleted.
    products = [name for entry in manifest["stages"].values() for name in entry["products"]]
    for file in map(Path, [*listed(manifest), *products]):
        if file.is_absolute() or ".." in file.parts or not file.parts:
            raise ValueError(f"it names {file}, which is outside the run")


def listed(manifest: Manifest) -> dict[str, str | None]:
    """Every file that the run wrote, with its hash if it has one."""
    files = dict(manifest["report"])
    for entry in manifest["stages"].values():
        files |= entry["files"] | entry["product_files"]
    return files
