"""What notebook 06's rule for recommending may look at, and the record of what it chose.

Nothing here reads a reported row.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.errors import JouleRouteError
from jouleroute.exits import stats
from jouleroute.exits.abstaining import kept_for_errors
from jouleroute.study.run import Run
from jouleroute.tables import contenders, timings
from jouleroute.tables.contenders import Contender, answered, gflop
from jouleroute.tables.exits import distilled

STEPS = ("eligible", "as_good", "cheaper", "recommended")  # what a rule says of each contender
ABOVE_CHANCE = 3  # standard errors, which leaves room for having tried many contenders
UNSEEN_LOSSES = 3.69  # where none is seen, a 95% interval still allows this many


@dataclass(frozen=True)
class Change:
    """Our score less theirs, each as (change, low, high) with a 95% interval."""

    accuracy: tuple[float, float, float]
    mean_recall: tuple[float, float, float]

    @classmethod
    def of(cls, ours: np.ndarray, theirs: np.ndarray, labels: np.ndarray) -> "Change":
        gained = (ours == labels).astype(int) - (theirs == labels)
        accuracy = (float(gained.mean()), *stats.paired_interval(gained))
        return cls(accuracy, stats.mean_recall_change(gained, labels))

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

    They are the tuning rows and, if those have labels and were scored, the certifying rows that
    are not kept for counting errors.
    """
    tuned = {key: one for key, one in contenders.of(run).items() if "tune" in one.splits}
    certify, rows = run.outputs("certify"), dict[str, Any](tune=slice(None))
    if all("certify" in one.splits for one in tuned.values()) and certify.labels.min() >= 0:
        rows["certify"] = ~kept_for_errors(len(certify.ids))
    labels = [answered(run, tuned["router"], split).outputs.labels[rows[split]] for split in rows]
    return np.concatenate(labels), {
        key: np.concatenate(
            [answered(run, one, split).prediction[0, rows[split]] for split in rows]
        )
        for key, one in tuned.items()
    }


def scarce_classes(run: Run) -> tuple[dict[str, int], int]:
    """The classes with too few choosing rows to show that two models are alike, and how many do."""
    classes, labels = run.facts("task")["classes"], choosing_answers(run)[0]
    rows = np.bincount(labels, minlength=len(classes))
    needed = math.ceil(UNSEEN_LOSSES / (np.count_nonzero(rows) * run.measured_with.tolerance))
    order = np.argsort(rows, kind="stable")
    return {classes[i]: int(rows[i]) for i in order if rows[i] < needed}, needed


def scores(run: Run) -> pd.DataFrame:
    """By key, each float32 contender on the rows that choose.

    `worse_than` is the key of the most accurate allowed contender that is shown to beat it, or "".
    """
    (labels, answers), everyone = choosing_answers(run), contenders.of(run)
    rows, margin = np.bincount(labels), run.measured_with.tolerance
    table = pd.DataFrame(
        {"key": key, "rows": len(labels), "accuracy": (given == labels).mean()}
        | {"mean_recall": (np.bincount(labels, given == labels)[rows > 0] / rows[rows > 0]).mean()}
        | {"gflop": np.nan_to_num(gflop(run, everyone[key], "tune"))}
        | {"allowed": allowed(run, everyone[key])}
        | {"beats_majority": beats_majority(given, labels, bool(run.settings.class_weight))}
        for key, given in answers.items()
    ).set_index("key")
    # Without labels, a score is agreement with the user's model, which the certificate bounds.
    others = table[table.allowed & run.facts("task")["labelled"]]
    others = others.sort_values("accuracy", ascending=False).index
    table["worse_than"] = [
        next((key for key in others if Change.of(given, answers[key], labels).worse(margin)), "")
        for given in answers.values()
    ]
    return table


def changes_from(run: Run, default: str) -> pd.DataFrame:
    """By key, each one's accuracy and mean recall less the default's, with 95% intervals.

    `every_class` says whether these rows hold every class. `slower` is beyond the timings' noise.
    `vouched` marks the routers of a run with no labels, which are certified against its model.
    """
    (labels, answers), task = choosing_answers(run), run.facts("task")
    changes = [Change.of(given, answers[default], labels) for given in answers.values()]
    table, everyone = pd.DataFrame(index=list(answers)), contenders.of(run)
    for name, measure in (("change", "accuracy"), ("recall_change", "mean_recall")):
        table[[name, f"{name}_low", f"{name}_high"]] = [getattr(one, measure) for one in changes]
    timed = timings.ratios(run, run.facts("frontier")["measurement"], default)
    return table.assign(
        every_class=len(np.unique(labels)) == len(task["classes"]),
        slower=timed.set_index("workload").seconds_ratio_low > 1,
        vouched=[not task["labelled"] and everyone[key].gated for key in answers],
    )


def record(run: Run, default: str, steps: pd.DataFrame) -> None:
    """Keep a rule's outcome as evidence. `steps` has, by key, a true or false for each of STEPS."""
    choice = {step: steps.index[steps[step]].tolist() for step in STEPS}
    if len(choice["recommended"]) > 1:
        raise JouleRouteError(f"Recommend one contender or none, not {choice['recommended']}.")
    run.save_facts("frontier", run.facts("frontier") | {"choice": choice | {"default": default}})


def recommendation(run: Run) -> pd.DataFrame:
    """The recorded choice, beside the scores that it was made from."""
    choice, table = run.facts("frontier")["choice"], scores(run)
    table["eligible"] = table.index.isin(choice["eligible"])
    table = table.join(changes_from(run, choice["default"]).filter(like="change"))
    table["default"] = table.eligible & (table.index == choice["default"])
    return table.assign(**{step: table.index.isin(choice[step]) for step in STEPS}).reset_index()


def allowed(run: Run, contender: Contender) -> bool:
    """Whether a contender keeps what the user asked for: their model's answers, or a class's."""
    if not ("certify" in contender.splits or (contender.gated and contender.folder)):
        return False  # nothing says how far it is from the run's reference
    # With nothing certified, these run at full depth, and so give their reference's own answers.
    key = contender.key
    exact = key == "untrained" or (
        key in ("router", "best", "cascade", "full") and not distilled(run)
    )
    bound = run.settings.protect or not run.facts("task")["labelled"]
    return contender.certified or exact or not bound
