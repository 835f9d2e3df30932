"""Verdicts: the rule, the claims' rule, and each finding's yes, no and cannot tell."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from benchmarks import benchmark_record
from jouleroute.exits.selection import Promise
from jouleroute.report import claims, findings
from jouleroute.report import display as show
from jouleroute.report.verdicts import Estimate, Finding, above, below
from jouleroute.study.settings import Settings
from jouleroute.tables import comparisons, costs, frontier
from jouleroute.tables.contenders import Contender
from recorded import outputs


@pytest.mark.parametrize(
    ("low", "high", "is_above", "is_below"),
    [
        (1.1, 1.5, "yes", "no"),
        (0.5, 0.9, "no", "yes"),
        (0.87, 1.35, "cannot tell", "cannot tell"),
        (1, 1.5, "cannot tell", "no"),
        (1, 1, "no", "no"),
        (math.nan, math.nan, "cannot tell", "cannot tell"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, is_above, is_below):
    ratio = Estimate(1.2, low, high)
    assert (above(ratio, 1).verdict, below(ratio, 1).verdict) == (is_above, is_below)


def test_an_inverted_ratio_keeps_its_ends_in_order():
    assert str(Estimate(2, 1.25, 4).through(lambda x: 1 / x, show.times)) == "0.50× [0.25,\xa00.80]"


@pytest.mark.parametrize(
    ("ours", "lacking", "verdict"),
    [
        (Estimate(0.38, 0.35, 0.41), "", "Agrees"),
        (Estimate(0.37, 0.10, 0.64), "", "Cannot tell"),
        (Estimate(0.37), "", "Cannot tell"),
        (Estimate(0.50, 0.45, 0.55), "", "Differs: ours is higher"),
        (Estimate(0.20, 0.15, 0.25), "", "Differs: ours is lower"),
        (Estimate(0.37, 0.36, 0.38), "another model", "Not tested here: another model"),
    ],
)
def test_a_claim_never_agrees_for_want_of_evidence(ours, lacking, verdict):
    assert claims.judge("Layers saved", 0.37, ours, 0.05, lacking)[-1] == verdict


# Each finding, on a run that holds only the evidence which that finding should read.

LABELS = np.arange(1000) % 2


def staged(facts=(), answers=(), measurements=(), unit="seconds", **tables):
    """`unit` is what the run's costs are in."""
    return SimpleNamespace(
        unit=unit,
        settings=Settings("t", tolerance=0.02),
        promise=Promise(0.02),
        measured_promise=Promise(max_loss=0.02),
        done=lambda stage: True,
        holds=lambda file: file.removeprefix("results/").removesuffix(".csv") in tables,
        table=lambda name: pd.DataFrame(tables[name]),
        facts=dict(facts).__getitem__,
        outputs=lambda name: outputs(dict(answers)[name][:, None], LABELS),
        measurement=dict(measurements).__getitem__,
    )


def interval(table, column, ends, unit="seconds", others=(), **row):
    """A table with one row of interest, whose `column` has these ends."""
    row |= {column: np.mean(ends), f"{column}_low": ends[0], f"{column}_high": ends[1]}
    row = {"point": "certified", "token_layers_saved": 0.4} | row
    decoy = row | {"point": "0.20"} | {column + end: 0 for end in ("_low", "_high")}
    rows = [decoy, row] if table in ("intervals", "paired_changes", "live_savings") else [row]
    return staged(unit=unit, **{table: rows} | dict(others))


def wrong_on(first, last):
    """Answers that are wrong on the rows from `first` up to `last`."""
    return np.where(np.isin(np.arange(1000), range(first, last)), 1 - LABELS, LABELS)


def changed(share):
    return staged({"task": {"rows": {"report": 1000}}}, certified=[{"disagreement": share}])


def battery(adaptive):
    setups = {"full": [50] * 3, "adaptive": adaptive, "fixed": [100] * 3}
    rows = [{"setup": name, "correct": n, "answered": n} for name in setups for n in setups[name]]
    return staged(battery=rows)


