"""Gates, features and rivals compared, and the winner among ours (notebook 06)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits import selection, stats
from jouleroute.exits.gates import Exits, Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Certificate, no_looser
from jouleroute.study.run import Run
from jouleroute.tables import costs
from jouleroute.tables.exits import class_count, class_guard, scored, summary, taught

FIRST_GATES = ("entropy", "agreement", "patience")  # of runs that did not record theirs
GATES = FIRST_GATES


def gates(run: Run) -> Sequence[str]:
    return run.facts("frontier").get("gates", FIRST_GATES)


def tolerance(run: Run) -> float:
    """The winner's. It is as measured, since only that winner met the certifying rows."""
    return run.settings.best_tolerance or run.measured_with.tolerance


def within_budget(run: Run, outputs: Outputs, kind: str, thresholds: Sequence[float]) -> float:
    """The strictest of these thresholds that meets the layer budget, or else the loosest."""
    for threshold in thresholds:
        if replay(outputs, Gate(kind, threshold)).layer.mean() <= (run.settings.layer_budget or 0):
            return threshold
    return thresholds[-1]


def counted(run: Run, outputs: Outputs, kind: str, reference: Outputs | None = None) -> Certificate:
    thresholds = selection.grid(kind, class_count(run), len(outputs.layers))
    full_depth = reference.prediction[0, :, -1] if reference else None
    expected = outputs.labels if taught(run) else full_depth
    return Certificate.count(outputs, kind, thresholds, expected, class_guard(run))


def usable(
    run: Run, kind: str, counts: dict[str, Certificate], name: str, share: float
) -> list[float]:
    """One arithmetic's certified thresholds. As in an export, none is looser than float32's."""
    passing, limit = counts[name].passing(share), counts["float32"].threshold(share)
    exits_early = limit != counts["float32"].thresholds[0]
    return no_looser(kind, passing, limit) if class_guard(run) and exits_early else passing


def frontier_candidates(run: Run) -> pd.DataFrame:
    """Each model and gate at the threshold that a certificate would likely give, on tuning rows."""
    certifying, rows = run.facts("task")["rows"]["certify"], []
    allowed_share = selection.allowed_disagreements(certifying, tolerance(run)) / certifying
    for model in run.facts("frontier")["models"]:
        tune = run.outputs(f"frontier.{model}.tune")
        for kind in gates(run):
            counts = counted(run, tune, kind)
            fits = np.array(counts.disagreements) <= allowed_share * counts.rows
            likely = counts.thresholds[: max(1, int(np.cumprod(fits).sum()))]
            threshold = within_budget(run, tune, kind, likely)
            exits = replay(tune, Gate(kind, threshold))
            rows.append({"model": model, "kind": kind, "threshold": threshold, **summary(exits)})
    table = pd.DataFrame(rows)
    table = table.assign(disagreement=1 - table.accuracy) if taught(run) else table
    # A frozen model's poolings answer for one baseline; the exit-aware model has its own.
    best = table.groupby(table.model == "exit-aware").accuracy.transform("max")
    contenders = table[table.accuracy >= best - tolerance(run)]
    # Layers under the budget earn nothing more; from there on, accuracy decides.
    ranked = contenders.assign(cost=contenders.layers.clip(lower=run.settings.layer_budget or 0))
    winner = ranked.sort_values(["cost", "accuracy"], ascending=[True, False], kind="stable")
    return table.assign(chosen=table.index == winner.index[0])


def winner_certificates(run: Run) -> dict[str, Certificate]:
    return certificates(run, "best")


def gate_kind(run: Run, router: str) -> str:
    chosen = run.table("frontier_candidates").query("chosen")
    return chosen.kind.item() if router == "best" else "entropy"


def certificates(run: Run, router: str) -> dict[str, Certificate]:
    """By arithmetic. Each counts disagreements with full depth in float32, or with a teacher."""
    kind, reference = gate_kind(run, router), run.outputs(f"{router}.float32.certify")
    return {
        name: counted(run, run.outputs(f"{router}.{name}.certify"), kind, reference)
        for name in run.facts("frontier")["arithmetics"]
    }


def frontier_winner(run: Run) -> pd.DataFrame:
    chosen, rows = run.table("frontier_candidates").query("chosen").iloc[0], []
    full = run.outputs("best.float32.report")
    for name, counts in (held := winner_certificates(run)).items():
        passing = usable(run, chosen.kind, held, name, tolerance(run))
        certify, report = (run.outputs(f"best.{name}.{split}") for split in ("certify", "report"))
        threshold = within_budget(run, certify, chosen.kind, passing or counts.thresholds[:1])
        exits = replay(report, Gate(chosen.kind, threshold))
        change = exits.correct.astype(int) - full.correct[..., -1]
        reference = full.labels if taught(run) else full.prediction[..., -1]
        low, high = stats.interval(stats.bootstrap(change))
        rows.append(
            {"arithmetic": name, "model": chosen.model, "kind": chosen.kind, "threshold": threshold}
            | {"certified": bool(passing), "certifying_rows": counts.rows}
            | {"differed": counts.disagreements[counts.thresholds.index(threshold)]}
            | summary(exits)
            | scored(exits.correct)
            | {"disagreement": (exits.prediction != reference).mean()}
            | {"full_accuracy": full.correct[..., -1].mean()}
            | {"change": change.mean(), "change_low": low, "change_high": high}
        )
    return pd.DataFrame(rows)


