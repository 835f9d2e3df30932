"""Does a router's certificate hold on the texts that it now meets?"""

import warnings
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.stats import binomtest

from jouleroute.errors import JouleRouteError
from jouleroute.exporting import export_folder
from jouleroute.routing import certifying, saved
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.router import Router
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


def audit(
    router: Router,
    texts: Iterable[Text],
    save: str | Path | None,
    tolerance: float | None,
    reference: Router | None,
    groups: Iterable[Any] | None = None,
) -> Audit:
    guarantee = router.guarantee
    if tolerance is None:
        tolerance = guarantee.tolerance if guarantee else certifying.DEFAULT_TOLERANCE
    if not 0 < tolerance < 1:
        raise JouleRouteError(f"A tolerance is a share between 0 and 1, not {tolerance}.")
    if save is not None:
        save = Path(save).expanduser()
        kinds = export_folder.FILES if router.exported else [saved.ROUTER, saved.HEADS]
        saved.require_room(save, kinds[0], kinds)
    given = list(router._cleaned(texts))
    kept = certifying.distinct(router, given, groups)
    reference, against = _reference(router, reference, saving=save is not None)
    expected = certifying.at_full_depth(reference, kept, router.classes)
    answers = router._answers(kept, replace(router.gate, threshold=router.threshold))
    changed = answers.probabilities.argmax(1) != expected
    total, protect = _tested(changed, tolerance), guarantee.protect if guarantee else []
    protected = {router.classes[i]: _tested(changed[expected == i], tolerance) for i in protect}
    verdicts = [one["holds"] for one in (total, *protected.values())]
    total["holds"] = holds = False if False in verdicts else None if None in verdicts else True
    result = Audit(
        "cannot tell" if holds is None else "holds" if holds else "refuted",
        **total,
        tolerance=tolerance,
        threshold=router.threshold,
        against=against,
        set_aside=len(given) - len(kept),
        protected=protected,
    )
    if save is None:
        return result
    renewed = copy(router)
    renewed.guarantee, renewed.gate = certifying.certify(router, kept, expected, tolerance, True)
    renewed.threshold, renewed._reference = renewed.gate.threshold, reference
    if router.exported:
        export_folder.write_again(renewed, save)
    else:
        renewed.save(save)
    return replace(result, saved_threshold=renewed.threshold)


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


def _reference(router: Router, given: Router | None, saving: bool) -> tuple[Router, str]:
    if given and (
        sorted(given.classes) != sorted(router.classes) or given.engine.arithmetic != "float32"
    ):
        raise JouleRouteError("The reference must be in float32, and have this router's classes.")
    if found := given or certifying.reference_for(router):
        held = router.guarantee or Guarantee(certifying.DEFAULT_TOLERANCE)
        against = replace(held, other_router=certifying.is_rival(router)).against
        return found, "the given reference" if given else f"{against} in float32"
    missing = (
        "The certificate is against float32, and the router that this export was made from has "
        "moved or changed. Name it, or a float32 export of it, with --reference"
    )
    if saving:
        raise JouleRouteError(f"{missing}.")
    warnings.warn(f"{missing}. This audit counts only what exiting changes in int8.", stacklevel=4)
    return router, "full depth in int8"
