"""Seconds and joules per example, from timed windows and raw logs (notebook 03)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits.gates import FULL_DEPTH, Exits, replay
from jouleroute.exits.stats import bootstrap, interval, paired_ratio, spread
from jouleroute.study.run import Run
from jouleroute.tables.exits import (
    CERTIFIED,
    certificate,
    gate,
    point_name,
    points,
    reported_thresholds,
)
from jouleroute.tables.timings import (
    QUANTITIES,
    over_trace,
    ratios,
    read_rounds,
    read_windows,
    rows_run,
)

FULL = "full depth"
BUSY_ENOUGH = 0.8
# One sound GPU's two sensors differed by up to 4%, and its counter is late at a window's edges.
SENSORS_AGREE = 0.1
SENSOR_CHECK = "Counter against power"
# What notebook 03 measures, then notebook 06 and the benchmark.
_OWN_MEASUREMENTS = ("depths", "live", "discarded")
_LATER_MEASUREMENTS = ("rivals", "graphs", "modules")
BUSY_CHECK = "Device not kept busy"
_FLAG_COLUMNS = ["check", "raised", "detail"]
Check = tuple[bool | None, str]  # whether it is raised, if it could be made, and the detail


def windows(run: Run) -> pd.DataFrame:
    return pd.concat([read_windows(run, "depths"), read_windows(run, "live")], ignore_index=True)


def rounds(run: Run) -> pd.DataFrame:
    """Every window by itself, with how busy the device was."""
    table = pd.concat([read_rounds(run, "depths"), read_rounds(run, "live")], ignore_index=True)
    kept = ["measurement", "capture", "round", "workload", "examples", *measured(run), "busy"]
    return table[kept].assign(underused=table.busy < BUSY_ENOUGH)


def measured(run: Run) -> list[str]:
    table = run.table("windows")
    return [quantity for quantity in QUANTITIES if quantity in table]


def cost_unit(run: Run) -> str:
    """Net joules where they were measured and make sense, else gross joules, else seconds."""
    table = run.table("windows")
    if "net_joules" not in table:
        return "seconds"
    return "net_joules" if (table.net_joules > 0).all() else "gross_joules"


def by_capture(table: pd.DataFrame, measurement: str, quantity: str) -> pd.DataFrame:
    """Captures down, workloads across."""
    own = table[table.measurement == measurement]
    return own.pivot(index="capture", columns="workload", values=quantity)


def head_costs(run: Run, quantity: str) -> np.ndarray:
    """(captures, layers): the cost of leaving at each layer.

    A depth that was not measured is charged as the next deeper one that was, never interpolated.
    """
    costs = by_capture(run.table("windows"), "depths", quantity).rename(columns=int)
    every_depth = range(1, costs.columns.max() + 1)
    return costs.reindex(columns=every_depth).bfill(axis=1).to_numpy()


def charged(costs: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """From `head_costs`, the cost at each of `layers`. Head 0 is charged as layer 1."""
    return costs[..., np.maximum(layers, 1) - 1]


def weighted(costs: np.ndarray, exits: Exits) -> np.ndarray:
    """(captures,): the depths' costs, averaged over where the rows left."""
    layers = exits.outputs.layers
    leaving = np.bincount(exits.head.ravel() % len(layers), minlength=len(layers))
    return charged(costs, layers) @ leaving / exits.head.size


def mean_and_std(name: str, values: Any) -> dict[str, float]:
    return {name: float(np.mean(values)), f"{name}_std": spread(np.asarray(values))}


def depth_costs(run: Run) -> pd.DataFrame:
    table = run.table("windows").query("measurement == 'depths'")
    quantities, rows = measured(run), []
    for depth, group in table.groupby(table.workload.astype(int)):
        rows.append({"depth": depth})
        for quantity in quantities:
            rows[-1] |= mean_and_std(quantity, group[quantity])
    return pd.DataFrame(rows)


def cost_curve(run: Run) -> pd.DataFrame:
    """Every τ of the curve, and the certified point, with its cost per example."""
    outputs, named = run.outputs("report"), points(run)
    taus, at = run.table("curve").threshold.unique(), gate(run, 0).at
    everywhere = {point_name(tau): replay(outputs, at(tau)) for tau in taus}
    costs, rows = {quantity: head_costs(run, quantity) for quantity in measured(run)}, []
    # In one call, since drawing the resamples is what takes the time.
    correct = np.stack([exits.correct for exits in named.values()])
    intervals = dict(zip(named, interval(bootstrap(correct)).T))
    for point, exits in (everywhere | named).items():
        row = {"point": point, "reported": point in named}
        row |= mean_and_std("accuracy", exits.correct.mean(1))
        if point in named:
            row["accuracy_low"], row["accuracy_high"] = intervals[point]
        row |= mean_and_std("layers", exits.layer.mean(1))
        for quantity, cost in costs.items():
            row |= mean_and_std(quantity, weighted(cost, exits))
            row |= mean_and_std(f"{quantity}_saved", 1 - weighted(cost, exits) / cost[:, -1])
        rows.append(row)
    return pd.DataFrame(rows)


