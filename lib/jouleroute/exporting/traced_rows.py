"""The rows that are still running in a graph: their packed tokens, attention and pooling."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jouleroute.backbones.encoder import Attention
from jouleroute.backbones.tracing import Graph, Value
from jouleroute.exporting.traced_texts import TracedTexts, sum_by_row, unpadded

# Softmax sums eight keys at a time. With a multiple of eight, more padding adds only zeros and a
# row's sum keeps every bit. That matters in int8, where a last bit can change a rounding.
KEYS_AT_ONCE = 8
_HIDDEN = -1e9  # added to the score of a key that is out of sight


# The fields of `TracedRows` that change as rows leave, and their types.
CHANGING: dict[str, Any] = {
    **dict.fromkeys(("lengths", "starts", "row", "queries", "keys", "back"), "i8"),
    **{"padding": "f4", "unreadable": bool, "of_words": "f4"},
}


@dataclass(frozen=True)
class TracedRows:
    """The live rows: what `Chunk` and `Live` do in PyTorch, as ONNX operators.

    Linear layers see only real tokens, and attention gathers them into rows.
    """

    graph: Graph
    heads: int
    width: int
    max_tokens: int
    lengths: Value  # (rows,)
    starts: Value  # (rows,) each row's first token
    row: Value  # (tokens,) each token's row
    # Each axis of attention has its slots, and (rows, heads, slots): where each is from its row's
    # start, with the packed queries, keys and values as (-1, head width).
    query_slots: Value
    queries: Value
    key_slots: Value
    keys: Value
    padding: Value  # (rows, 1, 1, keys) added to the scores
    back: Value  # (tokens, heads) where in its row's (heads * queries) a token's result is
    stride: Value  # heads * queries
    unreadable: Value | None = None  # (rows, 1) true where the model knows none of the tokens
    positions: Value | None = None  # (tokens,) only until the embeddings are made
    types: Value | None = None
    of_words: Value | None = None  # (rows, classes) head 0's logits, where later heads add them

    @classmethod
    def pack(
        cls, texts: TracedTexts, heads: int, width: int, limit: int
    ) -> tuple[Value, "TracedRows"]:
        """The ids of the tokens that the model reads, and their rows."""
        g = texts.ids.graph
        real, lengths, starts, row, positions = unpadded(texts.read)
        longest = g("ReduceMax", lengths, keepdims=0)
        last = lengths.reshape(-1, 1, 1) - 1

        def offsets(slots: Value, part: int) -> Value:
            head = part * heads + np.arange(heads)[:, None]
            return g("Min", slots, last) * (3 * heads) + head  # a spare slot repeats the last token

        query_slots = g("Range", 0, longest, 1)
        key_slots = g("Range", 0, (longest + (KEYS_AT_ONCE - 1)) / KEYS_AT_ONCE * KEYS_AT_ONCE, 1)
        axes = (query_slots, offsets(query_slots, 0), key_slots, offsets(key_slots, 1))
        padding = g("Greater", key_slots, last.reshape(-1, 1, 1, 1)).cast("f4") * _HIDDEN
        back = positions.reshape(-1, 1) + longest * np.arange(heads)
        layout = (lengths, starts, row, *axes, padding, back, longest * heads)
        types = texts.types and g("GatherND", texts.types, real)
        noted = (texts.unreadable, positions, types, texts.of_words)
        return g("GatherND", texts.ids, real), cls(g, heads, width, limit, *layout, *noted)

    def positions_past(self, padding: int, ids: Value) -> Value:
        """RoBERTa's positions, which count from after the padding id and pass over it."""
        g = self.graph
        counts = g("Not", g("Equal", ids, padding)).cast("i8")
        before = g("CumSum", counts, 0, exclusive=1)
        return (before - before.take(self.starts.take(self.row)) + 1) * counts + padding

    def keep(self, hidden: Value, staying: Value, kept: Value) -> tuple[Value, "TracedRows"]:
        """Drop the rows that have left. `staying` is a mask of rows, and `kept` its indices."""
        g = self.graph
        tokens = g("NonZero", staying.take(self.row)).reshape(-1)
        lengths = self.lengths.take(kept)
        return hidden.take(tokens), replace(
            self,
            lengths=lengths,
            starts=g("CumSum", lengths, 0, exclusive=1),
            row=g("CumSum", staying.cast("i8"), 0, exclusive=1).take(self.row.take(tokens)),
            queries=self.queries.take(kept),
            keys=self.keys.take(kept),
            padding=self.padding.take(kept),
            back=self.back.take(tokens),
            unreadable=self.unreadable and self.unreadable.take(kept),
            of_words=self.of_words and self.of_words.take(kept),
        )

    def pool(self, packed: Value, pooling: str) -> Value:
        """(rows, ...) from (tokens, ...): each row's `first` token, `mean` or `unit` mean."""
        if pooling == "first":
            return packed.take(self.starts)
        if pooling == "unit":
            return self.graph("LpNormalization", self.pool(packed, "mean"))
        total = sum_by_row(packed, self.lengths, self.starts, self.query_slots)
        return total / self.lengths.cast("f4").reshape(-1, 1)

    def attend(self, qkv: Value, attention: Attention) -> Value:
        g, size = self.graph, self.width // self.heads
        # Gathering by head pads and transposes in one copy, to (rows, heads, slots, head width).
        by_head, first = qkv.reshape(-1, size), (self.starts * (3 * self.heads)).reshape(-1, 1, 1)
        keys = first + self.keys
        query, key = by_head.take(first + self.queries), by_head.take(keys)
        if attention.rotary:
            query = self._rotated(query, self.query_slots, *attention.rotary)
            key = self._rotated(key, self.key_slots, *attention.rotary)
        scale = (size * (3 if attention.relative else 1)) ** -0.5
        scores = g("FusedMatMul", query, key, transB=1, alpha=scale)
        if attention.window is not None or attention.buckets:
            scores = scores + self._by_distance(attention, query, key, scale)
        weights = g("Softmax", scores + self.padding, axis=-1)
        mixed = g("MatMul", weights, by_head.take(keys + self.heads)).reshape(-1, size)
        return mixed.take((self.row * self.stride).reshape(-1, 1) + self.back).reshape(0, -1)

    def _rotated(self, heads: Value, slots: Value, cos: Tensor, sin: Tensor) -> Value:
        g, half = self.graph, sin.shape[1] // 2
        signed = torch.cat([-sin[:, :half], sin[:, half:]], dim=1)
        swapped = g("Concat", *reversed(heads.chunk(2, -1)), axis=-1)
        by_cos, by_sin = (g.constant(table).take(slots) for table in (cos, signed))
        return heads * by_cos + swapped * by_sin

    def _by_distance(self, attention: Attention, query: Value, key: Value, scale: float) -> Value:
        """What the distance between a query and a key adds to their score."""
        g, reach = self.graph, self.max_tokens + KEYS_AT_ONCE
        distances = torch.arange(-reach, reach + 1)
        apart = self.key_slots + reach - self.query_slots.reshape(-1, 1)
        if attention.window is not None:
            return g.constant((distances.abs() > attention.window) * _HIDDEN).take(apart)
        assert attention.buckets
        buckets = attention.buckets(distances)
        if attention.bias is not None:
            return g.constant(attention.bias[buckets].T).take(apart, axis=1)
        assert attention.relative
        # Only the buckets that this batch can reach are multiplied.
        bucket = g.constant(buckets).take(apart)
        low, high = (g(f"Reduce{end}", bucket, keepdims=0) for end in ("Min", "Max"))
        used = g("Range", low, high + 1, 1)
        queries, keys = (
            g.constant(table * scale).take(used, axis=2) for table in attention.relative
        )
        index = g("Expand", bucket - low, g("Concat", g("Shape", query, end=2), [1, 1], axis=0))
        to_keys = g("GatherElements", g("MatMul", query, keys), index, axis=3)
        by_key = g("Transpose", g("MatMul", key, queries), perm=[0, 1, 3, 2])
        return to_keys + g("GatherElements", by_key, index, axis=2)
