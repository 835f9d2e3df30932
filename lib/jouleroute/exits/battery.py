"""A simulated battery that raises τ as it drains."""

from dataclasses import dataclass

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import rescale


def empty_threshold(classes: int) -> float:
    """The default τ for an empty battery: 0.50 with two classes."""
    return rescale(0.5, classes)


def threshold_at(charge: float, full: float, empty: float) -> float:
    """τ moves in a straight line from `full`, at charge 1, to `empty`, at 0. It never falls."""
    if not 0 <= charge <= 1:
        raise JouleRouteError(f"A battery level is between 0 and 1, not {charge}.")
    return full + max(empty - full, 0) * (1 - charge)


@dataclass(frozen=True)
class Discharge:
    """One entry per answered query: the charge before it, its τ, and whether it was right."""

    charge: np.ndarray
    threshold: np.ndarray
    correct: np.ndarray
    spent: float


def discharge(
    outputs: Outputs,
    gate: Gate,
    stream: np.ndarray,
    costs: np.ndarray,
    budget: float,
    full: float,
    empty: float,
) -> Discharge:
    """Answer the rows in `stream` with the first seed's heads until one cannot be paid for."""
    # As lists: NumPy spends far longer on a call than one row's arithmetic takes.
    entropies, correct = outputs.entropy[0].tolist(), outputs.correct[0].tolist()
    history, spent, prices, shape = [], 0.0, costs.tolist(), gate.at(1).limits(len(costs)).tolist()
    for row in stream.tolist():
        charge = max(1 - spent / budget, 0)
        tau = threshold_at(charge, full, empty)
        head = next((i for i, doubt in enumerate(entropies[row]) if doubt < tau * shape[i]), -1)
        if spent + prices[head] > budget * (1 + 1e-9):
            break
        spent += prices[head]
        history.append((charge, tau, correct[row][head]))
    charges, taus, right = np.array(history).reshape(-1, 3).T
    return Discharge(charges, taus, right.astype(bool), spent)


def threshold_of_cost(
    outputs: Outputs, gate: Gate, rows: np.ndarray, costs: np.ndarray, cost: float
) -> float:
    """The fixed τ at which these rows cost `cost` each on average, by bisection."""
    low, high = 0.0, float(outputs.entropy.max()) + 1e-6
    for _ in range(30):
        middle = (low + high) / 2
        dearer = costs[replay(outputs, gate.at(middle)).head[0, rows]].mean() > cost
        low, high = (middle, high) if dearer else (low, middle)
    return high
