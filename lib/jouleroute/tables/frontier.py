"""Each set of heads under each gate, the winner among them, and the routers' certificates."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits import selection, stats
from jouleroute.exits.gates import Exits, Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Certificate, Promise, no_looser
from jouleroute.study.run import Run
from jouleroute.tables import costs
from jouleroute.tables.exits import class_count, class_guard, distilled, on_labels, scored, summary

ROUTERS = ("best", "narrow", "router", "untrained", "cascade", "narrow-cascade")


def tolerance(run: Run) -> float:
    """The winner's tolerance. On stored evidence it stays the one that the winner was chosen at."""
    return run.settings.best_tolerance or run.measured_promise.least


def promise_of(run: Run, router: str) -> Promise:
    """The promise under which a router was saved."""
    return Promise(tolerance(run)) if router == "best" else run.measured_promise


def within_budget(run: Run, outputs: Outputs, kind: str, thresholds: Sequence[float]) -> float:
    """The strictest of these thresholds that meets the layer budget, or else the loosest."""
    for threshold in thresholds:
        if replay(outputs, Gate(kind, threshold)).layer.mean() <= (run.settings.layer_budget or 0):
            return threshold
    return thresholds[-1]


def counted(
    run: Run, outputs: Outputs, gate: Gate, reference: Outputs | None = None
) -> Certificate:
    thresholds = selection.grid(gate.kind, class_count(run), len(outputs.layers))
    full_depth = reference.prediction[0, :, -1] if reference else None
    expected = outputs.labels if distilled(run) else full_depth
    terms = (class_guard(run), gate.shape, on_labels(run))
    return Certificate.count(outputs, gate.kind, thresholds, expected, *terms)


def usable(
    run: Run, kind: str, counts: dict[str, Certificate], name: str, promise: Promise
) -> list[float]:
    """One arithmetic's certified thresholds. As in an export, none is looser than float32's."""
    passing = counts[name].passing(*promise)
    limit = counts["float32"].threshold(*promise)
    exits_early = limit != counts["float32"].thresholds[0]
    return no_looser(kind, passing, limit) if class_guard(run) and exits_early else passing


def frontier_candidates(run: Run) -> pd.DataFrame:
    """Each model and gate at the threshold that a certificate would likely give, on tuning rows.

    A gate that was added on stored evidence is listed but cannot win: the winner has been timed.
    """
    facts = run.facts("gates")
    certifying = run.facts("task")["rows"]["certify"]
    rows = []
    allowed_share = selection.allowed_disagreements(certifying, tolerance(run)) / certifying
    for model in facts["models"]:
        tune = run.outputs(f"frontier.{model}.tune")
        for kind in dict.fromkeys([*facts["competing_gates"], *facts["gates"]]):
            counts = counted(run, tune, Gate(kind, 0))
            fits = np.array(counts.disagreements) <= allowed_share * counts.rows
            likely = counts.thresholds[: max(1, int(np.cumprod(fits).sum()))]
            threshold = within_budget(run, tune, kind, likely)
            exits = replay(tune, Gate(kind, threshold))
            rows.append({"model": model, "kind": kind, "threshold": threshold, **summary(exits)})
    table = pd.DataFrame(rows)
    table = table.assign(disagreement=1 - table.accuracy) if distilled(run) else table
    competing = table[table.kind.isin(facts["competing_gates"])]
    # Each must be near the best accuracy on its own backbone, and the exit-aware one is another.
    best = competing.groupby(competing.model == "exit-aware").accuracy.transform("max")
    near = competing[competing.accuracy >= best - tolerance(run)]
    # Layers under the budget earn nothing more; from there on, accuracy decides.
    ranked = near.assign(cost=near.layers.clip(lower=run.settings.layer_budget or 0))
    winner = ranked.sort_values(["cost", "accuracy"], ascending=[True, False], kind="stable")
    return table.assign(chosen=table.index == winner.index[0])


def gate_of(run: Run, router: str) -> Gate:
    """A router's gate, but for its threshold."""
    if router == "best":
        return Gate(run.table("frontier_candidates").query("chosen").kind.item(), 0)
    return Gate("entropy", 0, shape=run.facts("frontier")["shapes"].get(router, ()))


def certificates(run: Run, router: str) -> dict[str, Certificate]:
    """By arithmetic. Each counts disagreements with full depth in float32, or with a teacher."""
    gate, reference = gate_of(run, router), run.outputs(f"{router}.float32.certify")
    arithmetics = [file.split(".")[1] for file in run.files(f"outputs/{router}.*.certify.npz")]
    return {
        name: counted(run, run.outputs(f"{router}.{name}.certify"), gate, reference)
        for name in arithmetics
    }


