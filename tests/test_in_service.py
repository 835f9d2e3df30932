"""A help desk's week: joined columns, answers in its own table, and an audit with labels."""

import csv
import json
import os
import shutil

import openpyxl
import pandas as pd
import pytest
from sklearn.metrics import precision_recall_fscore_support

import tiny
from jouleroute import Router, Run, replay
from jouleroute.cli import main
from jouleroute.tables import exits
from notebooks import execute

ROWS = [
    (f"{number:05}", *(["", text] if number % 4 == 0 else text.split(" ", 1)), label.upper())
    for number, (text, label) in enumerate(tiny.tickets(900))
]
HEADER = ("Nr", "Betreff", "Inhalt", "Team")
NEW = [
    ("007", "=1+1", "remboursé, «vite»\nmerci", "-5"),
    ("008", "", "hotel flight", "@home"),
    ("009", "", "", "退款 _x0041_"),
]


def joined(rows):
    return [" ".join(filter(None, row[1:3])) for row in rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("desk")
    settings = {"text_column": ["Betreff", "Inhalt"], "label_column": "Team"}
    settings |= {"data": tiny.write_csv(home / "old.csv", ROWS[:700], HEADER)}
    settings |= {"model": tiny.save(home / "bert", "bert"), "label_map": "FILM=cinema"}
    execute("01", run_dir=home / "run", **settings)
    execute("02", run_dir=home / "run", seeds=[0], tolerance=0.1)
    return home / "run/router"


def test_repeated_text_columns_are_joined_in_order_and_no_row_is_lost(folder, capsys):
    flags = ["--text-column", "inhalt", "--text-column", "Betreff", "--label-column", "Team"]
    main(["preview", str(folder.parents[1] / "old.csv"), *flags])
    shown = json.loads(capsys.readouterr().out)
    assert (shown["text_column"], shown["rows"]) == (["Inhalt", "Betreff"], 700)
    first = [row["text"] for row in shown["first_rows"]]
    assert first[:2] == [ROWS[0][2], f"{ROWS[1][2]} {ROWS[1][1]}"]


def test_the_router_and_its_export_read_the_next_file_with_no_flags(folder, tmp_path, capsys):
    router, rows = Router.load(folder), ROWS[700:]
    expected = [one.label for one in router(joined(rows))]
    moved = tiny.write_csv(tmp_path / "new.csv", [row[::-1] for row in rows], HEADER[::-1])
    plain = tiny.write_csv(tmp_path / "plain.csv", enumerate(joined(rows)), ("id", "text"))
    for served, file in [
        (folder, moved),
        (router.export(tmp_path / "x").folder, moved),
        (folder, plain),
    ]:
        assert main(["route", str(served), file]) == 0
        assert [
            json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()
        ] == expected
    half = tiny.write_csv(tmp_path / "half.csv", [row[::2] for row in rows], HEADER[::2])
    assert main(["route", str(folder), half]) == 1
    assert "there is no 'Betreff'" in capsys.readouterr().err


def read_back(path):
    if path.suffix == ".csv":
        assert path.read_bytes().startswith(b"\xef\xbb\xbf")
        return list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines(True)))
    if path.suffix == ".xlsx":
        cells = list(openpyxl.load_workbook(path).active.iter_rows())
        assert "f" not in {cell.data_type for row in cells for cell in row}
        unescape = openpyxl.utils.escape.unescape
        return [
            [unescape(str(c.value)) if c.value is not None else "" for c in row] for row in cells
        ]
    if path.suffix == ".jsonl":
        records = [json.loads(line) for line in path.read_text().splitlines()]
    else:
        records = pd.read_parquet(path).to_dict("records")
    return [list(records[0]), *([*map(str, record.values())] for record in records)]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".jsonl"])
def test_answers_stand_beside_their_own_rows(folder, tmp_path, capsys, suffix):
    file, out = tiny.write_csv(tmp_path / "new.csv", NEW, HEADER), tmp_path / f"answers{suffix}"
    main(["route", str(folder), file])
    before = capsys.readouterr().out
    for _ in range(2):  # earlier answers may be replaced
        assert main(["route", str(folder), file, "--out", str(out)]) == 0
        assert capsys.readouterr().out == before
    header, *rows = read_back(out)
    own = [list(row) for row in NEW]
    if suffix == ".csv":  # which cannot say that a cell is text in any other way
        own[0][1], own[1][3] = "'=1+1", "'@home"
    assert header == [*HEADER, "predicted", "confidence", "layer"] and [r[:4] for r in rows] == own
    found = [(row[4], int(row[6]), pytest.approx(float(row[5]))) for row in rows]
    assert found == Router.load(folder)(joined(NEW))


