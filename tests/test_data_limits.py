"""Small files that unpack to far more are refused, or read, without being held whole."""

import gzip
import io
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jouleroute.errors import JouleRouteError
from jouleroute.userdata import formats, limits, workbook
from jouleroute.userdata.columns import Wanted


def read(data, name):
    return formats.from_bytes(data, Path(name), Wanted(), None)


def peak_while_refused(data, name, message):
    read(gzip.compress(b"text\nlate\n"), "imports.csv.gz")
    tracemalloc.start()
    try:
        with pytest.raises(JouleRouteError, match=message):
            read(data, name)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def saved(book):
    book.save(out := io.BytesIO())
    return out.getvalue()


@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_a_text_that_parquet_stores_once_counts_in_every_row(monkeypatch, kind):
    pq.write_table(pa.table({"text": pa.array(["x" * 1000] * 1000, kind)}), out := io.BytesIO())
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1_100_000)
    assert len(read(out.getvalue(), "a.parquet").texts(0)) == 1000
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 900_000)
    with pytest.raises(JouleRouteError, match="limit of 900,000 bytes"):
        read(out.getvalue(), "a.parquet")


def test_an_archive_is_unpacked_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1_000_000)
    data = gzip.compress(b"x" * 30_000_000, 1)
    assert peak_while_refused(data, "a.csv.gz", "limit of 1,000,000 bytes") < 10_000_000


@pytest.mark.parametrize(
    "data, name",
    [
        (b"text,label\n" + b"late,a\n" * 190_000, "a.csv"),
        (b"[" + b'{"text": "it is late"},' * 190_000 + b"{}]", "a.json"),
    ],
    ids=["csv", "json"],
)
def test_too_many_rows_are_refused_before_they_are_all_split_up(monkeypatch, data, name):
    monkeypatch.setattr(limits, "MAX_ROWS", 10_000)
    assert peak_while_refused(data, name, "more rows") < 4 * len(data)


def test_lines_inside_a_row_are_not_counted_as_rows(monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 50)
    rows = [{"text": "one\ntwo\nthree\nfour", "label": "a"}] * 50
    for name, text in [
        ("a.csv", pd.DataFrame(rows).to_csv(index=False)),
        ("a.json", json.dumps(rows, indent=1)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in rows)),
    ]:
        assert len(read(text.encode(), name).texts(0)) == 50


def test_formatting_far_to_the_right_adds_no_cells(monkeypatch):
    book, seen, shown = openpyxl.Workbook(), [], workbook._value
    for number, text in enumerate(["text", "late", "torn"], 1):
        book.active.append([text])
        book.active.cell(number, 16_384).number_format = "0.0"
    monkeypatch.setattr(workbook, "_value", lambda cell: seen.append(cell) or shown(cell))
    table = read(saved(book), "a.xlsx")
    assert (table.names, table.texts(0)) == (["text"], ["late", "torn"])
    assert len(seen) < 20


def test_one_long_row_makes_the_whole_table_wide(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 1000)
    rows = b"label,text\n" + b"a,late\n" * 100
    assert len(read(rows, "a.csv").names) == 2
    with pytest.raises(JouleRouteError, match="reach column 12.*limit of 1,000"):
        read(rows + b"a,late" + b",and" * 10, "a.csv")
