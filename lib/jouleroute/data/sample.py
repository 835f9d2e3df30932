"""The bundled sentiment sample: model-written and model-labelled."""

import csv

import numpy as np

from jouleroute.data.task import Rows, Task
from jouleroute.files import BUNDLED, file_hash


def load() -> Task:
    """The bundled stand-in for SST-2: model-written and model-labelled.

    Labelled rows go 55 : 15 : 30 to train, tune and report; the unlabelled ones certify.
    """
    classes = ["negative", "positive"]
    folder = BUNDLED / "data" / "sample"
    labelled, unlabelled = folder / "sentiment.csv", folder / "sentiment_unlabelled.txt"
    with labelled.open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    rows = Rows.numbered([r["text"] for r in records], [classes.index(r["label"]) for r in records])
    order = np.random.RandomState(0).permutation(len(rows))
    train, tune, report = np.split(order, [int(0.55 * len(rows)), int(0.7 * len(rows))])
    splits = {
        "train": rows.take(train),
        "tune": rows.take(tune),
        "certify": Rows.numbered(unlabelled.read_text(encoding="utf-8").splitlines()),
        "report": rows.take(report),
    }
    return Task(classes, splits, {path.name: file_hash(path) for path in (labelled, unlabelled)})
