"""Encoders: every token sees the whole text, or in a sliding layer its neighbours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jouleroute.backbones import blocks, tokenizing
from jouleroute.backbones.blocks import BlockParts, Parts
from jouleroute.backbones.forward import Backbone
from jouleroute.backbones.linear import Layer
from jouleroute.backbones.packing import Chunk, Group, power_of_two
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.text import Text


@dataclass(frozen=True)
class Attention:
    """One block's attention: the fields that an export reads, and the sum that they define."""

    heads: int
    window: int | None = None  # a token sees this many to either side, or all
    rotary: tuple[Tensor, Tensor] | None = None  # cos and sin, each (positions, head width)
    buckets: Callable[[Tensor], Tensor] | None = None  # key's position less query's, to a bucket
    bias: Tensor | None = None  # (buckets, heads), added to the scores
    # Each bucket's own query and key, both (heads, head width, buckets), as in DeBERTa.
    relative: tuple[Tensor, Tensor] | None = None

    def __call__(self, qkv: Tensor, group: Group) -> Tensor:
        """(rows, tokens, 3 * width) to (rows, tokens, width)."""
        if torch.is_autocast_enabled(qkv.device.type):  # the CPU's bfloat16 kernel is far slower
            with torch.autocast(qkv.device.type, enabled=False):
                return self(qkv.float(), group).to(qkv.dtype)
        # Three of (rows, heads, tokens, head width).
        query, key, value = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.rotary:
            cos, sin = (table[: group.longest] for table in self.rotary)
            query, key = rotated(query, cos, sin), rotated(key, cos, sin)
        scale = (query.shape[3] * (3 if self.relative else 1)) ** -0.5
        mask = group.visible(self.window)
        if self.buckets:
            added = self._by_distance(query, key, scale, *group.buckets(self.buckets))
            mask = added if mask is None else added.masked_fill(~mask, -torch.inf)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return mixed.transpose(1, 2).flatten(2)

    def _by_distance(
        self, query: Tensor, key: Tensor, scale: float, used: slice, buckets: Tensor
    ) -> Tensor:
        if self.bias is not None:
            return self.bias[used].T[None, :, buckets]
        assert self.relative
        queries, keys = (table[..., used].to(query.dtype) for table in self.relative)
        index = buckets.expand(*query.shape[:2], -1, -1)
        return scale * ((query @ keys).gather(3, index) + (key @ queries).gather(3, index.mT).mT)


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.addcmul(heads * cos, torch.cat([-second, first], dim=-1), sin)


class Encoder(Backbone):
    poolings = ("first", "mean")

    def __init__(self, model: Any, tokenizer: Any, max_tokens: int, join: Callable[..., Layer]):
        super().__init__(model, parts := Parts(model), tokenizer, max_tokens, join)
        rotations = blocks.rotations(parts, power_of_two(max(self.max_tokens, 8)))
        self.attention: Callable[[int], Attention]
        self.attention = lambda index: _attention(parts, parts.blocks[index], rotations[index])
        if torch.is_inference_mode_enabled():  # the weights are fixed, so make each only once
            self.attention = [self.attention(index) for index in range(self.depth)].__getitem__

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        inputs, parts = tokenizing.encode(self.tokenizer, texts, self.max_tokens), self.parts
        types = len(parts.types.weight) if parts.types else None
        tokenizing.require_known(inputs, self.tokenizer, len(parts.words.weight), types)
        return inputs

    def embed(self, ids: Tensor, chunk: Chunk) -> Tensor:
        parts = self.parts
        hidden = parts.words(ids)
        if parts.types:
            types = parts.types.weight[0] if chunk.types is None else parts.types(chunk.types)
            hidden = hidden + types
        if parts.positions:
            padding = parts.positions.padding_idx
            positions = chunk.positions if padding is None else chunk.positions_past(padding, ids)
            hidden = hidden + parts.positions(positions)
        for step in filter(None, (parts.embedding_norm, parts.projection)):
            hidden = step(hidden)
        return hidden

    def attend(self, index: int, chunk: Chunk, qkv: Tensor) -> Tensor:
        return chunk.attend(qkv, self.attention(index))


def _attention(parts: Parts, block: BlockParts, rotary: tuple[Tensor, Tensor] | None) -> Attention:
    attention = Attention(parts.heads, block.window, rotary, parts.buckets)
    if not parts.relative:
        return attention
    table = parts.relative.weight
    if parts.architecture.buckets == "bias":
        return replace(attention, bias=table)
    table = parts.relative_norm(table) if parts.relative_norm else table
    queries, keys = (linear(table).T.unflatten(0, (parts.heads, -1)) for linear in block.qkv[:2])
    return replace(attention, relative=(queries, keys))
