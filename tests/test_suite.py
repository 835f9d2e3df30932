"""The suite: its tasks, a tiny one from end to end, and its tables against plain arithmetic."""

import os
import shutil
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from papermill.engines import papermill_engines
from sklearn.metrics import accuracy_score, recall_score
from transformers import AutoModel

import tiny
from jouleroute import JouleRouteError, Router, Run, run_study
from jouleroute.cli import main
from jouleroute.data.task import Rows
from jouleroute.energy.meters import find_meter
from jouleroute.files import BUNDLED
from jouleroute.measure import experiments, runtimes, static, timing
from jouleroute.measure.suite_rivals import Rivals
from jouleroute.measure.timing import Timer
from jouleroute.study import suite as planning
from jouleroute.study import suite_tasks as tasks
from jouleroute.tables.suite_results import FAMILIES, STATIC, THEN, Design, Result
from jouleroute.tables.timings import read_rounds
from jouleroute.tables.verify import verify
from kernelless import Kernelless
from notebooks import execute
from standins import World

QUICK = {"max_loss": 0.3, "shares": [0.5, 0.15, 0.25, 0.1], "window_seconds": 0.01, "meter": "none"}
MODELS, ROWS = (dict.fromkeys(tasks.SOURCES, value) for value in ("model", 6000))
PLAN = planning.Plan(MODELS, ROWS, [0, 1, 2], {}, 3, 12, 2000)


@pytest.mark.real
@pytest.mark.parametrize(
    ("task", "train", "test", "classes"),
    [
        ("banking77", 10_003, 3080, 77),
        ("goemotions", 36_308, 4590, 28),
        ("sick", 4500, 4927, 3),
        ("ag_news", 4000, 3600, 4),
        ("tweets", 14_712, 6960, 3),
        ("r8", 5485, 2189, 8),
    ],
)
def test_a_task_has_its_published_rows_and_classes(task, train, test, classes):
    tables = [tasks.table(task, part) for part in ("train", "test")]
    assert [(len(one), one.label.nunique()) for one in tables] == [
        (train, classes),
        (test, classes),
    ]


@pytest.mark.real
def test_a_seed_changes_the_draw_and_a_rehearsal_reads_no_test_row(monkeypatch):
    (first, test), (second, again) = (tasks.draw("tweets", 500, seed, False) for seed in (0, 1))
    assert 490 < len(first) <= 500 and len(set(first.index) & set(second.index)) < 50
    assert test.equals(again)
    table = tasks.table
    monkeypatch.setattr(tasks, "table", lambda task, part: part == "train" and table(task, part))
    train, held_out = tasks.draw("sick", 6000, 1, rehearsal=True)
    assert len(held_out) == 1500 and 2900 < len(train) <= 3000
    assert not set(train.index) & set(held_out.index)


def test_a_training_row_that_is_related_to_a_test_row_is_left_out(monkeypatch):
    texts = {"train": ["Where is my card?", "The app is down"], "test": ["where is my card"]}
    monkeypatch.setattr(tasks, "table", lambda _, part: pd.DataFrame({"text": texts[part]}))
    assert tasks.draw("banking77", 9, 0, False)[0].text.tolist() == ["The app is down"]


def test_pairs_that_share_a_sentence_are_one_observation():
    texts = ["a cat | a dog", "a dog | a fox", "a hen | an owl"]
    assert tasks.related("sick", texts).tolist() == [0, 0, 1]
    assert tasks.related("r8", texts).tolist() == [0, 1, 2]


def test_every_tasks_first_seed_comes_first_and_a_filter_may_be_typed_in_any_way():
    assert [job.seed for job in planning.jobs(PLAN)] == [0] * 6 + [1] * 6 + [2] * 6
    assert len({job.work for job in planning.jobs(PLAN)}) == 18
    for asked in (("r8", 2), ("[r8]", "[2]"), (["r8"], "2"), (None, None, ["r8-2"])):
        assert [job.name for job in planning.jobs(PLAN, *asked)] == ["r8-2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-p tasks tweet", "no task 'tweet'. Did you mean tweets"),
        ("--only r8-7", "no run 'r8-7'"),
        ("-p seeds -1", "A seed is a whole number"),
        ("-p rows many", "rows is a whole number"),
        ("-p changes {tolerence:1}", "no setting"),
        (f"--evidence {planning.PUBLISHED} -p seeds 0", "pick what to measure"),
        ("--from elsewhere", "no --from"),
    ],
)
def test_a_mistake_is_refused_before_any_work(flags, message, tmp_path, capsys, no_kernels):
    assert main(["run", "suite", "--out", str(tmp_path / "suite"), *flags.split()]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "suite").exists()


