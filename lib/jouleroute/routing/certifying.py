"""Certify a router as it really runs, by routing texts and comparing with a reference."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from scipy.special import entr
from tqdm import tqdm

from jouleroute.data.splitting import groups_of, links, one_of_each
from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import GATES, ErrorBound, reaches
from jouleroute.exits.gates import Gate
from jouleroute.exits.selection import (
    USUAL_SHARE,
    Certificate,
    ClassGuard,
    Promise,
    grid,
    no_looser,
)
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing.engine import Answers, Engine, ExportEngine, Guesses
from jouleroute.routing.guarantee import Guarantee, Traffic
from jouleroute.text import Text
from jouleroute.userdata import labels as label_names
from jouleroute.userdata.table import as_text, listed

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
    def joined(self, texts: Iterable[Text], gate: Gate, abstains: bool) -> Guesses: ...
    def gate_for(self, *, max_error: float | None = None) -> Gate: ...
    def find_reference(self) -> Self | None: ...
    def find_trained_on(self) -> TrainedOn | None: ...


AnyRouter = TypeVar("AnyRouter", bound=Certifiable)


def promise_for(guarantee: Guarantee | None, asked: Promise | None) -> Promise:
    """The promise that was asked for, or else the guarantee's, or else the usual tolerance."""
    return asked or (guarantee.promise if guarantee else Promise(USUAL_SHARE))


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


class Sample(NamedTuple):
    """Independent texts that the router did not learn from.

    `texts` has one row of each group, drawn whether or not it has a label. `labelled` has one
    labelled row of each group that has any, with `labels` as positions in the classes and `unseen`.
    `own_labels` are those of `texts`, or -1.
    """

    texts: list[Text]
    labelled: list[Text]
    labels: np.ndarray
    unseen: list[str]  # the labels that are none of the router's classes
    set_aside: int
    own_labels: np.ndarray


def distinct(
    router: Certifiable,
    texts: Iterable[Text],
    groups: Iterable[Any] | None = None,
    labels: Iterable[Any] | None = None,
) -> Sample:
    """One text from each group of related ones, blanks aside. A group is one observation."""
    cleaned = list(router.cleaned(texts))
    named = cells(groups, len(cleaned), "groups")
    names = label_names.from_cells(cells(labels, len(cleaned), "labels"))
    rows = np.flatnonzero([bool("".join(text)) for text in cleaned])
    if not len(rows):
        raise JouleRouteError("There are no texts to compare on.")
    rows = rows[_not_learnt(router, [cleaned[row] for row in rows])]
    related = groups_of([cleaned[row] for row in rows], [named[row] for row in rows])
    drawn = rows[one_of_each(related, seed=0)]
    has_label = np.array([bool(names[row]) for row in rows])
    labelled = rows[has_label][one_of_each(related[has_label], seed=0)]
    class_of, unseen = _classes_of(router, set(names) - {""})
    return Sample(
        texts=[cleaned[row] for row in drawn],
        labelled=[cleaned[row] for row in labelled],
        labels=np.array([class_of[names[row]] for row in labelled], int),
        unseen=unseen,
        set_aside=len(cleaned) - len(drawn),
        own_labels=np.array([class_of.get(names[row], -1) for row in drawn]),
    )


def _not_learnt(router: Certifiable, texts: list[Text]) -> np.ndarray:
    """Marks the texts that are unrelated to any which the router was fitted on."""
    learnt = router.find_trained_on() or TrainedOn()
    fresh = np.array([not any(link in learnt for link in own) for own in links(texts)])
    if not fresh.any():
        raise JouleRouteError(
            "The router was trained on all of these texts, or on related ones, so they cannot "
            "test it. Give texts that it has not seen."
        )
    if not fresh.all():
        warnings.warn(
            f"{(~fresh).sum():,} of the {len(texts):,} texts are set aside, since the router was "
            "trained on them or on related ones.",
            stacklevel=4,
        )
    return fresh


def _classes_of(router: Certifiable, labels: set[str]) -> tuple[dict[str, int], list[str]]:
    """Each label's position, and the labels that are no class, which follow the classes."""
    renamed = (router.columns or {}).get("renamed", {})
    class_of = label_names.match(labels, router.classes, renamed)
    unseen = sorted(labels - class_of.keys())
    if unseen and not class_of:
        raise JouleRouteError(
            f"None of the labels {listed(unseen)} is one of the router's classes, which are "
            f"{listed(router.classes)}. Say which is which with --label-map YOURS=CLASS,... or "
            "leave the labels out with --label-column none."
        )
    class_of |= {label: index for index, label in enumerate(unseen, len(router.classes))}
    return class_of, unseen


def cells(values: Iterable[Any] | None, rows: int, name: str) -> list[str]:
    """Blank for a missing value: None, or NaN, NaT or pandas' NA, which do not equal themselves."""
    found = []
    for value in [None] * rows if values is None else values:
        present = isinstance(equal := value == value, bool | np.bool_) and equal
        found.append(as_text(str(value) if isinstance(value, tuple) else value) if present else "")
    if len(found) != rows:
        raise JouleRouteError(f"There are {rows:,} texts, and {len(found):,} {name}.")
    return found


