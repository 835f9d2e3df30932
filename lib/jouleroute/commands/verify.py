"""`jouleroute verify`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def add_arguments(add: Callable[..., Any]) -> None:
    add("run", metavar="RUN", type=Path)


def verify(arguments: Any) -> None:
    """Recompute a run's tables from its head outputs, timings and raw logs."""
    from jouleroute.study.run import Run
    from jouleroute.tables import timings, verify

    files, tables = verify.verify(arguments.run)
    print(f"{arguments.run} verifies: {files} files are as recorded, and {tables} tables follow.")
    if names := timings.misranked(Run(arguments.run)):
        print(f"Checked by hash alone, since they give TF-IDF a GPU's joules: {', '.join(names)}.")
    if None in Run(arguments.run).manifest["report"].values():
        print("Its report was rendered before reports were hashed, and could not be checked.")
