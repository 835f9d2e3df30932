"""The suite's tables (notebook 07), from each run's recorded answers and timings."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby, product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from jouleroute.exits import hull
from jouleroute.exits.abstaining import ErrorBound, kept_for_errors
from jouleroute.exits.gates import Gate, replay
from jouleroute.exits.stats import paired_ratio
from jouleroute.routing.auditing import bounds
from jouleroute.study.run import Run
from jouleroute.tables import contenders, timings
from jouleroute.tables.abstention import MAX_ERRORS

TWIN, ONE_THRESHOLD = "twin", "one-threshold"  # the router entered again, and with no shape
RECERTIFIED = "recertified"  # after a key: the same file at the threshold that int8 itself passes
FEWEST_OF_A_CLASS = 20
UNCUT_RIVALS = ("tfidf", "embeddings")
RIVALS = {"static": ("lexical", "fixed"), "cascades": ("lexical", "fixed", "cascade")}  # by kind
# What each secondary measure changes in the planned one.
SECONDARY: dict[str, dict[str, Any]] = {
    "joules": {"cost": "gross_joules"},
    "arithmetic": {"cost": "gflop"},
    "one threshold": {"ours": ONE_THRESHOLD},
    "certified in int8": {"recertified": True},
    "hindsight": {"split": "test"},
}


class Result:
    """One task and seed. A series has an entry for each contender's key."""

    def __init__(self, run: Run, name: str):
        self.run, self.name, self.facts, self.arrays = run, name, run.facts(name), run.arrays(name)
        for split in ("tune", "test"):  # the twin is the router's own file, and is only timed
            self.arrays[f"{TWIN}.{split}"] = self.arrays[f"router.{split}"]
        self.task, self.everyone = self.facts["task"], contenders.recorded(self.facts)
        self.about = {"task": self.task, "seed": self.facts["seed"]}
        self.whole = f"cut-{self.facts['depth']}"
        self.process = [capture["process"] for capture in run.measurement(name)["captures"]]

    @cached_property
    def rounds(self) -> pd.DataFrame:
        table = timings.read_rounds(self.run, self.name)
        return table.assign(process=np.take(self.process, table.capture - 1))

    @cached_property
    def correct(self) -> dict[str, pd.DataFrame]:
        """By split, a column for each key."""
        labels = {"tune": self.arrays["tune_labels"], "test": self.arrays["labels"]}
        return {
            split: pd.DataFrame({k: self.arrays[f"{k}.{split}"][0] == given for k in self.everyone})
            for split, given in labels.items()
        }

    def layers(self, key: str) -> np.ndarray:
        return self.arrays[f"{key}.test"][1]

    def costs(self, cost: str = "seconds", without: int | None = None) -> pd.Series:
        """For a text, in `gflop` or a measured quantity. One timing process may be left out."""
        if cost != "gflop":
            return self.rounds[self.rounds.process != without].groupby("workload")[cost].mean()
        work = {k: np.mean(self.layers(k) * self.arrays["tokens"]) for k in self.everyone}
        return pd.Series(work) * self.everyone["router"].operations / 1e9

    def policy(
        self,
        against: str,
        costs: pd.Series,
        budget: float,
        split: str = "tune",
        recertified: bool = False,
    ) -> pd.Series:
        """Each rival's share of the texts, chosen by its accuracy on `split`."""
        planned = [one for one in self.everyone.values() if one.cut or one.key in UNCUT_RIVALS]
        rivals = [one for one in planned if one.kind in RIVALS[against] and one.key == one.base]
        keys = [self.form(one.key, recertified) for one in rivals]
        accuracies = self.correct[split][keys].mean().to_numpy()
        return pd.Series(hull.policy(costs[keys].to_numpy(), accuracies, budget), keys)

    def differences(
        self,
        against: str,
        without: int | None = None,
        ours: str = "router",
        cost: str = "seconds",
        split: str = "tune",
        recertified: bool = False,
    ) -> np.ndarray:
        """For each test row: whether ours is right, less the chance that the rivals' policy is."""
        ours, costs, correct = (
            self.form(ours, recertified),
            self.costs(cost, without),
            self.correct["test"],
        )
        shares = self.policy(against, costs, costs[ours], split, recertified)
        return correct[ours].to_numpy() - correct[shares.index].to_numpy() @ shares.to_numpy()

    def form(self, key: str, recertified: bool) -> str:
        return (
            f"{key} {RECERTIFIED}"
            if recertified and f"{key} {RECERTIFIED}" in self.everyone
            else key
        )


