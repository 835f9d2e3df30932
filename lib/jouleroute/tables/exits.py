"""Accuracy and depth (notebooks 01 and 02), and how training went (01b)."""

from typing import Any

import numpy as np
import pandas as pd

from jouleroute.errors import JouleRouteError
from jouleroute.exits import selection
from jouleroute.exits.gates import Exits, Gate, replay
from jouleroute.exits.selection import Certificate, ClassGuard
from jouleroute.exits.stats import wilson
from jouleroute.study.run import Run

CERTIFIED = "certified"
LOSS_POINTS = 50  # about this many to a line of the training loss


def class_count(run: Run) -> int:
    return len(run.facts("task")["classes"])


def trained(run: Run) -> bool:
    """Whether the router is on the model that notebook 01b trained. Notebook 02 may decline it."""
    return run.settings.train and run.facts("heads")["trained"]


def distilled(run: Run) -> bool:
    """Whether the model learnt from a teacher, whose answers then stand as every row's label."""
    return trained(run) and not run.facts("task")["labelled"]


def class_guard(run: Run) -> ClassGuard | None:
    """Classes are watched where the heads were run to convergence, or a class is protected."""
    if not (run.settings.protect or run.facts("heads")["converged"]):
        return None
    classes = run.facts("task")["classes"]
    return ClassGuard(len(classes), selection.positions(run.settings.protect, classes))


def on_labels(run: Run) -> bool:
    """Whether certificates count the accuracy that is lost, beside the answers that change."""
    promises = (run.promise, run.measured_promise)
    return run.facts("task")["labelled"] and any(promise.max_loss for promise in promises)


def gate(run: Run, threshold: float) -> Gate:
    """The gate of notebook 02's router, at this τ."""
    return Gate("entropy", float(threshold), shape=run.facts("heads")["shape"])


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
    outputs, at = run.outputs("report"), gate(run, 0).at
    exits = {point_name(tau): replay(outputs, at(tau)) for tau in reported_thresholds(run)}
    taus = run.table("certified").threshold
    heads = [replay(outputs.seed(i), at(tau)).head for i, tau in enumerate(taus)]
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


def certificate(run: Run, seed: int = 0, grid: str = "grid") -> Certificate:
    """One seed's counts along notebook 02's `grid`, or along its `measured_grid`."""
    outputs, thresholds = run.outputs("certify").seed(seed), run.facts("heads")[grid]
    # The first threshold is served when nothing passes, so it has to be full depth.
    if thresholds[:1] != [0] or thresholds != sorted(set(thresholds)):
        raise JouleRouteError("The grid of thresholds has to start at 0, and rise from there.")
    reference, shape = outputs.labels if distilled(run) else None, run.facts("heads")["shape"]
    terms = (class_guard(run), shape, on_labels(run))
    return Certificate.count(outputs, "entropy", thresholds, reference, *terms)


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
    outputs, grid, rows = run.outputs("report"), run.facts("heads")["grid"], []
    at = gate(run, 0).at
    for threshold in sorted({*grid, *reported_thresholds(run)}):
        exits = replay(outputs, at(threshold))
        for index, seed in enumerate(outputs.seeds):
            rows.append({"seed": seed, "threshold": threshold, **summary(exits, index)})
    return pd.DataFrame(rows)


def certified(run: Run) -> pd.DataFrame:
    outputs = run.outputs("report")
    promise = run.promise
    rows = []
    for index, seed in enumerate(outputs.seeds):
        counts = certificate(run, index)
        threshold = counts.threshold(*promise)
        rows.append(
            {
                "seed": seed,
                "threshold": threshold,
                "certifying_rows": counts.rows,
                "rows_needed": selection.rows_needed(promise.least),
                "allowed": selection.allowed_disagreements(counts.rows, promise.least),
                "differed": counts.disagreements[counts.thresholds.index(threshold)],
                "full_accuracy": outputs.correct[index, :, -1].mean(),
                **summary(replay(outputs, gate(run, threshold)), index),
            }
        )
    table = pd.DataFrame(rows)
    return table.assign(disagreement=1 - table.accuracy) if distilled(run) else table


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


def training_loss(run: Run) -> pd.DataFrame:
    """The mean loss over short runs of steps. `cut` is 0 for the model that was trained to exit."""
    rows = []
    for cut, losses in run.facts("training_steps").items():
        size = max(1, len(losses) // LOSS_POINTS)
        for start in range(0, len(losses), size):
            part = losses[start : start + size]
            rows.append({"cut": int(cut), "step": start + len(part), "loss": sum(part) / len(part)})
    return pd.DataFrame(rows)


def training_layers(run: Run) -> pd.DataFrame:
    """Each layer's head on the tuning rows, before training and after."""
    rows = []
    for model in ("untrained", "trained"):
        outputs = run.outputs(f"training.{model}.tune")
        for layer, accuracy in zip(outputs.layers, outputs.correct[0].mean(0)):
            rows.append({"model": model, "layer": layer, "accuracy": accuracy})
    return pd.DataFrame(rows)
