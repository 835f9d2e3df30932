"""Training again as the data grows: no model is judged on rows that it learnt from."""

from dataclasses import replace
from pathlib import Path

import pytest

import tiny
from jouleroute import JouleRouteError, Router, Run, pipeline, run_study
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data import splitting
from jouleroute.data.task import Rows
from jouleroute.files import read_json, write_json
from jouleroute.measure.experiments import describe
from jouleroute.models import adapters, training
from jouleroute.models.adapters import Recipe, Trainee, joint
from jouleroute.study import inputs, settings
from jouleroute.study.run import open_run
from jouleroute.tables.verify import verify
from notebooks import execute

TICKETS = tiny.tickets(240)
NEW_CLASS = [(f"my parcel is {tiny.word(number)}", "parcel") for number in range(40)]
QUICK = {"seeds": [0], "tolerance": 0.2, "device": "cpu", "train": True, "train_passes": 1}
STAGES = {"only": ["01", "01b", "02"], "report": False}
HEADS_ONLY = {"only": ["02"], "report": False}
RECIPE = Recipe(steps=1, batch=4, own_top=False)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), "bert", depth=2)


def task_of(path, rows, header=("text", "label"), **changes):
    data = tiny.write_csv(path / "data.csv", rows, header)
    return inputs.load_task(settings.for_data(data).changed({"data": data, **changes}))


def held_out(task):
    return {text for name in ("tune", "certify", "report") for text in task.splits[name].texts}


def train(model, texts, folder, named=None, recipe=RECIPE):
    trainee = Trainee(model, ["a", "b"], recipe)
    rows = replace(Rows.numbered(texts, [0] * len(texts)), named=named)
    trainee.fit(rows, joint, folder.parent / "checkpoints")
    trainee.save(folder, with_heads=True)
    return str(folder)


@pytest.mark.parametrize("role", ["model", "adapter", "rival", "exit_adapter"])
def test_no_row_of_an_earlier_training_or_its_relative_is_held_out(role, base, tmp_path):
    texts = [text for text, _ in TICKETS]
    first = train(base, [f"{text.upper()}9!" for text in texts[:60]], tmp_path / "first")
    second = train(first, texts[60:120], tmp_path / "second")
    plain = task_of(tmp_path, TICKETS, model=base)
    task = task_of(tmp_path, TICKETS, **{"model": base, role: second})
    assert held_out(plain) & set(texts[:60]) and held_out(plain) & set(texts[60:120])
    assert held_out(task) == held_out(plain) - set(texts[:120])
    assert task.split_hash != plain.split_hash  # so a notebook that began with the other rows stops


def test_the_record_covers_whole_models_customers_and_test_data_and_holds_no_text(base, tmp_path):
    customers = [f"customer{tiny.word(number)}" for number in range(len(TICKETS))]
    texts = [f"zebra {name}" for name in customers[:100]]
    model = train(base, texts, tmp_path / "model", customers[:100], replace(RECIPE, rank=0))
    stored = b"".join(path.read_bytes() for path in Path(model).iterdir())
    assert b"zebra" not in stored and b"customer" not in stored

    rows = [(*row, name) for row, name in zip(TICKETS, customers)]
    task = task_of(tmp_path, rows, ("text", "label", "who"), model=model, group_column="who")
    assert set(range(100)) <= set(task.splits["train"].ids)

    test = [(text, "film") for text in [*texts, "a new one"]]
    task = task_of(tmp_path, TICKETS, model=model, test_data=tiny.write_csv(tmp_path / "t", test))
    assert task.splits["report"].texts == ["a new one"]
    with pytest.raises(JouleRouteError, match="trained on every row of the test data"):
        task_of(tmp_path, TICKETS, model=model, test_data=tiny.write_csv(tmp_path / "t", test[:-1]))


@pytest.mark.parametrize("recorded", [True, False])
def test_an_adapter_with_no_record_counts_as_someone_elses(base, tmp_path, recorded):
    adapter = train(base, ["some text"], tmp_path / "adapter")
    if not recorded:
        config = read_json(Path(adapter, "config.json"))
        write_json(Path(adapter, "config.json"), {"id2label": config["id2label"]})
    assert describe(load_model(ModelSpec(adapter), "cpu"))["fine_tuned_elsewhere"] != recorded


