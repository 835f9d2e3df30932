"""Editing a choice in a cell changes the result, and the run verifies with no notebook."""

import numpy as np
import pytest

import tiny
from editing import edit
from jouleroute import JouleRouteError, Router, Run
from jouleroute.data.task import Rows
from jouleroute.measure import experiments
from jouleroute.models import training
from jouleroute.models.adapters import Recipe, Trainee
from jouleroute.tables import costs
from jouleroute.tables.verify import verify
from notebooks import composed, execute
from stored import FIRST

GRID = "sorted({0.0, *(selection.rescale(step, len(classes)) for step in steps)})"


def test_an_edited_grid_and_schedule_give_the_router(heads_run, monkeypatch):
    before = Run(heads_run).outputs("report").entropy
    edit(monkeypatch, GRID, "[0, 0.0123]")
    edit(monkeypatch, "epochs=6, least_steps=300", "epochs=1, least_steps=0")
    execute("02", run_dir=heads_run)
    run = Run(heads_run)
    assert Router.load(heads_run / "router").threshold == 0.0123
    # After a few steps, the first head is still close to a coin toss.
    assert run.outputs("report").entropy[..., 0].mean() > before[..., 0].mean()
    assert experiments.reopen(run).recipe.schedule.epochs == 1
    verify(heads_run)


def test_a_grid_edited_on_evidence_is_not_credited_with_the_timed_threshold(tmp_path, monkeypatch):
    timed = Run(FIRST / "published").table("certified").threshold[0]
    edit(monkeypatch, GRID, "[0, 0.0123]")
    for stage in ("02", "03"):
        execute(stage, evidence=FIRST / "published", run_dir=tmp_path)
    run = Run(tmp_path)
    assert set(run.table("certified").threshold) == {0.0123}
    assert costs.live_thresholds(run)["certified"] == timed
    assert "certified" not in costs.timed_points(run)


@pytest.mark.parametrize("grid", ["[0.1, 0.2]", "[0, 0.2, 0.1]"])
def test_a_grid_that_does_not_rise_from_full_depth_is_refused(grid, tmp_path, monkeypatch):
    edit(monkeypatch, GRID, grid)
    with pytest.raises(JouleRouteError, match="has to start at 0"):
        execute("02", evidence=FIRST / "published", run_dir=tmp_path)


def test_a_router_is_not_kept_beside_another_grid(heads_run, tmp_path, monkeypatch):
    edit(monkeypatch, GRID, "[0, 0.0123]")
    with pytest.raises(JouleRouteError, match="router/, which was made with another grid"):
        execute("02", evidence=heads_run, run_dir=tmp_path / "edited")


def test_candidates_and_a_limit_edited_on_evidence_change_only_the_protocol(tmp_path, monkeypatch):
    published = Run(FIRST / "published")
    edit(monkeypatch, "levels = [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99, ", "levels = [0.97, ")
    edit(monkeypatch, "limit = 0.01", "limit = 0.04")
    for stage in ("02", "05"):
        execute(stage, evidence=published.folder, run_dir=tmp_path)
    run = Run(tmp_path)
    verdicts = run.table("banking77_guard")
    assert set(verdicts.threshold) == {0.97} and verdicts.passed.all()
    assert run.table("guard_strictness").harm_rate.max() == 0.04
    assert run.table("explore_result").equals(published.table("explore_result"))
    page = " ".join(composed(run).split())
    assert "has to be at most 4%" in page and "It is not the policy that was timed" in page
    verify(tmp_path)


def test_an_edited_loss_trains_and_resumes_no_checkpoint_of_the_old_one(tmp_path, monkeypatch):
    data, folder = tiny.write_csv(tmp_path / "t.csv", tiny.tickets(200)), tmp_path / "run"
    execute(
        "01", data=data, model=tiny.save(tmp_path / "bert", "bert"), device="cpu", run_dir=folder
    )
    monkeypatch.setattr(training, "discard", lambda files: None)  # as if it had been interrupted

    def first_losses():
        execute("01b", run_dir=folder, train_passes=0.5)
        return np.array([losses[0] for losses in Run(folder).facts("training_steps").values()])

    before = first_losses()
    edit(monkeypatch, "losses = cross_entropies(", "losses = 3 * cross_entropies(")
    np.testing.assert_allclose(first_losses(), 3 * before, rtol=1e-3)


LOSS = """
scale = 2.0
def helper(logits):
    return logits.square().mean()
def loss(logits, labels, step, progress, shift=1.0):
    return scale * helper(logits) + shift
"""


def test_a_checkpoint_resumes_only_if_nothing_that_its_loss_uses_was_edited(tmp_path):
    base, recipe = tiny.save(tmp_path / "bert", "bert"), Recipe(steps=1, batch=2)
    rows = Rows.numbered(["hotel refund", "film plot"], [0, 1])

    def loss_in(cell):
        exec(cell, names := {"__name__": "__main__"})
        return names["loss"]

    Trainee(base, "ab", recipe).fit(rows, loss_in(LOSS), tmp_path)
    fresh = Trainee(base, "ab", recipe)
    edits = [("", ""), ("2.0", "3.0"), ("square", "abs"), ("1.0", "0.5"), (" + ", " - ")]
    losses = [loss_in(LOSS.replace(*one)) for one in edits]
    done = [fresh.steps_done(rows, loss, tmp_path, [recipe]) for loss in losses]
    assert done == [[1], [0], [0], [0], [0]]
