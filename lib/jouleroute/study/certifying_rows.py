"""Find a run's own rows again, so that an export of its router can be rounded and certified."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jouleroute.data.task import Task
from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import kept_for_errors
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.text import Text


class RunRows(NamedTuple):
    training: list[Text] | None = None
    certifying: list[Text] | None = None
    labels: list[str] | None = None  # of the certifying texts, and blank where one has none


def rows_of_run(router: Path, for_errors: bool) -> RunRows:
    """None of them is known unless the router is still in its run, and the data is unchanged.

    `for_errors` keeps only those certifying rows that are meant for counting errors.
    """
    router = router.expanduser().resolve()
    if not (router.parent / "manifest.json").exists():
        return RunRows()
    try:
        run = Run(router.parent)
        if not any(router.name in stage["products"] for stage in run.manifest["stages"].values()):
            return RunRows()  # such as one that `audit --save` certified on other texts
        task = inputs.recorded_task(run.settings, run.facts("task"))
    except (JouleRouteError, OSError) as error:
        warnings.warn(f"The run's certifying rows cannot be had. {error}", stacklevel=2)
        return RunRows()
    return rows_of(task, for_errors)


def rows_of(task: Task, for_errors: bool = False) -> RunRows:
    training, rows = task.splits["train"].texts, task.splits["certify"]
    if rows.labels is None:
        return RunRows(training, rows.texts)
    kept = rows.take(np.flatnonzero(kept_for_errors(rows.labels))) if for_errors else rows
    labels = [task.classes[label] if label >= 0 else "" for label in np.asarray(kept.labels)]
    return RunRows(training, kept.texts or rows.texts, labels or None)
