"""A figure with its interval, and the one rule that turns it into yes, no or cannot tell."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jouleroute.exits import stats
from jouleroute.report import display as show

Verdict = Literal["yes", "no", "cannot tell"]
Form = Callable[[float], str]


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. Where there is no interval, the ends are NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan
    form: Form = show.percent

    @classmethod
    def of(cls, row: Any, name: str, form: Form = show.percent) -> "Estimate":
        """From a table's `name`, `name_low` and `name_high`."""
        ends = (getattr(row, f"{name}_{end}", math.nan) for end in ("low", "high"))
        return cls(getattr(row, name), next(ends), next(ends), form)

    def through(self, function: Callable[[float], float], form: Form) -> "Estimate":
        """The same estimate on another scale, by a function that only rises or only falls."""
        low, high = sorted((function(self.low), function(self.high)))
        return Estimate(function(self.value), low, high, form)

    def within(self, least: float = -math.inf, most: float = math.inf) -> Verdict:
        """Yes if the whole interval is strictly between the limits, and no if none of it is."""
        if least < self.low and self.high < most:
            return "yes"
        return "no" if self.high <= least or most <= self.low else "cannot tell"

    @property
    def bare(self) -> str:
        return self.form(self.value)

    @property
    def brackets(self) -> str:
        return str(self).removeprefix(self.bare).strip()

    def __str__(self) -> str:
        return show.interval(self.value, self.low, self.high, self.form)


@dataclass(frozen=True)
class Finding:
    """A verdict, the figure that it rests on, and whatever else its wording must name."""

    verdict: Verdict
    figure: Estimate
    about: Any = None

    def say(self, yes: str, no: str, cannot_tell: str) -> str:
        """A template has to bring words for all three verdicts."""
        return {"yes": yes, "no": no, "cannot tell": cannot_tell}[self.verdict]


def above(figure: Estimate, least: float, about: Any = None) -> Finding:
    return Finding(figure.within(least=least), figure, about)


def below(figure: Estimate, most: float, about: Any = None) -> Finding:
    return Finding(figure.within(most=most), figure, about)


def paired_change(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """Our accuracy less theirs, from whether each was right on each of the same rows."""
    differences = ours.astype(int) - theirs
    return Estimate(differences.mean(), *stats.paired_interval(differences), show.points)
