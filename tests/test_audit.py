import json
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import tiny
from jouleroute import EarlyExitClassifier, Gate, JouleRouteError, Router, replay
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.cli import main
from jouleroute.data.task import Rows
from jouleroute.exits.selection import Certificate, ClassGuard
from jouleroute.models import heads
from jouleroute.models.features import extract
from jouleroute.routing import certifying
from jouleroute.routing.auditing import bounds
from jouleroute.routing.guarantee import Guarantee, Original
from routers import CLASSES, TEXTS, taught

GUARANTEE = Guarantee(0.1, {"float32": Certificate(1000, [0, 0.6, 1.0], [0, 5, 30])})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    taught(folder / "model", "bert", Gate("entropy", 1.0), GUARANTEE).save(folder / "router")
    return folder


@pytest.fixture(scope="module")
def router(home):
    return Router.load(home / "router")


@pytest.fixture(scope="module")
def sorted_texts(router):
    """The texts whose answer early exit keeps, and those whose answer it changes."""
    same = [a.label == b.label for a, b in zip(router(TEXTS), router(TEXTS, 0))]
    return [[text for text, kept in zip(TEXTS, same) if kept == side] for side in (True, False)]


def audit(capsys, router, texts, tmp_path, *flags):
    table = tiny.write_csv(tmp_path / "recent.csv", enumerate(texts), ("id", "text"))
    code = main(["audit", str(router), table, *map(str, flags)])
    return code, json.loads(capsys.readouterr().out or "null")


def test_the_bounds_are_the_exact_binomial_ones():
    low, high = bounds(7, 200)
    assert (binom.sf(6, 200, low), binom.cdf(7, 200, high)) == pytest.approx((0.05, 0.05))
    assert bounds(0, 149) == pytest.approx((0, 1 - 0.05 ** (1 / 149)))


@pytest.mark.parametrize(
    ("differed", "verdict", "holds", "code"),
    # Of 100 at a true 10%, 4 or fewer has a chance of 2.4%, 5 of 5.8%; 15 or more 7.3%, 16 4.0%.
    [(4, "holds", True, 0), (5, "cannot tell", None, 0)]
    + [(15, "cannot tell", None, 0), (16, "refuted", False, 1)],
)
def test_the_verdict_turns_where_the_binomial_test_does(
    home, sorted_texts, tmp_path, capsys, differed, verdict, holds, code
):
    texts = sorted_texts[0][: 100 - differed] + sorted_texts[1][:differed]
    status, said = audit(capsys, home / "router", texts, tmp_path)
    assert (status, said["verdict"], said["holds"]) == (code, verdict, holds)
    assert (said["rows"], said["differed"], said["tolerance"]) == (100, differed, 0.1)


def test_copies_and_blank_rows_are_no_evidence(router, sorted_texts):
    kept, changed = sorted_texts
    result = router.audit(kept[:10] * 20 + [changed[0], f" {changed[0]}\n"] * 50 + [" "])
    assert (result.rows, result.differed, result.set_aside) == (11, 1, 290)
    assert result.verdict == "cannot tell"


def test_templates_and_named_groups_count_once(home, router, tmp_path, capsys):
    assert router.audit([f"{text}, order #{n}!" for text in TEXTS[:7] for n in range(30)]).rows == 7
    rows = [(text, f"customer {n % 5}" if n < 20 else "") for n, text in enumerate(TEXTS[:24])]
    table = tiny.write_csv(tmp_path / "recent.csv", rows, ("text", "who"))
    main(["audit", str(home / "router"), table, "--group-column", "who"])
    assert json.loads(capsys.readouterr().out)["rows"] == 5 + 4


@pytest.mark.parametrize("missing", [None, np.nan, np.float32("nan"), pd.NA, pd.NaT], ids=repr)
def test_a_missing_value_names_no_group(router, missing):
    assert len(certifying.distinct(router, TEXTS[:6], [missing] * 3 + [np.int64(0)] * 3).texts) == 4


