"""The library's methods, against the same methods written out plainly."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tiny
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.task import Rows, Task
from jouleroute.energy.meter import PowerLog
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.recipe import OURS
from jouleroute.fitting.training import class_weights, usual_loss
from jouleroute.models import training
from jouleroute.models.adapters import Recipe, Trainee, cross_entropies
from jouleroute.models.heads import Schedule
from jouleroute.tables.timings import window_joules
from notebooks import code_cells

CLASSES, TICKETS = list(tiny.TOPICS), tiny.tickets(50)
ROWS = Rows.numbered([text for text, _ in TICKETS], [CLASSES.index(label) for _, label in TICKETS])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), "bert")


@pytest.fixture
def work(base):
    return Experiment.build(Task(CLASSES, {"train": ROWS}, {}), load_model(ModelSpec(base), "cpu"))


def test_a_head_is_adamw_on_standardised_features(work):
    x, y = torch.tensor(work.features["train"].layer("mean", 1)), torch.tensor(ROWS.labels)
    x, random = (x - x.mean(0)) / x.std(0).clamp_min(0.05), torch.Generator().manual_seed(7)
    head, bound = torch.nn.Linear(x.shape[1], len(CLASSES)), x.shape[1] ** -0.5
    for part in head.parameters():
        torch.nn.init.uniform_(part, -bound, bound, random)
    # A pass has four batches, so 18 steps take five passes.
    batches = [b for _ in range(5) for b in torch.randperm(len(y), generator=random).split(16)]
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    for step, batch in enumerate(batches):
        optimiser.param_groups[0]["lr"] = 0.05 * (1 - step / len(batches))
        optimiser.zero_grad()
        F.cross_entropy(head(x[batch]), y[batch]).backward()
        optimiser.step()
    (ours,) = work.train("mean", [1], [7], Schedule(0.05, batch=16, epochs=2, least_steps=18))
    np.testing.assert_allclose(
        ours.logits(work.features["train"])[:, 0], head(x).detach(), atol=1e-3
    )


def test_training_is_adamw_with_a_warm_up_and_a_clipped_gradient(base, tmp_path):
    def loss(logits, labels, *_):
        return -logits.log_softmax(-1)[torch.arange(len(labels)), :, labels].mean()

    recipe = Recipe(steps=5, batch=10, warm_up=2, learning_rate=0.01, head_rate=0.1)
    ours, plain = Trainee(base, CLASSES, recipe).fit(ROWS, loss, tmp_path), []
    trainee = Trainee(base, CLASSES, recipe)
    heads, inputs = list(trainee.heads.parameters()), trainee.encoder.tokenize(ROWS.texts)
    optimiser = torch.optim.AdamW([{"params": trainee.weights[: -len(heads)]}, {"params": heads}])
    for step, batch in enumerate(np.random.default_rng(0).permutation(50).reshape(5, 10)):
        for group, rate in zip(optimiser.param_groups, [0.01, 0.1]):
            group["lr"] = rate * min((step + 1) / 2, 1 - step / 5)
        optimiser.zero_grad()
        value = loss(trainee.logits([inputs[i] for i in batch]), torch.tensor(ROWS.labels[batch]))
        value.backward()
        torch.nn.utils.clip_grad_norm_(trainee.weights, 1.0)
        optimiser.step()
        plain.append(value.item())
    np.testing.assert_allclose(ours, plain, rtol=1e-3)


@pytest.mark.parametrize("labelled", [True, False])
def test_the_notebooks_loss_is_the_one_written_out_and_the_one_that_rivals_get(work, labelled):
    work = replace(work, recipe=replace(OURS, class_weight="balanced"), labelled=labelled)
    random, classes = torch.Generator().manual_seed(0), torch.tensor(ROWS.labels)
    logits, teacher = (torch.randn(shape, generator=random) for shape in [(50, 4, 3), (50, 3)])
    logs = logits.log_softmax(-1)
    if labelled:
        expected = np.mean([-logs[classes == c, :, c].mean() for c in range(3)])
    else:
        drift = (logits[:, -1] - teacher).var(-1, correction=0).mean()
        expected = -(teacher.softmax(-1)[:, None] * logs).sum(-1).mean() + drift / 2
    (cell,) = (c for c in code_cells("01b") if "def from_labels" in "".join(c["source"]))
    names = {"cross_entropies": cross_entropies, "weights": class_weights(work)}
    exec("".join(cell["source"]), names := names | {"run": SimpleNamespace(measuring=False)})
    rivals = usual_loss(work) if labelled else training.distilled
    for loss in (names["from_labels" if labelled else "from_teacher"], rivals):
        value = loss(logits, classes if labelled else teacher, 0, 0.0)
        assert value.item() == pytest.approx(float(expected), rel=1e-5)


def test_net_energy_takes_away_the_idle_power_at_the_middle_of_the_window():
    watts, edges = np.array([2.0, 2, 11, 11, 9, 9, 5, 5]), np.arange(9.0)
    log = PowerLog(Path("log"), "none", "invented", edges, np.ones(8), watts, watts < 0, 0)
    before, window, after = ({"start": start, "end": start + 2} for start in (0, 2, 6))
    assert window_joules(log, window, [before, after]) == pytest.approx((22, 22 - 2 * 3))
