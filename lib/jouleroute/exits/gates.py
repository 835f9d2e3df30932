"""When an input may leave. A replay, the live router and an ONNX graph run the same rule."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.exits.outputs import Outputs


class Signals(NamedTuple):
    """What the heads said, as arrays of (..., heads so far). The entropy is in nats."""

    prediction: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray

    @property
    def repeats(self) -> np.ndarray:
        """How many heads in a row, up to this one, have repeated the prediction before them."""
        head, changed = np.arange(self.prediction.shape[-1]), np.diff(self.prediction, prepend=-1)
        return head - np.maximum.accumulate(head * (changed != 0), axis=-1)


Scale = Literal["entropy", "probability", "heads"]


class Rule(NamedTuple):
    opens: Callable[[Any, Any], Any]  # of `Signals` and the threshold
    scale: Scale  # of the threshold, which gives it a grid
    exports: bool


RULES: dict[str, Rule] = {}


def rule(scale: Scale, exports: bool = False) -> Callable[[Callable], Callable]:
    """Make a function a kind of gate, under its own name.

    A rule `exports` if it only compares `confidence`, `entropy` and `repeats` with `<` or `>=`,
    and joins the results with `&` or `|`. Those also work on the values of an ONNX graph.
    """

    def register(function: Callable) -> Callable:
        RULES[function.__name__] = Rule(function, scale, exports)
        return function

    return register


@rule("entropy", exports=True)
def entropy(head: Signals, threshold: float) -> np.ndarray:
    """The head's entropy is below the threshold, so 0 is full depth."""
    return head.entropy < threshold


@rule("probability", exports=True)
def confidence(head: Signals, threshold: float) -> np.ndarray:
    """Its top probability reaches the threshold, so anything above 1 is full depth."""
    return head.confidence >= threshold


@rule("probability", exports=True)
def agreement(head: Signals, threshold: float) -> np.ndarray:
    """As confidence, and it predicts what the head before it predicted."""
    return (head.confidence >= threshold) & (head.repeats >= 1)


@rule("heads", exports=True)
def patience(head: Signals, threshold: float) -> np.ndarray:
    """The prediction has stayed the same for that many heads in a row after its first."""
    return head.repeats >= threshold


def scale_of(kind: str) -> Scale:
    if kind not in RULES:
        raise JouleRouteError(f"There is no gate {kind!r}. Choose {', '.join(RULES)}.")
    return RULES[kind].scale


@dataclass(frozen=True)
class Gate:
    """One of `RULES` at a threshold. No input leaves before head `earliest`, counted from 1.

    An entropy gate may have a `shape`: for each head, what its threshold is multiplied by.
    """

    kind: str
    threshold: float
    earliest: int = 1
    shape: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))  # JSON gives a list
        if scale_of(self.kind) != "entropy" and self.shape:
            raise JouleRouteError(f"Only an entropy gate has a shape, and this is {self.kind}.")
        for number in (self.threshold, *self.shape):
            if not (math.isfinite(number) and number >= 0):
                raise JouleRouteError(f"A threshold is a number from 0 up, not {number}.")

    def at(self, threshold: float) -> "Gate":
        return replace(self, threshold=float(threshold))

    def limits(self, heads: int) -> np.ndarray:
        """The threshold of each of the first heads."""
        # float64 stops NumPy from rounding it to the float32 of what it is compared with.
        return np.float64(self.threshold) * np.array(self.shape[:heads] or [1.0] * heads)

    def opens(
        self, prediction: np.ndarray, confidence: np.ndarray, entropy: np.ndarray
    ) -> np.ndarray:
        """Whether each head would let each input leave. Arrays are (..., heads so far)."""
        signals, heads = Signals(prediction, confidence, entropy), prediction.shape[-1]
        threshold = self.limits(heads) if self.shape else np.float64(self.threshold)
        return RULES[self.kind].opens(signals, threshold) & (np.arange(heads) >= self.earliest - 1)

    def require_heads(self, heads: int) -> None:
        if self.shape and len(self.shape) != heads:
            raise JouleRouteError(f"A shape for {len(self.shape)} heads cannot gate {heads}.")

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != ()}


FULL_DEPTH = Gate("entropy", 0.0)


@dataclass(frozen=True)
class Exits:
    """Where each row left. `head` is (seeds, rows), an index into the outputs' heads."""

    outputs: Outputs
    head: np.ndarray

    def _pick(self, by_head: np.ndarray) -> np.ndarray:
        return np.take_along_axis(by_head, self.head[..., None], -1)[..., 0]

    @property
    def layer(self) -> np.ndarray:
        return self.outputs.layers[self.head]

    @property
    def prediction(self) -> np.ndarray:
        return self._pick(self.outputs.prediction)

    @property
    def correct(self) -> np.ndarray:
        return self.prediction == self.outputs.labels

    @property
    def disagrees(self) -> np.ndarray:
        return self.prediction != self.outputs.prediction[..., -1]

    @property
    def harmful(self) -> np.ndarray:
        return ~self.correct & self.outputs.correct[..., -1]

    @property
    def corrected(self) -> np.ndarray:
        return self.correct & ~self.outputs.correct[..., -1]


def replay(outputs: Outputs, gate: Gate) -> Exits:
    """Route recorded outputs. The last head must answer, however unsure it is."""
    gate.require_heads(len(outputs.layers))
    opens = gate.opens(outputs.prediction, outputs.confidence, outputs.entropy)
    opens[..., -1] = True
    return Exits(outputs, opens.argmax(-1))
