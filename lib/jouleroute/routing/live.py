"""Live early exit in PyTorch: a frozen model and its heads, which really skips layers."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from jouleroute.backbones import sources
from jouleroute.backbones.forward import Live, default_chunk_tokens, windows
from jouleroute.backbones.loading import Model, has_fingerprint, load_model
from jouleroute.backbones.packing import Tokens
from jouleroute.backbones.sessions import Encoded, batches, open_session, padded
from jouleroute.backbones.sources import ModelSpec
from jouleroute.devices import FORKED, choose_device, forked_from_gpu
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exits.outputs import log_probabilities, summarise
from jouleroute.models.heads import Heads, uncached_logits
from jouleroute.routing.engine import Answers, Engine
from jouleroute.routing.graph_engine import GraphEngine
from jouleroute.text import Text

_MPS = Lock()


def _exclusive(device: str) -> AbstractContextManager[Any]:
    """Two threads that use MPS at once can abort the process, so there they take turns."""
    if device != "cpu" and forked_from_gpu():  # a router that a forked worker inherited
        raise JouleRouteError(FORKED)
    return _MPS if device == "mps" else nullcontext()


class LiveEngine:
    def __init__(self, model: Model, heads: Heads, chunk_tokens: int | None):
        self.model, self.heads = model, heads
        self.arithmetic, self.layers = model.arithmetic, heads.layers
        self.chunk_tokens = chunk_tokens or default_chunk_tokens(model.backbone.device)
        with _exclusive(model.device):
            self._weight = torch.tensor(heads.weight, device=model.backbone.device)
            self._bias = torch.tensor(heads.bias, device=model.backbone.device)

    def encode(self, texts: Sequence[Text]) -> list[Tokens]:
        return self.model.backbone.tokenize(texts)

    @torch.inference_mode()
    def run(self, inputs: list[Tokens], gate: Gate) -> Answers:
        with _exclusive(self.model.device):
            parts = windows(self.model.backbone, inputs, self.chunk_tokens)
            logits, layers = zip(*(self._climb(live, gate) for live in parts))
        return Answers(np.exp(log_probabilities(np.concatenate(logits))), np.concatenate(layers))

    def _climb(self, live: Live, gate: Gate) -> tuple[np.ndarray, np.ndarray]:
        """Each input's logits from the head that answered, and that head's layer."""
        shape = (len(live.rows), len(self.layers))
        prediction, confidence, entropy = (np.zeros(shape, kind) for kind in ("i2", "f4", "f4"))
        left_at = np.zeros(len(live.rows), int)
        unreadable = self.model.backbone.unreadable(live.inputs)
        for head, layer in enumerate(self.layers):
            while live.layer < layer:
                live.advance()
            rows, so_far = live.rows, (live.rows, slice(head + 1))
            logits = self._logits(head, live)  # one round trip per layer
            if self.heads.shares is not None:
                logits[unreadable[rows]] = np.log(self.heads.shares)
            if head == 0:
                latest = np.empty_like(logits)
            latest[rows], left_at[rows] = logits, layer
            prediction[rows, head], confidence[rows, head], entropy[rows, head] = summarise(logits)
            leaving = gate.opens(prediction[so_far], confidence[so_far], entropy[so_far])[:, -1]
            if leaving.all() or head == len(self.layers) - 1:
                break
            live.keep(~leaving)
        return latest, left_at

    def _logits(self, head: int, live: Live) -> np.ndarray:
        if head < len(self._weight):
            weight, bias = self._weight[head], self._bias[head]
            return live.read(self.heads.pooling, lambda pooled: F.linear(pooled, weight, bias))
        backbone = self.model.backbone
        assert backbone.classify is not None
        return live.read(backbone.summary, backbone.classify)


def engine_for(
    model: Model, heads: Heads, gate: Gate, classes: int, chunk_tokens: int | None
) -> Engine:
    """In int8 the whole router runs as one graph, which is faster, wherever it can be one."""
    if not model.arithmetic.startswith("int8") or not (graph := _int8(model, heads, gate, classes)):
        return LiveEngine(model, heads, chunk_tokens)
    about = (model.arithmetic, heads.layers, torch.get_num_threads())
    return GraphEngine(graph, partial(_encode, model), *about)


def scorer(model: Model, heads: Heads, classes: int) -> Callable[[Sequence[Text]], np.ndarray]:
    """From texts to logits as (rows, heads, classes). In int8 they are an export's, to the bit."""
    int8 = model.arithmetic.startswith("int8") and _rounds_embeddings(heads)
    if not int8 or not (graph := _int8(model, heads, None, classes)):
        return partial(uncached_logits, model.backbone, heads)
    session = open_session(graph, torch.get_num_threads())

    def logits(texts: Sequence[Text]) -> np.ndarray:
        parts = batches(inputs := _encode(model, texts))
        found = (session.run(None, padded([inputs[row] for row in rows], True)) for rows in parts)
        return np.concatenate([np.stack(one, 1) for one in found])[np.concatenate(parts).argsort()]

    return logits


def _int8(model: Model, heads: Heads, gate: Gate | None, classes: int) -> bytes | None:
    from jouleroute.backbones.onnx_graph import Graph
    from jouleroute.exporting import exit_graph

    if exit_graph.obstacle(model, heads, gate or FULL_DEPTH):
        return None
    graph = Graph(int8=True, int8_tables=_rounds_embeddings(heads))
    return exit_graph.trace(model, heads, gate, graph, classes, pairs=True).SerializeToString()


def _rounds_embeddings(heads: Heads) -> bool:
    """Whether int8 rounds the embeddings too, as an export does.

    Heads with no `shares` are the replications' or an earlier release's. Their stored int8 counts
    were taken with float32 embeddings, and hold only for those.
    """
    return heads.shares is not None


def _encode(model: Model, texts: Sequence[Text]) -> list[Encoded]:
    return [(row.ids, row.types) for row in model.backbone.tokenize(texts)]


def open_model(spec: ModelSpec, fingerprint: str | None, device: str, precision: str) -> Model:
    """Load a model that a router names, and refuse other weights under that name."""
    if Path(spec.name).is_absolute() and not Path(spec.name).is_dir():
        raise JouleRouteError(
            f"This router's backbone is no longer in {spec.name}. Say where it is, with "
            "--model FOLDER or Router.load(..., model=FOLDER)."
        )
    with _exclusive(device := choose_device(device)):
        model = load_model(spec, device, precision)
    if fingerprint is None or not has_fingerprint(model, fingerprint):
        raise JouleRouteError(
            f"{spec.name} has different weights, or a different tokenizer, from the model that "
            "this router was made with."
        )
    return model


def copy_model(model: Model, folder: Path, with_backbone: bool) -> ModelSpec:
    """Copy any adapter, and the backbone if asked. The spec names the copies from `folder`."""
    source, spec = model.source, replace(model.source.spec, adapter=None)
    if source.adapter:
        sources.copy_adapter(source.adapter, folder / "adapter")
        spec = replace(spec, adapter="adapter")
    if with_backbone:
        (folder / "model").mkdir()
        for file in sources.locate(spec.name, spec.revision, weights=True).iterdir():
            if file.is_file():
                shutil.copyfile(file, folder / "model" / file.name)
        spec = replace(spec, name="./model", revision=None)
    return spec
