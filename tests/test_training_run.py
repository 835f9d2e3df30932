"""Notebooks 01b and 06 on a user's own table: training to exit, and the rivals."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import own_runs
import tiny
from editing import edit
from jouleroute import JouleRouteError, Router
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.task import Rows
from jouleroute.measure import experiments
from jouleroute.models import training
from jouleroute.models.adapters import Trainee, joint
from jouleroute.report import advice
from jouleroute.study import settings as studies
from jouleroute.tables import contenders
from jouleroute.tables.verify import verify
from notebooks import composed, execute
from own_runs import FROZEN, TRAINED

CLASSES = list(tiny.TOPICS)
TICKETS = tiny.tickets(400)
ROWS = Rows.numbered([text for text, _ in TICKETS], [CLASSES.index(label) for _, label in TICKETS])


def study(folder, stages, **settings):
    return own_runs.study(folder, stages, tolerance=0.2, **settings)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


def right(router, rows):
    return np.mean([d.label == CLASSES[label] for d, label in zip(router(rows.texts), rows.labels)])


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its classes are in another order than the table's."""
    backwards = [(text, 2 - label) for text, label in zip(ROWS.texts[:150], ROWS.labels)]
    return tiny.save_trained(tmp_path_factory.mktemp("classifier"), CLASSES[::-1], backwards)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, classifier):
    folder, seen = tmp_path_factory.mktemp("trained"), set()
    data, model = tiny.write_csv(folder / "t.csv", TICKETS), tiny.save(folder / "bert", "bert")
    fit = Trainee.fit

    def spy(self, rows, *rest):
        seen.update(rows.texts)
        return fit(self, rows, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainee, "fit", spy)
        edit(patch, "worth=0.97", "worth=0")  # or head 0 would answer nearly every text
        stages = TRAINED
        run = study(
            folder, stages, data=data, model=model, rival=classifier, train=True, train_passes=15
        )
    return run, seen


def test_training_sees_only_training_rows_and_beats_the_untrained_router(trained):
    run, seen = trained
    assert seen == set(experiments.reopen(run).task.splits["train"].texts)
    table = run.table("rivals").set_index("key")
    assert table.accuracy["router"] >= table.accuracy["untrained"]  # which adds word counts
    assert table.accuracy["cut-2"] > table.accuracy["embeddings"]
    pair = run.table("duels").set_index("question").loc["training"]
    assert pair.change == pytest.approx(table.accuracy["router"] - table.accuracy["untrained"])
    assert verify(run.folder)[1] > 10


def test_every_saved_router_answers_as_its_row_says_after_a_move(trained, tmp_path):
    run, _ = trained
    report = experiments.reopen(run).task.splits["report"]
    saved = run.table("rivals").query("arithmetic == 'float32'").dropna(subset="folder")
    assert len(saved) > 1
    for row in saved.itertuples():
        router = Router.load(shutil.copytree(run.folder / row.folder, tmp_path / row.folder))
        assert right(router, report) == pytest.approx(row.accuracy)
        assert np.mean([d.layer for d in router(report.texts)]) == pytest.approx(row.layers)


def test_rivals_get_the_same_steps_and_a_classifier_keeps_its_own_classes(trained, classifier):
    run, _ = trained
    steps = {cut: len(losses) for cut, losses in run.facts("training_steps").items()}
    assert steps == dict.fromkeys(["0", "1", "2"], run.facts("training")["steps"])
    table = run.table("rivals").set_index("key")
    assert list(table.layers[["tfidf", "cut-1", "cut-2", "full"]]) == [0, 1, 2, 4]
    assert table.accuracy["tfidf"] > 0.9
    assert table.accuracy["rival"] > 0.8  # read in the table's order, it would get a third
    tokens = run.outputs("report").tokens.mean()
    assert table.gflop["cut-2"] == pytest.approx(2 * tokens * 2 * (4 * 32 * 32 + 2 * 32 * 64) / 1e9)


