"""`EarlyExitClassifier`, as scikit-learn's tools use it."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import tiny
from jouleroute import EarlyExitClassifier, JouleRouteError, Router, classifier
from jouleroute.data.task import Rows
from jouleroute.models import training
from jouleroute.models.adapters import Recipe, Trainee, joint
from notebooks import execute
from rings import ring_of

TEXTS, LABELS = map(list, zip(*tiny.tickets(500)))


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    return EarlyExitClassifier(tiny.save(tmp_path_factory.mktemp("bert"), "bert"), tolerance=0.1)


@pytest.fixture(scope="module")
def fitted(blank):
    return clone(blank).fit(TEXTS[:400], LABELS[:400])


def test_it_gives_a_certified_router_that_exits_abstains_saves_and_exports(fitted, tmp_path):
    new, router = TEXTS[400:], fitted.router_
    assert fitted.score(new, LABELS[400:]) > 0.9 and router.answers(new).layer.mean() < 2
    assert (
        router.audit(new).verdict != "refuted"
        and router.guarantee.certificates["float32"].rows > 29
    )
    assert router(["", new[0]], max_error=0.1)[0].label is None
    router.save(tmp_path / "router")
    for other in (Router.load(tmp_path / "router"), router.export(tmp_path / "served")):
        assert [one.label for one in other(new)] == fitted.predict(new).tolist()
    shares = fitted.predict_proba(new)
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-6)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(new), shares)


@pytest.mark.parametrize(
    "names", [[10, 2, -1], [True, False, False], ["b", "B", "007"], [1.0, 2.0, 3.0]], ids=str
)
def test_labels_come_back_as_they_were_given_from_any_container(blank, names):
    labels = [names[row % 3] for row in range(90)]
    series = pd.Series(TEXTS[:90], index=range(90, 0, -1)), pd.Series(labels).astype("category")
    with pytest.warns(UserWarning, match="Running at full depth.*takes 29 independent rows"):
        model, other = clone(blank).fit(TEXTS[:90], labels), clone(blank).fit(*series)
    found = model.predict(np.array(TEXTS[:90])).tolist()
    assert found == other.predict(pd.DataFrame({"text": TEXTS[:90]})).tolist()
    assert type(found[0]) is type(names[0]) and np.mean(np.equal(found, labels)) > 0.8
    assert model.classes_.tolist() == sorted(set(names))
    assert set(model.router_.answers(TEXTS).layer) == {tiny.DEPTH}


def test_rows_of_one_group_certify_only_once(blank):
    with pytest.warns(UserWarning, match="Running at full depth"):
        clone(blank).fit(TEXTS, LABELS, groups=np.arange(500) // 10)


@pytest.mark.filterwarnings("ignore:Running at full depth")
def test_it_works_in_a_pipeline_a_search_and_cross_validation(blank):
    lower = FunctionTransformer(lambda texts: [text.lower() for text in texts])
    pipeline, texts = make_pipeline(lower, blank), [text.upper() for text in TEXTS[:300]]
    search = GridSearchCV(pipeline, {"earlyexitclassifier__tolerance": np.array([0.02, 0.2])}, cv=2)
    assert search.fit(texts, LABELS[:300]).best_score_ > 0.75
    assert cross_val_score(blank, TEXTS[:300], LABELS[:300], cv=2).min() > 0.6


@pytest.mark.parametrize(
    "check",
    [
        "estimator_cloneable",
        "estimator_repr",
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
        "valid_tag_types",
        "estimator_tags_renamed",
        "mixin_order",
        "estimators_unfitted",
        "do_not_raise_errors_in_init_or_set_params",
    ],
)
def test_scikit_learns_checks_that_fit_no_numbers(blank, check):
    getattr(estimator_checks, f"check_{check}")("EarlyExitClassifier", blank)


@pytest.mark.parametrize(
    ("texts", "labels", "cause"),
    [
        (["a", "b"], [0, 1, 1], "inconsistent numbers"),
        (["a", "b"], ["x", None], "Label 2 is missing"),
        (["a", "b", "c"], ["x", "y", np.nan], "Label 3 is missing"),
        (["a", "b"], ["x", 1], "mix strings and numbers"),
        (["a", "b"], [0.5, 1.5], "Unknown label type"),
        (["a", "b"], [1, 1], "one class"),
        (["a", np.nan], [0, 1], "Text 2 is float"),
    ],
)
def test_bad_input_is_named(blank, texts, labels, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        clone(blank).fit(texts, labels)
    assert isinstance(raised.value, JouleRouteError)


def test_a_trained_one_pickles_whole_and_leaves_no_weights_behind(blank, monkeypatch):
    monkeypatch.setattr(training, "MOST_PASSES", 1)
    model = clone(blank).set_params(train=True).fit(TEXTS[:400], LABELS[:400])
    expected, adapter = model.predict_proba(TEXTS[400:]), model.router_.model.source.adapter
    pickled = pickle.dumps(model)
    del model
    gc.collect()
    assert not adapter.exists() and not any(training.checkpoints().glob("*.safetensors"))
    np.testing.assert_allclose(
        pickle.loads(pickled).predict_proba(TEXTS[400:]), expected, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:Running at full depth")
@pytest.mark.parametrize(("dtype", "kind"), [("Int64", int), ("boolean", bool), ("string", str)])
def test_nullable_labels_keep_their_type(blank, dtype, kind):
    model = clone(blank).fit(TEXTS[:60], pd.Series([0, 1] * 30).astype(dtype))
    assert type(model.predict(TEXTS[:1]).tolist()[0]) is kind


@pytest.mark.filterwarnings("ignore:Running at full depth")
def test_swapped_columns_of_a_pair_are_caught(blank):
    frame = pd.DataFrame({"query": TEXTS[:60], "passage": TEXTS[100:160]})
    model = clone(blank).fit(frame, LABELS[:60])
    assert model.feature_names_in_.tolist() == ["query", "passage"]
    assert len(model.predict(frame)) == 60
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["passage", "query"]])
    assert not hasattr(model.fit(TEXTS[:60], LABELS[:60]), "feature_names_in_")


@pytest.mark.filterwarnings("ignore:Running at full depth")
def test_a_heavier_class_is_given_more_often(blank):
    labels = np.random.default_rng(0).choice(["a", "b"], 150)

    def share_of_b(class_weight):
        model = clone(blank).set_params(class_weight=class_weight).fit(TEXTS[:150], labels)
        return np.mean(model.predict(TEXTS[150:]) == "b")

    assert share_of_b({"a": 30}) < 0.25 and share_of_b({"b": 30}) > 0.75
    with pytest.raises(ValueError, match="not in class_weight"):
        share_of_b({"c": 2})


@pytest.mark.filterwarnings("ignore:Running at full depth")
def test_it_says_when_texts_are_cut_or_are_markup(blank):
    pages = [f"<html><style>{'td{color:red}' * 30}</style><p>{t}</p></html>" for t in TEXTS[:40]]
    with pytest.warns(UserWarning) as said:
        clone(blank).set_params(max_tokens=16).fit(pages, LABELS[:40])
        clone(blank).set_params(max_tokens=2048).fit(pages, LABELS[:40])
    cut = [str(one.message) for one in said if "cut short" in str(one.message)]
    assert "at 16 tokens. Raise max_tokens, up to this model's 130" in cut[0]
    assert "at 130 tokens. That is this model's own limit" in cut[1]
    assert any("100% of the texts are mostly HTML" in str(one.message) for one in said)


def test_rows_that_the_model_was_trained_on_never_certify(blank, tmp_path):
    trainee = Trainee(blank.model, sorted(set(LABELS)), Recipe(steps=1, own_top=False))
    trainee.fit(Rows.numbered(TEXTS[:480], np.arange(480) % 3), joint, tmp_path)
    trainee.save(tmp_path / "trained", with_heads=False)
    with pytest.warns(UserWarning, match=r"Running at full depth.* there are \d\."):
        clone(blank).set_params(model=str(tmp_path / "trained")).fit(TEXTS, LABELS)


def test_it_gives_notebook_02s_router_from_the_same_splits(blank, tmp_path, monkeypatch):
    data = tiny.write_csv(tmp_path / "tickets.csv", zip(TEXTS, LABELS))
    execute("01", data=data, model=blank.model, run_dir=tmp_path / "run")
    work = execute("02", run_dir=tmp_path / "run", tolerance=0.1, seeds=[0])["work"]
    monkeypatch.setattr(classifier, "_splits", lambda *_: work.task.splits)
    ours, theirs = clone(blank).fit(TEXTS, LABELS).router_, Router.load(tmp_path / "run/router")
    assert ours.gate == theirs.gate and ours.gate.threshold > 0
    assert ours.guarantee == theirs.guarantee
    for mine, other in zip(ours.answers(TEXTS), theirs.answers(TEXTS)):
        np.testing.assert_array_equal(mine, other)


def test_fitting_and_predicting_import_nothing_of_the_study(blank):
    code = f"""
import sys
from jouleroute import EarlyExitClassifier
EarlyExitClassifier({blank.model!r}, 0.2).fit({TEXTS[:150]}, {LABELS[:150]}).predict(["a"])
print(*(name.split(".")[1] for name in sys.modules if name.startswith("jouleroute.")))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    imported = set(done.stdout.split())
    assert "fitting" in imported and {ring_of(name) for name in imported} == {"method", "product"}