def results(run: Run) -> dict[str, list[Result]]:
    """By task in the plan's order, the result of each seed that was run."""
    facts = run.facts("suite")
    found = sorted(
        (Result(run, name) for name in facts["runs"]),
        key=lambda one: (facts["tasks"].index(one.task), one.facts["seed"]),
    )
    return {task: list(seeds) for task, seeds in groupby(found, lambda one: one.task)}


def _each(run: Run) -> Iterator[Result]:
    return (one for seeds in results(run).values() for one in seeds)


def _gain(seeds: list[Result], against: str, **how: Any) -> dict[str, float]:
    differences = np.array([one.differences(against, **how) for one in seeds])
    without = [
        [one.differences(against, process, **how).mean() for process in np.unique(one.process)]
        for one in seeds
    ]
    return hull.gain(differences, seeds[0].arrays["groups"], np.array(without))._asdict()


def _metered(seeds: list[Result]) -> bool:
    return all("gross_joules" in one.rounds for one in seeds)


def suite(run: Run) -> pd.DataFrame:
    """The planned result: the router's accuracy less the rivals' at the same measured time."""
    by_task, parts = results(run), []
    for against in RIVALS:
        part = pd.DataFrame(
            {"task": task, "against": against, **_gain(seeds, against)}
            | {"seeds": len(seeds), "rows": len(seeds[0].arrays["labels"])}
            for task, seeds in by_task.items()
        )
        part["p_holm"] = hull.holm(part.p.tolist(), len(run.facts("suite")["tasks"]))
        parts.append(part.assign(verdict=[*map(hull.verdict, part.delta, part.p_holm)]))
    first = ["task", "against", "delta", "delta_low", "delta_high", "p_holm", "verdict"]
    return pd.concat(parts, ignore_index=True)[[*first, "p", "seeds", "rows"]]


def suite_secondary(run: Run) -> pd.DataFrame:
    """The same difference under each of `SECONDARY`. None is corrected, or gets a verdict."""
    return pd.DataFrame(
        {"task": task, "measure": measure, "against": against, **_gain(seeds, against, **how)}
        for (task, seeds), (measure, how), against in product(
            results(run).items(), SECONDARY.items(), RIVALS
        )
        if measure != "joules" or _metered(seeds)
    )


def suite_contenders(run: Run) -> pd.DataFrame:
    """Each export of each run. `static` and `cascades` give its share of the texts in a policy."""
    parts = []
    for one in _each(run):
        costs, latencies = one.costs(), run.measurement(one.name)["latencies"]
        table = pd.DataFrame(
            one.about
            | {"key": key, "kind": own.kind, "certified": own.certified}
            | {"threshold": own.gate.threshold, "layers": one.layers(key).mean()}
            | {
                "macro_f1": f1_score(
                    one.arrays["labels"], one.arrays[f"{key}.test"][0], average="macro"
                )
            }
            | {"latency_p95": np.quantile(latencies[key], 0.95)}
            for key, own in one.everyone.items()
        ).set_index("key")
        columns = {"accuracy": one.correct["test"].mean(), "tuning": one.correct["tune"].mean()}
        columns |= {"seconds": costs, "gflop": one.costs("gflop")}
        columns |= {"gross_joules": one.costs("gross_joules")} if _metered([one]) else {}
        columns |= {against: one.policy(against, costs, costs["router"]) for against in RIVALS}
        table = table.assign(**columns).fillna(dict.fromkeys(RIVALS, 0.0))
        parts.append(table.assign(whole=table.index == one.whole).reset_index())
    return pd.concat(parts, ignore_index=True)


def suite_costs(run: Run) -> pd.DataFrame:
    """By task, the router against the whole model, and TF-IDF before that model, over the seeds.

    `worst_class` loses the most recall, among classes with enough test rows to say.
    """
    rows = []
    exports = run.table("suite_contenders").groupby(["task", "key"]).mean(numeric_only=True)
    for task, seeds in results(run).items():
        first = seeds[0]
        keys = ("router", first.whole, f"cascade-{first.facts['depth']}")
        router, whole, cascade = (exports.loc[task, key] for key in keys)
        right = pd.concat([one.correct["test"].astype(int) for one in seeds])
        labels = np.tile(first.arrays["labels"], len(seeds))
        recall = (right["router"] - right[first.whole]).groupby(labels).mean()
        recall = recall[np.bincount(first.arrays["labels"])[recall.index] >= FEWEST_OF_A_CLASS]
        rows.append(
            {"task": task, "accuracy": router.accuracy}
            | {"change": router.accuracy - whole.accuracy}
            | {"change_macro_f1": router.macro_f1 - whole.macro_f1}
            | {"time_saved": 1 - router.seconds / whole.seconds}
            | {"time_saved_by_cascade": 1 - cascade.seconds / whole.seconds}
            | {"latency_p95": router.latency_p95, "whole_latency_p95": whole.latency_p95}
            | {"worst_class": first.facts["classes"][recall.idxmin()]}
            | {"worst_change": recall.min()}
        )
    return pd.DataFrame(rows)


