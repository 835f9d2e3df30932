"""Decoders as classifiers: no vocabulary head, and the prompt's prefix computed once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jouleroute.backbones import blocks, tokenizing
from jouleroute.backbones.encoder import rotated
from jouleroute.backbones.forward import Backbone
from jouleroute.backbones.linear import Layer
from jouleroute.backbones.packing import Chunk, Group
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.errors import JouleRouteError
from jouleroute.text import Text


class Decoder(Backbone):
    poolings = ("last", "mean")

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_tokens: int,
        join: Callable[..., Layer],
        prompt: str | None = None,
    ):
        """With a `prompt`, a text fills its `{text}` and goes through the chat template."""
        super().__init__(model, parts := blocks.Parts(model), tokenizer, max_tokens, join)
        self.kv_heads = model.config.num_key_value_heads
        self._head_norms = [block.head_norms for block in parts.blocks]
        self._unread = model.config.pad_token_id if self.classify else None

        self.templated = prompt is not None
        self.before, self.after, longest = "", "", self.max_tokens
        if prompt is not None:
            self.before, self.after = _around_text(tokenizer, prompt)
            # Twice the room, since a text cut to its limit can tokenise longer inside the prompt.
            longest = 2 * self.max_tokens + len((self.before + self.after).encode()) + 8
        self._rotations = blocks.rotations(parts, longest)
        self.prefix: list[Tensor] = []  # per block: (tokens, keys' then values' heads, head width)
        if self.before:
            before = tokenizing.call(tokenizer, [self.before], add_special_tokens=False)
            self._cache_prefix(before.input_ids[0])

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        if self.templated and len(texts):
            inputs = self._in_prompt(texts)
        else:
            inputs = tokenizing.encode(self.tokenizer, texts, self.max_tokens, whole=False)
        tokenizing.require_known(inputs, self.tokenizer, len(self.parts.words.weight), None)
        return [self._up_to_what_is_read(row) for row in inputs]

    def within_limit(self, texts: Sequence[Text]) -> list[str]:
        """What goes into the prompt. The text is cut and not the prompt, which asks a question."""
        singles = [text for text in texts if isinstance(text, str)]
        if len(singles) < len(texts):
            raise JouleRouteError("A prompt has room for one text, so it cannot take a pair.")
        tokenizer, limit = self.tokenizer, self.max_tokens
        shorter = tokenizing.shortener(tokenizer, limit)
        kept = [shorter.single(text) for text in singles]
        alone = tokenizing.call(tokenizer, kept, limit=limit + 1, add_special_tokens=False)
        return [
            shorter.within(text, encoding, limit) for text, encoding in zip(kept, alone.encodings)
        ]

    def _in_prompt(self, texts: Sequence[Text]) -> list[Tokens]:
        kept = self.within_limit(texts)
        # The whole prompt is tokenised, because tokens can merge across the text's edges.
        prompts = [self.before + text + self.after for text in kept]
        whole = tokenizing.call(self.tokenizer, prompts, add_special_tokens=False).encodings
        return [self._tokens(e, part, part != text) for e, part, text in zip(whole, kept, texts)]

    def _tokens(self, encoding: Any, text: str, truncated: bool) -> Tokens:
        ids = encoding.ids or [self.tokenizer.eos_token_id or 0]
        start, end = len(self.before), len(self.before) + len(text)
        inside = [i for i, (a, b) in enumerate(encoding.offsets) if max(a, start) < min(b, end)]
        first, last = (inside[0], inside[-1]) if inside else (len(ids) - 1, len(ids) - 1)
        # Attention is causal, so the cached prefix is exact for as long as the ids match.
        shared = 0
        while shared < min(first, len(self.prefix_ids)) and ids[shared] == self.prefix_ids[shared]:
            shared += 1
        span = (first - shared, last + 1 - shared)
        return Tokens(ids[shared:], span, truncated, shared, empty=not inside)

    def _up_to_what_is_read(self, row: Tokens) -> Tokens:
        """transformers' classifier reads the last token that is not padding, which EOS can be."""
        end = len(row.ids)
        while end > 1 and row.ids[end - 1] == self._unread:
            end -= 1
        if end == len(row.ids):
            return row
        return replace(
            row, ids=row.ids[:end], span=(min(row.span[0], end - 1), min(row.span[1], end))
        )

    def embed(self, ids: Tensor, chunk: Chunk) -> Tensor:
        return self.parts.words(ids)

    def attend(self, index: int, chunk: Chunk, qkv: Tensor) -> Tensor:
        return chunk.attend(self._placed(index, chunk, qkv), partial(self._attention, index))

    def _placed(self, index: int, chunk: Chunk, qkv: Tensor) -> Tensor:
        """(tokens, queries' then keys' then values' heads, head width), with positions applied."""
        turned = self.heads + self.kv_heads
        both, values = qkv.unflatten(1, (turned + self.kv_heads, -1)).split(turned, dim=1)
        if norms := self._head_norms[index]:
            halves = both.split(self.heads, dim=1)
            both = torch.cat([norm(half) for norm, half in zip(norms, halves)], dim=1)
        cos, sin = (table[chunk.positions, None] for table in self._rotations[index])
        return torch.cat([rotated(both, cos, sin), values], dim=1)

    def _attention(self, index: int, qkv: Tensor, group: Group) -> Tensor:
        rows, length, _, head_width = qkv.shape
        query, memory = qkv[:, :, : self.heads], qkv[:, :, self.heads :]
        if self.prefix:
            memory = torch.cat([self.prefix[index].expand(rows, -1, -1, -1), memory], dim=1)
        key, value = memory.transpose(1, 2).chunk(2, dim=1)
        # Query heads that share a key head are stacked as extra queries, so keys are never copied.
        query = query.transpose(1, 2).reshape(rows, self.kv_heads, -1, head_width)
        mask = group.causal_mask(len(self.prefix_ids), self.heads // self.kv_heads)
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
        return mixed.reshape(rows, self.heads, length, head_width).transpose(1, 2).flatten(2)

    def _cache_prefix(self, ids: list[int]) -> None:
        chunk = Chunk(np.array([len(ids)]), np.array([0]), self.device, pad=False)
        hidden = self.embed(torch.tensor(ids, device=self.device), chunk)
        prefix: list[Tensor] = []

        def remembering(qkv: Tensor) -> Tensor:
            index = len(prefix)
            prefix.append(self._placed(index, chunk, qkv)[:, self.heads :].clone())
            return self.attend(index, chunk, qkv)

        for block in self.blocks:
            hidden = block(hidden, remembering)
        self.prefix_ids, self.prefix = ids, prefix


def _around_text(tokenizer: Any, prompt: str) -> tuple[str, str]:
    """What the chat template puts before and after the text of one user turn."""
    if prompt.count("{text}") != 1:
        raise JouleRouteError("A prompt must hold {text} exactly once.")
    if not tokenizer.chat_template:
        raise JouleRouteError("This model has no chat template, so it cannot take a prompt.")
    if not tokenizer.is_fast:
        raise JouleRouteError("This model's tokenizer has no fast form, which a prompt needs.")
    turn = [{"role": "user", "content": prompt}]
    whole = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    before, _, after = whole.partition("{text}")
    return before, after
