"""A user's own table, written again with the answers beside its rows.

The table is first put into the form of the file that is asked for. So whatever that format cannot
hold is refused before any text is routed.
"""

import csv
import io
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.files import atomically, cache_folder, file_hash
from jouleroute.userdata import formats
from jouleroute.userdata.incoming import Source
from jouleroute.userdata.table import Table, folded, listed

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
SHEET_ROWS = 1_048_576
SHEET_COLUMNS = 16_384
SHEET_CELL_CHARACTERS = 32_767
SHEET_DIGITS = 15  # Excel rounds a longer number
_FORMULA = re.compile(r"\s*=.|[\t\r]*[+\-@].*\w", re.DOTALL)
_NUMBER = re.compile(r"\s*[+-][$€£]?[\d.,]+([eE][+-]?\d+)?%?\s*")
_ESCAPED_IN_A_SHEET = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def require_writable(path: Path, source: Source) -> None:
    """Refuse an unknown format, the input itself, and any file that is not as we wrote it."""
    if path.suffix.lower() not in SUFFIXES:
        raise JouleRouteError(f"The name of {path} must end in one of {', '.join(SUFFIXES)}.")
    with suppress(OSError, ValueError):  # one of the two is no file
        if isinstance(source, str | Path):
            theirs = formats.split_name(source)[0].stat()
        else:
            theirs = os.fstat(source.fileno())
        if os.path.samestat(path.stat(), theirs):
            raise JouleRouteError(f"{path} is the input. Give --out another name.")
    _require_unchanged(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.resolve().parent, os.W_OK):
        raise JouleRouteError(f"You may not write to {path.resolve().parent}.")


def _require_unchanged(path: Path) -> None:
    if path.is_dir() or (path.exists() and path.stat().st_size and not _receipt(path).exists()):
        raise JouleRouteError(
            f"{path} is in the way: it is not as `route` wrote it, so it may hold your work. "
            "Delete it, or give --out another name."
        )


def _receipt(path: Path) -> Path:
    """An empty file in the cache, whose name is the hash of an answers file that we wrote."""
    return cache_folder() / "answers" / file_hash(path)


