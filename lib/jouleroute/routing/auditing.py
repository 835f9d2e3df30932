"""Does a router's certificate hold on the texts that it now meets?"""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from scipy.stats import binomtest

from jouleroute.errors import JouleRouteError
from jouleroute.routing.certifying import AnyRouter, Certifiable
from jouleroute.routing.guarantee import Guarantee
from jouleroute.text import Text


@dataclass(frozen=True)
class Audit:
    """Of `rows` independent texts, `differed` got another answer than from what it is `against`.

    Each bound on the true share is exact (Clopper-Pearson), one-sided and at 95%. `holds` is None
    where the tolerance lies between them. `protected` has the same figures for each protected
    class, and the verdict is the worst of all.
    """

    verdict: Literal["holds", "refuted", "cannot tell"]
    holds: bool | None
    rows: int
    differed: int
    lower_bound: float
    upper_bound: float
    tolerance: float
    threshold: float
    against: str
    set_aside: int  # blank rows, and all but one of each group of related rows
    saved_threshold: float | None = None
    protected: dict[str, dict[str, Any]] = field(default_factory=dict)


def bounds(differed: int, rows: int) -> tuple[float, float]:
    above, below = (binomtest(differed, rows, alternative=side) for side in ("greater", "less"))
    return float(above.proportion_ci().low), float(below.proportion_ci().high)


def judge(
    router: Certifiable,
    texts: list[Text],
    expected: np.ndarray,
    tolerance: float,
    against: str,
    set_aside: int,
) -> Audit:
    """Route independent texts, and test the share of answers that are not the `expected` ones."""
    answers = router.run(texts, replace(router.gate, threshold=router.threshold))
    changed = answers.probabilities.argmax(1) != expected
    total, protect = (
        _tested(changed, tolerance),
        router.guarantee.protect if router.guarantee else [],
    )
    protected = {router.classes[i]: _tested(changed[expected == i], tolerance) for i in protect}
    verdicts = [one["holds"] for one in (total, *protected.values())]
    total["holds"] = holds = False if False in verdicts else None if None in verdicts else True
    return Audit(
        "cannot tell" if holds is None else "holds" if holds else "refuted",
        **total,
        tolerance=tolerance,
        threshold=router.threshold,
        against=against,
        set_aside=set_aside,
        protected=protected,
    )


def _tested(changed: np.ndarray, tolerance: float) -> dict[str, Any]:
    rows, differed = len(changed), int(changed.sum())
    low, high = bounds(differed, rows) if rows else (0.0, 1.0)
    holds = True if high <= tolerance else False if low > tolerance else None
    return {
        "holds": holds,
        "rows": rows,
        "differed": differed,
        "lower_bound": low,
        "upper_bound": high,
    }


def choose_reference(
    router: AnyRouter, given: AnyRouter | None, held: Guarantee, saving: bool
) -> tuple[AnyRouter, str]:
    """The router to compare with, and its name in the audit."""
    if given:
        if sorted(given.classes) != sorted(router.classes) or given.engine.arithmetic != "float32":
            raise JouleRouteError(
                "The reference must be in float32, and have this router's classes."
            )
        return given, "the given reference"
    if found := router.find_reference():
        return found, f"{held.against} in float32"
    missing = (
        "The certificate is against float32, and the router that this export was made from has "
        "moved or changed. Name it, or a float32 export of it, with --reference"
    )
    if saving:
        raise JouleRouteError(f"{missing}.")
    warnings.warn(f"{missing}. This audit counts only what exiting changes in int8.", stacklevel=3)
    return router, "full depth in int8"
