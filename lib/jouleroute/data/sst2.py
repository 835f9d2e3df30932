"""GLUE's SST-2, from JOULEROUTE_DATA or the Hub, with whole sentences held out for tuning."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jouleroute import network
from jouleroute.data.task import Rows, Task, local_copy
from jouleroute.errors import JouleRouteError
from jouleroute.files import content_hash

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


def load() -> Task:
    """Splits: `train` phrases, `tune` sentences, unlabelled `certify` (test), `report` (dev)."""
    folder = local_copy("sst2")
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
