"""What a router asks of whatever computes its answers: PyTorch, ONNX Runtime or TF-IDF."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from jouleroute.exits.gates import Gate
from jouleroute.text import Text

if TYPE_CHECKING:
    from jouleroute.models.lexical import Lexical


class Answers(NamedTuple):
    probabilities: np.ndarray  # (texts, classes), from the head that answered
    layer: np.ndarray  # (texts,), counted from 1


class Engine(Protocol):
    arithmetic: str
    layers: tuple[int, ...]  # of the heads; the last is full depth

    def encode(self, texts: Sequence[Text]) -> list[Any]:
        """One item for each text. It may run in another thread, beside `run`."""

    def run(self, inputs: list[Any], gate: Gate) -> Answers: ...


class LexicalEngine:
    """TF-IDF has no layers, so it answers at layer 0 whatever the gate."""

    arithmetic = "float32"
    layers: tuple[int, ...] = (0,)

    def __init__(self, lexical: "Lexical"):
        self.lexical = lexical

    def encode(self, texts: Sequence[Text]) -> list[Text]:
        return list(texts)

    def run(self, inputs: list[Text], gate: Gate) -> Answers:
        return Answers(self.lexical.probabilities(inputs), np.zeros(len(inputs), int))
