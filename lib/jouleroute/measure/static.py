"""Static embeddings: a rival that looks up one vector for each token, and runs no layer.

The recipe is model2vec's, which we cannot install beside our version of transformers. We keep every
dimension, where it keeps 256.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from jouleroute.backbones.forward import read_layers
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.fitting.experiment import Experiment
from jouleroute.measure.runtimes import Scorer, open_tokenizer
from jouleroute.models import logistic
from jouleroute.models.words import Ids
from jouleroute.text import Text

SMOOTHING = 1e-4  # a token that is this share of all text counts half


@dataclass(frozen=True)
class StaticEmbeddings:
    """`rows` gives each token id's row of `vectors`. The first row is all zeros."""

    rows: np.ndarray
    vectors: np.ndarray
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None

    def features(self, ids: Ids) -> np.ndarray:
        """The sum of each text's vectors, scaled to length 1."""
        rows = self.rows[np.concatenate(ids).astype(int)]
        starts = np.cumsum([0, *map(len, ids)])
        counts = csr_array((np.ones(len(rows), "f4"), rows, starts), (len(ids), len(self.vectors)))
        sums = counts @ self.vectors
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)

    def logits(self, ids: Ids) -> np.ndarray:
        assert self.weight is not None
        return self.features(ids) @ self.weight.T + self.bias


def distilled(work: Experiment, to_answer: Ids) -> StaticEmbeddings:
    """From the experiment's model, with logistic regression on its training rows.

    A token's vector depends on no text, so we make only those that will be looked up.
    """
    backbone = work.model.backbone
    train, tune = (work.features_of(split).ids for split in ("train", "tune"))
    opening, closing = backbone.tokenize([""])[0].ids
    needed = np.setdiff1d(np.concatenate([*train, *tune, *to_answer]), [opening, closing])
    alone = [Tokens([opening, token, closing], (0, 3), False) for token in needed.tolist()]
    top = read_layers(backbone, alone, [backbone.depth], lambda live: {"mean": live.read("mean")})
    centre = top["mean"][np.isin(needed, np.concatenate(train))].mean(0)

    # A vocabulary lists its commonest tokens first, so Zipf's law gives each one's frequency.
    frequency = 1 / np.arange(2, len(backbone.tokenizer) + 2)
    weights = SMOOTHING / (SMOOTHING + frequency / frequency.sum())
    vectors = (top["mean"] - centre) * weights[needed, None]
    rows = np.zeros(len(weights), np.int32)
    rows[needed] = 1 + np.arange(len(needed))
    table = StaticEmbeddings(rows, np.pad(vectors, [(1, 0), (0, 0)]).astype("f4"))

    labelled = [(table.features(train), work.labels("train"))]
    labelled.append((table.features(tune), work.labels("tune")))
    ((weight, bias),) = logistic.fit(labelled[0], labelled[1], len(work.task.classes), [0])
    return replace(table, weight=weight, bias=bias)


def as_lookup(embeddings: StaticEmbeddings, tokenizer_file: Path) -> Scorer:
    tokenizer = open_tokenizer(Path(tokenizer_file).read_text(encoding="utf-8"))

    def scores(texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray]:
        ids = [row.ids for row in tokenizer.encode_batch_fast(list(texts))]
        return softmax(embeddings.logits(ids), axis=1), np.zeros(len(ids), int)

    return Scorer(scores)
