"""The one forward pass, shared by caching, measuring, routing and adapter training."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jouleroute.backbones import blocks, tokenizing
from jouleroute.backbones.linear import Layer
from jouleroute.backbones.packing import Chunk, cut, filled, offsets_within, power_of_two
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.errors import JouleRouteError
from jouleroute.text import Text

CPU_CHUNK_TOKENS = 1024  # what a loaded router takes at a time


class Backbone(ABC):
    """What an encoder and a decoder have in common."""

    poolings: tuple[str, ...]  # those that a head can read: "first" or "last", and "mean"

    def __init__(
        self,
        model: Any,
        parts: blocks.Parts,
        tokenizer: Any,
        max_tokens: int,
        join: Callable[..., Layer],
    ):
        """`join` turns one or more linear modules into one function with their outputs in a row."""
        self.tokenizer, self.device = tokenizer, model.device
        self.depth, self.width, self.heads = len(parts.blocks), parts.width, parts.heads
        self.summary, self.operations = parts.summary, parts.operations
        self.rounds_shapes = self.device.type != "cpu"  # MPS compiles a graph for each new shape
        self.prefix_ids: list[int] = []  # the leading tokens that a decoder's inputs can share
        self.most_tokens = tokenizing.most_tokens(model, tokenizer, parts.positions)
        self.max_tokens = min(max_tokens, self.most_tokens)
        marks = tokenizer.num_special_tokens_to_add()
        if self.max_tokens <= marks:
            raise JouleRouteError(
                f"max_tokens is {self.max_tokens}, and the tokenizer's own marks take {marks}."
            )
        self.meaningless = tokenizing.meaningless_ids(tokenizer)
        self.blocks, self.classify = blocks.build(parts, join), blocks.own_classifier(parts)
        self.parts = copy(parts)
        self.parts.blocks = []  # frees the weights that `join` has copied

    @abstractmethod
    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]: ...

    def tokenize_whole(self, texts: Sequence[Text], limit: int | None) -> list[Tokens]:
        """As `tokenize`, and each single text that was cut also gets up to `limit` `whole` ids."""
        inputs = self.tokenize(texts)
        if not limit or limit <= self.max_tokens:
            return inputs
        cut_rows = [row for row, one in enumerate(inputs) if one.truncated]
        cut_rows = [row for row in cut_rows if isinstance(texts[row], str)]
        longer = tokenizing.encode(self.tokenizer, [texts[row] for row in cut_rows], limit)
        for row, whole in zip(cut_rows, longer):
            inputs[row] = replace(inputs[row], whole=whole.ids)
        return inputs

    @abstractmethod
    def embed(self, ids: Tensor, chunk: Chunk) -> Tensor: ...

    @abstractmethod
    def attend(self, index: int, chunk: Chunk, qkv: Tensor) -> Tensor: ...

    def block(self, index: int, hidden: Tensor, chunk: Chunk) -> Tensor:
        hidden = self.blocks[index](hidden, partial(self.attend, index, chunk))
        norm = self.parts.final_norm
        return norm(hidden) if norm and index == self.depth - 1 else hidden

    def unreadable(self, inputs: Sequence[Tokens]) -> np.ndarray:
        """For each input, whether the model knows none of its tokens, a prompt's aside."""
        return np.array([row.empty or self.meaningless.issuperset(row.own) for row in inputs], bool)


def window_tokens(chunk_tokens: int) -> int:
    """How many tokens advance together. It bounds memory, and leaves enough to refill chunks."""
    return max(32_768, 4 * chunk_tokens)


