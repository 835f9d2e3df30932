"""Give a model's heads a head 0 and a threshold each, where the tuning rows favour that."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from jouleroute.data.task import Rows
from jouleroute.exits.shapes import Tuning
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.recipe import Shaping
from jouleroute.models.features import Features, in_shards
from jouleroute.models.heads import Heads
from jouleroute.models.logistic import row_weights
from jouleroute.models.words import Words, factors, mix_of

STRENGTHS = (10, 100)  # scikit-learn's C: two classes want the first, and many the second
MOST_SHARDS = 6  # of tuning rows whose logits are held at once, to fit a dozen numbers


def fit_words(work: Experiment, train: Rows | None = None) -> Words:
    """Head 0, under the penalty and the temperature that do best on the tuning rows."""
    train = train or work.task.splits["train"]
    tokenize = work.model.backbone.tokenize
    tokens = [np.array(row.own, np.int32) for p in in_shards(train.texts) for row in tokenize(p)]
    given = np.asarray(train.labels)
    train_weights = row_weights(given, work.recipe.class_weight)
    fitted = Words.fit(tokens, given, len(work.task.classes), STRENGTHS, train_weights)

    shards, labels, weights = _tuning_rows(work)
    ids = [row for shard in shards for row in shard.ids]

    def tempered(words: Words) -> Words:
        return words.scaled(*factors(words.logits(ids)[None], labels, weights))

    def likelihood(words: Words) -> float:
        return weights @ log_softmax(words.logits(ids), 1)[np.arange(len(labels)), labels]

    return max(map(tempered, fitted), key=likelihood)


class Shaped(NamedTuple):
    heads: list[Heads]  # for each seed
    shape: tuple[float, ...]  # what each head's threshold is multiplied by
    layers: dict[str, float]  # by design, the mean on the tuning rows


def shape_gate(
    work: Experiment, heads: Sequence[Heads], words: Words, shaping: Shaping, tolerance: float
) -> Shaped:
    """Every seed's heads, in the simplest design that does about best for the first seed's."""
    allowed = shaping.share * tolerance
    shards, labels, weights = _tuning_rows(work)

    def tuning(one: Heads) -> Tuning:
        outputs = work.score([one], "tune")
        return Tuning.of(outputs, len(work.task.classes), work.recipe.guards_classes)

    def with_words(one: Heads) -> Heads:
        logits = np.concatenate([one.with_words(words).logits(shard) for shard in shards])
        return one.with_words(words, mix_of(logits, labels, weights))

    plain = tuning(heads[0])
    mixed = with_words(heads[0])
    designs = {
        "One threshold": (plain.one_threshold(allowed), ()),
        "A threshold for each layer": plain.shape(allowed),
        "The same, and head 0": tuning(mixed).shape(allowed),
    }
    least_layers, shape = designs["One threshold"]
    for layers, other_shape in designs.values():
        if layers < shaping.worth * least_layers:
            least_layers, shape = layers, other_shape
    if len(shape) == len(mixed.layers):
        heads = [mixed, *map(with_words, heads[1:])]
    return Shaped(list(heads), shape, {name: layers for name, (layers, _) in designs.items()})


def _tuning_rows(work: Experiment) -> tuple[list[Features], np.ndarray, np.ndarray]:
    """The features, the labels and the weights of the first tuning rows."""
    shards = [shard for _, shard in islice(work.features["tune"].by_shard(), MOST_SHARDS)]
    labels = work.labels("tune")[: sum(len(shard.ids) for shard in shards)]
    return shards, labels, row_weights(labels, work.recipe.class_weight)
