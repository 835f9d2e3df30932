"""A loaded model as plain modules, and the two kinds of transformer block that are made of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from jouleroute.backbones.architectures import ARCHITECTURES, Architecture
from jouleroute.backbones.linear import Layer


@dataclass(frozen=True)
class BlockParts:
    qkv: list[nn.Linear]  # side by side, their outputs are the queries, keys and values
    head_norms: list[nn.Module]
    mix: nn.Linear
    attention_norm: nn.Module
    up: list[nn.Linear]  # in a pre-norm block, side by side: the gate, then what it multiplies
    down: nn.Linear
    feed_norm: nn.Module
    window: int | None  # a token sees this many to either side, or all
    rotation: Callable[[int], tuple[Tensor, Tensor]] | None  # length to cos and sin by position


@dataclass(frozen=True)
class Parts:
    """The embeddings are `projection(embedding_norm(words + types + positions))`.

    Positions count from 0. If their table has a `padding_idx`, they count from just after it, and
    a token with that id takes that position and is not counted.
    """

    architecture: Architecture
    width: int
    heads: int
    kv_heads: int
    activation: str  # a key of transformers' ACT2FN, as is a string among the classifier's steps
    words: nn.Embedding
    types: nn.Embedding | None
    positions: nn.Embedding | None
    embedding_norm: nn.Module | None
    projection: nn.Linear | None
    blocks: list[BlockParts]
    final_norm: nn.Module | None  # part of the last layer's output
    relative: nn.Embedding | None
    relative_norm: nn.Module | None
    buckets: Callable[[Tensor], Tensor] | None  # key's position less query's, to `relative`'s row
    summary: str  # the pooling that the classifier reads
    classifier: list[nn.Module | str]  # empty if the model has none

    @property
    def operations(self) -> int:
        """Multiplications and additions in the linear layers, for one token in one block."""
        block = self.blocks[0]
        linears = [*block.qkv, block.mix, *block.up, block.down]
        return 2 * sum(linear.in_features * linear.out_features for linear in linears)


def describe(model: Any) -> Parts:
    """`model` is a transformers model, which may hold peft's layers. No weight is copied."""
    base, config = model.base_model, model.config
    row = ARCHITECTURES[config.model_type]
    find = partial(_find, base)
    relative, reads_mean = find(row.relative), getattr(config, row.pooling or "", None) == "mean"
    steps = row.classifier if _find(model, row.classifier[-1]) else ()
    return Parts(
        architecture=row,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads if row.causal else config.num_attention_heads,
        activation=_step(model, row.activation),
        words=find(row.words),
        types=find(row.types),
        positions=find(row.positions),
        embedding_norm=find(row.embedding_norm),
        projection=find(row.projection),
        blocks=[_block(row, base, index) for index in range(len(find(row.layers)))],
        final_norm=find(row.final_norm),
        relative=relative,
        relative_norm=find(row.relative_norm),
        buckets=_BUCKETS[row.buckets](base.encoder) if row.buckets else None,
        summary="last" if row.causal else "mean" if reads_mean else "first",
        classifier=[_step(model, step) for step in steps],
    )


def _find(module: Any, path: str | None) -> Any:
    try:
        return attrgetter(path)(module) if path else None
    except AttributeError:
        return None


def _step(model: Any, step: str) -> Any:
    if step.startswith("@"):
        return getattr(model.config, step[1:], step[1:])
    return attrgetter(step)(model)


def _block(row: Architecture, base: Any, index: int) -> BlockParts:
    get = attrgetter(row.layers)(base)[index].get_submodule
    # Where some layers slide, each kind of layer has a rotation of its own.
    kind = [base.config.layer_types[index]] if row.window else []
    return BlockParts(
        qkv=[get(path) for path in row.qkv],
        head_norms=[get(path) for path in row.head_norms],
        mix=get(row.mix),
        attention_norm=get(row.attention_norm),
        up=[get(path) for path in row.up],
        down=get(row.down),
        feed_norm=get(row.feed_norm),
        window=_find(base.config, row.window) if kind == ["sliding_attention"] else None,
        rotation=partial(_rotation, _find(base, row.rotary), kind) if row.rotary else None,
    )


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
