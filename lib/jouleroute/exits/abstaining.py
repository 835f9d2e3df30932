"""Answering only when sure: a confidence threshold, and the labelled counts that bound its error.

A text stops at the first head that reaches the threshold, and gets no answer if none does.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import RISK, allowed_disagreements, rows_needed

FIRST_SHARE = 0.3  # of the rows: a stricter threshold answers too few of them to pass its test
_DOUBTS = {float(f"{d:.2g}") for d in (*np.geomspace(1e-6, 0.1, 51), *np.arange(1, 101) / 100)}
# Strictest first. Each is a float32, as a graph's threshold is, so every engine breaks a tie alike.
GATES = [Gate("confidence", float(np.float32(1 - doubt))) for doubt in sorted(_DOUBTS)]


def kept_for_errors(labels: np.ndarray) -> np.ndarray:
    """Marks every second certifying row, if it has a label. Those rows bound a router's error."""
    return (np.arange(len(labels)) % 2 == 1) & (labels >= 0)


def reaches(confidence: np.ndarray, gate: Gate) -> np.ndarray:
    """Whether the head that a text stopped at was sure enough to answer."""
    return confidence.astype("f4") >= np.float32(gate.threshold)


def require_share(max_error: float) -> None:
    if not 0 < max_error < 1:
        raise JouleRouteError(f"A maximum error is a share between 0 and 1, not {max_error}.")


@dataclass(frozen=True)
class ErrorBound:
    """For each threshold, strictest first: how many of `rows` were answered, and how many wrongly.

    The rows are labelled and independent, and their labels chose nothing about the router.
    """

    rows: int
    thresholds: list[float]
    answered: list[int]
    wrong: list[int]

    @classmethod
    def count(cls, outputs: Outputs, readable: np.ndarray | None = None) -> "ErrorBound":
        """Replay the first seed's labelled rows. One that is not `readable` is never answered."""
        answered, wrong, _ = _replayed(outputs, readable)
        return cls.of(answered, wrong)

    @classmethod
    def of(cls, answered: np.ndarray, wrong: np.ndarray) -> "ErrorBound":
        """Both are (`GATES`, rows): whether a row is answered, and whether its guess is wrong."""
        counts = (marks.sum(1).tolist() for marks in (answered, answered & wrong))
        return cls(answered.shape[1], [gate.threshold for gate in GATES], *counts)

    def steps(self, max_error: float) -> list[int]:
        """The positions of the thresholds to test, in order. They depend on no label.

        One is tested only if it may make more errors than the last, or else is the loosest. Any
        other could end the walk on an error that the next would allow.
        """
        require_share(max_error)
        allowed = np.array([allowed_disagreements(rows, max_error) for rows in self.answered])
        tested = np.diff(allowed, prepend=-1) > 0
        tested &= np.array(self.answered) >= FIRST_SHARE * self.answered[-1]
        tested[-1] = allowed[-1] >= 0
        return np.flatnonzero(tested).tolist()

    def threshold(self, max_error: float) -> float | None:
        """The loosest threshold before the first that fails its exact binomial test, if any.

        With 95% confidence, at most `max_error` of the answers that it gives are wrong.
        """
        passed = None
        for step in self.steps(max_error):
            if self.wrong[step] > allowed_disagreements(self.answered[step], max_error):
                break
            passed = self.thresholds[step]
        return passed

    def gate(self, max_error: float) -> Gate:
        """The gate at `threshold`, or an error that says why there is none."""
        if (threshold := self.threshold(max_error)) is not None:
            return Gate("confidence", threshold)
        if not (steps := self.steps(max_error)):
            cause = (
                f"it takes {rows_needed(max_error):,} independent labelled rows that are all "
                f"answered rightly, and there are {self.answered[-1]:,} to answer"
            )
        else:
            answered, wrong = self.answered[steps[0]], self.wrong[steps[0]]
            cause = (
                f"of the {answered:,} surest of {self.rows:,} labelled rows, {wrong:,} were "
                f"wrong, and the test allows {allowed_disagreements(answered, max_error):,}"
            )
        raise JouleRouteError(
            f"A maximum error of {max_error:g} cannot be certified: {cause}. Allow more error, or "
            "count on more labelled texts (audit FILE --label-column COLUMN --save FOLDER)."
        )

    def summary(self, max_error: float) -> dict[str, Any]:
        """The bound at `max_error` in plain figures."""
        step = self.thresholds.index(self.gate(max_error).threshold)
        return {
            "max_error": max_error,
            "confidence": 1 - RISK,
            "rows": self.rows,
            "answered": self.answered[step],
            "wrong": self.wrong[step],
        }


def curve(outputs: Outputs, readable: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Columns along `GATES`: the share `answered`, the `error` among those, and mean `layers`.

    It replays the first seed's labelled rows. The error is NaN where none is answered.
    """
    answered, wrong, layers = _replayed(outputs, readable)
    with np.errstate(invalid="ignore"):
        error = (answered & wrong).sum(1) / answered.sum(1)
    thresholds = np.array([gate.threshold for gate in GATES])
    return {
        "threshold": thresholds,
        "answered": answered.mean(1),
        "error": error,
        "layers": layers.mean(1),
    }


def _replayed(outputs: Outputs, readable: np.ndarray | None) -> list[np.ndarray]:
    """As (`GATES`, labelled rows): whether each is answered, whether it is wrong, and its layer."""
    outputs, labelled = outputs.seed(0), outputs.labels >= 0
    surest = outputs.confidence[0].max(-1)
    found = []
    for gate in GATES:
        exits = replay(outputs, gate)
        answered = reaches(surest, gate) & (True if readable is None else readable)
        found.append((answered, ~exits.correct[0], exits.layer[0]))
    return [np.array(part)[:, labelled] for part in zip(*found)]
