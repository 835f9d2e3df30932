"""The suite's tables (notebook 07), from each run's recorded answers and timings."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.metrics import f1_score

from jouleroute.exits import gains
from jouleroute.exits.abstaining import ErrorBound
from jouleroute.exits.losses import loss_bounds
from jouleroute.exits.stats import paired_ratio
from jouleroute.routing.auditing import bounds
from jouleroute.study.run import Run
from jouleroute.tables import suite_mixtures
from jouleroute.tables.abstention import MAX_ERRORS
from jouleroute.tables.suite_results import (
    DEPLOY,
    FAMILIES,
    STATIC,
    TWIN,
    Design,
    Result,
    each_result,
    results,
)

FEWEST_OF_A_CLASS = 20
SHIPPED = Design(DEPLOY)
# Each is one family's accuracy less another's. The keys are the `against` column's.
PLANNED = {"static": ("words", "neither"), "cascades": ("both", "words")}
OTHER_CONTRASTS = {
    "exits, with no word counts": ("exits", "neither"),
    "word counts, given exits": ("both", "exits"),
    "both together": ("both", "neither"),
}
# Ways to pick each family's design that use the test rows, as checks on the planned way.
CHECKS = {
    "same cost on the test rows": {"costed_on": "test"},
    "hindsight": {"costed_on": "test", "judged_on": "test"},
}
Pick = Callable[[Result], Design]


def _gain(seeds: list[Result], ours: Pick, theirs: Pick) -> gains.Gain:
    differences = [one.correct(ours(one)) - one.correct(theirs(one)) for one in seeds]
    return gains.gain(np.array(differences), seeds[0].arrays["groups"])


def _contrast(seeds: list[Result], families: tuple[str, str], **how: Any) -> gains.Gain:
    ours, theirs = (partial(Result.best, family=family, **how) for family in families)
    return _gain(seeds, ours, theirs)


def suite(run: Run) -> pd.DataFrame:
    """The planned result: the accuracy that word counts add, and then exits, at deploy/'s cost."""
    parts = []
    for against, families in PLANNED.items():
        rows = []
        for task, seeds in results(run).items():
            if suite_mixtures.compares_mixtures(run):
                gain = suite_mixtures.gain(run, [one.name for one in seeds], against)
            else:
                gain = _contrast(seeds, families)
            counts = {"seeds": len(seeds), "rows": len(seeds[0].arrays["groups"])}
            rows.append({"task": task, "against": against, **gain._asdict(), **counts})
        part = pd.DataFrame(rows)
        part["p_holm"] = gains.holm(part.p.tolist(), len(run.facts("suite")["tasks"]))
        part["verdict"] = [*map(gains.verdict, part.delta, part.p_holm)]
        parts.append(part)
    first = ["task", "against", "delta", "delta_low", "delta_high", "p_holm", "verdict"]
    return pd.concat(parts, ignore_index=True)[[*first, "p", "seeds", "rows"]]


def suite_contrasts(run: Run) -> pd.DataFrame:
    """The secondary comparisons. None is corrected, or gets a verdict."""
    rows = []
    for task, seeds in results(run).items():
        found = {
            (against, check): _contrast(seeds, families, **how)
            for against, families in PLANNED.items()
            for check, how in CHECKS.items()
        }
        for name, families in OTHER_CONTRASTS.items():
            found[name, "as planned"] = _contrast(seeds, families)
        found[STATIC, "as planned"] = _gain(seeds, lambda _: SHIPPED, lambda _: Design(STATIC))
        for (contrast, picked), gain in found.items():
            rows.append({"task": task, "contrast": contrast, "picked": picked, **gain._asdict()})
    return pd.DataFrame(rows)


def _macro_f1(one: Result, design: Design) -> float:
    return f1_score(one.arrays["test.labels"], one.answers(design).prediction, average="macro")


def suite_designs(run: Run) -> pd.DataFrame:
    """For each run: deploy/, each model with no gate, and each family's best at deploy/'s cost.

    `work` is arithmetic on the test rows, as a share of the whole model's. Not all were timed.
    """
    parts = []
    for one in each_result(run):
        ungated = {key: Design(key) for key, own in one.contenders.items() if not own.gated}
        designs = {DEPLOY: SHIPPED, **ungated, **{family: one.best(family) for family in FAMILIES}}
        table = pd.DataFrame(
            one.about
            | {"name": name, "design": design.key, "threshold": design.gate.threshold}
            | {"work": one.layers(design) / one.depth, "accuracy": one.correct(design).mean()}
            | {"macro_f1": _macro_f1(one, design)}
            for name, design in designs.items()
        )
        parts.append(table.join(one.timed.mean().unstack(0), on="name"))
    return pd.concat(parts, ignore_index=True)


def suite_curves(run: Run) -> pd.DataFrame:
    """Each family's best design as the budget grows, averaged over the seeds.

    At `step` 0 the budget is no layer, at 1 it is deploy/'s cost, and at 2 the whole model's.
    `work` is the budget as a share of that, or more if the family cannot get so cheap.
    """
    rows = []
    for one in each_result(run):
        shipped = one.layers(SHIPPED, "choice")
        for step in (0, 0.25, 0.5, 0.75, 1, 1.1, 1.25, 1.5, 2):
            budget = float(np.interp(step, [0, 1, 2], [0, shipped, one.depth]))
            for family in FAMILIES:
                design = one.best(family, budget)
                allowed = max(budget, one.layers(design, "choice"))
                rows.append(
                    {"task": one.task, "family": family, "step": step}
                    | {"work": allowed / one.depth}
                    | {"accuracy": one.correct(design).mean()}
                )
    return pd.DataFrame(rows).groupby(["task", "family", "step"], sort=False).mean().reset_index()


