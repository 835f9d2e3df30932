"""Read any measurement: its windows' costs, how they compare, and which rows they ran."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.energy.meter import PowerLog
from jouleroute.energy.meters import covers, read_log
from jouleroute.energy.windows import IDLE, Window
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.stats import paired_ratio
from jouleroute.study.run import Run

QUANTITIES = ("seconds", "gross_joules", "net_joules")
_OF_A_ROUND = ["round", "first", "busy"]


def read_rounds(run: Run, measurement: str) -> pd.DataFrame:
    """One row per window, with `QUANTITIES` per example. Joule columns exist only with a log.

    They are empty for a workload that is `unmetered`. `busy` is the share of the device that was
    at work, where that was recorded.
    """
    return pd.DataFrame(_rows(run, measurement))


def unmetered(run: Run, measurement: str) -> list[str]:
    """The workloads that ran on the CPU, under a meter that does not cover it."""
    record = run.measurement(measurement)
    missed = record.get("meter") and not covers(record["meter"], "cpu")
    return record.get("on_cpu", []) if missed else []


def _rows(run: Run, measurement: str) -> Iterator[dict[str, Any]]:
    record, unseen = run.measurement(measurement), unmetered(run, measurement)
    for number, capture in enumerate(record["captures"], 1):
        log = read_log(run.folder / capture["log"]) if capture["log"] else None
        idle = [window for window in capture["windows"] if window["workload"] == IDLE]
        for window in (window for window in capture["windows"] if window["examples"]):
            start, end, examples = window["start"], window["end"], window["examples"]
            row = {"measurement": measurement, "capture": number, "workload": window["workload"]}
            row |= {"round": window["round"], "first": window["first"]}
            row |= {"examples": examples, "start": start, "end": end}
            row |= {"seconds": window[record.get("clock", "seconds")] / examples}
            row |= {"busy": _busy(record, window, log)}
            if log:
                seen = window["workload"] not in unseen
                gross, net = window_joules(log, window, idle) if seen else (np.nan, np.nan)
                row |= {
                    "log": capture["log"],
                    "gross_joules": gross / examples,
                    "net_joules": net / examples,
                    "idle_watts_before": log.watts_between(idle[0]["start"], idle[0]["end"]),
                    "idle_watts_after": log.watts_between(idle[-1]["start"], idle[-1]["end"]),
                    "thermal_pressure": log.pressure_between(start, end),
                    "clock_doubt": log.doubt,
                }
            yield row


def window_joules(log: PowerLog, window: Window, idle: list[Window]) -> tuple[float, float]:
    """Gross, and net of the idle power, which is interpolated to the middle of the window."""
    start, end = window["start"], window["end"]
    middles = [(one["start"] + one["end"]) / 2 for one in idle]
    watts = [log.watts_between(one["start"], one["end"]) for one in idle]
    floor = np.interp((start + end) / 2, middles, watts)
    gross = log.joules_between(start, end)
    return gross, gross - floor * (end - start)


def over_trace(run: Run, measurement: str) -> list[float]:
    """Each metered window's energy, the idle ones too, over what the log's power trace gives."""
    found, unseen = [], unmetered(run, measurement)
    for capture in run.measurement(measurement)["captures"]:
        if capture["log"] and (log := read_log(run.folder / capture["log"])).trace:
            seen = (window for window in capture["windows"] if window["workload"] not in unseen)
            found += [log.over_trace(window["start"], window["end"]) for window in seen]
    return found


def _busy(record: dict[str, Any], window: Window, log: PowerLog | None) -> float:
    machine = record["hardware"]
    if machine["device"] != "cpu":
        return log.busy_between(window["start"], window["end"]) if log else np.nan
    if "cpu_seconds" not in window:
        return np.nan
    return min(window["cpu_seconds"] / window["seconds"] / machine["threads"], 1.0)


def read_windows(run: Run, measurement: str) -> pd.DataFrame:
    """As `read_rounds`, but one row for each capture and workload: its rounds taken together."""
    table = read_rounds(run, measurement).drop(columns=_OF_A_ROUND)
    keys = ["measurement", "capture", "workload"]
    if not table.duplicated(keys).any():  # as it always is with a meter
        return table
    totals = table.assign(seconds=table.seconds * table.examples).groupby(keys, sort=False)
    merged = totals.agg({"examples": "sum", "start": "min", "end": "max", "seconds": "sum"})
    return merged.assign(seconds=merged.seconds / merged.examples).reset_index()


def ratios(run: Run, measurement: str, reference: str) -> pd.DataFrame:
    """Each workload's cost per example, and its ratio to the reference's with a 95% interval.

    The pairs are the windows of one round. With a meter, a capture is one round.
    """
    paired = read_rounds(run, measurement).pivot(index=["capture", "round"], columns="workload")
    quantities, rows = [quantity for quantity in QUANTITIES if quantity in paired], []
    for workload in paired["seconds"]:
        row = {"workload": workload, "pairs": len(paired)}
        for quantity in quantities:
            costs = paired[quantity]
            row[quantity] = np.average(costs[workload], weights=paired["examples"][workload])
            names = (f"{quantity}_ratio{end}" for end in ("", "_low", "_high"))
            row |= dict(zip(names, paired_ratio(costs[workload], costs[reference])))
        rows.append(row)
    return pd.DataFrame(rows)


def by_process(run: Run, measurement: str) -> pd.DataFrame:
    """The cost per example in each fresh process, with a column for each quantity and workload.

    A process's rounds are taken together, since a few hard texts take most of a router's time.
    """
    rounds = read_rounds(run, measurement)
    processes = [capture["process"] for capture in run.measurement(measurement)["captures"]]
    rounds["process"] = np.take(processes, rounds.capture - 1)
    quantities = rounds.columns.intersection(QUANTITIES)
    return rounds.pivot_table(quantities, "process", "workload")


def rows_run(run: Run, measurement: str, workload: str, outputs: Outputs) -> np.ndarray:
    """Positions in `outputs` of the rows that a workload was timed on, repeats included."""
    record = run.measurement(measurement)
    own = [w for c in record["captures"] for w in c["windows"] if w["workload"] == workload]
    positions = pd.Index(outputs.ids).get_indexer(record["ids"])
    turns = np.concatenate([window["first"] + np.arange(window["examples"]) for window in own])
    return positions[turns % len(positions)]