def frontier_tolerances(run: Run) -> pd.DataFrame:
    """Each router in each arithmetic, at the study's tolerance and at the winner's own."""
    others = dict.fromkeys(["narrow", "router", "untrained"], run.measured_with.tolerance)
    saved_at, rows = {"best": tolerance(run)} | others, []
    for router in (name for name in saved_at if run.holds(f"outputs/{name}.float32.report.npz")):
        kind, full = (
            gate_kind(run, router),
            run.outputs(f"{router}.float32.report").correct[..., -1],
        )
        for name, counts in (held := certificates(run, router)).items():
            certify, report = (run.outputs(f"{router}.{name}.{s}") for s in ("certify", "report"))
            for share in sorted({run.settings.tolerance, *saved_at.values()}):
                passing = usable(run, kind, held, name, share)
                options = passing or counts.thresholds[:1]
                budgeted = router in ("best", "narrow")
                threshold = within_budget(run, certify, kind, options) if budgeted else options[-1]
                exits = replay(report, Gate(kind, threshold))
                rows.append(
                    {"router": router, "arithmetic": name, "tolerance": share, "kind": kind}
                    | {"threshold": threshold, "certified": bool(passing)}
                    | {"differed": counts.disagreements[counts.thresholds.index(threshold)]}
                    | {"certifying_rows": counts.rows, **scored(exits.correct)}
                    | {"layers": exits.layer.mean(), "full_accuracy": full.mean()}
                    | paired_change(exits.correct, full)
                    | {"saved": share == saved_at[router]}
                )
    return pd.DataFrame(rows)


def paired_change(correct: np.ndarray, other: np.ndarray) -> dict[str, float]:
    change = (correct.astype(int) - other).ravel()
    low, high = stats.paired_interval(change)
    return {"change": change.mean(), "change_low": low, "change_high": high}


def operating_gates(run: Run) -> dict[str, tuple[str, Gate]]:
    """By workload name, each candidate's model and gate. The winner's threshold is certified."""
    certified = run.table("frontier_winner").threshold[0]
    return {
        f"{row.model}, {row.kind}": (
            row.model,
            Gate(row.kind, float(certified if row.chosen else row.threshold)),
        )
        for row in run.table("frontier_candidates").itertuples()
    }


def frontier_curves(run: Run) -> pd.DataFrame:
    rows = []
    for model in run.facts("frontier")["models"]:
        outputs = run.outputs(f"frontier.{model}.report")
        for kind in gates(run):
            for threshold in selection.grid(kind, class_count(run), len(outputs.layers)):
                exits = replay(outputs, Gate(kind, threshold))
                rows.append(
                    {"model": model, "kind": kind, "threshold": threshold, **summary(exits)}
                )
    return pd.DataFrame(rows)


def frontier_points(run: Run) -> pd.DataFrame:
    """Each gate, fixed depth and oracle. `cost_from` says whether it ran live or is weighted.

    Only the first release timed every gate; `rivals` holds what is timed now.
    """
    facts, timed, rows = run.facts("frontier"), run.holds("logs/frontier-*"), []
    live = costs.read_windows(run, "frontier") if timed else pd.DataFrame()
    by_depth = {quantity: costs.head_costs(run, quantity) for quantity in costs.measured(run)}

    def add(model: str, kind: str, exits: Exits, workload: str | None = None) -> None:
        workload = workload if timed else None
        if not workload and exits.outputs.depth != run.facts("task")["depth"]:
            return  # notebook 03's costs are not this model's
        low, high = stats.interval(stats.bootstrap(exits.layer, resamples=2000))
        row: dict[str, Any] = {"model": model, "kind": kind, **scored(exits.correct)}
        row |= {"layers": exits.layer.mean(), "layers_low": low, "layers_high": high}
        row["cost_from"] = "live" if workload else "depths"
        for quantity, cost in by_depth.items():
            if not workload:
                row |= costs.mean_and_std(quantity, costs.weighted(cost, exits))
            elif quantity in live:
                row |= costs.mean_and_std(quantity, live[live.workload == workload][quantity])
        rows.append(row)

    def all_at(outputs: Outputs, head: int) -> Exits:
        return Exits(outputs, np.full((1, len(outputs.ids)), head))

    for workload, (model, gate) in operating_gates(run).items():
        add(model, gate.kind, replay(run.outputs(f"frontier.{model}.report"), gate), workload)
    for model in facts["models"]:
        outputs = run.outputs(f"frontier.{model}.report")
        add(model, costs.FULL, all_at(outputs, -1), f"{model}, {costs.FULL}")
        for head in range(outputs.depth):
            add(model, "fixed depth", all_at(outputs, head))
        # The oracle leaves at the first head that is right, or at once if none will be.
        add(model, "oracle", Exits(outputs, outputs.correct.argmax(-1)))
    for control in facts.get("controls", []):
        add(control, "control", all_at(run.outputs(f"frontier.{control}.report"), -1), control)
    return pd.DataFrame(rows)
