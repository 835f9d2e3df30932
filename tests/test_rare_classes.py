"""Skewed classes: heads that learn the skew, and thresholds that give no class up."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jouleroute import Gate, JouleRouteError
from jouleroute.exits import selection
from jouleroute.exits.selection import Certificate, ClassGuard
from jouleroute.models import logistic

GATES = [Gate("entropy", threshold) for threshold in (0, 0.01, 0.02, 0.03)]


def blobs(rows, shares, seed):
    """Overlapping classes, far from the origin, as a model's features are."""
    centres = np.random.default_rng(0).normal(0, 0.35, (len(shares), 48))
    random = np.random.default_rng(seed)
    labels = random.choice(len(shares), rows, p=shares)
    return (0.1 * (centres[labels] + random.normal(size=(rows, 48))) + 3).astype("f4"), labels


def answers(fitted, features):
    return (features @ fitted[0].T + fitted[1]).argmax(1)


@pytest.mark.parametrize("shares", [[0.98, 0.02], [0.66, 0.34], [0.72, *[0.04] * 7]], ids=str)
def test_a_head_is_within_half_a_point_of_scikit_learn_at_any_share(shares):
    train, tune, (x, y) = (blobs(n, shares, seed) for seed, n in enumerate([2000, 330, 20_000], 1))
    theirs = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*train)
    assert theirs.score(x, y) > max(shares)
    for fitted in logistic.fit(train, tune, len(shares), [0, 1]):
        assert (answers(fitted, x) == y).mean() > theirs.score(x, y) - 0.005


def test_one_rare_tuning_row_does_not_choose_the_penalty():
    train, (x, y) = blobs(1200, [0.99, 0.01], 1), blobs(2000, [0.99, 0.01], 2)
    usual = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-6, max_iter=999)).fit(*train)
    sure = x[(y == 0) & (usual.predict_proba(x)[:, 0] > 0.9999)][:200]
    tune = sure, np.arange(200) == 0  # an ordinary text under the rare label
    (fitted,) = logistic.fit(train, (tune[0], tune[1].astype(int)), 2, [0])
    assert answers(fitted, x).sum() >= usual.predict(x).sum() - 1 > 3


def test_balanced_weights_find_more_of_a_rare_class():
    train, tune, (x, y) = (blobs(3000, [0.98, 0.02], seed) for seed in (1, 2, 3))
    plain, even = (logistic.fit(train, tune, 2, [0], weight)[0] for weight in (None, "balanced"))
    assert answers(even, x)[y == 1].mean() > answers(plain, x)[y == 1].mean() + 0.15


@pytest.mark.parametrize("seen", [[1], [0, 3], [0, 2, 3]])
def test_a_class_with_no_training_row_is_never_given(seen):
    x, y = blobs(300, np.full(len(seen), 1 / len(seen)), 1)
    (fitted,) = logistic.fit((x, np.array(seen)[y]), (x[:4], np.arange(4)), 4, [0])
    assert set(answers(fitted, x)) == set(seen)


def counted(sizes, *changes, protect=()):
    """Each of `changes` gives, for a gate after full depth, how many rows of each class differ."""
    reference = np.repeat(np.arange(len(sizes)), sizes)
    rank = np.concatenate([np.arange(size) for size in sizes])
    changed = np.array(
        [rank < np.array(counts)[reference] for counts in ([0] * len(sizes), *changes)]
    )
    answers = (reference + changed) % len(sizes)
    guard = ClassGuard(len(sizes), protect)
    return Certificate.of(GATES[: len(changed)], answers, reference, guard)


def test_a_threshold_that_passes_in_total_may_not_give_up_a_rare_class():
    counts = counted([1980, 20], [5, 0], [5, 1], [5, 20])
    assert Certificate(2000, counts.thresholds, counts.disagreements).threshold(0.02) == 0.03
    assert counts.threshold(0.02) == 0.01  # 1 of 20 is 2.5% over two classes
    assert counts.threshold(0.05) == 0.02


def test_one_class_among_many_may_not_lose_a_tenth():
    one, four = ([count] + [0] * 76 for count in (1, 4))
    assert counted([40] * 77, one, four).threshold(0.02) == 0.01


def test_a_head_may_not_leave_on_the_classes_shares_alone():
    """No certifying row is of the rare class, so no answer of it can be seen to change."""
    thresholds = selection.grid("entropy", 2, 6)
    gates, unchanged = (
        [Gate("entropy", t) for t in thresholds],
        np.zeros((len(thresholds), 298), bool),
    )
    counts = Certificate.of(gates, unchanged, np.zeros(298, int), ClassGuard(2))
    entropy = -sum(share * np.log(share) for share in (1 / 300, 299 / 300))
    assert counts.threshold(0.02) == max(t for t in thresholds if t < entropy)


def test_a_protected_class_passes_the_binomial_test_on_its_own_rows():
    # Of 300 rows at a true 2%, one change or none has a chance of 1.7%, and up to two of 6.0%.
    sizes, changes = [3000, 300], ([0, 1], [0, 2])
    assert counted(sizes, *changes).threshold(0.02) == 0.02
    counts = counted(sizes, *changes, protect=[1])
    assert counts.threshold(0.02) == 0.01
    assert Certificate.from_json(json.loads(json.dumps(asdict(counts)))) == counts


@pytest.mark.parametrize("rows", [0, 148])
def test_a_protected_class_with_too_few_rows_keeps_full_depth_and_says_how_many(rows):
    counts = counted([3000, rows], [0, 0], protect=[1])
    assert counts.passing(0.02) == [] and counts.threshold(0.02) == 0
    said = counts.shortfall(selection.Promise(0.02), ["other", "fraud"])
    assert "149 independent rows of the class 'fraud'" in said and said.endswith(f"are {rows}")


def test_a_class_to_protect_is_found_by_name():
    assert selection.positions(["FRAUD", "a"], ["A", "a", "fraud"]) == [1, 2]
    with pytest.raises(JouleRouteError, match="no class 'frad'.*'fraud'"):
        selection.positions(["frad"], ["other", "fraud"])
