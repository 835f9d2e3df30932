"""Accuracy and depth on the reported rows (notebooks 01 and 02)."""

from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits import selection
from jouleroute.exits.gates import Exits, Gate, replay
from jouleroute.exits.selection import Certificate, ClassGuard
from jouleroute.exits.stats import wilson
from jouleroute.study.run import Run

CERTIFIED = "certified"


def class_count(run: Run) -> int:
    return len(run.facts("task")["classes"])


def trained(run: Run) -> bool:
    """Whether the router is on the model that notebook 01b trained. Notebook 02 may decline it."""
    return run.settings.train and run.facts("heads").get("trained", True)


def taught(run: Run) -> bool:
    """Whether the model learnt from a teacher, whose answers then stand as every row's label."""
    return trained(run) and not run.facts("task")["labelled"]


def class_guard(run: Run) -> ClassGuard | None:
    """None for the two replications, and for runs whose release looked at no class."""
    if not (run.settings.protect or run.facts("heads").get("converged")):
        return None
    classes = run.facts("task")["classes"]
    return ClassGuard(len(classes), selection.positions(run.settings.protect, classes))


def majority(run: Run) -> float:
    """The score of always giving the commonest class of the reported rows."""
    labels = run.outputs("report").labels
    return np.bincount(labels).max() / len(labels)


def reported_thresholds(run: Run) -> list[float]:
    derived = [selection.rescale(tau, class_count(run)) for tau in selection.PUBLISHED_THRESHOLDS]
    return sorted(set(run.settings.thresholds or derived))


def point_name(threshold: float) -> str:
    return f"{threshold:.2f}" if round(threshold, 2) == threshold else f"{threshold:g}"


def points(run: Run) -> dict[str, Exits]:
    """The reported rows' exits at each reported τ, then at each seed's own certified τ."""
    outputs = run.outputs("report")
    exits = {point_name(t): replay(outputs, Gate("entropy", t)) for t in reported_thresholds(run)}
    taus = run.table("certified").threshold
    heads = [replay(outputs.seed(i), Gate("entropy", tau)).head for i, tau in enumerate(taus)]
    return exits | {CERTIFIED: Exits(outputs, np.concatenate(heads))}


def summary(exits: Exits, seed: int = 0) -> dict[str, float]:
    return {
        "accuracy": exits.correct[seed].mean(),
        "layers": exits.layer[seed].mean(),
        "token_layers": np.average(exits.layer[seed], weights=exits.outputs.tokens),
        "disagreement": exits.disagrees[seed].mean(),
    }


def scored(correct: np.ndarray) -> dict[str, Any]:
    """Accuracy with its Wilson interval."""
    low, high = wilson(correct.sum(), correct.size)
    counts = {"correct": correct.sum(), "rows": correct.size}
    return counts | {"accuracy": correct.mean(), "accuracy_low": low, "accuracy_high": high}


def certificate(run: Run, seed: int = 0) -> Certificate:
    outputs = run.outputs("certify").seed(seed)
    thresholds = selection.grid("entropy", class_count(run), len(outputs.layers))
    reference = outputs.labels if taught(run) else None
    return Certificate.count(outputs, "entropy", thresholds, reference, class_guard(run))


def baseline(run: Run) -> pd.DataFrame:
    return pd.DataFrame([scored(run.outputs("baseline").correct)])


def layer_accuracy(run: Run) -> pd.DataFrame:
    outputs = run.outputs("report")
    accuracy, nll = outputs.correct.mean(1), outputs.nll.astype(float).mean(1)
    return pd.DataFrame(
        {"seed": seed, "layer": layer, "accuracy": accuracy[i, j], "nll": nll[i, j]}
        for i, seed in enumerate(outputs.seeds)
        for j, layer in enumerate(outputs.layers)
    )


def curve(run: Run) -> pd.DataFrame:
    outputs = run.outputs("report")
    grid = selection.grid("entropy", class_count(run), len(outputs.layers))
    rows = []
    for threshold in sorted({*grid, *reported_thresholds(run)}):
        exits = replay(outputs, Gate("entropy", threshold))
        for index, seed in enumerate(outputs.seeds):
            rows.append({"seed": seed, "threshold": threshold, **summary(exits, index)})
    return pd.DataFrame(rows)


def certified(run: Run) -> pd.DataFrame:
    outputs, tolerance, rows = run.outputs("report"), run.settings.tolerance, []
    for index, seed in enumerate(outputs.seeds):
        counts = certificate(run, index)
        threshold = counts.threshold(tolerance)
        rows.append(
            {
                "seed": seed,
                "threshold": threshold,
                "certifying_rows": counts.rows,
                "rows_needed": selection.rows_needed(tolerance),
                "allowed": selection.allowed_disagreements(counts.rows, tolerance),
                "differed": counts.disagreements[counts.thresholds.index(threshold)],
                "full_accuracy": outputs.correct[index, :, -1].mean(),
                **summary(replay(outputs, Gate("entropy", threshold)), index),
            }
        )
    table = pd.DataFrame(rows)
    return table.assign(disagreement=1 - table.accuracy) if taught(run) else table


def exit_shares(run: Run) -> pd.DataFrame:
    return pd.DataFrame(
        {"point": point, "layer": layer, "share": (exits.layer == layer).mean()}
        for point, exits in points(run).items()
        for layer in exits.outputs.layers
    )


def by_class(run: Run) -> pd.DataFrame:
    """The saved router on each class. A certificate bounds the total, not any one class."""
    exits, rows = points(run)[CERTIFIED], []
    for index, label in enumerate(run.facts("task")["classes"]):
        if (chosen := exits.outputs.labels == index).any():
            rows.append(
                {
                    "label": label,
                    "rows": chosen.sum(),
                    "full_accuracy": exits.outputs.correct[0, chosen, -1].mean(),
                    "accuracy": exits.correct[0, chosen].mean(),
                    "layers": exits.layer[0, chosen].mean(),
                }
            )
    return pd.DataFrame(rows)
