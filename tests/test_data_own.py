"""The split, the counts and the classes of a user's data."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from jouleroute.errors import JouleRouteError
from jouleroute.userdata.own import describe
from own_data import load
from tiny import word

OUTPUTS = ["LABEL_0", "LABEL_1"]


def table(labels, prefix="text"):
    labels = list(labels)
    texts = [f"{prefix} {word(i)}" for i in range(len(labels))]
    return pd.DataFrame({"text": texts, "label": labels})


def counts(task, name):
    return Counter(task.classes[label] for label in task.splits[name].labels)


def class_of_first_row(task):
    return next(rows.labels[0] for rows in task.splits.values() if rows.ids[0] == 0)


def where(task):
    return {text: name for name, rows in task.splits.items() for text in rows.texts}


def test_each_class_is_shared_out_by_the_seed():
    data = table("b" * 4000 + "a" * 1000)
    task = load(data)
    assert task.classes == ["a", "b"]
    for name, share in zip(task.splits, (0.6, 0.1, 0.15, 0.15)):
        for label, rows in (("a", 1000), ("b", 4000)):
            assert binomtest(counts(task, name)[label], rows, share).pvalue > 0.001
    tune = task.splits["tune"]
    assert tune.texts == data.text[tune.ids].tolist()
    assert tune.texts == load(data).splits["tune"].texts != load(data, seed=1).splits["tune"].texts


def test_the_split_is_the_same_in_every_release():
    """Stored runs depend on it. The parts are those that sha256sum gives for "0 texta" and on."""
    found = where(load(table("ab" * 50)))
    assert (
        " ".join(found[f"text {letter}"] for letter in "abcdefghij")
        == "train train train train train train train train train train"
    )


def test_a_row_keeps_its_split_as_the_file_grows_is_reordered_or_gains_a_class():
    before = table("bc" * 200)
    before = pd.concat([before, before.assign(text=before.text + " 1!")])
    old = where(load(before))
    assert where(load(before.sample(frac=1, random_state=0))) == old
    grown = pd.concat([table("a" * 60, "new"), before, table("cb" * 150, "more")])
    assert old.items() <= where(load(grown.sample(frac=1, random_state=0))).items()


def test_every_small_class_gets_a_training_row():
    task = load(table([f"class {i % 200}" for i in range(1000)] + list("abcdefghij")))
    assert len(counts(task, "train")) == task.notes["rare_classes"] == 210
    assert [len(rows) for rows in task.splits.values()] == pytest.approx(
        [610, 100, 150, 150], abs=35
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_text_is_on_two_sides_and_no_split_is_empty(seed):
    rng = np.random.default_rng(seed)
    spellings = ["text {}", "TEXT  {}", " Text\t{} "]
    texts = [rng.choice(spellings).format(word(i)) for i in [*range(22), *rng.zipf(1.5, 60) % 22]]
    data = pd.DataFrame({"text": texts, "label": rng.zipf(2, len(texts)) % 12})
    task = load(data, seed=seed, shares=(0.97, 0.01, 0.01, 0.01))
    sides = [{text.split()[1] for text in rows.texts} for rows in task.splits.values()]
    assert all(sides) and sum(map(len, sides)) == 22
    kept = [i for rows in task.splits.values() for i in rows.ids]
    assert len(kept) == len(set(kept)) == 82 - task.notes["copies_set_aside"]
    assert [len(rows) for rows in task.splits.values()][1:] == list(map(len, sides[1:]))
    assert len(task.splits["train"]) == sum(text.split()[1] in sides[0] for text in texts)
    assert set(counts(task, "train")) == set(task.classes)
    assert task.notes["repeated_texts"] == 60


def test_every_row_is_accounted_for():
    extra = [(" ", "a"), (None, None), ("lost", ""), ("TEXT a", "a"), ("Test  b 2", "b")]
    data = pd.concat([table("ab" * 85), pd.DataFrame(extra, columns=["text", "label"])])
    test = table("abab", "test").rename(columns={"text": "body"}).iloc[[0, 1, 2, 3, 3, 3]]
    task = load(data, test_data=test)
    assert json.loads(json.dumps(task.notes)) == {
        **{"text_column": "text", "pair_column": None, "label_column": "label"},
        **{"test_text_column": "body", "test_pair_column": None, "test_label_column": "label"},
        "rows_read": 181,
        "rows_above_header": 0,
        "rows_without_text": 2,
        "rows_without_label": 1,
        "unlabelled_rows": 1,
        "unlabelled_set_aside": 0,
        "independent_rows": 174,
        "repeated_texts": 3,
        "copies_set_aside": 2,
        "rows_also_in_test": 1,
        "rare_classes": 0,
        "own_test_split": True,
    }
    assert describe(task.notes) == (
        "Read 181 rows: text from column 'text', label from column 'label'. In the test data: "
        "text from column 'body', label from column 'label'. They count as 174 independent rows. "
        "Unlabelled texts that are used too: 1. Set aside: 2 without a text, 1 related to the test "
        "data, 2 related to a held-out row."
    )
    assert describe({"rows_read": 181}) == ""
    assert task.splits["report"].texts == [f"test {word(i)}" for i in range(4)]
    assert task.splits.pop("teach").texts == ["lost"]
    assert [len(rows) for rows in task.splits.values()] == pytest.approx([121, 20, 30, 4], abs=12)
    assert list(task.hashes) == ["data", "test_data", "unlabelled"]
    assert task.hashes["data"] != load(data.replace("a", "c")).hashes["data"]


def test_a_class_only_in_the_test_data_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="'new'"):
        task = load(table("ab" * 15), test_data=table(["a", "new"], "test"))
    assert task.classes == ["a", "b", "new"]


@pytest.mark.parametrize(
    "labels, outputs, label_map, classes, first",
    [
        (["no", "yes"], ["YES", "NO"], None, ["YES", "NO"], 1),
        (["x", "y"], OUTPUTS, {"LABEL_0": "y", "label_1": "x"}, ["y", "x"], 1),
        ([1, 0], ["neg", "pos"], None, ["neg", "pos"], 1),
        ([1, 0], ["1", "0"], None, ["1", "0"], 0),
        (["a", "A"], ["A", "a"], None, ["A", "a"], 1),
        (["Food, drink", "Food"], None, None, ["Food", "Food, drink"], 1),
        (["a|x", "a|y", "b|x"], None, None, ["a|x", "a|y", "b|x"], 0),
        (["['b']", "['a']"], None, None, ["a", "b"], 1),
        (["Spam", "spam", "ham"], None, {"Spam": "spam"}, ["ham", "spam"], 1),
    ],
)
def test_labels_meet_their_classes(labels, outputs, label_map, classes, first):
    task = load(table(labels * 15), model_classes=outputs, label_map=label_map)
    assert (task.classes, class_of_first_row(task)) == (classes, first)


def test_a_fine_tuned_model_needs_no_labels():
    data = table("xy" * 15)
    for task in (
        load(data[["text"]], model_classes=OUTPUTS),
        load(data.assign(label=None), model_classes=OUTPUTS),
        load(data, model_classes=OUTPUTS, label_column="none"),
    ):
        assert task.classes == OUTPUTS
        assert all(rows.labels is None and len(rows) for rows in task.splits.values())


@pytest.mark.parametrize(
    "labels, options, message",
    [
        ("a" * 30, {}, "only one class"),
        ("ab" * 4, {}, "Too few rows"),
        (range(100, 130), {}, "Too few rows"),
        ("ab" * 15, {"test_data": table("ab" * 15)}, "30 rows related to the test data"),
        ("ab" * 15, {"test_data": table("ab", "test")[["text"]]}, "--test-data has no labels"),
        ("ab" * 15, {"label_column": "none"}, "fine-tuned classifier as --model"),
        ("ab" * 15, {"label_column": "team"}, "no column 'team'.*'text', 'label'"),
        ("ab" * 15, {"shares": (0.7, 0.3, 0, 0)}, "four positive numbers"),
        (["4", "9", "4,9"] * 9, {}, "'4,9'.*multi-label"),
        (["a|b", "b | c", "c|a"] * 9, {}, "'a|b'.*multi-label"),
        (["['a']", "['b', 'c']"] * 15, {}, "'b', 'c'.*multi-label"),
        (["a", "b", "a;b"] * 9, {"model_classes": ["a", "b"]}, "'a;b'.*multi-label"),
        ("ab" * 15, {"model_classes": ["a", "c"]}, "labels 'b';.*--label-map"),
        ("12" * 15, {"model_classes": ["x", "y", "z"]}, "labels '1', '2'"),
        ("01" * 15, {"model_classes": ["x", "y", "z"]}, "labels '0', '1'"),
        ("01" * 15, {"model_classes": ["1", "2"]}, "labels '0'"),
        (
            "ab" * 15,
            {"model_classes": OUTPUTS, "label_map": {"LABEL_2": "a"}},
            "no label 'LABEL_2'",
        ),
        ("ab" * 15, {"model_classes": ["a", "b"], "label_map": {"b": "a"}}, "its own name"),
    ],
)
def test_refusals(labels, options, message):
    with pytest.raises(JouleRouteError, match=message):
        load(table(labels), **options)
