"""A classification task: named classes and splits of rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jouleroute.files import content_hash
from jouleroute.text import Text


@dataclass(frozen=True)
class Rows:
    """Texts, their row numbers in the source, and class indices (None where unlabelled).

    `named` holds each row's cell in the group column, if there is one.
    """

    ids: np.ndarray
    texts: list[Text]
    labels: np.ndarray | None
    named: list[str] | None = None

    @classmethod
    def numbered(cls, texts: Iterable[Text], labels: Iterable[int] | None = None) -> "Rows":
        texts = list(texts)
        return cls(np.arange(len(texts)), texts, None if labels is None else np.array(list(labels)))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """The rows of one part after those of another."""
        ids = np.concatenate([part.ids for part in parts])
        texts = [text for part in parts for text in part.texts]
        labelled = [part.labels for part in parts if part.labels is not None]
        labels = np.concatenate(labelled) if len(labelled) == len(parts) else None
        named = [name for part in parts for name in part.named or [""] * len(part)]
        return cls(ids, texts, labels, named if any(named) else None)

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, positions: Iterable[int]) -> "Rows":
        chosen = np.fromiter(positions, dtype=np.int64)
        labels = None if self.labels is None else self.labels[chosen]
        named = None if self.named is None else [self.named[i] for i in chosen]
        return Rows(self.ids[chosen], [self.texts[i] for i in chosen], labels, named)

    def sample(self, size: int, seed: int = 0) -> "Rows":
        """At most `size` rows, drawn without replacement and kept in order."""
        return self.take(np.sort(np.random.default_rng(seed).permutation(len(self))[:size]))


@dataclass(frozen=True)
class Task:
    """`hashes` identifies the source's content; `notes` counts what a reader should know of it."""

    classes: list[str]
    splits: dict[str, Rows]
    hashes: dict[str, str]
    notes: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # those that reading the rows raised
    # The names of the columns read: a list under "text", and one or None under "pair", "label" and
    # "group". "renamed" gives the class of each label that is not a class's own name. It is None
    # for a benchmark, and for plain lines.
    columns: dict[str, Any] | None = None

    @property
    def split_hash(self) -> str:
        """Equal for two tasks only if each split has the same rows in both."""
        return content_hash([rows.ids.tolist() for rows in self.splits.values()])
