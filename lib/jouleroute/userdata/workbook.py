"""The table in an Excel workbook."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.escape import unescape

from jouleroute.errors import JouleRouteError
from jouleroute.userdata import limits
from jouleroute.userdata.columns import SAMPLE_ROWS, Wanted, clean_row, find_header, from_rows
from jouleroute.userdata.table import Table, as_text, folded, listed


def read(path: Path, sheet_name: str | None, wanted: Wanted, data: bytes) -> Table:
    try:
        file = io.BytesIO(data)
        limits.check_bytes(sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which hold no data.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return from_rows(_rows(_sheet(book, path, sheet_name, wanted)), wanted)
    except JouleRouteError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, zlib, XML or openpyxl.
        raise JouleRouteError(
            f"It is not a readable xlsx workbook ({error}). Save it as xlsx or CSV."
        ) from None


def _sheet(book: Any, path: Path, name: str | None, wanted: Wanted) -> Any:
    if name:
        sheets = [sheet for sheet in book.worksheets if folded(sheet.title) == folded(name)]
        if not sheets:
            raise JouleRouteError(f"It has no sheet {name!r}, only {listed(book.sheetnames)}.")
        return sheets[0]
    scores = {}
    for sheet in book.worksheets:
        rows = list(islice(filter(any, map(clean_row, _rows(sheet))), SAMPLE_ROWS))
        if rows and sheet.sheet_state == "visible":
            header = find_header(rows, wanted)
            # Notes or a list of the labels may name one of the two columns; the data names both.
            scores[sheet] = (bool(header), bool(header and header[0] > 3))
    sheets = [sheet for sheet, score in scores.items() if score == max(scores.values())]
    if len(sheets) > 1:
        raise JouleRouteError(
            f"The data could be on any of the sheets {listed(sheet.title for sheet in sheets)}. "
            f"Choose one in --data or --test-data, as in '{path.name}:{sheets[0].title}'."
        )
    return sheets[0] if sheets else book.worksheets[0]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # Some writers state a wrong size, and openpyxl would stop there.
    # openpyxl would pad each row out to its last formatted cell, which may be the 16,384th.
    sheet._get_row = lambda cells, *_: [ReadOnlyCell(sheet, **cell) for cell in cells]
    empty = 0  # Those below the last row that is filled are only formatting.
    size = 0
    for cells in sheet.iter_rows():
        filled = {cell.column: _value(cell) for cell in cells if cell.value not in (None, "")}
        if not any(map(as_text, filled.values())):
            empty += 1
            continue
        size += sum(len(str(value)) for value in filled.values())  # A repeated text is stored once.
        limits.check_bytes(size)
        yield from [[]] * empty
        yield [filled.get(column, "") for column in range(1, max(filled) + 1)]
        empty = 0


def _value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value)
    # Excel keeps a code such as 007 as the number 7, with the format 000.
    digits = as_text(cell.value)
    if digits.isdecimal() and re.fullmatch("00+", cell.number_format):
        return digits.zfill(len(cell.number_format))
    return cell.value
