"""A loaded model as plain modules, and the two kinds of transformer block that are made of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from jouleroute.backbones.architectures import ARCHITECTURES, Architecture
from jouleroute.backbones.linear import Layer


class BlockParts:
    """The modules of one layer. Linear modules in one list share their input."""

    def __init__(self, row: Architecture, base: Any, index: int):
        get = attrgetter(row.layers)(base)[index].get_submodule
        self.qkv = [get(path) for path in row.qkv]  # side by side: queries, keys and values
        self.head_norms = [get(path) for path in row.head_norms]
        self.mix, self.attention_norm = get(row.mix), get(row.attention_norm)
        self.up = [get(path) for path in row.up]  # if gated: the gate, then what it multiplies
        self.down, self.feed_norm = get(row.down), get(row.feed_norm)
        # Where some layers slide, each kind of layer has a rotation of its own.
        kind = [base.config.layer_types[index]] if row.window else []
        # A token sees this many to either side, or with None, all.
        self.window = _find(base.config, row.window) if kind == ["sliding_attention"] else None
        # From a length to cos and sin by position.
        self.rotation = partial(_rotation, _find(base, row.rotary), kind) if row.rotary else None


class Parts:
    """The modules of a transformers model, which may hold peft's layers. No weight is copied.

    The embeddings are `projection(embedding_norm(words + types + positions))`, and any of these
    but `words` may be None. Positions count from 0. If their table has a `padding_idx`, they count
    from just after it, and a token with that id takes that position and is not counted.
    """

    def __init__(self, model: Any):
        base, config = model.base_model, model.config
        self.architecture = row = ARCHITECTURES[config.model_type]
        find = partial(_find, base)
        self.width, self.heads = config.hidden_size, config.num_attention_heads
        self.activation = _step(model, row.activation)  # a key of transformers' ACT2FN
        self.words, self.types = find(row.words), find(row.types)
        self.positions = find(row.positions)
        self.embedding_norm, self.projection = find(row.embedding_norm), find(row.projection)
        self.blocks = [BlockParts(row, base, index) for index in range(len(find(row.layers)))]
        self.final_norm = find(row.final_norm)  # part of the last layer's output
        self.relative, self.relative_norm = find(row.relative), find(row.relative_norm)
        # From a key's position less a query's, to a row of `relative`.
        self.buckets = _BUCKETS[row.buckets](base.encoder) if row.buckets else None
        reads_mean = getattr(config, row.pooling or "", None) == "mean"
        # The pooling that the classifier reads, and its steps: modules, or names of activations.
        self.summary = "last" if row.causal else "mean" if reads_mean else "first"
        steps = row.classifier if _find(model, row.classifier[-1]) else ()
        self.classifier = [_step(model, step) for step in steps]

    @property
    def operations(self) -> int:
        """Multiplications and additions in the linear layers, for one token in one block."""
        block = self.blocks[0]
        linears = [*block.qkv, block.mix, *block.up, block.down]
        return 2 * sum(linear.in_features * linear.out_features for linear in linears)


def _find(module: Any, path: str | None) -> Any:
    try:
        return attrgetter(path)(module) if path else None
    except AttributeError:
        return None


def _step(model: Any, step: str) -> Any:
    if step.startswith("@"):
        return getattr(model.config, step[1:], step[1:])
    return attrgetter(step)(model)


def _rotation(rotary: Any, kind: list[str], length: int) -> tuple[Tensor, Tensor]:
    device = next(rotary.buffers()).device
    positions = torch.arange(length, device=device)[None]
    cos, sin = rotary(torch.empty(0, device=device), positions, *kind)
    return cos[0], sin[0]


def _log_buckets(encoder: Any) -> Callable[[Tensor], Tensor]:
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    count, farthest = encoder.position_buckets, encoder.max_relative_positions
    span = encoder.rel_embeddings.num_embeddings // 2

    def buckets(distances: Tensor) -> Tensor:
        back = make_log_bucket_position(-distances, count, farthest) if count > 0 else -distances
        return (back.long() + span).clamp(0, 2 * span - 1)

    return buckets


_BUCKETS: dict[str, Callable[[Any], Callable[[Tensor], Tensor]]] = {
    "bias": lambda encoder: encoder.relative_position_bucket,
    "disentangled": _log_buckets,
}


@dataclass(frozen=True)
class Block:
    """One block on packed tokens. Attention itself is the caller's."""

    qkv: Layer
    mix: Layer
    attention_norm: Layer
    up: Layer
    activation: Layer
    down: Layer
    feed_norm: Layer


class PostNorm(Block):
    def __call__(self, hidden: Tensor, attend: Layer) -> Tensor:
        hidden = self.attention_norm(self.mix(attend(self.qkv(hidden))).add_(hidden))
        return self.feed_norm(self.down(self.activation(self.up(hidden))).add_(hidden))


class PreNorm(Block):
    def __call__(self, hidden: Tensor, attend: Layer) -> Tensor:
        # Not in place, so that the stream stays in float32 when the products are in bfloat16.
        hidden = hidden + self.mix(attend(self.qkv(self.attention_norm(hidden))))
        gate, up = self.up(self.feed_norm(hidden)).chunk(2, -1)
        return hidden + self.down(self.activation(gate) * up)


def build(parts: Parts, join: Callable[..., Layer]) -> list[PostNorm | PreNorm]:
    """`join` turns one or more linear modules into one function with their outputs in a row."""
    kind, act = PreNorm if parts.architecture.pre_norm else PostNorm, _activation(parts.activation)
    blocks = []
    for one in parts.blocks:
        qkv, mix, up, down = join(*one.qkv), join(one.mix), join(*one.up), join(one.down)
        blocks.append(kind(qkv, mix, one.attention_norm, up, act, down, one.feed_norm))
    return blocks


def own_classifier(parts: Parts) -> Layer | None:
    """The fine-tuned head as a function of the pooled state, if the model has one."""
    if not parts.classifier:
        return None
    steps = (_activation(step) if isinstance(step, str) else step for step in parts.classifier)
    head, dtype = torch.nn.Sequential(*steps), parts.words.weight.dtype
    return lambda pooled: head(pooled.to(dtype)).float()


def rotations(parts: Parts, length: int) -> list[Any]:
    """For each block, None or its cos and sin, each (length, head width). Like blocks share."""
    makers = {one.window: one.rotation for one in parts.blocks if one.rotation}
    dtype = parts.words.weight.dtype
    made = {kind: tuple(x.to(dtype) for x in make(length)) for kind, make in makers.items()}
    return [made.get(one.window) for one in parts.blocks]


def _activation(name: str) -> torch.nn.Module:
    from transformers.activations import ACT2FN

    return ACT2FN[name]
