"""What a run found. A finding is a question with a verdict: yes, no or cannot tell.

To add one, write a function of the run under `@finding`. It returns None where the run lacks the
evidence. The templates, the report's list of verdicts and `headline` then have it by its name.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits import gains, guard, stats
from jouleroute.report import comparisons
from jouleroute.report import display as show
from jouleroute.report.claims import SAVING_MARGIN
from jouleroute.report.verdicts import Estimate, Finding, above, below, paired_change
from jouleroute.study.run import Run
from jouleroute.tables import UpToDateRun, costs, frontier, uncertainty
from jouleroute.tables.comparisons import REFERENCE, of_benchmark
from jouleroute.tables.exits import CERTIFIED, majority

WORTHWHILE_SAVING = 0.15  # less does not repay the extra moving parts
WORTHWHILE_GAIN = 0.01  # in right answers for a battery's charge
Found = dict[str, Finding | None]
QUESTIONS: dict[str, tuple[str, Callable[[Run], Finding | None]]] = {}


def finding(question: str) -> Callable[[Callable[[Run], Finding | None]], Any]:
    def listed_as_finding(function: Callable[[Run], Finding | None]) -> Any:
        QUESTIONS[function.__name__] = question, function
        return function

    return listed_as_finding


def of(run: Run) -> Found:
    """Every finding, by name. A planned one stands only if it survives the correction."""
    run = UpToDateRun(run.folder)
    found = {name: answer(run) for name, (_, answer) in QUESTIONS.items()}
    for name, p in planned(found).items():
        if (one := found[name]) and p >= gains.LEVEL:
            found[name] = replace(one, verdict="cannot tell")
    return found


def planned(found: Found) -> dict[str, float]:
    """By name, Holm's p for the two tests that the protocol fixed: of score and of cost."""
    p_values = {}
    if loss := found["saved_router_loses"]:
        counts = [round(loss.about.corrected), round(loss.about.harmful)]
        p_values["saved_router_loses"] = stats.sign_flip_p(np.repeat([1, -1], counts))
    name = "saves_energy" if found["saves_energy"] else "saves_time"
    if saving := found[name]:
        p_values[name] = stats.ratio_p(
            1 - saving.figure.value, 1 - saving.figure.low, saving.about.pairs
        )
    return dict(zip(p_values, gains.holm([*p_values.values()], planned=2)))


def listed(found: Found) -> list[dict[str, str]]:
    return [
        {"Question": QUESTIONS[name][0], "Figure": str(one.figure), "Verdict": one.verdict}
        for name, one in found.items()
        if one
    ]


def headline(run: Run) -> dict[str, str]:
    """Label to formatted figure, for whatever this run has: its scores, then its verdicts."""
    figures = {}
    if run.holds("results/baseline.csv"):
        score = show.with_interval(run.table("baseline").iloc[0], "accuracy")
        figures[f"Full-depth {show.metric(run)}"] = score
    if run.done("02"):
        means = run.table("certified").mean()
        figures["Certified τ, mean over seeds"] = f"{means.threshold:.3g}"
        figures[f"Routed {show.metric(run)}"] = show.percent(means.accuracy)
        figures["Always the commonest class"] = show.percent(majority(run))
        figures["Mean layers"] = show.number(means.layers)
    verdicts = listed(of(run))
    return figures | {row["Question"]: f"{row['Verdict']}: {row['Figure']}" for row in verdicts}


def _point(run: Run, table: str, stage: str, point: str) -> Any:
    """A table's row, if its stage is done."""
    rows = run.table(table).itertuples() if run.done(stage) else []
    return next((row for row in rows if row.point == point), None)


# The certified threshold


@finding("Does the certified threshold skip layers?")
def skips_layers(run: Run) -> Finding | None:
    row = _point(run, "intervals", "04", CERTIFIED)
    return row and above(
        Estimate.of(row, "layers_saved"), 0, Estimate.of(row, "token_layers_saved")
    )


@finding("Does the certified threshold lower the score? (points, all seeds)")
def loses_accuracy(run: Run) -> Finding | None:
    row = _point(run, "paired_changes", "02", CERTIFIED)
    return row and below(Estimate.of(row, "change", show.points), 0, row)


