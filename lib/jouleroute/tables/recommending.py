"""Which contender to ship. No reported row and no timing ratio makes the choice (notebook 06)."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jouleroute.exits import stats
from jouleroute.study.run import Run
from jouleroute.tables import timings
from jouleroute.tables.contenders import answered, gflop
from jouleroute.tables.exits import taught

ROUTERS = ("untrained", "router")  # the safest first: training on few rows can hurt
WORTH_CHANGING = 0.8  # a contender must do at most this share of the default's arithmetic
ABOVE_CHANCE = 3  # standard errors, which leaves room for having tried many contenders
UNSEEN_LOSSES = 3.69  # where none is seen, a 95% interval still allows this many


@dataclass(frozen=True)
class Comparison:
    """Our score less theirs, each as (change, low, high) with a 95% interval."""

    accuracy: tuple[float, float, float]
    mean_recall: tuple[float, float, float]

    @classmethod
    def of(cls, ours: np.ndarray, theirs: np.ndarray, labels: np.ndarray) -> "Comparison":
        gained = (ours == labels).astype(int) - (theirs == labels)
        accuracy = (float(gained.mean()), *stats.paired_interval(gained))
        return cls(accuracy, stats.mean_recall_change(gained, labels))

    def as_good(self, margin: float) -> bool:
        """The rows rule out a loss above `margin`, on both measures."""
        return min(self.accuracy[1], self.mean_recall[1]) >= -margin

    def worse(self, margin: float) -> bool:
        """The rows show a loss that may be above `margin`, and no gain on the other measure."""
        measures = (self.accuracy, self.mean_recall)
        loses = any(high < 0 and low < -margin for _, low, high in measures)
        return loses and not any(low > 0 for _, low, _ in measures)


def beats_majority(answers: np.ndarray, labels: np.ndarray, balanced: bool = False) -> bool:
    """Whether the answers follow the labels beyond chance, and beat giving the commonest class.

    A model that was asked to be `balanced` gives up accuracy on purpose, so only the first counts.
    """
    present, rows = np.unique(labels, return_counts=True)
    size = present.max() + 1
    recall = np.bincount(labels, answers == labels)[present] / rows
    # Answers that ignore the text would find each class as often as they give it.
    chance = np.bincount(answers, minlength=size)[present] / len(answers)
    informed = (recall - chance).sum() > ABOVE_CHANCE * np.sqrt(
        (chance * (1 - chance) / rows).sum()
    )
    return bool(informed and (balanced or (answers == labels).sum() > rows.max()))


def choosing_answers(run: Run) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The labels of the rows that choose, and each float32 contender's answers to them.

    They are the tuning rows, and the certifying rows too if those have labels and were scored.
    """
    entries = {k: e for k, e in run.facts("rivals").items() if e["arithmetic"] == "float32"}
    scored = all(run.holds(f"outputs/{e['outputs']}.certify.npz") for e in entries.values())
    splits = (
        ["tune", "certify"] if scored and run.outputs("certify").labels.min() >= 0 else ["tune"]
    )
    labels = np.concatenate([answered(run, "router", split).outputs.labels for split in splits])
    return labels, {
        key: np.concatenate([answered(run, key, split).prediction[0] for split in splits])
        for key in entries
    }


def scarce_classes(run: Run) -> tuple[dict[str, int], int]:
    """The classes with too few choosing rows to show that two models are alike, and how many do."""
    classes, labels = run.facts("task")["classes"], choosing_answers(run)[0]
    rows = np.bincount(labels, minlength=len(classes))
    needed = math.ceil(UNSEEN_LOSSES / (np.count_nonzero(rows) * run.measured_with.tolerance))
    order = np.argsort(rows, kind="stable")
    return {classes[i]: int(rows[i]) for i in order if rows[i] < needed}, needed


def recommendation(run: Run) -> pd.DataFrame:
    """Each float32 contender on the rows that choose. At most one is `recommended`.

    The `default` is the safest router that is `eligible`, or else the best scorer that is. It gives
    way only to one that is shown to be `as_good`, and is clearly `cheaper`.
    """
    (labels, answers), task, margin = (
        choosing_answers(run),
        run.facts("task"),
        run.measured_with.tolerance,
    )
    entries, rows = run.facts("rivals"), np.bincount(labels)
    table = pd.DataFrame(
        {"key": key, "rows": len(labels), "accuracy": (given == labels).mean()}
        | {"mean_recall": (np.bincount(labels, given == labels)[rows > 0] / rows[rows > 0]).mean()}
        | {"gflop": np.nan_to_num(gflop(run, key, "tune")), "allowed": _allowed(run, key)}
        | {"beats_majority": beats_majority(given, labels, bool(run.settings.class_weight))}
        for key, given in answers.items()
    ).set_index("key", drop=False)

    def against(ours: str, theirs: str) -> Comparison:
        return Comparison.of(answers[ours], answers[theirs], labels)

    # Without labels, a score is agreement with the user's model, which the certificate bounds.
    rivals = table[table.allowed & task["labelled"]].sort_values("accuracy", ascending=False).key
    table["worse_than"] = [
        next((other for other in rivals if against(key, other).worse(margin)), "")
        for key in answers
    ]
    table["eligible"] = table.allowed & table.beats_majority & (table.worse_than == "")
    best = (table.accuracy + table.mean_recall)[table.eligible].sort_values(
        ascending=False, kind="stable"
    )
    default = next((key for key in [*ROUTERS, *best.index] if key in best.index), "router")
    changes = [against(key, default) for key in answers]
    for name, measure in (("change", "accuracy"), ("recall_change", "mean_recall")):
        table[[name, f"{name}_low", f"{name}_high"]] = [getattr(one, measure) for one in changes]

    table["default"] = table.eligible & (table.key == default)
    every_class = np.count_nonzero(rows) == len(task["classes"])
    # A router that is certified against the user's model needs no labels to vouch for it.
    vouched = [not task["labelled"] and entries[key]["kind"] == "exit" for key in answers]
    shown = np.array([every_class and change.as_good(margin) for change in changes])
    table["as_good"] = table.eligible & (shown | vouched | table.default)
    # Arithmetic is the same in every run. A timing can only veto, and only beyond its noise.
    slower = timings.ratios(run, "rivals", default).set_index("workload").seconds_ratio_low > 1
    table["cheaper"] = (table.gflop < WORTH_CHANGING * table.gflop[default]) & ~slower[table.index]
    challengers = table.gflop[table.as_good & table.cheaper]
    chosen = challengers.idxmin() if len(challengers) else default
    return table.assign(recommended=table.eligible & (table.key == chosen)).reset_index(drop=True)


def _allowed(run: Run, key: str) -> bool:
    """Whether a contender keeps what the user asked for: their model's answers, or a class's."""
    entry = run.facts("rivals")[key]
    if not (entry["folder"] or run.holds(f"outputs/{entry['outputs']}.certify.npz")):
        return False  # an older run neither saved it nor counted it against the reference
    # With nothing certified, these run at full depth, and so give their reference's own answers.
    exact = key == "untrained" or (key in ("router", "best", "full") and not taught(run))
    bound = run.settings.protect or not run.facts("task")["labelled"]
    return entry["certified"] or exact or not bound
