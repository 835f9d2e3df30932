"""Train an experiment's model: what it learns from, its loss, and the whole of it in one call."""

import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from jouleroute.backbones.loading import Model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.task import Rows
from jouleroute.fitting.experiment import Experiment
from jouleroute.models import training
from jouleroute.models.adapters import Loss, Recipe, Trainee, cross_entropies
from jouleroute.models.heads import Heads
from jouleroute.models.logistic import row_weights


def targets(work: Experiment) -> Rows:
    """The training rows with their labels or, if they have none, with the model's logits."""
    rows = work.task.splits["train"]
    return rows if work.labelled else training.teacher_targets(work.model, rows)


def class_weights(work: Experiment) -> Tensor:
    """(classes,): the weight in training of a row of each class. All are 1 unless asked."""
    labels = work.labels("train")
    by_row = row_weights(labels, work.recipe.class_weight)
    by_class = torch.ones(len(work.task.classes))
    by_class[labels] = torch.tensor(by_row, dtype=torch.float32)
    return by_class


def usual_loss(work: Experiment) -> Loss:
    """The loss that notebook 01b shows, before any reader's edit."""
    weights = class_weights(work)

    def weighted(logits: Tensor, labels: Tensor, step: int, progress: float) -> Tensor:
        losses = cross_entropies(logits, labels)
        return (losses * weights.to(labels.device)[labels, None]).mean()

    return weighted if work.labelled else training.distilled


def train(
    work: Experiment, spec: ModelSpec, recipe: Recipe, folder: Path, keep: bool = False
) -> tuple[Model, Heads]:
    """Train the model `spec` on the experiment's rows, save it in `folder`, and load it from there.

    To `keep` the last checkpoint in `folder` lets a later call skip the training.
    """
    trainee = Trainee(spec, work.task.classes, recipe, work.model.device)
    trainee.fit(targets(work), usual_loss(work), folder if keep else training.checkpoints())
    trainee.save(folder, with_heads=False)
    if not keep:
        training.discard(trainee.checkpoints)
    model = replace(trainee.load_saved(folder), asked_device=work.model.asked_device)
    return model, trainee.exit_heads()


def trained_to_exit(work: Experiment, seed: int) -> Experiment:
    """The experiment on its model after training. The adapter lasts as long as that model does."""
    usual = training.default_recipe(len(work.task.splits["train"]), None, work.model)
    recipe = replace(usual, own_top=False, seed=seed)
    folder = Path(tempfile.mkdtemp(prefix="jouleroute-"))
    model, _ = train(work, work.model.source.spec, recipe, folder)
    weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
    return work.on(model, ["train", "tune"])