def suite_seeds(run: Run) -> pd.DataFrame:
    """What each run shipped, against the whole model that was trained alone.

    `head_0` is the share of the texts that word counts answered, and `saved_by_words` their share
    of the arithmetic that was saved. `twin` is the shipped file's time over its own.
    """
    rows = []
    for one in each_result(run):
        layers = one.answers(SHIPPED).layers
        saved = (one.depth - layers) * one.arrays["test.tokens"]
        row = one.about | one.facts["shipped"]
        row |= {"accuracy": one.correct(SHIPPED).mean()}
        row |= {"whole_accuracy": one.correct(one.whole).mean()}
        row |= {"change_macro_f1": _macro_f1(one, SHIPPED) - _macro_f1(one, one.whole)}
        row |= {"work": one.layers(SHIPPED) / one.depth, "head_0": np.mean(layers == 0)}
        row |= {"saved_by_words": saved[layers == 0].sum() / max(saved.sum(), 1)}
        for column, name in (("speed", one.whole.key), ("twin", TWIN)):
            ratio = paired_ratio(one.timed.seconds[name], one.timed.seconds[DEPLOY])
            row |= dict(zip((column, f"{column}_low", f"{column}_high"), ratio))
        row["speed_alone"] = np.mean(one.latencies[one.whole.key]) / np.mean(one.latencies[DEPLOY])
        if "gross_joules" in one.timed:
            joules = one.timed.gross_joules.mean()
            row["energy"] = joules[one.whole.key] / joules[DEPLOY]
        rows.append(row)
    return pd.DataFrame(rows)


def suite_deploy(run: Run) -> pd.DataFrame:
    """By task, over the seeds: the shipped file against the whole model that was trained alone."""
    rows = []
    by_task = run.table("suite_seeds").groupby("task")
    for task, seeds in results(run).items():
        own = by_task.get_group(task)
        row = {"task": task, "speed_least": own.speed.min(), "speed_most": own.speed.max()}
        row |= own.filter(["speed", "speed_alone", "energy"]).apply(gmean).to_dict()
        shares = ["accuracy", "whole_accuracy", "change_macro_f1", "work", "head_0"]
        row |= own[[*shares, "saved_by_words"]].mean().to_dict()
        change = _gain(seeds, lambda _: SHIPPED, lambda one: one.whole)
        row |= dict(zip(("change", "change_low", "change_high"), change))
        for column, key in (("latency_p95", DEPLOY), ("whole_latency_p95", seeds[0].whole.key)):
            row[column] = np.quantile([one.latencies[key] for one in seeds], 0.95)
        rows.append(row | _worst_class(seeds))
    return pd.DataFrame(rows)


def _worst_class(seeds: list[Result]) -> dict[str, Any]:
    """The class that loses the most recall, among those with enough test rows to say."""
    changes = pd.concat(
        pd.Series(
            one.correct(SHIPPED) - one.correct(one.whole),
            np.take(one.facts["classes"], one.arrays["test.labels"]),
        )
        for one in seeds
    ).groupby(level=0)
    recall = changes.mean()[changes.size() >= FEWEST_OF_A_CLASS * len(seeds)]
    if recall.empty:
        return {"worst_class": "", "worst_change": np.nan}
    return {"worst_class": recall.idxmin(), "worst_change": recall.min()}


def suite_checks(run: Run) -> pd.DataFrame:
    """Each promise that a run made, against its independent test rows.

    `share` is the accuracy lost or, for an error bound, the share of the answers that is wrong. A
    promise is `refuted` if the true share is above `bound` with 95% confidence, as in an audit.
    """
    return pd.DataFrame(
        one.about
        | {"promise": promise, "bound": bound, "rows": rows, "share": share}
        | {"refuted": least > bound}
        for one in each_result(run)
        for promise, bound, rows, share, least in _promises(one)
    )


def _promises(one: Result) -> Iterator[tuple[str, float, int, float, float]]:
    """Each promise's kind and bound, the rows counted, the share found, and its lower bound."""
    rows, expected = one.arrays["reference"]
    given = one.answers(SHIPPED).prediction[rows]
    labels = one.arrays["test.labels"][rows]
    if max_loss := one.facts["promise"]["max_loss"]:
        lost = np.sum((expected == labels) & (given != labels))
        gained = np.sum((expected != labels) & (given == labels))
        least, _ = loss_bounds(lost, gained, len(rows), max_loss)
        yield "loss", max_loss, len(rows), (lost - gained) / len(rows), least
    if tolerance := one.facts["promise"]["tolerance"]:
        changed = np.sum(given != expected)
        yield "changed", tolerance, len(rows), changed / len(rows), bounds(changed, len(rows))[0]
    certified, found = (ErrorBound(**one.facts["errors"][split]) for split in ("certify", "test"))
    for max_error in MAX_ERRORS:
        if (threshold := certified.threshold(max_error)) is not None:
            step = certified.thresholds.index(threshold)
            answered, wrong = found.answered[step], found.wrong[step]
            if answered:
                yield "error", max_error, answered, wrong / answered, bounds(wrong, answered)[0]