def suite_runs(run: Run) -> pd.DataFrame:
    """Each run: its gain, what might explain it, its timer's noise, and its recommendation."""
    rows, everyone = [], run.table("suite_contenders")
    for one in _each(run):
        own = everyone[(everyone.task == one.task) & (everyone.seed == one.facts["seed"])]
        own, layers = own.set_index("key"), one.layers("router")
        row = one.about | {f"delta_{to}": one.differences(to).mean() for to in RIVALS}
        row["delta_macro_f1"] = own.macro_f1["router"] - own.macro_f1 @ own.static
        row["time_share"] = own.seconds["router"] / own.seconds[one.whole]
        row |= {"layer_share": layers.mean() / one.facts["depth"], "head_0": np.mean(layers == 0)}
        half = own.accuracy[f"cut-{max(1, one.facts['depth'] // 2)}"]
        row |= {
            "whole_accuracy": (whole := own.accuracy[one.whole]),
            "whole_over_half": whole - half,
        }
        row["whole_over_tfidf"] = whole - own.accuracy["tfidf"]
        latencies = pd.DataFrame(run.measurement(one.name)["latencies"])[own.index].to_numpy()
        mixed = np.broadcast_to(own.static, latencies.shape).ravel()
        row["latency_p95"] = own.latency_p95["router"]
        row["policy_p95"] = np.quantile(
            latencies.ravel(), 0.95, weights=mixed, method="inverted_cdf"
        )
        paired = one.rounds.pivot(index="capture", columns="workload", values="seconds")
        row |= zip(("twin", "twin_low", "twin_high"), paired_ratio(paired[TWIN], paired["router"]))
        rows.append(row | _regret(own, one.facts["recommended"]))
    return pd.DataFrame(rows)


def _regret(own: pd.DataFrame, key: str | None) -> dict[str, Any]:
    """The recommendation against the most accurate, and the cheapest that is as accurate."""
    if not key:
        return {"recommended": "", "accuracy_lost": np.nan, "times_cheapest": np.nan}
    choices = own[[one != TWIN and RECERTIFIED not in one for one in own.index]]
    cheapest = choices.seconds[choices.accuracy >= own.accuracy[key]].min()
    lost = choices.accuracy.max() - own.accuracy[key]
    return {
        "recommended": key,
        "accuracy_lost": lost,
        "times_cheapest": own.seconds[key] / cheapest,
    }


def suite_promises(run: Run) -> pd.DataFrame:
    """Each bound that a run's router certified, against its independent test rows.

    Of `rows`, `count` changed or were wrong. It is `refuted` if the true share is above `bound`
    with 95% confidence, as `jouleroute audit` would say.
    """
    return pd.DataFrame(
        one.about
        | {"promise": promise, "bound": bound, "rows": rows, "count": count}
        | {"refuted": bool(rows) and bounds(count, rows)[0] > bound}
        for one in _each(run)
        for promise, bound, rows, count in _promises(one)
    )


def _promises(one: Result) -> Iterator[tuple[str, float, int, int]]:
    certify, report = (one.run.outputs(f"{one.name}.{split}") for split in ("certify", "report"))
    tolerance, rows, saved = one.facts["tolerance"], len(report.ids), one.facts["router"]
    if saved["certified"]:
        yield "float32", tolerance, rows, replay(report, Gate(**saved["gate"])).disagrees.sum()
    if one.everyone[key := one.form("router", recertified=True)].certified:
        given = one.arrays[f"{key}.test"][0, pd.Index(one.arrays["ids"]).get_indexer(report.ids)]
        yield "int8", tolerance, rows, (given != report.prediction[0, :, -1]).sum()
    readable = {
        split: ~np.isin(np.arange(len(outputs.ids)), one.facts["unreadable"][split])
        for split, outputs in (("certify", certify), ("report", report))
    }
    kept = kept_for_errors(certify.labels)
    bound = ErrorBound.count(certify.take(kept), readable["certify"][kept])
    found = ErrorBound.count(report, readable["report"])
    for max_error in MAX_ERRORS:
        if (threshold := bound.threshold(max_error)) is not None:
            step = bound.thresholds.index(threshold)
            yield "error", max_error, found.answered[step], found.wrong[step]
