"""Timed windows of repeated work, interleaved in rounds or laid out for a meter.

Nothing here computes a joule. It records when each window began and ended, beside the raw log.
"""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from jouleroute.devices import synchronise
from jouleroute.energy import clock
from jouleroute.energy.meter import Meter

SAMPLES_PER_WINDOW = 20  # so that the two samples which straddle a window's edges matter little
SETTLE_SECONDS = 1.0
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


@dataclass
class Race:
    """Workloads that are measured against each other on one device.

    Each window notes its `round`, in which every workload has one, and `first`: how many examples
    its workload had run before it.
    """

    workloads: Mapping[str, Workload]
    device: str
    _examples: Counter[str] = field(default_factory=Counter, init=False)
    _random: random.Random = field(default_factory=lambda: random.Random(0), init=False)

    def warm_up(self) -> None:
        for name in self.workloads:
            self._window(name, 0)

    def rounds(self, seconds: float, shortest: float, examples: int = 0) -> list[Window]:
        """A capture for the clock alone: rounds of windows that last `shortest`, or one pass.

        They go on for about `seconds`, and until every workload has run `examples`.
        """
        began, before, windows = clock.monotonic(), self._examples.copy(), []
        for number in count(1):
            windows += [self._window(name, shortest, number) for name in self._order()]
            fewest = min((self._examples - before).values())
            # Another round is worth starting if at least half of it fits.
            if fewest >= examples and (clock.monotonic() - began) * (1 + 0.5 / number) >= seconds:
                break
        return windows

    def metered(self, meter: Meter, log: Path, seconds: float) -> list[Window]:
        """A capture for a meter: one round of windows as long as it needs, between two idles."""
        seconds = max(seconds, meter.shortest_window, SAMPLES_PER_WINDOW * meter.interval)
        settle, order = max(SETTLE_SECONDS, 2 * meter.interval), self._order()

        def idle(at_edge: AtEdge) -> Window:
            clock.sleep(max(meter.cool_down, settle))
            window = timed(IDLE, None, 2 * seconds, self.device, at_edge)
            clock.sleep(settle)
            return window

        # A sample that straddles work and idling would leak one into the other's window.
        buffer = max(5 * meter.interval, meter.shortest_window / 5)
        with meter.record(log) as at_edge:
            windows = [idle(at_edge)]
            self._window(order[0], buffer)
            windows += [self._window(name, seconds, at_edge=at_edge) for name in order]
            self._window(order[-1], buffer)
            windows.append(idle(at_edge))
        return windows

    def _order(self) -> list[str]:
        # In a fixed order, a laptop's heating would look like an effect of depth.
        return self._random.sample(list(self.workloads), len(self.workloads))

    def _window(self, name: str, seconds: float, number: int = 1, at_edge: AtEdge = None) -> Window:
        window = timed(name, self.workloads[name], seconds, self.device, at_edge)
        window |= {"round": number, "first": self._examples[name]}
        self._examples[name] += window["examples"]
        return window