@finding("Does the saved router lower the score? (points)")
def saved_router_loses(run: Run) -> Finding | None:
    row = _point(run, "paired_changes", "02", uncertainty.SAVED)
    return row and below(Estimate.of(row, "change", show.points), 0, row)


@finding("Do fewer of its reported answers change than the tolerance allows?")
def certificate_holds(run: Run) -> Finding | None:
    if not (run.done("02") and run.promise.tolerance):
        return None
    share, rows = run.table("certified").disagreement[0], run.facts("task")["rows"]["report"]
    return below(Estimate(share, *stats.wilson(round(share * rows), rows)), run.promise.tolerance)


# Its measured cost


def _live_saving(run: Run, quantity: str) -> Finding | None:
    row = _point(run, "live_savings", "03", CERTIFIED)
    return row and above(Estimate.of(row, f"{quantity}_saved"), 0, row)


@finding("Does the saved router save time, run live?")
def saves_time(run: Run) -> Finding | None:
    return _live_saving(run, "seconds")


@finding("Does the saved router save metered energy, run live?")
def saves_energy(run: Run) -> Finding | None:
    metered = run.done("03") and costs.cost_unit(run) != "seconds"
    return _live_saving(run, costs.cost_unit(run)) if metered else None


@finding(f"Is that saving above {show.share(WORTHWHILE_SAVING)}?")
def worth_it(run: Run) -> Finding | None:
    saving = saves_energy(run) or saves_time(run)
    return saving and above(saving.figure, WORTHWHILE_SAVING)


@finding(f"Is it within {100 * SAVING_MARGIN:g} points of the layers skipped, by token?")
def cost_follows_layers(run: Run) -> Finding | None:
    if not (saving := saves_energy(run) or saves_time(run)):
        return None
    gap = saving.figure.through(lambda saved: saved - saving.about.token_layers_saved, show.points)
    return Finding(gap.within(-SAVING_MARGIN, SAVING_MARGIN), gap)


@finding("Does a text cost more on its own than in a full batch?")
def single_texts_mislead(run: Run) -> Finding | None:
    if not (run.done("03") and run.holds("results/batch_costs.csv")):
        return None
    ratio = Estimate.of(
        run.table("batch_costs").iloc[0], f"{costs.cost_unit(run)}_ratio", show.times
    )
    return above(ratio, 1, run.table("discarded_methods").iloc[0])


@finding("Do shrinking batches save less than the layers that they skip, by token?")
def shrinking_batches_mislead(run: Run) -> Finding | None:
    if not (run.done("03") and run.holds("results/discarded_methods.csv")):
        return None
    row = run.table("discarded_methods").set_index("method").loc["Shrinking batches"]
    return below(Estimate.of(row, f"{costs.cost_unit(run)}_saved"), row.token_layers_saved, row)


@finding(f"Does following the battery add {show.share(WORTHWHILE_GAIN)} more right answers?")
def battery_helps(run: Run) -> Finding | None:
    if not run.done("03"):
        return None
    table = run.table("battery")
    *_, adaptive, fixed = (
        setup.correct.to_numpy() for _, setup in table.groupby("setup", sort=False)
    )
    gain = Estimate(*stats.mean_interval(adaptive / np.maximum(fixed, 1) - 1))
    return above(gain, WORTHWHILE_GAIN, table.groupby("setup", sort=False).answered.mean())


# The shipped file


@finding("Is deploy/ faster than the whole model?")
def deploy_is_faster(run: Run) -> Finding | None:
    if not run.done("06b"):
        return None
    return above(Estimate.of(run.table("deploy").iloc[0], "speed_float32", show.times), 1)


@finding("Does deploy/ lose less than was promised? (points)")
def deploy_keeps_promise(run: Run) -> Finding | None:
    if not run.done("06b"):
        return None
    change = Estimate.of(run.table("deploy").iloc[0], "change", show.points)
    return above(change, -(run.measured_promise.max_loss or run.measured_promise.least))


# Against rivals


@finding("Is the router faster than the smaller model?")
def router_faster_than_rival(run: Run) -> Finding | None:
    pair = comparisons.router_against(run, "rival")
    return pair.faster if pair else None


@finding("Is our fastest router faster than the smaller model?")
def best_faster_than_rival(run: Run) -> Finding | None:
    pair = comparisons.best_against_rival(run)
    return pair.faster if pair else None


