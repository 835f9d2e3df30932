"""The recipes, cell by cell, on tiny models and a task that they can learn."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from transformers import AutoModel

import tiny
from jouleroute import Run
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.task import Rows, Task
from jouleroute.measure import timing
from jouleroute.models.adapters import Recipe, Trainee
from jouleroute.models.heads import Heads, uncached_logits
from jouleroute.study import benchmarks
from jouleroute.tables import contenders
from jouleroute.tables.contenders import Contender
from jouleroute.tables.verify import verify
from notebooks import execute

CLASSES = ["negative", "positive"]
TICKETS = [(text, CLASSES.index(label)) for text, label in tiny.tickets(200, CLASSES)]
ROWS = Rows.numbered(*zip(*TICKETS))
TUNE = ROWS.take(range(160, 200))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_trained(tmp_path_factory.mktemp("teacher"), CLASSES, TICKETS[:100])


@pytest.fixture
def run_recipe(teacher, tmp_path, monkeypatch):
    splits = {"train": ROWS.take(range(160)), "tune": TUNE, "report": TUNE}
    monkeypatch.setattr(benchmarks, "sst2", lambda: Task(CLASSES, splits, {}))
    out, base = tmp_path / "adapter", str(tmp_path / "base")
    # The recipes' rates suit a pretrained model, so the base is the teacher without its classifier.
    AutoModel.from_pretrained(teacher).save_pretrained(base)
    tiny.tokenizer("bert").save_pretrained(base)

    def run(name, **parameters):
        execute(f"recipes/{name}.ipynb", out=str(out), base=base, bfloat16=False, **parameters)
        return out, json.loads((out / "training.json").read_text())

    return run


def accuracy_of_saved(folder, heads=None):
    backbone = load_model(ModelSpec(str(folder)), "cpu").backbone
    logits = uncached_logits(backbone, heads or Heads.shipped_with(folder), TUNE.texts)
    return (logits[:, -1].argmax(-1) == TUNE.labels).mean()


def test_the_plain_recipe_learns_and_saves_a_classifier_with_class_names(run_recipe):
    out, record = run_recipe("train_adapter", steps=15)
    assert record["held_out_accuracy"] > 0.7
    assert accuracy_of_saved(out, Heads.none(tiny.DEPTH)) == pytest.approx(
        record["held_out_accuracy"]
    )
    assert load_model(ModelSpec(str(out)), "cpu").source.classes == CLASSES


def test_the_exit_aware_recipe_saves_the_best_of_its_six_trials(run_recipe):
    out, record = run_recipe("train_exit_aware_adapter", trial_steps=2, final_steps=6)
    best = max(record["trials"], key=lambda trial: trial["score"])
    assert (len(record["trials"]), record["chosen"]) == (6, best["name"])
    assert accuracy_of_saved(out) == pytest.approx(best["full_depth"])


def test_the_narrow_recipe_saves_its_best_trial_and_cuts_trained_alike(run_recipe, teacher):
    out, record = run_recipe(
        "train_narrow_adapter", revision=None, teacher=teacher, steps=20, taught_steps=10, cuts=[2]
    )
    scores = [trial["score"] for trial in record["trials"]]
    chosen = record["trials"][np.argmax(scores)]
    assert record["chosen"] == chosen["name"]
    assert accuracy_of_saved(out) == pytest.approx(chosen["full_depth"])
    assert chosen["full_depth"] > 0.7
    assert Heads.shipped_with(out / "cut-2").layers == (2,)
    assert accuracy_of_saved(out / "cut-2") == pytest.approx(record["cuts"]["2"])


def test_the_timed_exports_answer_as_their_models_do(tiny_study, tmp_path, monkeypatch):
    settings = yaml.safe_load(Path(tiny_study).read_text())
    base, adapter = tiny.save(tmp_path / "base", "bert"), tmp_path / "exits"
    Trainee(base, CLASSES, Recipe(1, own_top=False)).save(adapter, with_heads=True)
    Trainee(base, CLASSES, Recipe(1, cut=2)).save(adapter / "cut-2", with_heads=True)
    settings |= {"exit_base": base, "exit_adapter": str(adapter), "narrow_adapter": str(adapter)}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings | {"rival": settings["model"]}))
    for stage in ("01", "02"):
        execute(stage, study=str(tmp_path / "study.yaml"), run_dir=tmp_path / "run")
    monkeypatch.setattr(
        contenders, "of", lambda _: defaultdict(lambda: Contender("", "", "", "exit"))
    )
    monkeypatch.setattr(timing, "in_fresh_process", lambda function, *rest: function(*rest))
    monkeypatch.setattr(timing, "LATENCY_TEXTS", 2)
    monkeypatch.setattr("jouleroute.measure.turns.REST_SECONDS", 0)
    folders = {"run_dir": tmp_path / "run", "gates_from": tmp_path / "run", "out": tmp_path / "out"}
    execute("recipes/time_exports.ipynb", **folders, cuts=[2], rounds=1)

    table = Run(tmp_path / "out").table("exports").set_index("key")
    in_float32 = Run(tmp_path / "run").outputs("report").correct[0, :, -1].mean()
    assert table.accuracy["full"] == pytest.approx(in_float32, abs=0.05)
    assert (table.layers["narrow-cut-2"], table.speed["rival"]) == (2, 1)
    assert verify(tmp_path / "out")[1] == 1
