"""CSV, TSV and plain lines: find the separator, and tell quoting from stray quotes."""

import csv
import re
import statistics
from collections.abc import Iterator
from itertools import islice

from jouleroute.data import limits
from jouleroute.data.columns import EXACT, SAMPLE_ROWS, Wanted, find_header, from_rows
from jouleroute.data.table import Table, as_text
from jouleroute.errors import JouleRouteError

SEPARATORS = "\t;|,"  # Ties go to the first, which is the least likely to be part of a text.
_ADVICE = "Put each such cell in double quotes, and double the quotes inside it."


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
    def checked() -> Iterator[list[str]]:
        started = False  # A title above the table may hold any number of separators.
        for number, row in _rows(lines, separator, width):
            # A spreadsheet that split a text at its commas also padded the header.
            if started and any(row[named:]):
                raise JouleRouteError(
                    f"Line {number:,} has {len(row)} cells, and the table has {named} columns. "
                    f"Some cell holds a {separator!r} or a stray quote. {_ADVICE} "
                    "If there are more columns, name them in the header."
                )
            started = started or (len(row) == width and row == (header or row) and any(row))
            if len(row) > 1 or any(row):  # A blank line is no row.
                yield row

    sample = _sample(lines, separator)
    header = sample[found[1]] if (found := find_header(sample, wanted)) else []
    named = max((i for i, name in enumerate(header, 1) if name), default=width)
    return from_rows(checked(), wanted)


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
    """Yield (line number, cells). `width` is the number of columns, or 0 if it is not known yet.

    A line whose quotes are not valid quoting keeps them as text. Left to itself, `csv` would
    join it with the lines below, up to the next quote.
    """
    quote = _quote(lines, separator)
    position, started = 0, False
    while position < len(lines):
        line = lines[position]
        row, used = line.split(separator) if separator else [line], 1
        if quote and quote in line:
            following = (lines[i] + "\n" for i in range(position, len(lines)))
            reader = csv.reader(
                following,
                delimiter=separator or "\0",
                quotechar=quote,
                skipinitialspace=True,
                strict=True,
            )
            try:
                row, used = next(reader), reader.line_num
            except csv.Error:
                if started and len(row) < width:
                    raise JouleRouteError(
                        f"Line {position + 1:,} opens a quote that is not closed properly within "
                        f"{limits.MAX_TEXT_CHARACTERS:,} characters. {_ADVICE}"
                    ) from None
                row = [_unquoted(cell, quote) for cell in row]
        started = started or len(row) == width
        yield position + 1, [as_text(cell) for cell in row]
        position += used


def _quote(lines: list[str], separator: str | None) -> str | None:
    """The writer's quote mark. A TSV's may have used none, so that even `"Yes"` keeps its own."""
    cell = r"(?:^|[,;|\t]) ?{0}[^{0}]*{0}(?=[,;|\t]|$)"
    head = lines[:SAMPLE_ROWS]
    single, double = (sum(bool(re.search(cell.format(q), line)) for line in head) for q in "'\"")
    if single > len(head) / 10 + double:
        return "'"
    widths = [line.count("\t") + 1 for line in lines if "\t" in line] if separator == "\t" else []
    quoted = [line.split("\t") for line in lines if '"' in line] if widths else []
    # Whole rows, some with a quote inside a cell that is not itself in quotes.
    whole = quoted and set(map(len, quoted)) == {statistics.mode(widths)}
    stray = any('"' in cell and _unquoted(cell, '"') == cell for row in quoted for cell in row)
    return None if whole and stray and not lines[0].startswith('"') else '"'


def _unquoted(cell: str, quote: str) -> str:
    whole = re.fullmatch(rf"\s*{quote}((?:[^{quote}]|{quote * 2})*+){quote}\s*", cell)
    return whole[1].replace(quote * 2, quote) if whole else cell
