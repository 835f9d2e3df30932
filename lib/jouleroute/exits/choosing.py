"""One rule for what to ship: the cheapest option that keeps the promise.

An *option* is one model, in one precision, at one threshold. The tuning rows put the options in
order, from the safest to the cheapest. The certifying rows then test them in that order, and stop
at the first failure. That is one fixed sequence of tests, so its 95% covers the whole choice.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Certificate, Promise
from jouleroute.exits.shapes import risk_of_change

# Heads and dropping rows take time too, so exits must leave at most this share of the arithmetic.
WORTH_EXITING = 0.9


class Option(NamedTuple):
    key: str  # of the model
    arithmetic: str
    gate: Gate
    cost: float  # for a text, in any unit that the options share
    risk: float  # the share of answers that it is expected to change


def options_of(
    key: str,
    arithmetic: str,
    gates: Iterable[Gate],
    tuning: Outputs,
    reference: np.ndarray,
    layer_cost: float,
) -> list[Option]:
    """One model under each gate that is worth having, the first being full depth.

    `layer_cost` is that of one layer for one token.
    """
    changed = tuning.prediction[0] != reference[:, None]
    alike = np.ones(len(reference))
    heads = zip(tuning.entropy[0].T.astype(float), changed.T)
    risk = np.stack([risk_of_change(entropy, changes, alike) for entropy, changes in heads], axis=1)
    if arithmetic == "float32" and not changed[:, -1].any():
        risk[:, -1] = 0  # at full depth it is the reference itself, as far as these rows show
    options = []
    for gate in gates:
        exits = replay(tuning, gate)
        cost = layer_cost * np.mean(exits.layer[0] * tuning.tokens)
        expected = risk[np.arange(len(risk)), exits.head[0]].mean()
        options.append(Option(key, arithmetic, gate, float(cost), float(expected)))
    whole, *exiting = options
    return [whole, *(one for one in exiting if one.cost <= WORTH_EXITING * whole.cost)]


def in_order(options: Iterable[Option], reference: Option) -> list[Option]:
    """The reference, and then from safe to risky each option that is cheaper than all before it."""
    kept = [reference]
    for option in sorted(options, key=lambda one: (one.risk, one.cost)):
        if option.cost < kept[-1].cost:
            kept.append(option)
    return kept


def shippable(counts: Certificate, promise: Promise) -> Sequence[int]:
    """The positions of the options that may ship. The last is the cheapest.

    `counts` has an entry for each option in order. The first is the reference, which needs no test.
    Every option before the first failure is certified, so we may pass over any of them, and we do
    pass over those that give up a class.
    """
    passes = counts.tests_pass(promise)
    passes[0] = True
    certified = np.logical_and.accumulate(passes)
    kept = counts.classes_kept(promise)
    kept[0] = True
    return np.flatnonzero(certified & kept).tolist()