def compared(key, own):
    """Notebook 06's contenders. All are alike, but for `key`: `own` is its times and its errors."""
    kinds = dict.fromkeys(["router", "untrained", "best"], "exit")
    kinds |= dict.fromkeys(["full", "cut-1", "cut-2", "rival"], "fixed") | {"cascade": "cascade"}
    seconds = dict.fromkeys(kinds, [1, 1, 1]) | {
        "cut-1": [0.1] * 3,
        key: own.get("seconds", [1] * 3),
    }
    errors = dict.fromkeys(kinds, (0, 50)) | {key: own.get("wrong", (0, 50))}
    cuts = {"cut-1": 1, "cut-2": 2}
    facts = {"measurement": "rivals"}
    facts["contenders"] = [
        Contender(k, "One name", "any", kinds[k], outputs=k, cut=cuts.get(k)).to_json()
        for k in kinds
    ]
    window = {"examples": 1, "start": 0, "end": 1, "first": 0}
    windows = [
        window | {"workload": k, "round": number, "seconds": taken}
        for k in kinds
        for number, taken in enumerate(seconds[k])
    ]
    record = {"hardware": {"device": "cpu"}, "captures": [{"log": None, "windows": windows}]}
    answers = {f"{k}.report": wrong_on(*errors[k]) for k in kinds}
    return staged({"frontier": facts}, answers, {"rivals": record})


def benchmarked(key, own):
    seconds = {"router int8": [1] * 3, "full": [1] * 3, comparisons.REFERENCE: [9] * 3}
    seconds |= {"rival onnxruntime int8": [9] * 3, "cut-1 int8": [0.1] * 3, "cut-2 int8": [9] * 3}
    if key != comparisons.REFERENCE:
        del seconds["full"]
    record = benchmark_record(LABELS, seconds | {key: own["seconds"]}, wrong=["cut-1 int8"])
    run = staged(answers={"report": LABELS}, measurements={"bench": record})
    run.table = lambda name: getattr(comparisons, name)(run)
    return run


def guarded(table, verdicts):
    rows = [{"passed": passed, "guard_rows": n, "guard_bound": 0.01} for passed, n in verdicts]
    protocols = dict.fromkeys(["protocol", "measured_protocol"], {"limit": 0.01})
    return staged({"banking77": protocols}, **{table: rows})


def against_decoder(own):
    answers = {"banking77.tfidf": wrong_on(0, 50), "banking77.test": wrong_on(*own["wrong"])}
    return staged(answers=answers)


def against_cuts(ends):
    cuts = [{"layers": 1, "change": 0, "change_low": 0, "change_high": 0}]
    cuts += [{"layers": 3, "change": np.mean(ends), "change_low": ends[0], "change_high": ends[1]}]
    return staged(intents_cut=cuts, intents_trained=[{"layers": 2.6}])


