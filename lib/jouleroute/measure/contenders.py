"""The contenders that run in PyTorch. All take texts and give classes and depths."""

import warnings
from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jouleroute.backbones import sources
from jouleroute.backbones.loading import load_model, load_transformers
from jouleroute.backbones.sessions import padded
from jouleroute.backbones.sources import ModelSpec
from jouleroute.measure.runtimes import Classifier
from jouleroute.models.heads import Heads
from jouleroute.routing.router import Router
from jouleroute.text import Text

BATCH = 32


def routed(folder: Path, device: str, precision: str, threshold: float | None) -> Classifier:
    return _through(Router.load(folder, device=device, precision=precision), threshold)


def packed(spec: ModelSpec, device: str, precision: str) -> Classifier:
    """A fine-tuned model on our forward pass, with no exits."""
    model = load_model(spec, device, precision)
    assert model.source.classes
    return _through(
        Router.from_model(model, Heads.none(model.backbone.depth), model.source.classes), None
    )


def plain(spec: ModelSpec, device: str, sort: bool, router: Path | None = None) -> Classifier:
    """transformers' own forward pass. A model with no classifier takes the router's top head."""
    model, tokenizer, _ = load_transformers(sources.inspect(spec))
    model.to(device)
    top = Heads.load(router / "heads.safetensors").top_only() if router else None

    @torch.inference_mode()
    def logits(feed: dict[str, np.ndarray]) -> np.ndarray:
        inputs = {name: torch.from_numpy(matrix).to(device) for name, matrix in feed.items()}
        output, attended = model(**inputs), inputs["attention_mask"]
        if top is None or not len(top.weight):
            return output.logits.cpu().numpy()
        states = output.last_hidden_state
        if top.pooling == "mean":
            pooled = (states * attended[..., None]).sum(1) / attended.sum(1, keepdim=True)
        else:
            pooled = states[range(len(states)), attended.sum(1) - 1 if top.pooling == "last" else 0]
        return pooled.cpu().numpy() @ top.weight[0].T + top.bias[0]

    return _batched(logits, tokenizer, model.config, spec.max_tokens, sort)


def _through(router: Router, threshold: float | None) -> Classifier:
    index = {name: position for position, name in enumerate(router.classes)}

    def classify(texts: Sequence[Text]) -> list[tuple[int, int]]:
        with warnings.catch_warnings(action="ignore"):  # uncertified thresholds are timed too
            return [(index[label], layer) for label, layer, _ in router(texts, threshold)]

    return classify


def _batched(
    logits: Callable[[dict[str, np.ndarray]], np.ndarray],
    tokenizer: Any,
    config: Any,
    max_tokens: int,
    sort: bool,
) -> Classifier:
    limit = min(max_tokens, config.max_position_embeddings - 2)

    def classify(texts: Sequence[Text]) -> list[tuple[int, int]]:
        encoded = tokenizer(list(texts), truncation=True, max_length=limit)
        typed = not isinstance(texts[0], str) and "token_type_ids" in encoded
        rows = list(zip(encoded.input_ids, encoded.token_type_ids if typed else repeat(None)))
        order = np.argsort([len(ids) * sort for ids, _ in rows], kind="stable")
        answers = np.zeros(len(texts), int)
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            feed = padded([rows[row] for row in batch], typed)
            feed["input_ids"][feed["attention_mask"] == 0] = config.pad_token_id or 0
            answers[batch] = logits(feed).argmax(1)
        return [(answer, config.num_hidden_layers) for answer in answers.tolist()]

    return classify
