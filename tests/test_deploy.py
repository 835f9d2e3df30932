"""`deploy/`, the one folder that a run on a user's data ships (notebook 06b)."""

import json
import random
import re
import shutil

import numpy as np
import pytest
from scipy.stats import binomtest

import tiny
from jouleroute import JouleRouteError, Router
from jouleroute.cli import main
from jouleroute.exits.losses import loses_at_most
from jouleroute.exits.selection import Promise
from jouleroute.measure import experiments
from jouleroute.models.trained_on import KEY
from jouleroute.report import advice
from jouleroute.tables import deploy
from jouleroute.tables.verify import verify
from notebooks import composed, execute
from own_runs import FROZEN, answers, study

CLASSES = ["first", "second"]
MAX_LOSS = 0.05


def by_order(count, seed):
    """Texts whose class is the order of two distant words, which word counts cannot tell."""
    chance, rows = random.Random(seed), {}
    filler = ["the", "was", "and", "my", "very", "not", "it", "of", "a", "that", "with", "for"]
    while len(rows) < count:
        label = chance.choice(CLASSES)
        one, other = ("hotel", "refund") if label == "first" else ("refund", "hotel")
        before, between, after = (chance.choices(filler, k=chance.randint(1, 4)) for _ in range(3))
        rows[" ".join([*before, one, *between, other, *after])] = label
    return list(rows.items())


