"""Accuracy that one design gains over another on the same rows, and the test of that gain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import t

LEVEL = 0.05


class Gain(NamedTuple):
    delta: float
    delta_low: float
    delta_high: float
    p: float


class Variance(NamedTuple):
    size: float
    freedom: float  # its degrees of freedom


def gain(differences: np.ndarray, groups: np.ndarray, more: Sequence[Variance] = ()) -> Gain:
    """The mean of `differences`, which are (seeds, rows), with its 95% interval and two-sided p.

    The variance of the rows is added to that of the seeds, and to any `more`. Rows that share
    `groups` are one observation. Degrees of freedom are Satterthwaite's.
    """
    seeds, rows = differences.shape
    delta = differences.mean()
    group = np.unique(groups, return_inverse=True)[1]
    totals = np.bincount(group, differences.mean(0) - delta) / rows
    effective = rows**2 / (np.bincount(group) ** 2).sum()  # a few large groups count as fewer
    parts = [Variance(len(totals) * totals.var(ddof=1), effective - 1), *more]
    if seeds > 1:
        parts.append(Variance(differences.mean(1).var(ddof=1) / seeds, seeds - 1))
    sizes, freedoms = np.array(parts).T
    variance = sizes.sum()
    if not variance:  # no answer differs
        return Gain(delta, delta, delta, 1.0)
    spread = t(variance**2 / (sizes**2 / freedoms).sum(), scale=np.sqrt(variance))
    half = spread.ppf(1 - LEVEL / 2)
    return Gain(delta, delta - half, delta + half, 2 * spread.sf(abs(delta)))


def holm(p_values: Sequence[float], planned: int) -> np.ndarray:
    """Holm's adjusted p-values, in a family of `planned` tests of which these have been run."""
    order, adjusted = np.argsort(p_values, kind="stable"), np.empty(len(p_values))
    scaled = np.asarray(p_values)[order] * (planned - np.arange(len(order)))
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted


def verdict(delta: float, p: float) -> str:
    return "no answer" if p >= LEVEL else "win" if delta > 0 else "loss"