def test_a_rival_ships_with_its_counts_against_the_most_accurate_whole_model(trained, tmp_path):
    run, _ = trained
    row = run.table("deploy").iloc[0]
    assert row.key == "tfidf" and row.layers == 0
    texts = experiments.reopen(run).task.splits["certify"].texts
    shipped = Router.load(run.folder / "deploy")
    whole = Router.load(run.folder / (contenders.of(run)[row.reference].folder or "rivals/rival"))
    with warnings.catch_warnings(action="ignore"):  # it has a certificate against another model
        differed = sum(a.label != b.label for a, b in zip(shipped(texts), whole(texts, 0)))
    assert shipped.guarantee.certificates["float32"].disagreements == [differed]
    audit = shipped.audit(texts)
    assert (audit.against, audit.differed) == (f"{shipped.guarantee.against} in float32", differed)
    assert "It holds TF-IDF alone" in composed(run)
    (kept,) = (run.folder / "exported").glob("deploy-*")
    moved = Router.load(shutil.copytree(run.folder / "deploy", tmp_path / "served"))
    assert moved.audit(texts, reference=Router.load(kept)).differed == differed > 0


def test_no_saved_rival_is_counted_against_itself(trained):
    run, _ = trained
    texts = experiments.reopen(run).task.splits["certify"].texts
    expected, differing = Router.load(run.folder / "router")(texts, 0), []
    for key in ("tfidf", "embeddings", "cut-1", "cut-2", "rival"):
        rival = Router.load(run.folder / "rivals" / key)
        with warnings.catch_warnings(action="ignore"):  # most are not certified
            differing.append(sum(a.label != b.label for a, b in zip(rival(texts), expected)))
        assert rival.guarantee.certificates["float32"].disagreements == differing[-1:]
        assert rival.audit(texts).differed == differing[-1]
    assert max(differing) > 0


def test_frozen_embeddings_score_as_scikit_learn_does_on_them(trained):
    run, _ = trained
    plain = experiments.untrained(run)
    train, report = (
        (normalize(plain.features[s].layer("mean", tiny.DEPTH)), plain.task.splits[s].labels)
        for s in ("train", "report")
    )
    theirs = [LogisticRegression(C=c, max_iter=999).fit(*train).score(*report) for c in (1, 100)]
    assert run.table("rivals").set_index("key").accuracy["embeddings"] >= min(theirs) > 0.5


def mislead(monkeypatch):
    """Have training learn the opposite of what the teacher says."""

    def misled(teacher, rows):
        return Rows.numbered(rows.texts, -lessons(teacher, rows).labels[: len(rows)])

    lessons = training.teacher_targets
    recipe = training.default_recipe
    monkeypatch.setattr(training, "teacher_targets", misled)
    monkeypatch.setattr(
        training, "default_recipe", lambda *a: replace(recipe(*a), learning_rate=0.03)
    )


def test_training_that_leaves_nothing_certified_gives_the_untrained_router(
    tmp_path, classifier, monkeypatch
):
    mislead(monkeypatch)
    data = tiny.write_csv(tmp_path / "t.csv", [[text] for text in ROWS.texts], ["text"])
    stages = TRAINED
    run = study(tmp_path, stages, data=data, model=classifier, train=True, train_passes=3)
    router = Router.load(run.folder / "router")
    assert router.model.fingerprint == run.facts("task")["fingerprint"]
    assert router.audit(ROWS.texts).differed < 0.2 * len(ROWS) and router.threshold > 0
    assert "the router is on your model as it came" in advice.closing_words(run)
    verify(run.folder)


def test_a_drift_that_only_the_certifying_rows_show_ships_the_users_own_model(
    tmp_path, classifier, monkeypatch
):
    mislead(monkeypatch)
    monkeypatch.setattr("jouleroute.fitting.steps.has_drifted", lambda *_: False)
    data = tiny.write_csv(tmp_path / "t.csv", [[text] for text in ROWS.texts], ["text"])
    given = {"data": data, "model": classifier, "train": True, "train_passes": 3}
    assert (
        "It is not certified" in advice.Advice(study(tmp_path, TRAINED[:3], **given)).certificate()
    )
    run = study(tmp_path, TRAINED[3:], **given)
    assert run.table("deploy").key[0] not in ("router", "cascade")
    assert Router.load(run.folder / "deploy").audit(ROWS.texts).differed < 0.2 * len(ROWS)