@pytest.fixture(scope="module")
def tiny_suite(tmp_path_factory):
    """One task and seed, which runs alone, and is killed once as it is about to be timed."""
    folder, started = tmp_path_factory.mktemp("suite"), []
    asked = {"out": folder / "suite", "model": tiny.save(folder / "bert", "bert", depth=2)}
    asked |= {"rehearse": True, "rows": 200, "tasks": "sick", "changes": QUICK}

    def started_here(function, *arguments):
        started.append(function)
        return function(*arguments)

    def killed(*_):
        raise JouleRouteError("killed")

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(papermill_engines._engines, None, Kernelless)
        batch = {"chunk_tokens": 256, "examples_per_second": {256: 1.0}}
        patch.setattr(Timer, "saturate", lambda *_: batch)
        patch.setattr("jouleroute.measure.turns.REST_SECONDS", 0)
        patch.setattr(timing, "LATENCY_TEXTS", 5)
        patch.setattr(timing, "in_fresh_process", killed)
        with pytest.raises(JouleRouteError, match="killed"):
            run_study("suite", only=["sick-1"], **asked)
        patch.setattr(timing, "in_fresh_process", started_here)
        alone = run_study("suite", only=["sick-1"], **asked)
        assert list(alone.manifest["stages"]) == ["sick-1"]
        run = run_study("suite", seeds=1, **asked)
        assert len(started) == 3, "a finished run is not measured again"
        with pytest.raises(JouleRouteError, match="holds sick-1 under another plan"):
            run_study("suite", **asked | {"rows": 300})
        del asked["tasks"]
        plan = execute("07", **asked, evidence=run.folder, run_dir=folder / "again")["plan"]
        return run, planning.jobs(plan, "sick")[1]


@pytest.mark.real
def test_the_planned_gains_are_between_each_familys_best_design_at_deploys_cost(tiny_suite):
    run, job = tiny_suite
    result, accuracy = Result(run, job.name), run.table("suite_designs").set_index("name").accuracy
    planned = run.table("suite").set_index("against")
    assert planned.delta["static"] == pytest.approx(accuracy["words"] - accuracy["neither"])
    assert planned.delta["cascades"] == pytest.approx(accuracy["both"] - accuracy["words"])
    assert planned.p_holm.tolist() == pytest.approx((6 * planned.p).clip(upper=1).tolist())
    assert {"cut-1, then cut-2", f"{STATIC}, then cut-2"} < set(result.members("neither"))
    assert set(result.members("words")) - set(result.members("neither")) == {
        "cascade-1",
        "cascade-2",
    }
    for budget in (1, 1.5, 2):
        for family in FAMILIES:
            assert result.layers(result.best(family, budget), "choice") <= budget
        best = result.correct(result.best("neither", budget), "choice").mean()
        assert best >= result.correct(Design("cut-1"), "choice").mean()


@pytest.mark.real
def test_no_test_row_chooses_a_design(tiny_suite):
    run, job = tiny_suite
    result, blind = Result(run, job.name), Result(run, job.name)
    blind.arrays = {name: one for name, one in blind.arrays.items() if "test" not in name}
    assert [*map(blind.best, FAMILIES)] == [*map(result.best, FAMILIES)]


@pytest.mark.real
def test_what_is_scored_is_the_folder_that_a_user_gets(tiny_suite):
    run, job = tiny_suite
    test, users = pd.read_csv(job.test), Run(job.work / "run")
    assert users.settings.split_seed == users.facts("training")["recipe"]["seed"] == 1
    given = Router.load(users.folder / "deploy")(test.text)
    labels, result = [one.label for one in given], Result(run, job.name)
    assert [one.layer for one in given] == result.answers(Design("deploy")).layers.tolist()
    row = run.table("suite_deploy").iloc[0]
    assert row.accuracy == pytest.approx(accuracy_score(test.label, labels))

    whole = np.take(result.facts["classes"], result.answers(result.whole).prediction)
    common = test.label.value_counts().loc[lambda rows: rows >= 20].index
    ours, theirs = (
        recall_score(test.label, x, labels=common, average=None) for x in (labels, whole)
    )
    assert row.worst_change == pytest.approx((ours - theirs).min())


@pytest.mark.real
def test_a_rival_that_is_timed_answers_as_its_replay_does(tiny_suite, tmp_path):
    run, job = tiny_suite
    users, texts = Run(job.work / "run"), pd.read_csv(job.test).text.tolist()
    rivals, result = (
        Rivals(users, experiments.reopen(users), texts, tmp_path),
        Result(run, job.name),
    )
    assert [one.contender.key for one in rivals.scored()] == [*result.contenders]
    for key in (f"cut-1{THEN}cut-2", f"{STATIC}{THEN}cut-1", "cascade-2", "tfidf"):
        halfway = result.outputs(key, "test").layers.mean()
        design = result.within(key, halfway, "test")
        served, replayed = np.transpose(rivals.loader(design)()(texts)), result.answers(design)
        assert len(set(replayed.layers)) == 1 + (key != "tfidf")
        assert (served == np.array(replayed)).mean(1).min() >= 0.95, key