ROWS = by_order(2600, seed=0)
TRAINING, NEWER = ROWS[:1800], ROWS[1800:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    learnt = [(text, CLASSES.index(label)) for text, label in by_order(300, seed=1)]
    model = tiny.save_trained(folder / "bert", CLASSES, learnt, steps=80, rate=2e-3)
    data = tiny.write_csv(folder / "t.csv", TRAINING)
    return study(folder, FROZEN, data=data, model=model, max_loss=MAX_LOSS)


@pytest.fixture(scope="module")
def splits(run):
    return experiments.reopen(run).task.splits


@pytest.fixture(scope="module")
def shipped(run):
    return Router.load(run.folder / "deploy")


def test_it_is_an_int8_export_that_exits_and_no_other_router_folder_is_made(run, shipped):
    config = json.loads((run.folder / "deploy/config.json").read_text())
    assert (config["precision"], config["certified"]) == ("int8", True)
    assert config["certificate"]["max_loss"] == MAX_LOSS
    assert 0 < run.table("deploy").layers[0] < tiny.DEPTH
    assert [path.name for path in run.folder.glob("router*")] == ["router"]
    assert verify(run.folder)[1] > 15


def test_the_files_own_answers_are_what_is_certified_and_reported(run, shipped, splits):
    whole = Router.load(run.folder / "router")
    certify, report = splits["certify"], splits["report"]
    ours = answers(shipped, certify.texts, CLASSES) == certify.labels
    theirs = whole.answers(certify.texts, 0).probabilities.argmax(1) == certify.labels
    lost, gained = (theirs & ~ours).sum(), (ours & ~theirs).sum()
    stated = json.loads((run.folder / "deploy/config.json").read_text())["certificate"]
    assert (stated["labelled_rows"], stated["lost"], stated["gained"]) == (len(ours), lost, gained)
    assert loses_at_most(lost, gained, len(ours), MAX_LOSS)

    row = run.table("deploy").iloc[0]
    right = answers(shipped, report.texts, CLASSES) == report.labels
    assert row.accuracy == pytest.approx(right.mean())
    assert row.layers == pytest.approx(shipped.answers(report.texts).layer.mean())


def test_nothing_cheaper_kept_the_promise_and_a_looser_one_costs_no_more(run):
    options = run.table("deploy_options")
    assert options.gflop.is_monotonic_decreasing and not options.shippable.all()
    cheapest = options[options.shippable].iloc[-1]
    assert cheapest.threshold == run.table("deploy").threshold[0]
    promises = run.table("deploy_promises")
    assert list(promises.max_loss) == [MAX_LOSS / 2, MAX_LOSS, 2 * MAX_LOSS]
    assert promises.cost_share.is_monotonic_decreasing


def test_the_verdict_and_page_1_describe_that_file(run):
    row, said = run.table("deploy").iloc[0], advice.closing_words(run)
    assert said.startswith(f"Ship {run.folder / 'deploy'}. It is {row.accuracy:.1%} accurate on ")
    assert f"{row.speed_float32:.1f} times as fast as the whole model" in said
    assert "it loses at most 5 points of accuracy against your own classifier" in said
    first_page = composed(run).partition("\n# ")[0]
    assert f"{row.changed:.1%}" in first_page and not re.search(r"router[/-]", first_page)


def test_it_holds_no_hash_of_a_text(run):
    start = Router.load(run.folder / "router").trained_on.stored()[KEY]["hashes"][:40].encode()
    assert start in (run.folder / "router/router.json").read_bytes()
    assert not any(start in path.read_bytes() for path in (run.folder / "deploy").iterdir())


def test_an_audit_tests_accuracy_with_labels_and_drift_without(shipped):
    texts, labels = zip(*NEWER)
    scored = shipped.audit(texts, labels=labels)
    assert scored.verdict == "holds" and scored.loss["upper_bound"] <= MAX_LOSS
    assert "5 points of accuracy" in scored.meaning
    drift = shipped.audit(texts)
    then = shipped.guarantee.summary(shipped.gate, shipped.engine.arithmetic)
    bound = binomtest(then["differed"], then["rows"], alternative="less").proportion_ci().high
    assert drift.loss is None and drift.tolerance == pytest.approx(max(bound, MAX_LOSS))
    assert "check for drift" in drift.meaning


def test_an_audit_refutes_a_file_that_loses_more(run):
    whole = Router.load(run.folder / "router")
    words_alone = Router.load(run.folder / "rivals/tfidf")
    texts, labels = zip(*NEWER)
    audit = words_alone.audit(texts, labels=labels, max_loss=0.01, reference=whole)
    assert audit.verdict == "refuted" and audit.loss["lower_bound"] > 0.01


def test_export_certifies_another_maximum_loss_on_the_runs_rows(run, tmp_path):
    folder = tmp_path / "served"
    main(["export", str(run.folder / "router"), str(folder), "--precision=int8", "--max-loss=0.03"])
    served = Router.load(folder)
    assert served.guarantee.promise == Promise(max_loss=0.03)
    assert served.guarantee.covers(served.gate, "int8-calibrated")
    assert served.guarantee.summary(served.gate, "int8-calibrated")["labelled_rows"] > 200


def test_a_copy_serves_anywhere_and_is_never_audited_against_itself(run, shipped, tmp_path):
    moved = Router.load(shutil.copytree(run.folder / "deploy", tmp_path / "a/b/served"))
    texts = [text for text, _ in NEWER[:50]]
    assert moved(texts) == shipped(texts)
    with pytest.raises(JouleRouteError, match="--reference"):
        moved.audit(texts)


def test_its_tables_follow_from_the_evidence_alone(run, tmp_path):
    execute("06b", evidence=run.folder, run_dir=tmp_path)
    for name in ("deploy", "deploy_options", "deploy_promises", "deploy_classes"):
        file = f"results/{name}.csv"
        assert (tmp_path / file).read_bytes() == (run.folder / file).read_bytes()


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    data = tiny.write_csv(folder / "t.csv", tiny.tickets(200))
    return study(folder, FROZEN, data=data, model=tiny.save(folder / "bert", "bert"))


def test_with_too_few_rows_the_reference_ships_with_no_idle_head(few):
    assert few.promise == Promise(max_loss=0.02)
    shipped = Router.load(few.folder / "deploy")
    assert deploy.shipped_option(few)[:2] == ("router", "float32")
    assert [layer for layer in shipped.engine.layers if layer] == [tiny.DEPTH]
    said = advice.closing_words(few)
    assert re.search(r"About \d+ unlabelled texts would do, or [\d,]+ more labelled ones", said)


def test_the_unlabelled_texts_that_the_verdict_asks_for_are_enough(few, tmp_path):
    asked = int(re.search(r"About (\d+) unlabelled", advice.closing_words(few))[1])
    more = [text for text, _ in tiny.tickets(200 + asked)[200:]]
    (tmp_path / "more.txt").write_text("\n".join(more))
    given = {"data": few.settings.data, "model": few.settings.model}
    run = study(tmp_path, ("01", "02"), unlabelled=tmp_path / "more.txt", **given)
    assert Router.load(run.folder / "router").threshold > 0
    assert run.facts("task")["rows"]["train"] > few.facts("task")["rows"]["train"]


def test_a_decoder_ships_as_a_router_with_no_hash_of_a_text(tmp_path):
    data, model = tiny.write_csv(tmp_path / "t.csv", TRAINING[:200]), tiny.save(tmp_path, "llama")
    run = study(tmp_path, FROZEN, data=data, model=model)
    shipped = Router.load(run.folder / "deploy")
    assert shipped.model and shipped.trained_on is shipped.find_reference().trained_on is None
    report = experiments.reopen(run).task.splits["report"]
    found = answers(shipped, report.texts, CLASSES)
    assert run.table("deploy").accuracy[0] == pytest.approx(np.mean(found == report.labels))