class Live:
    """The hidden states of inputs after `layer` blocks. `rows` are those left, shortest first."""

    hidden: Tensor  # (tokens and any filler, width), once a block has run

    def __init__(self, backbone: Backbone, inputs: Sequence[Tokens], chunk_tokens: int):
        self.backbone, self.chunk_tokens, self.layer = backbone, chunk_tokens, 0
        self.inputs = inputs
        self.rows = np.argsort([len(tokens.ids) for tokens in inputs], kind="stable")
        ordered = [inputs[row] for row in self.rows]
        self.lengths = np.array([len(tokens.ids) for tokens in ordered])
        self.shared = np.array([tokens.shared for tokens in ordered])
        self.spans = np.array([tokens.span for tokens in ordered])
        self._cut_chunks()

    def walk(self, layers: Iterable[int]) -> Iterator[int]:
        """Run the blocks in order, and pause after each of these layers, counted from 1."""
        for layer in layers:
            while self.layer < layer:
                self.advance()
            yield layer

    def advance(self) -> None:
        """Run the next block on every live input."""
        index = self.layer
        hidden = self.hidden if index else self._embedded()  # late, since rows leave at head 0
        self.hidden = self._by_chunk(lambda x, c: self.backbone.block(index, x, c), hidden)
        self.layer += 1

    def pool(self, pooling: str) -> Tensor:
        """(live rows, width) in float32: the `first` token, the `last`, or the text's `mean`.

        `unit` is the mean scaled to length 1, which is a sentence embedding.
        """
        return self._pooled(pooling)[: len(self.rows)]

    def read(self, pooling: str, head: Callable[[Tensor], Tensor] | None = None) -> np.ndarray:
        """`head(pool(pooling))` on the host. The device never sees the exact count of rows."""
        pooled = self._pooled(pooling)
        return (head(pooled) if head else pooled).cpu().numpy()[: len(self.rows)]

    def keep(self, staying: np.ndarray) -> None:
        """Drop the rows that have exited, and refill the chunks from those that stay."""
        if staying.all():
            return
        were_at = self._slots[np.repeat(staying, self.lengths)]
        self.rows, self.lengths = self.rows[staying], self.lengths[staying]
        self.shared, self.spans = self.shared[staying], self.spans[staying]
        self._cut_chunks()
        if self.layer:
            self.hidden = self.hidden.index_select(0, self._laid_out(were_at))

    def _embedded(self) -> Tensor:
        ordered = [self.inputs[row] for row in self.rows]
        if any(tokens.types for tokens in ordered):
            types = self._packed(tokens.types or [0] * len(tokens.ids) for tokens in ordered)
            for chunk, place in zip(self.chunks, self._places):
                chunk.types = types[place]
        return self._by_chunk(self.backbone.embed, self._packed(row.ids for row in ordered))

    def _pooled(self, pooling: str) -> Tensor:
        if pooling == "unit":
            return F.normalize(self._pooled("mean"))
        count = len(self.rows)
        count = power_of_two(count) if self.backbone.rounds_shapes else count
        if pooling != "mean":
            ends = self.lengths.cumsum()
            chosen = self._slots[ends - self.lengths if pooling == "first" else ends - 1]
            return self.hidden.index_select(0, self._on_device(filled(chosen, count))).float()
        row, offset = np.arange(len(self.rows)).repeat(self.lengths), offsets_within(self.lengths)
        counted = (offset >= self.spans[row, 0]) & (offset < self.spans[row, 1])
        # Tokens outside the span are summed into a spare row, which saves copying the rest.
        sums = torch.zeros(count + 1, self.backbone.width, device=self.backbone.device)
        into = self._laid_out(np.where(counted, row, count), filler=count)
        sums.index_add_(0, into, self.hidden.float())
        sizes = filled(np.diff(self.spans)[:, 0], count, 1).astype(np.float32)
        return sums[:count] / self._on_device(sizes[:, None])

    def _cut_chunks(self) -> None:
        device, rounds = self.backbone.device, self.backbone.rounds_shapes
        # A GPU, and a backward pass, pay more for many small attention calls than for padding.
        pad = rounds or device.type != "cpu" or torch.is_grad_enabled()
        self.chunks, self._places, end = [], [], 0
        for rows in cut(self.lengths, self.chunk_tokens):
            size = self._rounded(self.lengths[rows].sum()) if rounds else None
            self.chunks.append(Chunk(self.lengths[rows], self.shared[rows], device, pad, size))
            self._places.append(slice(end, end := end + self.chunks[-1].size))
        self._size = power_of_two(end) if rounds else end
        # Where each real token lies in `hidden`.
        self._slots = np.arange(self.lengths.sum())
        if rounds:
            filler = np.array([chunk.size - chunk.tokens for chunk in self.chunks], int)
            self._slots += (filler.cumsum() - filler).repeat([c.tokens for c in self.chunks])

    def _rounded(self, tokens: int) -> int:
        """16, 24, 32, 48, 64, 96 and so on: blocks run on filler too, so the steps are fine."""
        size = power_of_two(max(tokens, 16))
        size = size * 3 // 4 if max(tokens, 16) <= size * 3 // 4 else size
        return size if tokens > self.chunk_tokens else min(size, self.chunk_tokens)

    def _by_chunk(self, step: Callable[[Tensor, Chunk], Tensor], packed: Tensor) -> Tensor:
        if self.chunks[0].size == self._size:
            return step(packed, self.chunks[0])
        parts = [step(packed[place], chunk) for place, chunk in zip(self._places, self.chunks)]
        if not self.backbone.rounds_shapes:
            return torch.cat(parts)
        whole = parts[0].new_zeros(self._size, parts[0].shape[1])
        for place, part in zip(self._places, parts):
            whole[place] = part
        return whole

    def _packed(self, rows: Iterable[list[int]]) -> Tensor:
        return self._laid_out(np.fromiter(chain.from_iterable(rows), np.int64))

    def _laid_out(self, by_token: np.ndarray, filler: int = 0) -> Tensor:
        """A value for each real token, placed as `hidden` places the tokens."""
        placed = np.full(self._size, filler, np.int64)
        placed[self._slots] = by_token
        return self._on_device(placed)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.backbone.device)


