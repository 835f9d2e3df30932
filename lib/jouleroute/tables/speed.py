"""The speed table, from the raw timings of `jouleroute bench`."""

import numpy as np
import pandas as pd

from jouleroute.energy.ratios import paired_ratio
from jouleroute.study.run import Run
from jouleroute.tables import timings
from jouleroute.tables.frontier import paired_change

REFERENCE = "transformers, sorted"
HEATS = ("graphs", "modules")  # the measurements that hold the contenders' joules
ROUTERS = {"Router": "router", "Best router": "router-best", "Narrow router": "router-narrow"}
_NOT_AS_SAVED = ("Router, full depth", "Router, τ = 0.20")
_ONE_READING = ("peak_memory_gb", "load_seconds", "file_mb")
_DUEL = ["ours", "against", "measure", "theirs", "value", "value_low", "value_high"]


def speed(run: Run) -> pd.DataFrame:
    record, labels, rows = run.measurement("bench"), run.outputs("report").labels, []
    reference = record["contenders"][REFERENCE]
    for name, timed in record["contenders"].items():
        seconds, peak = (
            np.median(timed["seconds"]),
            record["peak_per_second"].get(timed["precision"]),
        )
        rows.append(
            {
                "contender": name,
                "accuracy": np.mean(timed["predictions"] == labels),
                "seconds": seconds,
                "seconds_least": min(timed["seconds"]),
                "seconds_most": max(timed["seconds"]),
                "texts_per_second": len(labels) / seconds,
                "speedup": np.median(reference["seconds"]) / seconds,
                "latency_median": np.median(timed["latencies"]),
                "latency_p95": np.quantile(timed["latencies"], 0.95),
                "latency_speedup": np.median(reference["latencies"])
                / np.median(timed["latencies"]),
                "peak_memory_gb": timed["peak_memory_gb"],
                "token_layers": timed["token_layers"],
                "peak_share": timed["operations"] / seconds / peak if peak else np.nan,
            }
        )
    return pd.DataFrame(rows)


def costs_by_repeat(run: Run) -> dict[str, pd.DataFrame]:
    """By measure, repeats down and contenders across. Less is better in all of them."""
    record = run.measurement("bench")
    timed = record["contenders"]
    waits = {name: np.reshape(t["latencies"], (record["repeats"], -1)) for name, t in timed.items()}
    costs = {
        "throughput": {name: one["seconds"] for name, one in timed.items()},
        "latency_median": {name: np.median(one, axis=1) for name, one in waits.items()},
        "latency_p95": {name: np.quantile(one, 0.95, axis=1) for name, one in waits.items()},
    }
    for measure in (measure for measure in _ONE_READING if measure in timed[REFERENCE]):
        costs[measure] = {name: [one[measure]] for name, one in timed.items()}
    frames = {measure: pd.DataFrame(by_name) for measure, by_name in costs.items()}
    if metered := [heat for heat in HEATS if run.holds(f"logs/{heat}-*")]:
        windows = pd.concat([timings.read_windows(run, heat) for heat in metered])
        joules = windows.pivot(index="capture", columns="workload", values="gross_joules")
        frames["gross_joules"] = joules  # empty for a contender that the meter does not cover
    return frames


def speed_field(run: Run) -> pd.DataFrame:
    """`speed`, with each ratio paired repeat by repeat, and with what else a contender takes."""
    table, costs = speed(run), costs_by_repeat(run)
    seconds = costs["throughput"]
    ratios = [paired_ratio(seconds[REFERENCE], seconds[name]) for name in table.contender]
    table[["speedup", "speedup_low", "speedup_high"]] = ratios
    for measure in ("load_seconds", "file_mb"):
        table[measure] = table.contender.map(costs[measure].mean()) if measure in costs else np.nan
    if "gross_joules" in costs:
        table["gross_joules"] = table.contender.map(costs["gross_joules"].mean())
    return table


def speed_duels(run: Run) -> pd.DataFrame:
    """The fastest form of each router, fastest first, against contenders that have no exits.

    `usual` is the last in ONNX Runtime's own int8: the named rival, if there is one. `best` is,
    on each measure, the best of those not shown to be less accurate than ours. A ratio is their
    cost over ours, and `accuracy` is ours less theirs. Energy is left out unless the meter covers
    ours and all of those.
    """
    costs, labels, rows = costs_by_repeat(run), run.outputs("report").labels, []
    right = {
        n: t["predictions"] == labels for n, t in run.measurement("bench")["contenders"].items()
    }
    ranked = [
        name for name in costs["throughput"].mean().sort_values().index if name not in _NOT_AS_SAVED
    ]
    family = {name: name.partition(",")[0] for name in ranked}
    fixed = [name for name in right if name in ranked and family[name] not in ROUTERS]
    usual = [name for name in fixed if name.endswith(("ONNX, int8", "ONNX Runtime, int8"))][-1:]
    fastest = {family[name]: name for name in reversed(ranked) if family[name] in ROUTERS}
    for ours in sorted(fastest.values(), key=ranked.index):
        changes = {name: paired_change(right[ours], right[name]) for name in fixed}
        as_good = [name for name in fixed if changes[name]["change_low"] <= 0]
        for against, names in {"usual": usual, "best": as_good}.items():
            if not names:
                continue
            best = {
                measure: cost[names].mean().idxmin()
                for measure, cost in costs.items()
                if cost[ours].notna().all() and cost[names].notna().all(axis=None)
            }
            rows.append(
                (
                    ours,
                    against,
                    "accuracy",
                    best["throughput"],
                    *changes[best["throughput"]].values(),
                )
            )
            for measure, theirs in best.items():
                ratio = paired_ratio(costs[measure][theirs], costs[measure][ours])
                rows.append((ours, against, measure, theirs, *ratio))
    return pd.DataFrame(rows, columns=_DUEL)
