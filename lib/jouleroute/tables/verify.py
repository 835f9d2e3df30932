"""Audit a run folder: every file is as recorded, and every table follows from the evidence."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jouleroute import tables
from jouleroute.errors import JouleRouteError
from jouleroute.exits import guard
from jouleroute.files import file_hash, read_json
from jouleroute.routing import saved
from jouleroute.study import manifest, upgrade
from jouleroute.study.run import Run
from jouleroute.study.stages import NOTEBOOKS, identity
from jouleroute.study.tidy import difference, parse_csv, to_csv
from jouleroute.tables import deploy, exits, frontier

# What is stated, where, and what the evidence gives for it.
Statement = tuple[str, Any, Any]


def contradictions(run: Run) -> Iterator[str]:
    try:
        for what, stated, found in (*_settings_and_facts(run), *_routers(run), *_shipped(run)):
            if stated != found:
                yield f"{what} is {stated!s:.80}, and the evidence gives {found!s:.80}"
    except JouleRouteError as error:
        yield str(error)
    except (KeyError, TypeError) as error:
        yield f"a router.json or a file in results/ is damaged: {error!r}"


def _settings_and_facts(run: Run) -> Iterator[Statement]:
    settings = run.settings
    if run.done("02"):
        task = run.facts("task")
        for split in ("certify", "report"):
            outputs = run.outputs(split)
            yield f"rows.{split} in results/task.json", task["rows"][split], len(outputs.ids)
        yield "depth in results/task.json", task["depth"], outputs.depth
        yield "the setting seeds", settings.seeds, outputs.seeds.tolist()
        if settings.pooling != "auto":
            yield "the setting pooling", settings.pooling, run.facts("heads")["pooling"]
    if run.done("05"):
        seeds = run.outputs("banking77.test").seeds.tolist()
        yield "the setting banking77_seeds", settings.banking77_seeds, seeds


def _routers(run: Run) -> Iterator[Statement]:
    for name, (classes, gate) in _expected(run).items():
        path = run.folder / name / "router.json"
        if not path.exists():  # published evidence leaves the routers out
            continue
        stored = saved.read(path.parent)
        yield f"classes in {name}/router.json", stored.classes, classes
        yield f"the gate in {name}/router.json", _gate(asdict(stored.gate)), _gate(gate)
        if name == "router":
            yield "the shape in router/router.json", stored.gate.shape, exits.gate(run, 0).shape
            counts = stored.guarantee and stored.guarantee.certificates["float32"]
            yield f"the certificate in {name}/router.json", counts, exits.certificate(run)


def _shipped(run: Run) -> Iterator[Statement]:
    if not run.done("06b"):
        return
    option = deploy.shipped_option(run)
    allowed = [one[:3] for one in deploy.Choice(run).shippable(run.measured_promise)]
    yield "whether the shipped option keeps the promise", True, option[:3] in allowed
    folder = run.folder / deploy.FOLDER
    if folder.exists():  # evidence under another promise leaves it out
        stored = saved.read_export(folder) if saved.is_export(folder) else saved.read(folder)
        yield "the threshold in deploy/", stored.gate.threshold, option.gate.threshold
        promised = stored.guarantee and stored.guarantee.promise
        yield "the promise in deploy/", promised, run.measured_promise


def _expected(run: Run) -> dict[str, tuple[list[str], Any]]:
    """By router, its classes and the table row that gives its gate."""
    expected = {}
    if run.done("02"):
        row = run.table("certified").assign(kind="entropy").iloc[0]
        expected["router"] = run.facts("task")["classes"], row
    if run.done("05"):
        row = run.table("banking77_guard").iloc[0]
        served = row if row.passed else asdict(guard.OFF)
        expected["router-banking77"] = run.facts("banking77")["classes"], served
    if run.done("06a"):
        expected["router-best"] = run.facts("task")["classes"], frontier.winner(run)
    if run.holds("outputs/narrow.float32.report.npz"):
        rows = run.table("frontier_tolerances").query("saved and router == 'narrow'")
        expected["router-narrow"] = run.facts("task")["classes"], rows.iloc[0]
    return expected


def _gate(described: Any) -> str:
    return f"{described['kind']} {float(described['threshold']):.10g}"


def verify(folder: str | Path, report: bool = True) -> tuple[int, int]:
    """Return how many files and tables were checked, or raise naming every one that fails.

    Without `report`, the rendered files are left out, as they are about to be made again.
    """
    run = tables.UpToDateRun(folder)
    files = manifest.listed(run.manifest if report else run.manifest | {"report": {}})
    names = sorted(_stored_tables(run) - set(hashed_only(run)))
    # Each check trusts the ones before it, so the first that finds anything is the last.
    checks = (
        _unrecorded(run, files, report),
        _changed_logs(run, files),
        (problem for name in names if (problem := _recompute(run, name))),
        contradictions(run),
    )
    for check in checks:
        if problems := list(check):
            separator = " " if len(problems) == 1 else "\n  "
            raise JouleRouteError(separator.join([f"{run.folder} does not verify:", *problems]))
    return sum(digest is not None for digest in files.values()), len(names)


def hashed_only(run: Run) -> list[str]:
    """The stored tables that cannot be recomputed, since today's code no longer makes them so."""
    stored = _stored_tables(run)
    try:
        superseded = upgrade.superseded(run)
    except (JouleRouteError, LookupError, OSError):  # a damaged file, which its hash will show
        superseded = set()
    return sorted(stored - (set(tables.by_name()) - superseded))


def _stored_tables(run: Run) -> set[str]:
    files = map(Path, manifest.listed(run.manifest))
    return {file.stem for file in files if file.match("results/*.csv")}


def _unrecorded(run: Run, files: Mapping[str, str | None], report: bool) -> Iterator[str]:
    if not run.manifest["stages"]:
        yield "manifest.json lists no results"
    for stage, entry in run.manifest["stages"].items():
        name = NOTEBOOKS.get(stage, stage)
        if not run.done(stage):
            yield f"{name} is unfinished, or does not match the manifest's settings"
        elif entry["identity"] != identity(entry):
            yield f"manifest.json was edited after {name} recorded its settings and files there"
    ours = ["results/[!.]*", *(manifest.REPORT_FILES if report else [])]
    paths = (path for glob in ours for path in run.folder.glob(glob) if path.exists())
    present = {path.relative_to(run.folder).as_posix() for path in paths}
    yield from (f"{file} is not in the manifest" for file in sorted(present - set(files)))
    yield from _changed(run, files)


def _changed_logs(run: Run, files: Mapping[str, str | None]) -> Iterator[str]:
    """A measurement also holds its logs' hashes, from the moment that they were written."""
    records = [read_json(run.folder / file) for file in files if file.endswith(".timing.json")]
    captures = [capture for record in records for capture in record.get("captures", [])]
    yield from _changed(run, {c["log"]: c["sha256"] for c in captures if c["log"]})


def _changed(run: Run, files: Mapping[str, str | None]) -> Iterator[str]:
    for file, digest in files.items():
        if not (run.folder / file).is_file():
            yield f"{file} is missing"
        elif digest and file_hash(run.folder / file) != digest:
            yield f"{file} was altered"


def _recompute(run: Run, name: str) -> str | None:
    try:
        stored, fresh = run.table(name), parse_csv(to_csv(tables.by_name()[name](run)))
    except Exception as error:  # evidence that was tampered with can break in any way
        return f"results/{name}.csv cannot be recomputed: {error!r}"
    found = difference(stored, fresh)
    return found and f"results/{name}.csv does not follow: {found}"
