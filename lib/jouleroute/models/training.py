"""The recipe for anyone's data: how long to train, on what, and which cut rivals to train alike."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from jouleroute.backbones.loading import Model
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.files import cache_folder, content_hash, read_json, write_json
from jouleroute.models.adapters import Loss, Recipe, Trainee, cross_entropies
from jouleroute.models.features import extract
from jouleroute.text import Text

ROWS_TO_SEE = 24_000
MOST_PASSES = 20
FEWEST_STEPS = 10


def checkpoints() -> Path:
    return cache_folder() / "checkpoints"


def default_recipe(rows: int, passes: float | None, model: Model) -> Recipe:
    """LoRA of rank 16. Unless told, a small data set gets many passes and a large one gets one."""
    passes = passes or min(max(ROWS_TO_SEE / rows, 1), MOST_PASSES)
    # In a very narrow model, casting costs more than bfloat16's faster products save.
    wide_on_cpu = model.device == "cpu" and model.backbone.width >= 128
    recipe = Recipe(
        steps=1,
        rank=16,
        early_rank=16,
        learning_rate=1e-3,
        head_rate=1e-2,
        batch=min(32, rows),
        bfloat16=wide_on_cpu and torch.cpu._is_avx512_bf16_supported(),
        own_top=model.backbone.classify is not None,
    )
    return with_steps(recipe, math.ceil(passes * rows / recipe.batch))


def with_steps(recipe: Recipe, steps: int) -> Recipe:
    return replace(recipe, steps=steps, warm_up=math.ceil(steps / 10))


def cut_depths(depth: int) -> list[int]:
    """A quarter, a third and half of the layers."""
    return sorted({max(1, depth // part) for part in (4, 3, 2)} - {depth})


@dataclass(frozen=True)
class Plan:
    """A recipe, and how long it and its cut rivals take: in all, and from their checkpoints on."""

    recipe: Recipe
    minutes: float
    minutes_left: float
    files: list[Path]  # to delete with the checkpoints


def plan(trainee: Trainee, rows: Rows, loss: Loss, minutes: float | None) -> Plan:
    """The trainee's recipe, shortened to fit `minutes`.

    A shortened recipe is remembered, since an interrupted job resumes only under the same one.
    """
    recipe, depth, files = trainee.recipe, trainee.encoder.depth, []
    cuts, whole_step = [None, *cut_depths(depth)], trainee.seconds_per_step(rows, loss) / 60
    costs = [whole_step * (cut or depth) / depth for cut in cuts]
    per_step = sum(costs)
    if minutes:
        key = content_hash([trainee.history, repr(recipe), rows.texts, minutes])
        if not (path := checkpoints() / f"plan-{key[:16]}.json").exists():
            steps = min(recipe.steps, int(minutes / per_step))
            if steps < min(recipe.steps, FEWEST_STEPS):
                raise JouleRouteError(
                    f"train_minutes {minutes:g} allows only {steps} steps here. "
                    f"{FEWEST_STEPS} take about {FEWEST_STEPS * per_step:.2g} minutes."
                )
            write_json(path, {"steps": steps})
        recipe, files = with_steps(recipe, read_json(path)["steps"]), [path]
    done = trainee.steps_done(rows, loss, checkpoints(), [replace(recipe, cut=c) for c in cuts])
    whole = recipe.steps * per_step
    return Plan(recipe, whole, max(0.0, whole - float(np.dot(done, costs))), files)


def discard(files: Sequence[Path]) -> None:
    """Delete checkpoints, which hold weights learnt from a user's text, once the model is saved."""
    for path in files:
        # A run that was killed as it wrote one leaves a hidden copy.
        for copy in (path, *path.parent.glob(f".*.{path.name}")):
            copy.unlink(missing_ok=True)


def perturb(texts: Sequence[Text], seed: int = 0, share: float = 0.2) -> list[Text]:
    """Swap about `share` of each text's words for words drawn from all the texts."""
    chance = random.Random(seed)
    sides = [[text] if isinstance(text, str) else text for text in texts]
    pool = [word for parts in sides for part in parts for word in part.split()]

    def changed(part: str) -> str:
        return " ".join(chance.choice(pool) if chance.random() < share else w for w in part.split())

    return [changed(t) if isinstance(t, str) else (changed(t[0]), changed(t[1])) for t in texts]


def teacher_targets(teacher: Model, rows: Rows) -> Rows:
    """The texts and a perturbed copy of each, with the teacher's logits in place of labels."""
    texts = [*rows.texts, *perturb(rows.texts)]
    targets = Rows.numbered(texts, extract(teacher, texts, "asking the teacher").own_logits())
    return replace(targets, named=rows.named and rows.named * 2)


def distilled(logits: Tensor, teacher: Tensor, step: int, progress: float) -> Tensor:
    """Every head learns the teacher's probabilities, and the top one keeps to its logits too."""
    gap = logits[:, -1] - teacher
    drift = (gap - gap.mean(-1, keepdim=True)).square().mean()
    return cross_entropies(logits, teacher.softmax(-1)).mean() + drift / 2


def curve_score(outputs: Outputs) -> float:
    """Accuracy under the entropy gate, averaged from 2 to 6 mean layers: one point is too noisy."""
    curve = [replay(outputs, Gate("entropy", tau)) for tau in np.linspace(0.7, 0, 141)]
    layers, accuracy = [e.layer.mean() for e in curve], [e.correct.mean() for e in curve]
    return float(np.interp(np.linspace(2, 6, 41), layers, accuracy).mean())
