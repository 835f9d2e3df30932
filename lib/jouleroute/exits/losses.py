"""An exact test that one model loses at most so much accuracy against another, on the same rows.

Of `rows` labelled texts, the model gets `lost` wrong that its reference gets right, and `gained`
the other way round. The statistic is Tango's score for a paired difference. Its critical value is
exact: it holds however often the two models disagree.
"""

from functools import cache
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.stats import binom, norm

RISK = 0.05  # a promise holds with 95% confidence


def loses_at_most(lost: Any, gained: Any, rows: int, max_loss: Any) -> np.ndarray:
    """Whether the counts show, with 95% confidence, that the true loss is below `max_loss`."""
    return score(lost, gained, rows, max_loss) >= critical_score(rows, max_loss)


def score(lost: Any, gained: Any, rows: int, loss: float) -> np.ndarray:
    """By how many standard errors the counts lie below a true `loss`."""
    lost, gained = np.asarray(lost, float), np.asarray(gained, float)
    # The likeliest share of gains, if the loss were `loss`, is the root of a quadratic.
    slope = (2 * rows - lost + gained) * loss - lost - gained
    root = np.sqrt(np.maximum(slope**2 + 8 * rows * gained * loss * (1 - loss), 0))
    gain_share = (root - slope) / (4 * rows)
    variance = rows * (2 * gain_share + loss * (1 - loss))
    return (rows * loss - lost + gained) / np.sqrt(np.maximum(variance, 1e-12))


@cache
def critical_score(rows: int, max_loss: float) -> float:
    """The least score that a model which loses exactly `max_loss` reaches in under 5% of draws."""
    # That chance depends on the model's true share of gains, so we take the worst of them.
    shares = np.linspace(0, 1, 120)[:, None] ** 2 * (1 - max_loss) / 2
    spread = int(3 * np.sqrt(rows)) + 6  # six standard deviations, at the widest
    counts = np.round(rows * shares).astype(int) + np.arange(-spread, spread + 1)
    chances = binom.pmf(counts, rows, shares)
    likely = chances > 1e-9
    share, gained, weight = np.nonzero(likely)[0], counts[likely], chances[likely]
    loss_share = np.minimum((shares[share, 0] + max_loss) / (1 - shares[share, 0]), 1)

    def worst_chance(least: float) -> float:
        most_lost = _most_lost(rows, max_loss, least)[gained]
        passing = weight * binom.cdf(most_lost, rows - gained, loss_share)
        return np.bincount(share, passing).max()

    low, high = norm.isf(RISK), 4.0
    while high - low > 1e-3:
        middle = (low + high) / 2
        low, high = (low, middle) if worst_chance(middle) <= RISK else (middle, high)
    return high


def _most_lost(rows: int, max_loss: float, least: float) -> np.ndarray:
    """For each count of gains, the most losses that still score `least`; -1 if none does."""
    gained = np.arange(rows + 1)
    passing, failing = np.full(rows + 1, -1), rows - gained + 1
    while (failing - passing > 1).any():
        middle = (passing + failing) // 2
        passes = (middle < 0) | (score(middle.clip(0), gained, rows, max_loss) >= least)
        passing, failing = np.where(passes, middle, passing), np.where(passes, failing, middle)
    return passing


def loss_bounds(lost: int, gained: int, rows: int, max_loss: float) -> tuple[float, float]:
    """A lower and an upper bound on the true loss, each one-sided and at 95%.

    The upper one is below `max_loss` exactly when `loses_at_most` holds.
    """
    least = critical_score(rows, max_loss)

    def upper(lost: int, gained: int) -> float:
        if lost == rows:
            return 1.0
        seen = (lost - gained) / rows
        return brentq(lambda loss: score(lost, gained, rows, loss) - least, seen, 1)

    return -upper(gained, lost), upper(lost, gained)
