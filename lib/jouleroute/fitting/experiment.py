"""Rows, a model and its cached features, and the heads that a recipe fits on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jouleroute.backbones.encoder import Encoder
from jouleroute.backbones.loading import Model
from jouleroute.data.task import Rows, Task
from jouleroute.errors import JouleRouteError
from jouleroute.exits.outputs import Outputs
from jouleroute.fitting.recipe import PUBLISHED, HeadRecipe
from jouleroute.models import heads
from jouleroute.models.features import Features, extract
from jouleroute.models.heads import Heads
from jouleroute.models.trained_on import TrainedOn
from jouleroute.models.words import WHOLE_TOKENS
from jouleroute.routing.guarantee import Original


@dataclass(frozen=True)
class Experiment:
    task: Task
    model: Model
    features: dict[str, Features]  # by split
    labelled: bool
    recipe: HeadRecipe = PUBLISHED
    original: Original | None = None  # the teacher that a trained model is certified against
    depth: int | None = None  # the features stop at this layer, for a model that is cut there

    @classmethod
    def build(
        cls,
        task: Task,
        model: Model,
        splits: Sequence[str] | None = None,
        recipe: HeadRecipe = PUBLISHED,
    ) -> "Experiment":
        """Extract or reuse features. Unlabelled data takes the model's predictions as labels."""
        labelled = task.splits["train"].labels is not None
        work = cls(task, model, {}, labelled, recipe).on(model, splits or list(task.splits))
        if labelled:
            return work
        answered = {
            name: replace(task.splits[name], labels=part.own_logits().argmax(1))
            for name, part in work.features.items()
        }
        return replace(work, task=replace(task, splits=answered))

    def on(
        self, model: Model, splits: Sequence[str] | None = None, depth: int | None = None
    ) -> "Experiment":
        """The same rows, labels and recipe on another model. A teacher's answers stay as labels."""
        moved = replace(self, model=model, features={}, depth=depth)
        for split in splits or self.features:
            moved.features_of(split)
        return moved

    def features_of(self, split: str) -> Features:
        if split not in self.features:
            texts = self.task.splits[split].texts
            self.features[split] = extract(self.model, texts, split, self.depth, self.reach)
        return self.features[split]

    @property
    def reach(self) -> int | None:
        """How many tokens of a text head 0 counts, where it can read more than the layers do."""
        is_encoder = isinstance(self.model.backbone, Encoder)
        return WHOLE_TOKENS if is_encoder and not self.pairs else None

    def held(self, *splits: str) -> list[str]:
        """Those of these splits that the task has. Unlabelled texts add `teach` and `shape`."""
        return [split for split in splits if split in self.task.splits]

    @property
    def poolings(self) -> list[str]:
        return list(self.model.backbone.poolings)

    @property
    def tried(self) -> list[str]:
        """The poolings to choose among.

        An encoder's first token may barely vary below the top layer. A converged head magnifies
        what is there so far that int8's rounding drowns it, so it is used only when asked for.
        """
        return [one for one in self.poolings if self.recipe.schedule or one != "first"]

    @property
    def pairs(self) -> bool:
        return not isinstance(self.task.splits["train"].texts[0], str)

    @cached_property
    def learnt(self) -> TrainedOn:
        """The texts that heads and gates are fitted on, which no audit may count."""
        fitted_on = self.held("train", "teach", "tune", "shape")
        texts = [text for split in fitted_on for text in self.task.splits[split].texts]
        return TrainedOn.rows(Rows.numbered(texts))

    def labels(self, split: str) -> np.ndarray:
        return np.asarray(self.task.splits[split].labels)

    def fit(self, pooling: str) -> list[Heads]:
        """For each of the recipe's seeds, a head on every layer."""
        if pooling not in self.poolings:
            raise JouleRouteError(f"This model's pooling is {' or '.join(self.poolings)}.")
        recipe = self.recipe
        layers = range(1, self.model.backbone.depth + 1)
        own_top = recipe.keeps_classifier and self.model.backbone.classify is not None
        fitted = self.train(pooling, layers, recipe.seeds, recipe.schedule, own_top)
        return [self.calibrate(one)[0] for one in fitted] if recipe.calibrate else fitted

    def fit_one(self, layer: int) -> Heads:
        """A head on this layer alone, with the pooling that does better on the tuning rows."""
        options = [self.train(one, [layer], [0], self.recipe.schedule)[0] for one in self.tried]
        return max(options, key=self.tuning_accuracy)

    def train(
        self,
        pooling: str,
        layers: Sequence[int],
        seeds: Sequence[int],
        schedule: heads.Schedule | None,
        own_top: bool = False,
    ) -> list[Heads]:
        """Heads on these layers, by the schedule or, with none, to convergence."""
        wanted = (len(self.task.classes), pooling, layers, seeds)
        if schedule:
            features = self.features["train"]
            return heads.train(features, self.labels("train"), *wanted, schedule, own_top)
        labels = {"train": self.labels("train"), "tune": self.labels("tune")}
        return heads.converge(self.features, labels, *wanted, own_top, self.recipe.class_weight)

    def calibrate(self, fitted: Heads) -> tuple[Heads, list[float]]:
        """The heads with the temperatures that suit the tuning rows, and those temperatures."""
        class_weight = self.recipe.class_weight
        return heads.calibrate(fitted, self.features["tune"], self.labels("tune"), class_weight)

    def score(self, fitted: Sequence[Heads], split: str) -> Outputs:
        """What each seed's heads say about each row of a split."""
        return heads.score(fitted, self.features_of(split), self.task.splits[split])

    def tuning_accuracy(self, fitted: Heads) -> float:
        """On the tuning rows, averaged over the heads."""
        return float(self.score([fitted], "tune").correct.mean())
