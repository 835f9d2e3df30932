"""Find the rows that certified a run's router, so that its export can be certified on them too."""

import warnings
from pathlib import Path

from jouleroute.errors import JouleRouteError
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.text import Text


def certifying_texts(router: Path) -> list[Text] | None:
    """None unless the router is still in its run, and the run's data can be read unchanged."""
    router = router.expanduser().resolve()
    if not (router.parent / "manifest.json").exists():
        return None
    try:
        run = Run(router.parent)
        if not any(router.name in stage["products"] for stage in run.manifest["stages"].values()):
            return None  # such as one that `audit --save` certified on other texts
        task = inputs.load_task(run.settings)
        if task.hashes != run.facts("task")["hashes"]:
            raise JouleRouteError("The data has changed since the run.")
    except (JouleRouteError, OSError) as error:
        warnings.warn(f"The run's certifying rows cannot be had. {error}", stacklevel=2)
        return None
    return list(task.splits["certify"].texts)
