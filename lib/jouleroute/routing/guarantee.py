"""What a router promises: which thresholds are certified, for which arithmetic, against what."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jouleroute.backbones.sources import ModelSpec
from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import ErrorBound
from jouleroute.exits.gates import Gate
from jouleroute.exits.losses import RISK
from jouleroute.exits.selection import Certificate, Promise, looseness

if TYPE_CHECKING:
    from jouleroute.backbones.loading import Model


@dataclass(frozen=True)
class Original:
    """The classifier that a trained router stands in for. Its classes are in the router's order."""

    spec: ModelSpec
    fingerprint: str

    @classmethod
    def of(cls, model: "Model") -> "Original":
        if not model.source.classes:
            raise JouleRouteError(
                f"{model.source.spec.name} has no classifier to be compared with."
            )
        return cls(model.source.spec, model.fingerprint)


@dataclass(frozen=True)
class Traffic:
    """What the certifying rows got: each class's share of the answers, and the mean layers."""

    shares: list[float]  # in the order of the router's classes
    layers: float | None  # None where the gate has changed since

    @classmethod
    def of(cls, predictions: np.ndarray, layers: np.ndarray, classes: int) -> "Traffic":
        """`predictions` and `layers` are (rows,), and `classes` is how many there are."""
        shares = np.bincount(predictions, minlength=classes) / len(predictions)
        return cls(shares.round(6).tolist(), round(float(layers.mean()), 6))


@dataclass(frozen=True)
class Guarantee:
    """What is certified: by arithmetic, the counts behind it and the threshold to use.

    The counts are of answers that differ from `original`'s or, with `other_router`, from those of
    the router in the subfolder `reference` at full depth. With neither, they are against the
    router's own full depth. Each is run in float32. `errors` are against labels instead, and
    hold whatever the gate and the reference are.
    """

    tolerance: float | None
    certificates: dict[str, Certificate] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    original: Original | None = None
    other_router: bool = False
    protect: list[int] = field(default_factory=list)  # classes in which the tolerance holds too
    errors: dict[str, ErrorBound] = field(default_factory=dict)  # by arithmetic
    traffic: Traffic | None = None
    max_loss: float | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Guarantee":
        counts = {name: Certificate.from_json(c) for name, c in stored["certificates"].items()}
        if original := stored.get("original"):
            original = Original(ModelSpec.from_json(original["spec"]), original["fingerprint"])
        errors = {name: ErrorBound(**one) for name, one in stored.get("errors", {}).items()}
        traffic = Traffic(**stored["traffic"]) if stored.get("traffic") else None
        held = replace(cls(**stored), certificates=counts, original=original)
        return replace(held, errors=errors, traffic=traffic)

    @property
    def promise(self) -> Promise:
        return Promise(self.tolerance, self.max_loss)

    def promising(self, promise: Promise) -> "Guarantee":
        return replace(self, tolerance=promise.tolerance, max_loss=promise.max_loss)

    @property
    def own_reference(self) -> bool:
        return not (self.original or self.other_router)

    @property
    def against(self) -> str:
        if self.other_router:
            return "the reference model at full depth"
        return "the original model" if self.original else "full depth"

    def covers(self, gate: Gate, arithmetic: str, promise: Promise | None = None) -> bool:
        """Whether this gate is certified: for the guarantee's own promise, unless one is given."""
        if (certificate := self.certificates.get(arithmetic)) is None:
            return False
        covered = certificate.passing(*promise or self.promise)
        if arithmetic == "float32" and self.own_reference:  # full depth is the reference itself
            covered = covered or certificate.thresholds[:1]
        return bool(covered) and looseness(gate.kind) * (gate.threshold - covered[-1]) <= 0

    def summary(
        self, gate: Gate, arithmetic: str, max_error: float | None = None
    ) -> dict[str, Any] | None:
        """The certificate of this gate in plain figures, or None if it is not certified."""
        if max_error:
            return self.errors[arithmetic].summary(max_error)
        if not self.covers(gate, arithmetic):
            return None
        counts, sign = self.certificates[arithmetic], looseness(gate.kind)
        # A threshold between two that were counted is given the looser one's count.
        step = next(i for i, t in enumerate(counts.thresholds) if sign * (t - gate.threshold) >= 0)
        figures = {
            "against": f"{self.against} in float32",
            "tolerance": self.tolerance,
            "max_loss": self.max_loss,
            "confidence": 1 - RISK,
            "rows": counts.rows,
            "differed": counts.disagreements[step],
        }
        losses = counts.deciding_losses(self.promise)
        if not losses:
            return figures
        on_labels = {"lost": losses.lost[step], "gained": losses.gained[step]}
        return figures | {"labelled_rows": losses.rows, **on_labels}
