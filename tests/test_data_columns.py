"""Which columns are read, what is doubted, and what `preview` shows."""

import hashlib
import json
import os
import subprocess
import sys
import warnings

import pandas as pd
import pytest

from jouleroute.cli import main
from jouleroute.errors import JouleRouteError
from jouleroute.userdata import usable
from jouleroute.userdata.columns import Wanted
from own_data import load
from tiny import word

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ASKS = [f"could {word(i + 50)} look into order for me today, {word(i)}" for i in range(40)]
REPLIES = [f"we have sent parcel {word(i)} again" for i in range(40)]
TEAMS = ["sales", "returns"] * 20


def first_text(task):
    return next(rows.texts[0] for rows in task.splits.values() if rows.ids[0] == 0)


@pytest.mark.parametrize(
    "first, second",
    [
        ("text", "text_pair"),
        ("sentence1", "sentence2"),
        ("Question 1", "Question 2"),
        ("text_a", "text_b"),
        ("premise", "hypothesis"),
        ("query", "passage"),
    ],
)
def test_pairs_are_found_by_name(first, second):
    frame = pd.DataFrame({second: REPLIES, first: ASKS, "label": TEAMS})
    for options in ({}, {"text_column": first}, {"pair_column": second}):
        task = load(frame, **options)
        assert first_text(task) == (ASKS[0], REPLIES[0])
        assert (task.notes["text_column"], task.notes["pair_column"]) == (first, second)
    alone = load(frame, pair_column="none")
    assert first_text(alone) == ASKS[0] and alone.hashes != task.hashes


def test_other_pairs_need_a_flag_and_both_texts():
    frame = pd.DataFrame({"question": ASKS, "sentence": [*REPLIES[:-1], " "], "label": TEAMS})
    with pytest.raises(JouleRouteError, match="--pair-column"):
        load(frame)
    task = load(frame, pair_column="sentence")
    assert (first_text(task), task.notes["rows_without_text"]) == ((ASKS[0], REPLIES[0]), 1)
    with pytest.raises(JouleRouteError, match="two roles"):
        load(frame, text_column="sentence", pair_column="2")
    with pytest.raises(JouleRouteError, match="no column 'answer'"):
        load(frame, pair_column="answer")


def test_test_data_must_hold_pairs_if_the_data_does():
    frame = pd.DataFrame({"text": ASKS, "text_pair": REPLIES, "label": TEAMS})
    with pytest.raises(JouleRouteError, match="Only one of --data and --test-data holds pairs"):
        load(frame, test_data=frame[["text", "label"]])


@pytest.mark.parametrize("form", ["#A-{}", "http://wiki.invalid/page/{}", "2031-04-05 10:{:02}"])
def test_a_column_of_ids_is_not_taken_for_the_text(form):
    ids = [form.format(i) for i in range(40)]
    frame = pd.DataFrame({"comment": ids, "story": ASKS, "label": TEAMS})
    with pytest.raises(JouleRouteError, match="'comment' seems to hold ids.*'story'"):
        load(frame)
    assert usable.read(frame, None, Wanted("comment"), None)[0].texts == ids


def test_text_without_spaces_is_not_taken_for_ids():
    texts = [f"请{word(i + 50)}帮我查一下我的第{word(i)}号订单现在在哪里" for i in range(40)]
    assert first_text(load(pd.DataFrame({"body": texts, "reply": REPLIES, "label": TEAMS})))


@pytest.mark.parametrize(
    "columns, doubt",
    [
        (
            {
                "first message": [f"about order {word(i)}" for i in range(40)],
                "story": ASKS,
                "tag": TEAMS,
            },
            "'first message', but 'story'",
        ),
        ({"text": ASKS, "risk class": [*"1122"] * 10, "desk": TEAMS}, "'risk class', but 'desk'"),
        ({"text": [f"[{b}] {a}" for a, b in zip(ASKS, TEAMS)], "label": TEAMS}, "leak"),
        ({"text": [f"{a} #{b.upper()}" for a, b in zip(ASKS, TEAMS)], "label": TEAMS}, "leak"),
        ({"text": [f"DESK:{b} {a}" for a, b in zip(ASKS, TEAMS)]}, "prefix such as 'DESK:sales'"),
    ],
)
def test_doubts(columns, doubt):
    with pytest.warns(UserWarning, match=doubt):
        load(pd.DataFrame(columns), model_classes=TEAMS[:2] if len(columns) == 1 else None)


