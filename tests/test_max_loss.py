"""A promise on accuracy: its test is exact, and it covers the whole choice of what to ship."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import binomtest, multinomial

from jouleroute.data.splitting import split
from jouleroute.exits import choosing
from jouleroute.exits.choosing import Option
from jouleroute.exits.gates import Gate
from jouleroute.exits.losses import RISK, loses_at_most, loss_bounds, score
from jouleroute.exits.selection import Certificate, ClassGuard, Promise, rows_needed
from recorded import outputs
from tiny import word


@pytest.mark.parametrize(("lost", "gained", "rows"), [(5, 2, 200), (0, 0, 150), (40, 55, 900)])
def test_the_score_uses_the_likeliest_variance_under_the_promised_loss(lost, gained, rows):
    def unlikelihood(gain):
        shares = [gain + 0.02, gain, 0.98 - 2 * gain]
        return -multinomial.logpmf([lost, gained, rows - lost - gained], rows, shares)

    gain = minimize_scalar(unlikelihood, bounds=(0, 0.48), options={"xatol": 1e-10}).x
    variance = rows * (2 * gain + 0.02 - 0.02**2)
    expected = (0.02 * rows - lost + gained) / np.sqrt(variance)
    assert score(lost, gained, rows, 0.02) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("rows", "max_loss"), [(60, 0.1), (150, 0.02), (301, 0.02), (400, 0.01)])
def test_a_model_at_the_boundary_passes_at_most_one_time_in_twenty(rows, max_loss):
    """Every outcome is listed, at shares of gains that the test's own grid does not hold."""
    lost, gained = np.nonzero(np.add.outer(*[np.arange(rows + 1)] * 2) <= rows)
    passes = loses_at_most(lost, gained, rows, max_loss)
    outcomes = np.stack([lost, gained, rows - lost - gained], axis=1)[passes]
    chances = [
        multinomial.pmf(outcomes, rows, [gain + max_loss, gain, 1 - max_loss - 2 * gain]).sum()
        for gain in np.geomspace(1e-5, 0.44, 37)
    ]
    assert 0.6 * RISK < max(chances) <= RISK + 2e-4


def test_rows_with_no_change_pass_no_sooner_than_under_the_binomial():
    assert not loses_at_most(0, 0, rows_needed(0.02) - 1, 0.02)
    assert loses_at_most(0, 0, 200, 0.02)


@pytest.mark.parametrize("lost", [0, 9, 12, 13, 14, 15, 30])
def test_the_upper_bound_agrees_with_the_test(lost):
    low, high = loss_bounds(lost, 10, 600, 0.02)
    assert low < (lost - 10) / 600 < high
    assert (high <= 0.02) == loses_at_most(lost, 10, 600, 0.02)


def test_options_are_kept_only_if_cheaper_than_every_safer_one():
    def option(key, cost, risk):
        return Option(key, "float32", Gate("entropy", 0), cost, risk)

    rest = [option("cut", 3, 0.04), option("slow", 7, 0.02), option("int8", 5, 0.01)]
    order = choosing.in_order([*rest, option("words", 0, 0.2)], option("reference", 10, 0))
    assert [one.key for one in order] == ["reference", "int8", "cut", "words"]


def test_exits_that_skip_almost_nothing_are_no_option():
    doubt = np.c_[np.linspace(0, 1, 100), np.zeros(100)]
    tuning = outputs(np.zeros((100, 2)), entropy=doubt)
    gates = [Gate("entropy", threshold) for threshold in (0, 0.1, 0.5)]
    options = choosing.options_of("router", "float32", gates, tuning, np.zeros(100), layer_cost=1)
    assert [(one.gate.threshold, one.cost) for one in options] == [(0, 2), (0.5, 1.5)]


def counted(answers, reference, labels, guard=None):
    gates = [Gate("entropy", step / 1000) for step in range(len(answers))]
    return Certificate.of(gates, np.array(answers), reference, guard, labels)


def test_changes_that_mend_as_often_as_they_spoil_pass_only_a_promise_on_accuracy():
    labels = np.arange(2000) % 2
    reference = np.where(np.arange(2000) < 200, 1 - labels, labels)
    swapped = np.where(np.abs(np.arange(2000) - 199.5) < 50, 1 - reference, reference)
    counts = counted([reference, swapped], reference, labels)
    assert (counts.losses.lost[1], counts.losses.gained[1]) == (50, 50)
    assert choosing.shippable(counts, Promise(max_loss=0.02)) == [0, 1]
    assert choosing.shippable(counts, Promise(tolerance=0.02)) == [0]
    assert choosing.shippable(counts, Promise(0.02, 0.02)) == [0]
    unlabelled = counted([reference, swapped], reference, np.full(2000, -1))
    assert choosing.shippable(unlabelled, Promise(max_loss=0.02)) == [0]


def test_an_option_that_gives_up_a_rare_class_is_passed_over():
    labels = (np.arange(3000) < 15).astype(int)
    counts = counted([labels, 0 * labels, labels], labels, labels, ClassGuard(2))
    assert counts.tests_pass(Promise(max_loss=0.02)).all()
    assert choosing.shippable(counts, Promise(max_loss=0.02)) == [0, 2]


MAX_LOSS, GROUPS, DRAWS, OPTIONS = 0.05, 1200, 300, 12
WORDS = [word(number) for number in range(GROUPS)]


@pytest.mark.parametrize(("copies", "labelled"), [(1, True), (4, True), (4, False)])
def test_the_whole_choice_breaks_its_promise_in_at_most_one_draw_in_twenty(copies, labelled):
    """A few options are safe, and every other loses a hair more than is allowed.

    Each makes its own mistakes, as rivals and precisions do, and a group's copies share theirs.
    """
    true_loss = np.where(np.arange(OPTIONS) < 3, 0, MAX_LOSS + 1e-6)[:, None]
    true_gain = np.where(np.arange(OPTIONS) < 3, 0, 0.03 * labelled)[:, None]
    group = np.repeat(np.arange(GROUPS), copies)
    texts = [f"{WORDS[one]} #{row}" for row, one in enumerate(group.tolist())]
    splits = [split(texts, [0] * len(texts), (0.75, 0.25), seed)[1] for seed in range(3)]
    broken = {"ours": 0, "any that passes": 0, "every copy": 0}
    for draw in range(DRAWS):
        rng = np.random.default_rng(draw)
        right = rng.random(GROUPS) < 0.8
        flips = np.where(right, (true_loss + true_gain) / 0.8, true_gain / 0.2)
        answers = (right ^ (rng.random((OPTIONS, GROUPS)) < flips)).astype(int)

        def on(groups, answers=answers):
            labels = np.full(len(groups), 1 if labelled else -1)
            return counted(answers[:, groups], answers[0, groups], labels)

        promise, certifying = Promise(max_loss=MAX_LOSS), group[splits[draw % 3]]
        broken["ours"] += choosing.shippable(on(certifying), promise)[-1] >= 3
        broken["any that passes"] += on(certifying).tests_pass(promise)[3:].any()
        broken["every copy"] += choosing.shippable(on(certifying.repeat(copies)), promise)[-1] >= 3

    def holds(name):
        return binomtest(int(broken[name]), DRAWS, RISK, "greater").pvalue > 0.01

    assert holds("ours") and broken["ours"] > 0
    assert not holds("any that passes")
    assert holds("every copy") == (copies == 1)
