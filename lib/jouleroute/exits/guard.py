"""The guarded protocol's policy: choose it on tuning rows, then let other rows accept it or not."""

from collections.abc import Sequence
from itertools import count, takewhile

import numpy as np
from scipy.stats import betabinom, binom

from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.stats import wilson_upper

OFF = Gate("confidence", 1.01)  # no probability reaches this, so it is full depth


def candidates(thresholds: Sequence[float], earliest: Sequence[int]) -> list[Gate]:
    kinds = ("confidence", "agreement")
    return [Gate(kind, value, head) for kind in kinds for head in earliest for value in thresholds]


def choose_policy(tuning: Outputs, gates: Sequence[Gate], slack: float) -> Gate:
    """Of the gates that lose at most `slack` accuracy: the shallowest, most accurate, strictest."""
    floor = tuning.correct[..., -1].sum() - slack * tuning.correct[..., -1].size
    ranked = [
        (exits.layer.sum(), -exits.correct.sum(), -gate.threshold, position)
        for position, gate in enumerate(gates)
        if (exits := replay(tuning, gate)).correct.sum() >= floor
    ]
    return gates[min(ranked)[-1]] if ranked else OFF


def passes(harmful: int, rows: int, limit: float) -> bool:
    """Whether the one-sided 95% bound on the rate of harmful exits is within the limit."""
    return wilson_upper(harmful, rows) <= limit


def allowed_harm(rows: int, limit: float) -> int:
    """The most harmful exits that pass with this many rows; -1 if none would."""
    passing = takewhile(lambda harmful: passes(harmful, rows, limit), range(rows + 1))
    return max(passing, default=-1)


def fewest_rows(limit: float) -> int:
    """The fewest rows with which a policy that does no harm passes."""
    return next(rows for rows in count(1) if passes(0, rows, limit))


def pass_chance(harm_rate: float, rows: int, limit: float) -> float:
    return float(binom.cdf(allowed_harm(rows, limit), rows, harm_rate))


def rows_for_chance(harm_rate: float, limit: float, chance: float = 0.8) -> int | None:
    """The fewest rows, in hundreds up to 50,000, at which this true rate passes with `chance`."""
    for rows in range(100, 50_001, 100):
        # The guard passes with that chance exactly when it allows this quantile of the count.
        if passes(int(binom.ppf(chance, rows, harm_rate)), rows, limit):
            return rows
    return None


def likely_to_pass(
    tuning: Outputs, gates: Sequence[Gate], rows: int, limit: float, chance: float
) -> list[Gate]:
    """The gates whose tuning record predicts that they pass a guard of `rows` with `chance`.

    The prediction is beta-binomial from Jeffreys' prior, so it allows for how few tuning rows
    there are. A gate that is off harms nothing and always stays.
    """
    harmful = np.array([replay(tuning, gate).harmful.sum() for gate in gates])
    harmless = len(tuning.ids) - harmful
    chances = betabinom.cdf(allowed_harm(rows, limit), rows, harmful + 0.5, harmless + 0.5)
    return [gate for gate, p in zip(gates, chances) if p >= chance or gate.threshold > 1]
