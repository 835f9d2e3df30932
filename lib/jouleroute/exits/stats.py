"""Tests and intervals on plain arrays."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv, stdtrit
from scipy.stats import binomtest, t

RESAMPLES = 10_000
_QUANTILES = (np.arange(400) + 0.5) / 400  # midpoints, for averaging over a distribution


def wilson(successes: int, rows: int) -> tuple[float, float]:
    """The two-sided 95% Wilson interval for a rate."""
    interval = binomtest(int(successes), rows).proportion_ci(method="wilson")
    return interval.low, interval.high


def wilson_upper(events: int, rows: int) -> float:
    """The one-sided 95% Wilson upper bound for a rate."""
    return binomtest(int(events), rows, alternative="less").proportion_ci(method="wilson").high


def sign_flip_p(differences: np.ndarray) -> float:
    """Two-sided p of the paired sign-flip test, for differences that are -1, 0 or 1.

    Flipping signs at random makes the count of ones binomial, so the test is exact.
    """
    gained, changed = int((differences > 0).sum()), int((differences != 0).sum())
    return binomtest(gained, changed).pvalue if changed else 1.0


def paired_interval(differences: np.ndarray) -> tuple[float, float]:
    """The 95% interval for the mean of differences that are -1, 0 or 1: a change in accuracy.

    With shape (rows,) or (1, rows), it excludes zero exactly when `sign_flip_p` is below 0.05.
    With (seeds, rows), the seeds saw the same rows and so add no evidence about rows: their mean
    counts stand as one seed's, and a t interval over the seeds' means widens it in quadrature.
    """
    by_seed = np.atleast_2d(differences)
    seeds, rows = by_seed.shape
    gained, lost = (by_seed > 0).sum() / seeds, (by_seed < 0).sum() / seeds
    low, high = counts_interval(gained, lost, rows)
    if seeds == 1:
        return low, high
    change, least, _ = mean_interval(by_seed.mean(1))
    below, above = np.hypot([change - low, high - change], change - least)
    return max(-1.0, float(change - below)), min(1.0, float(change + above))


def counts_interval(gained: float, lost: float, rows: int) -> tuple[float, float]:
    """`paired_interval` for one seed, from how many of `rows` answers were mended and spoiled.

    This is the melded interval of Fay and Lumbard (2021).
    """
    # Rounded, so that a stored table does not depend on the root finder's last digits.
    low, high = -melded_upper(lost, gained, rows), melded_upper(gained, lost, rows)
    return round(low, 8), round(high, 8)


def melded_upper(gained: float, lost: float, rows: int) -> float:
    """The upper end of `counts_interval`."""
    # The change is (share of rows changed) × (2 × share of those gained − 1). Melding takes each
    # share's Clopper-Pearson distribution, on the side that raises the product, and returns the
    # product's quantile. The second share alone decides the sign, as it does in the exact test.
    changed = gained + lost
    if not lost:
        return 1.0 if changed == rows else float(betaincinv(changed + 1, rows - changed, 0.975))
    if betainc(gained + 1, lost, 0.5) > 0.975:
        share = betaincinv(changed, rows - changed + 1, _QUANTILES)
    else:
        share = betaincinv(changed + 1, max(rows - changed, 1e-9), _QUANTILES)

    def excess(change: float) -> float:
        return betainc(gained + 1, lost, np.clip((1 + change / share) / 2, 0, 1)).mean() - 0.975

    return brentq(excess, -1, 1, xtol=1e-13)


def resampling_weights(random: np.random.RandomState, items: int, resamples: int) -> np.ndarray:
    """(resamples, items): each item's share of each resample drawn with replacement."""
    draws = random.randint(items, size=(resamples, items)) + items * np.arange(resamples)[:, None]
    return np.bincount(draws.ravel(), minlength=resamples * items).reshape(-1, items) / items


def bootstrap(values: np.ndarray, resamples: int = RESAMPLES, seed: int = 0) -> np.ndarray:
    """Resampled means of `values`, from (..., seeds, rows) to (resamples, ...).

    A resample draws seeds, and one set of rows shared by them, because every seed saw the same
    rows. Drawing rows afresh for each seed would average the row noise away.
    """
    *shape, seeds, rows = values.shape
    # RandomState's stream is frozen across NumPy releases, so a stored table can be recomputed.
    random, flat = np.random.RandomState(seed), values.reshape(-1, rows).T.astype(float)
    block, means = max(1, 2_000_000 // rows), []
    for start in range(0, resamples, block):
        size = min(block, resamples - start)
        by_seed = (resampling_weights(random, rows, size) @ flat).reshape(size, -1, seeds)
        means.append((by_seed * resampling_weights(random, seeds, size)[:, None]).sum(-1))
    return np.concatenate(means).reshape(resamples, *shape)


def interval(resampled: np.ndarray) -> np.ndarray:
    """The 95% percentile interval along the first axis, as (2, ...)."""
    return np.quantile(resampled, [0.025, 0.975], axis=0)


def mean_interval(values: np.ndarray) -> tuple[float, float, float]:
    """The mean and the ends of its 95% t interval, which are NaN for a single value."""
    mean = float(np.mean(values))
    half = float(stdtrit(len(values) - 1, 0.975) * spread(values) / np.sqrt(len(values)))
    return mean, mean - half, mean + half


def spread(values: np.ndarray) -> float:
    """The sample standard deviation; NaN for a single value."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else float("nan")


def paired_ratio(costs: ArrayLike, reference: ArrayLike) -> tuple[float, float, float]:
    """The geometric mean of `costs / reference`, both (pairs,), and its 95% interval.

    A slow spell multiplies both costs of a pair, so it cancels in their ratio. The interval is
    Student's on the ratios' logarithms, and NaN for one pair. A cost at or below zero, as net
    energy can be, has no ratio: all three are then NaN.
    """
    both = np.array([costs, reference], dtype=float)
    if not (both > 0).all():
        return np.nan, np.nan, np.nan
    logs, pairs = np.log(both[0] / both[1]), both.shape[1]
    margin = t.ppf(0.975, pairs - 1) * logs.std(ddof=1) / np.sqrt(pairs) if pairs > 1 else np.nan
    ratio, low, high = np.exp(logs.mean() + np.array([0, -margin, margin]))
    return ratio, low, high


def ratio_p(ratio: float, high: float, pairs: int) -> float:
    """The two-sided p against a ratio of 1, from what `paired_ratio` gave. With no interval, 1."""
    if np.isnan(high):
        return 1.0
    error = max(np.log(high / ratio), 1e-12) / t.ppf(0.975, pairs - 1)
    return float(2 * t.sf(abs(np.log(ratio)) / error, pairs - 1))


def beats_majority(answers: np.ndarray, labels: np.ndarray, balanced: bool = False) -> bool:
    """Whether the answers follow the labels beyond chance, and beat giving the commonest class.

    A model that was asked to be `balanced` gives up accuracy on purpose, so only the first counts.
    """
    present, rows = np.unique(labels, return_counts=True)
    recall = np.bincount(labels, answers == labels)[present] / rows
    # Answers that ignore the text would find each class as often as they give it.
    chance = np.bincount(answers, minlength=present.max() + 1)[present] / len(answers)
    standard_error = np.sqrt((chance * (1 - chance) / rows).sum())
    informed = (recall - chance).sum() > 3 * standard_error
    return bool(informed and (balanced or (answers == labels).sum() > rows.max()))
