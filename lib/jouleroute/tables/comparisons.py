"""Contenders compared in pairs, on the same rows and in the same rounds of timing.

Notebook 06 and the benchmark measure in different ways. Each is read into a `Results`, and every
table here is a view of `Results.compare`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits.stats import paired_ratio
from jouleroute.study.run import Run
from jouleroute.tables import contenders, costs, timings
from jouleroute.tables.contenders import Contender, answered, gflop
from jouleroute.tables.exits import scored
from jouleroute.tables.frontier import paired_change

REFERENCE = "full transformers"  # what the benchmark's speed-ups are against
USUAL = ("rival onnxruntime int8", "full onnxruntime int8")  # the first of these that was timed
GROUPS = ("graphs", "modules")  # the measurements that hold the benchmark's joules
_ONE_READING = ("peak_memory_gb", "load_seconds", "file_mb")
_SPEED = ("speed", "speed_low", "speed_high")


@dataclass(frozen=True)
class Results:
    """What some contenders answered and cost.

    `correct` gives, for a key, whether it was right on each reported row. `costs` has a frame for
    each measure, with rounds down and keys across; it is empty for work that the meter missed.
    """

    contenders: dict[str, Contender]
    correct: Callable[[str], np.ndarray]
    costs: dict[str, pd.DataFrame]
    best_unit: str = "seconds"
    _changes: dict[tuple[str, str], dict[str, float]] = field(default_factory=dict)  # slow to find

    def covers(self, measure: str, *keys: str) -> bool:
        return bool(self.costs[measure][list(keys)].notna().all(axis=None))

    def unit(self, *keys: str) -> str:
        """The unit in which these can be compared: joules only if the meter saw all of them."""
        return self.best_unit if self.covers(self.best_unit, *keys) else "seconds"

    def compare(self, ours: str, theirs: str, measure: str | None = None) -> dict[str, float]:
        """`change` is our accuracy less theirs and `speed` their cost over ours, with intervals."""
        cost = self.costs[measure or self.unit(ours, theirs)]
        speed = dict(zip(_SPEED, paired_ratio(cost[theirs], cost[ours])))
        if (ours, theirs) not in self._changes:
            self._changes[ours, theirs] = paired_change(self.correct(ours), self.correct(theirs))
        return self._changes[ours, theirs] | speed


# Notebook 06


def of_notebook(run: Run) -> Results:
    """Its unit is the study's, unless a window's net energy is too small to take a ratio of."""
    everyone = contenders.of(run)
    rounds = timings.read_rounds(run, run.facts("frontier")["measurement"])
    paired = rounds.pivot(index=["capture", "round"], columns="workload")
    units = (costs.cost_unit(run), "gross_joules", "seconds")
    return Results(
        everyone,
        cache(lambda key: answered(run, everyone[key]).correct[0]),
        {quantity: paired[quantity] for quantity in timings.QUANTITIES if quantity in rounds},
        next(unit for unit in units if unit in rounds and (rounds[unit].dropna() > 0).all()),
    )


def rivals(run: Run) -> pd.DataFrame:
    """Every contender on the reported rows, and against the router."""
    results, rows = of_notebook(run), []
    windows = timings.read_windows(run, run.facts("frontier")["measurement"])
    for key, one in results.contenders.items():
        exits, compared = answered(run, one), results.compare(key, "router")
        described = ("key", "name", "model", "kind", "arithmetic", "certified", "folder")
        row: dict[str, Any] = {name: getattr(one, name) for name in described}
        row["threshold"] = one.gate.threshold if one.gated else np.nan
        tuned = "tune" in one.splits
        row["tune_accuracy"] = answered(run, one, "tune").correct.mean() if tuned else np.nan
        row |= scored(exits.correct) | {"layers": exits.layer.mean(), "gflop": gflop(run, one)}
        row |= {name: value for name, value in compared.items() if name not in _SPEED}
        for quantity in results.costs:
            row |= costs.mean_and_std(quantity, windows[windows.workload == key][quantity])
        rows.append(row | compared)
    return pd.DataFrame(rows)


def questions(run: Run) -> list[tuple[str, str, str]]:
    """The pairs that notebook 06 compares, as (question, our key, their key)."""
    everyone = contenders.of(run)
    preferred = ["narrow", "router"] if everyone["router"].gate.shape else ["narrow", "best"]
    ours = next((key for key in preferred if key in everyone), "router")
    forms = [one for one in everyone.values() if one.base == ours]
    # A lower precision that is not certified runs at full depth, and so is no router to compare.
    fast = next((one for one in forms[::-1] if one.certified), forms[0])
    pairs = [("training", "router", "untrained")]
    pairs += [
        ("best of each", fast.key, one.key)
        for one in everyone.values()
        if one.kind in ("fixed", "cascade") and one.arithmetic == fast.arithmetic
    ]
    # From the study's model at full depth to our fastest router, one change at a time.
    steps = ["full", *(["narrow-full"] if ours == "narrow" else []), ours, fast.key]
    factors = ["width", "exit", "arithmetic"][4 - len(steps) :]
    pairs += [pair for pair in zip(factors, steps[1:], steps) if pair[1] != pair[2]]
    return [pair for pair in pairs if pair[2] in everyone]


def duels(run: Run) -> pd.DataFrame:
    """Each of the `questions`, compared. A table's function has the name of its file."""
    results = of_notebook(run)
    everyone = results.contenders
    return pd.DataFrame(
        {"question": question, "ours": ours, "theirs": theirs}
        | {"ours_name": everyone[ours].name, "theirs_name": everyone[theirs].name}
        | results.compare(ours, theirs)
        | {"gflop_ratio": gflop(run, everyone[theirs]) / (gflop(run, everyone[ours]) or np.nan)}
        for question, ours, theirs in questions(run)
    )