# In the order yes, no and cannot tell.
POSITIVE = [(0.01, 0.03), (-0.03, -0.01), (-0.01, 0.03)]
NEGATIVE = [(-0.03, -0.01), (0.01, 0.03), (-0.03, 0.01)]
SLOWER = [{"seconds": s} for s in ([2, 2.1, 1.9], [0.5, 0.52, 0.48], [0.9, 2, 2])]
LESS_ACCURATE = [{"wrong": rows} for rows in ((0, 90), (0, 10), (20, 75))]
GUARD = [[(True, 5000)], [(False, 5000)], [(False, 100)]]
WINNER = {"frontier_candidates": [{"chosen": True, "model": "mean"}]}
CASES = {
    "skips_layers": (partial(interval, "intervals", "layers_saved"), POSITIVE),
    "loses_accuracy": (partial(interval, "paired_changes", "change"), NEGATIVE),
    "saved_router_loses": (partial(interval, "paired_changes", "change", point="saved"), NEGATIVE),
    "certificate_holds": (changed, [0.005, 0.04, 0.015]),
    "saves_time": (partial(interval, "live_savings", "seconds_saved"), POSITIVE),
    "saves_energy": (
        partial(interval, "live_savings", "net_joules_saved", unit="net_joules"),
        POSITIVE,
    ),
    "worth_it": (
        partial(interval, "live_savings", "seconds_saved"),
        [(0.16, 0.3), (0.05, 0.14), (0.14, 0.3)],
    ),
    "cost_follows_layers": (
        partial(interval, "live_savings", "seconds_saved"),
        [(0.37, 0.43), (0.2, 0.3), (0.3, 0.4)],
    ),
    "single_texts_mislead": (
        partial(interval, "batch_costs", "seconds_ratio", others={"discarded_methods": [{"a": 1}]}),
        [(1.1, 2), (0.5, 0.9), (0.9, 2)],
    ),
    "shrinking_batches_mislead": (
        partial(interval, "discarded_methods", "seconds_saved", method="Shrinking batches"),
        [(0.2, 0.39), (0.41, 0.5), (0.2, 0.41)],
    ),
    "battery_helps": (battery, [[105, 106, 107], [100, 100, 100], [99, 105, 111]]),
    "router_faster_than_rival": (partial(compared, "rival"), SLOWER),
    "best_faster_than_rival": (partial(compared, "best"), [SLOWER[1], SLOWER[0], SLOWER[2]]),
    "best_more_accurate_than_rival": (partial(compared, "rival"), LESS_ACCURATE),
    "exit_beats_cut": (partial(compared, "cut-2"), LESS_ACCURATE),
    "exit_beats_cascade": (partial(compared, "cascade"), SLOWER),
    "winner_loses": (
        partial(
            interval, "frontier_tolerances", "change", others=WINNER, router="best", saved=True
        ),
        NEGATIVE,
    ),
    "training_speeds_up": (partial(compared, "untrained"), SLOWER),
    "deploy_is_faster": (
        partial(interval, "deploy", "speed_float32"),
        [(1.1, 2), (0.5, 0.9), (0.9, 2)],
    ),
    "deploy_keeps_promise": (
        partial(interval, "deploy", "change"),
        [(-0.015, 0), (-0.05, -0.03), (-0.03, 0)],
    ),
    "our_code_is_faster": (partial(benchmarked, comparisons.REFERENCE), SLOWER),
    "fastest_beats_usual": (partial(benchmarked, "rival onnxruntime int8"), SLOWER),
    "fastest_beats_best": (partial(benchmarked, "cut-2 int8"), SLOWER),
    "guard_passes": (
        partial(guarded, "banking77_guard"),
        [[(True, 5000)] * 2, [(True, 5000), (False, 5000)], [(True, 5000), (False, 100)]],
    ),
    "guard_passes_exploration": (partial(guarded, "explore_result"), GUARD),
    "tfidf_beats_decoder": (against_decoder, LESS_ACCURATE),
    "guard_passes_trained": (partial(guarded, "intents_trained"), GUARD),
    "trained_beats_cut": (against_cuts, POSITIVE),
}


@pytest.mark.parametrize("name", findings.QUESTIONS)
def test_a_finding_has_all_three_verdicts_and_none_without_its_evidence(name, monkeypatch):
    monkeypatch.setattr(costs, "cost_unit", lambda run: run.unit)
    monkeypatch.setattr(frontier, "certified", lambda run, key: run.table("frontier_tolerances"))
    (_, find), (stage, cases) = findings.QUESTIONS[name], CASES[name]
    assert [find(stage(case)).verdict for case in cases] == ["yes", "no", "cannot tell"]
    assert find(SimpleNamespace(done=lambda stage: False)) is None


def test_time_is_never_reported_as_energy(monkeypatch):
    monkeypatch.setattr(costs, "cost_unit", lambda run: run.unit)
    assert findings.saves_energy(interval("live_savings", "seconds_saved", POSITIVE[0])) is None


def test_a_planned_verdict_must_survive_the_correction(monkeypatch):
    """Nine answers spoiled and one mended give p = 0.021, and ten and two give 0.039."""
    monkeypatch.setattr(findings, "UpToDateRun", lambda folder: None)
    for harmful, corrected, verdict in ((9, 1, "yes"), (10, 2, "cannot tell")):
        loss = Finding(
            "yes", Estimate(-0.01), SimpleNamespace(harmful=harmful, corrected=corrected)
        )
        questions = dict.fromkeys(findings.QUESTIONS, ("", lambda run: None))
        questions["saved_router_loses"] = "", lambda run, loss=loss: loss
        monkeypatch.setattr(findings, "QUESTIONS", questions)
        assert findings.of(SimpleNamespace(folder=None))["saved_router_loses"].verdict == verdict
