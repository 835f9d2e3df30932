"""Logistic regression, run to convergence: the heads for a user's own data."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

STRENGTHS = np.logspace(-3, 1, 9)  # scikit-learn's C, from the strongest penalty to the weakest
USUAL = 6  # the position of its default, 1
EVIDENCE = 1.2  # standard errors to leave that default: more than any one row can give
LARGE = 2_000_000  # rows times classes, from which trying every penalty would take hours
UNSEEN_BIAS = -30.0  # so that a class with no training row is never the answer
# As in scikit-learn: every class present gets the same total, or each has its own weight.
ClassWeight = Literal["balanced"] | dict[int, float] | None
Labelled = tuple[np.ndarray, np.ndarray]  # features as (rows, width), and their classes


def row_weights(labels: np.ndarray, class_weight: ClassWeight) -> np.ndarray:
    """A weight for each row, with a mean of 1."""
    if class_weight == "balanced":
        weights = 1 / np.bincount(labels)[labels]
    elif isinstance(class_weight, dict):
        weights = np.array([class_weight.get(label, 1.0) for label in labels.tolist()], float)
    else:
        weights = np.ones(len(labels))
    return weights / (weights.mean() or 1)


@contextmanager
def solving(threads: int | None = 1) -> Iterator[None]:
    """Around a fit. NumPy's threads and SciPy's would spin against each other on small products."""
    with threadpool_limits(threads), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # it is close by then
        yield


def standardising(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What to take from each of the (rows, width) features, and what to divide it by."""
    spread = features.std(0)
    # Scaling up a feature that barely moves would only scale up its rounding noise.
    return features.mean(0), spread.clip(max(spread.mean() / 4, 0.002))


def fit(
    train: Labelled,
    tune: Labelled,
    classes: int,
    seeds: Sequence[int],
    class_weight: ClassWeight = None,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each seed, a weight (classes, width) and a bias, on the features as they are given.

    The penalty is the usual one, unless another has clearly less squared error in its probabilities
    on `tune`. A converged fit is the same from any start, so a seed draws what is left to chance:
    how much each tuning row counts in that choice.
    """
    (x, labels), (tune_x, tune_labels) = train, tune
    mean, spread = standardising(x)
    x, seen, weights = (x - mean) / spread, np.unique(labels), row_weights(labels, class_weight)
    draws = np.array([np.random.default_rng(seed).exponential(size=len(tune_x)) for seed in seeds])
    tune_weights = row_weights(tune_labels, class_weight)
    model = LogisticRegression(warm_start=True, tol=3e-5, max_iter=500)
    fits, errors, large = [], [], len(x) * classes > LARGE
    for strength in STRENGTHS[USUAL : USUAL + 1] if large else STRENGTHS:
        weight, bias = np.zeros((classes, len(mean)), "f4"), np.full(classes, UNSEEN_BIAS, "f4")
        bias[seen] = 0
        if len(seen) > 1:
            with solving(None if len(x) * classes > 5 * LARGE else 1):
                model.set_params(C=strength).fit(x, labels, weights)
            # With two classes, scikit-learn keeps only the difference of their logits.
            sides = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
            weight[seen] = sides[:, None] * model.coef_ / spread
            bias[seen] = sides * model.intercept_ - weight[seen] @ mean
        if large:
            return [(weight, bias)] * len(seeds)
        gaps = softmax(tune_x @ weight.T + bias, axis=1)
        gaps[np.arange(len(gaps)), tune_labels] -= 1
        fits.append((weight, bias))
        errors.append(np.square(gaps).sum(1) * tune_weights)
    return [fits[_best((errors[USUAL] - np.array(errors)) * draw)] for draw in draws]


def _best(gains: np.ndarray) -> int:
    """`gains` is (penalties, rows): each row's error under the usual penalty, less this one's."""
    total = gains.sum(1)
    clear = total > EVIDENCE * np.sqrt(gains.shape[1]) * gains.std(1)
    return int(np.where(clear, total, 0).argmax()) if clear.any() else USUAL
