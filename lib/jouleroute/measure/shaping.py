"""Give a model's heads a head 0 and a threshold each, where the tuning rows favour that."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from jouleroute.data.task import Rows
from jouleroute.exits.shapes import Tuning
from jouleroute.measure.experiment import Experiment
from jouleroute.models.features import in_shards
from jouleroute.models.heads import Heads
from jouleroute.models.logistic import row_weights
from jouleroute.models.words import Words, factors, mix_of

STRENGTHS = (10, 100)  # scikit-learn's C: two classes want the first, and many the second
MOST_SHARDS = 6  # of tuning rows whose logits are held at once, to fit a dozen numbers
DESIGNS = ("One threshold", "A threshold for each layer", "The same, and head 0")


def fit_words(work: Experiment, train: Rows | None = None) -> Words:
    """Head 0, under the penalty and the temperature that do best on the tuning rows."""
    train, (ids, labels, weights) = train or work.task.splits["train"], _tuning(work)
    tokenize, classes = work.model.backbone.tokenize, len(work.task.classes)
    tokens = [np.array(row.own, np.int32) for p in in_shards(train.texts) for row in tokenize(p)]
    given = np.asarray(train.labels)
    fitted = Words.fit(tokens, given, classes, STRENGTHS, row_weights(given, work.class_weight))
    tempered = [one.scaled(*factors(one.logits(ids)[None], labels, weights)) for one in fitted]
    rows = np.arange(len(labels))
    return max(tempered, key=lambda one: weights @ log_softmax(one.logits(ids), 1)[rows, labels])


class Shaped(NamedTuple):
    heads: list[Heads]
    shape: tuple[float, ...]
    layers: dict[str, float]  # by design, the mean on the tuning rows


@dataclass(frozen=True)
class Shaping:
    # Of the tolerance, which the tuning rows may use. A shape that is learnt too strict and then
    # scaled up keeps the slowest texts short, and one that is scaled down does not.
    share: float = 0.4
    worth: float = 0.97  # a design must run at most this share of a simpler one's layers

    def apply(
        self, work: Experiment, heads: Sequence[Heads], words: Words, tolerance: float
    ) -> Shaped:
        """Every seed's heads, in the design that does best for the first seed's."""
        allowed, (_, labels, weights) = self.share * tolerance, _tuning(work)

        def tuning(one: Heads) -> Tuning:
            return Tuning.of(work.score([one], "tune"), len(work.task.classes), work.converged)

        def with_words(one: Heads) -> Heads:
            shards = islice(work.features["tune"].by_shard(), MOST_SHARDS)
            logits = np.concatenate([one.with_words(words).logits(shard) for _, shard in shards])
            return one.with_words(words, mix_of(logits, labels, weights))

        plain, mixed = tuning(heads[0]), with_words(heads[0])
        designs = [(plain.one_threshold(allowed), ()), plain.shape(allowed)]
        designs.append(tuning(mixed).shape(allowed))
        best = 0
        for index, (layers, _) in enumerate(designs):
            best = index if layers < self.worth * designs[best][0] else best
        chosen = [mixed, *map(with_words, heads[1:])] if best == 2 else list(heads)
        return Shaped(chosen, designs[best][1], dict(zip(DESIGNS, (one[0] for one in designs))))


def _tuning(work: Experiment) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """The token ids, the labels and the weights of the first tuning rows."""
    shards = islice(work.features["tune"].by_shard(), MOST_SHARDS)
    ids = [row for _, shard in shards for row in shard.ids]
    labels = np.asarray(work.task.splits["tune"].labels)[: len(ids)]
    return ids, labels, row_weights(labels, work.class_weight)
