"""CSV, TSV and plain lines: find the separator, the quote mark and the header."""

import csv
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import islice

from jouleroute.errors import JouleRouteError
from jouleroute.userdata import limits
from jouleroute.userdata.columns import (
    EXACT,
    SAMPLE_ROWS,
    Wanted,
    clean_row,
    find,
    find_header,
    from_rows,
    is_blank,
)
from jouleroute.userdata.table import Table, as_text

SEPARATORS = "\t;|,"  # Ties go to the first, which is the least likely to be part of a text.
QUOTING_ADVICE = "Put each such cell in double quotes, and double the quotes inside it."
# One or two lines of a text often have just as many commas as a row has. More seldom do.
SUSPECT_LINES = 4


def read(lines: list[str], wanted: Wanted, tabular: bool) -> Table:
    """`tabular` says that the file's name promises a table, as .csv does and .txt does not."""
    separators = SEPARATORS
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE)):
        separators, lines, tabular = hint[1], ["", *lines[1:]], True
    if found := headed(lines, wanted, tabular, separators):
        return with_separator(lines, *found, wanted)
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
        return with_separator(
            lines, separator, statistics.mode(map(len, samples[separator])), wanted
        )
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


def with_separator(lines: list[str], separator: str, width: int, wanted: Wanted) -> Table:
    overlong: list[tuple[int, int]] = []

    def rows() -> Iterator[list[str]]:
        started = False  # A title above the table may hold any number of separators.
        for number, row in _rows(lines, separator, width):
            if started and not is_blank(row[named:]):
                overlong.append((number, len(row)))
            if not started and len(row) == width and not is_blank(row):
                started = not header or clean_row(row) == header
            if len(row) > 1 or not is_blank(row):  # A blank line is no row.
                yield row

    sample = _sample(lines, separator)
    header = sample[found[1]] if (found := find_header(sample, wanted)) else []
    named = max((i for i, name in enumerate(header, 1) if name), default=width)
    table = replace(from_rows(rows(), wanted), separator=separator)
    # Extra cells can be given back to a text in the last column. Elsewhere they displace others.
    if overlong and not (header and named - 1 in find(table, wanted).of_text):
        number, cells = overlong[0]
        raise JouleRouteError(
            f"Line {number:,} has {cells} cells, and the table has {named} columns. "
            f"Some cell holds a {separator!r} or a stray quote. {QUOTING_ADVICE} "
            "If there are more columns, name them in the header."
        )
    return table


def _one_column(lines: list[str], wanted: Wanted, tabular: bool) -> Table:
    if tabular:
        cells = [row[0] for _, row in _rows(lines, None, 1)]
    else:
        cells = [line.rstrip("\r") for line in lines]
    cells = [cell for cell in cells if wanted.every_row or as_text(cell)]
    first = clean_row(cells[:5]) if tabular else []
    name, skipped = "", 0
    for position, text in enumerate(first):
        if wanted.fit("text", text) >= (EXACT if any(first[:position]) else 2):
            name, skipped, cells = cells[position], position, cells[position + 1 :]
            break
    limits.check_rows(len(cells))
    return Table([name] if name or cells else [], lambda _: cells, skipped)


def _sample(lines: list[str], separator: str) -> list[list[str]]:
    rows = (clean_row(row) for _, row in _rows(lines[: 50 * SAMPLE_ROWS], separator, 0))
    return list(islice(filter(any, rows), SAMPLE_ROWS))


def _even(rows: list[list[str]]) -> float:
    """The share of the rows that have as many cells as is usual, or 0 if that is one."""
    widths = [len(row) for row in rows]
    return widths.count(usual) / len(widths) if (usual := statistics.mode(widths)) > 1 else 0


def _split(rows: list[list[str]]) -> float:
    """The share of the rows that have several cells."""
    return sum(len(row) > 1 for row in rows) / max(1, len(rows))


