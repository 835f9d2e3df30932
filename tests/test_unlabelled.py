"""Texts with no labels teach the early heads, shape the gate and certify it."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

import tiny
from jouleroute import EarlyExitClassifier
from jouleroute.data.task import Rows
from jouleroute.data.unlabelled import with_unlabelled
from jouleroute.exits.gates import FULL_DEPTH
from jouleroute.models import teaching
from jouleroute.models.features import extract
from own_data import load
from routers import TEXTS, taught
from tiny import word


def rows(first, count, labelled=True):
    numbers = np.arange(first, first + count)
    return Rows(numbers, [*map(word, numbers)], numbers % 2 if labelled else None)


def splits_with(certify):
    sizes = {"train": 500, "tune": 100, "certify": certify, "report": 100}
    return {name: rows(1000 * n, size) for n, (name, size) in enumerate(sizes.items())}


def test_a_few_certifying_labels_go_to_training_and_many_stay():
    few = with_unlabelled(splits_with(100), rows(10_000, 3000, False), 0)
    assert len(few["train"]) == 600 and set(few["certify"].labels) == {-1}
    assert sum(len(few[name]) for name in ("teach", "shape", "certify")) == 3000
    many = with_unlabelled(splits_with(400), rows(10_000, 3000, False), 0)
    assert len(many["train"]) == 500 and (many["certify"].labels >= 0).sum() == 400
    assert len(many["certify"]) == 400 + len(few["certify"])


def test_a_copy_of_a_held_out_text_is_left_out_and_one_of_a_training_text_only_teaches():
    given = splits_with(400)
    copies = [f"{text.upper()}!" for name in given for text in given[name].texts[:50]]
    fresh = rows(10_000, 1000, False).texts
    found = with_unlabelled(given, Rows.numbered([*copies, *fresh, *fresh]), 0)
    where = {name: {*copies} & {*found[name].texts} for name in found}
    assert where.pop("teach") == {*copies[:50]} and not any(where.values())
    assert len(found["certify"]) == len({*found["certify"].texts})
    assert {*found["teach"].texts}.isdisjoint(found["certify"].texts)


def test_rows_with_a_blank_label_count_as_unlabelled_texts():
    labels = [*"ab" * 150, *[""] * 900]
    task = load(pd.DataFrame({"text": rows(0, 1200).texts, "label": labels}))
    assert task.notes["unlabelled_rows"] == 900 and task.classes == ["a", "b"]
    assert len(task.splits["certify"]) > 400 and (task.splits["report"].labels >= 0).all()


def test_a_taught_head_is_scikit_learns_ridge_on_the_teachers_logits(tmp_path):
    router = taught(tmp_path, "bert", FULL_DEPTH)
    features = extract(router.model, TEXTS)
    teacher = np.random.default_rng(0).normal(size=(len(TEXTS), 3))
    heads = teaching.taught_heads(router.heads, [features], teacher + 7)
    second = features.layer("mean", 2)
    ridge = Ridge(teaching.PENALTY).fit(scale(second), teacher - teacher.mean(1, keepdims=True))
    ours = second @ heads.weight[1].T + heads.bias[1]
    np.testing.assert_allclose(ours, ridge.predict(scale(second)), atol=0.02)
    np.testing.assert_array_equal(heads.weight[-1], router.heads.weight[-1])


def test_the_classifier_exits_on_few_labels_once_it_has_unlabelled_texts(tmp_path):
    texts, labels = zip(*tiny.tickets(1700))
    model = EarlyExitClassifier(tiny.save(tmp_path, "bert"))
    with pytest.warns(UserWarning, match="maximum loss of 0.02 takes 149 .* unlabelled texts"):
        alone = model.fit(texts[:150], labels[:150]).score(texts[1400:], labels[1400:])
    model.fit(texts[:150], labels[:150], unlabelled=texts[150:1400])
    assert model.router_.answers(texts[1400:]).layer.mean() < tiny.DEPTH / 2
    assert model.score(texts[1400:], labels[1400:]) > alone - 0.03
    with pytest.raises(ValueError, match="must be pairs if"):
        model.fit(texts[:150], labels[:150], unlabelled=[("a", "b")])
