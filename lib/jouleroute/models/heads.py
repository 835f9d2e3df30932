"""Linear exit heads: training them on cached features, and reading what they say."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.numpy import load_file, save
from tqdm import tqdm

from jouleroute.backbones.forward import Backbone, Live, read_layers
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.exits.outputs import Outputs, log_probabilities
from jouleroute.files import write_file
from jouleroute.models import logistic
from jouleroute.models.features import Features
from jouleroute.models.logistic import ClassWeight
from jouleroute.models.words import Ids, Words
from jouleroute.text import Text

TEMPERATURES = (0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
SMALLEST_STD = 0.05
SHIPPED = "exit_heads.safetensors"


@dataclass(frozen=True)
class Schedule:
    """AdamW, as the two replications fix it. With `batch` None, every step sees all rows."""

    learning_rate: float
    batch: int | None
    epochs: int
    least_steps: int = 0  # so that a small data set is not left undertrained
    weight_decay: float = 0.1


MINIBATCH = Schedule(learning_rate=1e-3, batch=128, epochs=6, least_steps=300)


@dataclass(frozen=True)
class Heads:
    """Heads on raw pooled features: `weight` is (heads, classes, width), `bias` (heads, classes).

    `layers` ends with the top layer. If it is one longer than `weight`, the model's own classifier
    answers there. Standardising and temperature are already folded into the weights.

    With `words`, `layers` starts with 0, for that head. `mix` then has a row for each layer above:
    what its own logits and head 0's are multiplied by before they are added.
    """

    pooling: str
    layers: tuple[int, ...]
    weight: np.ndarray
    bias: np.ndarray
    seed: int = 0
    shares: np.ndarray | None = None  # of the classes in training: the answer to an unreadable text
    words: Words | None = None
    mix: np.ndarray | None = None

    @classmethod
    def none(cls, depth: int) -> "Heads":
        """No exits: only the model's own classifier."""
        return cls("mean", (depth,), np.zeros((0, 0, 0), "f4"), np.zeros((0, 0), "f4"))

    @classmethod
    def load(cls, path: Path) -> "Heads":
        with safe_open(path, "np") as stored:
            about = json.loads(stored.metadata()["heads"])
        tensors: dict[str, Any] = load_file(path)
        words = {name[6:]: tensors.pop(name) for name in list(tensors) if name[:6] == "words."}
        reach = about.pop("reach", None)
        about["layers"] = tuple(about["layers"])
        about["words"] = Words(**words, reach=reach) if words else None
        return cls(**about, **tensors)

    @classmethod
    def shipped_with(cls, adapter: Path) -> "Heads":
        """The mean-pooled heads that were trained with an exit-aware adapter."""
        if not (path := adapter / SHIPPED).exists():
            raise JouleRouteError(f"{adapter} is not an exit-aware adapter: it has no {path.name}.")
        with safe_open(path, "np") as stored:
            if stored.metadata():
                return cls.load(path)
        tensors = load_file(path)  # the first release's: a head on every layer but the top
        layers = tuple(range(1, len(tensors["weight"]) + 2))
        return cls("mean", layers, tensors["weight"], tensors["bias"])

    def save(self, path: Path) -> None:
        about = {"pooling": self.pooling, "layers": self.layers, "seed": self.seed}
        tensors = {name: getattr(self, name) for name in ("weight", "bias", "shares", "mix")}
        if self.words:
            about["reach"] = self.reach
            tensors |= {f"words.{k}": v for k, v in vars(self.words).items() if k != "reach"}
        stored = {name: one.copy() for name, one in tensors.items() if one is not None}
        # Written as bytes, since save_file would make a file that only its owner can read.
        write_file(path, save(stored, {"heads": json.dumps(about)}))

    @property
    def above(self) -> tuple[int, ...]:
        """The layers of all but head 0, in the order of `weight`."""
        return self.layers[bool(self.words) :]

    @property
    def reach(self) -> int | None:
        """How many of a text's tokens head 0 counts, if that is more than the model reads."""
        return self.words.reach if self.words else None

    @property
    def top_counts_words(self) -> bool:
        return self.mix is not None and bool(self.mix[-1, 1])

    def cascade(self, words: Words) -> "Heads":
        """Only head 0 and the top head. `words` is that head 0, if these heads have none."""
        mix = self.mix[-1:] if self.mix is not None and self.top_counts_words else None
        return self.top_only().with_words(self.words or words, mix)

    def without_exits(self) -> "Heads":
        """Only what it takes to answer as these heads do at full depth."""
        return self.cascade(self.words) if self.words and self.top_counts_words else self.top_only()

    def with_words(self, words: Words, mix: np.ndarray | None = None) -> "Heads":
        return replace(self, layers=(0, *self.above), words=words, mix=mix)

    def without_words(self) -> "Heads":
        return replace(self, layers=self.above, words=None, mix=None)

    def top_only(self) -> "Heads":
        return self.only(self.layers[-1])

    def only(self, layer: int) -> "Heads":
        """The head on this layer alone: every input stops there."""
        head = slice(index := self.above.index(layer), index + 1) if layer else slice(0)
        alone = replace(self, layers=(layer,), weight=self.weight[head], bias=self.bias[head])
        return replace(alone, words=None if layer else self.words, mix=None)

    def mixed(self, index: int, logits: Any, of_words: Any) -> Any:
        """The logits of the head on `above[index]`, from its own and head 0's."""
        if self.mix is None:
            return logits
        own, added = self.mix[index].tolist()
        return logits * own + of_words * added if added else logits * own

    def logits(self, features: Features) -> np.ndarray:
        """(rows, heads, classes)."""
        logits = [
            features.layer(self.pooling, layer) @ weight.T + bias
            for layer, weight, bias in zip(self.above, self.weight, self.bias)
        ]
        own = [features.own_logits()] if len(self.above) > len(self.weight) else []
        return self.stacked(logits + own, features.ids, features.unreadable)

    def stacked(self, logits: list[np.ndarray], ids: Ids, unreadable: np.ndarray) -> np.ndarray:
        """(rows, heads, classes), from what each head in `above` says by itself."""
        if self.words:
            first = self.words.logits(ids)
            logits = [first, *(self.mixed(index, one, first) for index, one in enumerate(logits))]
        return self.where_readable(np.stack(logits, axis=1), unreadable)

    def where_readable(self, logits: np.ndarray, unreadable: np.ndarray) -> np.ndarray:
        """These logits, but the classes' shares for each text that has no known token."""
        if self.shares is not None:
            logits[unreadable] = np.log(self.shares)
        return logits


