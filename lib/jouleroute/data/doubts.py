"""Signs that a table which reads without error is not read as its owner means it."""

import re
import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from jouleroute.data.columns import EXACT, SAMPLE_ROWS, Columns, Wanted, repeats
from jouleroute.data.table import Table, listed
from jouleroute.errors import JouleRouteError
from jouleroute.text import QuotingWarning

_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|\S+")  # Thai, Japanese and Chinese use no spaces.
_TAG = re.compile(r"__\w+__\S+|[^\W\d]+:\w+|\[\w+\]|^\d+(?=\t)")


def check(table: Table, wanted: Wanted, found: Columns) -> None:
    """Refuse a reading that is surely wrong, and warn of one that may be."""
    unused = [i for i in range(len(table.names)) if i not in found]
    texts = table.texts(found.text)
    labels = [] if found.label is None else table.texts(found.label)
    doubts = [
        not wanted.text and _rival_text(table, wanted, found.text, unused),
        not wanted.label and found.label is not None and _rival_label(table, found.label, unused),
        not any(table.names) and _unknown_header(texts, labels, wanted.every_row),
        _label_in_text(texts[:SAMPLE_ROWS], labels),
        wanted.every_row and table.skipped and f"Rows skipped above the header: {table.skipped}.",
    ]
    for doubt in filter(None, doubts):
        warnings.warn(doubt if isinstance(doubt, Warning) else str(doubt), stacklevel=2)


def _rival_text(table: Table, wanted: Wanted, text: int, unused: list[int]) -> str | None:
    words = _mean_words(table.column(text))
    fit = wanted.fit("text", table.names[text])
    if words >= 1.5 and fit == EXACT:
        return None
    if not (words or fit) and any(table.names):
        raise JouleRouteError(f"No column seems to hold text: {table.title(text)!r} has no words.")
    rivals = [table.title(i) for i in unused if _mean_words(table.column(i)) > 1.5 * max(1, words)]
    choice = f"{listed(rivals)} holds more words. Choose with --text-column."
    if rivals and words < 1.5:
        raise JouleRouteError(f"{table.title(text)!r} seems to hold ids or links, and {choice}")
    return f"The text is read from {table.title(text)!r}, but {choice}" if rivals else None


def _rival_label(table: Table, label: int, unused: list[int]) -> str | None:
    if Wanted().fit("label", table.names[label]) == EXACT:
        return None
    if rivals := [table.title(i) for i in unused if repeats(table.column(i))]:
        return (
            f"The label is read from {table.title(label)!r}, but {listed(rivals)} could hold "
            "labels too. Choose with --label-column."
        )
    return None


def _unknown_header(texts: list[str], labels: list[str], must_line_up: bool) -> Warning | None:
    if labels.count(labels[0]) == 1 if labels else must_line_up and len(texts[0].split()) == 1:
        return QuotingWarning(
            "The first row, {}, is read as data. If it is a "
            "header, give the columns by name, as in --text-column.",
            listed(texts[:1] + labels[:1]),
        )
    return None


def _label_in_text(texts: list[str], labels: list[str]) -> Warning | None:
    """Texts that nearly all start or end with their label, or with a tag that could be one."""
    if labels:
        ends = [re.findall(r"[^\W_]+", text.casefold()) for text in texts]
        names = [re.findall(r"[^\W_]+", label.casefold()) for label in labels[: len(ends)]]
        leaks = [
            n and n in (w[: len(n)], w[1 : len(n) + 1], w[-len(n) :]) for w, n in zip(ends, names)
        ]
        if fmean(map(bool, leaks)) > 0.9:
            return QuotingWarning(
                "The texts hold their own label, as in {}. That leak makes any "
                "accuracy meaningless: take it out.",
                listed(texts[:1]),
            )
        return None
    tags = [found[0] for text in texts if (found := _TAG.match(text))]
    if len(tags) > 0.9 * len(texts) and repeats(tags):
        return QuotingWarning(
            "The texts start with a prefix such as {}, which is read as part of them. "
            "If it is a label, give it a column of its own.",
            repr(tags[0]),
        )
    return None


def _mean_words(values: Sequence[Any]) -> float:
    cells = [value for value in values[:SAMPLE_ROWS] if isinstance(value, str) and value]
    # A time stamp has spaces too, but no letters.
    counts = [sum(any(map(str.isalpha, w)) for w in _WORD.findall(cell[:2000])) for cell in cells]
    return fmean(counts or [0])
