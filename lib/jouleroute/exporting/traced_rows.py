"""Packed tokens inside a graph: what `Chunk` and `Live` do in PyTorch, as ONNX operators."""

from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from jouleroute.backbones.encoder import Attention
from jouleroute.backbones.tracing import Graph, Value

# Softmax sums eight keys at a time. With a multiple of eight, more padding adds only zeros and a
# row's sum keeps every bit. That matters in int8, where a last bit can change a rounding.
KEYS_AT_ONCE = 8
_HIDDEN = -1e9  # added to the score of a key that is out of sight


@dataclass(frozen=True)
class Slots:
    """For one axis of attention, its positions and where each is in the packed matrix."""

    positions: Value  # (slots,)
    offsets: Value  # (rows, heads, slots) from the row's start, with qkv as (-1, head width)


@dataclass(frozen=True)
class TracedRows:
    """The live rows. Linear layers see only real tokens, and attention gathers them into rows."""

    graph: Graph
    heads: int
    width: int
    max_tokens: int
    lengths: Value  # (rows,)
    starts: Value  # (rows,) each row's first token
    row: Value  # (tokens,) each token's row
    queries: Slots
    keys: Slots
    padding: Value  # (rows, 1, 1, keys) added to the scores
    back: Value  # (tokens, heads) where in its row's (heads * queries) a token's result is
    stride: Value  # heads * queries
    unreadable: Value | None = None  # (rows, 1) true where the model knows none of the tokens
    positions: Value | None = None  # (tokens,) only until the embeddings are made
    types: Value | None = None

    @classmethod
    def pack(
        cls, ids: Value, mask: Value, types: Value | None, heads: int, width: int, max_tokens: int
    ) -> tuple[Value, "TracedRows"]:
        """The real tokens' ids, and their rows. Inputs are (rows, tokens)."""
        g = ids.graph
        real = g("Transpose", g("NonZero", mask))
        lengths = g("ReduceSum", mask, [1], keepdims=0)
        starts, row = g("CumSum", lengths, 0, exclusive=1), real.take(0, axis=1)
        positions = g("Range", 0, g("Size", row), 1) - starts.take(row)
        longest, last = g("ReduceMax", lengths, keepdims=0), lengths.reshape(-1, 1, 1) - 1

        def slots(count: Value, part: int) -> Slots:
            steps = g("Range", 0, count, 1)  # a slot past the end repeats the last token
            head = part * heads + np.arange(heads)[:, None]
            return Slots(steps, g("Min", steps, last) * (3 * heads) + head)

        queries = slots(longest, 0)
        keys = slots((longest + (KEYS_AT_ONCE - 1)) / KEYS_AT_ONCE * KEYS_AT_ONCE, 1)
        padding = g("Greater", keys.positions, last.reshape(-1, 1, 1, 1)).cast("f4") * _HIDDEN
        back = positions.reshape(-1, 1) + longest * np.arange(heads)
        layout = (lengths, starts, row, queries, keys, padding, back, longest * heads)
        packed_types = g("GatherND", types, real) if types else None
        rows = cls(g, heads, width, max_tokens, *layout, positions=positions, types=packed_types)
        return g("GatherND", ids, real), rows

    def noting_unreadable(self, ids: Value, mask: Value, meaningless: Set[int]) -> "TracedRows":
        """Note the rows that have only `meaningless` tokens. Inputs are (rows, tokens)."""
        g = self.graph
        matches = g("Equal", ids.reshape(0, 0, 1), sorted(meaningless)).cast("i8")
        counts = g("ReduceSum", matches * mask.reshape(0, 0, 1), [1, 2], keepdims=0)
        return replace(self, unreadable=g("Equal", counts, self.lengths).reshape(-1, 1))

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
            queries=replace(self.queries, offsets=self.queries.offsets.take(kept)),
            keys=replace(self.keys, offsets=self.keys.offsets.take(kept)),
            padding=self.padding.take(kept),
            back=self.back.take(tokens),
            unreadable=self.unreadable and self.unreadable.take(kept),
        )

    def pool(self, packed: Value, pooling: str) -> Value:
        """(rows, ...) from (tokens, ...): each row's `first` token, `mean` or `unit` mean."""
        if pooling == "first":
            return packed.take(self.starts)
        g = self.graph
        if pooling == "unit":
            return g("LpNormalization", self.pool(packed, "mean"))
        # Differences of a running sum, in float64 so that earlier rows leave no trace.
        sums = g("Pad", g("CumSum", packed.cast("f8"), 0), [1, 0, 0, 0])
        totals = sums.take(self.starts + self.lengths) - sums.take(self.starts)
        return totals.cast("f4") / self.lengths.cast("f4").reshape(-1, 1)

    def attend(self, qkv: Value, attention: Attention) -> Value:
        g, size = self.graph, self.width // self.heads
        # Gathering by head pads and transposes in one copy, to (rows, heads, slots, head width).
        by_head, first = qkv.reshape(-1, size), (self.starts * (3 * self.heads)).reshape(-1, 1, 1)
        keys = first + self.keys.offsets
        query, key = by_head.take(first + self.queries.offsets), by_head.take(keys)
        if attention.rotary:
            query = self._rotated(query, self.queries, *attention.rotary)
            key = self._rotated(key, self.keys, *attention.rotary)
        scale = (size * (3 if attention.relative else 1)) ** -0.5
        scores = g("FusedMatMul", query, key, transB=1, alpha=scale)
        if attention.window is not None or attention.buckets:
            scores = scores + self._by_distance(attention, query, key, scale)
        weights = g("Softmax", scores + self.padding, axis=-1)
        mixed = g("MatMul", weights, by_head.take(keys + self.heads)).reshape(-1, size)
        return mixed.take((self.row * self.stride).reshape(-1, 1) + self.back).reshape(0, -1)

    def _rotated(self, heads: Value, slots: Slots, cos: Tensor, sin: Tensor) -> Value:
        g, half = self.graph, sin.shape[1] // 2
        signed = torch.cat([-sin[:, :half], sin[:, half:]], dim=1)
        swapped = g("Concat", *reversed(heads.chunk(2, -1)), axis=-1)
        by_cos, by_sin = (g.constant(table).take(slots.positions) for table in (cos, signed))
        return heads * by_cos + swapped * by_sin

    def _by_distance(self, attention: Attention, query: Value, key: Value, scale: float) -> Value:
        """What the distance between a query and a key adds to their score."""
        g, reach = self.graph, self.max_tokens + KEYS_AT_ONCE
        distances = torch.arange(-reach, reach + 1)
        apart = self.keys.positions + reach - self.queries.positions.reshape(-1, 1)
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
