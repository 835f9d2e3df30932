"""`jouleroute bench`: our routers beside the tools that an engineer would otherwise use."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def add_arguments(add: Callable[..., Any]) -> None:
    add("run", metavar="RUN", type=Path)
    add("--repeats", type=int, default=3, metavar="N", help="interleaved repeats (default 3)")


def bench(arguments: Any) -> None:
    """Time a run's routers against transformers, ONNX Runtime, OpenVINO and its rivals."""
    from jouleroute.measure.bench import benchmark
    from jouleroute.report.comparisons import as_text
    from jouleroute.report.rendering import render

    rendered = (arguments.run / "index.html").exists()
    run = benchmark(arguments.run, arguments.repeats)
    for sentence in run.measurement("bench")["absent"]:
        print(sentence, file=sys.stderr)
    print(as_text(run), flush=True)
    if rendered:  # the table belongs in the report
        render(arguments.run)
