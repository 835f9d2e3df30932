"""Set runs side by side: what differs between them, and their headline figures."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from jouleroute.errors import JouleRouteError
from jouleroute.report import findings
from jouleroute.report.display import ABSENT
from jouleroute.study.run import Run
from jouleroute.tables import UpToDateRun


def compare_runs(folders: Sequence[Path]) -> str:
    """Two tables as plain text, each with a column for each run."""
    if len(folders) < 2:
        raise JouleRouteError("Give at least two runs to compare.")
    runs, names = [UpToDateRun(folder) for folder in folders], list(map(str, folders))
    conditions = pd.DataFrame([_conditions(run) for run in runs], names).fillna(ABSENT).T
    differing = conditions[conditions.nunique(axis=1) > 1]
    figures = pd.DataFrame([findings.headline(run) for run in runs], names).fillna(ABSENT).T
    with pd.option_context("display.max_colwidth", None):
        above = differing.to_string() if len(differing) else "The settings are the same."
        below = figures.to_string() if len(figures) else "There are no results yet."
    return f"{above}\n\n{below}"


def _conditions(run: Run) -> dict[str, str]:
    """The settings, and what they leave open: the data, the weights, the code and the machine."""
    manifest = run.manifest
    found: dict[str, Any] = {name: repr(value) for name, value in asdict(run.settings).items()}
    for role, note in manifest["data"].items():
        found[f"hash of {role} data"] = " ".join(digest[:8] for digest in note["hashes"].values())
    for role, note in manifest["models"].items():
        found[f"weights of {role}"] = note["fingerprint"][:8]
    machine = (run.borrowed or manifest).get("hardware") or {}
    found["machine"] = machine.get("gpu") or machine.get("processor")
    return found | {"commit": str(manifest.get("commit"))[:10]}
