"""The suite's measure: designs at one cost, the interval of a gain, and Holm's correction."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.stats import ttest_1samp

from jouleroute.exits import budgets, gains
from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.tables.suite_mixtures import mixture


def random_outputs(random, layers, rows=60):
    logits = random.normal(0, 2, (rows, len(layers), 3))
    return Outputs.from_logits(logits, layers=layers, tokens=random.integers(3, 90, rows))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("shape", [(), (0.5, 0, 2, 0)])
def test_a_budget_is_used_as_fully_as_a_search_of_thresholds_can(seed, shape):
    random = np.random.default_rng(seed)
    outputs, budget = random_outputs(random, [0, 1, 2, 6]), random.uniform(0, 6)

    def cost(gate):
        return (replay(outputs, gate).layer[0] * outputs.tokens).sum() / outputs.tokens.sum()

    gate = Gate("entropy", 0, shape=shape)
    searched = [cost(gate.at(threshold)) for threshold in np.linspace(0, 2.3, 300)]
    found = cost(budgets.within(budget, outputs, gate))
    assert max(one for one in searched if one <= budget) <= found <= budget


def test_a_budget_that_is_too_small_or_ample_gives_the_loosest_or_strictest_gate():
    outputs, gate = random_outputs(np.random.default_rng(0), [1, 6]), Gate("entropy", 0)
    assert set(replay(outputs, budgets.within(0.5, outputs, gate)).layer[0]) == {1}
    assert budgets.within(6, outputs, gate).threshold == 0


def test_a_text_that_the_first_of_two_models_passes_on_pays_for_both():
    first = Outputs.from_logits(np.array([[[9.0, 0]], [[0.1, 0]]]), layers=[2])
    then = Outputs.from_logits(np.array([[[0, 9.0]], [[0, 9.0]]]), layers=[6])
    exits = replay(budgets.in_turn(first, then), Gate("entropy", 0.3))
    assert (exits.prediction.tolist(), exits.layer.tolist()) == ([[0, 1]], [[2, 8]])


@pytest.mark.parametrize("seed", range(10))
def test_the_mixture_is_what_a_linear_programme_finds(seed):
    random = np.random.default_rng(seed)
    costs, accuracies = random.uniform(1, 10, 8), random.uniform(0.5, 0.9, 8)
    budget = random.uniform(costs.min(), 11)
    shares = mixture(costs, accuracies, budget)
    best = linprog(-accuracies, [costs], [budget], [np.ones(8)], [1])
    assert shares == pytest.approx(best.x, abs=1e-9)


def test_the_mixture_at_the_ends_and_in_a_tie():
    costs, accuracies = np.array([4.0, 1.0, 2.0]), np.array([0.8, 0.6, 0.8])
    assert mixture(costs, accuracies, 0.5).tolist() == [0, 1, 0]
    assert mixture(costs, accuracies, 1.0).tolist() == [0, 1, 0]
    assert mixture(costs, accuracies, 9.0).tolist() == [0, 0, 1]


def test_one_seed_of_independent_rows_is_the_t_test():
    differences = np.random.default_rng(0).choice([-1, -0.3, 0, 0, 0.7, 1], (1, 200))
    gain = gains.gain(differences, np.arange(200))
    expected = ttest_1samp(differences[0], 0)
    assert gain[1:] == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    copied = gains.gain(differences.repeat(5, 1), np.arange(200).repeat(5))
    assert copied == pytest.approx(gain)


def simulated(random, seeds, seed_spread, group_rows, rows=1200):
    """Two designs that are truly as accurate as each other."""
    groups = np.arange(rows) // group_rows
    # A group is hard for every model, and suits one design or the other, whatever the seed.
    ease, taste = random.uniform(size=(2, groups.max() + 1))[:, groups]
    skill = 0.8 + random.normal(0, seed_spread, (2, seeds, 1))
    skill = skill + np.array([0.1, 0])[:, None, None] * (taste - 0.5)
    luck = random.uniform(size=skill.shape)
    ours, theirs = np.where(random.uniform(size=skill.shape) < 0.3, luck, ease) < skill
    return gains.gain(ours * 1.0 - theirs, groups)


@pytest.mark.parametrize("case", [(3, 0, 1), (3, 0.01, 1), (3, 0.01, 6), (2, 0.005, 1), (1, 0, 6)])
def test_the_interval_covers_the_true_gain(case):
    random = np.random.default_rng(0)
    found = [simulated(random, *case) for _ in range(1000)]
    assert np.mean([one.delta_low <= 0 <= one.delta_high for one in found]) >= 0.93
    assert np.mean([one.p < 0.05 / 6 for one in found]) <= 0.02


def test_holm_on_a_worked_example_and_with_tests_that_were_not_run():
    assert gains.holm([0.01, 0.04, 0.03, 0.005], 4) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert gains.holm([0.5, 0.01], 6) == pytest.approx([1, 0.06])


def test_a_verdict_has_three_values():
    cases = [(0.01, 0.049), (-0.01, 0.049), (0.2, 0.05)]
    assert [gains.verdict(*case) for case in cases] == ["win", "loss", "no answer"]
