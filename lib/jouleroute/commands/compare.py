"""`jouleroute compare`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jouleroute.errors import JouleRouteError


def add_arguments(add: Callable[..., Any]) -> None:
    add("runs", nargs="+", metavar="RUN", type=Path)


def compare(arguments: Any) -> None:
    """Print what differs between runs, and their headline figures side by side."""
    import pandas as pd

    from jouleroute.report import findings
    from jouleroute.report.display import ABSENT
    from jouleroute.study.run import Run

    if len(arguments.runs) < 2:
        raise JouleRouteError("Give at least two runs to compare.")
    runs, names = [Run(folder) for folder in arguments.runs], list(map(str, arguments.runs))
    conditions = pd.DataFrame([_conditions(run) for run in runs], names).fillna(ABSENT).T
    differing = conditions[conditions.nunique(axis=1) > 1]
    figures = pd.DataFrame([findings.headline(run) for run in runs], names).fillna(ABSENT).T
    with pd.option_context("display.max_colwidth", None):
        print(differing.to_string() if len(differing) else "The settings are the same.")
        print(f"\n{figures.to_string()}" if len(figures) else "\nThere are no results yet.")


def _conditions(run: Any) -> dict[str, str]:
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
