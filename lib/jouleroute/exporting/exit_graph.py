"""A whole router as one ONNX graph, which drops each row at its exit and stops when none is left.

Each head's `If` holds all the layers above it, so a layer that no row reaches costs nothing.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from jouleroute.backbones.encoder import Attention, Encoder
from jouleroute.backbones.loading import Model
from jouleroute.backbones.tokenizing import kept_at_ends
from jouleroute.backbones.tracing import Graph, Value
from jouleroute.exits.gates import RULES, Gate
from jouleroute.exporting.traced_texts import TracedTexts, sum_by_row, unpadded
from jouleroute.models.heads import Heads

MOST_HEADS = 30  # protobuf reads 100 levels of nesting, and each `If` takes three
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
    queries: Slots
    keys: Slots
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

        def slots(count: Value, part: int) -> Slots:
            steps = g("Range", 0, count, 1)  # a slot past the end repeats the last token
            head = part * heads + np.arange(heads)[:, None]
            return Slots(steps, g("Min", steps, last) * (3 * heads) + head)

        queries = slots(longest, 0)
        keys = slots((longest + (KEYS_AT_ONCE - 1)) / KEYS_AT_ONCE * KEYS_AT_ONCE, 1)
        padding = g("Greater", keys.positions, last.reshape(-1, 1, 1, 1)).cast("f4") * _HIDDEN
        back = positions.reshape(-1, 1) + longest * np.arange(heads)
        layout = (lengths, starts, row, queries, keys, padding, back, longest * heads)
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
            queries=replace(self.queries, offsets=self.queries.offsets.take(kept)),
            keys=replace(self.keys, offsets=self.keys.offsets.take(kept)),
            padding=self.padding.take(kept),
            back=self.back.take(tokens),
            unreadable=self.unreadable and self.unreadable.take(kept),
            positions=self.positions and self.positions.take(tokens),
            types=self.types and self.types.take(tokens),
            of_words=self.of_words and self.of_words.take(kept),
        )

    def pool(self, packed: Value, pooling: str) -> Value:
        """(rows, ...) from (tokens, ...): each row's `first` token, `mean` or `unit` mean."""
        if pooling == "first":
            return packed.take(self.starts)
        if pooling == "unit":
            return self.graph("LpNormalization", self.pool(packed, "mean"))
        total = sum_by_row(packed, self.lengths, self.starts, self.queries.positions)
        return total / self.lengths.cast("f4").reshape(-1, 1)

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


def obstacle(model: Model, heads: Heads, gate: Gate) -> str | None:
    """Why this router cannot be one graph, if it cannot."""
    if not isinstance(model.backbone, Encoder):
        kind = model.source.config["model_type"]
        return f"{model.source.spec.name} is a decoder ({kind}), and only encoders are exported"
    if type(gate) is not Gate:
        return f"the rule of the gate {type(gate).__name__} is Python code"
    if not RULES[gate.kind].exports:
        return f"the rule of the gate {gate.kind} is Python code"
    if len(heads.layers) > MOST_HEADS:
        return f"it has {len(heads.layers)} heads, and a graph holds up to {MOST_HEADS}"
    return None


