"""Tests and intervals at each reported τ (notebook 04)."""

import numpy as np
import pandas as pd

from jouleroute.exits import stats
from jouleroute.exits.gates import Exits
from jouleroute.study.run import Run
from jouleroute.tables.costs import charged, cost_unit, head_costs
from jouleroute.tables.exits import CERTIFIED, points

SAVED = "saved"  # the first seed at its certified τ: the router that the run keeps


def permutation_tests(run: Run) -> pd.DataFrame:
    rows = []
    for point, exits in points(run).items():
        for seed, gained, lost in zip(exits.outputs.seeds, exits.corrected, exits.harmful):
            p = stats.sign_flip_p(gained.astype(int) - lost)
            counts = {"corrected": gained.sum(), "harmful": lost.sum()}
            rows.append({"point": point, "seed": seed, **counts, "p": p})
    return pd.DataFrame(rows)


def paired_changes(run: Run) -> pd.DataFrame:
    """The change in accuracy from full depth, with the interval that agrees with the exact test."""
    differences = {
        point: exits.corrected.astype(int) - exits.harmful for point, exits in points(run).items()
    }
    differences[SAVED] = differences[CERTIFIED][:1]
    rows = []
    for point, by_seed in differences.items():
        low, high = stats.paired_interval(by_seed)
        rows.append(
            {
                "point": point,
                "harmful": (by_seed < 0).sum(1).mean(),
                "corrected": (by_seed > 0).sum(1).mean(),
                "change": by_seed.mean(),
                "change_low": low,
                "change_high": high,
                "largest_loss": max(0, -low),
            }
        )
    return pd.DataFrame(rows)


def _measures(exits: Exits, costs: np.ndarray) -> np.ndarray:
    """(measures, seeds, rows): what `intervals` averages, ending with each capture's cost."""
    outputs = exits.outputs
    tokens = np.broadcast_to(outputs.tokens, exits.head.shape)
    by_row = [exits.correct, outputs.correct[..., -1], exits.layer, exits.layer * tokens, tokens]
    return np.stack(by_row + [charged(capture, exits.layer) for capture in costs])


def intervals(run: Run) -> pd.DataFrame:
    """Estimates with 95% intervals. `cost_saved` needs notebook 03's costs.

    They are the bootstrap's, except for `change` and `retained`. Those rest on a few changed
    answers, for which a bootstrap is too narrow, so they are as in `paired_changes`.
    """
    paired = paired_changes(run).set_index("point")
    unit = cost_unit(run) if run.done("03") else None
    costs, rows = head_costs(run, unit) if unit else np.zeros((0, 0)), []
    named = points(run)
    # (points, measures, seeds, rows), in one call, since drawing the resamples takes the time.
    values = np.stack([_measures(exits, costs) for exits in named.values()])
    resampled = stats.bootstrap(values)
    for index, (point, exits) in enumerate(named.items()):
        outputs = exits.outputs
        # The first row is the estimate itself, and the rest are its resamples.
        means = np.vstack([values[index].mean((1, 2)), resampled[:, index]])
        accuracy, full, layers, token_layers, length = means[:, :5].T
        statistics = {
            "accuracy": accuracy,
            "full_accuracy": full,
            "change": accuracy - full,
            "retained": accuracy / np.maximum(full, 1e-12),
            "layers": layers,
            "layers_saved": 1 - layers / outputs.depth,
            "token_layers_saved": 1 - token_layers / length / outputs.depth,
        }
        if unit:  # captures are resampled too, so that their spread widens the interval
            drawn = stats.resampling_weights(np.random.RandomState(1), len(costs), stats.RESAMPLES)
            weights = np.vstack([np.full(len(costs), 1 / len(costs)), drawn])
            routed, full_depth = (weights * means[:, 5:]).sum(1), weights @ costs[:, -1]
            statistics["cost_saved"] = 1 - routed / full_depth
        row = {"point": point}
        for name, draws in statistics.items():
            low, high = stats.interval(draws[1:])
            row |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
        for end in ("low", "high"):
            change = paired[f"change_{end}"][point]
            row[f"change_{end}"] = change
            row[f"retained_{end}"] = 1 + change / max(full[0], 1e-12)
        rows.append(
            row
            | {
                "answers_changed": paired.harmful[point] + paired.corrected[point],
                "largest_loss": max(0, -float(row["change_low"])),
                "accuracy_spread": stats.spread(exits.correct.mean(1)),
                "layers_spread": stats.spread(exits.layer.mean(1)),
                "cost_unit": unit,
            }
        )
    return pd.DataFrame(rows)
