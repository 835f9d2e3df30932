"""A graph's inputs before any layer has run, and head 0, which reads them whole."""

from collections.abc import Set
from dataclasses import dataclass, fields, replace

import numpy as np

from jouleroute.backbones.tracing import Value
from jouleroute.models.words import FIRST_FACTOR, MODULUS, PAIR, PAIR_WEIGHT, SCRAMBLE, Words


def unpadded(mask: Value) -> tuple[Value, Value, Value, Value, Value]:
    """The real tokens of a (rows, tokens) mask, as one list.

    Returns each token's place in the mask, each row's length and first token, and each token's row
    and position in that row.
    """
    g = mask.graph
    real = g("Transpose", g("NonZero", mask))
    lengths = g("ReduceSum", mask, [1], keepdims=0)
    starts = g("CumSum", lengths, 0, exclusive=1)
    row = real.take(0, axis=1)
    positions = g("Range", 0, g("Size", row), 1) - starts.take(row)
    return real, lengths, starts, row, positions


def sum_by_row(packed: Value, lengths: Value, starts: Value, steps: Value) -> Value:
    """(rows, width) from (tokens, width). `steps` counts up to the longest row.

    A running sum adds a row's tokens in order, so no other row changes a bit of it. It stays in
    float32, since ONNX Runtime's build for WebGPU has no float64.
    """
    g = packed.graph
    steps = steps.reshape(-1, 1)
    inside = g("Less", steps, lengths)  # (steps, rows)
    with_zeros = g("Pad", packed, [0, 0, 1, 0])
    padded = with_zeros.take(g("Where", inside, starts + steps, -1))
    return g("CumSum", padded, 0).take(-1)


@dataclass(frozen=True)
class TracedTexts:
    """The first four are (rows, tokens)."""

    ids: Value
    mask: Value
    read: Value  # the part of `mask` that the model's layers read
    types: Value | None
    unreadable: Value | None = None  # (rows, 1) true where the model knows none of the tokens
    of_words: Value | None = None  # (rows, classes) head 0's logits, where later heads add them

    def cut(self, first: int, last: int) -> "TracedTexts":
        """Have the layers read only so many tokens from the start and the end of each text."""
        g = self.ids.graph
        before = g("CumSum", self.mask, 1, exclusive=1)
        after = g("CumSum", self.mask, 1, exclusive=1, reverse=1)
        near_an_end = g("Less", before, first) | g("Less", after, last)
        return replace(self, read=self.mask * near_an_end.cast("i8"))

    def noting_unreadable(self, meaningless: Set[int]) -> "TracedTexts":
        """Note the rows of which the model reads only `meaningless` tokens."""
        g = self.ids.graph
        known = self.read
        for token in sorted(meaningless):
            known = g("Where", g("Equal", self.ids, token), 0, known)
        return replace(self, unreadable=g("Equal", g("ReduceSum", known, [1]), 0))

    def keep(self, hidden: Value, staying: Value, kept: Value) -> tuple[Value, "TracedTexts"]:
        """Drop the rows that have left, as `TracedRows.keep` does. No state is hidden yet."""
        parts = (getattr(self, field.name) for field in fields(self))
        return hidden, TracedTexts(*(part and part.take(kept) for part in parts))

    def count_words(self, words: Words) -> Value:
        """`words.logits`, from all of each text's tokens."""
        g = self.ids.graph
        real, lengths, starts, row, positions = unpadded(self.mask)
        ids = g("GatherND", self.ids, real)
        size = len(words.idf)
        # Each token is two terms: itself, and the pair that ends at it.
        firsts = (g("Pad", ids, [1, -1]) + 1).reshape(-1, 1) * [0, 1]
        seconds = ids.reshape(-1, 1)
        if words.terms is None:
            scrambled = (firsts * FIRST_FACTOR + seconds) * SCRAMBLE
            places = g("Mod", g("Mod", scrambled, MODULUS), size)
            apart, weights = [0, size + 1], [1.0, PAIR_WEIGHT]
        else:
            keys, values = [-1, *words.terms.tolist()], [0, *range(size - 1)]
            table = {"keys_int64s": keys, "values_int64s": values, "default_int64": size - 1}
            places = g("LabelEncoder", firsts * PAIR + seconds, **table)
            apart, weights = [0, 0], [1.0, 1.0]
        # A row's first token ends no pair. That one gets a place of its own, worth nothing.
        no_pair = g("Equal", positions.reshape(-1, 1), [-1, 0])
        places = g("Where", no_pair, size, places)
        cells = row.reshape(-1, 1) * (2 * size + 2) + places + apart
        *_, cell, counts = g.several(4, "Unique", cells.reshape(-1), sorted=0)
        count = counts.take(cell).cast("f4").reshape(-1, 2)
        idf = g.constant(np.append(words.idf, 0)).take(places)
        value = (g("Log", count) + 1.0) * idf * weights
        # A term's value is shared out among its occurrences, so that sums over tokens give it once.
        share = value / count
        weight = g.constant(np.vstack([words.weight, 0 * words.bias])).take(places)
        by_token = g("MatMul", share.reshape(-1, 1, 2), weight).reshape(0, -1)
        steps = g("Range", 0, g("ReduceMax", lengths, keepdims=0), 1)
        squares = sum_by_row(g("ReduceSum", share * value, [1]), lengths, starts, steps)
        return sum_by_row(by_token, lengths, starts, steps) / g("Sqrt", squares) + words.bias
