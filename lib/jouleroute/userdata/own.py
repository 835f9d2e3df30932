"""A user's own rows as a task, with an account of every row that is set aside."""

import math
import warnings
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from jouleroute.data.splitting import groups_of, held_out, links, split
from jouleroute.data.task import Rows, Task
from jouleroute.data.unlabelled import with_unlabelled
from jouleroute.errors import JouleRouteError
from jouleroute.files import content_hash
from jouleroute.text import identity
from jouleroute.userdata import incoming, limits, usable
from jouleroute.userdata.columns import Wanted
from jouleroute.userdata.labels import match_model, own_classes
from jouleroute.userdata.table import listed
from jouleroute.userdata.usable import Usable

SPLITS = ("train", "tune", "certify", "report")
SHARES = (0.60, 0.10, 0.15, 0.15)
RARE_BELOW = 10
USEFUL = 200  # independent rows; fewer leave about 30 to certify on
SET_ASIDE = {
    "rows_above_header": "above the header",
    "rows_without_text": "without a text",
    "unlabelled_set_aside": "unlabelled and related to a held-out row, or not needed",
    "rows_also_in_test": "related to the test data",
    "copies_set_aside": "related to a held-out row",
}


def as_task(
    read: list[Usable],
    classes: list[str],
    class_of: dict[str, int],
    shares: Sequence[float] = SHARES,
    seed: int = 0,
    trained_on: Container[str] = (),
    more: Rows | None = None,
) -> Task:
    """Split the data as docs/splits.md describes. Any test data in `read` becomes `report`.

    No row is held out whose group has a link in `trained_on`. `more` holds unlabelled texts, which
    count as the data's own rows with a blank label do.
    """
    _check_settings(shares, seed)
    rows, *tests = (one.rows(class_of) for one in read)
    test = tests[0] if tests else None
    if test:
        _require_shared_classes(rows, test, classes)
        rows = unrelated(rows, test)
    also_in_test = len(read[0].ids) - len(rows)
    independent = [len(set(groups_of(one.texts, one.named))) for one in (rows, *tests)]
    _check_enough(rows, independent[0], also_in_test, classes)
    parts = _splits(rows, test, shares, seed, trained_on)
    hashes = {name: one.digest() for name, one in zip(("data", "test_data"), read)}
    if also_in_test > len(rows):
        warnings.warn(
            f"{also_in_test:,} of the {len(read[0].ids):,} rows are related to the test data, and "
            "are set aside. To use them, join the two files and give no --test-data.",
            stacklevel=2,
        )
    splits = dict(zip(SPLITS, parts))
    texts = [text for one in (rows, *tests) for text in one.texts]
    notes = usable.notes(read) | {
        "independent_rows": sum(independent),
        "repeated_texts": len(texts) - len(set(map(identity, texts))),
        "copies_set_aside": len(texts) - sum(map(len, parts)),
        "rows_also_in_test": also_in_test,
        "rare_classes": _rare_classes(splits, classes),
    }
    if extra := [part for part in (read[0].unlabelled, more) if part]:
        unlabelled = Rows.joined(extra)
        splits = with_unlabelled(splits, unlabelled, seed, trained_on)
        used = sum(map(len, splits.values())) - sum(map(len, parts))
        notes |= {"unlabelled_rows": used, "unlabelled_set_aside": len(unlabelled) - used}
        hashes["unlabelled"] = content_hash(unlabelled.texts)
    names = {role: notes.get(f"{role}_column") for role in ("text", "pair", "label", "group")}
    names["text"] = [names["text"]] if isinstance(names["text"], str) else names["text"]
    names["renamed"] = {label: classes[i] for label, i in class_of.items() if label != classes[i]}
    return Task(classes, splits, hashes, notes, columns=names if names["text"] else None)


def read_unlabelled(source: str, data: Usable, encoding: str | None) -> Rows:
    """More texts for `data`, from lines or from a table with the same columns."""
    named = {role: data.columns.get(f"{role}_column") for role in ("text", "pair", "group")}
    named["text"] = [named["text"]] if isinstance(named["text"], str) else named["text"] or []
    pairs = not isinstance(data.texts[0], str)
    wanted = Wanted(label="none", pair=None if pairs else "none", remembered=named)
    found = incoming.read(source, wanted, encoding)
    if any(isinstance(text, str) == pairs for text in found.texts):
        raise JouleRouteError(f"The data holds pairs of texts, and {source} does not.")
    ids = data.counts["rows_read"] + np.arange(len(found.texts))
    rows = Rows(ids, found.texts, None, found.groups)
    rows = rows.take(row for row, text in enumerate(found.texts) if text and all(text))
    if not len(rows):
        raise JouleRouteError(f"{source} holds no texts.")
    return rows


def preview(
    read: list[Usable], label_map: dict[str, str], more: Rows | None = None
) -> dict[str, Any]:
    """How a run would read and split these rows. docs/own-data.md lists the keys."""
    labels = [label for one in read for label in one.labels or []]
    classes, class_of = classes_of(read, None if labels else [], label_map)
    counts = Counter(class_of[label] for label in labels)
    try:
        task = as_task(read, classes, class_of, more=more)
        notes, splits = task.notes, {name: len(rows) for name, rows in task.splits.items()}
    except JouleRouteError as error:  # How it is read is worth seeing all the same.
        warnings.warn(f"A run would stop. {error}", stacklevel=1)
        notes, splits = usable.notes(read), None
    return {
        **{key: value for key, value in notes.items() if key.endswith("_column")},
        **{key: one.encoding for key, one in zip(("encoding", "test_encoding"), read)},
        "rows": sum(len(one.ids) for one in read),
        "classes": {name: counts[i] for i, name in enumerate(classes)},
        **notes,
        "splits": splits,
        "first_rows": [
            {"text": text, "label": classes[class_of[labels[i]]] if labels else None}
            for i, text in enumerate(read[0].texts[:3])
        ],
    }