def _rows(lines: list[str], separator: str | None, width: int) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells). `width` is the number of columns, or 0 if it is not known yet."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_CHARACTERS))
    return _parse(lines, separator, _mark(lines, separator), width)


def _parse(
    lines: list[str], separator: str | None, mark: str | None, width: int
) -> Iterator[tuple[int, list[str]]]:
    """A line whose quotes are not valid quoting keeps them as text.

    Left to itself, `csv` would join it with the lines below, up to the next quote.
    """

    @cache
    def known() -> set[tuple[int, str]]:
        cells = (cell for _, row in _parse(lines, separator, mark, 0) for cell in enumerate(row))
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

    def quoted_row(start: int, skip_spaces: bool = False) -> tuple[list[str], int]:
        """The row that begins at this line, and how many lines it takes."""
        reader = csv.reader(
            (lines[i] + "\n" for i in range(start, len(lines))),
            delimiter=separator or "\0",
            quotechar=mark,
            skipinitialspace=skip_spaces,
            strict=True,
        )
        cells = next(reader)
        # People who type a table put a space before the quote. Other spaces belong to their cell.
        if not skip_spaces and any(re.match(f" +{mark}", cell) for cell in cells):
            return quoted_row(start, skip_spaces=True)
        return cells, reader.line_num

    position = 0
    started = False
    while position < len(lines):
        line = lines[position].rstrip("\r")
        row = line.split(separator) if separator else [line]
        used = 1
        if mark and mark in line:
            try:
                quoted, count = quoted_row(position)
                if count == 1 or not holds_rows(position, count):
                    row, used = quoted, count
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
    return f"Line {line:,} opens a quote that is not closed properly. {QUOTING_ADVICE}"


def _mark(lines: list[str], separator: str | None) -> str | None:
    """The quote mark under which the fewest of all the rows have an unusual number of cells."""
    if _follows_the_standard(lines, separator):
        return '"'
    lines = [line.rstrip("\r") for line in lines]
    double = None if separator == "\t" and _never_quoted(lines) else '"'
    edge = re.escape(separator or "\0")
    opening = re.compile(rf"(?:^|{edge}) ?'")
    if not any(opening.search(line) for line in lines if "'" in line):
        return double

    def uneven(mark: str | None) -> int:
        widths = Counter(len(row) for _, row in _parse(lines, separator, mark, 0) if any(row))
        return widths.total() - max(widths.values(), default=0)

    first, second = ("'", double) if _looks_single_quoted(lines, edge) else (double, "'")
    return second if (faults := uneven(first)) and uneven(second) < faults else first


def _follows_the_standard(lines: list[str], separator: str | None) -> bool:
    """Whether there are double quotes, and all stand where RFC 4180 puts them."""
    if not any('"' in line for line in lines):
        return False
    edge = re.escape(separator or "\0")
    quoted = r'"(?:[^"]++|"")*+(?:"|\Z)'  # A sample of the lines may end inside a cell.
    cell = rf'(?:{quoted}|[^"\n{edge}]*+)'
    return bool(re.fullmatch(rf"{cell}(?:(?:{edge}|\r*\n){cell})*+\r*", "\n".join(lines)))


def _looks_single_quoted(lines: list[str], edge: str) -> bool:
    """For a file that reads as evenly with either mark. `edge` matches its separator."""
    head = lines[:SAMPLE_ROWS]

    def lines_quoted_with(mark: str) -> int:
        cell = re.compile(rf"(?:^|{edge}) ?{mark}[^{mark}]*{mark}(?={edge}|$)")
        return sum(bool(cell.search(line)) for line in head)

    doubled_apostrophe = re.compile(rf"(?:^|{edge})'[^']*\w''\w")
    escaped = sum(bool(doubled_apostrophe.search(line)) for line in lines if "''" in line)
    double = lines_quoted_with('"')
    return lines_quoted_with("'") > len(head) / 10 + double or escaped > double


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
