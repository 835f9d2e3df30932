"""The work that gets measured: which texts, in what order, and how far up the model."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from jouleroute.backbones.forward import Backbone, windows
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.data.task import Rows
from jouleroute.energy.windows import Workload
from jouleroute.routing.live import LiveEngine
from jouleroute.routing.router import Router

MOST_SUBSET_TOKENS = 16_000
MOST_ROWS = 2000
Classifier = Callable[[list[Any]], Sequence[Any]]  # one item for each input


def stays_on_cpu(classifier: Classifier) -> bool:
    """Head 0 and ONNX Runtime run on the CPU, whatever device PyTorch was given."""
    if not isinstance(classifier, Router):
        return False
    return not isinstance(engine := classifier.engine, LiveEngine) or bool(engine.heads.words)


def subset_size(tokens: np.ndarray, size: int) -> int:
    """`size` rows, or fewer where the texts are long or few."""
    return min(size, len(tokens), max(32, int(MOST_SUBSET_TOKENS / tokens.mean())))


def mixed(rows: Rows, tokens: np.ndarray, size: int = MOST_ROWS) -> Rows:
    """At most `size` rows, ordered so that any stretch holds a fair share of every length."""
    by_length = np.lexsort([np.random.RandomState(0).permutation(len(rows)), tokens])
    # Multiples of the golden ratio spread over [0, 1) more evenly than random numbers do.
    ranks = (np.arange(len(rows)) * (math.sqrt(5) - 1) / 2 % 1).argsort().argsort()
    return rows.take(by_length[ranks[:size]])


def texts_in(batches: int, tokens: np.ndarray, chunk_tokens: int) -> int:
    """How many texts fill these batches, short of spilling into a nearly empty one."""
    return max(1, int(0.95 * batches * chunk_tokens / tokens.mean()))


def feeding(classifier: Classifier, inputs: Sequence[Any], size: int) -> Workload:
    """Each pass gives `classifier` the next `size` inputs, going round and round them."""
    stream = cycle(inputs)
    return lambda: classifier(list(islice(stream, size)))


def in_batches(classifier: Classifier, inputs: Sequence[Any], size: int) -> Workload:
    """As `feeding`, but a pass makes enough calls for 8 inputs, so that no one text decides it."""
    call = feeding(classifier, inputs, size)
    return lambda: [answer for _ in range(math.ceil(8 / size)) for answer in call()]


@torch.inference_mode()
def climb(backbone: Backbone, depth: int, chunk_tokens: int, inputs: list[Tokens]) -> list[Tokens]:
    """Run tokenised inputs through `depth` layers, with no head."""
    for live in windows(backbone, inputs, chunk_tokens):
        for _ in live.walk([depth]):
            live.read(backbone.summary)
    return inputs
