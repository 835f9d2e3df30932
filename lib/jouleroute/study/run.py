"""A run: what each notebook wrote, and whether it still holds."""

import os
import re
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.errors import JouleRouteError
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Promise
from jouleroute.files import (
    atomically,
    copy_file,
    file_hash,
    files_in,
    read_json,
    require_format,
    write_file,
    write_json,
)
from jouleroute.study import folder as folders
from jouleroute.study import manifest as manifests
from jouleroute.study import opening, reuse, upgrade
from jouleroute.study import settings as studies
from jouleroute.study.manifest import REPORT_FILES as REPORT_FILES
from jouleroute.study.settings import Settings
from jouleroute.study.stages import NOTEBOOKS, identity, needs
from jouleroute.study.tidy import difference, parse_csv, to_csv

TIMING_FORMAT = 2


class Run:
    """A run folder. `Run(folder)` reads one; a notebook writes to one through `Run.begin`.

    From a notebook's first write until `finish`, `folder` is a draft inside the run folder.
    """

    def __init__(self, folder: str | Path, settings: Settings | None = None):
        self.folder = Path(folder).expanduser()
        if settings and not (self.folder / manifests.NAME).exists():
            folders.require_vacant(self.folder)
            self.manifest = manifests.empty()
        else:
            self.manifest = manifests.read(self.folder)
        self.settings = settings or Settings(**self.manifest["settings"])
        self.measuring = True  # false in a notebook that reads stored evidence
        self.model_named = True  # false where the default model may give way to another
        self._home = self.folder
        self._stage, self._began = "", time.monotonic()
        self._finished = False
        self._found: dict[str, str] = {}  # the stages' identities when the draft was opened
        self._evidence: Run | None = None

    # Reading

    def done(self, stage: str) -> bool:
        """Whether a notebook finished, under today's settings, on inputs that still hold."""
        return manifests.done(self.manifest, self.settings, stage)

    def require(self, stage: str) -> None:
        """Raise, naming the first notebook to run, unless this one is done."""
        for needed in needs(stage, self.settings):
            self.require(needed)
        if not self.done(stage):
            raise JouleRouteError(
                f"Run {NOTEBOOKS[stage]} first: {self._home} holds no results from it under these "
                "settings."
            )

    def intact(self, stage: str) -> bool:
        """Whether all that a notebook left is still there as it left it, its executed copy too."""
        entry = self.manifest["stages"][stage]
        files = manifests.files_of(entry)
        kept = [*files, *entry["products"], f"notebooks/{NOTEBOOKS[stage]}"]
        return all((self.folder / name).exists() for name in kept) and all(
            digest in (None, file_hash(self.folder / file)) for file, digest in files.items()
        )

    def holds(self, pattern: str) -> bool:
        """Whether the run has such a file: `outputs/examples.npz`, or `logs/live-*`."""
        return bool(self.files(pattern))

    def files(self, pattern: str) -> list[str]:
        entries = self.manifest["stages"].values()
        return [file for entry in entries for file in entry["files"] if fnmatch(file, pattern)]

    @property
    def borrowed(self) -> dict[str, Any] | None:
        """For a run from evidence, the `study`, `commit` and `hardware` that measured."""
        entries = self.manifest["stages"].values()
        return next((entry["borrowed"] for entry in entries if "borrowed" in entry), None)

    @property
    def measured_with(self) -> Settings:
        """The settings under which the timings were taken."""
        origin = self.manifest["stages"].get("03", {}).get("borrowed")
        if not origin:
            return self.settings
        return replace(self.settings, **{"max_loss": None} | origin["settings"])

    @property
    def promise(self) -> Promise:
        return self.settings.promise(self.facts("task")["labelled"])

    @property
    def measured_promise(self) -> Promise:
        """The promise under which the timed routers were certified."""
        return self.measured_with.promise(self.facts("task")["labelled"])

    def outputs(self, name: str) -> Outputs:
        """Recorded head outputs; the first study's are `tune`, `certify` and `report`."""
        return Outputs.load(self._existing(f"outputs/{name}.npz"))

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self._existing(f"outputs/{name}.npz"), allow_pickle=False) as stored:
            return dict(stored)

    def table(self, name: str) -> pd.DataFrame:
        """A table as it is stored, even one that is no longer made."""
        path = self._existing(f"results/{name}.csv")
        try:
            return parse_csv(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise JouleRouteError(f"{path} is damaged: {str(error).strip()}") from None

    def facts(self, name: str) -> Any:
        for entry in self.manifest["stages"].values():
            if name in entry.get("facts", ()) and not self.holds(f"results/{name}.json"):
                return deepcopy(entry["facts"][name])  # see `upgrade.manifest`
        return upgrade.facts(self, name, read_json(self._existing(f"results/{name}.json")))

    def measurement(self, name: str) -> Any:
        """The raw timings that this run uses under `name`. Older ones stay in logs/."""
        for entry in self.manifest["stages"].values():
            for file in entry["files"]:
                if file.startswith(f"logs/{name}-") and file.endswith(".timing.json"):
                    record = read_json(self.folder / file)
                    require_format(record, TIMING_FORMAT, self.folder / file)
                    return upgrade.measurement(self, name, record)
        raise JouleRouteError(f"{self.folder} holds no measurement of {name}.")

    # Writing

    @classmethod
    def begin(
        cls,
        stage: str,
        study: str | None,
        run_dir: str | Path | None,
        *,
        evidence: str | Path | None = None,
        **settings: Any,
    ) -> "Run":
        """Open a run for one notebook, with those of `settings` that are not None.

        The run folder keeps its results until the notebook calls `finish`. With `evidence`, a run
        folder, the notebook finds that run's measurements in place.
        """
        # A notebook's warnings are for its reader, and its outputs are published: no source path.
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
        if stage in NOTEBOOKS:
            refuse_unknown_parameters(stage, {"study", "run_dir", "evidence", *settings})
        changes = {
            name: studies.parse(name, value)
            for name, value in settings.items()
            if value is not None
        }
        if not (study or run_dir or evidence or changes.get("data")):
            evidence = os.environ.get("JOULEROUTE_EVIDENCE")
        run = open_run(study, run_dir, changes, keep_settings=True, evidence=evidence)
        run._stage, run.measuring = stage, not evidence
        folders.require_outside(run.folder, run.manifest, run.settings.models())
        if run.folder.exists():
            with folders.locked(run.folder):  # a busy folder is refused before any work is done
                folders.discard(run._draft)
        if evidence:
            source = run._evidence = Run(evidence)
            source.require(stage)
            run._open_draft()
            reuse.take_unchanged_evidence(run.folder, run.manifest, source.folder, stage)
        for needed in needs(stage, run.settings):
            run.require(needed)
        if evidence:
            reuse.take_evidence(run.folder, run.manifest, source.folder, stage, tables=False)
            print(f"Reading the measurements in {source.folder.name}; nothing is measured here.")
        return run

    def save_outputs(self, name: str, outputs: Outputs) -> Outputs:
        with self._writing(f"outputs/{name}.npz") as path:
            outputs.save(path)
        return outputs

    def save_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        with self._writing(f"outputs/{name}.npz") as path, atomically(path) as scratch:
            np.savez_compressed(scratch, **arrays)

    def save_facts(self, name: str, content: Any) -> None:
        with self._writing(f"results/{name}.json") as path:
            write_json(path, content)

    def tabulate(self, function: Callable[["Run"], pd.DataFrame]) -> pd.DataFrame:
        """Compute a table from this run's evidence, and save it under the function's name."""
        frame, name = function(self), function.__name__
        text, file = to_csv(frame), f"results/{name}.csv"
        # Another processor rounds the 13th digit its own way, which is no reason to change a file.
        source = self._evidence
        if source and source.holds(file) and not difference(source.table(name), parse_csv(text)):
            text = (source.folder / file).read_text(encoding="utf-8")
        with self._writing(file) as path:
            write_file(path, text)
        return frame

    def new_log(self, name: str) -> str:
        """A stem in logs/ that no earlier measurement has, since those are never overwritten."""
        with self._editing():
            (self.folder / "logs").mkdir(exist_ok=True)
        return (
            f"logs/{name}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:4]}"
        )

    def save_measurement(self, name: str, record: Mapping[str, Any]) -> None:
        file = f"{self.new_log(name)}.timing.json"
        write_json(self.folder / file, {"format": TIMING_FORMAT, **record})
        self.use_log(file)

    def use_log(self, file: str) -> None:
        """Make a log, or another file that the run holds, part of this notebook's evidence."""
        with self._editing() as entry:
            entry["files"][file] = file_hash(self.folder / file)

    def product(self, name: str) -> Path:
        """A folder for something to keep, such as a router. It goes when the results go stale."""
        with self._editing() as entry:
            entry["products"] = sorted({*entry["products"], name})
        return self.folder / name

    def note(self, section: str, role: str, description: Mapping[str, Any]) -> None:
        """Record one of the manifest's `models` or `data`."""
        with self._editing():
            self.manifest[section][role] = {"notebook": self._stage, **description}

    def finish(self) -> None:
        """Put this notebook's results in the run folder, in place of those that they make stale."""
        from jouleroute.devices import choose_device, hardware, peak_memory_gb

        with self._editing() as entry:
            folders.require_intact(self.folder, entry["files"])
            entry["product_files"] = {
                f"{name}/{file}": file_hash(self.folder / name / file)
                for name in entry["products"]
                for file in files_in(self.folder / name)
            }
            entry["identity"] = identity(entry)
            entry["seconds"] = round(time.monotonic() - self._began, 1)
            entry["peak_memory_gb"] = round(peak_memory_gb(), 2)
            self.manifest |= manifests.software()
            # A notebook that ran no model says nothing of the hardware.
            if self.measuring and "torch" in sys.modules:
                self.manifest["hardware"] = hardware(choose_device(self.settings.device))
        with folders.locked(self._home):
            merged, written = self._merged()
            files = [f for stage in written for f in manifests.files_of(merged["stages"][stage])]
            folders.commit_draft(self._draft, merged, files)
            folders.discard(self._draft)
        self.folder, self.manifest, self._finished = self._home, merged, True

    def save_report(self, rendered: Path) -> None:
        """Take the report's files from the folder `rendered`: all of them, or none."""
        with folders.locked(self.folder):
            now = manifests.read(self.folder)
            if manifests.identities(now) != manifests.identities(self.manifest):
                raise JouleRouteError(f"{self.folder} changed while its report was rendered.")
            now["format"] = manifests.FORMAT
            now["report"] = {name: file_hash(rendered / name) for name in REPORT_FILES}
            folders.commit(self.folder, now, rendered, REPORT_FILES, copy_file)
        self.manifest = now

    @property
    def _draft(self) -> Path:
        return self._home / f"{folders.DRAFT}-{self._stage}"

    def _open_draft(self) -> None:
        """Go on in a copy of the run, without what an earlier execution of this notebook left."""
        with folders.locked(self._home):
            now = {"format": manifests.FORMAT, "reason": self.manifest["reason"]}
            manifest = (manifests.stored(self._home) or manifests.empty()) | now
            manifest["settings"] = asdict(self.settings)
            self._found = manifests.identities(manifest)
            if not self._finished:
                manifests.remove_stage(manifest, self._stage)
            files = [*manifests.listed(manifest | {"report": {}})]
            files += folders.files_under(self._home, "logs")
            folders.commit(self._draft, manifest, self._home, files)
            # A cell that runs again may write over its product, which must not reach the run's.
            for file in manifest["stages"].get(self._stage, {}).get("product_files", ()):
                copy_file(self._home / file, self._draft / file)
        self.folder, self.manifest = self._draft, manifest

    def _merged(self) -> tuple[manifests.Manifest, set[str]]:
        """The manifest to commit, and the stages in it whose files the draft supplies.

        Other notebooks may have finished since the draft was opened, and their results stay.
        """
        merged, ours = deepcopy(self.manifest), manifests.identities(self.manifest)
        theirs = manifests.stored(self._home) or manifests.empty()
        stages = {*ours, *theirs["stages"]}
        written = {s for s in stages if ours.get(s) != self._found.get(s)} | {self._stage}
        for stage in sorted(stages - written):
            if stage not in theirs["stages"]:
                manifests.remove_stage(merged, stage)
            elif theirs["stages"][stage] != merged["stages"].get(stage):
                manifests.copy_stage(merged, theirs, stage)
        manifests.drop_stale(merged)
        if self._stage not in merged["stages"]:
            raise JouleRouteError(
                "An earlier notebook has changed since this one began. Run it from the top."
            )
        return merged, written & set(merged["stages"])

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        """Yield this notebook's entry in the draft's manifest, and save that afterwards."""
        if not (stage := self._stage):
            raise JouleRouteError(
                "This run is open for reading. Notebooks write through Run.begin."
            )
        if self.folder == self._home:
            self._open_draft()
        inputs = manifests.inputs(self.manifest, self.settings, stage)
        begun = manifests.new_entry(self.settings.of(stage), inputs)
        entry = self.manifest["stages"].setdefault(stage, begun)
        entry["identity"] = entry["context"] = None
        yield entry
        write_json(self.folder / manifests.NAME, self.manifest)

    @contextmanager
    def _writing(self, file: str) -> Iterator[Path]:
        with self._editing() as entry:
            yield self.folder / file
            entry["files"][file] = file_hash(self.folder / file)

    def _existing(self, file: str) -> Path:
        if not (self.folder / file).exists():
            raise JouleRouteError(f"{self.folder / file} is missing.")
        return self.folder / file


def refuse_unknown_parameters(stage: str, known: Collection[str]) -> None:
    """papermill only warns of a parameter that the notebook lacks, and then runs without it."""
    from IPython import get_ipython

    cells = shell.user_ns["In"] if (shell := get_ipython()) else []
    declared, unknown = set(known), set()
    for cell in cells:
        names = set(re.findall(r"^(\w+)(?::[^=\n]+)? = ", cell, re.MULTILINE))
        # papermill puts a cell with this heading after the one that declares the parameters.
        if cell.startswith("# Parameters\n"):
            unknown = names - declared
        else:
            declared |= names
    if unknown:
        hint = studies.suggestion(min(unknown), known)
        raise JouleRouteError(f"{NOTEBOOKS[stage]} has no parameter {min(unknown)!r}.{hint}")


def open_run(
    study: str | None,
    folder: str | Path | None,
    changes: Mapping[str, Any],
    keep_settings: bool,
    evidence: str | Path | None = None,
) -> Run:
    """A run that is not yet on disk. With `keep_settings`, a folder's own are the base."""
    asked = study, folder, changes, keep_settings
    if evidence:
        folder, settings, reason = opening.settle_on_evidence(Path(evidence).expanduser(), *asked)
    else:
        folder, settings, reason = opening.settle(*asked)
    settings.check()
    run = Run(folder, settings)
    run.manifest["reason"] = reason
    run.model_named = "model" in changes or bool(evidence) or studies.names_model(study)
    return run
