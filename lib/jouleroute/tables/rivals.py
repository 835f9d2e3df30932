"""The routers beside their rivals, on the same rows, and which one to use (notebook 06)."""

from typing import Any

import numpy as np
import pandas as pd

from jouleroute.routing.saved import RECOMMENDED
from jouleroute.study.run import Run
from jouleroute.tables import costs, timings
from jouleroute.tables.contenders import answered, gflop
from jouleroute.tables.exits import scored
from jouleroute.tables.frontier import paired_change


def speed(run: Run, reference: str) -> pd.DataFrame:
    """By contender, how many times cheaper than `reference` it is, with a 95% interval.

    Each row is in `cost_unit(run, contender, reference)`.
    """
    table = timings.ratios(run, "rivals", reference).set_index("workload")
    ends = {"": "", "_low": "_high", "_high": "_low"}

    def in_unit(unit: str) -> pd.DataFrame:
        return pd.DataFrame({f"speed{a}": 1 / table[f"{unit}_ratio{b}"] for a, b in ends.items()})

    speeds, unseen = in_unit(cost_unit(run, reference)), table.index.isin(unmetered(run))
    speeds[unseen] = in_unit("seconds")[unseen]
    return speeds


def unmetered(run: Run) -> list[str]:
    """The contenders that ran on the CPU, where this run's meter could not see them."""
    return timings.unmetered(run, "rivals")


def cost_unit(run: Run, *keys: str) -> str:
    """The unit in which these contenders, or else all of them, can be compared.

    It is the study's, unless the meter missed one of them or these windows cannot bear it.
    """
    if any(key in keys or not keys for key in unmetered(run)):
        return "seconds"
    windows = timings.read_windows(run, "rivals")
    windows = windows[~windows.workload.isin(unmetered(run))]
    units = (costs.cost_unit(run), "gross_joules", "seconds")
    return next(unit for unit in units if unit in windows and (windows[unit] > 0).all())


def rivals(run: Run) -> pd.DataFrame:
    """Every contender on the reported rows, whose labels play no part in the recommendation."""
    windows, speeds, rows = timings.read_windows(run, "rivals"), speed(run, "router"), []
    routed = answered(run, "router").correct
    for key, entry in run.facts("rivals").items():
        exits, plain = answered(run, key), entry["arithmetic"] == "float32"
        row: dict[str, Any] = {"key": key}
        row |= {n: entry[n] for n in ("name", "model", "kind", "arithmetic", "certified", "folder")}
        row["threshold"] = entry["gate"]["threshold"] if entry["kind"] == "exit" else np.nan
        row["tune_accuracy"] = answered(run, key, "tune").correct.mean() if plain else np.nan
        row |= scored(exits.correct) | {"layers": exits.layer.mean(), "gflop": gflop(run, key)}
        row |= paired_change(exits.correct, routed)
        for quantity in (quantity for quantity in timings.QUANTITIES if quantity in windows):
            row |= costs.mean_and_std(quantity, windows[windows.workload == key][quantity])
        rows.append(row | speeds.loc[key].to_dict())
    table = pd.DataFrame(rows).set_index("key", drop=False)
    held = run.holds("results/recommendation.csv")
    choice = run.table("recommendation").set_index("key") if held else _released_choice(run, table)
    for column in ("as_good", "recommended"):
        table[column] = choice[column].reindex(table.index, fill_value=False)
    table.loc[table.recommended & table.folder.isna(), "folder"] = RECOMMENDED
    return table.reset_index(drop=True)


def _released_choice(run: Run, table: pd.DataFrame) -> pd.DataFrame:
    """The rule behind the stored tables of runs with no `recommendation`, so that they verify.

    It asked only for a tuning score within half the tolerance. No verdict rests on it.
    """
    labelled, margin = run.facts("task")["labelled"], run.measured_with.tolerance / 2
    bar = (table.tune_accuracy["router"] if labelled else 1) - margin - 1e-9
    vouched = table.key.isin(["router", "untrained"]) & table.certified & (not labelled)
    as_good = (table.tune_accuracy >= bar) | vouched
    speeds = table.speed[as_good]
    chosen = "router" if as_good["router"] and speeds.max() < 1.05 else speeds.idxmax()
    return pd.DataFrame({"as_good": as_good, "recommended": table.key == chosen})


def duels(run: Run) -> pd.DataFrame:
    """Pairs of contenders. `change` is ours less theirs, and `speed` their cost over ours."""
    table = run.table("rivals").set_index("key")
    ours = "narrow" if "narrow" in table.index else "best"
    fast = next((key for key in table.index if key.startswith(f"{ours} ")), ours)
    pairs = [("recommended", table.recommended.idxmax(), "router")]
    pairs += [("training", "router", "untrained")]
    alike = table[(table.kind == "fixed") & (table.arithmetic == table.arithmetic[fast])]
    pairs += [("best of each", fast, key) for key in alike.index]
    steps = ["full", *(["narrow-full"] if ours == "narrow" else []), ours, fast]
    factors = ["width", "exit", "arithmetic"][4 - len(steps) :]
    pairs += [pair for pair in zip(factors, steps[1:], steps) if pair[1] != pair[2]]
    return pd.DataFrame(
        {"question": question, "ours": one, "theirs": other}
        | {"ours_name": table.name[one], "theirs_name": table.name[other]}
        | paired_change(answered(run, one).correct, answered(run, other).correct)
        | speed(run, other).loc[one].to_dict()
        | {"gflop_ratio": table.gflop[other] / table.gflop[one]}
        for question, one, other in pairs
        if other in table.index
    )
