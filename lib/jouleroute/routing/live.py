"""Live early exit: the engines for a model that PyTorch has loaded, and its heads."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from jouleroute.backbones import sources
from jouleroute.backbones.forward import Live, windows
from jouleroute.backbones.loading import Model, has_fingerprint, load_model
from jouleroute.backbones.sessions import CALIBRATED, Encoded, batches, open_session, padded
from jouleroute.backbones.sources import ModelSpec
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.devices import FORKED, choose_device, forked_from_gpu
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exits.outputs import log_probabilities, summarise
from jouleroute.models.heads import Heads, uncached_logits
from jouleroute.routing import saved
from jouleroute.routing.engine import Answers, Engine, GraphEngine, Guesses, pickled_as
from jouleroute.routing.guarantee import Original
from jouleroute.text import Text

_MPS = Lock()


def exit_early(
    live: Live, layers: Sequence[int], head_logits: Callable[[int], np.ndarray], gate: Gate
) -> tuple[np.ndarray, np.ndarray]:
    """Run the layers, and drop each row at the first head whose gate opens for it.

    Returns each row's logits from the head that answered, and that head's layer.
    """
    shape = (len(live.rows), len(layers))
    prediction, confidence, entropy = (np.zeros(shape, kind) for kind in ("i2", "f4", "f4"))
    left_at = np.zeros(len(live.rows), int)
    for head, layer in enumerate(live.walk(layers)):
        rows, logits = live.rows, head_logits(head)  # only the rows that are still live
        if head == 0:
            answers = np.empty_like(logits)
        answers[rows], left_at[rows] = logits, layer
        prediction[rows, head], confidence[rows, head], entropy[rows, head] = summarise(logits)
        so_far = (rows, slice(head + 1))
        leaving = gate.opens(prediction[so_far], confidence[so_far], entropy[so_far])[:, -1]
        if leaving.all() or layer == layers[-1]:
            break
        live.keep(~leaving)
    return answers, left_at


class ModelEngine(Engine):
    """A model and its heads. They are saved and pickled alike, whatever runs them."""

    model: Model
    heads: Heads
    options: tuple[Any, ...]  # the constructor's arguments after those two

    def save(self, folder: Path, with_model: bool) -> ModelSpec:
        """Write the heads and any adapter, and copy the backbone if asked."""
        self.heads.save(folder / saved.HEADS)
        source, spec = self.model.source, replace(self.model.source.spec, adapter=None)
        if source.adapter:
            sources.copy_adapter(source.adapter, folder / "adapter")
            spec = replace(spec, adapter="adapter")
        if with_model:
            (folder / "model").mkdir()
            for file in sources.locate(spec.name, spec.revision, weights=True).iterdir():
                if file.is_file():
                    shutil.copyfile(file, folder / "model" / file.name)
            spec = replace(spec, name="./model", revision=None)
        return spec

    def __reduce__(self) -> tuple[Any, ...]:
        model = self.model
        precision = self.arithmetic.partition("-")[0]
        named = (model.source.spec, model.fingerprint, model.asked_device, precision)
        return pickled_as(_reopen, type(self), *named, self.heads, *self.options)


class LiveEngine(ModelEngine):
    """PyTorch runs the model a layer at a time."""

    def __init__(self, model: Model, heads: Heads, chunk_tokens: int | None):
        self.model, self.heads, self.options = model, heads, (chunk_tokens,)
        self.arithmetic, self.layers = model.arithmetic, heads.layers
        self.chunk_tokens = chunk_tokens
        with _exclusive(model.device):
            self._weight = torch.tensor(heads.weight, device=model.backbone.device)
            self._bias = torch.tensor(heads.bias, device=model.backbone.device)

    def encode(self, texts: Sequence[Text]) -> list[Tokens]:
        return self.model.backbone.tokenize_whole(texts, self.heads.reach)

    @torch.inference_mode()
    def run(self, inputs: list[Tokens], gate: Gate) -> Answers:
        backbone, parts = self.model.backbone, []
        with _exclusive(self.model.device):
            for live in windows(backbone, inputs, self.chunk_tokens):
                counted = [row.counted for row in live.inputs]
                words = self.heads.words and self.heads.words.logits(counted)
                head_logits = partial(self._logits, live, words, self.unreadable(live.inputs))
                parts.append(exit_early(live, self.layers, head_logits, gate))
        logits, layers = map(np.concatenate, zip(*parts))
        return Answers(np.exp(log_probabilities(logits)), layers)

    def unreadable(self, inputs: Sequence[Tokens]) -> np.ndarray:
        return self.model.backbone.unreadable(inputs)

    def _logits(self, live: Live, of_words: Any, unreadable: np.ndarray, head: int) -> np.ndarray:
        heads, logits = self.heads, None if of_words is None else of_words[live.rows]
        if live.layer:
            index = head - bool(heads.words)
            logits = heads.mixed(index, self._own_logits(live, index), logits)
        assert logits is not None
        return heads.where_readable(logits, unreadable[live.rows])

    def _own_logits(self, live: Live, index: int) -> np.ndarray:
        """The head runs on the device, so that only its logits come back."""
        if index == len(self._weight):
            return live.read(live.backbone.summary, live.backbone.classify)
        weight, bias = self._weight[index], self._bias[index]
        return live.read(self.heads.pooling, lambda pooled: F.linear(pooled, weight, bias))


class Int8Engine(ModelEngine, GraphEngine):
    """ONNX Runtime runs the model, the heads and the gate as one graph, as it does an export."""

    def __init__(self, model: Model, heads: Heads, gate: Gate, classes: int):
        self.model, self.heads, self.options = model, heads, (gate, classes)
        super().__init__(*self._parts(gate, abstains=False))

    def abstain(self, inputs: list[Encoded], gate: Gate) -> Guesses:
        return self._abstaining.abstain(inputs, gate)

    @cached_property
    def _abstaining(self) -> GraphEngine:
        """A gate's kind is part of a graph, so abstaining takes another."""
        return GraphEngine(*self._parts(Gate("confidence", 1), abstains=True))

    def _parts(self, gate: Gate, abstains: bool) -> tuple[Any, ...]:
        model, heads, threads = self.model, self.heads, torch.get_num_threads()
        graph = _int8_graph(model, heads, gate, self.options[1], abstains)
        return graph, partial(_encode, model, heads), model.arithmetic, heads.layers, threads


