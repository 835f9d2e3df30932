"""A user's own table, written again with the answers beside its rows."""

import csv
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from jouleroute.data import formats
from jouleroute.data.columns import Wanted
from jouleroute.data.incoming import Source
from jouleroute.data.table import Table
from jouleroute.errors import JouleRouteError
from jouleroute.files import atomically

ADDED = ("predicted", "confidence", "layer")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
SHEET_CELL_CHARACTERS, SHEET_DIGITS = 32_767, 15  # Excel cuts a longer text, and rounds a number
_FORMULA = re.compile(r"(?![+-][\d.,]*$)[=+\-@\t\r]")  # a signed number is none
_ESCAPED_IN_A_SHEET = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
Columns = list[tuple[str, Sequence[Any]]]


def require_writable(path: Path, source: Source) -> None:
    """Refuse an unknown format, the input itself, and any file but one of earlier answers."""
    if path.suffix.lower() not in SUFFIXES:
        raise JouleRouteError(f"The name of {path} must end in one of {', '.join(SUFFIXES)}.")
    if not path.exists():
        return
    with suppress(OSError, ValueError):  # the input is no file
        if isinstance(source, str | Path):
            theirs = formats.split_name(source)[0].stat()
        else:
            theirs = os.fstat(source.fileno())
        if os.path.samestat(path.stat(), theirs):
            raise JouleRouteError(f"{path} is the input. Give --out another name.")
    with suppress(JouleRouteError), warnings.catch_warnings(action="ignore"):
        wanted = Wanted(ADDED[0], ADDED[2], every_row=True)
        if not path.stat().st_size or {*ADDED} <= {*formats.from_file(path, wanted, None).names}:
            return
    raise JouleRouteError(f"{path} is in the way, and holds no answers. Give --out another name.")


def require_room(path: Path, table: Table) -> None:
    """Refuse a table that this format would cut."""
    for position in range(len(table.names)) if path.suffix.lower() == ".xlsx" else ():
        for row, value in enumerate(table.column(position), 1):
            if len(_in_sheet(_text(value))) > SHEET_CELL_CHARACTERS:
                raise JouleRouteError(
                    f"Row {row:,} of {table.title(position)!r} is longer than the "
                    f"{SHEET_CELL_CHARACTERS:,} characters that xlsx holds. Write CSV or Parquet."
                )


def write(path: Path, table: Table, added: Mapping[str, Sequence[Any]]) -> None:
    """Write the table's columns and then the `added` ones, in the format that `path` names."""
    own = [(table.title(i), table.column(i)) for i in range(len(table.names))]
    columns, suffix = list(_distinct([*own, *added.items()])), path.suffix.lower()
    with atomically(path) as scratch:
        if suffix in (".csv", ".tsv"):
            # A spreadsheet that saved with semicolons expects them.
            separator = "\t" if suffix == ".tsv" else ";" if table.separator == ";" else ","
            _write_csv(scratch, columns, separator)
        else:
            writers = {".xlsx": _write_xlsx, ".parquet": _write_parquet, ".jsonl": _write_jsonl}
            writers[suffix](scratch, columns)


def _distinct(columns: Columns) -> Iterator[tuple[str, Sequence[Any]]]:
    taken: set[str] = set()
    for name, values in columns:
        options = chain([name], (f"{name}_{number}" for number in count(2)))
        free = next(option for option in options if option not in taken)
        if free != name:
            warnings.warn(f"There is a column {name!r}, so the next is {free!r}.", stacklevel=2)
        taken.add(free)
        yield free, [None if value != value else value for value in values]  # NaN is a blank


def _rows(columns: Columns) -> Iterable[Sequence[Any]]:
    names, values = zip(*columns)
    yield names
    yield from zip(*values)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    # JSON can hold half of an emoji, which no other format can.
    return "" if value is None else str(value).encode(errors="replace").decode()


def _write_csv(path: Path, columns: Columns, separator: str) -> None:
    # Without the byte-order mark, Excel reads UTF-8 in a code page.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        for row in _rows(columns):
            writer.writerow(
                f"'{cell}" if _FORMULA.match(cell) else cell for cell in map(_text, row)
            )


def _in_sheet(text: str) -> str:
    return _ESCAPED_IN_A_SHEET.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _write_xlsx(path: Path, columns: Columns) -> None:
    from openpyxl import Workbook  # it is slow to import
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")

    def cell(value: Any) -> Any:
        if value is None or (isinstance(value, int | float) and abs(value) < 10**SHEET_DIGITS):
            return value
        text = WriteOnlyCell(sheet, _in_sheet(_text(value)))
        text.data_type = "s"  # or one that starts with = is a formula
        return text

    for row in _rows(columns):
        sheet.append([cell(value) for value in row])
    book.save(path)


def _write_parquet(path: Path, columns: Columns) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def typed(values: Sequence[Any]) -> Any:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):  # JSON may mix types in a column
            return pa.array([None if value is None else _text(value) for value in values])

    pq.write_table(pa.table({name: typed(values) for name, values in columns}), path)


def _write_jsonl(path: Path, columns: Columns) -> None:
    names, *rows = _rows(columns)
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            print(json.dumps(dict(zip(names, row)), ensure_ascii=False, default=str), file=file)