def certified(run: Run, router: str) -> pd.DataFrame:
    """One router in each precision, at the study's tolerance and at the winner's own."""
    gate, held, rows = gate_of(run, router), certificates(run, router), []
    kind, budgeted = gate.kind, router in ("best", "narrow") and not gate.shape
    full = run.outputs(f"{router}.float32.report").correct[..., -1]
    promises = {run.promise, run.measured_promise}
    promises |= {promise_of(run, "best")} if run.holds("outputs/best.*") else set()
    for name, counts in held.items():
        certify, report = (run.outputs(f"{router}.{name}.{s}") for s in ("certify", "report"))
        for promise in sorted(promises, key=lambda one: (one.least, str(one))):
            passing = usable(run, kind, held, name, promise)
            options = passing or counts.thresholds[:1]
            threshold = within_budget(run, certify, kind, options) if budgeted else options[-1]
            exits = replay(report, gate.at(threshold))
            rows.append(
                {"router": router, "arithmetic": name, "tolerance": promise.least, "kind": kind}
                | {"threshold": threshold, "certified": bool(passing)}
                | {"differed": counts.disagreements[counts.thresholds.index(threshold)]}
                | {"certifying_rows": counts.rows, **scored(exits.correct)}
                | {"layers": exits.layer.mean(), "full_accuracy": full.mean()}
                | paired_change(exits.correct, full)
                | {"saved": promise == promise_of(run, router)}
            )
    return pd.DataFrame(rows)


def frontier_tolerances(run: Run) -> pd.DataFrame:
    """Each router that was scored on the certifying rows, in each precision and tolerance."""
    held = [key for key in ROUTERS if run.holds(f"outputs/{key}.float32.report.npz")]
    return pd.concat([certified(run, key) for key in held], ignore_index=True)


def winner(run: Run) -> pd.Series:
    """The winner's row of `frontier_tolerances` as it was saved in float32, with its `model`."""
    model = run.table("frontier_candidates").query("chosen").model.item()
    rows = certified(run, "best").query("saved")
    return rows.assign(model=model).iloc[0]


def paired_change(correct: np.ndarray, other: np.ndarray) -> dict[str, float]:
    change = (correct.astype(int) - other).ravel()
    low, high = stats.paired_interval(change)
    return {"change": change.mean(), "change_low": low, "change_high": high}


def frontier_curves(run: Run) -> pd.DataFrame:
    """Each model under each gate at every threshold, on the reported rows."""
    facts = run.facts("gates")
    rows = []
    for model in facts["models"]:
        outputs = run.outputs(f"frontier.{model}.report")
        for kind in facts["gates"]:
            for threshold in selection.grid(kind, class_count(run), len(outputs.layers)):
                exits = replay(outputs, Gate(kind, threshold))
                rows.append(
                    {"model": model, "kind": kind, "threshold": threshold, **summary(exits)}
                )
    return pd.DataFrame(rows)


def frontier_points(run: Run) -> pd.DataFrame:
    """Each candidate, fixed depth and oracle, costed by notebook 03's depths."""
    by_depth = {quantity: costs.head_costs(run, quantity) for quantity in costs.measured(run)}
    depth, rows = run.facts("task")["depth"], []
    for model, kind, exits in _points(run):
        if exits.outputs.depth != depth:
            continue  # notebook 03's costs are not this model's
        low, high = stats.interval(stats.bootstrap(exits.layer, resamples=2000))
        row: dict[str, Any] = {"model": model, "kind": kind, **scored(exits.correct)}
        row |= {"layers": exits.layer.mean(), "layers_low": low, "layers_high": high}
        row["cost_from"] = "depths"
        for quantity, cost in by_depth.items():
            row |= costs.mean_and_std(quantity, costs.weighted(cost, exits))
        rows.append(row)
    return pd.DataFrame(rows)


def _points(run: Run) -> Iterator[tuple[str, str, Exits]]:
    reports = {m: run.outputs(f"frontier.{m}.report") for m in run.facts("gates")["models"]}
    for row in run.table("frontier_candidates").itertuples():
        gate = Gate(row.kind, float((winner(run) if row.chosen else row).threshold))
        yield row.model, row.kind, replay(reports[row.model], gate)
    for model, outputs in reports.items():
        fixed = [("fixed depth", head) for head in range(outputs.depth)]
        for kind, head in [(costs.FULL, -1), *fixed]:
            yield model, kind, Exits(outputs, np.full((1, len(outputs.ids)), head))
        # The oracle leaves at the first head that is right, or at once if none will be.
        yield model, "oracle", Exits(outputs, outputs.correct.argmax(-1))