def engine_for(
    model: Model, heads: Heads, gate: Gate, classes: int, chunk_tokens: int | None = None
) -> ModelEngine:
    """In int8 the whole router runs as one graph, which is faster, wherever it can be one."""
    outputs = heads.weight.shape[1] if len(heads.weight) else len(model.source.classes or [])
    outputs = len(heads.words.bias) if heads.words else outputs
    gate.require_heads(len(heads.layers))
    if outputs != classes:
        raise JouleRouteError(f"{classes} classes are named for {outputs} outputs.")
    if _runs_as_graph(model, gate):
        return Int8Engine(model, heads, gate, classes)
    return LiveEngine(model, heads, chunk_tokens)


def scorer(model: Model, heads: Heads, classes: int) -> Callable[[Sequence[Text]], np.ndarray]:
    """From texts to logits as (rows, heads, classes). In int8 they are an export's, to the bit."""
    if not _as_exported(model, heads) or not _runs_as_graph(model, FULL_DEPTH):
        return partial(uncached_logits, model.backbone, heads)
    session = open_session(_int8_graph(model, heads, None, classes), torch.get_num_threads())

    def logits(texts: Sequence[Text]) -> np.ndarray:
        parts = batches(inputs := _encode(model, heads, texts))
        found = (session.run(None, padded([inputs[row] for row in rows], True)) for rows in parts)
        return np.concatenate([np.stack(one, 1) for one in found])[np.concatenate(parts).argsort()]

    return logits


