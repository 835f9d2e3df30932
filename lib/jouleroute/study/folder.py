"""Change a run folder: build the new result in a draft, then commit it in one step.

A draft is a hidden run folder inside the real one, which starts with links to its files. A command
works in `.draft` and a notebook in, say, `.draft-02`. Only what a manifest lists is ever replaced.
"""

import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from jouleroute.errors import JouleRouteError
from jouleroute.files import (
    file_hash,
    files_in,
    finish_replacing,
    link_or_copy,
    read_json,
    replacing,
    write_json,
)
from jouleroute.study import manifest as manifests
from jouleroute.study.manifest import REPORT_FILES, Manifest, identities, listed
from jouleroute.study.stages import NOTEBOOKS

DRAFT, LOCK = ".draft", ".run.lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep every other writer out of a run folder. Its holder may take the lock again."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:  # the wait is for a notebook that is committing beside this one
            stack.enter_context(FileLock(folder.resolve() / LOCK, timeout=1, is_singleton=True))
        except Timeout:
            raise JouleRouteError(
                f"Another command is writing to {folder}. Try again when it has finished."
            ) from None
        finish_replacing(folder)
        yield


def commit(
    folder: Path,
    manifest: Manifest,
    source: Path,
    files: Collection[str],
    place: Callable[[Path, Path], None] = link_or_copy,
) -> None:
    """Make `folder` hold the run that `manifest` describes, taking `files` from `source`.

    What only the old manifest lists goes, except logs. So do the executed notebooks and the report,
    if the results that they show have changed and `files` has no new ones.
    """
    old = manifests.stored(folder) or manifests.empty()
    before, after = identities(old), identities(manifest)
    if not set(files) & set(REPORT_FILES):
        manifest["report"] = old["report"] if before == after else {}
    changed = [stage for stage in {*before, *after} if before.get(stage) != after.get(stage)]
    going = {*listed(old).keys() - listed(manifest).keys(), *executed_copies(folder, changed)}
    ours = {*listed(old), *executed_copies(folder, NOTEBOOKS)}
    had_notebooks = (folder / "notebooks").is_dir()
    with replacing(folder) as (new, removed):
        removed += [file for file in going - set(files) if not file.startswith("logs/")]
        for file in files:
            theirs, target = source / file, folder / file
            if not theirs.is_file() or (target.exists() and target.samefile(theirs)):
                continue
            if file.startswith("logs/"):  # a log is only ever added, so it need not wait
                if not target.exists():
                    place(theirs, target)
            elif target.exists() and file not in ours:
                raise JouleRouteError(
                    f"This run did not write {target}, and would overwrite it. Move it away."
                )
            else:
                place(theirs, new / file)
        write_json(new / manifests.NAME, manifest)
    if had_notebooks:  # papermill may be about to save there
        (folder / "notebooks").mkdir(exist_ok=True)
    if not folder.name.startswith(DRAFT):
        for stage in sorted(set(changed) & set(before)):
            for name in old["stages"][stage]["products"]:
                verb = "Replaced" if (folder / name).exists() else "Removed"
                print(f"{verb} {folder / name}.", file=sys.stderr)


def commit_draft(draft: Path, manifest: Manifest, files: Collection[str]) -> None:
    """Commit a draft's files to the folder that holds it, with whatever else was saved there."""
    commit(draft.parent, manifest, draft, [*files, *files_under(draft, "logs")])
    known = {manifests.NAME, *listed(manifests.read(draft)), *executed_copies(draft, NOTEBOOKS)}
    for file in set(files_under(draft, ".")) - known:
        if not file.startswith("logs/"):  # a cell's own file, such as a figure
            (draft.parent / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / file).replace(draft.parent / file)


def discard(draft: Path) -> None:
    """Delete a draft, all but its logs."""
    keep_logs(draft)
    # Without its manifest, a half-deleted draft is never resumed.
    (draft / manifests.NAME).unlink(missing_ok=True)
    shutil.rmtree(draft, ignore_errors=True)


def keep_logs(draft: Path) -> None:
    """Give the run folder every log that only its draft has, those of failed measurements too."""
    for log in list(draft.glob("**/logs/[!.]*")):
        if log.is_file() and not (kept := draft.parent / "logs" / log.name).exists():
            link_or_copy(log, kept)


def without_drafts(text: str) -> str:
    """The text, with each path into a draft as it will be once that is committed."""
    return re.sub(rf"/{re.escape(DRAFT)}(-\w+)?\b", "", text)


def files_under(folder: Path, name: str) -> list[str]:
    """The files in a subfolder, less hidden ones such as file managers leave."""
    paths = (Path(name, file) for file in files_in(folder / name))
    return [path.as_posix() for path in paths if not any(p.startswith(".") for p in path.parts)]


def executed_copies(folder: Path, stages: Collection[str]) -> list[str]:
    files = (f"notebooks/{name}" for stage, name in NOTEBOOKS.items() if stage in stages)
    return [file for file in files if is_executed_copy(folder / file)]


def is_executed_copy(path: Path) -> bool:
    """Whether papermill wrote this file from one of the study's notebooks."""
    with suppress(JouleRouteError, OSError, KeyError, TypeError):
        return path.name in NOTEBOOKS.values() and "papermill" in read_json(path)["metadata"]
    return False


def require_vacant(folder: Path) -> None:
    """Refuse to start a run where it would overwrite someone's files."""
    taken = [folder / name for name in ("results", "outputs", "deploy", *REPORT_FILES)]
    taken += [*folder.glob("router*/"), folder / "notebooks"]
    for path in taken:
        inside = files_under(folder, path.name)
        if path.name == "notebooks":  # papermill begins its output before the notebook begins
            inside = [file for file in inside if not is_executed_copy(folder / file)]
        if inside or path.is_file():
            raise JouleRouteError(
                f"{folder} is not a run folder, and a run would overwrite its {path.name}. "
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


def require_intact(folder: Path, files: Mapping[str, str | None]) -> None:
    for file, digest in files.items():
        if not (folder / file).is_file() or (digest and file_hash(folder / file) != digest):
            raise JouleRouteError(f"{folder / file} is missing or was altered.")