@pytest.mark.real
def test_a_static_embedding_is_the_models_mean_for_that_token_alone(tiny_suite):
    work = experiments.untrained(Run(tiny_suite[1].work / "run"))
    table, tokenizer = static.distilled(work, []), work.model.backbone.tokenizer
    tokens = np.flatnonzero(table.rows)[:3]
    opening, closing = tokenizer("").input_ids
    alone = torch.tensor([[opening, one, closing] for one in tokens])
    model = AutoModel.from_pretrained(work.model.source.spec.name)
    expected = model(alone).last_hidden_state.mean(1).detach().numpy()
    harmonic = sum(1 / rank for rank in range(2, len(tokenizer) + 2))
    weights = 1e-4 / (1e-4 + 1 / (tokens + 2) / harmonic)
    found = table.vectors[table.rows[tokens]] / weights[:, None]
    np.testing.assert_allclose(found - found[0], expected - expected[0], atol=1e-4)


def test_a_stored_suite_of_mixtures_verifies_and_gives_its_planned_result_again(tmp_path):
    stored = BUNDLED / "tests/stored/v3/suite"
    assert verify(stored)[1] == 1
    with pytest.raises(SystemExit):
        execute("07", evidence=stored, run_dir=tmp_path)
    assert Run(tmp_path).table("suite").equals(Run(stored).table("suite"))
    verify(tmp_path)


@pytest.mark.real
def test_the_evidence_verifies_holds_no_text_and_names_its_departures(tiny_suite, tmp_path):
    run, job = tiny_suite
    assert verify(run.folder)[1] == 7
    stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert not [t for t in pd.read_csv(job.work / "test.csv").text if t[:25].encode() in stored]
    assert b"Run with rehearsal True" in stored and b"no run for BANKING77" in stored
    assert Run(run.folder.parent / "again").table("suite").equals(run.table("suite"))
    altered = shutil.copytree(run.folder, tmp_path / "altered")
    (altered / "outputs/sick-1.npz").write_bytes(b"")
    with pytest.raises(JouleRouteError, match="sick-1.npz was altered"):
        verify(altered)


@pytest.mark.real
def test_with_a_meter_the_cost_is_in_joules_too(tiny_suite, tmp_path, monkeypatch):
    run, job = tiny_suite
    served, world = Result(run, job.name), World(tmp_path / "world", meter="rapl")

    def load(key):
        """The whole model takes twice as long as any other, at the same power."""
        seconds, watts = 0.02 if key == "cut-2" else 0.01, 9
        return lambda: lambda texts: world.work(seconds * len(texts), watts) or texts

    monkeypatch.setattr(timing, "in_fresh_process", lambda function, *rest: function(*rest))
    with world:
        again = Run.begin(job.name, "suite", tmp_path / "suite")
        again.save_facts(job.name, served.facts)
        again.save_arrays(job.name, served.arrays)
        timer, rows = Timer(again, "cpu", *find_meter("rapl", "cpu")), Rows.numbered("abcdef")
        timer.in_fresh_processes(job.name, {k: load(k) for k in served.latencies}, rows, 2, 1, 3)
    again.finish()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "remaining", lambda *_: [])
        variables = execute("07", run_dir=tmp_path / "suite")
    assert variables["shipped"].energy["sick"] == pytest.approx(2, rel=0.05)
    verify(tmp_path / "suite")


def test_the_suite_is_timed_by_processor_time(tmp_path, monkeypatch):
    """Here that clock moves by a second between any two readings."""
    monkeypatch.setattr(timing, "in_fresh_process", lambda function, *rest: function(*rest))
    monkeypatch.setattr(timing, "LATENCY_TEXTS", 2)
    monkeypatch.setattr("jouleroute.energy.clock.cpu_seconds", count().__next__)
    run = Run.begin("sick-0", "suite", tmp_path)
    loads = {"idle": lambda: lambda texts: texts}
    Timer(run, "cpu", None, "").in_fresh_processes("sick-0", loads, Rows.numbered("abcd"), 1, 2, 4)
    assert read_rounds(run, "sick-0").seconds.tolist() == [0.25, 0.25]
    assert run.measurement("sick-0")["latencies"] == {"idle": [1, 1]}


def test_a_fresh_process_is_another_one():
    assert runtimes.in_fresh_process(os.getpid) != os.getpid()
