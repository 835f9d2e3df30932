"""Run the notebooks on a user's table, in this process and with the shortest timings."""

import numpy as np
import pytest

from jouleroute.measure.timing import Timer
from jouleroute.study.run import Run
from notebooks import execute

QUICK = {"seeds": [0], "meter": "none", "captures": 2, "window_seconds": 0.01, "device": "cpu"}
QUICK |= {"measure_rows": 20}
FROZEN = ("01", "02", "03", "06", "06b")
TRAINED = ("01", "01b", "02", "03", "06", "06b")


def study(folder, stages, **settings):
    lines = (f"{name}: {value}\n" for name, value in (QUICK | settings).items())
    (folder / "mine.yaml").write_text("".join(lines))
    with pytest.MonkeyPatch.context() as patch:  # a tiny model would be timed on huge batches
        batch = {"chunk_tokens": 256, "examples_per_second": {256: 1.0}}
        patch.setattr(Timer, "saturate", lambda *_: batch)
        for stage in stages:
            execute(stage, study=str(folder / "mine.yaml"), run_dir=folder / "run")
    return Run(folder / "run")


def answers(router, texts, classes):
    """Its answers, as positions in `classes`."""
    return np.array([classes.index(one.label) for one in router(texts)])