def estimated_saving(run: Run, quantity: str) -> float:
    """The saved router's saving on the reported rows, by the depths' costs."""
    cost = head_costs(run, quantity).mean(0)
    return 1 - charged(cost, points(run)[CERTIFIED].layer[0]).mean() / cost[-1]


def live_thresholds(run: Run) -> dict[str, float]:
    """By workload, the thresholds at which the saved router itself is to be measured."""
    then = Run(run.folder, run.measured_with)
    certified = certificate(then, grid="measured_grid").threshold(*then.promise)
    taus = [] if then.settings.curve_only else reported_thresholds(then)
    reported = {point_name(tau): tau for tau in taus}
    return {FULL: FULL_DEPTH.threshold, **reported, CERTIFIED: float(certified)}


def timed_points(run: Run) -> dict[str, tuple[str, float]]:
    """By point, the live workload and its τ.

    A new tolerance or grid on stored evidence may certify another τ than the one that was timed.
    The timed one then goes by its number, and the new one appears only if it too was timed.
    """
    held = {window["workload"] for window in run.measurement("live")["captures"][0]["windows"]}
    timed = {name: (name, tau) for name, tau in live_thresholds(run).items() if name in held}
    then, now = timed.pop(CERTIFIED), run.table("certified").threshold[0]
    if np.isclose(then[1], now, rtol=1e-9, atol=0):
        return timed | {CERTIFIED: then}
    timed.setdefault(point_name(then[1]) if then[1] else FULL, then)
    same = [one for one in timed.values() if np.isclose(one[1], now, rtol=1e-9, atol=0)]
    return timed | ({CERTIFIED: same[0]} if same else {})


def exits_run(
    run: Run, measurement: str, workload: str, threshold: float
) -> tuple[Exits, dict[str, float]]:
    """The first seed's exits on the rows that a workload was timed on, and the layers saved."""
    outputs = run.outputs("report").seed(0)
    rows = rows_run(run, measurement, workload, outputs)
    exits = replay(outputs, gate(run, threshold))
    exits = replace(exits, head=exits.head[:, rows])
    by_token = np.average(exits.layer[0], weights=outputs.tokens[rows])
    return exits, {
        "layers_saved": 1 - exits.layer.mean() / outputs.depth,
        "token_layers_saved": 1 - by_token / outputs.depth,
    }


def saving(compared: pd.Series, quantity: str) -> dict[str, float]:
    """A row of `ratios` as the share saved, with its interval."""
    ends = {"": "", "_low": "_high", "_high": "_low"}
    return {f"{quantity}_saved{a}": 1 - compared[f"{quantity}_ratio{b}"] for a, b in ends.items()}


def live_savings(run: Run) -> pd.DataFrame:
    """What the live router saves against its own full depth, paired round by round."""
    compared, rows = ratios(run, "live", FULL).set_index("workload"), []
    by_quantity = {quantity: head_costs(run, quantity) for quantity in measured(run)}
    for point, (workload, threshold) in timed_points(run).items():
        exits, layers = exits_run(run, "live", workload, threshold)
        texts = len(np.unique(rows_run(run, "live", workload, exits.outputs)))
        row = {"point": point, "threshold": threshold, "pairs": compared.pairs[workload]}
        row |= {"texts": texts, **layers}
        for quantity, costs in by_quantity.items():
            row |= saving(compared.loc[workload], quantity)
            row[f"{quantity}_weighted_saved"] = (1 - weighted(costs, exits) / costs[:, -1]).mean()
        rows.append(row)
    return pd.DataFrame(rows)


def with_exits(batch: int) -> str:
    """The workload of a discarded method at a τ. At full depth, it goes by the number alone."""
    return f"{batch}, exits"


def batch_costs(run: Run) -> pd.DataFrame:
    """A text's cost at full depth by the texts in its batch, and as a multiple of a full one's."""
    batches = run.measurement("discarded")["batches"]
    table = ratios(run, "discarded", str(batches[-1])).set_index("workload")
    return table.loc[list(map(str, batches))].set_axis(batches).reset_index(names="batch")


def discarded_methods(run: Run) -> pd.DataFrame:
    """By the two discarded methods and the kept one: a text's full cost, and one τ's saving."""
    record, rows = run.measurement("discarded"), []
    threshold, full = record["threshold"], record["batches"][-1]
    for method, batch in {"Batches of one": 1, "Shrinking batches": full}.items():
        compared = ratios(run, "discarded", str(batch)).set_index("workload")
        exits, layers = exits_run(run, "discarded", with_exits(batch), threshold)
        row = {"method": method, "batch": batch, "threshold": threshold}
        row |= {"pairs": compared.pairs.iloc[0], **layers}
        for quantity in measured(run):
            row[quantity] = compared[quantity][str(batch)]
            row |= saving(compared.loc[with_exits(batch)], quantity)
        rows.append(row)
    # The method that is kept, on the very rows of the shrinking batches.
    kept = rows[-1] | {"method": "Full batches", "pairs": run.settings.captures}
    for quantity in measured(run):
        costs = head_costs(run, quantity)
        names = [f"{quantity}_ratio{end}" for end in ("", "_low", "_high")]
        ratio = pd.Series(paired_ratio(weighted(costs, exits), costs[:, -1]), names)
        kept |= {quantity: costs[:, -1].mean(), **saving(ratio, quantity)}
    return pd.DataFrame([*rows, kept])