def thresholds_of(router: Certifiable) -> list[float]:
    """From full depth to the earliest exits."""
    heads = len(router.engine.layers)
    return grid(router.gate.kind, len(router.classes), heads)[: None if heads > 1 else 1]


def at_full_depth(
    router: Certifiable, texts: list[Text], classes: list[str] | None = None
) -> np.ndarray:
    """Its answers, as positions in `classes` if those are its own in another order."""
    answers = router.run(texts, router.gate.at(thresholds_of(router)[0])).probabilities.argmax(1)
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
    sample: Sample,
    reference: np.ndarray,
    promise: Promise,
    loosen: bool = True,
) -> tuple[Guarantee, Gate]:
    """A guarantee from this sample alone, and the gate to use.

    Its threshold is the loosest that passes, and unless `loosen`, no looser than the router's.
    """
    held = (router.guarantee or Guarantee(None)).promising(promise)
    arithmetic = router.engine.arithmetic
    labels = sample.own_labels if promise.max_loss else None
    counts, traffic = count(router, sample.texts, reference, labels)
    chosen = counts.passing(*promise)
    if not loosen:
        chosen = no_looser(router.gate.kind, chosen, router.threshold)
    if not chosen:
        cause = counts.shortfall(promise, router.classes) or (
            f"even at full depth, {counts.disagreements[0]:,} of {counts.rows:,} answers differ"
        )
        if replace(counts, protected={}).tests_pass(promise)[0] and counts.disagreements[0]:
            cause += ", too many of them in one class"
        refusal = f"No threshold can be certified: {cause}."
        if held.protect and arithmetic != "float32":
            raise JouleRouteError(
                f"{refusal} Only float32 at full depth is sure to keep a protected class's "
                "answers, so use --precision float32, or bring more texts."
            )
        has_exits = len(counts.thresholds) > 1
        outcome = "The router is set to full depth." if has_exits else "It is uncertified."
        warnings.warn(f"{refusal} {outcome}", stacklevel=3)
    threshold = (chosen or counts.thresholds[:1])[-1]
    guarantee = replace(
        held,
        certificates={arithmetic: counts},
        thresholds={arithmetic: threshold},
        traffic=traffic[threshold],
    )
    return guarantee, router.gate.at(threshold)


def count(
    router: Certifiable, texts: list[Text], reference: np.ndarray, labels: np.ndarray | None = None
) -> tuple[Certificate, dict[float, Traffic]]:
    """How the answers differ from `reference` at each threshold, and what the answers are."""
    gates = [*map(router.gate.at, thresholds_of(router))]
    classes = len(router.classes)
    answers, layers, _, _ = _sweep(router, texts, gates, abstains=False)
    guard = ClassGuard(classes, router.guarantee.protect if router.guarantee else [])
    traffic = {g.threshold: Traffic.of(a, at, classes) for g, a, at in zip(gates, answers, layers)}
    return Certificate.of(gates, answers, reference, guard, labels), traffic


def count_errors(router: Certifiable, sample: Sample) -> ErrorBound:
    """How many labelled texts are answered at each confidence, and how many of them wrongly."""
    guesses, _, confidence, readable = _sweep(router, sample.labelled, GATES, abstains=True)
    answered = np.array([*map(reaches, confidence, GATES)]) & readable
    return ErrorBound.of(answered, guesses != sample.labels)


def _sweep(
    router: Certifiable, texts: list[Text], gates: Sequence[Gate], abstains: bool
) -> tuple[np.ndarray, ...]:
    """As (gates, texts): each class, layer and confidence. Then what the loosest gate answers.

    Going from the loosest gate to the strictest, only the texts whose head might no longer let
    them leave are routed again. So this needs nothing but the router's answers.
    """
    (probabilities, layer), answered = router.joined(texts, gates[-1], abstains)
    found, layers = [], router.engine.layers
    for gate in tqdm(gates[::-1], desc="certifying", delay=2, mininterval=1):
        settled = _still_leaves(probabilities, np.searchsorted(layers, layer), gate, len(layers))
        rows = np.flatnonzero(~settled & (layer < layers[-1]))
        again, _ = router.joined([texts[row] for row in rows], gate, abstains)
        probabilities[rows], layer[rows] = again
        found.append((probabilities.argmax(1), layer.copy(), probabilities.max(1)))
    return *map(np.array, zip(*found[::-1])), answered


def _still_leaves(
    probabilities: np.ndarray, head: np.ndarray, gate: Gate, heads: int
) -> np.ndarray:
    """Whether an answer given under a looser gate surely passes this one. False is always safe."""
    if gate.kind == "entropy":
        return entr(probabilities).sum(1) < gate.limits(heads)[head] - _ROUNDING
    if gate.kind in ("confidence", "agreement"):
        return probabilities.max(1) >= gate.threshold + _ROUNDING
    return np.zeros(len(probabilities), bool)
