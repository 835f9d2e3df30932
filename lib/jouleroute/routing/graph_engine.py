"""Answers from a router's ONNX graph. This module needs neither PyTorch nor the onnx package."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from jouleroute.backbones.sessions import Encoded, batches, open_session, padded
from jouleroute.backbones.shortening import Shortener
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate
from jouleroute.routing import saved
from jouleroute.routing.engine import Answers
from jouleroute.text import Text


class GraphEngine:
    """The gate's kind is part of the graph; only its threshold is an input."""

    def __init__(
        self,
        graph: bytes | Path,
        encode: Callable[[Sequence[Text]], list[Encoded]],
        arithmetic: str,
        layers: Sequence[int],
        threads: int | None = None,
    ):
        self.encode, self.arithmetic, self.layers = encode, arithmetic, tuple(layers)
        self._session = open_session(graph, threads)
        self._typed = len(self._session.get_inputs()) == 3

    def run(self, inputs: list[Encoded], gate: Gate) -> Answers:
        threshold, parts = {"threshold": np.array(gate.threshold, "f4")}, batches(inputs)
        feeds = (padded([inputs[row] for row in rows], self._typed) for rows in parts)
        probabilities, layers = zip(*(self._session.run(None, feed | threshold) for feed in feeds))
        back = np.concatenate(parts).argsort()
        answers = Answers(np.concatenate(probabilities)[back], np.concatenate(layers)[back])
        if not np.isfinite(answers.probabilities).all():
            raise JouleRouteError("A head gave NaN or infinite logits.")
        return answers


def open_export(folder: Path, export: saved.Export, threads: int | None = None) -> GraphEngine:
    encode = encoder((folder / saved.TOKENIZER).read_text(encoding="utf-8"))
    return GraphEngine(folder / saved.GRAPH, encode, export.arithmetic, export.layers, threads)


def encoder(tokenizer_json: str) -> Callable[[Sequence[Text]], list[Encoded]]:
    """Encode with an exported tokenizer, whose truncation is already set."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    cutting: Any = tokenizer.truncation
    one_call = Lock()  # each call changes the tokenizer's settings
    tokens = partial(tokenizer.encode, add_special_tokens=False)
    shorter = Shortener(tokens, cutting["max_length"], cutting["direction"])

    def encode(texts: Sequence[Text]) -> list[Encoded]:
        with one_call:
            tokenizer.no_truncation()
            kept = [shorter(text) for text in texts]
            tokenizer.enable_truncation(**cutting)
            rows = tokenizer.encode_batch_fast(kept)
        return [(row.ids, row.type_ids) for row in rows]

    return encode
