"""A study's rows, model and cached features, and the heads that notebooks fit on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from jouleroute.backbones.loading import Model, load_model
from jouleroute.data.task import Rows, Task
from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import ErrorBound, kept_for_errors
from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.models import heads
from jouleroute.models.features import Features, extract, in_shards
from jouleroute.models.heads import Heads
from jouleroute.models.logistic import ClassWeight, row_weights
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing.guarantee import Guarantee, Original, Traffic
from jouleroute.routing.router import Router
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.tables import exits

if TYPE_CHECKING:
    from jouleroute.models.adapters import Loss

TRAINED = "trained"  # the run's folder that holds what notebook 01b trained


@dataclass(frozen=True)
class Experiment:
    task: Task
    model: Model
    features: dict[str, Features]
    labelled: bool
    original: Original | None = None  # the teacher that a trained model is certified against
    converged: bool = False  # users' heads converge; the replications keep their protocols' steps
    class_weight: ClassWeight = None
    schedule: heads.Schedule = heads.MINIBATCH  # for heads that are not run to convergence
    depth: int | None = None  # the features stop at this layer, for a model that is cut there

    @classmethod
    def build(cls, task: Task, model: Model, splits: Sequence[str] | None = None) -> "Experiment":
        """Extract or reuse features. Unlabelled data takes the model's predictions as labels."""
        features = {s: extract(model, task.splits[s].texts, s) for s in splits or task.splits}
        labelled = task.splits["train"].labels is not None
        if not labelled:
            answered = {
                name: replace(task.splits[name], labels=part.own_logits().argmax(1))
                for name, part in features.items()
            }
            task = replace(task, splits=answered)
        return cls(task, model, features, labelled)

    @classmethod
    def reopen(cls, run: Run) -> "Experiment":
        """The model that the router is on: notebook 01's, or the one that 01b trained."""
        declined = run.done("02") and not exits.trained(run)
        return cls.untrained(run) if declined else cls.latest(run)

    @classmethod
    def latest(cls, run: Run) -> "Experiment":
        """The model that notebook 01b trained or, in a run with no training, notebook 01's."""
        work = cls.untrained(run)
        if not run.settings.train:
            return work
        spec = replace(work.model.source.spec, adapter=str(run.folder / TRAINED))
        model = load_model(spec, work.model.device)
        if model.fingerprint != run.facts("training")["fingerprint"]:
            raise JouleRouteError(f"{spec.adapter} has changed. Run 01b_training.ipynb again.")
        return replace(work.on(model), original=None if work.labelled else Original.of(work.model))

    def on(
        self, model: Model, splits: Sequence[str] | None = None, depth: int | None = None
    ) -> "Experiment":
        """The same rows, labels and recipe on another model. A teacher's answers stay as labels."""
        features = {
            s: extract(model, self.task.splits[s].texts, s, depth) for s in splits or self.features
        }
        return replace(self, model=model, features=features, depth=depth)

    @classmethod
    def untrained(cls, run: Run) -> "Experiment":
        """What notebook 01 built, refusing data or weights that have changed since."""
        settings, recorded = run.settings, run.facts("task")
        task = inputs.recorded_task(settings, recorded)
        model = load_model(settings.spec(settings.model, settings.adapter), settings.device)
        if model.fingerprint != recorded["fingerprint"]:
            raise JouleRouteError("The model has changed. Run 01_features.ipynb again.")
        own = settings.task == "own"
        work = replace(cls.build(task, model), converged=own, class_weight=settings.class_weight)
        if run.done("02"):  # later heads are trained as the router's were
            return replace(work, schedule=heads.Schedule(**run.facts("heads")["schedule"]))
        return work

    @property
    def poolings(self) -> list[str]:
        return list(self.model.backbone.poolings)

    @property
    def tried(self) -> list[str]:
        """The poolings to choose among.

        An encoder's first token may barely vary below the top layer. A converged head magnifies
        what is there so far that int8's rounding drowns it, so it is used only when asked for.
        """
        return [one for one in self.poolings if not (self.converged and one == "first")]

    @property
    def pairs(self) -> bool:
        return not isinstance(self.task.splits["train"].texts[0], str)

    def targets(self) -> Rows:
        """The training rows with their labels or, if they have none, with the model's logits."""
        from jouleroute.models import training  # peft is slow to import

        rows = self.task.splits["train"]
        return rows if self.labelled else training.teacher_targets(self.model, rows)

    def class_weights(self) -> Tensor:
        """(classes,): the weight in training of a row of each class. All are 1 unless balanced."""
        labels, weights = (
            np.asarray(self.task.splits["train"].labels),
            torch.ones(len(self.task.classes)),
        )
        weights[labels] = torch.tensor(row_weights(labels, self.class_weight), dtype=torch.float32)
        return weights

    def targets_and_loss(self) -> "tuple[Rows, Loss]":
        """What a rival model learns from, and its loss: notebook 01b's, as it is shipped."""
        from jouleroute.models import adapters, training

        weights = self.class_weights()

        def weighted(logits: Tensor, labels: Tensor, step: int, progress: float) -> Tensor:
            losses = adapters.cross_entropies(logits, labels)
            return (losses * weights.to(labels.device)[labels, None]).mean()

        return self.targets(), weighted if self.labelled else training.distilled

    def facts(self) -> dict[str, Any]:
        """What the tables and the report need to know without the model or the texts."""
        return {
            "classes": self.task.classes,
            "labelled": self.labelled,
            "rows": {name: len(rows) for name, rows in self.task.splits.items()},
            "ids_sha256": self.task.split_hash,
            "truncated": {name: part.truncated.sum() for name, part in self.features.items()},
            "mean_tokens": {name: part.tokens.mean() for name, part in self.features.items()},
            "unreadable": {
                name: np.flatnonzero(self.features[name].unreadable)
                for name in ("certify", "report")
            },
            "hashes": self.task.hashes,
            "notes": self.task.notes,
            "fingerprint": self.model.fingerprint,
            "depth": self.model.backbone.depth,
            "max_tokens": self.model.backbone.max_tokens,
            "most_tokens": self.model.backbone.most_tokens,
            "own_classifier": self.model.backbone.classify is not None,
        }

    def fit(self, pooling: str, seeds: Sequence[int], calibrate: bool) -> list[Heads]:
        """A head on every layer; the top one is the model's own classifier where it has one."""
        if pooling not in self.poolings:
            raise JouleRouteError(f"This model's pooling is {' or '.join(self.poolings)}.")
        layers, own_top = range(1, self.model.backbone.depth + 1), self.model.backbone.classify
        fitted = self._fitted(pooling, layers, seeds, own_top is not None)
        return [self.calibrate(one)[0] for one in fitted] if calibrate else fitted

    def fit_one(self, layer: int) -> Heads:
        """A head on this layer alone, with the pooling that does better on the tuning rows."""
        fitted = [self._fitted(pooling, [layer], [0], False)[0] for pooling in self.tried]
        return max(fitted, key=lambda one: self.score([one], "tune").correct.sum())

    def _fitted(
        self, pooling: str, layers: Sequence[int], seeds: Sequence[int], own_top: bool
    ) -> list[Heads]:
        if self.converged:
            return self.converge(pooling, layers, seeds, own_top)
        return self.train(pooling, layers, seeds, self.schedule, own_top)

    def converge(
        self, pooling: str, layers: Sequence[int], seeds: Sequence[int], own_top: bool = False
    ) -> list[Heads]:
        labels = {split: np.asarray(self.task.splits[split].labels) for split in ("train", "tune")}
        shape = (len(self.task.classes), pooling, layers, seeds)
        return heads.converge(self.features, labels, *shape, own_top, self.class_weight)

    def train(
        self,
        pooling: str,
        layers: Sequence[int],
        seeds: Sequence[int],
        schedule: heads.Schedule,
        own_top: bool = False,
    ) -> list[Heads]:
        labels, classes = self.task.splits["train"].labels, len(self.task.classes)
        assert labels is not None
        features = self.features["train"]
        return heads.train(features, labels, classes, pooling, layers, seeds, schedule, own_top)

    def calibrate(self, fitted: Heads) -> tuple[Heads, list[float]]:
        labels = self.task.splits["tune"].labels
        assert labels is not None
        return heads.calibrate(fitted, self.features["tune"], labels, self.class_weight)

    def score(self, fitted: Sequence[Heads], split: str) -> Outputs:
        if split not in self.features:
            texts = self.task.splits[split].texts
            self.features[split] = extract(self.model, texts, split, self.depth)
        return heads.score(fitted, self.features[split], self.task.splits[split])

    def router(
        self, fitted: Heads, gate: Gate, guarantee: Guarantee | None, model: Model | None = None
    ) -> Router:
        about: dict[str, Any] = {"pairs": self.pairs, "columns": self.task.columns}
        model = model or self.model
        router = Router.from_model(model, fitted, self.task.classes, gate, guarantee, **about)
        router.trained_on = self.learnt | TrainedOn.model(model.source)
        return router

    @cached_property
    def learnt(self) -> TrainedOn:
        """The texts that heads and gates are fitted on, which no audit may count."""
        texts = [*self.task.splits["train"].texts, *self.task.splits["tune"].texts]
        return TrainedOn.rows(Rows.numbered(texts))

    def observed(self, router: Router, certify: Outputs, all_rows: bool = False) -> Router:
        """`router`, holding what it gives the certifying rows and, with labels, its errors there.

        `certify` is what its heads say of them. `all_rows` may count where no label chooses.
        """
        certify, engine, errors = certify.seed(0), router.engine, {}
        if self.labelled and certify.labels.min() >= 0:
            kept = np.flatnonzero(kept_for_errors(len(certify.ids)) | all_rows)
            texts = self.task.splits["certify"].take(kept).texts
            unreadable = [engine.unreadable(engine.encode(part)) for part in in_shards(texts)]
            readable = ~np.concatenate([np.zeros(0, bool), *unreadable])
            errors[engine.arithmetic] = ErrorBound.count(certify.take(kept), readable)
        order = np.array([router.classes.index(name) for name in self.task.classes])
        left = replay(certify, router.gate)
        traffic = Traffic.of(order[left.prediction[0]], left.layer[0], len(order))
        assert router.guarantee
        router.guarantee = replace(router.guarantee, errors=errors, traffic=traffic)
        return router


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


def fine_tuned_elsewhere(model: Model) -> bool:
    """Whether it is a classifier whose training rows we do not know."""
    return bool(model.source.classes) and not TrainedOn.model(model.source)


def describe(model: Model) -> dict[str, Any]:
    """A model's entry in the manifest. A folder goes by its last name alone."""
    spec, adapter = model.source.spec, model.source.adapter
    notes = [note.replace(spec.name, Path(spec.name).name) for note in model.source.notes]
    return {
        "name": spec.name if spec.revision else Path(spec.name).name,
        "revision": spec.revision,
        "adapter": Path(spec.adapter).name if spec.adapter and adapter else None,
        "fingerprint": model.fingerprint,
        "depth": model.backbone.depth,
        "fine_tuned_elsewhere": fine_tuned_elsewhere(model),
    } | ({"notes": notes} if notes else {})
