"""Head 0: logistic regression on TF-IDF of the backbone's own tokens, and of adjacent pairs.

It needs no second tokenizer and no layer, so it fits inside the router's graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from jouleroute.models.logistic import UNSEEN_BIAS, row_weights, solving

PAIR = 2**31  # a token's term is its id, and a pair's is (first + 1) * PAIR + second
FEWEST_GROUPS = 3  # that must share a term, so that a saved head names no customer
MOST_WEIGHTS = 2_000_000  # terms times classes: 8 MB to keep, and half a gigabyte to fit
Ids = Sequence[Sequence[int] | np.ndarray]  # each text's tokens


@dataclass(frozen=True)
class Words:
    """`terms` are sorted. `idf` and `weight`, (terms + 1, classes), end with a row for all others.

    Those others count in a text's length, so a text of mostly unknown terms gets a weak opinion.
    """

    terms: np.ndarray
    idf: np.ndarray
    weight: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(
        cls,
        ids: Ids,
        labels: np.ndarray,
        groups: np.ndarray,
        classes: int,
        strengths: Sequence[float],
        balanced: bool = False,
    ) -> list["Words"]:
        """One head for each of scikit-learn's C. `groups` has a number for each row."""
        rows, keys = _terms(ids)
        found, columns = np.unique(keys, return_inverse=True)
        spread, texts = (_count(by, columns).astype(bool).sum(0) for by in (groups[rows], rows))
        commonest = np.argsort(-spread, kind="stable")[: MOST_WEIGHTS // classes]
        kept = np.sort(commonest[spread[commonest] >= FEWEST_GROUPS])
        idf = 1 + np.log((1 + len(ids)) / (1 + np.append(texts[kept], 0)))
        seen, bias = np.unique(labels), np.full(classes, UNSEEN_BIAS, "f4")
        bias[seen] = 0
        blank = cls(found[kept], idf.astype("f4"), np.zeros((len(idf), classes), "f4"), bias)
        if len(seen) < 2:
            return [blank]
        features, fits = blank.features(ids), []
        # A term's gradient shrinks with the rows that lack it, and so must the tolerance.
        model = LogisticRegression(warm_start=True, tol=0.01 / len(labels), max_iter=400)
        # With two classes, scikit-learn keeps only the difference of their logits.
        sides = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
        for strength in sorted(strengths):
            with solving():
                model.set_params(C=strength).fit(features, labels, row_weights(labels, balanced))
            fits.append(head := replace(blank, weight=blank.weight.copy(), bias=bias.copy()))
            head.weight[:, seen], head.bias[seen] = sides * model.coef_.T, sides * model.intercept_
        return fits

    def features(self, ids: Ids) -> csr_array:
        """(rows, terms + 1): (1 + the count's logarithm) * idf, each row scaled to length 1."""
        rows, keys = _terms(ids)
        columns = np.searchsorted(self.terms, keys)
        known = columns < len(self.terms)
        known[known] = self.terms[columns[known]] == keys[known]
        columns[~known] = len(self.terms)
        table = _count(rows, columns, (len(ids), len(self.idf)))
        table.data = (1 + np.log(table.data)) * self.idf[table.indices]
        table.data /= np.sqrt((table * table).sum(1)).repeat(np.diff(table.indptr))
        return table

    def logits(self, ids: Ids) -> np.ndarray:
        """(rows, classes)."""
        return self.features(ids) @ self.weight + self.bias

    def scaled(self, factor: float) -> "Words":
        return replace(self, weight=self.weight * float(factor), bias=self.bias * float(factor))


def factors(parts: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What to multiply each of some logits by, so that their sum best predicts `targets`.

    `parts` is (parts, rows, classes). Only the first must count.
    """
    rows, usual = np.arange(len(targets)), np.eye(len(parts))[0]

    def loss(by: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(np.tensordot(by.astype("f4"), parts, 1), axis=1)
        errors = np.exp(logs)
        errors[rows, targets] -= 1
        slope = (parts * errors).sum(2) @ weights
        # Where no row is wrong, larger is always better, and the penalty is all that stops it.
        return (by - usual) @ (by - usual) - weights @ logs[rows, targets], slope + 2 * (by - usual)

    bounds = [(0.1, 4), *[(0, 4)] * (len(parts) - 1)]
    return minimize(loss, usual, jac=True, bounds=bounds).x


def mix_of(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`Heads.mix`, from the tuning rows' logits as (rows, heads, classes), head 0's first.

    Each early head takes as much of head 0 as best predicts the top head, which stays as it is.
    The sum then gets a temperature, so that its confidence is still a chance of being right.
    """
    first, *early, top = logits.transpose(1, 0, 2)
    mix = []
    for own in early:
        by = factors(parts := np.stack([own, first]), top.argmax(1), weights)
        by /= by.sum()
        mix.append(by * factors(np.tensordot(by.astype("f4"), parts, 1)[None], labels, weights))
    return np.array([*mix, [1, 0]], "f4")


def _terms(ids: Ids) -> tuple[np.ndarray, np.ndarray]:
    """The row and the term of every token, and then of every pair."""
    tokens = np.concatenate(ids, dtype=np.int64, casting="unsafe")
    rows = np.arange(len(ids), dtype=np.int32).repeat([len(one) for one in ids])
    inside = rows[1:] == rows[:-1]
    pairs = (tokens[:-1] + 1) * PAIR + tokens[1:]
    return np.append(rows, rows[1:][inside]), np.append(tokens, pairs[inside])


def _count(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int] | None = None
) -> csr_array:
    places = (rows.astype(np.int32), columns.astype(np.int32))
    return csr_array((np.ones(len(rows), "f4"), places), shape)
