"""Answers from a router's ONNX graph. This module needs neither PyTorch nor the onnx package."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from jouleroute.backbones.sessions import Encoded, batches, open_session, padded
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate
from jouleroute.exporting.exporting import encoder
from jouleroute.files import file_hash
from jouleroute.routing import saved
from jouleroute.routing.engine import Answers, Engine, pickled_as
from jouleroute.text import Text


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
        threshold, parts = {"threshold": np.array(gate.threshold, "f4")}, batches(inputs)
        feeds = (padded([inputs[row] for row in rows], self._typed) for rows in parts)
        probabilities, layers = zip(*(self._session.run(None, feed | threshold) for feed in feeds))
        back = np.concatenate(parts).argsort()
        answers = Answers(np.concatenate(probabilities)[back], np.concatenate(layers)[back])
        if not np.isfinite(answers.probabilities).all():
            raise JouleRouteError("A head gave NaN or infinite logits.")
        return answers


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
        return pickled_as(_reopen, self.folder, self.export)


def _reopen(threads: int | None, folder: Path, export: saved.Export) -> ExportEngine:
    if saved.read_export(folder) != export:
        raise JouleRouteError(f"{folder} has changed since this router was loaded from it.")
    return ExportEngine(folder, export, threads)
