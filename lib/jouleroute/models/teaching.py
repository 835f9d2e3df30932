"""Fit early heads to what the top head says, which takes texts and no labels.

An exit is judged by whether it changes the top head's answer, so that is what it should learn. Each
head is a ridge regression on the teacher's logits, which say far more of a text than one label.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.linear_model import Ridge

from jouleroute.models.features import Features
from jouleroute.models.heads import Heads
from jouleroute.models.logistic import solving, standardising
from jouleroute.models.words import Words

PENALTY = 30  # on standardised features; a tenth or ten times as much does about as well
WORDS_PENALTY = 0.3


def taught_heads(heads: Heads, parts: Sequence[Features], teacher: np.ndarray) -> Heads:
    """These heads, with all but the top one fitted to `teacher`: logits for the rows of `parts`."""
    weight, bias = heads.weight.copy(), heads.bias.copy()
    for index, layer in enumerate(heads.above[:-1]):
        features = np.concatenate([part.layer(heads.pooling, layer) for part in parts])
        mean, spread = standardising(features)
        with solving():
            fitted = Ridge(PENALTY).fit((features - mean) / spread, _centred(teacher))
        weight[index] = fitted.coef_ / spread
        bias[index] = fitted.intercept_ - weight[index] @ mean
    return replace(heads, weight=weight, bias=bias)


def taught_words(parts: Sequence[Features], teacher: np.ndarray, reach: int | None) -> Words:
    """A head 0 that is fitted to `teacher`: logits for the rows of `parts`."""
    ids = [row for part in parts for row in part.ids]
    blank = Words.blank(ids, teacher.shape[1])
    with solving():
        fitted = Ridge(WORDS_PENALTY, tol=1e-3).fit(blank.features(ids), _centred(teacher))
    weight, bias = fitted.coef_.T.astype("f4"), fitted.intercept_.astype("f4")
    return replace(blank, weight=np.ascontiguousarray(weight), bias=bias, reach=reach)


def _centred(logits: np.ndarray) -> np.ndarray:
    """Adding one number to a row's logits changes nothing, so no head should have to learn it."""
    return logits - logits.mean(1, keepdims=True)
