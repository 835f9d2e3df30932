"""What the heads said about each row: all that the gates and tables need, without the logits."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.files import atomically


def summarise(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reduce the last axis to the predicted class, its probability and the entropy in nats."""
    if not np.isfinite(logits).all():
        raise JouleRouteError("A head gave NaN or infinite logits. Try precision float32.")
    logs = log_probabilities(logits)
    entropy = np.abs((np.exp(logs) * logs).sum(-1))
    confidence = np.exp(logs.max(-1))
    return logs.argmax(-1).astype(np.int16), confidence.astype("f4"), entropy.astype("f4")


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclass(frozen=True)
class Outputs:
    """`prediction`, `confidence`, `entropy` and `nll` are (seeds, rows, heads).

    `layers` gives the layer of each head, from 1, or 0 for one that counts words. The last head is
    full depth. `labels` is -1, and `nll` NaN, where a row is unlabelled. `tokens` is its length.
    """

    seeds: np.ndarray
    layers: np.ndarray
    ids: np.ndarray
    labels: np.ndarray
    tokens: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    nll: np.ndarray

    @classmethod
    def from_logits(
        cls,
        logits: np.ndarray,
        labels: np.ndarray | None = None,
        layers: Sequence[int] | None = None,
        ids: np.ndarray | None = None,
        tokens: np.ndarray | None = None,
        seed: int = 0,
    ) -> "Outputs":
        """One seed's outputs from logits of shape (rows, heads, classes)."""
        rows, heads, _ = logits.shape
        labels = np.full(rows, -1) if labels is None else labels
        nll = -log_probabilities(logits)[np.arange(rows), :, labels].astype("f4")
        nll[labels < 0] = np.nan
        prediction, confidence, entropy = summarise(logits[None])
        return cls(
            seeds=np.array([seed]),
            layers=np.arange(1, heads + 1) if layers is None else np.array(layers),
            ids=np.arange(rows) if ids is None else ids,
            labels=labels,
            tokens=np.ones(rows, dtype=int) if tokens is None else tokens,
            prediction=prediction,
            confidence=confidence,
            entropy=entropy,
            nll=nll[None],
        )

    @classmethod
    def stack(cls, parts: Sequence["Outputs"]) -> "Outputs":
        """Join the outputs of several seeds on the same rows."""
        joined = {name: np.concatenate([getattr(p, name) for p in parts]) for name in _BY_SEED}
        return replace(parts[0], **joined)

    @classmethod
    def concatenate(cls, parts: Sequence["Outputs"]) -> "Outputs":
        """Join the outputs of the same seeds on several runs of rows."""
        axes = dict.fromkeys(_BY_ROW, 0) | dict.fromkeys(_BY_HEAD, 1)
        joined = {n: np.concatenate([getattr(p, n) for p in parts], a) for n, a in axes.items()}
        return replace(parts[0], **joined)

    def seed(self, index: int) -> "Outputs":
        """Only the seed at this position in `seeds`."""
        return replace(self, **{name: getattr(self, name)[index : index + 1] for name in _BY_SEED})

    def take(self, rows: np.ndarray) -> "Outputs":
        """Only these rows, given as positions or as a mask."""
        by_row = {name: getattr(self, name)[rows] for name in _BY_ROW}
        return replace(self, **by_row, **{name: getattr(self, name)[:, rows] for name in _BY_HEAD})

    def only(self, heads: slice) -> "Outputs":
        by_head = {name: getattr(self, name)[..., heads] for name in _BY_HEAD}
        return replace(self, layers=self.layers[heads], **by_head)

    @property
    def depth(self) -> int:
        return int(self.layers[-1])

    @property
    def correct(self) -> np.ndarray:
        return self.prediction == self.labels[:, None]

    def by_difficulty(self) -> np.ndarray:
        """Row positions from easy to hard: by the first seed's mean entropy over the heads."""
        return np.argsort(self.entropy[0].mean(-1), kind="stable")

    def save(self, path: Path) -> None:
        with atomically(path) as scratch:
            np.savez_compressed(scratch, **{f.name: getattr(self, f.name) for f in fields(self)})

    @classmethod
    def load(cls, path: Path) -> "Outputs":
        try:
            with np.load(path, allow_pickle=False) as stored:
                return cls(**{field.name: stored[field.name] for field in fields(cls)})
        except (BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise JouleRouteError(f"{path} is damaged: {error}") from None


_BY_HEAD = ("prediction", "confidence", "entropy", "nll")
_BY_SEED = ("seeds", *_BY_HEAD)
_BY_ROW = ("ids", "labels", "tokens")
