"""The suite: its tasks, a tiny one from end to end, and its tables against plain arithmetic."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from papermill.engines import papermill_engines
from scipy.optimize import linprog
from sklearn.metrics import recall_score

import tiny
from jouleroute import JouleRouteError, Router, Run, run_study
from jouleroute.cli import main
from jouleroute.data.task import Rows
from jouleroute.energy.meters import find_meter
from jouleroute.measure import runtimes, timing
from jouleroute.measure.timing import Timer
from jouleroute.study import suite as planning
from jouleroute.study import suite_tasks as tasks
from jouleroute.tables import suite
from jouleroute.tables.verify import verify
from kernelless import Kernelless
from notebooks import execute
from standins import World

QUICK = {"tolerance": 0.3, "seeds": [0], "captures": 1, "window_seconds": 0.01, "measure_rows": 20}
QUICK |= {"train_passes": 3, "device": "cpu"}
PLAN = planning.Plan(dict.fromkeys(tasks.SOURCES, "model"), [0, 1, 2], 6000, [2, 1], 3, 4, 256)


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
    assert len(first) == 500 and len(set(first.index) & set(second.index)) < 50
    assert test.equals(again)
    table = tasks.table
    monkeypatch.setattr(tasks, "table", lambda task, part: part == "train" and table(task, part))
    train, held_out = tasks.draw("sick", 6000, 1, rehearsal=True)
    assert (len(train), len(held_out)) == (3000, 1500) and not set(train.index) & set(
        held_out.index
    )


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
    asked |= {"rehearse": True, "rows": 200, "tasks": "sick", "changes": QUICK | {"meter": "none"}}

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
def test_the_gain_is_the_routers_accuracy_less_the_best_mixtures(tiny_suite):
    run, _ = tiny_suite
    deltas = []
    for _, own in run.table("suite_contenders").set_index("key").groupby("seed"):
        rivals = own.loc[["tfidf", "embeddings", "cut-1", "cut-2"]]
        budget = max(own.seconds["router"], rivals.seconds.min())
        best = linprog(-rivals.tuning, [rivals.seconds / budget], [1], [np.ones(4)], [1])
        assert rivals.static @ rivals.tuning == pytest.approx(-best.fun)
        assert rivals.static @ rivals.seconds <= budget * (1 + 1e-9)
        deltas.append(own.accuracy["router"] - rivals.static @ rivals.accuracy)
        assert {"cascade-1", "cascade-2", "one-threshold", "twin"} < set(own.index)
    row = run.table("suite").set_index("against").loc["static"]
    assert (
        row.delta == pytest.approx(np.mean(deltas)) and row.delta_low < row.delta < row.delta_high
    )
    assert row.p_holm == pytest.approx(min(1, 6 * row.p)) and (row.seeds, row.rows) == (1, 100)


@pytest.mark.real
def test_the_class_that_loses_most_is_the_one_by_scikit_learns_recall(tiny_suite):
    run, job = tiny_suite
    arrays, row = run.arrays(job.name), run.table("suite_costs").iloc[0]
    ours, whole = (
        recall_score(arrays["labels"], arrays[f"{key}.test"][0], average=None)
        for key in ("router", "cut-2")
    )
    enough = np.bincount(arrays["labels"]) >= 20
    assert row.worst_change == pytest.approx((ours - whole)[enough].min())


@pytest.mark.real
def test_what_is_scored_is_the_export_that_a_user_gets(tiny_suite, tmp_path):
    run, job = tiny_suite
    test, users = pd.read_csv(job.work / "test.csv"), Run(job.work / "run")
    assert users.settings.split_seed == users.facts("training")["recipe"]["seed"] == 1
    arguments = ["export", users.folder / "router", tmp_path, "--precision", "int8"]
    assert main(list(map(str, arguments))) == 0
    result = suite.Result(run, job.name)
    key = result.form("router", recertified=True)
    given = Router.load(tmp_path)(test.text)
    assert [one.layer for one in given] == result.layers(key).tolist()
    assert ([one.label for one in given] == test.label).tolist() == result.correct["test"][
        key
    ].tolist()


@pytest.mark.real
def test_the_evidence_verifies_holds_no_text_and_names_its_departures(tiny_suite, tmp_path):
    run, job = tiny_suite
    assert verify(run.folder)[1] == 6
    stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert not [t for t in pd.read_csv(job.work / "test.csv").text if t[:25].encode() in stored]
    assert b"Run with rehearsal True" in stored and b"no run for BANKING77" in stored
    assert Run(run.folder.parent / "again").table("suite").equals(run.table("suite"))
    altered = shutil.copytree(run.folder, tmp_path / "altered")
    shutil.copyfile(altered / "outputs/sick-1.report.npz", altered / "outputs/sick-1.npz")
    with pytest.raises(JouleRouteError, match="sick-1.npz was altered"):
        verify(altered)


@pytest.mark.real
def test_with_a_meter_the_cost_is_in_joules_too(tiny_suite, tmp_path, monkeypatch):
    run, job = tiny_suite
    served, world = suite.Result(run, job.name), World(tmp_path / "world", meter="rapl")

    def load(key):
        """Every layer takes 10 ms, and only TF-IDF draws little power."""
        seconds, watts = 0.01 * (0.5 + served.layers(key).mean()), 2 if key == "tfidf" else 9
        return lambda: lambda texts: world.work(seconds * len(texts), watts) or texts

    monkeypatch.setattr(timing, "in_fresh_process", lambda function, *rest: function(*rest))
    with world:
        again = Run.begin(job.name, "suite", tmp_path / "suite")
        again.save_facts(job.name, served.facts)
        again.save_arrays(job.name, served.arrays)
        for split in (f"{job.name}.certify", f"{job.name}.report"):
            again.save_outputs(split, run.outputs(split))
        timer, rows = Timer(again, "cpu", *find_meter("rapl", "cpu")), Rows.numbered("abcdef")
        timer.in_fresh_processes(job.name, {k: load(k) for k in served.everyone}, rows, 2, 1, 3, 1)
    again.finish()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "remaining", lambda *_: [])
        variables = execute("07", run_dir=tmp_path / "suite")
    costs = variables["exports"].set_index("key")
    watts = costs.gross_joules / costs.seconds
    assert watts["router"] - watts["tfidf"] == pytest.approx(9 - 2, rel=0.05)
    assert ("sick", "joules", "static") in variables["secondary"].index
    verify(tmp_path / "suite")


def test_a_fresh_process_is_another_one():
    assert runtimes.in_fresh_process(os.getpid) != os.getpid()
