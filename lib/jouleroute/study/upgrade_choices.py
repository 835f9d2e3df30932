"""Give older runs the choices that notebooks now record, as their release had fixed them."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jouleroute.study.run import Run


def with_choices(run: "Run", name: str, content: Any) -> Any:
    """Return the facts stored under `name`, with each choice that their release did not record."""
    if name == "heads":
        bits = math.log2(len(run.facts("task")["classes"]))
        steps = [0, *np.geomspace(1e-5, 0.1, 41), *np.arange(1, 70) / 100]
        grid = sorted({float(f"{step * bits:.2g}") for step in steps})
        schedule = {"learning_rate": 1e-3, "batch": 128, "epochs": 6, "least_steps": 300}
        fixed = {"converged": False, "trained": True, "schedule": schedule}
        return fixed | {"grid": grid, "measured_grid": grid} | content
    if name == "banking77":
        levels = [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99, 1.01]
        candidates = [
            {"kind": kind, "threshold": level, "earliest": earliest}
            for kind in ("confidence", "agreement")
            for earliest in (1, 2)
            for level in levels
        ]
        protocol = {"candidates": candidates, "slack": 0.005, "limit": 0.01}
        finer = [*levels, 0.98, 0.995, 0.998, 0.999]
        return {
            "protocol": protocol,
            "measured_protocol": protocol,
            "exploration": {"levels": finer, "chance": 0.9},
            "trained_levels": [*finer, 0.3, 0.4, 0.55, 0.65, 0.75, 0.85],
        } | content
    return content
