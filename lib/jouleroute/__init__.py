"""What early exit really saves a transformer classifier.

The names here are the public interface. They load on first use, so that
`jouleroute --help` and reading a run do not wait for PyTorch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jouleroute.errors import JouleRouteError

if TYPE_CHECKING:
    from jouleroute.classifier import EarlyExitClassifier
    from jouleroute.exits.gates import Gate, replay
    from jouleroute.pipeline import run_study
    from jouleroute.routing.router import Decision, Router
    from jouleroute.study.run import Run

__all__ = [
    "Decision",
    "EarlyExitClassifier",
    "Gate",
    "JouleRouteError",
    "Router",
    "Run",
    "replay",
    "run_study",
]
_HOMES = {
    "EarlyExitClassifier": "classifier",
    "Decision": "routing.router",
    "Router": "routing.router",
    "Gate": "exits.gates",
    "replay": "exits.gates",
    "Run": "study.run",
    "run_study": "pipeline",
}
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime would report to its maker


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jouleroute' has no attribute {name!r}")
    return getattr(import_module(f"jouleroute.{_HOMES[name]}"), name)
