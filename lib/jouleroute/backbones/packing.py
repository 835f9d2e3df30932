"""Packed tokens: linear layers see one matrix of real tokens, and only attention sees rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


def cut(lengths: Sequence[int] | np.ndarray, budget: int) -> Iterator[slice]:
    """Split consecutive rows into runs of at most `budget` tokens; a longer row stands alone."""
    start = total = 0
    for row, length in enumerate(lengths):
        if total + length > budget and row > start:
            yield slice(start, row)
            start, total = row, 0
        total += length
    if start < len(lengths):
        yield slice(start, len(lengths))


def offsets_within(lengths: np.ndarray) -> np.ndarray:
    """For each packed token, its index in its own row: lengths [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def power_of_two(count: int) -> int:
    """The least one that is `count` or more."""
    return 1 << max(int(count) - 1, 0).bit_length()


def filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    """`values`, then `filler` up to `size`."""
    spare = size - len(values)
    return np.concatenate([values, np.full(spare, filler, values.dtype)]) if spare else values


@dataclass
class Group:
    """Rows that attend in one call, as a (rows, longest, ...) tensor."""

    lengths: np.ndarray
    shared: np.ndarray
    device: torch.device
    rounded_length: int | None = None
    _made: dict[Any, Any] = field(default_factory=dict, init=False)  # once, for every layer

    @cached_property
    def longest(self) -> int:
        return self.rounded_length or int(self.lengths.max())

    @cached_property
    def real(self) -> Tensor | None:
        """(rows, longest), true at real tokens; None when no row needs padding."""
        if not self.rounded_length and self.lengths.min() == self.longest:
            return None
        return torch.from_numpy(np.arange(self.longest) < self.lengths[:, None]).to(self.device)

    @cached_property
    def _slots(self) -> Tensor:
        first = np.arange(len(self.lengths)) * self.longest
        slots = np.repeat(first, self.lengths) + offsets_within(self.lengths)
        return torch.from_numpy(slots).to(self.device)

    def visible(self, window: int | None) -> Tensor | None:
        """Which keys each query sees, if not all: its row's, within `window` to either side."""
        mask = None if self.real is None else self.real[:, None, None, :]
        if window is None or window >= self.longest - 1:
            return mask
        if window not in self._made:
            near = self._distances().abs().to(self.device) <= window
            # Padding sees itself, since a query that sees nothing gives NaN.
            itself = torch.eye(self.longest, dtype=torch.bool, device=self.device)
            self._made[window] = near if mask is None else (near & mask) | itself
        return self._made[window]

    def buckets(self, of_distances: Callable[[Tensor], Tensor]) -> tuple[slice, Tensor]:
        """The buckets in use, and (longest, longest): which of those each query and key are in."""
        if "buckets" not in self._made:
            buckets = of_distances(self._distances())
            used = slice(int(buckets.min()), int(buckets.max()) + 1)
            self._made["buckets"] = used, (buckets - used.start).to(self.device)
        return self._made["buckets"]

    def causal_mask(self, prefix: int, copies: int) -> Tensor:
        """(rows, 1, copies * longest, prefix + longest): a row's shared prefix, then its past."""
        if "causal" not in self._made:
            key = np.arange(-prefix, self.longest)
            query = np.tile(np.arange(self.longest), copies)[:, None]
            mask = np.where(key < 0, key + prefix < self.shared[:, None, None, None], key <= query)
            self._made["causal"] = torch.from_numpy(mask).to(self.device)
        return self._made["causal"]

    def pad(self, packed: Tensor) -> Tensor:
        rows = len(self.lengths)
        if self.real is not None:
            blank = packed.new_zeros(rows * self.longest, *packed.shape[1:])
            packed = blank.index_copy_(0, self._slots, packed)
        return packed.unflatten(0, (rows, self.longest))

    def unpad(self, padded: Tensor) -> Tensor:
        packed = padded.flatten(0, 1)
        return packed if self.real is None else packed.index_select(0, self._slots)

    def _distances(self) -> Tensor:
        return torch.arange(self.longest) - torch.arange(self.longest)[:, None]


class Chunk:
    """The rows that go through a block together."""

    def __init__(
        self,
        lengths: np.ndarray,
        shared: np.ndarray,
        device: torch.device,
        pad: bool,
        rounded_size: int | None = None,
    ):
        """Without `pad`, rows of one length attend together, so that neighbours change nothing.

        With a `rounded_size`, filler follows the real tokens up to it, and a group's rows and
        length are powers of two.
        """
        self.lengths, self.shared, self.device = lengths, shared, device
        self.tokens = int(lengths.sum())
        self.size = rounded_size or self.tokens
        self.types: Tensor | None = None  # for the embeddings, where some are not 0
        # With it, rows are grouped by powers of two, so that padding at most doubles a row.
        kinds = 2 ** np.ceil(np.log2(np.maximum(lengths, 8))) if pad else lengths
        edges = [0, *np.flatnonzero(np.diff(kinds)) + 1, len(lengths)]
        runs = [slice(a, b) for a, b in zip(edges, edges[1:])]
        self._routes: list[Tensor] = []
        if rounded_size:
            self.groups = [self._rounded(rows, int(kinds[rows.start])) for rows in runs]
        else:
            self.groups = [Group(lengths[rows], shared[rows], device) for rows in runs]

    @cached_property
    def positions(self) -> Tensor:
        positions = offsets_within(self.lengths) + np.repeat(self.shared, self.lengths)
        return torch.from_numpy(filled(positions, self.size)).to(self.device)

    def positions_past(self, padding: int, ids: Tensor) -> Tensor:
        """RoBERTa's count: from just after the `padding` id, which is its own token's position."""
        counts = (ids != padding).long()
        before = counts.cumsum(0) - counts
        first = torch.arange(self.size, device=self.device) - self.positions
        return (before - before[first] + 1) * counts + padding

    def attend(self, packed: Tensor, attention: Callable[[Tensor, Group], Tensor]) -> Tensor:
        """Apply `attention`, (rows, longest, ...) to (rows, longest, width), group by group."""
        if self._routes:
            return self._attend_rounded(packed, attention)
        parts = packed.split([int(group.lengths.sum()) for group in self.groups])
        mixed = [g.unpad(attention(g.pad(part), g)) for g, part in zip(self.groups, parts)]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)

    def _rounded(self, rows: slice, longest: int) -> Group:
        """A group, and its route: where each of its slots comes from, and where it goes."""
        lengths, count = self.lengths[rows], power_of_two(rows.stop - rows.start)
        real = (np.arange(longest) < filled(lengths, count)[:, None]).ravel()
        token = self.lengths[: rows.start].sum() + real.cumsum() - 1
        # An empty slot reads the token before it, which is masked, and writes to a spare row.
        route = np.stack([token, np.where(real, token, self.size)])
        self._routes.append(torch.from_numpy(route).to(self.device))
        shared = filled(self.shared[rows], count)
        return Group(filled(lengths, count, 1), shared, self.device, longest)

    def _attend_rounded(
        self, packed: Tensor, attention: Callable[[Tensor, Group], Tensor]
    ) -> Tensor:
        mixed = None
        for group, (source, target) in zip(self.groups, self._routes):
            padded = packed.index_select(0, source).unflatten(0, (-1, group.longest))
            part = attention(padded, group).flatten(0, 1)
            mixed = part.new_zeros(self.size + 1, part.shape[1]) if mixed is None else mixed
            mixed.index_copy_(0, target, part)
        assert mixed is not None
        return mixed[:-1]
