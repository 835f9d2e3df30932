"""`--from`: a new run that starts with what an earlier one leaves valid under changed settings."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.files import content_hash
from jouleroute.study import borrowing, opening
from jouleroute.study.folder import copy_in, files_under
from jouleroute.study.manifest import NAME
from jouleroute.study.run import Run, open_run
from jouleroute.study.stages import NOTEBOOKS


def branch(
    earlier: Run, study: str | None, out: str | Path | None, changes: Mapping[str, Any]
) -> Run:
    """The new run. Its folder is empty, or holds what the same command began."""
    run = open_run(study, earlier.folder, changes, keep_settings=True)
    key = _key(earlier, run)
    base = earlier.folder.resolve()
    folder = Path(out or opening.first_free(base, lambda other: other.get("branch") == key))
    resumed = (opening.stored(folder) or {}).get("branch") == key
    if not resumed and any(folder.expanduser().glob("[!.]*")):
        raise JouleRouteError(f"--from starts a new run folder, and {folder} is not empty.")
    run.folder = folder.expanduser()
    if resumed:
        run.manifest = Run(run.folder).manifest
    return run


@contextmanager
def removed_on_failure(earlier: Run, folder: Path) -> Iterator[None]:
    """Delete a new run's folder if the block fails while it holds nothing but copies."""
    resumed = (folder / NAME).exists()
    # The folder was empty, but for the run's lock and any hidden files of the user's.
    theirs = set(folder.glob(".*")) - set(folder.glob(".*.lock"))
    try:
        yield
    except (JouleRouteError, OSError) as error:
        stages = (opening.stored(folder) or {}).get("stages", {}).values()
        copied = {None, *(entry["identity"] for entry in earlier.manifest["stages"].values())}
        logs = set(files_under(folder, "logs")) - set(files_under(earlier.folder, "logs"))
        if resumed or logs or any(entry["identity"] not in copied for entry in stages):
            raise
        for path in set(folder.iterdir()) - theirs if theirs else [folder]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        # The outer error would say that the folder is as it was.
        cause = error.__cause__ if isinstance(error.__cause__, JouleRouteError) else error
        raise JouleRouteError(f"{cause}\nNothing was left in {folder}.") from error


def fill(earlier: Run, run: Run) -> None:
    """Copy in the stages that still hold, and every log, since a measurement may serve again."""
    holding = Run(earlier.folder, run.settings)
    with run.updating() as manifest:
        manifest["branch"] = _key(earlier, run)
    with run.updating() as manifest:
        for stage in earlier.manifest["stages"]:
            if holding.done(stage) and stage not in manifest["stages"]:
                borrowing.copy_stage(earlier.folder, earlier.manifest, run.folder, manifest, stage)
                executed = f"notebooks/{NOTEBOOKS.get(stage)}"
                if (earlier.folder / executed).exists():
                    copy_in(earlier.folder, run.folder, {executed: None})
    copy_in(earlier.folder, run.folder, dict.fromkeys(files_under(earlier.folder, "logs")))


def _key(earlier: Run, run: Run) -> str:
    return content_hash([str(earlier.folder.resolve()), asdict(run.settings)])
