"""What is compared, and what each contender answered: in all, and class by class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_fscore_support

from jouleroute.exits.gates import FULL_DEPTH, Exits, Gate, replay
from jouleroute.exits.selection import Certificate
from jouleroute.study import upgrade
from jouleroute.study.run import Run
from jouleroute.tables.exits import class_guard, distilled, on_labels

# With exits; word counts and then one model; one head and no gate; word counts alone.
Kind = Literal["exit", "cascade", "fixed", "lexical"]
CONFUSIONS = 10  # listed for each contender


@dataclass(frozen=True)
class Contender:
    """One thing to compare, in notebook 06 or in the benchmark.

    Code finds it by `key`: one word for the model, as in `router`, `full` or `cut-3`, then any
    runtime and precision, as in `rival onnxruntime int8`. `name` is only for readers.
    """

    key: str
    name: str
    model: str  # the backbone's name
    kind: Kind
    arithmetic: str = "float32"
    operations: int | None = None  # of one block, for one token
    gate: Gate = FULL_DEPTH
    certified: bool = False
    folder: str | None = None  # where the run saved it to be shipped
    outputs: str = ""  # its answers are in outputs/OUTPUTS.SPLIT.npz, for each of `splits`
    splits: Sequence[str] = ()
    cut: int | None = None  # the layers that it keeps of a backbone that was cut short

    # The rest exists only while it is measured, and is not recorded.
    load: Callable[[], Any] | None = field(default=None, repr=False)  # gives what answers texts
    classes: Sequence[str] = field(default=(), repr=False)  # in the order of its own outputs
    weights: Sequence[Path] = field(default=(), repr=False)
    on_cpu: bool = field(default=False, repr=False)  # in whole or in part, whatever the device
    sorts: bool = field(default=True, repr=False)  # whether it gets its texts in order of length

    @property
    def base(self) -> str:
        """The key of the same model in float32 on our own forward pass."""
        return self.key.partition(" ")[0]

    @property
    def gated(self) -> bool:
        """Whether it has a threshold, and so a certificate against its own full depth."""
        return self.kind in ("exit", "cascade")

    @property
    def precision(self) -> str:
        return self.arithmetic.partition("-")[0]

    def to_json(self) -> dict[str, Any]:
        recorded = {one.name: getattr(self, one.name) for one in fields(self) if one.repr}
        return recorded | {"gate": self.gate.to_json()}


def recorded(record: Mapping[str, Any]) -> dict[str, Contender]:
    """By key, the contenders in notebook 06's facts or in the benchmark's measurement."""
    return {
        entry["key"]: Contender(**entry | {"gate": Gate(**entry["gate"])})
        for entry in map(upgrade.contender, record["contenders"])
    }


def of(run: Run) -> dict[str, Contender]:
    """Notebook 06's contenders."""
    return recorded(run.facts("frontier"))


def answered(run: Run, contender: Contender, split: str = "report") -> Exits:
    """Where a contender's rows left, and what it said."""
    return replay(run.outputs(f"{contender.outputs}.{split}"), contender.gate)


def gflop(run: Run, contender: Contender, split: str = "report") -> float:
    """Billions of multiplications and additions for a text, in the blocks' linear layers."""
    if not contender.operations:
        return np.nan
    exits = answered(run, contender, split)
    return (exits.layer * exits.outputs.tokens).mean() * contender.operations / 1e9


def counted_against_run(run: Run, outputs: str) -> Certificate:
    """The top head of `outputs` against the run's reference: its full depth, or the teacher."""
    ours, theirs = run.outputs("certify"), run.outputs(f"{outputs}.certify")
    reference = ours.labels if distilled(run) else ours.prediction[0, :, -1]
    answers = theirs.prediction[:1, :, -1]
    labels = ours.labels if on_labels(run) else None
    return Certificate.of([FULL_DEPTH], answers, reference, class_guard(run), labels)


def per_class(run: Run) -> pd.DataFrame:
    """Each contender on each class that it gave or should have given, its worst classes first."""
    return _for_each(run, by_class)


def confusions(run: Run) -> pd.DataFrame:
    """Each contender's commonest mistakes: `rows` texts of `label` were given `predicted`."""
    return _for_each(run, mistakes)


def _for_each(run: Run, table: Callable[[Run, np.ndarray], pd.DataFrame]) -> pd.DataFrame:
    parts = {key: table(run, answered(run, one).prediction[0]) for key, one in of(run).items()}
    return pd.concat(parts, names=["key"]).reset_index(0).reset_index(drop=True)


def by_class(run: Run, answers: np.ndarray) -> pd.DataFrame:
    """The precision and recall of these answers to the reported rows, the worst classes first."""
    classes = np.array(run.facts("task")["classes"])
    labels = run.outputs("report").labels
    present = np.union1d(labels, answers)
    precision, recall, f1, rows = precision_recall_fscore_support(
        labels, answers, labels=present, zero_division=np.nan
    )
    scores = {"rows": rows.astype(int), "precision": precision, "recall": recall, "f1": f1}
    return pd.DataFrame({"label": classes[present], **scores}).sort_values("f1", kind="stable")


def mistakes(run: Run, answers: np.ndarray) -> pd.DataFrame:
    """The commonest mistakes among these answers to the reported rows."""
    classes = np.array(run.facts("task")["classes"])
    labels = run.outputs("report").labels
    pairs = np.stack([labels, answers], 1)[answers != labels]
    kinds, counts = np.unique(pairs, axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:CONFUSIONS]
    label, predicted = classes[kinds[commonest]].T
    return pd.DataFrame({"label": label, "predicted": predicted, "rows": counts[commonest]})
