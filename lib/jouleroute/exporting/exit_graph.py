"""A whole router as one ONNX graph, which drops each row at its exit and stops when none is left.

The layers from one exit to the next are a *stage*, in an `If` that runs only while rows are left.
Those stand in a row, and not inside each other, because ONNX Runtime prepares a weight for its
product in advance only if that product is at most one `If` away.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F

from jouleroute.backbones.encoder import Encoder
from jouleroute.backbones.loading import Model
from jouleroute.backbones.tokenizing import kept_at_ends
from jouleroute.backbones.tracing import Graph, Value
from jouleroute.exits.gates import RULES, Gate
from jouleroute.exporting.traced_rows import CHANGING, TracedRows
from jouleroute.exporting.traced_texts import TracedTexts
from jouleroute.models.heads import Heads

ANSWER_TYPES = ("f4", "i8")


def obstacle(model: Model, gate: Gate) -> str | None:
    """Why this router cannot be one graph, if it cannot."""
    if not isinstance(model.backbone, Encoder):
        kind = model.source.config["model_type"]
        return f"{model.source.spec.name} is a decoder ({kind}), and only encoders are exported"
    if type(gate) is not Gate:
        return f"the rule of the gate {type(gate).__name__} is Python code"
    if not RULES[gate.kind].exports:
        return f"the rule of the gate {gate.kind} is Python code"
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
    backbone = model.backbone
    ids, mask = (graph.input(n, "i8", ["rows", "tokens"]) for n in ("input_ids", "attention_mask"))
    types = graph.input("token_type_ids", "i8", ["rows", "tokens"]) if pairs else None
    if "token_type_ids" not in backbone.tokenizer.model_input_names:
        types = None  # transformers would not pass them on

    texts = TracedTexts(ids, mask, mask, types)
    if heads.reach:
        texts = texts.cut(*kept_at_ends(backbone.tokenizer, backbone.max_tokens))
    if heads.shares is not None or abstains:
        texts = texts.noting_unreadable(backbone.meaningless)
    tracer = Tracer(graph, backbone, heads, texts.count_words(heads.words) if heads.words else None)
    rows: Any = texts if heads.mix is None else replace(texts, of_words=tracer.of_words)
    if gate is None:
        hidden = ids
        for head in range(len(heads.layers)):
            hidden, rows = tracer.climb(head, hidden, rows)
            graph.output(tracer.logits(head, hidden, rows), f"head {head}", "f4", ["rows", classes])
        return graph.model

    threshold = graph.input("threshold", "f4", [])
    graph.constant(float(gate.threshold), "threshold")  # its default
    probabilities, layer = tracer.route(gate, threshold, Progress(ids, rows, [], None, []))
    graph.output(probabilities, "probabilities", "f4", ["rows", classes])
    graph.output(layer, "layer", "i8", ["rows"])
    if abstains:
        sure = graph("ReduceMax", probabilities, axes=[1]) >= threshold
        answered = (sure & graph("Not", texts.unreadable)).reshape(-1)
        graph.output(answered, "answered", bool, ["rows"])
    return graph.model


@dataclass(frozen=True)
class Progress:
    """The rows that are still running, and every row's answer so far."""

    hidden: Value
    rows: Any  # `TracedTexts` below the first layer, and `TracedRows` from there on
    past: list[Value]  # what the gate remembers of the head before
    places: Any  # (running rows,) where each stands among all rows, once any may have left
    answers: list[Value]  # the probabilities and the layer

    def _changing(self) -> list[str]:
        return [name for name in CHANGING if getattr(self.rows, name)]

    def values(self) -> list[Value]:
        """All that a stage changes, in a list, as an `If` returns it."""
        of_rows = [getattr(self.rows, name) for name in self._changing()]
        return [*self.answers, self.hidden, self.places, *self.past, *of_rows]

    def types(self) -> list[Any]:
        of_rows = [CHANGING[name] for name in self._changing()]
        return [*ANSWER_TYPES, "f4", "i8", *["i8", "f4"][: len(self.past)], *of_rows]

    def holding(self, values: list[Value]) -> "Progress":
        """The reverse of `values`."""
        probabilities, layer, hidden, places, *rest = values
        past, of_rows = rest[: len(self.past)], rest[len(self.past) :]
        rows = replace(self.rows, **dict(zip(self._changing(), of_rows)))
        return Progress(hidden, rows, past, places, [probabilities, layer])


