"""Choosing a threshold: grids derived from the task, and certificates from unlabelled rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from typing import Any

import numpy as np
from scipy.stats import binom

from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate, replay, scale_of
from jouleroute.exits.outputs import Outputs, summarise

RISK = 0.05  # a certificate holds with 95% confidence
CLASS_FACTOR = 4  # no class may have more than this many tolerances of its answers changed
PUBLISHED_THRESHOLDS = (0.05, 0.10, 0.20, 0.35, 0.50, 0.69)


def rescale(two_class_threshold: float, classes: int) -> float:
    """The τ that is the same share of the largest entropy, ln(classes), to two figures."""
    return float(f"{two_class_threshold * math.log2(classes):.2g}")


def grid(kind: str, classes: int, heads: int) -> list[float]:
    """Thresholds from full depth to the earliest exits. They depend on no row."""
    # Even steps suit unsure heads; the geometric ones suit heads that are nearly certain.
    steps = sorted({*np.geomspace(1e-5, 0.1, 41), *np.arange(1, 70) / 100})
    if scale_of(kind) == "entropy":
        return sorted({0.0, *(rescale(step, classes) for step in steps)})
    if scale_of(kind) == "heads":
        return [float(patience) for patience in range(heads, 0, -1)]
    doubts = {float(f"{step / math.log(2) * (1 - 1 / classes):.2g}") for step in steps}
    return [1.01, *(round(1 - doubt, 8) for doubt in sorted(doubts))]


def looseness(kind: str) -> int:
    """1 if a higher threshold lets more inputs leave, and -1 if a lower one does."""
    return 1 if scale_of(kind) == "entropy" else -1


def no_looser(kind: str, thresholds: Sequence[float], limit: float) -> list[float]:
    return [threshold for threshold in thresholds if looseness(kind) * (threshold - limit) <= 0]


def rows_needed(tolerance: float) -> int:
    """The fewest rows that can certify anything, even with no disagreement among them."""
    return math.ceil(math.log(RISK) / math.log1p(-tolerance))


@cache  # a router asks on every call
def allowed_disagreements(rows: int, tolerance: float) -> int:
    """The most disagreements that pass the one-sided binomial test; -1 if none would."""
    if not 0 < tolerance < 1:
        raise JouleRouteError(f"A tolerance is a share between 0 and 1, not {tolerance}.")
    count = int(binom.ppf(RISK, rows, tolerance))  # the least whose chance is RISK or more
    return count - int(binom.cdf(count, rows, tolerance) > RISK)


@dataclass(frozen=True)
class ClassGuard:
    """Asks a certificate to watch each class too. `protect` holds class indices."""

    classes: int
    protect: Sequence[int] = ()


def positions(names: Sequence[str] | None, classes: Sequence[str]) -> list[int]:
    """Where each class that is named to be protected stands among `classes`. Case may differ."""
    found = {name.casefold(): index for index, name in enumerate(classes)}
    found |= {name: index for index, name in enumerate(classes)}
    for name in names or []:
        if name not in found and name.casefold() not in found:
            near = ", ".join(map(repr, get_close_matches(name, classes, n=5, cutoff=0)))
            raise JouleRouteError(f"There is no class {name!r} to protect. The nearest are {near}.")
    return sorted({found[name if name in found else name.casefold()] for name in names or []})


@dataclass(frozen=True)
class Certificate:
    """For each threshold, strictest first, how many of `rows` differed from the reference.

    `least_tolerances` holds, for each threshold, the tolerance under which it gives up a class.
    `protected` holds, by class index, the counts on the rows that the reference gives that class.
    """

    rows: int
    thresholds: list[float]
    disagreements: list[int]
    least_tolerances: list[float] | None = None
    protected: "dict[str, Certificate]" = field(default_factory=dict)

    @classmethod
    def count(
        cls,
        outputs: Outputs,
        kind: str,
        thresholds: Sequence[float],
        reference: np.ndarray | None = None,
        guard: ClassGuard | None = None,
        shape: Sequence[float] = (),
    ) -> "Certificate":
        """Replay the first seed. `reference` replaces its own full-depth predictions."""
        outputs = outputs.seed(0)
        reference = outputs.prediction[0, :, -1] if reference is None else reference
        gates = [Gate(kind, threshold, shape=tuple(shape)) for threshold in thresholds]
        changed = np.array([replay(outputs, gate).prediction[0] != reference for gate in gates])
        return cls.of(gates, changed, reference, guard)

    @classmethod
    def of(
        cls,
        gates: Sequence[Gate],
        changed: np.ndarray,
        reference: np.ndarray,
        guard: ClassGuard | None = None,
    ) -> "Certificate":
        """`changed` is (gates, rows): whether each answer differs from `reference`."""
        counts = cls(len(reference), [gate.threshold for gate in gates], changed.sum(1).tolist())
        if not guard:
            return counts
        protected = {
            str(index): cls.of(gates, changed[:, reference == index], reference[reference == index])
            for index in guard.protect
        }
        least = least_tolerances(gates, changed, reference, guard.classes)
        return replace(counts, least_tolerances=least, protected=protected)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Certificate":
        protected = {index: cls(**one) for index, one in stored.get("protected", {}).items()}
        return replace(cls(**stored), protected=protected)

    def passing(self, tolerance: float) -> list[float]:
        """The thresholds before the first that fails. With 95% confidence, all are in tolerance.

        Stopping at the first failure is what spares a correction for testing many thresholds, and
        for testing protected classes beside the total. Stopping sooner still is always safe.
        """
        failed = np.array(self.disagreements) > allowed_disagreements(self.rows, tolerance)
        failed |= np.array(self.least_tolerances or 0) > tolerance
        ends = [len(one.passing(tolerance)) for one in self.protected.values()]
        return self.thresholds[: min([int(np.append(failed, True).argmax()), *ends])]

    def total_passes(self, tolerance: float) -> bool:
        """Whether the strictest threshold passes when no class is looked at."""
        return self.disagreements[0] <= allowed_disagreements(self.rows, tolerance)

    def threshold(self, tolerance: float) -> float:
        """The loosest certified threshold, or full depth if there is none."""
        return (self.passing(tolerance) or self.thresholds[:1])[-1]

    def shortfall(self, tolerance: float, classes: Sequence[str]) -> str | None:
        """In words, which rows are too few to certify anything, if any are."""
        needed = rows_needed(tolerance)
        held = {"": self} | {
            f" of the class {classes[int(i)]!r}": c for i, c in self.protected.items()
        }
        for which, counts in held.items():
            if counts.rows < needed:
                return (
                    f"a tolerance of {tolerance:g} takes {needed:,} independent rows{which} to "
                    f"certify, and there are {counts.rows:,}"
                )
        return None


def least_tolerances(
    gates: Sequence[Gate], changed: np.ndarray, reference: np.ndarray, classes: int
) -> list[float]:
    """For each gate, strictest first, the tolerance that it takes for no class to be given up.

    A rare class has too few rows for a test, so these are rules of thumb that promise nothing.
    """
    rows = np.bincount(reference, minlength=classes)
    counts = np.array([np.bincount(reference[row], minlength=classes) for row in changed])
    counts, shares = counts[:, rows > 0], counts[:, rows > 0] / rows[rows > 0]
    # What exiting changes must be in tolerance with every class counting the same.
    mean = (shares - shares[0]).mean(1)
    # Among many classes that mean hides one. A single changed answer says too little, though.
    worst = (shares * (counts > 1)).max(1) / CLASS_FACTOR
    # With one class on 99% of the rows, a head can look sure without reading the text.
    heads = len(gates[0].shape) or 2  # at least two, for a gate that compares them
    prior = summarise(np.log([rows + 1.0] * heads))
    blind = np.array([scale_of(g.kind) != "heads" and g.opens(*prior).any() for g in gates])
    return np.maximum(np.maximum(mean, worst), blind).round(6).tolist()
