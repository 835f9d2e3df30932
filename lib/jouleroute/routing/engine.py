"""What a router asks of whatever computes its answers: PyTorch, ONNX Runtime or TF-IDF."""

import os
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jouleroute.backbones.sources import ModelSpec
from jouleroute.exits.gates import Gate
from jouleroute.routing import saved
from jouleroute.text import Text

if TYPE_CHECKING:
    from jouleroute.backbones.loading import Model
    from jouleroute.models.heads import Heads
    from jouleroute.models.lexical import Lexical


class Answers(NamedTuple):
    probabilities: np.ndarray  # (texts, classes), from the head that answered
    layer: np.ndarray  # (texts,), counted from 1


class Engine(ABC):
    """An engine that holds large weights also defines `__reduce__`, through `pickled_as`."""

    arithmetic: str
    layers: tuple[int, ...]  # of the heads; the last is full depth
    model: "Model | None" = None  # these two only where PyTorch loaded the weights
    heads: "Heads | None" = None

    @abstractmethod
    def encode(self, texts: Sequence[Text]) -> list[Any]:
        """One item for each text. It may run in another thread, beside `run`."""

    @abstractmethod
    def run(self, inputs: list[Any], gate: Gate) -> Answers: ...

    def save(self, folder: Path, with_model: bool) -> ModelSpec | None:
        """Write this engine's files. Returns how to find its backbone from `folder`, if any."""
        raise NotImplementedError


class LexicalEngine(Engine):
    """TF-IDF has no layers, so it answers at layer 0 whatever the gate."""

    arithmetic, layers = "float32", (0,)

    def __init__(self, lexical: "Lexical"):
        self.lexical = lexical

    @classmethod
    def load(cls, folder: Path) -> "LexicalEngine":
        from jouleroute.models.lexical import Lexical  # scikit-learn is slow to import

        return cls(Lexical.load(folder / saved.LEXICAL))

    def encode(self, texts: Sequence[Text]) -> list[Text]:
        return list(texts)

    def run(self, inputs: list[Text], gate: Gate) -> Answers:
        return Answers(self.lexical.probabilities(inputs), np.zeros(len(inputs), int))

    def save(self, folder: Path, with_model: bool) -> None:
        self.lexical.save(folder / saved.LEXICAL)


def pickled_as(opener: Callable[..., Engine], *arguments: Any) -> tuple[Any, ...]:
    """A result for `__reduce__`: whoever unpickles it calls `opener(threads, *arguments)`."""
    return _unpickle, (pickle.dumps((opener, *arguments)),)


def _unpickle(call: bytes) -> Engine:
    # `datasets` uses multiprocess, a fork of the standard module that keeps its own records.
    modules = (sys.modules.get(name) for name in ("multiprocessing", "multiprocess"))
    in_worker = any(module and module.parent_process() for module in modules)
    # Workers share the cores, and threads that spin while they wait would slow all of them.
    return _open_once(call, 1 if in_worker else None, os.getpid())


@lru_cache(maxsize=2)  # joblib sends the router again with every task
def _open_once(call: bytes, threads: int | None, process: int) -> Engine:
    """`process` keeps a forked child from finding its parent's engine in the cache."""
    opener, *arguments = pickle.loads(call)
    return opener(threads, *arguments)
