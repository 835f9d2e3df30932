"""The planned result of a stored suite whose rivals were random mixtures, so that it verifies.

Such a suite set the router against the most accurate mixture of rivals that took the same time.
"""

from itertools import product

import numpy as np
import pandas as pd

from jouleroute.exits import gains
from jouleroute.study.run import Run
from jouleroute.tables import contenders, timings

KINDS = {"static": ("lexical", "fixed"), "cascades": ("lexical", "fixed", "cascade")}
UNCUT = ("tfidf", "embeddings")


def compares_mixtures(run: Run) -> bool:
    return any("shipped" not in run.facts(name) for name in run.facts("suite")["runs"])


def gain(run: Run, names: list[str], against: str) -> gains.Gain:
    """Over one task's runs. Leaving out each timing process in turn gives the timer's variance."""
    differences, of_timing = [], []
    for name in names:
        seconds = timings.by_process(run, name).seconds
        differences.append(_differences(run, name, against, seconds.mean()))
        others = [seconds.drop(left_out).mean() for left_out in seconds.index]
        means = [_differences(run, name, against, costs).mean() for costs in others]
        freedom = len(means) - 1
        of_timing.append(gains.Variance(freedom * np.var(means) / len(names) ** 2, freedom))
    return gains.gain(np.array(differences), run.arrays(names[0])["groups"], of_timing)


def _differences(run: Run, name: str, against: str, costs: pd.Series) -> np.ndarray:
    """For each test row: whether the router is right, less the chance that the mixture is."""
    arrays = run.arrays(name)
    everyone = contenders.recorded(run.facts(name)).values()
    planned = [one for one in everyone if one.key == one.base and (one.cut or one.key in UNCUT)]
    keys = [one.key for one in planned if one.kind in KINDS[against]]
    tuning = [np.mean(arrays[f"{key}.tune"][0] == arrays["tune_labels"]) for key in keys]
    shares = mixture(costs[keys].to_numpy(), np.array(tuning), costs["router"])
    correct = np.array([arrays[f"{key}.test"][0] == arrays["labels"] for key in ["router", *keys]])
    return correct[0] - shares @ correct[1:]


def mixture(costs: np.ndarray, accuracies: np.ndarray, budget: float) -> np.ndarray:
    """Each rival's share of the texts in the most accurate mixture that costs at most `budget`.

    If every rival costs more than that, the cheapest gets all the texts.
    """
    alone = np.eye(len(costs))
    by_cost = np.argsort(costs, kind="stable")
    cheaper = [one for one in by_cost if costs[one] <= budget] or [by_cost[0]]
    options = [alone[one] for one in cheaper]
    for low, high in product(cheaper, by_cost[len(cheaper) :]):
        if costs[low] < budget:
            share = (budget - costs[low]) / (costs[high] - costs[low])
            options.append((1 - share) * alone[low] + share * alone[high])
    # Rounded, so that of equally accurate options the cheapest is taken on any processor.
    return max(options, key=lambda shares: round(shares @ accuracies, 12))
