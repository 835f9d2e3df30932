"""What computes a router's answers, and the engines that need neither PyTorch nor onnx."""

import os
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from jouleroute.backbones.sessions import Encoded, batches, open_session, padded
from jouleroute.backbones.sources import ModelSpec
from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import reaches
from jouleroute.exits.gates import Gate
from jouleroute.exporting.exporting import encoder
from jouleroute.files import file_hash
from jouleroute.routing import saved
from jouleroute.text import Text

if TYPE_CHECKING:
    from jouleroute.backbones.loading import Model
    from jouleroute.models.heads import Heads


class Answers(NamedTuple):
    probabilities: np.ndarray  # (texts, classes), from the head that answered
    layer: np.ndarray  # (texts,), counted from 1; 0 where no layer ran


Guesses = tuple[Answers, np.ndarray]  # and for each text, whether it may be given as an answer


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

    def unreadable(self, inputs: list[Any]) -> np.ndarray:
        """For each input, whether it has no token that the model knows."""
        return np.zeros(len(inputs), bool)

    def abstain(self, inputs: list[Any], gate: Gate) -> Guesses:
        """As `run` under a confidence gate, and whether each guess may be given as an answer."""
        guesses = self.run(inputs, gate)
        return guesses, reaches(guesses.probabilities.max(1), gate) & ~self.unreadable(inputs)

    def save(self, folder: Path, with_model: bool) -> ModelSpec | None:
        """Write this engine's files. Returns how to find its backbone from `folder`, if any."""
        raise NotImplementedError


class LexicalEngine(Engine):
    """The TF-IDF that earlier releases saved. It answers at layer 0, whatever the gate."""

    arithmetic, layers = "float32", (0,)

    def __init__(self, folder: Path):
        from jouleroute.models.lexical import Lexical  # scikit-learn is slow to import

        path = folder / saved.LEXICAL
        self.lexical, self.stored = Lexical.load(path), path.read_bytes()

    def encode(self, texts: Sequence[Text]) -> list[Text]:
        return list(texts)

    def run(self, inputs: list[Text], gate: Gate) -> Answers:
        return Answers(self.lexical.probabilities(inputs), np.zeros(len(inputs), int))

    def save(self, folder: Path, with_model: bool) -> None:
        (folder / saved.LEXICAL).write_bytes(self.stored)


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


class GraphEngine(Engine):
    """The gate's kind is part of the graph; only its threshold is an input."""

    def __init__(
        self,
        graph: bytes | Path,
        encode: Callable[[Sequence[Text]], list[Encoded]],
        arithmetic: str,
        layers: Sequence[int],
        threads: int | None = None,
    ):
        self._encode, self.arithmetic, self.layers = encode, arithmetic, tuple(layers)
        self._session = open_session(graph, threads)
        self._typed = len(self._session.get_inputs()) == 3

    def encode(self, texts: Sequence[Text]) -> list[Encoded]:
        return self._encode(texts)

    def run(self, inputs: list[Encoded], gate: Gate) -> Answers:
        return Answers(*self._outputs(inputs, gate)[:2])

    def abstain(self, inputs: list[Encoded], gate: Gate) -> Guesses:
        """Only for a graph that was traced to abstain."""
        probabilities, layers, answered = self._outputs(inputs, gate)
        return Answers(probabilities, layers), answered

    def _outputs(self, inputs: list[Encoded], gate: Gate) -> list[np.ndarray]:
        threshold, parts = {"threshold": np.array(gate.threshold, "f4")}, batches(inputs)
        feeds = (padded([inputs[row] for row in rows], self._typed) for rows in parts)
        by_batch = [self._session.run(None, feed | threshold) for feed in feeds]
        back = np.concatenate(parts).argsort()
        outputs = [np.concatenate(output)[back] for output in zip(*by_batch)]
        if not np.isfinite(outputs[0]).all():
            raise JouleRouteError("A head gave NaN or infinite logits.")
        return outputs


class ExportEngine(GraphEngine):
    """The graph and the tokenizer in an export's folder, which `export` describes."""

    def __init__(self, folder: Path, export: saved.Export, threads: int | None = None):
        self.folder, self.export = folder, export
        encode = encoder((folder / saved.TOKENIZER).read_text(encoding="utf-8"))
        super().__init__(folder / saved.GRAPH, encode, export.arithmetic, export.layers, threads)

    def source(self) -> Path | None:
        """The folder of the router that was exported, unless it has moved or changed."""
        path = self.folder / (self.export.router or "") / saved.ROUTER
        unchanged = path.is_file() and file_hash(path) == self.export.router_sha256
        return path.parent if unchanged else None

    def save(self, folder: Path, with_model: bool) -> NoReturn:
        raise JouleRouteError(f"An export is kept by copying its folder, {self.folder}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(_reopen_export, self.folder, self.export)


def _reopen_export(threads: int | None, folder: Path, export: saved.Export) -> ExportEngine:
    if saved.read_export(folder) != export:
        raise JouleRouteError(f"{folder} has changed since this router was loaded from it.")
    return ExportEngine(folder, export, threads)
