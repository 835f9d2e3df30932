"""The SST-2 routers' exports and their rivals, as recipes/time_exports.ipynb measured them."""

import numpy as np
import pandas as pd

from jouleroute.exits.stats import paired_ratio
from jouleroute.study.run import Run
from jouleroute.tables import timings


def exports(run: Run) -> pd.DataFrame:
    """Each file's accuracy and time. Its `speed` is as a multiple of the named rival's."""
    answers = run.arrays("exports")
    seconds = timings.by_process(run, "exports").seconds
    rows = []
    for key, alone in run.measurement("exports")["latencies"].items():
        prediction, layers = answers[key]
        speed = paired_ratio(seconds["rival"], seconds[key])
        row = {"key": key, "accuracy": np.mean(prediction == answers["labels"])}
        row |= {"layers": layers.mean(), "seconds": seconds[key].mean()}
        row |= dict(zip(("speed", "speed_low", "speed_high"), speed))
        row |= {"latency_mean": np.mean(alone), "latency_p95": np.quantile(alone, 0.95)}
        rows.append(row)
    return pd.DataFrame(rows)
