"""Changing a run folder safely: only what its manifest lists is ever replaced or deleted."""

import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from jouleroute.errors import JouleRouteError
from jouleroute.files import atomically, file_hash, read_json
from jouleroute.study.manifest import REPORT_FILES, Manifest, listed
from jouleroute.study.stages import NOTEBOOKS


def require_vacant(folder: Path) -> None:
    """Refuse to start a run where it would overwrite someone's files."""
    taken = [folder / name for name in ("results", "outputs", *REPORT_FILES)]
    taken += folder.glob("router*/")
    # papermill begins its output before the notebook begins the run.
    if not all(is_executed_copy(path) for path in folder.glob("notebooks/[!.]*")):
        taken.insert(0, folder / "notebooks")
    if clash := next((path for path in taken if path.exists()), None):
        raise JouleRouteError(
            f"{folder} is not a run folder, and a run would overwrite its {clash.name}. "
            "Give a new or empty folder."
        )


def require_outside(folder: Path, manifest: Manifest, models: Collection[str]) -> None:
    """Refuse to run where the run would replace a model that it reads."""
    products = [name for entry in manifest["stages"].values() for name in entry["products"]]
    for model in models:
        if any(Path(model).is_relative_to((folder / name).resolve()) for name in products):
            raise JouleRouteError(
                f"A run in {folder} would replace {model}, which it reads. Give another folder."
            )


def require_ours(folder: Path, manifest: Manifest, file: str) -> None:
    if (folder / file).exists() and file not in listed(manifest):
        raise JouleRouteError(
            f"This run did not write {folder / file}, and would overwrite it. Move it away."
        )


def is_executed_copy(path: Path) -> bool:
    """Whether papermill wrote this file from one of the study's notebooks."""
    with suppress(JouleRouteError, OSError, KeyError, TypeError):
        return path.name in NOTEBOOKS.values() and "papermill" in read_json(path)["metadata"]
    return False


def files_under(folder: Path, name: str) -> Iterator[str]:
    """A product's files, less the hidden ones that file managers leave."""
    for path in sorted((folder / name).rglob("[!.]*")):
        if path.is_file():
            yield path.relative_to(folder).as_posix()


def require_removable(folder: Path, manifest: Manifest, stages: Collection[str]) -> None:
    """Refuse if someone has put a file of their own into a router that would be deleted."""
    for entry in (manifest["stages"][stage] for stage in stages):
        for name in entry["products"] if entry["identity"] else []:
            for file in files_under(folder, name):
                require_ours(folder, manifest, file)


def remove_stages(
    folder: Path, manifest: Manifest, stages: Collection[str], repeated: bool = False
) -> None:
    """Delete these stages' results. A report outlives a stage that is only being `repeated`."""
    require_removable(folder, manifest, stages)
    for stage in stages:
        entry = manifest["stages"].pop(stage)
        if not repeated:
            remove_report(folder, manifest, stage)
        for file in entry["files"]:
            if not file.startswith("logs/"):
                _inside(folder, file).unlink(missing_ok=True)
        for name in entry["products"]:
            if entry["identity"] and not repeated and (folder / name).exists():
                print(f"Replacing {folder / name}: its settings or data changed.", file=sys.stderr)
            shutil.rmtree(_inside(folder, name), ignore_errors=True)
        for section in ("models", "data"):
            notes = manifest[section].items()
            manifest[section] = {role: note for role, note in notes if note["notebook"] != stage}


def remove_report(folder: Path, manifest: Manifest, stage: str) -> None:
    """Delete the report, and the executed notebook whose figures no longer hold."""
    for file in manifest["report"]:
        _inside(folder, file).unlink(missing_ok=True)
    manifest["report"] = {}
    if is_executed_copy(notebook := folder / "notebooks" / NOTEBOOKS.get(stage, "")):
        notebook.unlink()


def copy_in(source: Path, folder: Path, files: dict[str, str | None]) -> None:
    """Copy all of these files or, if one is damaged or the disk fills, none of them."""
    with ExitStack() as stack:
        for file, digest in files.items():
            if not (source / file).is_file() or (digest and file_hash(source / file) != digest):
                raise JouleRouteError(f"{source / file} is missing or was altered.")
            shutil.copyfile(source / file, stack.enter_context(atomically(_inside(folder, file))))


def _inside(folder: Path, file: str) -> Path:
    if folder.resolve() not in (folder / file).resolve().parents:  # a link may lead elsewhere
        raise JouleRouteError(f"The manifest names {file}, which is outside {folder}.")
    return folder / file