def test_groups_are_read_only_when_named():
    frame = pd.DataFrame({"text": ["a", "", "b", "c"], "group": [7, 7, None, 8], "label": "x"})
    (plain,) = usable.read(frame, None, Wanted(), None)
    assert plain.groups is None and "group_column" not in plain.columns
    assert plain.digest() == hashlib.sha256(b'["a", "x"]["b", "x"]["c", "x"]').hexdigest()
    for name in ("Group", "2"):
        (read,) = usable.read(frame, None, Wanted(group=name), None)
        assert (read.groups, read.columns["group_column"]) == (["7", "", "8"], "group")
        assert read.digest() != plain.digest()


def test_the_groups_are_not_taken_for_the_labels():
    frame = pd.DataFrame({"text": ASKS, "topic": [*"abcd"] * 10, "desk": TEAMS})
    assert usable.read(frame, None, Wanted(group="topic"), None)[0].labels == TEAMS
    with pytest.raises(JouleRouteError, match="two roles"):
        usable.read(frame, None, Wanted(label="desk", group="desk"), None)


def test_preview_shows_what_a_run_would_read(tmp_path):
    frame = pd.DataFrame({"id": range(42), "Body": [*ASKS, "", "?"], "Tag": [*TEAMS, "sales", ""]})
    frame.to_csv(file := tmp_path / "mail.csv.gz", index=False)
    code = f"""
import sys
from jouleroute.cli import main
main(["preview", {str(file)!r}, "--label-map", "sales=k\\xf6p"])
assert not {{"torch", "transformers", "datasets", "pandas", "sklearn"}} & set(sys.modules)"""
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    shown = json.loads(subprocess.check_output([sys.executable, "-c", code], env=ascii_only))
    assert (shown["text_column"], shown["label_column"], shown["rows"]) == ("Body", "Tag", 40)
    assert shown["classes"] == {"köp": 20, "returns": 20}
    assert shown["rows_without_text"] == shown["rows_without_label"] == 1
    assert shown["splits"] == {name: len(rows) for name, rows in load(file).splits.items()}
    assert shown["first_rows"][0] == {"text": ASKS[0], "label": "köp"}
    assert load(file).notes.items() <= shown.items()


def test_preview_takes_the_flags_of_a_run_and_names_each_encoding(tmp_path, capsys):
    frame = pd.DataFrame({"who": range(40), "ask": ASKS, "team": TEAMS})
    frame[:30].to_csv(data := tmp_path / "a.csv", index=False, encoding="utf-16")
    frame[30:].to_csv(test := tmp_path / "b.csv", index=False)
    flags = f"--data {data} --test-data {test} --text-column ask --label-column team "
    flags += "--pair-column none --group-column who --label-map sales=x --encoding latin-1"
    warnings.simplefilter("default")
    assert main(["preview", *flags.split()]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["encoding"], shown["test_encoding"]) == ("utf-16", "iso8859-1")
    assert (shown["group_column"], shown["classes"]) == ("who", {"returns": 20, "x": 20})
    assert main(["preview"]) == main(["preview", str(data), "--data", str(test)]) == 1


def test_preview_reads_a_file_that_is_too_small_to_run(tmp_path, capsys):
    (tmp_path / "few.txt").write_text("one\ntwo\n")
    warnings.simplefilter("default")
    assert main(["preview", str(tmp_path / "few.txt")]) == 0
    out, error = capsys.readouterr()
    shown = json.loads(out)
    assert (shown["rows"], shown["classes"], shown["splits"]) == (2, {}, None)
    assert "Too few rows" in error