def test_a_protected_class_with_too_few_rows_keeps_every_answer(tmp_path):
    rows = [row for n, row in enumerate(TICKETS) if row[1] != "film" or n % 4 == 0]
    data, model = tiny.write_csv(tmp_path / "t.csv", rows), tiny.save(tmp_path / "bert", "bert")
    options = {"protect": ["film"], "class_weight": "balanced", "train": True, "train_passes": 2}
    run = study(tmp_path, ("01", "01b", "02"), data=data, model=model, **options)
    router = Router.load(run.folder / "router")
    assert router.threshold == 0 and router.guarantee.protect == [CLASSES.index("film")]
    assert "takes 14 independent rows of the class 'film'" in advice.Advice(run).certificate()
    with pytest.warns(UserWarning, match="Running at full depth.*'film'"):
        assert {one.layer for one in router(ROWS.texts[:20], tolerance=0.2)} == {tiny.DEPTH}


def test_labels_that_the_texts_do_not_explain_ship_nothing(tmp_path):
    labels = np.random.default_rng(0).choice(["usual", "rare"], len(ROWS), p=[0.8, 0.2])
    data = tiny.write_csv(tmp_path / "t.csv", zip(ROWS.texts, labels))
    run = study(
        tmp_path,
        FROZEN,
        data=data,
        model=tiny.save(tmp_path / "m", "bert"),
    )
    said = advice.closing_words(run)
    assert said.startswith("Ship nothing yet.") and 'always answering "usual"' in said
    assert "jouleroute route" not in said + composed(run).partition("# How far")[0]


def test_the_notebooks_give_the_same_tables_from_evidence(trained, tmp_path):
    run, _ = trained
    for stage in ("01b", "06", "06b"):
        execute(stage, evidence=run.folder, run_dir=tmp_path / "again")
    for name in ("training_loss", "rivals", "duels", "frontier_tolerances", "deploy"):
        file = f"results/{name}.csv"
        assert (tmp_path / "again" / file).read_bytes() == (run.folder / file).read_bytes()


def test_a_taught_router_is_certified_against_the_users_unaltered_model(tmp_path, classifier):
    data = tiny.write_csv(tmp_path / "t.csv", [[text] for text in ROWS.texts], ["text"])
    before, stages = files_in(classifier), TRAINED
    run = study(tmp_path, stages, data=data, model=classifier, train=True, train_passes=2)
    assert files_in(classifier) == before
    certify = experiments.reopen(run).task.splits["certify"].texts
    teacher = load_model(ModelSpec(classifier), "cpu")
    theirs = (
        training.teacher_targets(teacher, Rows.numbered(certify)).labels[: len(certify)].argmax(1)
    )
    for folder in ("router", "deploy"):
        router = Router.load(run.folder / folder)
        assert router.find_reference().model.fingerprint == teacher.fingerprint
        counts = router.guarantee.certificates[router.engine.arithmetic]
        ours = router.answers(certify).probabilities.argmax(1)
        differed = counts.disagreements[counts.thresholds.index(router.threshold)]
        assert differed == (ours != theirs).sum()


def test_a_time_budget_shortens_training_once_and_for_all(tmp_path, monkeypatch):
    model = load_model(ModelSpec(tiny.save(tmp_path / "bert", "bert")), "cpu")
    trainee = Trainee(model.source.spec, CLASSES, training.default_recipe(len(ROWS), 8, model))
    monkeypatch.setattr(trainee, "seconds_per_step", lambda *_: 1.0)
    # Cut to 1 and 2 of 4 layers, the rivals add three quarters.
    plan = training.plan(trainee, ROWS, joint, None)
    assert (plan.recipe, plan.minutes) == (trainee.recipe, pytest.approx(175 / 60))
    assert training.plan(trainee, ROWS, joint, 1).recipe.steps == 34
    monkeypatch.setattr(trainee, "seconds_per_step", lambda *_: 2.0)
    assert training.plan(trainee, ROWS, joint, 1).recipe.steps == 34  # a restart must resume
    with pytest.raises(JouleRouteError, match="allows only 1 steps"):
        training.plan(trainee, ROWS, joint, 0.1)


@pytest.mark.parametrize(
    "change", [{"train_minutes": 5}, {"train_passes": 2}, {"prompt": "{text}"}]
)
def test_a_setting_with_no_effect_is_refused(change):
    with pytest.raises(JouleRouteError, match=f"{next(iter(change))} has no effect"):
        studies.for_data("t.csv").changed(change).check()
