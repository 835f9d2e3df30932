"""A whole router as one ONNX graph, which drops each row at its exit and stops when none is left.

Each head's `If` holds all the layers above it, so a layer that no row reaches costs nothing.
"""

from functools import cached_property
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F

from jouleroute.backbones.encoder import Encoder
from jouleroute.backbones.loading import Model
from jouleroute.backbones.tracing import Graph, Value
from jouleroute.exits.gates import RULES, Gate
from jouleroute.exporting.traced_rows import TracedRows
from jouleroute.models.heads import Heads

MOST_HEADS = 30  # protobuf reads 100 levels of nesting, and each `If` takes three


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
    model: Model, heads: Heads, gate: Gate | None, graph: Graph, classes: int, pairs: bool
) -> onnx.ModelProto:
    """The graph of a router that has no `obstacle`. With no gate, it gives every head's logits."""
    backbone: Any = model.backbone  # it is given values of the graph in place of tensors
    ids, mask = (graph.input(n, "i8", ["rows", "tokens"]) for n in ("input_ids", "attention_mask"))
    types = graph.input("token_type_ids", "i8", ["rows", "tokens"]) if pairs else None
    if "token_type_ids" not in backbone.tokenizer.model_input_names:
        types = None  # transformers would not pass them on

    def logits_of(head: int, hidden: Value, rows: TracedRows) -> Value:
        if head == len(heads.weight):
            return backbone.classify(rows.pool(hidden, backbone.summary))
        linear: Any = F.linear
        weight, bias = torch.tensor(heads.weight[head]), torch.tensor(heads.bias[head])
        if heads.pooling != "mean":
            return linear(rows.pool(hidden, heads.pooling), weight, bias)
        return rows.pool(linear(hidden, weight, bias), "mean")  # far fewer numbers to average

    def reach(head: int, hidden: Value, rows: TracedRows) -> tuple[Value, Value]:
        """From the head before, the hidden states at this one and its logits."""
        for index in range(heads.layers[head - 1] if head else 0, heads.layers[head]):
            hidden = backbone.block(index, hidden, rows)
        logits = logits_of(head, hidden, rows)
        if heads.shares is not None:
            logits = graph("Where", rows.unreadable, np.log(heads.shares), logits)
        return hidden, logits

    def from_head(head: int, hidden: Value, rows: TracedRows, past: list[Value]) -> list[Value]:
        """The probabilities and the layer of every row that reaches this head."""
        assert gate
        hidden, logits = reach(head, hidden, rows)
        probabilities = graph("Softmax", logits)
        layer = graph("Expand", heads.layers[head], graph("Shape", rows.lengths))
        if head == len(heads.layers) - 1:
            return [probabilities, layer]
        signals = TracedSignals(logits, probabilities, past)
        opens, past = RULES[gate.kind].opens(signals, threshold), signals.for_next_head
        if head + 1 < gate.earliest:
            return from_head(head + 1, hidden, rows, past)
        staying = graph("Not", opens)
        kept = graph("NonZero", staying).reshape(-1)

        def go_on() -> list[Value]:
            fewer = rows.keep(hidden, staying, kept)
            later = from_head(head + 1, *fewer, [value.take(kept) for value in past])
            slots = kept.reshape(-1, 1)
            return [graph("ScatterND", a, slots, b) for a, b in zip((probabilities, layer), later)]

        some = graph("Size", kept).cast(bool)
        return graph.choose(some, ("f4", "i8"), go_on, lambda: [probabilities, layer])

    shape = (backbone.heads, backbone.width, backbone.max_tokens)
    packed, rows = TracedRows.pack(ids, mask, types, *shape)
    if heads.shares is not None:
        rows = rows.noting_unreadable(ids, mask, backbone.meaningless)
    hidden = backbone.embed(packed, rows)
    if gate is None:
        for head in range(len(heads.layers)):
            hidden, logits = reach(head, hidden, rows)
            graph.output(logits, f"head {head}", "f4", ["rows", classes])
        return graph.model
    threshold = graph.input("threshold", "f4", [])
    graph.constant(float(gate.threshold), "threshold")  # its default
    probabilities, layer = from_head(0, hidden, rows, [])
    graph.output(probabilities, "probabilities", "f4", ["rows", classes])
    graph.output(layer, "layer", "i8", ["rows"])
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
