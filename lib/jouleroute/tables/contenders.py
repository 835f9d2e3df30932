"""What each of notebook 06's contenders answered, in all and class by class."""

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_fscore_support

from jouleroute.exits.gates import FULL_DEPTH, Exits, Gate, replay
from jouleroute.exits.selection import Certificate
from jouleroute.study.run import Run
from jouleroute.tables.exits import class_guard, taught

CONFUSIONS = 10  # listed for each contender


def answered(run: Run, key: str, split: str = "report") -> Exits:
    """Where a contender's rows left, and what it said."""
    entry = run.facts("rivals")[key]
    return replay(run.outputs(f"{entry['outputs']}.{split}"), Gate(**entry["gate"]))


def gflop(run: Run, key: str, split: str = "report") -> float:
    """Billions of multiplications and additions for a text, in the blocks' linear layers."""
    exits, operations = answered(run, key, split), run.facts("rivals")[key]["operations"]
    return (exits.layer * exits.outputs.tokens).mean() * operations / 1e9 if operations else np.nan


def counted_against_run(run: Run, outputs: str) -> Certificate:
    """The top head of `outputs` against the run's reference: its full depth, or the teacher."""
    ours, theirs = run.outputs("certify"), run.outputs(f"{outputs}.certify")
    reference = ours.labels if taught(run) else ours.prediction[0, :, -1]
    changed = theirs.prediction[:1, :, -1] != reference
    return Certificate.of([FULL_DEPTH], changed, reference, class_guard(run))


def per_class(run: Run) -> pd.DataFrame:
    """Each contender on each class that it gave or should have given, its worst classes first."""
    classes, parts = np.array(run.facts("task")["classes"]), []
    for key in run.facts("rivals"):
        exits = answered(run, key)
        labels, answers = exits.outputs.labels, exits.prediction[0]
        present = np.union1d(labels, answers)
        precision, recall, f1, rows = precision_recall_fscore_support(
            labels, answers, labels=present, zero_division=np.nan
        )
        scores = {"rows": rows.astype(int), "precision": precision, "recall": recall, "f1": f1}
        part = pd.DataFrame({"key": key, "label": classes[present], **scores})
        parts.append(part.sort_values("f1", kind="stable"))
    return pd.concat(parts, ignore_index=True)


def confusions(run: Run) -> pd.DataFrame:
    """Each contender's commonest mistakes: `rows` texts of `label` were given `predicted`."""
    classes, rows = run.facts("task")["classes"], []
    for key in run.facts("rivals"):
        exits = answered(run, key)
        pairs = np.stack([exits.outputs.labels, exits.prediction[0]], 1)[~exits.correct[0]]
        mistakes, counts = np.unique(pairs, axis=0, return_counts=True)
        for index in np.argsort(-counts, kind="stable")[:CONFUSIONS]:
            rows.append((key, *(classes[one] for one in mistakes[index]), counts[index]))
    return pd.DataFrame(rows, columns=["key", "label", "predicted", "rows"])
