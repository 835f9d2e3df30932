"""Certify a router as it really runs, by routing texts and comparing with a reference."""

import warnings
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from scipy.special import entr
from tqdm import tqdm

from jouleroute.data.splitting import groups_of, one_of_each
from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import ErrorBound
from jouleroute.exits.gates import Gate
from jouleroute.exits.selection import Certificate, ClassGuard, grid, no_looser
from jouleroute.routing.engine import Answers, Engine, ExportEngine
from jouleroute.routing.guarantee import Guarantee
from jouleroute.text import Text

DEFAULT_TOLERANCE = 0.02
_ROUNDING = 1e-6  # between a gate's own figure and one made from the probabilities that it gave


class Certifiable(Protocol):
    """What certifying, auditing and exporting need of a `Router`, which calls all three."""

    engine: Engine
    classes: list[str]
    gate: Gate
    threshold: float
    guarantee: Guarantee | None
    pairs: bool | None
    columns: dict[str, Any] | None
    max_error: float | None
    reference: Any

    def cleaned(self, texts: Iterable[Text]) -> Iterator[Text]: ...
    def run(self, texts: Iterable[Text], gate: Gate) -> Answers: ...
    def find_reference(self) -> Self | None: ...


AnyRouter = TypeVar("AnyRouter", bound=Certifiable)


def tolerance_for(guarantee: Guarantee | None, asked: float | None) -> float:
    """The tolerance that was asked for, or else the guarantee's, or else the default."""
    if asked is None:
        return guarantee.tolerance if guarantee else DEFAULT_TOLERANCE
    if not 0 < asked < 1:
        raise JouleRouteError(f"A tolerance is a share between 0 and 1, not {asked}.")
    return asked


def refuse_beside_max_error(router: Certifiable, *options: float | None) -> None:
    """Refuse a threshold, a tolerance or a battery level, which are all of the other gate."""
    if any(option is not None for option in options):
        which = "This export abstains, and its" if router.max_error else "A"
        raise JouleRouteError(
            f"{which} maximum error sets the threshold, so give no threshold, tolerance or battery."
        )


def error_bound(router: Certifiable) -> ErrorBound:
    """The counts that let it abstain in its arithmetic, or an error that says how to get them."""
    arithmetic = router.engine.arithmetic
    if isinstance(router.engine, ExportEngine) and not router.max_error:
        raise JouleRouteError(
            "This export cannot abstain. Make one that can, from its router: "
            "jouleroute export ROUTER FOLDER --max-error SHARE."
        )
    if not (bound := router.guarantee and router.guarantee.errors.get(arithmetic)):
        raise JouleRouteError(
            f"This router holds no counts of its errors in {arithmetic}. Count them on labelled "
            "texts that it was not trained on: jouleroute audit ROUTER FILE --label-column COLUMN "
            f"--precision {arithmetic.partition('-')[0]} --save FOLDER."
        )
    return bound


def distinct(
    router: Certifiable, texts: Iterable[Text], groups: Iterable[Any] | None = None
) -> list[Text]:
    """One text from each group of related ones, blanks aside. A group is one observation."""
    cleaned = list(router.cleaned(texts))
    named = [""] * len(cleaned) if groups is None else [*map(_group_name, groups)]
    if len(named) != len(cleaned):
        raise JouleRouteError(f"There are {len(cleaned):,} texts, and {len(named):,} groups.")
    if not (rows := [row for row, text in enumerate(cleaned) if "".join(text)]):
        raise JouleRouteError("There are no texts to compare on.")
    related = groups_of([cleaned[row] for row in rows], [named[row] for row in rows])
    return [cleaned[rows[position]] for position in one_of_each(related, seed=0)]


def _group_name(group: Any) -> str:
    """Blank for a missing value: None, or NaN, NaT or pandas' NA, which do not equal themselves."""
    equal = group == group
    return str(group) if group is not None and isinstance(equal, bool | np.bool_) and equal else ""


def thresholds_of(router: Certifiable) -> list[float]:
    """From full depth to the earliest exits."""
    heads = len(router.engine.layers)
    return grid(router.gate.kind, len(router.classes), heads)[: None if heads > 1 else 1]


