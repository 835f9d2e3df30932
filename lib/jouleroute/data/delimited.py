"""CSV, TSV and plain lines: find the separator and the header."""

import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from jouleroute.data import limits, quoting
from jouleroute.data.columns import EXACT, SAMPLE_ROWS, Wanted, find, find_header, from_rows
from jouleroute.data.table import Table, as_text
from jouleroute.errors import JouleRouteError

SEPARATORS = "\t;|,"  # Ties go to the first, which is the least likely to be part of a text.


def read(lines: list[str], wanted: Wanted, tabular: bool) -> Table:
    """`tabular` says that the file's name promises a table, as .csv does and .txt does not."""
    separators = SEPARATORS
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE)):
        separators, lines, tabular = hint[1], ["", *lines[1:]], True
    if found := headed(lines, wanted, tabular, separators):
        return _table(lines, *found, wanted)
    first = next((as_text(line).strip('"') for line in lines if line.strip()), "")
    if wanted.fit("text", first) == EXACT:
        return _one_column(lines, wanted, tabular=True)
    # Prose is full of commas, so they only make columns in a file that is said to have some.
    asked = (wanted.text, wanted.label, wanted.pair, wanted.group)
    numbered = any((name or "").isdecimal() for name in asked)
    allowed = separators if tabular or numbered or (wanted.label and not wanted.no_labels) else "\t"
    samples = {separator: _sample(lines, separator) for separator in allowed}
    if split := {key: _even(rows) for key, rows in samples.items() if _split(rows) > 0.8}:
        separator = max(split, key=split.__getitem__)
        return _table(lines, separator, statistics.mode(map(len, samples[separator])), wanted)
    return _one_column(lines, wanted, tabular)


def headed(
    lines: list[str], wanted: Wanted, tabular: bool, separators: str = SEPARATORS
) -> tuple[str, int] | None:
    """The separator and the width, if the lines have a header of several columns."""
    headers = {}
    for separator in separators:
        if tabular or separator == "\t":  # Before the search for a header, which reads every cell.
            widths = [line.count(separator) + 1 for line in lines[:SAMPLE_ROWS] if line]
            limits.check_columns(statistics.median_low(widths or [0]))
        rows = _sample(lines, separator)
        if not (found := find_header(rows, wanted)):
            continue
        score, (header, *below) = found[0], rows[found[1] :]
        # In a line of prose, a word between two commas can pass for a column's name.
        needed = 0.5 if score > EXACT else 0.9
        regular = score >= (2 if below else EXACT + 1) and _even([header, *below]) >= needed
        if len(header) > 1 and (regular or tabular and (not below or _split(below) > 0.5)):
            headers[separator] = score, len(header)
    best = max(headers, key=headers.__getitem__, default=None)
    return (best, headers[best][1]) if best else None


def _table(lines: list[str], separator: str, width: int, wanted: Wanted) -> Table:
    overlong: list[tuple[int, int]] = []

    def rows() -> Iterator[list[str]]:
        started = False  # A title above the table may hold any number of separators.
        for number, row in _rows(lines, separator, width):
            if started and any(row[named:]):
                overlong.append((number, len(row)))
            started = started or (len(row) == width and row == (header or row) and any(row))
            if len(row) > 1 or any(row):  # A blank line is no row.
                yield row

    sample = _sample(lines, separator)
    header = sample[found[1]] if (found := find_header(sample, wanted)) else []
    named = max((i for i, name in enumerate(header, 1) if name), default=width)
    table = replace(from_rows(rows(), wanted), separator=separator)
    # Extra cells can be given back to a text in the last column. Elsewhere they displace others.
    if overlong and not (header and named - 1 in find(table, wanted)[:2]):
        number, cells = overlong[0]
        raise JouleRouteError(
            f"Line {number:,} has {cells} cells, and the table has {named} columns. "
            f"Some cell holds a {separator!r} or a stray quote. {quoting.ADVICE} "
            "If there are more columns, name them in the header."
        )
    return table


def _one_column(lines: list[str], wanted: Wanted, tabular: bool) -> Table:
    rows = (row[0] for _, row in _rows(lines, None, 1)) if tabular else map(as_text, lines)
    texts = [text for text in rows if text or wanted.every_row]
    name, skipped = "", 0
    for position, text in enumerate(texts[:5] if tabular else []):
        if wanted.fit("text", text) >= (EXACT if any(texts[:position]) else 2):
            name, skipped, texts = text, position, texts[position + 1 :]
            break
    limits.check_rows(len(texts))
    return Table([name] if name or texts else [], lambda _: texts, skipped)


def _sample(lines: list[str], separator: str) -> list[list[str]]:
    rows = (row for _, row in _rows(lines[: 50 * SAMPLE_ROWS], separator, 0) if any(row))
    return list(islice(rows, SAMPLE_ROWS))


def _even(rows: list[list[str]]) -> float:
    """The share of the rows that have as many cells as is usual, or 0 if that is one."""
    widths = [len(row) for row in rows]
    return widths.count(usual) / len(widths) if (usual := statistics.mode(widths)) > 1 else 0


def _split(rows: list[list[str]]) -> float:
    """The share of the rows that have several cells."""
    return sum(len(row) > 1 for row in rows) / max(1, len(rows))


def _rows(lines: list[str], separator: str | None, width: int) -> Iterator[tuple[int, list[str]]]:
    for number, row in quoting.rows(lines, separator, width):
        yield number, [as_text(cell) for cell in row]
