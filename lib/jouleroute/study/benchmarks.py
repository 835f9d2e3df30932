"""The built-in data sets: SST-2, BANKING77, and a bundled stand-in for each."""

import csv
import io
import json
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jouleroute import network
from jouleroute.data.task import Rows, Task
from jouleroute.errors import JouleRouteError
from jouleroute.files import BUNDLED, cache_folder, content_hash, file_hash
from jouleroute.text import identity

# SST-2, on the Hub.
REPOSITORY = "stanfordnlp/sst2"
REVISION = "8d51e7e4887a4caaa95b3fbebbf53c0490b58bbb"
FILES = {"train": "train.tsv", "validation": "dev.tsv", "test": "test.tsv"}
# Hashes of the stripped texts and labels, so that the TSV and the Hub's Parquet share them.
SST2_HASHES = {
    "train": "ff2bcab86b6981ab217e4f9ca6f9acafbe3c506b7e432f7d5f6c580d2372b19f",
    "validation": "2ac04635dd1e0631842d023717651f42aa85f3fc03ff126ab39d60aacc90b543",
    "test": "b6191df0b371903762f860d9da8af2b8623d9be35db3be8402ba7a51bbad21f9",
}
HELD_OUT_SENTENCES = 800
SST2_ADVICE = "Put GLUE's train.tsv, dev.tsv and test.tsv in $JOULEROUTE_DATA/sst2/."


def sst2() -> Task:
    """Splits: `train` phrases, `tune` sentences, unlabelled `certify` (test), `report` (dev)."""
    folder = _local_copy("sst2")
    source = (
        {name: _read_sst2(folder / file) for name, file in FILES.items()}
        if folder
        else _download_sst2()
    )
    for name, rows in source.items():
        if fingerprint(rows) != SST2_HASHES[name]:
            where = folder / FILES[name] if folder else f"{REPOSITORY} ({name})"
            raise JouleRouteError(
                f"{where} is not SST-2 as pinned: its hash differs. {SST2_ADVICE}"
            )
    train, tune = hold_out_sentences(source["train"], HELD_OUT_SENTENCES)
    splits = {
        "train": train,
        "tune": tune,
        "certify": source["test"],
        "report": source["validation"],
    }
    return Task(["negative", "positive"], splits, SST2_HASHES)


def fingerprint(rows: Rows) -> str:
    return content_hash([rows.texts, None if rows.labels is None else rows.labels.tolist()])


def hold_out_sentences(phrases: Rows, count: int) -> tuple[Rows, Rows]:
    """Return the rows left to train on, and `count` whole sentences.

    The training rows are phrases cut from sentences, with no sentence id. A row that ends like a
    sentence and is inside no other row counts as one, and every row inside it leaves with it.
    """
    words = [tuple(str(text).split()) for text in phrases.texts]
    stops = {".", "!", "?"}
    inside_another = {
        row[start:end]
        for row in words
        for end, word in enumerate(row, 1)
        if word in stops  # no other part could be taken for a sentence
        for start in range(end)
        if end - start < len(row)
    }
    sentences = {
        row: position
        for position, row in enumerate(words)
        if row not in inside_another and len(row) >= 5 and row[-1] in stops
    }
    chosen = np.sort(np.random.default_rng(0).permutation(sorted(sentences.values()))[:count])
    gone = {part for position in chosen for part in (words[position], *_parts(words[position]))}
    return phrases.take(i for i, row in enumerate(words) if row not in gone), phrases.take(chosen)


def _parts(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for size in range(1, len(words)):
        for start in range(len(words) - size + 1):
            yield words[start : start + size]


def _read_sst2(path: Path) -> Rows:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            records = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        labels = [int(record["label"]) for record in records] if "label" in records[0] else None
        return Rows.numbered((record["sentence"].strip() for record in records), labels)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise JouleRouteError(f"Cannot read {path} as SST-2 ({error!r}). {SST2_ADVICE}") from None


def _download_sst2() -> dict[str, Rows]:
    splits = network.dataset(REPOSITORY, SST2_ADVICE, revision=REVISION)
    return {
        name: Rows.numbered(
            (text.strip() for text in splits[name]["sentence"]),
            None if name == "test" else splits[name]["label"],
        )
        for name in FILES
    }


def sentiment_sample() -> Task:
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


# BANKING77, on GitHub.
COMMIT = "57ec275d8078af65b7731c2a98be812d844a6d6b"
URL = f"https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/{COMMIT}/banking_data"
BANKING77_HASHES = {
    "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
    "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
    "categories.json": "53261da888122daf2d120d925458631d9619e15d82e56052e7a42e535ce32b63",
}
SEED = 20260919
FRESH_GUARD_ROWS = 2000


def banking77() -> Task:
    """The protocol's four splits, the rows that it leaves `unused`, and their first, `fresh`."""
    files = {n: pinned_file("banking77", URL, BANKING77_HASHES, n) for n in BANKING77_HASHES}
    classes = json.loads(files["categories.json"])
    train, test = (_rows(files[name], "category", classes) for name in ("train.csv", "test.csv"))
    splits = _split_by_class(train, {"train": 32, "tune": 8, "calibration": 8})
    splits["test"] = test.take(_shuffled(range(len(test)), SEED))
    return Task(classes, splits, BANKING77_HASHES)


def intent_sample() -> Task:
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


def pinned_file(benchmark: str, url: str, hashes: dict[str, str], name: str) -> str:
    """One of a benchmark's files: from JOULEROUTE_DATA, or else downloaded once from `url`."""
    folder = _local_copy(benchmark)
    path = (folder or cache_folder() / benchmark) / name
    if not (path.exists() and file_hash(path) == hashes[name]):
        advice = f"Put {', '.join(hashes)} in $JOULEROUTE_DATA/{benchmark}/."
        if folder:
            fault = "not the pinned file: its hash differs" if path.exists() else "missing"
            raise JouleRouteError(f"{path} is {fault}. {advice}")
        network.pinned_file(f"{url}/{name}", hashes[name], path, advice)
    return path.read_bytes().decode()


def _local_copy(name: str) -> Path | None:
    """The folder for a benchmark under JOULEROUTE_DATA, if there is one."""
    root = os.environ.get("JOULEROUTE_DATA")
    folder = Path(root).expanduser() / name if root else None
    return folder if folder and folder.is_dir() else None
