"""Certify a router as it really runs, by routing texts and comparing with a reference."""

import warnings
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pandas import isna
from scipy.special import entr
from tqdm import tqdm

from jouleroute.data.splitting import groups_of, one_of_each
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate
from jouleroute.exits.selection import Certificate, ClassGuard, grid, no_looser
from jouleroute.files import file_hash
from jouleroute.routing import saved
from jouleroute.routing.engine import Answers
from jouleroute.routing.guarantee import Guarantee, Original
from jouleroute.routing.router import Router
from jouleroute.text import Text

DEFAULT_TOLERANCE = 0.02
_ROUNDING = 1e-6  # between a gate's own figure and one made from the probabilities that it gave


def distinct(
    router: Router, texts: Iterable[Text], groups: Iterable[Any] | None = None
) -> list[Text]:
    """One text from each group of related ones, blanks aside. A group is one observation."""
    cleaned = list(router._cleaned(texts))
    # None and NaN name no group.
    named = [""] * len(cleaned) if groups is None else ["" if isna(g) else str(g) for g in groups]
    if len(named) != len(cleaned):
        raise JouleRouteError(f"There are {len(cleaned):,} texts, and {len(named):,} groups.")
    if not (rows := [row for row, text in enumerate(cleaned) if "".join(text)]):
        raise JouleRouteError("There are no texts to compare on.")
    related = groups_of([cleaned[row] for row in rows], [named[row] for row in rows])
    return [cleaned[rows[position]] for position in one_of_each(related, seed=0)]


def thresholds_of(router: Router) -> list[float]:
    """From full depth to the earliest exits."""
    heads = len(router.engine.layers)
    return grid(router.gate.kind, len(router.classes), heads)[: None if heads > 1 else 1]


def at_full_depth(
    router: Router, texts: list[Text], classes: list[str] | None = None
) -> np.ndarray:
    """Its answers, as positions in `classes` if those are its own in another order."""
    gate = replace(router.gate, threshold=thresholds_of(router)[0])
    answers = router._answers(texts, gate).probabilities.argmax(1)
    if not classes or sorted(classes) != sorted(router.classes):  # they were renamed
        return answers
    return np.array([classes.index(name) for name in router.classes])[answers]


def stand_in(rival: Router, router: Router, texts: list[Text], terms: Guarantee) -> Router:
    """A copy of `rival` that holds its counts against what `router` is certified against."""
    twin, reference = copy(rival), reference_for(router)
    assert reference
    twin.guarantee, twin._reference = replace(terms, other_router=not terms.original), reference
    counts = count(twin, texts, at_full_depth(reference, texts, twin.classes))
    twin.guarantee = replace(twin.guarantee, certificates={"float32": counts})
    return twin


def reference_for(router: Router) -> Router | None:
    """What the certificate is against, in float32; None if an int8 export cannot find it."""
    guarantee = router.guarantee
    if guarantee and guarantee.original:
        return _original(router, guarantee.original)
    if router.exported and router.folder:
        path = router.folder / (router.exported.router or "") / saved.ROUTER
        kept = path.is_file() and file_hash(path) == router.exported.router_sha256
        rival = is_rival(router) or (kept and path.parent.name.startswith(saved.RECOMMENDED))
        if router.engine.arithmetic == "float32" and not rival:
            return router
        if kept:
            return reference_for(Router.load(path.parent))
        if not rival:
            return None
    elif not is_rival(router):
        return router if router.engine.arithmetic == "float32" else in_float32(router)
    elif guarantee and guarantee.other_router:
        return router._reference or _beside(router, router._reference_folder())
    elif router.folder and (router.folder.parent / "manifest.json").exists():
        return _beside(router, router.folder.parent / "router")  # saved with no counts
    raise JouleRouteError(
        "This model has no exits, so it is counted against the router of the run that it came "
        "from, which cannot be found. Name that router with --reference."
    )