def at_full_depth(
    router: Certifiable, texts: list[Text], classes: list[str] | None = None
) -> np.ndarray:
    """Its answers, as positions in `classes` if those are its own in another order."""
    gate = replace(router.gate, threshold=thresholds_of(router)[0])
    answers = router.run(texts, gate).probabilities.argmax(1)
    if not classes or sorted(classes) != sorted(router.classes):  # they were renamed
        return answers
    return np.array([classes.index(name) for name in router.classes])[answers]


def stand_in(rival: AnyRouter, router: AnyRouter, terms: Guarantee) -> AnyRouter:
    """A copy of `rival` that holds its counts against `terms.original` or, with none, `router`."""
    twin = copy(rival)
    twin.guarantee = replace(terms, other_router=not terms.original)
    twin.reference = None if terms.original else router
    return twin


def certify(
    router: Certifiable,
    texts: list[Text],
    reference: np.ndarray,
    tolerance: float,
    loosen: bool = True,
) -> tuple[Guarantee, Gate]:
    """A guarantee from these distinct texts alone, and the gate to use.

    Its threshold is the loosest that passes, and unless `loosen`, no looser than the router's.
    """
    held = router.guarantee or Guarantee(tolerance)
    counts, gate = count(router, texts, reference), router.gate
    chosen, arithmetic = counts.passing(tolerance), router.engine.arithmetic
    if not loosen:
        chosen = no_looser(gate.kind, chosen, router.threshold)
    if not chosen:
        cause = counts.shortfall(tolerance, router.classes) or (
            f"even at full depth, {counts.disagreements[0]:,} of {len(texts):,} answers differ"
            + (", too many of them in one class" if counts.total_passes(tolerance) else "")
        )
        refusal = f"No threshold can be certified: {cause}."
        if held.protect and arithmetic != "float32":
            raise JouleRouteError(
                f"{refusal} Only float32 at full depth is sure to keep a protected class's "
                "answers, so use --precision float32, or bring more texts."
            )
        outcome = (
            "The router is set to full depth." if counts.thresholds[1:] else "It is uncertified."
        )
        warnings.warn(f"{refusal} {outcome}", stacklevel=3)
    threshold = (chosen or counts.thresholds[:1])[-1]
    guarantee = replace(
        held,
        tolerance=tolerance,
        certificates={arithmetic: counts},
        thresholds={arithmetic: threshold},
    )
    return guarantee, replace(gate, threshold=threshold)


def count(router: Certifiable, texts: list[Text], reference: np.ndarray) -> Certificate:
    """How many answers differ from `reference` at each threshold.

    Going from the loosest threshold to full depth, only the texts whose head might no longer let
    them leave are routed again. So this needs nothing but the router's answers.
    """
    gates, changed = [replace(router.gate, threshold=t) for t in thresholds_of(router)], []
    answers = Answers(np.zeros((len(texts), len(router.classes))), np.full(len(texts), -1))
    for gate in tqdm(gates[::-1], desc="certifying", delay=2, mininterval=1):
        settled = _still_leaves(answers.probabilities, gate) & (answers.layer >= 0)
        rows = np.flatnonzero(~settled & (answers.layer < router.engine.layers[-1]))
        again = router.run([texts[row] for row in rows], gate)
        answers.probabilities[rows], answers.layer[rows] = again
        changed.append(answers.probabilities.argmax(1) != reference)
    guard = ClassGuard(len(router.classes), router.guarantee.protect if router.guarantee else [])
    return Certificate.of(gates, np.array(changed[::-1]), reference, guard)


def _still_leaves(probabilities: np.ndarray, gate: Gate) -> np.ndarray:
    """Whether an answer given under a looser gate surely passes this one. False is always safe."""
    if gate.kind == "entropy":
        return entr(probabilities).sum(1) < gate.threshold - _ROUNDING
    if gate.kind in ("confidence", "agreement"):
        return probabilities.max(1) >= gate.threshold + _ROUNDING
    return np.zeros(len(probabilities), bool)
