"""Does a router's certificate hold on the texts that it now meets, and how well does it do?"""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.stats import binomtest

from jouleroute.errors import JouleRouteError
from jouleroute.exits.losses import loss_bounds
from jouleroute.exits.selection import Losses, Promise, labels_decide
from jouleroute.exits.stats import wilson
from jouleroute.routing.certifying import AnyRouter, Certifiable, Sample
from jouleroute.routing.guarantee import Guarantee, Traffic

Verdict = Literal["holds", "refuted", "cannot tell"]
_VERDICTS: dict[bool | None, tuple[Verdict, str]] = {
    True: ("holds", "With 95% confidence, at most"),
    False: ("refuted", "With 95% confidence, more than"),
    None: ("cannot tell", "These rows cannot tell whether more than"),
}


@dataclass(frozen=True)
class Audit:
    """Of `rows` independent texts, `differed` got another answer than from what it is `against`.

    Each bound on the true share is exact (Clopper-Pearson), one-sided and at 95%. `holds` is None
    where the tolerance lies between them. `protected` has the same figures for each protected
    class, and the verdict is the worst of all. docs/deploying.md describes the rest.
    """

    verdict: Verdict
    meaning: str
    holds: bool | None
    rows: int
    differed: int
    lower_bound: float
    upper_bound: float
    tolerance: float
    threshold: float
    against: str
    set_aside: int
    mean_layers: dict[str, float | None]
    shares: dict[str, dict[str, float | None]]
    loss: dict[str, Any] | None = None  # the test of a maximum loss, on the labelled rows
    answered: dict[str, float] | None = None
    saved_threshold: float | None = None
    before: dict[str, Any] | None = None  # with `save`, the verdict on the router as it was
    protected: dict[str, dict[str, Any]] = field(default_factory=dict)
    labelled_rows: int = 0
    accuracy: float | None = None
    accuracy_low: float | None = None
    accuracy_high: float | None = None
    classes: dict[str, dict[str, float | None]] = field(default_factory=dict)
    unseen_labels: dict[str, int] = field(default_factory=dict)


def bounds(differed: int, rows: int) -> tuple[float, float]:
    above, below = (binomtest(differed, rows, alternative=side) for side in ("greater", "less"))
    return float(above.proportion_ci().low), float(below.proportion_ci().high)


def judge(
    router: Certifiable, sample: Sample, expected: np.ndarray, promise: Promise, against: str
) -> Audit:
    """Route the texts, and test the promise against the `expected` answers."""
    held = router.guarantee or Guarantee(None)
    gate = router.gate.at(router.threshold)
    probabilities, layers = router.run(sample.texts, gate)
    given = scored = probabilities.argmax(1)
    if sample.labelled != sample.texts:
        scored = router.run(sample.labelled, gate)[0].argmax(1)
    changed = given != expected
    loss = _tested_loss(given, expected, sample.own_labels, promise)
    # With no labels, a promise on accuracy can only be watched through the changed answers.
    drifting = not (loss or promise.tolerance)
    tolerance = promise.tolerance or _changes_certified(router, promise)
    total = _tested(changed, tolerance)
    protected = {
        router.classes[i]: _tested(changed[expected == i], promise.least) for i in held.protect
    }

    claims = []
    if loss:
        claims.append((loss["holds"], f"{100 * loss['max_loss']:g} points of accuracy are lost"))
    if promise.tolerance or drifting:
        claims.append((total["holds"], f"{100 * tolerance:.3g}% of its answers differ"))
    claims += [
        (one["holds"], f"{100 * promise.least:g}% of the answers of the class {name!r} differ")
        for name, one in protected.items()
    ]
    total["holds"], claim = min(claims, key=lambda claim: [False, None, True].index(claim[0]))
    verdict, opening = _VERDICTS[total["holds"]]
    meaning = f"{opening} {claim}, against {against}."
    if drifting:
        meaning += (
            " This is a check for drift: that share is the most that the certifying rows allowed. "
            "Testing the accuracy itself takes labels."
        )
    elif not loss:
        remedy = "see accuracy" if len(sample.labelled) else "that takes labels"
        meaning += f" This is about agreement, and not whether the answers are right: {remedy}."
    return Audit(
        verdict,
        meaning,
        **total,
        tolerance=tolerance,
        threshold=router.threshold,
        against=against,
        set_aside=sample.set_aside,
        loss=loss,
        protected=protected,
        **_traffic(router.classes, given, layers, held.traffic),
        **_scores(router.classes, scored, sample),
    )


