"""A run folder's manifest: what each stage wrote, which code wrote it, and whether it holds."""

import platform
import subprocess
from copy import deepcopy
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.files import BUNDLED, PACKAGE, content_hash, file_hash, read_json, require_format
from jouleroute.study import upgrade
from jouleroute.study.settings import Settings
from jouleroute.study.stages import reads

FORMAT = 2
NAME = "manifest.json"
REPORT_FILES = ("index.html", "index.pdf", "notebooks.html")
PACKAGES = (
    *("jouleroute", "torch", "transformers", "tokenizers", "peft", "datasets"),
    *("numpy", "scipy", "scikit-learn", "pandas", "papermill"),
)
Manifest = dict[str, Any]
_SECTIONS = ("settings", "models", "data", "stages", "report")
_ENTRY = {"settings": dict, "inputs": dict, "files": dict, "products": list, "product_files": dict}


def empty() -> Manifest:
    return {"format": FORMAT, "reason": None, "models": {}, "data": {}, "stages": {}, "report": {}}


def new_entry(settings: dict[str, Any], inputs: dict[str, str | None]) -> dict[str, Any]:
    """A stage that has begun. Its files will map to their SHA-256."""
    blank = {name: kind() for name, kind in _ENTRY.items()}
    return blank | {"settings": settings, "inputs": inputs, "identity": None, "context": None}


def identities(manifest: Manifest) -> dict[str, str]:
    """By stage, the identity of each that has finished."""
    return {stage: e["identity"] for stage, e in manifest["stages"].items() if e["identity"]}


def done(manifest: Manifest, settings: Settings, stage: str) -> bool:
    """Whether a stage finished, under these settings, on inputs that still hold."""
    entry = manifest["stages"].get(stage)
    if not entry or not entry["identity"]:
        return False
    # A setting that was added after the run is at its default, and the run still holds.
    used = Settings("").of(stage) | entry["settings"]
    return used == settings.of(stage) and entry["inputs"] == inputs(manifest, settings, stage)


def inputs(manifest: Manifest, settings: Settings, stage: str) -> dict[str, str | None]:
    """The identity of each stage that this one reads, or None if that is not done."""
    held = identities(manifest)
    return {s: held[s] if done(manifest, settings, s) else None for s in reads(stage, settings)}


def drop_stale(manifest: Manifest) -> None:
    settings = Settings(**manifest["settings"])
    for stage in [stage for stage in manifest["stages"] if not done(manifest, settings, stage)]:
        remove_stage(manifest, stage)


def remove_stage(manifest: Manifest, stage: str) -> None:
    manifest["stages"].pop(stage, None)
    for section in ("models", "data"):
        notes = manifest[section].items()
        manifest[section] = {role: note for role, note in notes if note["notebook"] != stage}


def copy_stage(ours: Manifest, theirs: Manifest, stage: str) -> dict[str, Any]:
    """Copy a stage's entry and notes from another manifest, and return the entry."""
    remove_stage(ours, stage)
    entry = ours["stages"][stage] = deepcopy(theirs["stages"][stage])
    for section in ("models", "data"):
        ours[section] |= {k: v for k, v in theirs[section].items() if v["notebook"] == stage}
    ours |= {key: ours.get(key, theirs.get(key)) for key in ("hardware", "packages", "commit")}
    return entry


def stored(folder: str | Path | None) -> Manifest | None:
    """The folder's manifest, if it has one."""
    path = Path(folder).expanduser() if folder else None
    return read(path) if path and (path / NAME).exists() else None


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
        files |= files_of(entry)
    return files


def files_of(entry: dict[str, Any]) -> dict[str, str | None]:
    return entry["files"] | entry["product_files"]


def software() -> dict[str, Any]:
    packages = {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}
    return {"packages": packages, "commit": _commit()}


def code_hash(notebook: Path) -> str:
    """Changes whenever the library, a package or this notebook does."""
    files = [notebook, *sorted(PACKAGE.rglob("*.py"))]
    return content_hash([software()["packages"], *map(file_hash, files)])


def _commit() -> str | None:
    """The checkout's commit, marked `-dirty` if it has changes; None in an installed copy."""
    if not (BUNDLED / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=BUNDLED, capture_output=True, text=True).stdout.strip()
    except OSError:
        return None
