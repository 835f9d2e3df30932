"""Lines as rows of cells: which mark quotes a cell, and which quotes are only part of a text."""

import csv
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache

from jouleroute.data import limits
from jouleroute.errors import JouleRouteError

ADVICE = "Put each such cell in double quotes, and double the quotes inside it."
HEAD_LINES = 200
# One or two lines of a text often have just as many commas as a row has. More seldom do.
SUSPECT_LINES = 4


def rows(lines: list[str], separator: str | None, width: int) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells). `width` is the number of columns, or 0 if it is not known yet."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    return _rows(lines, separator, _mark(lines, separator), width)


def _rows(
    lines: list[str], separator: str | None, mark: str | None, width: int
) -> Iterator[tuple[int, list[str]]]:
    """A line whose quotes are not valid quoting keeps them as text.

    Left to itself, `csv` would join it with the lines below, up to the next quote.
    """

    @cache
    def known() -> set[tuple[int, str]]:
        cells = (cell for _, row in _rows(lines, separator, mark, 0) for cell in enumerate(row))
        return {(i, cell.strip()) for i, cell in cells if cell.strip()}

    def holds_rows(start: int, count: int) -> bool:
        """Whether a quoted cell's lines are rows, between a stray quote and, say, an inch mark."""
        inside = [line.split(separator) for line in lines[start : start + count] if line.strip()]
        if width < 2 or any(len(row) != width for row in inside):
            return False
        # Rows have a column, such as the labels', whose values turn up in the other rows too.
        seen = Counter(
            i for row in inside for i, cell in enumerate(row) if (i, cell.strip()) in known()
        )
        stray = max(seen.values(), default=0) > (len(inside) + 1) / 2
        if stray or (len(inside) >= SUSPECT_LINES and all(row[-1].strip() for row in inside)):
            taken = (
                "rows, with their quotes as text" if stray else "one row, though each could be one"
            )
            warnings.warn(
                f"Line {start + 1:,} opens a quote that line {start + count:,} closes. Those lines "
                f"are read as {taken}. If a text holds a quote, put it in double quotes, and "
                "double the quotes inside it.",
                stacklevel=2,
            )
        return stray

    position, started = 0, False
    while position < len(lines):
        line = lines[position]
        row, used = line.split(separator) if separator else [line], 1
        if mark and mark in line:
            following = (lines[i] + "\n" for i in range(position, len(lines)))
            reader = csv.reader(
                following,
                delimiter=separator or "\0",
                quotechar=mark,
                skipinitialspace=True,
                strict=True,
            )
            try:
                quoted = next(reader)
                if reader.line_num == 1 or not holds_rows(position, reader.line_num):
                    row, used = quoted, reader.line_num
            except csv.Error as error:
                too_long = "field limit" in str(error)
                if too_long and len(row) != width or started and len(row) < width:
                    raise JouleRouteError(_unclosed(position + 1, too_long)) from None
                row = [_unquoted(cell, mark) for cell in row]
        started = started or len(row) == width
        yield position + 1, row
        position += used


def _unclosed(line: int, too_long: bool) -> str:
    if too_long:
        return (
            f"Line {line:,} starts a quoted cell that is longer than the limit of "
            f"{limits.MAX_CELL_CHARACTERS:,} characters. Shorten it, or close its quote."
        )
    return f"Line {line:,} opens a quote that is not closed properly. {ADVICE}"


def _mark(lines: list[str], separator: str | None) -> str | None:
    """The quote mark under which the fewest of all the rows have an unusual number of cells."""
    double = None if separator == "\t" and _never_quoted(lines) else '"'
    opening = re.compile(r"(?:^|[,;|\t]) ?'")
    if not any(opening.search(line) for line in lines if "'" in line):
        return double

    def uneven(mark: str | None) -> int:
        widths = Counter(len(row) for _, row in _rows(lines, separator, mark, 0) if any(row))
        return widths.total() - max(widths.values(), default=0)

    first, second = ("'", double) if _looks_single_quoted(lines) else (double, "'")
    return second if (faults := uneven(first)) and uneven(second) < faults else first


def _looks_single_quoted(lines: list[str]) -> bool:
    """For a file that reads as evenly with either mark, since no cell holds a separator."""
    cell = r"(?:^|[,;|\t]) ?{0}[^{0}]*{0}(?=[,;|\t]|$)"
    head = lines[:HEAD_LINES]
    single, double = (sum(bool(re.search(cell.format(q), line)) for line in head) for q in "'\"")
    escaped = (re.search(r"(?:^|[,;|\t])'[^']*\w''\w", line) for line in lines if "''" in line)
    return single > len(head) / 10 + double or sum(map(bool, escaped)) > double


def _never_quoted(lines: list[str]) -> bool:
    """Whether a TSV's writer used no quote mark, so that even `"Yes"` keeps its own."""
    widths = [line.count("\t") + 1 for line in lines if "\t" in line]
    quoted = [line.split("\t") for line in lines if '"' in line] if widths else []
    # Whole rows, some with a quote inside a cell that is not itself in quotes.
    whole = bool(quoted) and set(map(len, quoted)) == {statistics.mode(widths)}
    stray = any('"' in cell and _unquoted(cell, '"') == cell for row in quoted for cell in row)
    return whole and stray and not lines[0].startswith('"')


def _unquoted(cell: str, mark: str) -> str:
    whole = re.fullmatch(rf"\s*{mark}((?:[^{mark}]|{mark * 2})*+){mark}\s*", cell)
    return whole[1].replace(mark * 2, mark) if whole else cell
