"""A user's own rows as a task, with an account of every row that is set aside."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jouleroute.data import limits, usable
from jouleroute.data.columns import Wanted
from jouleroute.data.labels import match_model, own_classes
from jouleroute.data.splitting import copies, split
from jouleroute.data.table import listed
from jouleroute.data.task import Rows, Task
from jouleroute.data.usable import Source, Usable
from jouleroute.errors import JouleRouteError
from jouleroute.text import identity

SPLITS = ("train", "tune", "certify", "report")
SHARES = (0.60, 0.10, 0.15, 0.15)
RARE_BELOW = 10
SET_ASIDE = {
    "rows_above_header": "above the header",
    "rows_without_text": "without a text",
    "rows_without_label": "without a label",
    "rows_also_in_test": "also in the test data",
    "copies_set_aside": "repeating a held-out text",
}


def load(
    data: Source,
    *,
    test_data: "Source | None" = None,
    text_column: str | None = None,
    label_column: str | None = None,
    shares: Sequence[float] = SHARES,
    seed: int = 0,
    model_classes: list[str] | None = None,
    label_map: dict[str, str] | None = None,
    encoding: str | None = None,
    pair_column: str | None = None,
) -> Task:
    """Read a file, a Hub data set or a DataFrame, and split it as docs/own-data.md describes.

    `model_classes` are a fine-tuned classifier's label names, in output order. With them the
    rows need no labels, and `label_map` renames the model's labels instead of the data's.
    """
    _check_settings(shares, seed)
    # A setting read from YAML arrives as a number if it looks like one.
    text, label, pair = (
        None if c is None else str(c) for c in (text_column, label_column, pair_column)
    )
    read = usable.read(data, test_data, Wanted(text, label, pair), encoding)
    return as_task(read, *classes_of(read, model_classes, label_map or {}), shares, seed)


def as_task(
    read: list[Usable],
    classes: list[str],
    class_of: dict[str, int],
    shares: Sequence[float] = SHARES,
    seed: int = 0,
) -> Task:
    """Split the data. Test data, if it follows in `read`, becomes `report`."""
    rows, *tests = (one.rows(class_of) for one in read)
    keys = [identity(text) for text in rows.texts]
    test_keys = [identity(text) for test in tests for text in test.texts]
    if in_test := set(test_keys):
        rows = rows.take(i for i, key in enumerate(keys) if key not in in_test)
        keys = [key for key in keys if key not in in_test]
    different, also_in_test = len(set(keys)), len(read[0].ids) - len(rows)
    _check_enough(rows, different, also_in_test, classes)
    strata = [0] * len(rows) if rows.labels is None else rows.labels.tolist()
    parts = split(keys, strata, shares[:3] if tests else shares, seed)
    splits = {name: rows.take(part) for name, part in zip(SPLITS, parts)}
    if tests:
        splits["report"] = tests[0].take(sorted(group[0] for group in copies(test_keys, seed)))
    _check_pairs(splits["certify"])

    notes = usable.notes(read) | {
        "repeated_texts": len(keys) + len(test_keys) - different - len(in_test),
        "copies_set_aside": len(keys) + len(test_keys) - sum(map(len, splits.values())),
        "rows_also_in_test": also_in_test,
        "rare_classes": _rare_classes(splits, classes),
    }
    hashes = {name: one.digest() for name, one in zip(("data", "test_data"), read)}
    return Task(classes, splits, hashes, notes)


def describe(notes: Mapping[str, Any]) -> str:
    """One line on the columns read and the rows set aside, or "" if `notes` names no columns."""
    if "text_column" not in notes:
        return ""

    def columns(prefix: str) -> str:
        roles = {"text": "text", "pair": "second text", "label": "label"}
        names = {word: notes.get(f"{prefix}{role}_column") for role, word in roles.items()}
        found = [f"{word} from column {name!r}" for word, name in names.items() if name]
        return ", ".join(found) or "a text on each line"

    line = f"Read {notes['rows_read']:,} rows: {columns('')}."
    if notes["own_test_split"] and columns("test_") != columns(""):
        line += f" In the test data: {columns('test_')}."
    aside = [f"{notes[key]:,} {why}" for key, why in SET_ASIDE.items() if notes.get(key)]
    return f"{line} Set aside: {', '.join(aside)}." if aside else line


def classes_of(
    read: list[Usable], model_classes: list[str] | None, label_map: dict[str, str]
) -> tuple[list[str], dict[str, int]]:
    """The classes, and each label's class."""
    labels = Counter(label for one in read for label in one.labels or [])
    if labels and not all(one.labels for one in read):
        raise JouleRouteError(
            f"{'--test-data' if read[0].labels else '--data'} has no labels, and the other has. "
            "Label both or, with a fine-tuned --model, give --label-column none."
        )
    if model_classes is not None:
        return match_model(labels, model_classes, label_map)
    if not labels:
        raise JouleRouteError(
            "The data has no labels. Name their column with --label-column, or give a "
            "fine-tuned classifier as --model: with one, unlabelled text is enough."
        )
    return own_classes(labels, label_map)


def _check_settings(shares: Sequence[float], seed: int) -> None:
    try:
        valid = len(shares) == len(SPLITS) and min(shares) > 0 and math.isclose(sum(shares), 1)
    except TypeError:
        valid = False
    if not valid:
        raise JouleRouteError(
            f"The shares for {', '.join(SPLITS)} must be four positive numbers that add up to 1, "
            f"not {shares!r}."
        )
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise JouleRouteError(f"The seed must be a whole number from 0, not {seed!r}.")


def _check_enough(rows: Rows, different: int, also_in_test: int, classes: list[str]) -> None:
    if different < limits.MIN_TEXTS:
        besides = f", besides {also_in_test:,} rows also in the test data" if also_in_test else ""
        raise JouleRouteError(
            f"Too few rows: the data has {different} different usable texts{besides}. "
            f"At least {limits.MIN_TEXTS} are needed, and a few hundred for a useful answer."
        )
    if rows.labels is not None and len(np.unique(rows.labels)) == 1:
        raise JouleRouteError(
            f"The data has only one class, {classes[rows.labels[0]]!r}, and needs at least two. "
            "Is --label-column the right column?"
        )


def _rare_classes(splits: dict[str, Rows], classes: list[str]) -> int:
    counts = {
        name: np.bincount(rows.labels, minlength=len(classes))
        for name, rows in splits.items()
        if rows.labels is not None
    }
    if not counts:
        return 0
    if unseen := [classes[i] for i in np.flatnonzero(counts["report"] * (counts["train"] == 0))]:
        message = f"Only the test data has the labels {listed(unseen)}, so no head can learn them."
        warnings.warn(message, stacklevel=3)
    return int((np.sum(list(counts.values()), axis=0) < RARE_BELOW).sum())


def _check_pairs(rows: Rows) -> None:
    pairs = [text for text in rows.texts if isinstance(text, tuple)]
    fewest = min((len(set(map(identity, side))) for side in zip(*pairs)), default=0)
    if fewest < 0.8 * len(pairs):
        warnings.warn(
            f"The {len(pairs):,} certifying pairs have only {fewest:,} different texts on one "
            "side. The certificate covers new pairs with those texts, not pairs of new texts.",
            stacklevel=3,
        )