# The benchmark


def of_benchmark(run: Run) -> Results:
    """A round is a repeat, and `seconds` is for one pass over all the reported texts."""
    record, labels = run.measurement("bench"), run.outputs("report").labels

    def frame(measure: Callable[[dict[str, Any]], Any]) -> pd.DataFrame:
        return pd.DataFrame({key: measure(one) for key, one in record["timings"].items()})

    def latencies(timed: dict[str, Any]) -> np.ndarray:
        return np.reshape(timed["latencies"], (record["repeats"], -1))

    frames = {
        "seconds": frame(lambda timed: timed["seconds"]),
        "latency_mean": frame(lambda timed: latencies(timed).mean(1)),
        "latency_median": frame(lambda timed: np.median(latencies(timed), axis=1)),
        "latency_p95": frame(lambda timed: np.quantile(latencies(timed), 0.95, axis=1)),
    }
    readings = frame(lambda timed: [timed[name] for name in _ONE_READING])
    frames |= {name: readings.iloc[[row]] for row, name in enumerate(_ONE_READING)}
    if metered := [group for group in GROUPS if run.holds(f"logs/{group}-*")]:
        windows = pd.concat([timings.read_windows(run, group) for group in metered])
        joules = windows.pivot(index="capture", columns="workload", values="gross_joules")
        frames["gross_joules"] = joules
    return Results(
        contenders.recorded(record),
        lambda key: record["timings"][key]["predictions"] == labels,
        frames,
    )


def speed(run: Run) -> pd.DataFrame:
    """Every contender of the benchmark, and against length-sorted transformers."""
    record, results, rows = run.measurement("bench"), of_benchmark(run), []
    for key, one in results.contenders.items():
        timed, peak = record["timings"][key], record["peak_per_second"].get(one.precision)
        seconds, operations = (
            np.median(timed["seconds"]),
            timed["token_layers"] * (one.operations or 0),
        )
        row = {"key": key, "name": one.name, "accuracy": results.correct(key).mean()}
        row |= {"seconds": seconds, "texts_per_second": len(timed["predictions"]) / seconds}
        row |= results.compare(key, REFERENCE)
        row["latency_median"] = np.median(timed["latencies"])
        row["latency_p95"] = np.quantile(timed["latencies"], 0.95)
        row |= {name: timed[name] for name in (*_ONE_READING, "token_layers")}
        row["peak_share"] = operations / seconds / peak if peak else np.nan
        if "gross_joules" in results.costs:
            row["gross_joules"] = results.costs["gross_joules"][key].mean()
        rows.append(row)
    return pd.DataFrame(rows)


def speed_comparisons(run: Run) -> pd.DataFrame:
    """The fastest form of each saved router, fastest first, against contenders with no exits.

    `usual` is the named rival, or else the study's model, in ONNX Runtime's own int8. `best` is, on
    each measure, the best of those not shown to be less accurate than ours. A measure is left out
    unless ours and all of those have it.
    """
    results, rows = of_benchmark(run), []
    everyone, fastest = results.contenders, dict[str, str]()
    for key in results.costs["seconds"].mean().sort_values().index:
        if everyone[key].kind == "exit" and everyone[key].folder:
            fastest.setdefault(everyone[key].base, key)
    fixed = [key for key, one in everyone.items() if one.kind != "exit"]
    usual = [key for key in USUAL if key in everyone][:1]
    for ours in fastest.values():
        as_good = [key for key in fixed if results.compare(ours, key)["change_low"] <= 0]
        for against, keys in {"usual": usual, "best": as_good}.items():
            for measure, cost in results.costs.items():
                if keys and results.covers(measure, ours, *keys):
                    theirs = cost[keys].mean().idxmin()
                    pair = (ours, theirs, everyone[ours].name, everyone[theirs].name)
                    compared = results.compare(ours, theirs, measure)
                    rows.append((against, measure, *pair, *compared.values()))
    columns = ["against", "measure", "ours", "theirs", "ours_name", "theirs_name"]
    return pd.DataFrame(rows, columns=[*columns, "change", "change_low", "change_high", *_SPEED])