def load(
    folder: Path, stored: saved.Description, moved_to: str | None, device: str, precision: str
) -> ModelEngine:
    """The engine of the router that is saved in `folder`. `moved_to` is its backbone's folder."""
    spec = stored.model
    assert spec
    if spec.adapter:
        spec = replace(spec, adapter=str((folder / spec.adapter).resolve()))
    if moved_to:
        spec = replace(spec, name=moved_to, revision=None)
    elif spec.name.startswith("./"):
        spec = replace(spec, name=str((folder / spec.name).resolve()))
    model = open_model(spec, stored.fingerprint, device, precision)
    try:
        return engine_for(model, Heads.load(folder / saved.HEADS), stored.gate, len(stored.classes))
    except JouleRouteError as error:  # format 1 has no checksum to catch this sooner
        raise JouleRouteError(f"{folder / saved.ROUTER} is damaged: {error}") from None


def load_original(original: Original, device: str) -> tuple[Model, Heads]:
    """The classifier that a trained router is certified against, with no exits."""
    try:
        model = open_model(original.spec, original.fingerprint, device, "float32")
    except JouleRouteError as error:
        raise JouleRouteError(
            f"The certificate is against the original model {original.spec.name}, which cannot "
            f"be had: {str(error).split('. ')[0]}. Put it back, or audit with --reference."
        ) from error
    return model, Heads.none(model.backbone.depth)


def open_model(spec: ModelSpec, fingerprint: str | None, device: str, precision: str) -> Model:
    """Load a model that a router names, and refuse other weights under that name."""
    if Path(spec.name).is_absolute() and not Path(spec.name).is_dir():
        raise JouleRouteError(
            f"This router's backbone is no longer in {spec.name}. Say where it is, with "
            "--model FOLDER or Router.load(..., model=FOLDER)."
        )
    with _exclusive(choose_device(device, precision)):
        model = load_model(spec, device, precision)
    if fingerprint is None or not has_fingerprint(model, fingerprint):
        raise JouleRouteError(
            f"{spec.name} has different weights, or a different tokenizer, from the model that "
            "this router was made with."
        )
    return model


def _reopen(
    threads: int | None,
    kind: Callable[..., Engine],
    spec: ModelSpec,
    fingerprint: str,
    device: str,
    precision: str,
    *arguments: Any,
) -> Engine:
    if threads:  # this also keeps a forked process out of its parent's OpenMP pool, which hangs
        torch.set_num_threads(threads)
    if device != "cpu" and forked_from_gpu():
        # An error while unpickling would hang a pool. `auto` warns, and takes the CPU.
        device = choose_device("auto")
    if precision == "float16" and choose_device(device) == "cpu":
        precision = "float32"
    return kind(open_model(spec, fingerprint, device, precision), *arguments)


def _exclusive(device: str) -> AbstractContextManager[Any]:
    """Two threads that use MPS at once can abort the process, so there they take turns."""
    if device != "cpu" and forked_from_gpu():  # a router that a forked worker inherited
        raise JouleRouteError(FORKED)
    return _MPS if device == "mps" else nullcontext()


def _runs_as_graph(model: Model, gate: Gate) -> bool:
    if not model.arithmetic.startswith("int8"):
        return False
    from jouleroute.exporting import exit_graph  # onnx is slow to import

    return not exit_graph.obstacle(model, gate)


def _as_exported(model: Model, heads: Heads) -> bool:
    """Whether int8 rounds the embeddings too, as an export does.

    The other heads are the replications' or an earlier release's, whose stored int8 counts hold
    only for float32 embeddings.
    """
    return heads.shares is not None or heads.words is not None or model.arithmetic == CALIBRATED


def _int8_graph(
    model: Model, heads: Heads, gate: Gate | None, classes: int, abstains: bool = False
) -> bytes:
    from jouleroute.backbones.tracing import Graph
    from jouleroute.exporting import exit_graph

    graph = Graph(int8=True, int8_tables=_as_exported(model, heads))
    return exit_graph.trace(model, heads, gate, graph, classes, True, abstains).SerializeToString()


def _encode(model: Model, heads: Heads, texts: Sequence[Text]) -> list[Encoded]:
    inputs = model.backbone.tokenize_whole(texts, heads.reach)
    return [(row.whole or row.ids, row.types) for row in inputs]
