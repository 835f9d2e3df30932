"""The suite's measure: the rivals' mixture, the interval of the gain, and Holm's correction."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.stats import ttest_1samp

from jouleroute.exits import hull


@pytest.mark.parametrize("seed", range(30))
def test_the_policy_is_what_a_linear_programme_finds(seed):
    random = np.random.default_rng(seed)
    costs, accuracies = random.uniform(1, 10, 8), random.uniform(0.5, 0.9, 8)
    budget = random.uniform(costs.min(), 11)
    shares = hull.policy(costs, accuracies, budget)
    best = linprog(-accuracies, [costs], [budget], [np.ones(8)], [1])
    assert shares == pytest.approx(best.x, abs=1e-9)


def test_the_policy_at_the_ends_and_in_a_tie():
    costs, accuracies = np.array([4.0, 1.0, 2.0]), np.array([0.8, 0.6, 0.8])
    assert hull.policy(costs, accuracies, 0.5).tolist() == [0, 1, 0]
    assert hull.policy(costs, accuracies, 1.0).tolist() == [0, 1, 0]
    assert hull.policy(costs, accuracies, 9.0).tolist() == [0, 0, 1]


def test_one_seed_of_independent_rows_and_steady_timings_is_the_t_test():
    differences = np.random.default_rng(0).choice([-1, -0.3, 0, 0, 0.7, 1], (1, 200))
    gain = hull.gain(differences, np.arange(200), np.zeros((1, 3)))
    expected = ttest_1samp(differences[0], 0)
    assert gain[1:] == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    copied = hull.gain(differences.repeat(5, 1), np.arange(200).repeat(5), np.zeros((1, 3)))
    assert copied == pytest.approx(gain)


def simulated(random, seeds, seed_spread, timing_spread, group_rows, rows=1200):
    """A router that truly gains nothing over an even mixture of two rivals, 10 points apart."""
    groups = np.arange(rows) // group_rows
    # A group is hard for every model, and suits the router or the rivals, whatever the seed.
    ease, taste = random.uniform(size=(2, groups.max() + 1))[:, groups]
    skill = np.array([0.8, 0.75, 0.85])[:, None] + random.normal(0, seed_spread, (3, seeds))
    skill = skill[..., None] + np.array([0.1, 0, 0])[:, None, None] * (taste - 0.5)
    luck = random.uniform(size=skill.shape)
    router, cheap, dear = np.where(random.uniform(size=skill.shape) < 0.3, luck, ease) < skill
    shares = 0.5 + random.normal(0, timing_spread, (seeds, 3))  # by each timing process

    def differences(share):
        return router - (1 - share[:, None]) * cheap - share[:, None] * dear

    without = [differences(np.delete(shares, one, 1).mean(1)).mean(1) for one in range(3)]
    return hull.gain(differences(shares.mean(1)), groups, np.transpose(without))


@pytest.mark.parametrize(
    "case",
    [(3, 0, 0, 1), (3, 0.01, 0.05, 1), (3, 0.01, 0.05, 6), (2, 0.005, 0.05, 1), (1, 0, 0.15, 6)],
)
def test_the_interval_covers_the_true_gain(case):
    random = np.random.default_rng(0)
    gains = [simulated(random, *case) for _ in range(400)]
    assert np.mean([one.delta_low <= 0 <= one.delta_high for one in gains]) >= 0.93
    assert np.mean([one.p < 0.05 / 6 for one in gains]) <= 0.02


def test_holm_on_a_worked_example_and_with_tests_that_were_not_run():
    assert hull.holm([0.01, 0.04, 0.03, 0.005], 4) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert hull.holm([0.5, 0.01], 6) == pytest.approx([1, 0.06])


def test_a_verdict_has_three_values():
    cases = [(0.01, 0.049), (-0.01, 0.049), (0.2, 0.05)]
    assert [hull.verdict(*case) for case in cases] == ["win", "loss", "no answer"]