def test_add_a_class_and_train_on_month_after_month(base, tmp_path, monkeypatch, no_kernels):
    monkeypatch.chdir(tmp_path)
    data = tiny.write_csv(tmp_path / "bank.csv", TICKETS)
    first = run_study(data=data, model=base, **QUICK, **STAGES)
    learnt = set(inputs.load_task(first.settings).splits["train"].texts)
    assert not list(training.checkpoints().iterdir())

    branch = run_study(from_run=first.folder, out="strict", tolerance=0.1, **HEADS_ONLY)
    assert verify(branch.folder) and Router.load("strict/router").classes == list(tiny.TOPICS)

    tiny.write_csv(data, NEW_CLASS + TICKETS)
    with pytest.raises(JouleRouteError, match="would replace .*trained, which it reads"):
        run_study(data=data, model="runs/bank/trained", out="runs/bank", **QUICK, **STAGES)
    # Another seed would hold out many of the rows that the first model learnt.
    second = run_study(data=data, model="runs/bank/trained", split_seed=1, **QUICK, **STAGES)
    assert second.folder == Path("runs/bank-2") and verify(first.folder)
    assert "parcel" in Router.load(second.folder / "router").classes
    task = inputs.load_task(second.settings)
    assert not learnt & held_out(task)

    learnt |= set(task.splits["train"].texts)
    changes = {"data": data, "model": "runs/bank-2/router/adapter", "split_seed": 2}
    third = open_run(None, None, changes, keep_settings=False)
    assert third.folder == Path("runs/bank-3")
    assert not learnt & held_out(inputs.load_task(third.settings))

    for path in (path for path in tmp_path.glob("runs/**/*") if path.is_file()):
        assert not any(text.encode() in path.read_bytes() for text, _ in NEW_CLASS), path
        assert b"/.draft" not in path.read_bytes(), path


def test_a_branch_that_fails_leaves_no_folder(base, tmp_path, monkeypatch):
    data, earlier = tiny.write_csv(tmp_path / "bank.csv", TICKETS), tmp_path / "run"
    execute("01", data=data, model=base, run_dir=earlier, device="cpu")

    def failing(*_, **__):
        raise JouleRouteError("The disk is full.")

    monkeypatch.setattr(pipeline, "_execute", failing)
    with pytest.raises(JouleRouteError, match="The disk is full.\nNothing was left"):
        run_study(from_run=earlier, out=tmp_path / "new", tolerance=0.1, **HEADS_ONLY)
    assert not (tmp_path / "new").exists() and verify(earlier)


def test_a_run_killed_while_training_a_cut_resumes_there(base, tmp_path, monkeypatch, capsys):
    data = tiny.write_csv(tmp_path / "bank.csv", TICKETS)
    execute("01", data=data, model=base, run_dir=tmp_path / "run", device="cpu")
    checkpoint, written = Trainee._checkpoint, []

    def dying(self, path, optimiser, losses):
        checkpoint(self, path, optimiser, losses)
        if path.parent == training.checkpoints():
            written.append((self.recipe.cut, len(losses)))
            if written[-1] == (1, 2):
                raise KeyboardInterrupt

    monkeypatch.setattr(adapters, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(Trainee, "_checkpoint", dying)
    monkeypatch.setattr(Trainee, "seconds_per_step", lambda *_: 60.0)
    asked = {"run_dir": tmp_path / "run", "train_passes": 2, "train_minutes": 100}
    with pytest.raises(KeyboardInterrupt):
        execute("01b", **asked)
    assert "Resuming" not in capsys.readouterr().err
    steps = execute("01b", **asked)["recipe"].steps
    assert written == [(cut, step + 1) for cut in (None, 1) for step in range(steps)]
    said = capsys.readouterr().err
    assert "Resuming an interrupted" in said and f"About {(steps - 2) / 2:.1f} minutes" in said
    assert not list(training.checkpoints().iterdir())


def test_a_saved_adapter_loads_on_the_device_that_trained_it(base, tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "load_model", lambda spec, device: device)
    assert Trainee(ModelSpec(base), ["a", "b"], RECIPE, "cpu:1").load_saved(tmp_path) == "cpu:1"


def test_a_run_whose_rows_would_be_split_otherwise_has_to_start_again(base, tmp_path):
    """Version 0.1 held out rows that differ only in a number, each as an independent one."""
    rows = [(f"{tiny.word(n % 70)} order {n}", "ab"[n % 2]) for n in range(200)]
    folder = tmp_path / "run"
    data = tiny.write_csv(tmp_path / "orders.csv", rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "links", lambda texts, named=None: [[text] for text in texts])
        execute("01", data=data, model=base, run_dir=folder, device="cpu")
        execute("02", run_dir=folder, seeds=[0])
    assert sum(Run(folder).facts("task")["rows"].values()) == 200
    with pytest.raises(JouleRouteError, match="other rules for related.*from notebook 01"):
        execute("02", run_dir=folder, seeds=[1])
    execute("01", run_dir=folder)
    held = [text.split()[0] for text in held_out(inputs.load_task(Run(folder).settings))]
    assert len(held) == len(set(held)) and not Run(folder).done("02")