def _tested_loss(
    given: np.ndarray, expected: np.ndarray, labels: np.ndarray, promise: Promise
) -> dict[str, Any] | None:
    """The test of a maximum loss, if one is promised and enough of the rows have labels."""
    losses = Losses.of(given[None], expected, labels)
    if not (promise.max_loss and losses):
        return None
    if losses.rows < len(labels) and not labels_decide(losses.rows, len(labels), promise.max_loss):
        return None
    counts = {"rows": losses.rows, "lost": losses.lost[0], "gained": losses.gained[0]}
    low, high = loss_bounds(**counts, max_loss=promise.max_loss)
    holds = True if high <= promise.max_loss else False if low > promise.max_loss else None
    figures = {"lower_bound": low, "upper_bound": high, "max_loss": promise.max_loss}
    return {"holds": holds, **counts, **figures}


def _changes_certified(router: Certifiable, promise: Promise) -> float:
    """The most changed answers that the certifying rows allow, or the promise's own share."""
    gate = router.gate.at(router.threshold)
    then = router.guarantee and router.guarantee.summary(gate, router.engine.arithmetic)
    return max(promise.least, bounds(then["differed"], then["rows"])[1] if then else 0)


def judge_errors(router: Certifiable, sample: Sample, max_error: float) -> Audit:
    """Route the texts, abstaining, and test the share of the labelled answers that are wrong."""
    gate = router.gate_for(max_error=max_error)
    (probabilities, layers), answered = router.joined(sample.texts, gate, abstains=True)
    given = np.where(answered, probabilities.argmax(1), -1)
    scored = given
    if sample.labelled != sample.texts:
        (shares, _), sure = router.joined(sample.labelled, gate, abstains=True)
        scored = np.where(sure, shares.argmax(1), -1)
    total = _tested((scored != sample.labels)[scored >= 0], max_error)
    verdict, opening = _VERDICTS[total["holds"]]
    remedy = "" if len(sample.labelled) else " That takes labels."
    assert router.guarantee
    then = router.guarantee.errors[router.engine.arithmetic].summary(max_error)
    return Audit(
        verdict,
        f"{opening} {100 * max_error:g}% of the answers that it gives are wrong.{remedy}",
        **total,
        tolerance=max_error,
        threshold=gate.threshold,
        against="the labels",
        set_aside=sample.set_aside,
        answered={"now": float(answered.mean()), "certified": then["answered"] / then["rows"]},
        **_traffic(router.classes, given, layers, None),
        **_scores(router.classes, scored, sample),
    )


def _traffic(
    classes: list[str], given: np.ndarray, layers: np.ndarray, then: Traffic | None
) -> dict[str, Any]:
    """Each answer's share and the mean layers, beside those of the certifying rows if known."""
    shares = {
        name: {"now": round(float((given == i).mean()), 6), "certified": then and then.shares[i]}
        for i, name in enumerate(classes)
    }
    mean = {"now": round(float(layers.mean()), 6), "certified": then and then.layers}
    return {"shares": shares, "mean_layers": mean}


def _scores(classes: list[str], given: np.ndarray, sample: Sample) -> dict[str, Any]:
    """Against the labels. A text with no answer, -1, counts in recall and in nothing else."""
    labels = sample.labels
    if not len(labels):
        return {}

    def share(marks: np.ndarray) -> float | None:
        return float(marks.mean()) if len(marks) else None

    right = given == labels
    answers = right[given >= 0]
    low, high = map(float, wilson(answers.sum(), len(answers))) if len(answers) else (None, None)
    by_class = {
        name: {"rows": int((labels == i).sum())}
        | {"precision": share(right[given == i]), "recall": share(right[labels == i])}
        for i, name in enumerate(classes)
    }
    unseen = enumerate(sample.unseen, len(classes))
    return {
        "labelled_rows": len(labels),
        "accuracy": share(answers),
        "accuracy_low": low,
        "accuracy_high": high,
        "classes": by_class,
        "unseen_labels": {name: int((labels == i).sum()) for i, name in unseen},
    }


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
    router: AnyRouter, given: AnyRouter | None, held: Guarantee
) -> tuple[AnyRouter, str]:
    """The router to compare with, and its name in the audit."""
    if given:
        if given.guarantee and given.guarantee.other_router:  # it stands in for its own reference
            given = given.find_reference() or given
        if sorted(given.classes) != sorted(router.classes) or given.engine.arithmetic != "float32":
            raise JouleRouteError(
                "The reference must be in float32, and have this router's classes."
            )
        return given, "the given reference"
    if found := router.find_reference():
        return found, f"{held.against} in float32"
    raise JouleRouteError(
        "The certificate is against the model in float32, and the router that this export was made "
        "from has moved or changed. Name it, or a float32 export of it, with --reference."
    )
