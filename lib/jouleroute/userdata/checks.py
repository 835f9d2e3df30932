"""Catch a table that reads without error, but not as its owner means it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import fmean
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.text import QuotingWarning, Text, identity
from jouleroute.userdata.columns import EXACT, SAMPLE_ROWS, Columns, Wanted, repeats
from jouleroute.userdata.table import Table, as_text, listed

_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Japanese and Chinese put no space between words
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_MARKUP = re.compile(r"(?is)<(style|script)\b[^<]*+|<[a-z/!?][^<>]*+>")
_TAG = re.compile(r"__\w+__\S+|[^\W\d]+:\w+|\[\w+\]|^\d+(?=\t)")


def check(table: Table, wanted: Wanted, found: Columns) -> None:
    """Refuse a reading that is surely wrong, and warn of one that may be."""
    unused = [i for i in range(len(table.names)) if i not in (*found, *found.more_text)]
    texts = found.first_texts(table)
    labels = [] if found.label is None else table.texts(found.label)
    messages = [
        not wanted.text and _other_text_column(table, wanted, found.text, unused),
        not wanted.label
        and found.label is not None
        and _other_label_column(table, found.label, unused),
        not any(table.names) and _unknown_header(texts, labels, wanted.every_row),
        _label_in_text(texts[:SAMPLE_ROWS], labels),
        markup_warning(texts[:SAMPLE_ROWS]),
        wanted.every_row and table.skipped and f"Rows skipped above the header: {table.skipped}.",
    ]
    for message in filter(None, messages):
        warnings.warn(message if isinstance(message, Warning) else str(message), stacklevel=2)


def markup_warning(texts: Sequence[Text]) -> str | None:
    """What to say if many texts are mostly tags, style sheets and scripts."""
    joined = [text if isinstance(text, str) else " ".join(text) for text in texts]
    marked_up = sum(len(_MARKUP.sub("", text)) < len(text) / 2 for text in joined)
    if marked_up <= len(joined) / 10:
        return None
    return (
        f"{marked_up / len(joined):.0%} of the texts are mostly HTML or XML markup, which the "
        "model reads in place of their words. Take the markup out first, as BeautifulSoup's "
        "get_text does."
    )


def warn_of_several_labels(texts: Sequence[Text], labels: Sequence[str]) -> None:
    """Multi-label data is often written with a row for each label."""
    labels_of = defaultdict(set)
    for text, label in zip(texts, labels):
        if label and text:
            labels_of[identity(text)].add(label.casefold())
    several = sum(len(own) > 1 for own in labels_of.values())
    if several > max(2, 0.02 * len(labels_of)):
        warnings.warn(
            f"{several:,} of the {len(labels_of):,} different texts have several labels, each in a "
            "row of its own. Multi-label data is not supported: a text gets one answer, and its "
            "other labels count as errors. Keep one label for each text.",
            stacklevel=2,
        )


def _other_text_column(table: Table, wanted: Wanted, text: int, unused: list[int]) -> str | None:
    words = _mean_words(table.column(text))
    fit = wanted.fit("text", table.names[text])
    if words >= 1.5 and fit == EXACT:
        return None
    if not (words or fit) and any(table.names):
        raise JouleRouteError(f"No column seems to hold text: {table.title(text)!r} has no words.")
    others = [table.title(i) for i in unused if _mean_words(table.column(i)) > 1.5 * max(1, words)]
    choice = f"{listed(others)} holds more words. Choose with --text-column."
    if others and words < 1.5:
        raise JouleRouteError(f"{table.title(text)!r} seems to hold ids or links, and {choice}")
    return f"The text is read from {table.title(text)!r}, but {choice}" if others else None


def _other_label_column(table: Table, label: int, unused: list[int]) -> str | None:
    if Wanted().fit("label", table.names[label]) == EXACT:
        return None
    if others := [table.title(i) for i in unused if repeats(table.column(i))]:
        return (
            f"The label is read from {table.title(label)!r}, but {listed(others)} could hold "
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
    cells = [value for value in values[:SAMPLE_ROWS] if isinstance(value, str) and value.strip()]
    # A time stamp has spaces too, but no letters.
    counts = [sum(any(map(str.isalpha, w)) for w in _WORD.findall(cell[:2000])) for cell in cells]
    return fmean(counts or [0])


def join_spilled_cells(table: Table, found: Columns) -> Table:
    """Put back together each text that was split at its commas into columns with no name."""
    for text in found.of_text:
        if not table.unnamed(text):
            table = _join_onto(table, text, found)
    return table


def _join_onto(table: Table, text: int, found: Columns) -> Table:
    following = range(text + 1, len(table.names))
    used = (*found, *found.more_text)
    extra = set(takewhile(lambda i: table.unnamed(i) and i not in used, following))
    rests: dict[int, list[str]] = {}
    for position in sorted(extra):
        for row, value in enumerate(table.column(position)):
            if cell := as_text(value):
                rests.setdefault(row, []).append(cell)
    if not rests:
        return table
    texts, first = list(table.texts(text)), min(rests)
    if len(rests) > len(texts) / 2:
        raise JouleRouteError(
            f"Most rows have a cell with no column name after their text, as data row {first + 1:,}"
            f" has {listed(rests[first][:1])}. Name the column or, if it is text, join the cells."
        )
    between = f"{table.separator.strip()} "
    for row, rest in rests.items():
        texts[row] = between.join(filter(None, [texts[row], *rest]))
    message = (
        f"In {len(rests):,} of {len(texts):,} rows the text spills into columns with no name, "
        f"first in data row {first + 1:,}: {{}}. Those cells are joined to "
        "the end of the text. If they are no part of it, name their columns."
    )
    warnings.warn(QuotingWarning(message, listed(rests[first], 3)), stacklevel=2)
    changed = {text: texts} | dict.fromkeys(extra, [""] * len(texts))
    return replace(table, column=lambda i: changed[i] if i in changed else table.column(i))
