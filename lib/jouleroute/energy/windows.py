"""A timed window of repeated work.

Nothing here computes a joule. It records when the window began and ended, beside the raw log.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jouleroute.devices import synchronise
from jouleroute.energy import clock

IDLE = "idle"
Workload = Callable[[], Sequence[Any]]  # one pass, returning one item per example
Window = dict[str, Any]
AtEdge = Callable[[], None] | None  # has the meter take a reading now


def timed(
    name: str, work: Workload | None, seconds: float, device: str, at_edge: AtEdge = None
) -> Window:
    """Repeat whole passes of `work` for at least `seconds`; with no work, stay idle."""
    synchronise(device)
    if at_edge:
        at_edge()
    start, began, cpu, examples = clock.now(), clock.monotonic(), clock.cpu_seconds(), 0
    if work is None:
        clock.sleep(seconds)
    while work and (not examples or clock.monotonic() - began < seconds):
        examples += len(work())
        synchronise(device)
    spans = {"start": start, "end": clock.now(), "seconds": clock.monotonic() - began}
    spans["cpu_seconds"] = clock.cpu_seconds() - cpu
    if at_edge:
        at_edge()
    return {"workload": name, "examples": examples, **spans}