@dataclass(frozen=True)
class AnswersFile:
    """A user's table, ready to be written to `path` once the added columns are known."""

    path: Path
    table: Table
    header: list[Any]  # the user's columns
    added: list[str]  # ours
    columns: list[Sequence[Any]]  # the user's cells
    arrow: Any = None  # the same as an Arrow table, for Parquet

    @classmethod
    def prepare(cls, path: Path, table: Table, added: Sequence[str]) -> "AnswersFile":
        suffix = path.suffix.lower()
        is_parquet = hasattr(table.stored, "schema")
        header = list(table.stored.column_names if is_parquet else table.header)
        if suffix == ".parquet" and is_parquet:
            return cls(path, table, header, _free_names(added, header), [], table.stored)
        if is_parquet:
            columns = [column.to_pylist() for column in table.stored.columns]
        else:
            columns = [table.column(position) for position in range(len(header))]
        if suffix in (".parquet", ".jsonl") or not any(table.names):
            header = [str(name) or str(number) for number, name in enumerate(header, 1)]
        if suffix in (".parquet", ".jsonl"):
            _require_distinct(header, suffix)
        if suffix == ".xlsx":
            _require_room_in_a_sheet(header, columns, len(added))
        arrow = _as_arrow(header, columns) if suffix == ".parquet" else None
        return cls(path, table, header, _free_names(added, header), columns, arrow)

    def write(self, answers: Sequence[np.ndarray]) -> None:
        """`answers` has an array for each added column."""
        writers = {".xlsx": self._xlsx, ".parquet": self._parquet, ".jsonl": self._jsonl}
        writer = writers.get(self.path.suffix.lower(), self._csv)
        with atomically(self.path.resolve(), private=True) as scratch:
            with scratch.open("wb") as file:
                writer(file, answers)
            _require_unchanged(self.path)  # it may have been edited while the texts were routed
            with suppress(OSError):  # with no receipt, the file is simply never replaced
                receipt = _receipt(scratch)
                receipt.parent.mkdir(parents=True, exist_ok=True)
                receipt.touch()

    def _rows(self, answers: Sequence[np.ndarray]) -> Iterator[list[Any]]:
        """The header, and then each row, made only as it is needed."""
        yield [*self.header, *self.added]
        for row in range(len(answers[0])):
            theirs = [column[row] for column in self.columns]
            yield theirs + [column.item(row) for column in answers]

    def _csv(self, file: IO[bytes], answers: Sequence[np.ndarray]) -> None:
        # A spreadsheet that saved with semicolons expects them.
        separator = ";" if self.table.separator == ";" else ","
        if self.path.suffix.lower() == ".tsv":
            separator = "\t"
        # Without the byte-order mark, Excel reads UTF-8 in a code page.
        with io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
            writer = csv.writer(text, delimiter=separator)
            for row in self._rows(answers):
                writer.writerow(_guarded(_text(cell)) for cell in row)

    def _xlsx(self, file: IO[bytes], answers: Sequence[np.ndarray]) -> None:
        from openpyxl import Workbook  # it is slow to import

        book = Workbook(write_only=True)
        sheet = book.create_sheet("answers")
        for row in self._rows(answers):
            sheet.append([_sheet_cell(sheet, value) for value in row])
        book.save(file)

    def _parquet(self, file: IO[bytes], answers: Sequence[np.ndarray]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = self.arrow
        for name, column in zip(self.added, answers):
            kind = pa.string() if column.dtype == object else None
            table = table.append_column(name, pa.array(column, kind))
        pq.write_table(table, file)

    def _jsonl(self, file: IO[bytes], answers: Sequence[np.ndarray]) -> None:
        rows = self._rows(answers)
        names = next(rows)
        for number, row in enumerate(rows):
            record = {name: None if _is_missing(cell) else cell for name, cell in zip(names, row)}
            if isinstance(self.table.stored, list):  # each object keeps just the keys that it had
                record = self.table.stored[number] | {name: record[name] for name in self.added}
            line = json.dumps(record, ensure_ascii=False, default=str)
            file.write(f"{line}\n".encode(errors="backslashreplace"))


def _free_names(ours: Sequence[str], theirs: Sequence[Any]) -> list[str]:
    """Our columns' names, each with a number if the user's table has that name already."""
    taken = {folded(str(name)) for name in theirs}
    names: list[str] = []
    for name in ours:
        options = chain([name], (f"{name}_{number}" for number in count(2)))
        free = next(one for one in options if folded(one) not in taken and one not in names)
        if free != name:
            warnings.warn(f"There is a column {name!r}, so ours is {free!r}.", stacklevel=2)
        names.append(free)
    return names


def _require_distinct(header: list[str], suffix: str) -> None:
    if twice := sorted({name for name in header if header.count(name) > 1}):
        raise JouleRouteError(
            f"Several columns are called {listed(twice)}, which {suffix} cannot hold. Rename them, "
            "or write CSV or xlsx."
        )


def _require_room_in_a_sheet(header: list[Any], columns: list[Sequence[Any]], added: int) -> None:
    rows = 1 + max(map(len, columns), default=0)
    width = len(header) + added
    if rows > SHEET_ROWS or width > SHEET_COLUMNS:
        raise JouleRouteError(
            f"A sheet holds {SHEET_ROWS:,} rows of {SHEET_COLUMNS:,} columns, and the answers take "
            f"{rows:,} of {width:,}. Write CSV or Parquet."
        )
    for name, column in zip(header, columns):
        for row, value in enumerate(column, 1):
            if len(_in_sheet(_text(value))) > SHEET_CELL_CHARACTERS:
                raise JouleRouteError(
                    f"Row {row:,} of {name!r} is longer than the {SHEET_CELL_CHARACTERS:,} "
                    "characters that xlsx holds. Write CSV or Parquet."
                )


def _as_arrow(header: list[str], columns: list[Sequence[Any]]) -> Any:
    """Each column in its own type if Parquet can hold it exactly, and otherwise as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def typed(values: Sequence[Any]) -> Any:
        values = [None if _is_missing(value) else value for value in values]
        with suppress(pa.ArrowException, OverflowError, UnicodeError):  # JSON may mix types
            array = pa.array(values)
            pq.write_table(pa.table({"trial": array[:1]}), pa.MockOutputStream())
            if array.to_pylist() == values:
                return array
        return pa.array([None if value is None else _text(value) for value in values])

    return pa.table([typed(column) for column in columns], names=header)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    # JSON can hold half of an emoji, which no other format can.
    return "" if _is_missing(value) else str(value).encode(errors="replace").decode()


def _guarded(cell: str) -> str:
    """The cell, after an apostrophe if a spreadsheet would run it as a formula."""
    is_formula = _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _in_sheet(text: str) -> str:
    return _ESCAPED_IN_A_SHEET.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _sheet_cell(sheet: Any, value: Any) -> Any:
    """A number or a date as itself if Excel can hold it exactly, and all else as text."""
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import TIME_TYPES

    if _is_missing(value) or value == "":
        return None
    if isinstance(value, int | float) and abs(value) < 10**SHEET_DIGITS:
        return value
    if type(value) in TIME_TYPES and not getattr(value, "tzinfo", None):
        return value
    cell = WriteOnlyCell(sheet, _in_sheet(_text(value)))
    cell.data_type = "s"  # or one that starts with = is a formula
    return cell
