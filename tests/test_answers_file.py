"""`route --out` gives back the user's own cells, and replaces only what it wrote."""

import csv
import json
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from jouleroute.cli import main
from jouleroute.routing.answering import Answering
from jouleroute.userdata import outgoing
from stored import STORED

HEADER = [" id ", "text", "layer", "layer_2", "Note "]
ROWS = [
    ["-1e-05", "  cafe\u0301\u00a0fee ", ' said "no", ok', "a\r\nb", "+5%"],
    ["007", "hotel", "-", " x", "1.0"],
]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def route(file, out, *flags):
    return main(["route", str(STORED / "v2/export"), str(file), "--out", str(out), *flags])


def rows_of(path, separator=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize(("out", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_cells_and_names_come_back_to_the_letter(out, separator):
    assert route(tiny.write_csv("in.csv", ROWS, HEADER), out) == 0
    header, *rows = rows_of(out, separator)
    assert header == [*HEADER, "predicted", "confidence", "layer_3"]
    assert [row[:5] for row in rows] == ROWS


def test_only_a_formula_is_guarded():
    formulas, others = ["=1+1", " =A1", "@SUM(A1)", "-2+3", "\t+cmd"], ["-5", "-1,5", "--", "a=b"]
    route(tiny.write_csv("in.csv", [("fee", c) for c in formulas + others], ("text", "x")), "a.csv")
    assert [row[1] for row in rows_of("a.csv")[1:]] == [f"'{cell}" for cell in formulas] + others


def test_lines_come_back_as_they_were(tmp_path):
    (tmp_path / "in.txt").write_bytes(" a fee \r\ncafe\u0301\r\n".encode())
    route("in.txt", "a.csv")
    assert [row[0] for row in rows_of("a.csv")] == ["text", " a fee ", "cafe\u0301"]


def test_parquet_keeps_its_index_types_and_repeated_names():
    frame = pd.DataFrame({"text": ["fee", "plot"]}, index=["T-1", "T-2"])
    frame["at"] = pd.to_datetime([1700000000123456789, 1])
    frame["hash"] = np.array([2**63 + 5, 1], "u8")
    frame.to_parquet("in.parquet")
    route("in.parquet", "a.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("a.parquet")[frame.columns], frame)
    route("in.parquet", "a.csv")
    assert rows_of("a.csv")[1][1:4] == ["2023-11-14 22:13:20.123456789", str(2**63 + 5), "T-1"]
    pq.write_table(pa.table([["fee"], [1], [2]], names=["text", "a", "a"]), "twice.parquet")
    assert route("twice.parquet", "b.parquet") == 0
    assert pq.ParquetFile("b.parquet").read().column_names[:3] == ["text", "a", "a"]


def test_json_keeps_its_objects_and_a_sheet_its_numbers_and_dates(tmp_path):
    records = [{"text": "fee", "meta": {}, "n": 1}, {"Text": "plot", "n": 0.5}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    route("in.jsonl", "a.jsonl")
    written = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [dict(list(one.items())[:-3]) for one in written] == records
    assert route("in.jsonl", "a.parquet") == 0 and pd.read_parquet("a.parquet").meta[0] == "{}"
    book, row = openpyxl.Workbook(), (" fee ", 2.5, datetime(2026, 1, 2, 3, 4), True)
    book.active.append(["text", "a", "b", "c"])
    book.active.append(row)
    book.save("in.xlsx")
    route("in.xlsx", "a.xlsx")
    assert list(openpyxl.load_workbook("a.xlsx").active.values)[1][:4] == row


@pytest.mark.parametrize("out", ["a.csv", "a.xlsx", "a.parquet", "a.jsonl"])
def test_a_file_is_replaced_only_as_we_wrote_it_and_keeps_its_mode(tmp_path, out, capsys):
    route(tiny.write_csv("in.csv", ROWS, HEADER), out)
    (tmp_path / out).chmod(0o640)
    assert route(tiny.write_csv("in.csv", ROWS[:1], HEADER), out) == 0
    assert (tmp_path / out).stat().st_mode & 0o777 == 0o640
    edited = (tmp_path / out).read_bytes() + b"checked"
    (tmp_path / out).write_bytes(edited)
    assert route("in.csv", out) == 1 and "may hold your work" in capsys.readouterr().err
    assert (tmp_path / out).read_bytes() == edited
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", out}


def test_an_edit_that_is_made_while_the_texts_are_routed_is_kept(tmp_path, monkeypatch):
    route(tiny.write_csv("in.csv", ROWS, HEADER), "a.csv")
    columns = Answering.columns

    def meanwhile(self, texts):
        (tmp_path / "a.csv").write_text("mine")
        return columns(self, texts)

    monkeypatch.setattr(Answering, "columns", meanwhile)
    assert route("in.csv", "a.csv") == 1 and (tmp_path / "a.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("out", "cause"),
    [("a.xlsx", "A sheet holds 2 rows"), ("a.jsonl", "Several columns are called")],
)
def test_what_cannot_be_written_is_refused_before_any_routing(out, cause, monkeypatch, capsys):
    monkeypatch.setattr(outgoing, "SHEET_ROWS", 2)
    assert route(tiny.write_csv("in.csv", [("fee", 1, 2)] * 2, ("text", "a", "a")), out) == 1
    said = capsys.readouterr().err
    assert cause in said and "routing" not in said