def is_rival(router: Router) -> bool:
    """Whether it stands in for a larger model, so that its own full depth is no reference."""
    if router.guarantee and not router.guarantee.own_reference:
        return router.guarantee.other_router
    if router.folder and router.folder.name == saved.RECOMMENDED:
        return True
    return router.depth < (router.model.backbone.depth if router.model else 1)


def _original(router: Router, original: Original) -> Router:
    from jouleroute.models.heads import Heads
    from jouleroute.routing.live import open_model

    device = router.model.device if router.model else "cpu"
    try:
        model = open_model(original.spec, original.fingerprint, device, "float32")
    except JouleRouteError as error:
        raise JouleRouteError(
            f"The certificate is against the original model {original.spec.name}, which cannot "
            f"be had: {str(error).split('. ')[0]}. Put it back, or audit with --reference."
        ) from error
    return Router.from_model(model, Heads.none(model.backbone.depth), router.classes)


def _beside(router: Router, folder: Path) -> Router:
    """The router in `folder`. If `router`'s backbone was the same and has moved, so has its."""
    if not (router.model and router.folder) or saved.is_export(folder):
        return Router.load(folder)
    ours, theirs = (saved.read(place).model for place in (router.folder, folder))
    now = router.model.source.spec.name
    moved = ours and theirs and ours.name == theirs.name != now
    return Router.load(folder, now if moved else None, device=router.model.device)


def in_float32(router: Router, device: str | None = None) -> Router:
    from jouleroute.routing.live import open_model

    model, guarantee = router.model, router.guarantee
    assert model and router.heads
    if model.arithmetic == "float32" and device in (None, model.device):
        return router
    threshold = router.threshold
    if guarantee and threshold == guarantee.thresholds.get(model.arithmetic):
        threshold = guarantee.thresholds.get("float32", router.gate.threshold)
    model = open_model(model.source.spec, model.fingerprint, device or model.device, "float32")
    gate = replace(router.gate, threshold=threshold)
    twin = Router.from_model(
        model, router.heads, router.classes, gate, guarantee, pairs=router.pairs
    )
    twin.folder, twin._reference = router.folder, router._reference
    return twin


def certify(
    router: Router, texts: list[Text], reference: np.ndarray, tolerance: float, loosen: bool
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
        warnings.warn(f"{refusal} {outcome}", stacklevel=4)
    threshold = (chosen or counts.thresholds[:1])[-1]
    guarantee = replace(
        held,
        tolerance=tolerance,
        certificates={arithmetic: counts},
        thresholds={arithmetic: threshold},
        other_router=is_rival(router),
    )
    return guarantee, replace(gate, threshold=threshold)


def count(router: Router, texts: list[Text], reference: np.ndarray) -> Certificate:
    """How many answers differ from `reference` at each threshold.

    Going from the loosest threshold to full depth, only the texts whose head might no longer let
    them leave are routed again. So this needs nothing but the router's answers.
    """
    gates, changed = [replace(router.gate, threshold=t) for t in thresholds_of(router)], []
    answers = Answers(np.zeros((len(texts), len(router.classes))), np.full(len(texts), -1))
    for gate in tqdm(gates[::-1], desc="certifying", delay=2, mininterval=1):
        settled = _still_leaves(answers.probabilities, gate) & (answers.layer >= 0)
        rows = np.flatnonzero(~settled & (answers.layer < router.depth))
        again = router._answers([texts[row] for row in rows], gate)
        answers.probabilities[rows], answers.layer[rows] = again
        changed.append(answers.probabilities.argmax(1) != reference)
    guard = ClassGuard(len(router.classes), router.guarantee.protect if router.guarantee else [])
    return Certificate.of(gates, np.array(changed[::-1]), reference, guard)


def _still_leaves(probabilities: np.ndarray, gate: Gate) -> np.ndarray:
    if gate.kind == "entropy":
        return entr(probabilities).sum(1) < gate.threshold - _ROUNDING
    if gate.kind in ("confidence", "agreement"):
        return probabilities.max(1) >= gate.threshold + _ROUNDING
    return np.zeros(len(probabilities), bool)