def describe(notes: Mapping[str, Any]) -> str:
    """One line on the columns read and the rows set aside, or "" if `notes` names no columns."""
    if "text_column" not in notes:
        return ""

    def columns(prefix: str) -> str:
        roles = {"text": "text", "pair": "second text", "label": "label", "group": "group"}
        names = {word: notes.get(f"{prefix}{role}_column") for role, word in roles.items()}
        found = [
            f"{word} from column {name!r}"
            if isinstance(name, str)
            else f"{word} from columns {' and '.join(map(repr, name))}"
            for word, name in names.items()
            if name
        ]
        return ", ".join(found) or "a text on each line"

    line = f"Read {notes['rows_read']:,} rows: {columns('')}."
    if notes["own_test_split"] and columns("test_") != columns(""):
        line += f" In the test data: {columns('test_')}."
    if "independent_rows" in notes:
        line += f" They count as {notes['independent_rows']:,} independent rows."
    if notes.get("unlabelled_rows"):
        line += f" Unlabelled texts that are used too: {notes['unlabelled_rows']:,}."
    aside = [f"{notes[key]:,} {why}" for key, why in SET_ASIDE.items() if notes.get(key)]
    return f"{line} Set aside: {', '.join(aside)}." if aside else line


def classes_of(
    read: list[Usable], model_classes: list[str] | None, label_map: dict[str, str]
) -> tuple[list[str], dict[str, int]]:
    """The classes, and each label's class.

    `model_classes` are a fine-tuned classifier's label names, in output order. With them the
    rows need no labels, and `label_map` renames the model's labels instead of the data's.
    """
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


def _check_enough(rows: Rows, independent: int, also_in_test: int, classes: list[str]) -> None:
    if independent < limits.MIN_TEXTS:
        besides = f", besides {also_in_test:,} rows related to the test data" * bool(also_in_test)
        raise JouleRouteError(
            f"Too few rows: the data counts as {independent} independent{besides}. At least "
            f"{limits.MIN_TEXTS} are needed, and a few hundred for a useful answer."
            f"{_why_few(rows, independent)}"
        )
    if independent < USEFUL and len(rows) > 5 * independent:
        few = f"The {len(rows):,} rows count as only {independent} independent ones."
        warnings.warn(few + _why_few(rows, independent), stacklevel=3)
    if rows.labels is not None and len(np.unique(rows.labels)) == 1:
        raise JouleRouteError(
            f"The data has only one class, {classes[rows.labels[0]]!r}, and needs at least two. "
            "Is --label-column the right column?"
        )


def _why_few(rows: Rows, independent: int) -> str:
    """What joins the most rows, and the way forward."""
    if independent == len(rows):
        return ""
    by_text = len(set(groups_of(rows.texts)))
    if by_text > 2 * independent:
        return (
            " Rows that share --group-column count once, and a text that two groups share joins "
            "them. Take out stock texts such as a greeting, or name a column of smaller groups."
        )
    if isinstance(rows.texts[0], str):
        return " Texts that differ only in digits, punctuation or a name count once. Add others."
    return (
        " Pairs that share a text count once. Add pairs of other texts. Or, if new pairs will "
        "share these same texts, as with a fixed list of queries, join each pair into one text."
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


def _links(rows: Rows) -> list[list[str]]:
    return links(rows.texts, rows.named)


def _require_shared_classes(rows: Rows, test: Rows, classes: list[str]) -> None:
    if rows.labels is None or test.labels is None or np.isin(test.labels, rows.labels).any():
        return
    theirs = listed(classes[label] for label in np.unique(test.labels))
    ours = listed(classes[label] for label in np.unique(rows.labels))
    raise JouleRouteError(
        f"No test row has a label of the training data: the test data has {theirs}, and the "
        f"training data {ours}. If the test labels are hidden, give no --test-data. If they are "
        "written another way, rename them with --label-map."
    )


def unrelated(rows: Rows, test: Rows) -> Rows:
    """The rows that share no link with a test row.

    Chains are not followed: in pair data they reach most rows, and those tell a model nothing of
    the test's texts.
    """
    linked = _links(Rows.joined([rows, test]))
    in_test = {link for own in linked[len(rows) :] for link in own}
    return rows.take(i for i, own in enumerate(linked[: len(rows)]) if in_test.isdisjoint(own))


def _splits(
    rows: Rows, test: Rows | None, shares: Sequence[float], seed: int, trained_on: Container[str]
) -> list[Rows]:
    labels = [0] * len(rows) if rows.labels is None else rows.labels.tolist()
    positions = split(rows.texts, labels, shares[: 3 if test else 4], seed, rows.named, trained_on)
    parts = [rows.take(part) for part in positions]
    if test:
        groups = groups_of(test.texts, test.named)
        seen = {g for g, own in zip(groups, _links(test)) if any(k in trained_on for k in own)}
        fresh = [i for i in held_out(test.texts, groups, seed) if groups[i] not in seen]
        if not fresh:
            raise JouleRouteError(
                "The model was trained on every row of the test data, or on its relatives. Give "
                "other --test-data, or none."
            )
        parts.append(test.take(fresh))
    return parts
