"""Head 0: logistic regression on TF-IDF of the backbone's own tokens, and of adjacent pairs.

It needs no second tokenizer and no layer, so it fits inside the router's graph. It keeps no list of
terms, from which a customer's name or number could be read: each is hashed into a crowded table.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from jouleroute.models.logistic import UNSEEN_BIAS, solving

PAIR = 2**31  # a token's term is its id, and a pair's is (first + 1) * PAIR + second
# A term's row in the table is a hash of it. The multipliers are primes, and nothing overflows.
FIRST_FACTOR, SCRAMBLE, MODULUS = 1_000_003, 48_271, 2**31 - 1
TERMS_PER_ROW = 4  # so that almost no row is empty, and a used one says nothing of who used it
FEWEST_ROWS = 1024
MOST_WEIGHTS = 2_000_000  # rows times classes: 8 MB to keep, and half a gigabyte to fit
PAIR_WEIGHT = 0.5  # most pairs are rare, so they would drown the tokens that share their rows
WHOLE_TOKENS = 4096  # of a text that head 0 reads, however few of them the layers do
CLEARLY_LIKELIER = 1.0  # in nats over all the rows, which is what one more number must earn
Mix = tuple[float, float]  # what a head's own logits and head 0's are multiplied by
ALONE: Mix = (1, 0)
Ids = Sequence[Sequence[int] | np.ndarray]  # each text's tokens


@dataclass(frozen=True)
class Words:
    """`idf` is (table rows,), and `weight` (table rows, classes).

    Only a head from an earlier release has `terms`: a sorted list, with a last row for all others.
    """

    idf: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    terms: np.ndarray | None = None
    reach: int | None = None  # the tokens of a text that it counts, if more than the model reads

    @classmethod
    def blank(cls, ids: Ids, classes: int) -> "Words":
        """A table of the right size for these texts, with its idf and no weights yet."""
        rows, keys = _terms(ids)
        size = max(len(np.unique(keys)) // TERMS_PER_ROW, FEWEST_ROWS)
        size = min(size, MOST_WEIGHTS // classes)
        texts = _count(rows, _hashed(keys, size), (len(ids), size)).astype(bool).sum(0)
        idf = 1 + np.log((1 + len(ids)) / (1 + texts))
        return cls(idf.astype("f4"), np.zeros((size, classes), "f4"), np.zeros(classes, "f4"))

    @classmethod
    def fit(
        cls,
        ids: Ids,
        labels: np.ndarray,
        classes: int,
        strengths: Sequence[float],
        weights: np.ndarray | None = None,
    ) -> list["Words"]:
        """One head for each of scikit-learn's C. `weights` has one for each row."""
        seen = np.unique(labels)
        bias = np.full(classes, UNSEEN_BIAS, "f4")
        bias[seen] = 0
        blank = replace(cls.blank(ids, classes), bias=bias)
        if len(seen) < 2:
            return [blank]
        features, fits = blank.features(ids), []
        # A term's gradient shrinks with the rows that lack it, and so must the tolerance.
        model = LogisticRegression(warm_start=True, tol=0.01 / len(labels), max_iter=400)
        # With two classes, scikit-learn keeps only the difference of their logits.
        sides = np.array([-0.5, 0.5]) if len(seen) == 2 else np.ones(len(seen))
        for strength in sorted(strengths):
            with solving():
                model.set_params(C=strength).fit(features, labels, weights)
            fits.append(head := replace(blank, weight=blank.weight.copy(), bias=bias.copy()))
            head.weight[:, seen], head.bias[seen] = sides * model.coef_.T, sides * model.intercept_
        return fits

    def features(self, ids: Ids) -> csr_array:
        """(texts, table rows): (1 + the count's logarithm) * idf, each text scaled to length 1."""
        rows, keys = _terms(ids)
        places = self._places(keys)
        shape = (len(ids), len(self.idf))
        if self.terms is None:
            is_pair = keys >= PAIR
            parts = [_count(rows[kind], places[kind], shape) for kind in (~is_pair, is_pair)]
        else:
            parts = [_count(rows, places, shape)]
        for part, weight in zip(parts, (1, PAIR_WEIGHT)):
            part.data = weight * (1 + np.log(part.data)) * self.idf[part.indices]
        lengths = np.sqrt(sum((part * part).sum(1) for part in parts))
        table = sum(parts[1:], parts[0])
        table.data /= lengths.repeat(np.diff(table.indptr))
        return table

    def _places(self, keys: np.ndarray) -> np.ndarray:
        if self.terms is None:
            return _hashed(keys, len(self.idf))
        places = np.searchsorted(self.terms, keys)
        known = np.append(self.terms, -1)[places] == keys
        return np.where(known, places, len(self.terms))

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


def top_mix(top: np.ndarray, first: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Mix:
    """How much of its own logits and of head 0's the top head adds up. Both are (rows, classes).

    It takes none of head 0's unless they make the labels of these rows clearly likelier.
    """

    def best(*parts: np.ndarray) -> tuple[np.ndarray, float]:
        by = factors(np.stack(parts), labels, weights)
        logs = log_softmax(np.tensordot(by, np.stack(parts), 1), axis=1)
        return by, weights @ logs[np.arange(len(labels)), labels]

    _, alone = best(top)
    (own, added), together = best(top, first)
    return (own, added) if together - alone > CLEARLY_LIKELIER else ALONE


def mix_of(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, top: Mix) -> np.ndarray:
    """`Heads.mix`, from the tuning rows' logits as (rows, heads, classes), head 0's first.

    Each early head takes as much of head 0 as best predicts the top head's answer. The sum then
    gets a temperature from the rows that have labels, so that its confidence is a chance of being
    right. A row with no label has -1.
    """
    first, *early, last = logits.transpose(1, 0, 2)
    answers = (top[0] * last + top[1] * first).argmax(1)
    known = labels >= 0
    mix = []
    for own in early:
        parts = np.stack([own, first])
        by = factors(parts, answers, weights)
        by /= by.sum()
        summed = np.tensordot(by.astype("f4"), parts, 1)
        mix.append(by * factors(summed[None, known], labels[known], weights[known]))
    return np.array([*mix, top], "f4")


def _terms(ids: Ids) -> tuple[np.ndarray, np.ndarray]:
    """The row and the term of every token, and then of every pair."""
    tokens = np.concatenate(ids, dtype=np.int64, casting="unsafe")
    rows = np.arange(len(ids), dtype=np.int32).repeat([len(one) for one in ids])
    inside = rows[1:] == rows[:-1]
    pairs = (tokens[:-1] + 1) * PAIR + tokens[1:]
    return np.append(rows, rows[1:][inside]), np.append(tokens, pairs[inside])


def _hashed(keys: np.ndarray, size: int) -> np.ndarray:
    first, second = np.divmod(keys, PAIR)
    return (first * FIRST_FACTOR + second) * SCRAMBLE % MODULUS % size


def _count(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int] | None = None
) -> csr_array:
    places = (rows.astype(np.int32), columns.astype(np.int32))
    return csr_array((np.ones(len(rows), "f4"), places), shape)
