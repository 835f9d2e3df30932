"""Bring any gated design to one cost, so that designs can be compared on accuracy alone."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs


def layers_by_token(layers: np.ndarray, tokens: np.ndarray) -> float:
    """The layers that the average token runs. Arithmetic is proportional to it."""
    return float(np.average(layers, weights=tokens))


def within(budget: float, outputs: Outputs, gate: Gate) -> Gate:
    """An entropy gate at the strictest threshold that runs at most `budget` layers for a token.

    If no threshold does, it is the loosest. No label is read.
    """
    scales = gate.at(1).limits(len(outputs.layers))[:-1]
    doubts = outputs.entropy[0, :, :-1][:, scales > 0] / scales[scales > 0]
    edges = np.unique([0, *doubts.ravel(), 2 * doubts.max(initial=0) + 1])
    thresholds = [0, *(edges[:-1] + edges[1:]) / 2]  # so that no row lies on one

    def fits(threshold: float) -> bool:
        layers = replay(outputs, gate.at(threshold)).layer[0]
        return layers_by_token(layers, outputs.tokens) <= budget

    first = bisect_left(thresholds, True, key=fits)
    return gate.at(thresholds[min(first, len(thresholds) - 1)])


def in_turn(first: Outputs, then: Outputs) -> Outputs:
    """Two models with one head each, as one design. The second starts again from the text."""
    joined = {
        name: np.concatenate([getattr(first, name), getattr(then, name)], axis=-1)
        for name in ("prediction", "confidence", "entropy", "nll")
    }
    return replace(first, layers=np.cumsum([first.depth, then.depth]), **joined)
