"""The guarded protocol's data: BANKING77, or the bundled sample, split class by class."""

import csv
import io
import json
import random
from collections.abc import Sequence

import numpy as np

from jouleroute import network
from jouleroute.data.task import Rows, Task, local_copy
from jouleroute.errors import JouleRouteError
from jouleroute.files import BUNDLED, cache_folder, file_hash
from jouleroute.text import identity

COMMIT = "57ec275d8078af65b7731c2a98be812d844a6d6b"
URL = f"https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/{COMMIT}/banking_data"
BANKING77_HASHES = {
    "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
    "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
    "categories.json": "53261da888122daf2d120d925458631d9619e15d82e56052e7a42e535ce32b63",
}
BANKING77_ADVICE = (
    "Put BANKING77's train.csv, test.csv and categories.json in $JOULEROUTE_DATA/banking77/."
)
SEED = 20260919
FRESH_GUARD_ROWS = 2000


def banking77() -> Task:
    """The protocol's four splits, the rows that it leaves `unused`, and their first, `fresh`."""
    files = {name: _pinned_file(name) for name in BANKING77_HASHES}
    classes = json.loads(files["categories.json"])
    train, test = (_rows(files[name], "category", classes) for name in ("train.csv", "test.csv"))
    splits = _split_by_class(train, {"train": 32, "tune": 8, "calibration": 8})
    splits["test"] = test.take(_shuffled(range(len(test)), SEED))
    return Task(classes, splits, BANKING77_HASHES)


def sample() -> Task:
    path = BUNDLED / "data" / "sample" / "intents.csv"
    content = path.read_text(encoding="utf-8")
    classes = sorted({record["label"] for record in csv.DictReader(io.StringIO(content))})
    per_class = {"train": 12, "tune": 4, "calibration": 4, "test": 6}
    splits = _split_by_class(_rows(content, "label", classes), per_class)
    return Task(classes, splits, {path.name: file_hash(path)})


def repeated_test_rows(task: Task) -> dict[str, list[int]]:
    """For each other split, the ids of the test rows whose text also occurs in it."""
    test, repeats = task.splits["test"], {}
    for name in ("train", "tune", "calibration"):
        seen = {str(text).strip().casefold() for text in task.splits[name].texts}
        repeated = [str(text).strip().casefold() in seen for text in test.texts]
        repeats[name] = sorted(test.ids[repeated].tolist())
    return repeats


def _split_by_class(rows: Rows, per_class: dict[str, int]) -> dict[str, Rows]:
    assert rows.labels is not None
    chosen: dict[str, list[int]] = {name: [] for name in per_class}
    unused: list[int] = []
    for label in range(rows.labels.max() + 1):
        left = _shuffled(np.flatnonzero(rows.labels == label).tolist(), SEED + label)
        for name, size in per_class.items():
            chosen[name] += left[:size]
            left = left[size:]
        unused += left
    splits = {name: rows.take(_shuffled(ids, SEED)) for name, ids in chosen.items()}
    unused = _shuffled(sorted(unused), SEED)
    first_copies = {identity(rows.texts[row]): row for row in reversed(unused)}.values()
    distinct = sorted(first_copies, key=unused.index)
    return splits | {"fresh": rows.take(unused[:FRESH_GUARD_ROWS]), "unused": rows.take(distinct)}


def _shuffled(ids: Sequence[int], seed: int) -> list[int]:
    order = list(ids)
    random.Random(seed).shuffle(order)
    return order


def _rows(content: str, label_column: str, classes: list[str]) -> Rows:
    records = list(csv.DictReader(io.StringIO(content, newline="")))
    labels = [classes.index(record[label_column]) for record in records]
    return Rows.numbered((record["text"] for record in records), labels)


def _pinned_file(name: str) -> str:
    folder = local_copy("banking77")
    path = (folder or cache_folder() / "banking77") / name
    if not (path.exists() and file_hash(path) == BANKING77_HASHES[name]):
        if folder:
            fault = "not BANKING77 as pinned: its hash differs" if path.exists() else "missing"
            raise JouleRouteError(f"{path} is {fault}. {BANKING77_ADVICE}")
        network.pinned_file(f"{URL}/{name}", BANKING77_HASHES[name], path, BANKING77_ADVICE)
    return path.read_bytes().decode()