def test_a_protected_class_is_audited_on_its_own_rows(router, sorted_texts, tmp_path):
    kept, changed = sorted_texts
    label = router(changed[:1], 0)[0].label
    ours, others = (
        [text for text, one in zip(texts, router(texts, 0)) if (one.label == label) == side]
        for texts, side in ((changed, True), (kept, False))
    )
    texts, guarantee = ours[:3] + others[:120], replace(GUARANTEE, protect=[CLASSES.index(label)])
    guarded = Router.from_model(router.model, router.heads, CLASSES, router.gate, guarantee)
    assert router.audit(texts).verdict == "holds"
    with pytest.warns(UserWarning, match=f"29 independent rows of the class '{label}'"):
        result = guarded.audit(texts, tmp_path / "again")
    assert (result.before["verdict"], result.saved_threshold) == ("refuted", 0)
    within = guarded.audit(texts).protected[label]
    assert within["differed"] == within["rows"] == 3
    with pytest.raises(JouleRouteError, match="protected.*--precision float32"):
        guarded.export(tmp_path / "int8", "int8", texts)


def test_a_cut_model_is_never_counted_against_itself(router, tmp_path):
    cut = Router.from_model(router.model, router.heads.only(1), CLASSES)
    with pytest.raises(JouleRouteError, match="--reference"):
        cut.audit(TEXTS)
    texts = certifying.distinct(router, TEXTS).texts
    differed = sum(a.label != b.label for a, b in zip(cut(texts), router(texts, 0)))
    terms = Guarantee(0.01, {"float32": Certificate(len(texts), [0.0], [differed])})
    certifying.stand_in(cut, router, terms).save(tmp_path / "cut")
    with warnings.catch_warnings(action="ignore"):
        loaded = Router.load(shutil.move(tmp_path / "cut", tmp_path / "moved"))
        exported = loaded.export(tmp_path / "served")
        for one, name in ((loaded, "again"), (exported, "served again")):
            result = one.audit(texts, tmp_path / name)
            assert result.differed == differed > 0.05 * len(texts) and result.verdict == "refuted"
            assert result.against == "the reference model at full depth in float32"
            assert Router.load(tmp_path / name).audit(texts).differed == differed
    assert "Uncertified" in (tmp_path / "served again/README.md").read_text()
    with pytest.warns(UserWarning, match="not certified against the reference model"):
        loaded(texts[:1])


def test_an_error_is_not_taken_for_a_refutation(home, tmp_path, capsys):
    assert main(["audit", str(home / "router"), str(tmp_path / "absent.txt")]) == 2
    assert audit(capsys, home / "router", [], tmp_path) == (2, None)
    assert audit(capsys, home / "router", TEXTS[:5], tmp_path, "--tolerance", 2) == (2, None)


@pytest.mark.parametrize("kind", ["entropy", "confidence", "agreement", "patience"])
def test_counting_by_routing_agrees_with_replaying_every_head(router, kind):
    router, texts = (
        Router.from_model(router.model, router.heads, CLASSES, Gate(kind, 1)),
        TEXTS[100:200],
    )
    outputs = heads.score([router.heads], extract(router.model, texts), Rows.numbered(texts))
    expected = Certificate.count(
        outputs, kind, certifying.thresholds_of(router), None, ClassGuard(3)
    )
    full = replay(outputs, Gate("entropy", 0)).prediction[0]
    assert certifying.count(router, texts, full)[0] == expected and expected.disagreements[-1]


@pytest.mark.parametrize("precision", [None, "float32", "int8"])
def test_a_refuted_router_is_saved_certified_again(
    home, router, sorted_texts, tmp_path, capsys, precision
):
    texts, folder = sorted_texts[0][:70] + sorted_texts[1][:30], home / "router"
    if precision:
        with warnings.catch_warnings(action="ignore"):
            router.export(folder := tmp_path / "export", precision)
    status, said = audit(capsys, folder, texts, tmp_path, "--save", tmp_path / "new" / "again")
    assert (status, said["verdict"], said["before"]["verdict"]) == (0, "holds", "refuted")
    assert 0 < said["saved_threshold"] == said["threshold"] < said["before"]["threshold"]
    assert (tmp_path / "new/again/model.onnx").exists() == bool(precision)
    with warnings.catch_warnings(action="error"):
        again = Router.load(tmp_path / "new" / "again")
        again(texts)
        result = again.audit(texts)
    assert result.holds and result.against == "full depth in float32"
    assert result.threshold == said["saved_threshold"] and Router.load(folder).threshold == 1


