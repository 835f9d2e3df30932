"""The way from rows and a model to a router. The notebooks and the classifier both take it.

model = open_model(spec, device, texts)
work = Experiment.build(task, model, recipe=recipe)
design = fit_design(work, promise)
router = certified_router(work, design.heads[0], design.gate, thresholds, promise)
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jouleroute.backbones import reference
from jouleroute.backbones.loading import Model, load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.exits.abstaining import ErrorBound, kept_for_errors
from jouleroute.exits.gates import FULL_DEPTH, Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Certificate, ClassGuard, Promise, allowed_disagreements
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.readable import require_readable
from jouleroute.fitting.shaping import fit_words, shape_gate, teach
from jouleroute.models.features import in_shards
from jouleroute.models.heads import Heads
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing.guarantee import Guarantee, Traffic
from jouleroute.routing.router import Router
from jouleroute.text import Text

CHECKED_TEXTS = 8


def open_model(spec: ModelSpec, device: str, texts: Sequence[Text]) -> Model:
    """Load a model, if it can read these texts and we run it as transformers does."""
    model = load_model(spec, device)
    require_readable(spec.name, model.backbone.tokenizer, texts)
    reference.check(model, texts[:CHECKED_TEXTS])
    return model


class Design(NamedTuple):
    """Heads for each seed, and their gate, whose threshold is still to be certified."""

    heads: list[Heads]
    gate: Gate
    accuracy: dict[str, float]  # on the tuning rows, by each pooling that was tried
    layers: dict[str, float]  # the mean on the tuning rows, by each design of gate that was tried


def fit_design(work: Experiment, promise: Promise) -> Design:
    """Fit heads on the training rows, and choose their pooling and gate on the tuning rows."""
    recipe = work.recipe
    poolings = work.tried if recipe.pooling == "auto" else [recipe.pooling]
    fitted = {pooling: work.fit(pooling) for pooling in poolings}
    accuracy = {pooling: work.tuning_accuracy(heads[0]) for pooling, heads in fitted.items()}
    heads = fitted[max(accuracy, key=accuracy.__getitem__)]
    if not recipe.shaping:
        return Design(heads, FULL_DEPTH, accuracy, {})
    words = fit_words(work)
    if "teach" in work.task.splits:
        heads, words = teach(work, heads, words)
    shaped = shape_gate(work, heads, words, recipe.shaping, promise)
    return Design(shaped.heads, replace(FULL_DEPTH, shape=shaped.shape), accuracy, shaped.layers)


def has_drifted(work: Experiment, heads: Heads, promise: Promise) -> bool:
    """Whether the tuning rows say that a trained model is too unlike its teacher to certify."""
    changed = 1 - work.score([heads], "tune").correct[0, :, -1].mean()
    rows = len(work.task.splits["certify"])
    return changed * rows > allowed_disagreements(rows, promise.least)


def certified_router(
    work: Experiment,
    heads: Heads,
    gate: Gate,
    thresholds: Sequence[float],
    promise: Promise,
    protect: Sequence[int] = (),
) -> Router:
    """The router at the loosest of `thresholds` that the certifying rows pass."""
    outputs = work.score([heads], "certify")
    teachers_answers = outputs.labels if work.original else None
    guarded = work.recipe.guards_classes or protect
    guard = ClassGuard(len(work.task.classes), protect) if guarded else None
    on_labels = work.labelled and bool(promise.max_loss)
    counts = Certificate.count(
        outputs, gate.kind, thresholds, teachers_answers, guard, gate.shape, on_labels
    )
    terms = Guarantee(None, {"float32": counts}, original=work.original, protect=[*protect])
    router = as_router(work, heads, gate.at(counts.threshold(*promise)), terms.promising(promise))
    return observed(work, router, outputs)


def as_router(
    work: Experiment,
    heads: Heads,
    gate: Gate = FULL_DEPTH,
    guarantee: Guarantee | None = None,
    model: Model | None = None,
) -> Router:
    """These heads on the experiment's model, or on another, with a record of what they learnt."""
    model = model or work.model
    task = work.task
    router = Router.from_model(
        model, heads, task.classes, gate, guarantee, pairs=work.pairs, columns=task.columns
    )
    router.trained_on = work.learnt | TrainedOn.model(model.source)
    return router


def observed(work: Experiment, router: Router, outputs: Outputs) -> Router:
    """`router`, holding what it answers the certifying rows and, with labels, its errors there.

    An audit compares new traffic with the first, and abstaining needs the second. `outputs` is what
    the router's heads say of those rows.
    """
    engine = router.engine
    errors = {}
    # In a run, half of the labelled rows count the errors. With no report, all of them do.
    counted = kept_for_errors(outputs.labels) if work.held("report") else outputs.labels >= 0
    if work.labelled and counted.any():
        kept = np.flatnonzero(counted)
        texts = work.task.splits["certify"].take(kept).texts
        unreadable = [engine.unreadable(engine.encode(part)) for part in in_shards(texts)]
        readable = ~np.concatenate([np.zeros(0, bool), *unreadable])
        errors[engine.arithmetic] = ErrorBound.count(outputs.take(kept), readable)
    routers_order = np.array([router.classes.index(name) for name in work.task.classes])
    exits = replay(outputs, router.gate)
    traffic = Traffic.of(routers_order[exits.prediction[0]], exits.layer[0], len(router.classes))
    assert router.guarantee
    router.guarantee = replace(router.guarantee, errors=errors, traffic=traffic)
    return router
