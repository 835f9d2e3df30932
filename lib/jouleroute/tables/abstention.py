"""What each contender answers, and gets wrong, if it may abstain (notebook 06)."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jouleroute.exits import abstaining
from jouleroute.exits.abstaining import ErrorBound, kept_for_errors
from jouleroute.exits.outputs import Outputs
from jouleroute.study.run import Run
from jouleroute.tables import contenders

MAX_ERRORS = (0.02, 0.05, 0.1)


def _outputs(run: Run, split: str) -> Iterator[tuple[str, Outputs, np.ndarray]]:
    """Each float32 contender's key, what its heads said, and which rows can be read."""
    unreadable = run.facts("task")["unreadable"].get(split, [])
    for key, one in contenders.of(run).items():
        if one.arithmetic == "float32" and split in one.splits:
            outputs = run.outputs(f"{one.outputs}.{split}")
            outputs = outputs if one.gated else outputs.only(slice(-1, None))
            yield key, outputs, ~np.isin(np.arange(len(outputs.ids)), unreadable)


def abstention_curves(run: Run) -> pd.DataFrame:
    """On the reported rows, at each confidence: the share answered, its error, and mean layers."""
    curves = (
        pd.DataFrame({"key": key, **abstaining.curve(outputs, readable)})
        for key, outputs, readable in _outputs(run, "report")
    )
    return pd.concat(curves, ignore_index=True)


def abstention(run: Run) -> pd.DataFrame:
    """Each of `MAX_ERRORS` that labelled rows certify, and what it gives on the reported rows."""
    curves, rows = run.table("abstention_curves"), []
    for key, outputs, readable in _outputs(run, "certify") if run.facts("task")["labelled"] else ():
        kept = kept_for_errors(outputs.labels)
        if not kept.any():
            continue
        bound, curve = (
            ErrorBound.count(outputs.take(kept), readable[kept]),
            curves[curves.key == key],
        )
        for max_error in MAX_ERRORS:
            if (threshold := bound.threshold(max_error)) is not None:
                point = curve.iloc[bound.thresholds.index(threshold)]
                rows.append({**point, "max_error": max_error, "certifying_rows": bound.rows})
    return pd.DataFrame(rows, columns=[*curves, "max_error", "certifying_rows"])
