"""The routers beside their rivals, on the same rows, and which one to use (notebook 06)."""

from typing import Any

import numpy as np
import pandas as pd

from jouleroute.exits.gates import Exits, Gate, replay
from jouleroute.study.run import Run
from jouleroute.tables import costs, timings
from jouleroute.tables.exits import scored
from jouleroute.tables.frontier import paired_change

RECOMMENDED = "router-recommended"
WORTH_CHANGING = 1.05  # a smaller gain in speed is no reason to give up the router


def answered(run: Run, key: str, split: str = "report") -> Exits:
    """Where a contender's rows left, and what it said."""
    entry = run.facts("rivals")[key]
    return replay(run.outputs(f"{entry['outputs']}.{split}"), Gate(**entry["gate"]))


def gflop(run: Run, key: str) -> float:
    """Billions of multiplications and additions for a text, in the blocks' linear layers."""
    exits, operations = answered(run, key), run.facts("rivals")[key]["operations"]
    return (exits.layer * exits.outputs.tokens).mean() * operations / 1e9 if operations else np.nan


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
    table["as_good"] = as_good(run, table)
    eligible = table.speed[table.as_good]
    stays = table.as_good["router"] and eligible.max() < WORTH_CHANGING
    table["recommended"] = table.key == ("router" if stays else eligible.idxmax())
    table.loc[table.recommended & table.folder.isna(), "folder"] = RECOMMENDED
    return table.reset_index(drop=True)


def as_good(run: Run, table: pd.DataFrame) -> pd.Series:
    """Within half the tolerance on the tuning rows: of the router, or of the model that labels.

    The other half is room for the error of a score that, unlike a certificate, has no margin.
    """
    labelled, margin = run.facts("task")["labelled"], run.measured_with.tolerance / 2
    close = (
        table.tune_accuracy >= (table.tune_accuracy["router"] if labelled else 1) - margin - 1e-9
    )
    if labelled:
        return close
    # These two are certified against the very model whose answers are the labels.
    return close | (table.key.isin(["router", "untrained"]) & table.certified)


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