@finding("Is it more accurate than the smaller model? (points)")
def best_more_accurate_than_rival(run: Run) -> Finding | None:
    pair = comparisons.best_against_rival(run)
    return pair.more_accurate if pair else None


@finding("Is it more accurate than the cut model of nearest cost? (points)")
def exit_beats_cut(run: Run) -> Finding | None:
    pair = comparisons.best_against_cut(run)
    return pair.more_accurate if pair else None


@finding("Is it faster than a cascade of word counts and the same model?")
def exit_beats_cascade(run: Run) -> Finding | None:
    pair = comparisons.best_against_cascade(run)
    return pair.faster if pair else None


@finding("Does the router with the chosen gate score below its own full depth? (points)")
def winner_loses(run: Run) -> Finding | None:
    if not run.done("06a"):
        return None
    winner = frontier.winner(run)
    return below(Estimate.of(winner, "change", show.points), 0, winner)


@finding("Is the trained router faster than the untrained one?")
def training_speeds_up(run: Run) -> Finding | None:
    return next((pair.faster for pair in comparisons.asked(run, "training")), None)


@finding("With no exit, is our code faster than transformers?")
def our_code_is_faster(run: Run) -> Finding | None:
    if not run.done("bench"):
        return None
    return comparisons.Comparison.of(of_benchmark(run), "full", REFERENCE).faster


@finding("Exported, is our fastest router faster than the rival in ONNX Runtime's int8?")
def fastest_beats_usual(run: Run) -> Finding | None:
    pair = comparisons.benchmarked(run, "usual").get("seconds")
    return pair.faster if pair else None


@finding("Is it faster than every rival that is not shown to be less accurate?")
def fastest_beats_best(run: Run) -> Finding | None:
    pair = comparisons.benchmarked(run, "best").get("seconds")
    return pair.faster if pair else None


# The guarded protocol


@finding("Does the guard pass the protocol's policy for every seed? (share passed)")
def guard_passes(run: Run) -> Finding | None:
    if not run.done("05"):
        return None
    verdicts = run.table("banking77_guard")
    return _guarded(
        run.facts("banking77")["protocol"],
        verdicts,
        Estimate(verdicts.passed.mean(), form=lambda share: f"{share:.0%}"),
    )


@finding("Does it pass the exploratory policy? (bound on harm)")
def guard_passes_exploration(run: Run) -> Finding | None:
    return _one_policy(run, "explore_result")


def _one_policy(run: Run, table: str) -> Finding | None:
    if not (run.done("05") and run.holds(f"results/{table}.csv")):
        return None
    result = run.table(table)
    protocol = run.facts("banking77")["measured_protocol"]
    return _guarded(
        protocol, result, Estimate(result.guard_bound[0], form=lambda bound: f"{bound:.2%}")
    )


def _guarded(protocol: dict[str, Any], verdicts: pd.DataFrame, figure: Estimate) -> Finding:
    """The guard has its own rule. With too few rows it would reject even a harmless policy."""
    if verdicts.guard_rows.min() < guard.fewest_rows(protocol["limit"]):
        return Finding("cannot tell", figure)
    return Finding("yes" if verdicts.passed.all() else "no", figure)


@finding("Is TF-IDF more accurate than the decoder at full depth? (points)")
def tfidf_beats_decoder(run: Run) -> Finding | None:
    if not run.done("05"):
        return None
    tfidf, decoder = (
        run.outputs(f"banking77.{name}").correct[0, :, -1] for name in ("tfidf", "test")
    )
    return above(paired_change(tfidf, decoder), 0)


@finding("Does the guard pass the encoder that was trained to exit? (bound on harm)")
def guard_passes_trained(run: Run) -> Finding | None:
    return _one_policy(run, "intents_trained")


@finding("Is that encoder more accurate than its cut of nearest depth? (points)")
def trained_beats_cut(run: Run) -> Finding | None:
    if not (run.done("05") and run.holds("results/intents_cut.csv")):
        return None
    cuts, layers = run.table("intents_cut"), run.table("intents_trained").layers[0]
    nearest = cuts.loc[(cuts.layers - layers).abs().idxmin()]
    return above(Estimate.of(nearest, "change", show.points), 0, nearest)
