"""The rule for recommending, on answers that are written out by hand."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import classification_report

from jouleroute import JouleRouteError
from jouleroute.study.settings import Settings
from jouleroute.tables import contenders, recommending, timings
from notebooks import code_cells
from recorded import outputs

SKEWED, EVEN = np.repeat([0, 1], [495, 5]), np.arange(2000) % 2


def wrong_on(labels, rows):
    return np.where(np.isin(np.arange(len(labels)), rows), 1 - labels, labels)


def staged(labels, answers, labelled=True, certified=(), **settings):
    """`answers` gives each contender's arithmetic and its answers, alike in every split."""
    entries = [
        contenders.Contender(
            *(key, "One name for all", "any"),
            "exit" if key in ("router", "untrained", "best") else "fixed",
            operations=work,
            certified=key in certified,
            outputs=key,
            splits=["tune", "certify", "report"],
        ).to_json()
        for key, (work, _) in answers.items()
    ]
    facts = {"frontier": {"contenders": entries, "measurement": "any"}, "heads": {}}
    facts["task"] = {"classes": ["usual", "rare"], "labelled": labelled}
    settings = Settings("t", **settings)
    return SimpleNamespace(
        facts=facts.get,
        save_facts=facts.__setitem__,
        outputs=lambda name: outputs(
            answers.get(name.split(".")[0], answers["router"])[1][:, None], labels
        ),
        settings=settings,
        measured_with=settings,
    )


@pytest.fixture
def choose(monkeypatch):
    """Apply the rule that is in notebook 06's own cell."""
    (source,) = ("".join(cell["source"]) for cell in code_cells("06") if cell["id"] == "rule")
    exec(source, cell := {"pd": pd, "recommending": recommending})

    def chosen(labels, answers, slower=(), **options):
        low = [1.5 if key in slower else 0.3 for key in answers]
        ratios = pd.DataFrame({"workload": list(answers), "seconds_ratio_low": low})
        monkeypatch.setattr(timings, "ratios", lambda *_: ratios)
        run = staged(labels, answers, **options)
        recommending.record(run, *cell["recommend"](run))
        table = recommending.recommendation(run)
        return table.key[table.recommended].tolist()

    return chosen


def test_a_rule_that_recommends_two_is_refused():
    steps = pd.DataFrame(True, ["router", "tfidf"], recommending.STEPS)
    with pytest.raises(JouleRouteError, match="one contender or none"):
        recommending.record(staged(EVEN, {"router": (9, EVEN)}), "router", steps)


def test_a_cheap_model_that_misses_a_rare_class_is_not_recommended(choose):
    half = wrong_on(SKEWED, [498, 499])  # 0.4 points of accuracy, and 40% of the class
    assert choose(SKEWED, {"router": (9, SKEWED), "tfidf": (None, half)}) == ["router"]


def test_finding_no_difference_on_few_rows_of_a_class_is_not_enough(choose):
    answers = {"router": (9, SKEWED), "tfidf": (None, SKEWED)}
    assert choose(SKEWED, answers) == ["router"]
    assert recommending.scarce_classes(staged(SKEWED, answers)) == ({"rare": 7}, 93)


def test_the_cheapest_that_is_shown_to_be_as_good_is_recommended(choose):
    answers = {"router": (9, EVEN), "cut-2": (4, EVEN), "cut-1": (2, wrong_on(EVEN, range(8)))}
    answers["tfidf"] = None, wrong_on(EVEN, range(38))  # 1.9 points, which may be over 2
    assert choose(EVEN, answers) == ["cut-1"]
    assert choose(EVEN, answers, slower=["cut-1"]) == ["cut-2"]


def test_the_same_work_is_never_preferred_on_a_timing(choose):
    assert choose(EVEN, {"router": (9, EVEN), "best": (8.5, EVEN)}) == ["router"]


def test_a_router_that_is_shown_to_be_worse_gives_way_to_a_dearer_model(choose):
    answers = {"router": (4, wrong_on(EVEN, range(80))), "embeddings": (9, EVEN)}
    assert choose(EVEN, answers) == ["embeddings"]


@pytest.mark.parametrize(
    ("rows", "untrained_errors", "trained_errors", "expected"),
    [
        (100, [0, 1, 2], [3, 4], "untrained"),  # the rows cannot tell
        (100, range(20), [], "router"),  # better
        (2000, [0, 1, 2], [3, 4], "router"),  # as good, and cheaper
        (2000, [], range(80), "untrained"),  # training hurt
    ],
)
def test_training_must_be_shown_to_pay(choose, rows, untrained_errors, trained_errors, expected):
    labels = EVEN[:rows]
    answers = {"router": (3, wrong_on(labels, trained_errors))}
    answers["untrained"] = 9, wrong_on(labels, untrained_errors)
    assert choose(labels, answers) == [expected]


@pytest.mark.parametrize("labels", [SKEWED, EVEN], ids=["skewed", "even"])
def test_what_does_not_beat_the_commonest_class_gets_no_recommendation(choose, labels):
    guesses = np.random.default_rng(0).permutation(labels)
    assert choose(labels, {"router": (9, guesses), "tfidf": (None, 0 * labels)}) == []


def test_false_alarms_that_cost_more_than_the_class_pass_only_if_balance_was_asked_for(choose):
    answers = {"router": (9, wrong_on(SKEWED, range(20)))}
    assert choose(SKEWED, answers) == []
    assert choose(SKEWED, answers, class_weight="balanced") == ["router"]


@pytest.mark.parametrize("asked", [{"labelled": False}, {"protect": ["rare"]}], ids=str)
def test_a_rival_must_be_certified_to_stand_for_a_model_or_keep_a_class(choose, asked):
    answers = {"router": (9, EVEN), "cut-1": (2, EVEN)}
    assert choose(EVEN, answers, **asked) == ["router"]
    assert choose(EVEN, answers, certified=["cut-1"], **asked) == ["cut-1"]


def test_the_classes_scores_are_scikit_learns_with_the_worst_first():
    given = wrong_on(SKEWED, [0, 1, 2, 499])
    run = staged(SKEWED, {"router": (9, given)})
    table = contenders.per_class(run)
    assert list(table) == ["key", "label", "rows", "precision", "recall", "f1"]
    theirs = classification_report(SKEWED, given, output_dict=True)["1"]
    assert table.iloc[0].tolist() == ["router", "rare", 5, 4 / 7, 0.8, theirs["f1-score"]]
    mistakes = [["router", "usual", "rare", 3], ["router", "rare", "usual", 1]]
    assert contenders.confusions(run).to_numpy().tolist() == mistakes