@dataclass(frozen=True)
class Tracer:
    graph: Graph
    backbone: Any  # it is given values of the graph in place of tensors
    heads: Heads
    of_words: Value | None  # head 0's logits for every row

    def route(self, gate: Gate, threshold: Value, start: Progress) -> list[Value]:
        """Every row's probabilities and layer."""
        top = len(self.heads.layers) - 1
        limits = gate.at(1).limits(top)
        exits = [head for head in range(gate.earliest - 1, top) if limits[head]]
        stages = [range(a + 1, b + 1) for a, b in zip([-1, *exits], [*exits, top])]
        run = partial(self.stage, gate, threshold)

        def through_layers(now: Progress, first: range, *later: range) -> list[Value]:
            now = run(first, now)
            for stage in later:
                now = self.if_any_left(now, partial(run, stage), last=top in stage)
            return now.answers

        if not exits or self.heads.layers[exits[0]]:
            return through_layers(start, *stages)
        # Head 0 may answer every row, and one `If` then skips all the rest.
        counted = run(stages[0], start)
        any_left = self.graph("Size", counted.places).cast(bool)
        go_on = partial(through_layers, counted, *stages[1:])
        return self.graph.choose(any_left, ANSWER_TYPES, go_on, lambda: counted.answers)

    def if_any_left(self, now: Progress, run: Any, last: bool) -> Progress:
        any_left = self.graph("Size", now.places).cast(bool)
        if last:
            branches = (lambda: run(now).answers, lambda: now.answers)
            return replace(now, answers=self.graph.choose(any_left, ANSWER_TYPES, *branches))
        values = self.graph.choose(any_left, now.types(), lambda: run(now).values(), now.values)
        return now.holding(values)

    def stage(self, gate: Gate, threshold: Value, heads: range, now: Progress) -> Progress:
        """Run up to the last of these heads, take its answers, and drop the rows that leave."""
        graph, hidden, rows, past = self.graph, now.hidden, now.rows, now.past
        top = len(self.heads.layers) - 1
        for head in heads:
            hidden, rows = self.climb(head, hidden, rows)
            if gate.shape and head != heads[-1]:  # no row can leave here, and nothing is remembered
                continue
            logits = self.logits(head, hidden, rows)
            probabilities = graph("Softmax", logits)
            if head < top:
                signals = TracedSignals(logits, probabilities, past)
                own_threshold = threshold * gate.shape[head] if gate.shape else threshold
                opens = RULES[gate.kind].opens(signals, own_threshold)
                past = signals.for_next_head
        layer = graph("Expand", self.heads.layers[head], graph("Shape", logits, end=1))
        answers = [probabilities, layer]
        if now.places:
            slots = now.places.reshape(-1, 1)
            answers = [graph("ScatterND", a, slots, b) for a, b in zip(now.answers, answers)]
        if head == top:
            return replace(now, answers=answers)
        staying = graph("Not", opens)
        kept = graph("NonZero", staying).reshape(-1)
        hidden, rows = rows.keep(hidden, staying, kept)
        places = now.places.take(kept) if now.places else kept
        return Progress(hidden, rows, [value.take(kept) for value in past], places, answers)

    def climb(self, head: int, hidden: Value, rows: Any) -> tuple[Value, Any]:
        """Run the layers from the head before to this one."""
        backbone, layers = self.backbone, self.heads.layers
        for index in range(layers[head - 1] if head else 0, layers[head]):
            if index == 0:
                sizes = (backbone.heads, backbone.width, backbone.max_tokens)
                ids, rows = TracedRows.pack(rows, *sizes)
                hidden = backbone.embed(ids, rows)
                self.graph.keep_weights_here()
            hidden = backbone.block(index, hidden, rows)
        return hidden, rows

    def logits(self, head: int, hidden: Value, rows: Any) -> Value:
        heads = self.heads
        index = head - bool(heads.words)
        logits = self.of_words
        if index >= 0:
            logits = heads.mixed(index, self._own_logits(index, hidden, rows), rows.of_words)
        assert logits
        if heads.shares is None:
            return logits
        return self.graph("Where", rows.unreadable, np.log(heads.shares), logits)

    def _own_logits(self, index: int, hidden: Value, rows: TracedRows) -> Value:
        heads = self.heads
        if index == len(heads.weight):
            return self.backbone.classify(rows.pool(hidden, self.backbone.summary))
        linear: Any = F.linear
        weight, bias = torch.tensor(heads.weight[index]), torch.tensor(heads.bias[index])
        if heads.pooling != "mean":
            return linear(rows.pool(hidden, heads.pooling), weight, bias)
        return rows.pool(linear(hidden, weight, bias), "mean")  # far fewer numbers to average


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