def train(
    features: Features,
    labels: np.ndarray,
    classes: int,
    pooling: str,
    layers: Sequence[int],
    seeds: Sequence[int],
    schedule: Schedule,
    own_top: bool = False,
) -> list[Heads]:
    """One set of heads per seed. With `own_top`, the last of `layers` keeps the model's head."""
    trained = layers[:-1] if own_top else layers
    targets, width = torch.as_tensor(labels).long(), features.layer(pooling, layers[0]).shape[1]
    weight = np.zeros((len(seeds), len(trained), classes, width), "f4")
    bias = np.zeros(weight.shape[:3], "f4")
    for head, layer in enumerate(tqdm(trained, desc="heads", delay=2, mininterval=1)):
        inputs = torch.from_numpy(features.layer(pooling, layer))
        mean, std = inputs.mean(0), inputs.std(0).clamp_min(SMALLEST_STD)
        inputs.sub_(mean).div_(std)
        for index, seed in enumerate(seeds):
            slope, intercept = _fit(inputs, targets, classes, seed, schedule)
            weight[index, head] = (slope / std).numpy()
            bias[index, head] = (intercept - (slope / std) @ mean).numpy()
    return [Heads(pooling, tuple(layers), *fitted) for fitted in zip(weight, bias, seeds)]