def test_an_int8_export_that_has_lost_its_router_is_not_audited_against_itself(
    home, router, tmp_path
):
    router.export(tmp_path / "int8", "int8", TEXTS[:100])
    expected = Router.load(tmp_path / "int8").audit(TEXTS)
    moved = Router.load(shutil.copytree(tmp_path / "int8", tmp_path / "far" / "away"))
    with pytest.raises(JouleRouteError, match="--reference"):
        moved.audit(TEXTS)
    given = moved.audit(TEXTS, reference=router)
    assert given == replace(expected, against="the given reference", meaning=given.meaning)


def test_a_trained_router_is_compared_with_the_original_model(router, tmp_path):
    spec = ModelSpec(tiny.save(tmp_path / "original", "distilbert", CLASSES))
    original = load_model(spec, "cpu")
    guarantee = replace(GUARANTEE, original=Original.of(original))
    Router.from_model(router.model, router.heads, CLASSES, router.gate, guarantee).save(
        tmp_path / "r"
    )
    trained, theirs = Router.load(tmp_path / "r"), extract(original, TEXTS).own_logits().argmax(1)
    differed = (trained.answers(TEXTS).probabilities.argmax(1) != theirs).sum()
    with pytest.warns(UserWarning, match="even at full depth"):
        result = trained.audit(TEXTS, tmp_path / "again")
    assert (result.before["differed"], result.against) == (
        differed,
        "the original model in float32",
    )
    assert trained.export(tmp_path / "x").audit(TEXTS).differed == differed
    with pytest.warns(UserWarning, match="not certified"):  # full depth is not the reference
        assert np.all(Router.load(tmp_path / "again").answers(TEXTS[:9]).layer == tiny.DEPTH)
    shutil.rmtree(tmp_path / "original")
    with pytest.raises(JouleRouteError, match="original model.*--reference"):
        trained.audit(TEXTS)


def test_which_rows_have_labels_does_not_move_the_verdict(router, sorted_texts):
    same, differing = sorted_texts
    texts = [*same[:40], *differing[:20], *same[40:60]]
    threads = [*range(40), *range(40)]
    plain = router.audit(texts, groups=threads)
    labelled = router.audit(texts, groups=threads, labels=CLASSES[:1] * 40 + [None] * 40)
    assert labelled.differed == plain.differed > 0 and labelled.labelled_rows == 40


def test_rows_that_a_router_learnt_are_not_counted(home, tmp_path):
    texts, labels = map(list, zip(*tiny.tickets(500)))
    fitted = EarlyExitClassifier(tiny.save(tmp_path / "bert", "bert"), tolerance=0.1)
    fitted.fit(texts[:400], labels[:400]).router_.save(tmp_path / "router")
    router = Router.load(tmp_path / "router")
    unseen = router.guarantee.certificates["float32"].rows + 100
    for one in (router, router.export(tmp_path / "served")):
        with pytest.warns(UserWarning, match="set aside, since the router was trained on them"):
            found = one.audit(texts, labels=labels)
        assert 100 <= found.rows == found.labelled_rows <= unseen
    assert "trained_on" not in (tmp_path / "served/config.json").read_text()


def test_a_files_own_codes_are_not_taken_for_positions(home, tmp_path, capsys):
    file = tiny.write_csv(tmp_path / "coded.csv", zip(TEXTS[:90], [2, 0, 1] * 30))
    assert main(["audit", str(home / "router"), file]) == 2
    assert "--label-map" in capsys.readouterr().err
    main(["audit", str(home / "router"), file, "--label-map", "2=billing,0=film,1=travel"])
    assert json.loads(capsys.readouterr().out)["accuracy"] > 0.6
