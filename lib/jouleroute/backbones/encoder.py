"""Encoders: every token sees the whole text, or in a sliding layer its neighbours."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jouleroute.backbones import blocks, tokenizing
from jouleroute.backbones.attention import Attention
from jouleroute.backbones.linear import Layer
from jouleroute.backbones.packing import Chunk, Tokens, power_of_two
from jouleroute.backbones.parts import BlockParts, Parts, describe
from jouleroute.text import Text

Block = blocks.PostNorm  # its released name


class Encoder:
    summary = "first"
    poolings: tuple[str, ...] = ("first", "mean")

    def __init__(self, model: Any, tokenizer: Any, max_tokens: int, join: Callable[..., Layer]):
        """`join` turns one or more linear modules into one function with their outputs in a row."""
        parts = describe(model)
        self.tokenizer, self.device = tokenizer, model.device
        self.depth, self.width, self.heads = len(parts.blocks), parts.width, parts.heads
        self.summary, self.operations = parts.summary, parts.operations
        self.rounds_shapes = self.device.type != "cpu"
        self.prefix_ids: list[int] = []  # attention looks both ways, so nothing can be shared
        self.max_tokens = tokenizing.token_limit(model, tokenizer, parts, max_tokens)
        self.meaningless = tokenizing.meaningless_ids(tokenizer)
        self.blocks, self.classify = blocks.build(parts, join), blocks.own_classifier(parts)
        self.parts = replace(parts, blocks=[])  # `join` may have copied their weights
        rotations = blocks.rotations(parts, power_of_two(max(self.max_tokens, 8)))
        self.attention: Callable[[int], Attention]
        self.attention = lambda index: _attention(parts, parts.blocks[index], rotations[index])
        if torch.is_inference_mode_enabled():  # no weight will change, so nothing made from one
            self.attention = [self.attention(index) for index in range(self.depth)].__getitem__

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        inputs, parts = tokenizing.encode(self.tokenizer, texts, self.max_tokens), self.parts
        types = len(parts.types.weight) if parts.types else None
        tokenizing.require_known(inputs, self.tokenizer, len(parts.words.weight), types)
        return inputs

    def unreadable(self, inputs: Sequence[Tokens]) -> np.ndarray:
        return np.array([self.meaningless.issuperset(row.ids) for row in inputs], bool)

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

    def block(self, index: int, hidden: Tensor, chunk: Chunk) -> Tensor:
        hidden = self.blocks[index](hidden, lambda qkv: chunk.attend(qkv, self.attention(index)))
        norm = self.parts.final_norm
        return norm(hidden) if norm and index == self.depth - 1 else hidden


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