def converge(
    features: Mapping[str, Features],
    labels: Mapping[str, np.ndarray],
    classes: int,
    pooling: str,
    layers: Sequence[int],
    seeds: Sequence[int],
    own_top: bool = False,
    class_weight: ClassWeight = None,
) -> list[Heads]:
    """As `train`, but each head is a converged logistic regression. Both maps are by split.

    A fixed number of small steps cannot move a bias far enough to learn that a class is rare.
    """
    trained = layers[:-1] if own_top else layers
    width = features["tune"].layer(pooling, layers[0]).shape[1]
    weight = np.zeros((len(seeds), len(trained), classes, width), "f4")
    bias = np.zeros(weight.shape[:3], "f4")
    for head, layer in enumerate(tqdm(trained, desc="heads", delay=2, mininterval=1)):
        rows, tune = ((features[s].layer(pooling, layer), labels[s]) for s in ("train", "tune"))
        for index, fitted in enumerate(logistic.fit(rows, tune, classes, seeds, class_weight)):
            weight[index, head], bias[index, head] = fitted
    counts = np.bincount(labels["train"], minlength=classes).clip(1e-6)  # 0 has no logarithm
    shares = (counts / counts.sum()).astype("f4")
    return [Heads(pooling, tuple(layers), *one, shares) for one in zip(weight, bias, seeds)]


def calibrate(
    heads: Heads, features: Features, labels: np.ndarray, class_weight: ClassWeight = None
) -> tuple[Heads, list[float]]:
    """Give each trained head the temperature with the lowest NLL on these rows."""
    weights = logistic.row_weights(labels, class_weight)
    nll = np.zeros((len(TEMPERATURES), len(heads.weight)))
    for rows, shard in features.by_shard():
        logits = heads.logits(shard)[:, : len(heads.weight)]
        for index, temperature in enumerate(TEMPERATURES):
            logs = log_probabilities(logits / temperature)
            nll[index] -= weights[rows] @ logs[np.arange(len(logs)), :, labels[rows]]
    chosen = np.array(TEMPERATURES, "f4")[nll.argmin(0)]
    weight, bias = heads.weight / chosen[:, None, None], heads.bias / chosen[:, None]
    return replace(heads, weight=weight, bias=bias), chosen.tolist()


def score(sets: Sequence[Heads], features: Features, rows: Rows) -> Outputs:
    """What each seed's heads say about each row."""

    def on_shard(heads: Heads, part: slice, shard: Features) -> Outputs:
        labels = None if rows.labels is None else rows.labels[part]
        return Outputs.from_logits(
            heads.logits(shard), labels, heads.layers, rows.ids[part], shard.tokens, heads.seed
        )

    return Outputs.concatenate(
        [
            Outputs.stack([on_shard(heads, *shard) for heads in sets])
            for shard in features.by_shard()
        ]
    )


def uncached_logits(backbone: Backbone, heads: Heads, texts: Sequence[Text]) -> np.ndarray:
    """(rows, heads, classes), running no layer above the last head and keeping no features."""

    def read(live: Live) -> dict[str, np.ndarray]:
        if (head := heads.above.index(live.layer)) == len(heads.weight):
            return {"own": live.read(backbone.summary, backbone.classify)}
        return {str(head): live.read(heads.pooling) @ heads.weight[head].T + heads.bias[head]}

    inputs = backbone.tokenize_whole(texts, heads.reach)
    by_head = list(read_layers(backbone, inputs, heads.above, read).values())
    return heads.stacked(by_head, [row.counted for row in inputs], backbone.unreadable(inputs))


def _fit(
    inputs: torch.Tensor, targets: torch.Tensor, classes: int, seed: int, schedule: Schedule
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = inputs.shape
    random = torch.Generator().manual_seed(seed)
    weight, bias = (
        torch.empty(shape).uniform_(-(width**-0.5), width**-0.5, generator=random).requires_grad_()
        for shape in ((classes, width), (classes,))
    )
    batches: list[slice | torch.Tensor] = [slice(None)] * schedule.epochs
    if schedule.batch:
        epochs = math.ceil(schedule.least_steps / math.ceil(rows / schedule.batch))
        orders = [
            torch.randperm(rows, generator=random) for _ in range(max(epochs, schedule.epochs))
        ]
        batches = [batch for order in orders for batch in order.split(schedule.batch)]
    optimiser = torch.optim.AdamW([weight, bias], weight_decay=schedule.weight_decay, fused=True)
    for step, batch in enumerate(batches):
        decay = 1 - step / len(batches) if schedule.batch else 1
        optimiser.param_groups[0]["lr"] = schedule.learning_rate * decay
        optimiser.zero_grad()
        F.cross_entropy(F.linear(inputs[batch], weight, bias), targets[batch]).backward()
        optimiser.step()
    return weight.detach(), bias.detach()
