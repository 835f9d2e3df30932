"""A run's experiment: open it again from the run's settings, and record what it is made of."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jouleroute.backbones.loading import Model, load_model
from jouleroute.errors import JouleRouteError
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.recipe import OURS, PUBLISHED, HeadRecipe
from jouleroute.models.heads import Schedule
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing.guarantee import Original
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.tables import exits

TRAINED = "trained"  # the run's folder that holds what notebook 01b trained


def usual_recipe(run: Run) -> HeadRecipe:
    """Ours for a user's data or else the published one, with the choices that the settings make."""
    names = ("seeds", "pooling", "calibrate", "class_weight")
    recipe = OURS if run.settings.own_data else PUBLISHED
    return replace(recipe, **{name: getattr(run.settings, name) for name in names})


def untrained(run: Run) -> Experiment:
    """What notebook 01 built, refusing data or weights that have changed since."""
    settings = run.settings
    recorded = run.facts("task")
    task = inputs.recorded_task(settings, recorded)
    model = load_model(settings.spec(settings.model, settings.adapter), settings.device)
    if model.fingerprint != recorded["fingerprint"]:
        raise JouleRouteError("The model has changed. Run 01_features.ipynb again.")
    recipe = usual_recipe(run)
    if run.done("02"):  # later heads are fitted as the router's were, for its seed alone
        used = run.facts("heads")
        schedule = None if used["converged"] else Schedule(**used["schedule"])
        recipe = replace(recipe, schedule=schedule, seeds=settings.seeds[:1])
    return Experiment.build(task, model, recipe=recipe)


def latest(run: Run) -> Experiment:
    """On the model that notebook 01b trained or, in a run with no training, on notebook 01's."""
    work = untrained(run)
    if not run.settings.train:
        return work
    spec = replace(work.model.source.spec, adapter=str(run.folder / TRAINED))
    model = load_model(spec, work.model.device)
    if model.fingerprint != run.facts("training")["fingerprint"]:
        raise JouleRouteError(f"{spec.adapter} has changed. Run 01b_training.ipynb again.")
    return replace(work.on(model), original=None if work.labelled else Original.of(work.model))


def reopen(run: Run) -> Experiment:
    """On the model that the run's router is on. Notebook 02 may have declined the trained one."""
    return latest(run) if exits.trained(run) else untrained(run)


def task_facts(work: Experiment) -> dict[str, Any]:
    """What the tables and the report need to know without the model or the texts."""
    task, features, backbone = work.task, work.features, work.model.backbone
    return {
        "classes": task.classes,
        "labelled": work.labelled,
        "rows": {name: len(rows) for name, rows in task.splits.items()},
        "ids_sha256": task.split_hash,
        "truncated": {name: part.truncated.sum() for name, part in features.items()},
        "mean_tokens": {name: part.tokens.mean() for name, part in features.items()},
        "unreadable": {s: np.flatnonzero(features[s].unreadable) for s in ("certify", "report")},
        "hashes": task.hashes,
        "notes": task.notes,
        "fingerprint": work.model.fingerprint,
        "depth": backbone.depth,
        "max_tokens": backbone.max_tokens,
        "most_tokens": backbone.most_tokens,
        "own_classifier": backbone.classify is not None,
    }


def record_choice(run: Run, facts: str, name: str, choice: Any, router: str) -> None:
    """Store a notebook's choice in the run's `facts`, where the tables and `verify` read it.

    A choice may be edited on stored evidence, so `measured_{name}` keeps the one that was timed
    and saved as `router`.
    """
    stored = run.facts(facts)
    measured = choice if run.measuring else stored[f"measured_{name}"]
    if choice != measured and (run.folder / router).exists():
        raise JouleRouteError(
            f"This evidence holds {router}/, which was made with another {name}. To change the "
            f"{name}, run this notebook with that run as run_dir, and no evidence."
        )
    run.save_facts(facts, stored | {name: choice, f"measured_{name}": measured})


def describe(model: Model) -> dict[str, Any]:
    """A model's entry in the manifest. A folder goes by its last name alone."""
    source = model.source
    spec = source.spec
    notes = [note.replace(spec.name, Path(spec.name).name) for note in source.notes]
    return {
        "name": spec.name if spec.revision else Path(spec.name).name,
        "revision": spec.revision,
        "adapter": Path(spec.adapter).name if spec.adapter and source.adapter else None,
        "fingerprint": model.fingerprint,
        "depth": model.backbone.depth,
        "fine_tuned_elsewhere": bool(source.classes or source.adapter)
        and not TrainedOn.model(source),
    } | ({"notes": notes} if notes else {})
