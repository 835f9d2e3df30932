"""A run: what each notebook wrote, and whether it still holds."""

import os
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from jouleroute.errors import JouleRouteError
from jouleroute.exits.outputs import Outputs
from jouleroute.files import atomically, file_hash, read_json, require_format, write_json
from jouleroute.study import borrowing, opening, provenance, upgrade
from jouleroute.study import folder as changing
from jouleroute.study import manifest as manifests
from jouleroute.study import settings as studies
from jouleroute.study.manifest import REPORT_FILES as REPORT_FILES
from jouleroute.study.settings import Settings
from jouleroute.study.stages import NOTEBOOKS, needs, reads
from jouleroute.study.tidy import difference, parse_csv, to_csv

TIMING_FORMAT = 2


class Run:
    """A run folder. `Run(folder)` reads one; a notebook writes to one through `Run.begin`."""

    def __init__(self, folder: str | Path, settings: Settings | None = None):
        self.folder = Path(folder).expanduser()
        if settings and not (self.folder / manifests.NAME).exists():
            changing.require_vacant(self.folder)
            self.manifest = manifests.empty()
        else:
            self.manifest = manifests.read(self.folder)
        self.settings = settings or Settings(**self.manifest["settings"])
        self.measuring = True  # false in a notebook that reads stored evidence
        self.model_named = True  # false where the default model may give way to another
        self._stage, self._started, self._began = "", False, time.monotonic()
        self._repeats: str | None = None
        self._evidence: Run | None = None

    # Reading

    def done(self, stage: str) -> bool:
        """Whether a notebook finished, under today's settings, on inputs that still hold."""
        entry = self.manifest["stages"].get(stage)
        if not entry or not entry.get("identity"):
            return False
        # A setting that was added after the run is at its default, and the run still holds.
        stored = Settings("").of(stage) | entry["settings"]
        return stored == self.settings.of(stage) and entry["inputs"] == self._inputs(stage)

    def require(self, stage: str) -> None:
        """Raise, naming the first notebook to run, unless this one is done."""
        for needed in needs(stage, self.settings):
            self.require(needed)
        if not self.done(stage):
            raise JouleRouteError(
                f"Run {NOTEBOOKS[stage]} first: {self.folder} holds no results from it under these "
                "settings."
            )

    def intact(self, stage: str) -> bool:
        """Whether all that a notebook left is still there as it left it, its executed copy too."""
        entry = self.manifest["stages"][stage]
        files = entry["files"] | entry["product_files"]
        kept = [*files, *entry["products"], f"notebooks/{NOTEBOOKS[stage]}"]
        return all((self.folder / name).exists() for name in kept) and all(
            digest in (None, file_hash(self.folder / file)) for file, digest in files.items()
        )

    def holds(self, pattern: str) -> bool:
        """Whether the run has such a file: `outputs/examples.npz`, or `logs/live-*`."""
        entries = self.manifest["stages"].values()
        return any(fnmatch(file, pattern) for entry in entries for file in entry["files"])

    @property
    def borrowed(self) -> dict[str, Any] | None:
        """For a run from evidence, the `study`, `commit` and `hardware` that measured."""
        entries = self.manifest["stages"].values()
        return next((entry["borrowed"] for entry in entries if "borrowed" in entry), None)

    @property
    def measured_with(self) -> Settings:
        """The settings under which the timings were taken."""
        origin = self.manifest["stages"].get("03", {}).get("borrowed")
        return replace(self.settings, **origin["settings"]) if origin else self.settings

    def outputs(self, name: str) -> Outputs:
        """Recorded head outputs; the first study's are `tune`, `certify` and `report`."""
        return Outputs.load(self._existing(f"outputs/{name}.npz"))

    def table(self, name: str) -> pd.DataFrame:
        """A table as it is stored, even one that is no longer made."""
        path = self._existing(f"results/{name}.csv")
        try:
            return parse_csv(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise JouleRouteError(f"{path} is damaged: {str(error).strip()}") from None

    def facts(self, name: str) -> Any:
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

        A measuring run's folder does not change until the notebook writes a result. With
        `evidence`, a run folder, the notebook finds that run's measurements in place.
        """
        # A notebook's warnings are for its reader, and its outputs are published: no source path.
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
        changes = {
            name: studies.parse(name, value)
            for name, value in settings.items()
            if value is not None
        }
        if not (study or run_dir or evidence or changes.get("data")):
            evidence = os.environ.get("JOULEROUTE_EVIDENCE")
        run = open_run(study, run_dir, changes, keep_settings=True, evidence=evidence)
        if evidence:
            source = run._evidence = Run(evidence)
            source.require(stage)
            run.adopt_settings()
            run.borrow_unchanged(source, reads(stage, run.settings))
        changing.require_outside(run.folder, run.manifest, run.settings.models())
        for needed in needs(stage, run.settings):
            run.require(needed)
        run._stage, run.measuring = stage, not evidence
        if evidence:
            with run._editing():
                run._borrow(source, stage, tables=False)
            print(f"Reading the measurements in {source.folder.name}; nothing is measured here.")
        return run

    def save_outputs(self, name: str, outputs: Outputs) -> Outputs:
        with self._writing(f"outputs/{name}.npz") as path:
            outputs.save(path)
        return outputs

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
        with self._writing(file) as path, atomically(path) as scratch:
            scratch.write_text(text, encoding="utf-8")
        return frame

    def new_log(self, name: str) -> str:
        """A stem in logs/ that no earlier measurement has, since those are never overwritten."""
        (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        return (
            f"logs/{name}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:4]}"
        )

    def save_measurement(self, name: str, record: Mapping[str, Any]) -> None:
        file = f"{self.new_log(name)}.timing.json"
        write_json(self.folder / file, {"format": TIMING_FORMAT, **record})
        self.use_log(file)

    def use_log(self, file: str) -> None:
        """Make a file that is already in logs/ part of this notebook's evidence."""
        with self._editing() as entry:
            entry["files"][file] = file_hash(self.folder / file)

    def product(self, name: str) -> Path:
        """A folder for something to keep, such as a router. It goes when the results go stale."""
        with self._editing() as entry:
            if name not in entry["products"]:
                for file in changing.files_under(self.folder, name):
                    changing.require_ours(self.folder, self.manifest, file)
            entry["products"] = sorted({*entry["products"], name})
        return self.folder / name

    def note(self, section: str, role: str, description: Mapping[str, Any]) -> None:
        """Record one of the manifest's `models` or `data`."""
        with self._editing():
            self.manifest[section][role] = {"notebook": self._stage, **description}

    def finish(self) -> None:
        from jouleroute.devices import choose_device, hardware, peak_memory_gb

        with self._editing() as entry:
            entry["product_files"] = {
                file: file_hash(self.folder / file)
                for name in entry["products"]
                for file in changing.files_under(self.folder, name)
            }
            entry["identity"] = manifests.identity(entry)
            if entry["identity"] != self._repeats:
                changing.remove_report(self.folder, self.manifest, self._stage)
            entry["seconds"] = round(time.monotonic() - self._began, 1)
            entry["peak_memory_gb"] = round(peak_memory_gb(), 2)
            self.manifest |= provenance.software()
            # A notebook that ran no model says nothing of the hardware.
            if self.measuring and "torch" in sys.modules:
                self.manifest["hardware"] = hardware(choose_device(self.settings.device))
            self._drop_stale()

    def save_report(self, rendered: Path) -> None:
        """Take the report's files from the folder `rendered`: all of them, or none."""
        files: dict[str, str | None] = {name: file_hash(rendered / name) for name in REPORT_FILES}
        with self.updating() as manifest:
            for name in files:
                changing.require_ours(self.folder, manifest, name)
            changing.copy_in(rendered, self.folder, files)
            manifest["report"] = files

    def borrow_unchanged(self, source: "Run", stages: Sequence[str]) -> None:
        """Take whole those of these stages, and what they read, that no changed setting reaches."""

        def unchanged(stage: str) -> bool:
            earlier = [s for s in reads(stage, self.settings) if source.done(s)]
            same = [unchanged(s) for s in earlier]  # a list, so that each one is taken
            if not (all(same) and self.settings.of(stage) == source.settings.of(stage)):
                return False
            if source.done(stage) and not self.done(stage):
                self.borrow(source, stage)
            return True

        with self.updating() as manifest:  # what was taken from other evidence goes first
            held = manifest["stages"].items()
            theirs = {s: borrowing.origin(source.manifest, s) for s in source.manifest["stages"]}
            other = [stage for stage, entry in held if entry.get("borrowed") != theirs.get(stage)]
            changing.remove_stages(self.folder, manifest, other)
        for stage in stages:
            unchanged(stage)

    def borrow(self, source: "Run", stage: str) -> None:
        """Take a finished stage of the evidence, tables and all."""
        with self.updating() as manifest:
            changing.remove_stages(self.folder, manifest, {stage} & set(manifest["stages"]))
            entry = self._borrow(source, stage, tables=True)
            entry["identity"] = manifests.identity(entry)
            changing.remove_report(self.folder, manifest, stage)

    def adopt_settings(self) -> None:
        """Store the settings, and remove the results that they make stale."""
        with self.updating():
            self._drop_stale()

    @contextmanager
    def updating(self) -> Iterator[dict[str, Any]]:
        """Change the manifest under a lock, since notebooks may run side by side."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".manifest.lock"):
            now = {"settings": asdict(self.settings), "reason": self.manifest["reason"]}
            self.manifest = (opening.stored(self.folder) or manifests.empty()) | now
            self.manifest["format"] = manifests.FORMAT
            yield self.manifest
            write_json(self.folder / manifests.NAME, self.manifest)

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        if not (stage := self._stage):
            raise JouleRouteError(
                "This run is open for reading. Notebooks write through Run.begin."
            )
        with self.updating() as manifest:
            stages = manifest["stages"]
            if not self._started:
                # If this run of the notebook repeats the last one, the report will still hold.
                self._repeats = stages[stage]["identity"] if self.done(stage) else None
                going = {stage} & set(stages)
                changing.require_removable(self.folder, manifest, [*going, *self._stale()])
                changing.remove_stages(self.folder, manifest, going, self._repeats is not None)
                if not going:
                    changing.remove_report(self.folder, manifest, stage)
                stages[stage] = manifests.new_entry(self.settings.of(stage), self._inputs(stage))
                self._started = True
            if stage not in stages:
                raise JouleRouteError(
                    "An earlier notebook has changed since this one began. Run it from the top."
                )
            stages[stage]["identity"] = stages[stage]["context"] = None
            yield stages[stage]

    @contextmanager
    def _writing(self, file: str) -> Iterator[Path]:
        # Listed before it is written, so that a run which is killed still knows its own file.
        with self._editing() as entry:
            if not (self.folder / file).exists():
                entry["files"][file] = None
        with self._editing() as entry:
            changing.require_ours(self.folder, self.manifest, file)
            yield self.folder / file
            entry["files"][file] = file_hash(self.folder / file)

    def _borrow(self, source: "Run", stage: str, tables: bool) -> dict[str, Any]:
        theirs = source.manifest
        entry = borrowing.copy_stage(
            source.folder, theirs, self.folder, self.manifest, stage, tables
        )
        entry |= {"settings": self.settings.of(stage), "inputs": self._inputs(stage)}
        entry |= {"identity": None, "context": None, "borrowed": borrowing.origin(theirs, stage)}
        return entry

    def _inputs(self, stage: str) -> dict[str, str | None]:
        stages = self.manifest["stages"]
        read = reads(stage, self.settings)
        return {s: stages[s]["identity"] if self.done(s) else None for s in read}

    def _stale(self) -> list[str]:
        stages = self.manifest["stages"].items()
        return [stage for stage, entry in stages if entry["identity"] and not self.done(stage)]

    def _drop_stale(self) -> None:
        changing.remove_stages(self.folder, self.manifest, self._stale())

    def _existing(self, file: str) -> Path:
        if not (self.folder / file).exists():
            raise JouleRouteError(f"{self.folder / file} is missing.")
        return self.folder / file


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
