"""Choosing a threshold: grids derived from the task, and the certificates that keep a promise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binom

from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate, replay, scale_of
from jouleroute.exits.losses import RISK, loses_at_most
from jouleroute.exits.outputs import Outputs, summarise

USUAL_SHARE = 0.02  # of answers that may change, or of accuracy that may be lost
CLASS_FACTOR = 4  # no class may have more than this many tolerances of its answers changed
RECALL_FACTOR = 12.5  # nor lose more than this many maximum losses of its recall: a quarter at 2%
PUBLISHED_THRESHOLDS = (0.05, 0.10, 0.20, 0.35, 0.50, 0.69)


class Promise(NamedTuple):
    """What holds with 95% confidence against a reference. Where both are given, both hold."""

    tolerance: float | None = None  # at most this share of the answers changes
    max_loss: float | None = None  # at most this much accuracy is lost

    @classmethod
    def checked(cls, tolerance: float | None, max_loss: float | None) -> "Promise | None":
        """What was asked for, or None if nothing was."""
        for name, share in (("tolerance", tolerance), ("maximum loss", max_loss)):
            if share is not None and not 0 < share < 1:
                raise JouleRouteError(f"A {name} is a share between 0 and 1, not {share}.")
        shares = [share and float(share) for share in (tolerance, max_loss)]
        return cls(*shares) if any(shares) else None

    @property
    def least(self) -> float:
        """A share of changed answers that would keep it, since only a change can lose accuracy."""
        return min(filter(None, self))

    def likely_changes(self, labelled: int, rows: int) -> float:
        """About the share of answers that a router changes once these certifying rows pass it.

        It is a guess, which only shapes gates. A seventh of the changes is taken as a net loss.
        """
        if not (self.max_loss and labels_decide(labelled, rows, self.max_loss)):
            return 0.6 * self.least
        changes = np.linspace(0, self.tolerance or 0.3, 301)
        bounds = changes / 7 + 1.645 * np.sqrt(changes / labelled)
        return min(changes[bounds <= self.max_loss].max(), 0.6 * (self.tolerance or 1))

    def times(self, factor: float) -> "Promise":
        return Promise(*(share and share * factor for share in self))

    def in_words(self) -> str:
        """What is promised of "it", as part of a sentence."""
        parts = []
        if self.max_loss:
            points = f"{100 * self.max_loss:g} point{'s' * (self.max_loss != 0.01)}"
            parts.append(f"it loses at most {points} of accuracy")
        if self.tolerance:
            parts.append(f"at most {100 * self.tolerance:g}% of its answers differ")
        return " and ".join(parts)

    def __str__(self) -> str:
        named = zip(("a tolerance", "a maximum loss"), self)
        return " and ".join(f"{name} of {share:g}" for name, share in named if share)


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


def labels_decide(labelled: int, rows: int, max_loss: float) -> bool:
    """Whether a loss is tested on the labelled rows, or through the changed answers of all `rows`.

    Labels allow several times as many changes, once there are enough of them. Only counts enter
    here, so this choice cannot flatter the test.
    """
    needed = rows_needed(max_loss)
    return labelled >= 2 * needed or (labelled >= needed and 2 * labelled >= rows)


@dataclass(frozen=True)
class Losses:
    """For each threshold, the labelled `rows` that were `lost` or `gained` against the reference.

    `least` holds, for each threshold, the maximum loss under which it gives up a class.
    """

    rows: int
    lost: list[int]
    gained: list[int]
    least: list[float]

    @classmethod
    def of(cls, answers: np.ndarray, reference: np.ndarray, labels: np.ndarray) -> "Losses | None":
        """`answers` is (thresholds, rows). A row with no label has -1, and is left out."""
        known = labels >= 0
        if not known.any():
            return None
        labels = labels[known]
        net = (reference[known] == labels).astype(int) - (answers[:, known] == labels)
        rows = np.bincount(labels)
        by_class = np.array([np.bincount(labels, one) for one in net])[:, rows > 0]
        recall_lost = by_class / rows[rows > 0]
        # Accuracy alone would give up rare classes, so the mean recall must keep the promise too.
        # Among many classes that mean hides one, but a couple of lost answers say too little.
        worst = (recall_lost * (by_class > 2)).max(1) / RECALL_FACTOR
        least = np.maximum(recall_lost.mean(1), worst).round(6)
        lost, gained = (net > 0).sum(1), (net < 0).sum(1)
        return cls(len(labels), lost.tolist(), gained.tolist(), least.tolist())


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
    # For a maximum loss: the counts on the labelled rows, and with every change taken as a loss.
    losses: Losses | None = None
    worst_case: Losses | None = None

    @classmethod
    def count(
        cls,
        outputs: Outputs,
        kind: str,
        thresholds: Sequence[float],
        reference: np.ndarray | None = None,
        guard: ClassGuard | None = None,
        shape: Sequence[float] = (),
        labelled: bool = False,
    ) -> "Certificate":
        """Replay the first seed. `reference` replaces its own full-depth predictions."""
        outputs = outputs.seed(0)
        reference = outputs.prediction[0, :, -1] if reference is None else reference
        gates = [Gate(kind, threshold, shape=tuple(shape)) for threshold in thresholds]
        answers = np.array([replay(outputs, gate).prediction[0] for gate in gates])
        return cls.of(gates, answers, reference, guard, outputs.labels if labelled else None)

    @classmethod
    def of(
        cls,
        gates: Sequence[Gate],
        answers: np.ndarray,
        reference: np.ndarray,
        guard: ClassGuard | None = None,
        labels: np.ndarray | None = None,
    ) -> "Certificate":
        """`answers` is (gates, rows), and `reference` and `labels` are (rows,)."""
        changed = answers != reference
        thresholds = [gate.threshold for gate in gates]
        counts = cls(len(reference), thresholds, changed.sum(1).tolist())
        if labels is not None:
            counts = replace(counts, losses=Losses.of(answers, reference, labels))
            counts = replace(counts, worst_case=Losses.of(answers, reference, reference))
        if not guard:
            return counts
        protected = {
            str(index): cls.of(gates, answers[:, reference == index], reference[reference == index])
            for index in guard.protect
        }
        least = least_tolerances(gates, changed, reference, guard.classes)
        return replace(counts, least_tolerances=least, protected=protected)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Certificate":
        protected = {index: cls(**one) for index, one in stored.get("protected", {}).items()}
        losses: Any = {k: Losses(**stored[k]) for k in ("losses", "worst_case") if stored.get(k)}
        return replace(cls(**stored), protected=protected, **losses)

    def passing(self, tolerance: float | None, max_loss: float | None = None) -> list[float]:
        """The thresholds before the first that fails. With 95% confidence, all keep the promise.

        Stopping at the first failure is what spares a correction for testing many thresholds, and
        for testing protected classes beside the total. Stopping sooner still is always safe.
        """
        promise = Promise(tolerance, max_loss)
        passes = self.tests_pass(promise) & self.classes_kept(promise)
        return self.thresholds[: np.append(passes, False).argmin()]

    def tests_pass(self, promise: Promise) -> np.ndarray:
        """For each threshold by itself, whether it passes every test that the promise takes."""
        passes = np.ones(len(self.thresholds), bool)
        if share := self.changes_allowed(promise):
            passes &= np.array(self.disagreements) <= allowed_disagreements(self.rows, share)
        if losses := self.deciding_losses(promise):
            passes &= loses_at_most(losses.lost, losses.gained, losses.rows, promise.max_loss)
        for within_class in self.protected.values():
            passes &= within_class.tests_pass(Promise(promise.least))
        return passes

    def classes_kept(self, promise: Promise) -> np.ndarray:
        """For each threshold, whether the rules of thumb find no class that it gives up."""
        kept = np.ones(len(self.thresholds), bool)
        if not self.least_tolerances:
            return kept
        least = np.array(self.least_tolerances)
        losses = self.deciding_losses(promise) or self.worst_case
        if promise.max_loss and losses:
            kept &= np.array(losses.least) <= promise.max_loss
            kept &= least < 1  # or a head could leave without reading the text
        if promise.tolerance or not losses:
            kept &= least <= (promise.tolerance if losses else promise.least)
        return kept

    def deciding_losses(self, promise: Promise) -> Losses | None:
        """The counts on labelled rows, if those are what tests this promise's maximum loss."""
        if not (self.losses and promise.max_loss):
            return None
        return self.losses if labels_decide(self.losses.rows, self.rows, promise.max_loss) else None

    def changes_allowed(self, promise: Promise) -> float | None:
        """The share of answers that may change, or None where labels alone test the promise."""
        return promise.tolerance if self.deciding_losses(promise) else promise.least

    def threshold(self, tolerance: float | None, max_loss: float | None = None) -> float:
        """The loosest certified threshold, or full depth if there is none."""
        return (self.passing(tolerance, max_loss) or self.thresholds[:1])[-1]

    def shortfall(self, promise: Promise, classes: Sequence[str]) -> str | None:
        """In words, which rows are too few to certify anything, if any are."""
        needed = rows_needed(promise.least)
        held = {"": self}
        held |= {f" of the class {classes[int(i)]!r}": one for i, one in self.protected.items()}
        for which, counts in held.items():
            if counts.rows < needed:
                return (
                    f"{promise} takes {needed:,} independent rows{which} to certify, and there "
                    f"are {counts.rows:,}"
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

    def leaves_blindly(gate: Gate) -> bool:
        """With one class on 99% of the rows, a head can look sure without reading the text."""
        heads = len(gate.shape) or 2  # at least two, for a gate that compares them
        prior = summarise(np.log([rows + 1.0] * heads))
        return scale_of(gate.kind) != "heads" and bool(gate.opens(*prior).any())

    blind = np.array([*map(leaves_blindly, gates)])
    return np.maximum(np.maximum(mean, worst), blind).round(6).tolist()
