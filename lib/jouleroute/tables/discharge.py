"""The three set-ups, and a fixed τ of equal cost, on one simulated battery (notebook 03)."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from jouleroute.exits.battery import Discharge, discharge, empty_threshold, threshold_of_cost
from jouleroute.study.run import Run
from jouleroute.tables.costs import charged, cost_unit, head_costs
from jouleroute.tables.exits import class_count, gate

FULL_DEPTH_QUERIES = 2000  # the budget is what this many cost
SETUPS = ("Full depth", "Certified τ", "Battery-aware τ", "Fixed τ, same cost")


def threshold_when_empty(run: Run) -> float:
    chosen = run.settings.battery_threshold
    return empty_threshold(class_count(run)) if chosen is None else chosen


def demand(run: Run) -> tuple[np.ndarray, np.ndarray, float]:
    """The rows that are asked in turn, the cost of leaving at each head, and the budget."""
    outputs = run.outputs("report")
    costs, rows = charged(head_costs(run, cost_unit(run)).mean(0), outputs.layers), len(outputs.ids)
    budget = float(FULL_DEPTH_QUERIES * costs[-1])
    return np.random.RandomState(0).randint(rows, size=int(budget / costs.min()) + 1), costs, budget


def discharges(run: Run) -> Iterator[tuple[int, str, float, Discharge]]:
    """(seed, set-up, the seed's certified τ, what happened), all on one stream and budget."""
    outputs, empty = run.outputs("report"), threshold_when_empty(run)
    (stream, costs, budget), shaped = demand(run), gate(run, 0)
    for index, certified in enumerate(run.table("certified").threshold):
        own = outputs.seed(index)
        drain = partial(discharge, own, shaped, stream, costs, budget)
        adaptive = drain(certified, empty)
        answered = stream[: len(adaptive.correct)]
        matched = threshold_of_cost(own, shaped, answered, costs, adaptive.spent / len(answered))
        results = (drain(0, 0), drain(certified, certified), adaptive, drain(matched, matched))
        for setup, result in zip(SETUPS, results):
            yield int(own.seeds[0]), setup, certified, result


def battery(run: Run) -> pd.DataFrame:
    unit = cost_unit(run)
    return pd.DataFrame(
        {
            "seed": seed,
            "setup": setup,
            "answered": len(result.correct),
            "correct": result.correct.sum(),
            "uncertified": (result.threshold > certified).sum(),
            "mean_threshold": result.threshold.mean(),
            "spent": result.spent,
            "unit": unit,
        }
        for seed, setup, certified, result in discharges(run)
    )


def battery_trace(run: Run) -> pd.DataFrame:
    """Accuracy and τ in each tenth of the charge, over all seeds."""
    queries = pd.concat(
        pd.DataFrame(
            {
                "setup": setup,
                "charge": (np.minimum(result.charge * 10, 9).astype(int) + 0.5) / 10,
                "accuracy": result.correct,
                "threshold": result.threshold,
            }
        )
        for _, setup, _, result in discharges(run)
    )
    return queries.groupby(["setup", "charge"], sort=False).mean().reset_index()
