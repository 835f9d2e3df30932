"""Labels and rows as annotation tools and table writers leave them."""

import csv
import json

import pandas as pd
import pytest

import tiny
from jouleroute import JouleRouteError
from jouleroute.cli import main
from jouleroute.data.splitting import groups_of
from jouleroute.userdata import incoming, usable
from jouleroute.userdata.columns import Wanted
from own_data import load

TEXTS = [f"about case {tiny.word(number)}" for number in range(60)]
CLASSES = ["late fee", "C#", "repair"]
LABELS = CLASSES * 20


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, **columns):
    (found,) = usable.read(str(path), None, Wanted(**columns), None)
    return found.texts, found.labels


def saved(lines, name="data.txt"):
    with open(name, "w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    return name


@pytest.mark.parametrize("separator", ["\t", ",", ";", "|"])
@pytest.mark.parametrize("text", ["Hello,\n{}\nThanks", 'he said "no" {}', "'{}', he said"])
def test_a_valid_table_is_read_as_its_writer_meant(separator, text):
    texts = [text.format(one) if row % 2 else one for row, one in enumerate(TEXTS)]
    frame = pd.DataFrame({"id": range(60), "text": texts, "label": LABELS, "by": [[*"abc"]] * 60})
    for columns in (frame.columns, frame.columns[:3]):
        frame[columns].to_csv("data.tsv", sep=separator, index=False, quoting=csv.QUOTE_MINIMAL)
        assert read("data.tsv") == (texts, LABELS)


@pytest.mark.parametrize("header", ["id,body", "id,Nachricht"])
def test_a_message_that_says_text_is_no_header(header):
    file = saved([header, "1,a b", "2,c d", "3,text", "4,e f"], "in.csv")
    assert incoming.read(file, Wanted("2")).texts[-4:] == ["a b", "c d", "text", "e f"]


@pytest.mark.parametrize("joiner", ["#", "/", " / ", " ", "+"])
def test_several_labels_in_one_cell_are_refused(joiner):
    labels = [f"repair{joiner}late fee", *LABELS[1:]]
    with pytest.raises(JouleRouteError, match="several labels"):
        load(tiny.write_csv("data.csv", zip(TEXTS, labels)))


def test_a_name_may_hold_those_marks():
    names = ["C#", "C", "Sci/Tech", "very good", "good", "very bad"]
    assert load(tiny.write_csv("data.csv", zip(TEXTS, names * 10))).classes == sorted(names)


def test_a_row_for_each_label_is_named():
    rows = [*zip(TEXTS, LABELS), *zip(TEXTS[:9], LABELS[1:])]
    with pytest.warns(UserWarning, match="9 of the 60 different texts have several labels"):
        load(tiny.write_csv("data.csv", rows))


@pytest.mark.parametrize(
    "cells",
    [
        lambda hot: [int(one) for one in hot],
        lambda hot: hot,
        lambda hot: ["x" * one for one in hot],
        lambda hot: [str([int(one) for one in hot])],
        lambda hot: [" ".join(f"{one:.1f}" for one in hot)],
    ],
)
def test_one_hot_labels_are_named(cells):
    rows = [(text, *cells([label == c for c in CLASSES])) for text, label in zip(TEXTS, LABELS)]
    header = ["text", "topic", "sport", "money"] if len(rows[0]) > 2 else ["text", "label"]
    with pytest.raises(JouleRouteError, match="one-hot"):
        load(tiny.write_csv("data.csv", rows, header))


def test_a_flag_that_takes_one_value_is_not_given_two(capsys):
    with pytest.raises(SystemExit):
        main(["preview", "data.csv", "--label-column", "a", "--label-column", "b"])
    assert "one-hot" in capsys.readouterr().err
    assert main(["run", "--tolerance", "0.1", "-p", "tolerance", "0.2"]) == 1
    assert "given twice" in capsys.readouterr().err


def test_prodigy_says_in_its_answer_whether_the_label_is_right():
    answers = ["accept", "accept", "reject", "ignore"] * 15

    def annotated(labels):
        rows = zip(TEXTS, labels, answers)
        return saved(json.dumps({"text": t, "label": x, "answer": a}) for t, x, a in rows)

    with pytest.warns(UserWarning, match="Prodigy's. 30 of 60"):
        assert read(annotated(LABELS))[1] == [x for x, a in zip(LABELS, answers) if a == "accept"]
        assert incoming.read("data.txt", Wanted()).labels[:4] == [*LABELS[:2], "", ""]
    with pytest.warns(UserWarning, match="Prodigy's. 15 of 60"):
        assert read(annotated(["billing"] * 60))[1] == [a for a in answers if a != "ignore"]


def test_fasttext_lines_are_read_as_written_or_named():
    rows = list(zip(TEXTS, LABELS))
    assert read(saved(f"__label__{label}\t{text}" for text, label in rows)) == (TEXTS, LABELS)
    quoted = read(saved(f'__label__{label}\t"Hi\n{text}"' for text, label in rows))
    assert quoted == ([f"Hi\n{text}" for text in TEXTS], LABELS)
    assert read(saved(f"{text} __label__a" for text in TEXTS)) == (TEXTS, ["a"] * 60)
    with pytest.raises(JouleRouteError, match="a text is one line"):
        read(saved(f'__label__a "Hi\n{text}"' for text in TEXTS))


def test_a_test_file_with_none_of_the_labels_stops_the_run():
    hidden = tiny.write_csv("test.csv", [(f"new {text}", -1) for text in TEXTS])
    with pytest.raises(JouleRouteError, match="No test row has a label of the training data"):
        load(tiny.write_csv("data.csv", zip(TEXTS, LABELS)), hidden)


@pytest.mark.parametrize(
    ("templates", "names"),
    [
        (
            ["Hi, this is {}. Where is my order?", "{} wants to close the account. Bye, {}"],
            ["Anna", "Jo van Dijk", "Émile O'Neil-Roy", "Иван Петров"],
        ),
        (
            ["hi this is {} and i want my money back", "please tell {} that the parcel is late"],
            ["anna", "jo dijk", "emile", "li wei"],
        ),
        (
            ["你好，我是{}，我的订单在哪里", "请帮{}取消这个账户，谢谢"],
            ["王小明", "李娜", "张伟", "欧阳锋"],
        ),
    ],
)
def test_templates_that_differ_in_a_name_are_one_observation(templates, names):
    texts = [one.replace("{}", name) for one in templates for name in names]
    assert groups_of(texts).tolist() == [0] * 4 + [1] * 4


def test_texts_that_differ_in_what_they_say_stay_apart():
    texts = ["Stocks Fall On Fears", "Oil Rises On Hopes", "My card is late", "My card is lost"]
    assert len(set(groups_of([*texts, "it is a good film", "it is a bad film"]))) == 6