@torch.inference_mode()
def trace(
    model: Model,
    heads: Heads,
    gate: Gate | None,
    graph: Graph,
    classes: int,
    pairs: bool,
    abstains: bool = False,
) -> onnx.ModelProto:
    """The graph of a router that has no `obstacle`. With no gate, it gives every head's logits.

    One that `abstains` has a confidence gate, and also says whether each row reached it.
    """
    backbone: Any = model.backbone  # it is given values of the graph in place of tensors
    ids, mask = (graph.input(n, "i8", ["rows", "tokens"]) for n in ("input_ids", "attention_mask"))
    types = graph.input("token_type_ids", "i8", ["rows", "tokens"]) if pairs else None
    if "token_type_ids" not in backbone.tokenizer.model_input_names:
        types = None  # transformers would not pass them on

    def climb(head: int, hidden: Value, rows: Any) -> tuple[Value, Any]:
        """From the head before to this one. Below the first layer, `rows` are `TracedTexts`."""
        for index in range(heads.layers[head - 1] if head else 0, heads.layers[head]):
            if index == 0:
                packed, rows = TracedRows.pack(rows, backbone.heads, backbone.width, limit)
                hidden = backbone.embed(packed, rows)
                rows = replace(rows, positions=None, types=None)
            hidden = backbone.block(index, hidden, rows)
        return hidden, rows

    def own_logits(index: int, hidden: Value, rows: TracedRows) -> Value:
        if index == len(heads.weight):
            return backbone.classify(rows.pool(hidden, backbone.summary))
        linear: Any = F.linear
        weight, bias = torch.tensor(heads.weight[index]), torch.tensor(heads.bias[index])
        if heads.pooling != "mean":
            return linear(rows.pool(hidden, heads.pooling), weight, bias)
        return rows.pool(linear(hidden, weight, bias), "mean")  # far fewer numbers to average

    def logits_of(head: int, hidden: Value, rows: Any) -> Value:
        logits, index = of_words, head - bool(heads.words)
        if index >= 0:
            logits = heads.mixed(index, own_logits(index, hidden, rows), rows.of_words)
        assert logits
        if heads.shares is None:
            return logits
        return graph("Where", rows.unreadable, np.log(heads.shares), logits)

    def from_head(head: int, hidden: Value, rows: Any, past: list[Value]) -> list[Value]:
        """The probabilities and the layer of every row that reaches this head."""
        assert gate
        (hidden, rows), top = climb(head, hidden, rows), head == len(heads.layers) - 1
        if gate.shape and not (gate.shape[head] or top):  # no row can leave here
            return from_head(head + 1, hidden, rows, past)
        probabilities = graph("Softmax", logits := logits_of(head, hidden, rows))
        layer = graph("Expand", heads.layers[head], graph("Shape", logits, end=1))
        if top:
            return [probabilities, layer]
        signals = TracedSignals(logits, probabilities, past)
        own_threshold = threshold * gate.shape[head] if gate.shape else threshold
        opens = RULES[gate.kind].opens(signals, own_threshold)
        past = signals.for_next_head
        if head + 1 < gate.earliest:
            return from_head(head + 1, hidden, rows, past)
        staying = graph("Not", opens)
        kept = graph("NonZero", staying).reshape(-1)

        def go_on() -> list[Value]:
            their_states, fewer = rows.keep(hidden, staying, kept)
            later = from_head(head + 1, their_states, fewer, [value.take(kept) for value in past])
            slots = kept.reshape(-1, 1)
            return [graph("ScatterND", a, slots, b) for a, b in zip((probabilities, layer), later)]

        some = graph("Size", kept).cast(bool)
        return graph.choose(some, ("f4", "i8"), go_on, lambda: [probabilities, layer])

    limit = backbone.max_tokens
    rows: Any = TracedTexts(ids, mask, mask, types)
    if heads.reach:
        rows = rows.cut(*kept_at_ends(backbone.tokenizer, limit))
    if heads.shares is not None or abstains:
        rows = rows.noting_unreadable(backbone.meaningless)
    of_words = rows.count_words(heads.words) if heads.words else None
    rows = rows if heads.mix is None else replace(rows, of_words=of_words)
    hidden = ids
    if gate is None:
        for head in range(len(heads.layers)):
            hidden, rows = climb(head, hidden, rows)
            graph.output(logits_of(head, hidden, rows), f"head {head}", "f4", ["rows", classes])
        return graph.model
    threshold = graph.input("threshold", "f4", [])
    graph.constant(float(gate.threshold), "threshold")  # its default
    probabilities, layer = from_head(0, hidden, rows, [])
    graph.output(probabilities, "probabilities", "f4", ["rows", classes])
    graph.output(layer, "layer", "i8", ["rows"])
    if abstains:
        sure = graph("ReduceMax", probabilities, axes=[1]) >= threshold
        answered = (sure & graph("Not", rows.unreadable)).reshape(-1)
        graph.output(answered, "answered", bool, ["rows"])
    return graph.model


class TracedSignals:
    """`gates.Signals` at one head, in a graph. Only what a rule reads gets nodes."""

    def __init__(self, logits: Value, probabilities: Value, past: list[Value]):
        self.graph, self.logits, self.probabilities = logits.graph, logits, probabilities
        self.past = past  # the `for_next_head` of the head before
        self.for_next_head: list[Value] = []  # the prediction and `repeats`, if the rule reads that

    @cached_property
    def confidence(self) -> Value:
        return self.graph("ReduceMax", self.probabilities, axes=[1], keepdims=0)

    @cached_property
    def entropy(self) -> Value:
        # A product of exactly 0 and a finite logarithm is 0, so this is never NaN.
        terms = self.probabilities * self.graph("LogSoftmax", self.logits)
        return self.graph("Neg", self.graph("ReduceSum", terms, [1], keepdims=0))

    @cached_property
    def repeats(self) -> Value:
        prediction, past = self.graph("ArgMax", self.logits, axis=1, keepdims=0), self.past
        same = self.graph("Equal", prediction, past[0] if past else -1)
        repeats = same.cast("f4") * (past[1] + 1.0 if past else 0.0)
        self.for_next_head = [prediction, repeats]
        return repeats