def windows(
    backbone: Backbone, inputs: Sequence[Tokens], chunk_tokens: int | None = None
) -> Iterator[Live]:
    """The inputs in order, as many at a time as memory should hold. `rows` count within each."""
    chunk_tokens = chunk_tokens or (CPU_CHUNK_TOKENS if backbone.device.type == "cpu" else 8192)
    for window in cut([len(row.ids) for row in inputs], window_tokens(chunk_tokens)):
        yield Live(backbone, inputs[window], chunk_tokens)


@torch.inference_mode()
def read_layers(
    backbone: Backbone,
    inputs: Sequence[Tokens],
    layers: Sequence[int],
    read: Callable[[Live], dict[str, np.ndarray]],
) -> dict[str, np.ndarray]:
    """Run every input through `layers`. `read` names arrays at each, with a row for each input."""
    parts: dict[str, list[np.ndarray]] = {}
    for live in windows(backbone, inputs):
        in_order = np.argsort(live.rows)
        for _ in live.walk(layers):
            for key, rows in read(live).items():
                parts.setdefault(key, []).append(rows[in_order])
    return {key: np.concatenate(rows) for key, rows in parts.items()}


def compute(
    backbone: Backbone, inputs: Sequence[Tokens], depth: int | None = None
) -> dict[str, np.ndarray]:
    """Run every layer, or the first `depth`, uncached.

    Keys are `POOLING.LAYER`, and `logits` if the model has a head and it is reached.
    """

    def read(live: Live) -> dict[str, np.ndarray]:
        found = {f"{name}.{live.layer}": live.read(name) for name in backbone.poolings}
        if backbone.classify and live.layer == backbone.depth:
            found["logits"] = live.read(backbone.summary, backbone.classify)
        return found

    return read_layers(backbone, inputs, range(1, (depth or backbone.depth) + 1), read)
