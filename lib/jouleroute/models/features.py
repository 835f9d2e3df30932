"""Every layer's pooled features, extracted once and cached on disk in shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from safetensors import safe_open
from safetensors.numpy import save_file
from tqdm import tqdm

from jouleroute.backbones.forward import compute
from jouleroute.backbones.loading import Model
from jouleroute.backbones.tokenizing import Tokens
from jouleroute.files import atomically, cache_folder, content_hash, file_hash
from jouleroute.text import Text

FORMAT = 1  # part of every key: raise it when the forward pass changes what it computes
SHARD_ROWS = 512
T = TypeVar("T")


@dataclass(frozen=True)
class Features:
    """Features stay on disk and are read a layer at a time, so rows cost little memory."""

    shards: list[Path]
    tokens: np.ndarray  # per row, the tokens that go through a block
    truncated: np.ndarray
    unreadable: np.ndarray  # per row, whether the model knows none of its tokens
    ids: list[np.ndarray]  # per row, the tokens that head 0 counts

    def layer(self, pooling: str, layer: int) -> np.ndarray:
        """(rows, width) after `layer`, counted from 1."""
        if pooling == "unit":
            return F.normalize(torch.from_numpy(self.layer("mean", layer))).numpy()
        return self._read(f"{pooling}.{layer}")

    def own_logits(self) -> np.ndarray:
        """(rows, classes) from the model's own classifier."""
        return self._read("logits")

    def by_shard(self) -> Iterator[tuple[slice, "Features"]]:
        for index, shard in enumerate(self.shards):
            rows = slice(index * SHARD_ROWS, (index + 1) * SHARD_ROWS)
            about = (self.tokens[rows], self.truncated[rows], self.unreadable[rows], self.ids[rows])
            yield rows, Features([shard], *about)

    def _read(self, name: str) -> np.ndarray:
        parts = []
        for shard in self.shards:
            with safe_open(shard, "np") as stored:
                parts.append(stored.get_tensor(name))
        return np.concatenate(parts)


def in_shards(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + SHARD_ROWS] for start in range(0, len(items), SHARD_ROWS))


def extract(
    model: Model,
    texts: Sequence[Text],
    name: str = "features",
    depth: int | None = None,
    reach: int | None = None,
) -> Features:
    """The texts' features up to `depth` or the top. Only absent or damaged shards are computed.

    With a `reach`, the ids for head 0 go on past the model's limit, up to so many.
    """
    shards, tokens, truncated, unreadable, ids = [], [], [], [], []
    with tqdm(total=len(texts), desc=name, unit="text", delay=2, mininterval=1) as progress:
        for part in in_shards(texts):
            inputs = model.backbone.tokenize_whole(part, reach)
            shards.append(_shard(model, inputs, depth or model.backbone.depth))
            tokens += [len(row.ids) for row in inputs]
            truncated += [row.truncated for row in inputs]
            unreadable += model.backbone.unreadable(inputs).tolist()
            ids += [np.array(row.counted, np.int32) for row in inputs]
            progress.update(len(inputs))
    return Features(shards, np.array(tokens), np.array(truncated), np.array(unreadable, bool), ids)


def _shard(model: Model, inputs: list[Tokens], depth: int) -> Path:
    # Token ids and types stand for the texts, the prompt and the truncation at once.
    rows = [(row.ids, row.span, row.shared, *(row.types or [])) for row in inputs]
    prefix = model.backbone.prefix_ids
    key = content_hash([FORMAT, model.fingerprint, model.arithmetic, model.device, prefix, rows])
    key += f"-{depth}" * (depth < model.backbone.depth)
    folder = cache_folder() / "features" / model.fingerprint[:16]
    folder.mkdir(parents=True, exist_ok=True)
    path, checksum = folder / f"{key}.safetensors", folder / f"{key}.sha256"
    with FileLock(folder / f"{key}.lock"):
        if path.exists() and checksum.exists() and checksum.read_bytes() == _digest(path):
            return path
        with atomically(path) as scratch:
            save_file(compute(model.backbone, inputs, depth), scratch)
        checksum.write_bytes(_digest(path))
    return path


def _digest(path: Path) -> bytes:
    return file_hash(path).encode()
