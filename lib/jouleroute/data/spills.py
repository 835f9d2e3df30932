"""Texts that were split at their commas, and so run on into columns with no name."""

import warnings
from dataclasses import replace
from itertools import takewhile

from jouleroute.data.columns import Columns
from jouleroute.data.table import Table, as_text, listed
from jouleroute.errors import JouleRouteError
from jouleroute.text import QuotingWarning


def joined(table: Table, found: Columns) -> Table:
    """The table with such cells put back at the end of their text, and their columns emptied."""
    for text in (found.text, found.pair):
        if text is not None and not table.unnamed(text):
            table = _joined(table, text, found)
    return table


def _joined(table: Table, text: int, found: Columns) -> Table:
    following = range(text + 1, len(table.names))
    extra = set(takewhile(lambda i: table.unnamed(i) and i not in found, following))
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
