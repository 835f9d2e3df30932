import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from jouleroute import Gate, JouleRouteError, replay
from jouleroute.exits import gates, selection
from jouleroute.exits.battery import discharge, threshold_at, threshold_of_cost
from jouleroute.exits.gates import FULL_DEPTH
from jouleroute.exits.outputs import Outputs
from recorded import outputs


def layers(recorded, *gate):
    return replay(recorded, Gate(*gate)).layer[0].tolist()


def test_outputs_agree_with_scipy():
    logits, labels = np.random.default_rng(0).normal(size=(6, 3, 5)) * 4, np.arange(6) % 5
    found, chances = Outputs.from_logits(logits, labels), softmax(logits, axis=-1)
    np.testing.assert_allclose(found.entropy[0], entropy(chances, axis=-1), rtol=1e-5)
    np.testing.assert_allclose(found.confidence[0], chances.max(-1), rtol=1e-5)
    np.testing.assert_allclose(found.nll[0], -np.log(chances[range(6), :, labels]), rtol=1e-5)


def test_entropy_must_be_below_the_threshold_so_zero_is_full_depth():
    recorded = outputs(np.zeros((3, 3)), entropy=[[0.25, 0.1, 0], [0, 0.6, 0.6], [0.6, 0.6, 0.6]])
    assert layers(recorded, "entropy", 0.25) == [2, 1, 3]
    assert layers(recorded, "entropy", 0) == [3, 3, 3]


def test_confidence_may_equal_the_threshold():
    recorded = outputs(np.zeros((3, 3)), confidence=[[0.75, 0, 0], [0.2, 0.9, 1], [0.1, 0.2, 0.3]])
    assert layers(recorded, "confidence", 0.75) == [1, 2, 3]
    assert layers(recorded, "confidence", 0.75, 2) == [3, 2, 3]


def test_agreement_never_leaves_at_the_first_head():
    recorded = outputs([[0, 0, 0, 0], [0, 1, 1, 1], [1, 0, 1, 0]], confidence=np.ones((3, 4)))
    assert layers(recorded, "agreement", 0.9) == [2, 3, 4]
    assert layers(recorded, "agreement", 1.01) == [4, 4, 4]


def test_patience_starts_again_when_the_answer_changes():
    recorded = outputs([[0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 0, 0]])
    assert layers(recorded, "patience", 2) == [3, 5, 6]


@pytest.mark.parametrize("gate", [("entropy", -1), ("entropy", float("nan")), ("hunch", 1)])
def test_a_senseless_gate_is_refused(gate):
    with pytest.raises(JouleRouteError):
        Gate(*gate)


def test_the_battery_raises_tau_in_a_straight_line_and_never_lowers_it():
    assert [threshold_at(c, 0.1, 0.5) for c in (1, 0.5, 0)] == pytest.approx([0.1, 0.3, 0.5])
    assert threshold_at(0, 0.6, 0.5) == 0.6
    with pytest.raises(JouleRouteError, match="between 0 and 1"):
        threshold_at(80, 0.1, 0.5)


def test_a_worked_discharge():
    # The early head is wrong, and opens once τ passes 0.3: that is, below 40% of the charge.
    recorded = outputs([[1, 0]], labels=[0], entropy=[[0.3, 0.1]])
    result = discharge(
        recorded, FULL_DEPTH, np.zeros(99, int), np.array([1, 3.0]), 12.5, full=0, empty=0.5
    )
    assert result.correct.tolist() == [True] * 3 + [False] * 3
    assert result.spent == 12


def test_the_matching_threshold_costs_what_was_asked():
    recorded = outputs(np.zeros((4, 2)), entropy=[[0.1, 0], [0.2, 0], [0.3, 0], [0.4, 0]])
    tau = threshold_of_cost(recorded, FULL_DEPTH, np.arange(4), np.array([1, 3.0]), 2.0)
    assert layers(recorded, "entropy", tau) == [1, 1, 2, 2]


def test_a_new_gate_is_one_function_and_an_unknown_one_is_an_error(monkeypatch):
    monkeypatch.setattr(gates, "RULES", dict(gates.RULES))
    with pytest.raises(JouleRouteError, match="no gate 'falling'"):
        selection.grid("falling", 2, 3)

    @gates.rule("entropy")
    def falling(head, threshold):
        return (head.entropy < threshold) & (np.diff(head.entropy, prepend=0) < 0)

    recorded = outputs([[0, 1, 1], [0, 1, 0]], entropy=[[0.1, 0.2, 0.3], [0.3, 0.1, 0.1]])
    assert replay(recorded, Gate("falling", 0.5)).layer.tolist() == [[3, 2]]
    counts = selection.Certificate.count(recorded, "falling", selection.grid("falling", 2, 3))
    assert (counts.disagreements[0], counts.disagreements[-1]) == (0, 1)
