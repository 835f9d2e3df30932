"""Give a model's heads a head 0 and a threshold each, where the tuning rows favour that."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from jouleroute.data.task import Rows
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Promise
from jouleroute.exits.shapes import Tuning
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.recipe import Shaping
from jouleroute.models.features import Features, in_shards
from jouleroute.models.heads import Heads
from jouleroute.models.logistic import row_weights
from jouleroute.models.teaching import taught_heads, taught_words
from jouleroute.models.words import ALONE, Mix, Words, factors, mix_of, top_mix

STRENGTHS = (10, 100)  # scikit-learn's C: two classes want the first, and many the second
MOST_SHARDS = 6  # of tuning rows whose logits are held at once, to fit a dozen numbers


def fit_words(work: Experiment, train: Rows | None = None) -> Words:
    """Head 0, under the penalty and the temperature that do best on the tuning rows."""
    train = train or work.task.splits["train"]
    tokenize = work.model.backbone.tokenize_whole
    parts = (tokenize(part, work.reach) for part in in_shards(train.texts))
    tokens = [np.array(row.counted, np.int32) for inputs in parts for row in inputs]
    given = np.asarray(train.labels)
    train_weights = row_weights(given, work.recipe.class_weight)
    fitted = Words.fit(tokens, given, len(work.task.classes), STRENGTHS, train_weights)

    shards, labels, weights = _tuning_rows(work)
    ids = [row for shard in shards for row in shard.ids]

    def tempered(words: Words) -> Words:
        return words.scaled(*factors(words.logits(ids)[None], labels, weights))

    def likelihood(words: Words) -> float:
        return weights @ log_softmax(words.logits(ids), 1)[np.arange(len(labels)), labels]

    return replace(max(map(tempered, fitted), key=likelihood), reach=work.reach)


class Shaped(NamedTuple):
    heads: list[Heads]  # for each seed
    shape: tuple[float, ...]  # what each head's threshold is multiplied by
    layers: dict[str, float]  # by design, the mean on the tuning rows


def blend_at_top(work: Experiment, heads: Heads, words: Words) -> Mix:
    """What the top head adds of head 0. A model's own classifier is left as it is."""
    if len(heads.weight) < len(heads.above) or work.original or not work.recipe.blends_top:
        return ALONE
    shards, labels, weights = _tuning_rows(work)
    logits = np.concatenate([heads.top_only().with_words(words).logits(one) for one in shards])
    return top_mix(logits[:, 1], logits[:, 0], labels, weights)


def at_full_depth(work: Experiment, heads: Heads, words: Words) -> Heads:
    """The top head alone or, if the tuning rows favour that, with head 0 added to it."""
    top = blend_at_top(work, heads, words)
    return heads.top_only().with_words(words, np.array([top], "f4")).without_exits()


def teach(work: Experiment, heads: Sequence[Heads], words: Words) -> tuple[list[Heads], Words]:
    """Each seed's early heads, and head 0, fitted to full depth on training and unlabelled rows."""
    parts = [work.features_of(split) for split in ("train", "teach")]

    def teacher(one: Heads, words: Words) -> np.ndarray:
        full = at_full_depth(work, one, words)
        shards = (shard for part in parts for _, shard in part.by_shard())
        return np.concatenate([full.logits(shard)[:, -1] for shard in shards])

    # Full depth may itself count words, so head 0 is settled before the others learn from it.
    words = taught_words(parts, teacher(heads[0], words), work.reach)
    return [taught_heads(one, parts, teacher(one, words)) for one in heads], words


def shape_gate(
    work: Experiment, heads: Sequence[Heads], words: Words, shaping: Shaping, promise: Promise
) -> Shaped:
    """Every seed's heads, in the simplest design that does about best for the first seed's."""
    allowed = allowed_changes(work, shaping, promise)
    shards, labels, weights = _tuning_rows(work, "shape")

    def with_words(one: Heads) -> Heads:
        logits = np.concatenate([one.with_words(words).logits(shard) for shard in shards])
        top = blend_at_top(work, one, words)
        return one.with_words(words, mix_of(logits, labels, weights, top))

    mixed = with_words(heads[0])
    designs = {"A threshold for each layer, and head 0": tuning_of(work, mixed).shape(allowed)}
    if not mixed.top_counts_words:  # otherwise, the designs without head 0 are less accurate
        plain = tuning_of(work, heads[0])
        simpler: dict[str, tuple[float, tuple[float, ...]]] = {
            "One threshold": (plain.one_threshold(allowed), ()),
            "A threshold for each layer": plain.shape(allowed),
        }
        designs = simpler | designs
    least_layers, shape = next(iter(designs.values()))
    for layers, other_shape in designs.values():
        if layers < shaping.worth * least_layers:
            least_layers, shape = layers, other_shape
    if len(shape) == len(mixed.layers):
        heads = [mixed, *map(with_words, heads[1:])]
    return Shaped(list(heads), shape, {name: layers for name, (layers, _) in designs.items()})


def tuning_of(work: Experiment, heads: Heads) -> Tuning:
    """What these heads say of the rows that shape a gate."""
    outputs = Outputs.concatenate([work.score([heads], s) for s in work.held("tune", "shape")])
    return Tuning.of(outputs, len(work.task.classes), work.recipe.guards_classes)


def allowed_changes(work: Experiment, shaping: Shaping, promise: Promise) -> float:
    """The share of the tuning rows' answers that a gate may change.

    Only the counts of the certifying rows enter, and none of their answers.
    """
    rows = work.task.splits.get("certify")
    if not rows or rows.labels is None or not work.labelled:
        return shaping.share * promise.likely_changes(0, 0)
    return shaping.share * promise.likely_changes(int((rows.labels >= 0).sum()), len(rows))


def _tuning_rows(work: Experiment, *more: str) -> tuple[list[Features], np.ndarray, np.ndarray]:
    """Features, labels and weights of the first tuning rows, and of `more` unlabelled splits."""
    shards = [shard for _, shard in islice(work.features["tune"].by_shard(), MOST_SHARDS)]
    labels = work.labels("tune")[: sum(len(shard.ids) for shard in shards)]
    weights = row_weights(labels, work.recipe.class_weight)
    shards += [shard for s in work.held(*more) for _, shard in work.features_of(s).by_shard()]
    unlabelled = (0, sum(len(shard.ids) for shard in shards) - len(labels))
    labels = np.pad(labels, unlabelled, constant_values=-1)
    return shards, labels, np.pad(weights, unlabelled, constant_values=1)