def test_types_survive_and_a_name_that_is_taken_is_kept(folder, tmp_path):
    records = [{"id": 2**62 + 1, "text": "fee", "layer": [1], "x": 1}, {"text": "plot", "x": "a"}]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, records)))
    for out in ("a.jsonl", "a.parquet", "a.xlsx"):
        main(["route", str(folder), str(tmp_path / "new.jsonl"), "--out", str(tmp_path / out)])
    first = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
    assert records[0].items() <= first.items() and "layer_2" in first
    assert read_back(tmp_path / "a.xlsx")[1][0] == str(2**62 + 1)
    assert pd.read_parquet(tmp_path / "a.parquet").x.tolist() == ["1", "a"]


def test_nothing_of_the_users_is_overwritten_or_cut(folder, tmp_path, capsys):
    file = tiny.write_csv(tmp_path / "new.csv", [("1", "x" * 40_000)], ("id", "text"))
    os.link(file, tmp_path / "link.csv")
    other = shutil.copy(file, tmp_path / "other.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    refusals = {file: "is the input", tmp_path / "link.csv": "is the input", other: "in the way"}
    refusals |= {tmp_path / "a.docx": "must end in", tmp_path / "a.xlsx": "32,767 characters"}
    for out, cause in refusals.items():
        assert main(["route", str(folder), file, "--out", str(out)]) == 1
        assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_audit_scores_the_labels_and_shows_that_the_traffic_has_moved(folder, tmp_path, capsys):
    rows = [row for row in ROWS[700:] if row[3] != "TRAVEL"]
    labels = ["Lost card"] * 20 + [""] * 5 + [row[3].title() for row in rows[25:]]
    file = tiny.write_csv(tmp_path / "new.csv", [(*r[:3], x) for r, x in zip(rows, labels)], HEADER)
    assert main(["audit", str(folder), file]) == 0
    said, router = json.loads(capsys.readouterr().out), Router.load(folder)
    assert said["holds"] is not False and "not whether the answers are right" in said["meaning"]

    names = {"Film": "cinema", "Billing": "BILLING"}
    scored = [(names.get(x, x), one.label) for x, one in zip(labels, router(joined(rows))) if x]
    assert said["accuracy"] == pytest.approx(sum(a == b for a, b in scored) / len(scored))
    assert said["accuracy_low"] < said["accuracy"] < said["accuracy_high"] < 0.92
    assert (said["unseen_labels"], said["labelled_rows"]) == ({"Lost card": 20}, len(rows) - 5)
    precision, recall, *_ = precision_recall_fscore_support(*zip(*scored), labels=["cinema"])
    assert said["classes"]["cinema"]["precision"] == pytest.approx(precision[0])
    assert said["classes"]["cinema"]["recall"] == pytest.approx(recall[0])

    run = Run(folder.parent)
    then = replay(run.outputs("certify"), exits.gate(run, router.threshold))
    travel = (then.prediction == router.classes.index("TRAVEL")).mean()
    assert said["shares"]["TRAVEL"]["certified"] == pytest.approx(travel, abs=1e-6) and travel > 0.2
    assert said["shares"]["TRAVEL"]["now"] < 0.1
    assert said["mean_layers"]["certified"] == pytest.approx(then.layer.mean(), abs=1e-6)
    main(["audit", str(folder), file, "--label-column", "none"])
    assert json.loads(capsys.readouterr().out)["accuracy"] is None


def test_a_runs_errors_are_counted_on_rows_that_choose_nothing_in_int8_too(
    folder, tmp_path, capsys
):
    kept = Run(folder.parent).facts("task")["rows"]["certify"] // 2
    assert Router.load(folder).guarantee.errors["float32"].rows == kept
    main(["export", str(folder), str(tmp_path), "--precision", "int8", "--max-error", "0.2"])
    assert json.loads(capsys.readouterr().out)["certificate"]["rows"] == kept