def flags(run: Run) -> pd.DataFrame:
    """Signs of a faulty measurement. `raised` is empty where the check could not be made."""
    checks = {"Saving above the layer saving": _excess_saving(run), **_meter_checks(run)}
    if "cpu_seconds" in run.measurement("live")["captures"][0]["windows"][0]:
        checks[BUSY_CHECK] = _underused(rounds(run).dropna(subset="busy"))
    if compared := _sensors(run, _OWN_MEASUREMENTS):
        checks[SENSOR_CHECK] = compared
    return pd.DataFrame([(name, *check) for name, check in checks.items()], columns=_FLAG_COLUMNS)


def sensor_flag(run: Run) -> pd.DataFrame:
    """The same check of a GPU's counter as in `flags`, over every measurement that the run holds.

    It has no row if the logs have no second sensor.
    """
    compared = _sensors(run, _OWN_MEASUREMENTS + _LATER_MEASUREMENTS)
    return pd.DataFrame([(SENSOR_CHECK, *compared)] if compared else [], columns=_FLAG_COLUMNS)


def _excess_saving(run: Run) -> Check:
    """Fixed costs remain at any depth, so no τ can save a larger share of cost than of layers."""
    unit, depth = cost_unit(run), run.facts("task")["depth"]
    curve = run.table("cost_curve").query("reported")
    # For each τ, weighted and then live: the cost saved, its deviation, and the layers saved.
    savings = list(
        zip(curve[f"{unit}_saved"], curve[f"{unit}_saved_std"], 1 - curve.layers / depth)
    )
    live = by_capture(run.table("windows"), "live", unit)
    for workload, threshold in timed_points(run).values():
        saved, layers = (
            1 - live[workload] / live[FULL],
            exits_run(run, "live", workload, threshold)[1],
        )
        savings.append((saved.mean(), saved.std(), layers["layers_saved"]))
    cost_saved, deviation, layers_saved = np.transpose(savings)
    error = np.nan_to_num(deviation) / np.sqrt(run.settings.captures)
    excess = max(np.nanmax(cost_saved - layers_saved - 2 * error), 0)
    detail = f"at most {100 * excess:.1f} points beyond the captures' noise; limit 3"
    return bool(excess > 0.03), detail


def _meter_checks(run: Run) -> dict[str, Check]:
    table = run.table("windows")
    if "log" not in table:
        names = ("Idle drift", "Thermal pressure", "Net energy at or below zero", "Clock alignment")
        return dict.fromkeys(names, (None, "no meter"))
    length = table.end - table.start
    net_watts = (table.net_joules * table.examples / length).median()
    drift = (table.idle_watts_after - table.idle_watts_before).abs().max()
    pressure = sorted(set(table.thermal_pressure.dropna()))
    doubt, empty = (table.clock_doubt / length).max(), int((table.net_joules <= 0).sum())
    return {
        "Idle drift": (
            bool(drift > 0.03 * net_watts),
            f"idle moved {drift:.2f} W in a capture; limit 3% of the work's {net_watts:.1f} W",
        ),
        "Thermal pressure": (
            pressure != ["Nominal"] if pressure else None,
            ", ".join(pressure) or "not in this meter's log",
        ),
        "Net energy at or below zero": (empty > 0, f"{empty} of {len(table)} windows"),
        "Clock alignment": (bool(doubt > 0.05), f"doubt is {doubt:.1%} of a window; limit 5%"),
    }


def _sensors(run: Run, measurements: Sequence[str]) -> Check | None:
    held = (name for name in measurements if run.holds(f"logs/{name}-*"))
    if not (gaps := [ratio - 1 for name in held for ratio in over_trace(run, name)]):
        return None
    worst, missed = max(gaps, key=abs), sum(abs(gap) > SENSORS_AGREE for gap in gaps)
    return (
        missed > 0,
        f"the energy counter is up to {abs(worst):.1%} {'above' if worst > 0 else 'below'} the "
        f"power trace; limit {SENSORS_AGREE:.0%}, which {missed} of {len(gaps)} windows missed",
    )


def _underused(table: pd.DataFrame) -> Check:
    if table.empty:
        return None, "a GPU's load is known only from its meter"
    # One short window in hundreds may meet another program, and moves no mean.
    least = table.groupby(["measurement", "capture", "workload"]).busy.mean().min()
    return (
        bool(least < BUSY_ENOUGH),
        f"busy {least:.0%} of the time in a workload's worst capture; limit {BUSY_ENOUGH:.0%}, "
        f"which {table.underused.sum()} of {len(table)} windows missed",
    )
