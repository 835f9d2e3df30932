"""Find the rows that certified a run's router, so that its export can be certified on them too."""

import warnings
from pathlib import Path

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import kept_for_errors
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.text import Text


def certifying_rows(router: Path, for_errors: bool) -> tuple[list[Text] | None, list[str] | None]:
    """The texts and, `for_errors`, the labels of those rows whose labels chose nothing.

    Both are None unless the router is still in its run, and the run's data is unchanged.
    """
    router = router.expanduser().resolve()
    if not (router.parent / "manifest.json").exists():
        return None, None
    try:
        run = Run(router.parent)
        if not any(router.name in stage["products"] for stage in run.manifest["stages"].values()):
            return None, None  # such as one that `audit --save` certified on other texts
        task = inputs.recorded_task(run.settings, run.facts("task"))
    except (JouleRouteError, OSError) as error:
        warnings.warn(f"The run's certifying rows cannot be had. {error}", stacklevel=2)
        return None, None
    rows = task.splits["certify"]
    if not for_errors or rows.labels is None:
        return rows.texts, None
    kept = np.flatnonzero(kept_for_errors(len(rows)))
    return rows.take(kept).texts, [task.classes[label] for label in rows.labels[kept]]
