"""A run says some things twice: in its settings, facts, outputs and routers. They must agree."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.exits import guard
from jouleroute.routing import saved
from jouleroute.study.run import Run
from jouleroute.tables import exits

# What is stated, where, and what the evidence gives for it.
Statement = tuple[str, Any, Any]


def contradictions(run: Run) -> Iterator[str]:
    try:
        for what, stated, found in (*_settings_and_facts(run), *_routers(run)):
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
            counts = stored.guarantee and stored.guarantee.certificates["float32"]
            yield f"the certificate in {name}/router.json", counts, exits.certificate(run)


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
    if run.holds("results/frontier_winner.csv"):
        expected["router-best"] = run.facts("task")["classes"], run.table("frontier_winner").iloc[0]
    if run.holds("outputs/narrow.float32.report.npz"):
        rows = run.table("frontier_tolerances").query("saved and router == 'narrow'")
        expected["router-narrow"] = run.facts("task")["classes"], rows.iloc[0]
    return expected


def _gate(described: Any) -> str:
    return f"{described['kind']} {float(described['threshold']):.10g}"
