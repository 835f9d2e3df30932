"""What every meter gives: a `Meter` that records a log, and the `PowerLog` read from one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jouleroute.errors import JouleRouteError

PRESSURE_LEVELS = ("Nominal", "Light", "Moderate", "Heavy", "Trapping", "Sleeping")
CPU_STUCK = "CPU power is stuck at 0, as on some macOS betas. Update macOS."
_ROUNDING = 1e-5  # Stamps are written to the microsecond.


@dataclass(frozen=True, eq=False)
class PowerLog:
    path: Path
    meter: str
    field: str  # The quantity that was summed, in the log's own words.
    edges: np.ndarray  # (samples + 1,) Unix seconds, never decreasing
    elapsed: np.ndarray  # (samples,) seconds by the meter's own count
    energy: np.ndarray  # (samples,) joules
    gaps: np.ndarray  # (samples,) true where time passed that the meter cannot account for
    doubt: float  # Seconds by which `edges` may be out.
    cpu_watts: np.ndarray | None = None  # (samples,)
    pressure: tuple[str | None, ...] = ()  # (samples,)
    gpu_busy: np.ndarray | None = None  # (samples,) the share of the time that the GPU had work
    trace: "PowerLog | None" = None  # The same span from a second sensor, to check this one by.

    @property
    def samples(self) -> int:
        return len(self.energy)

    @property
    def seconds(self) -> float:
        return float(self.elapsed.sum())

    @property
    def joules(self) -> float:
        return float(self.energy.sum())

    @property
    def fresh(self) -> np.ndarray:
        """The samples that bring a fresh reading, by their positions.

        Some chips publish energy in batches, and read zero in the samples between them.
        """
        return np.flatnonzero((self.energy if self.cpu_watts is None else self.cpu_watts) > 0)

    @property
    def step(self) -> float | None:
        """The usual seconds between fresh readings, or None if the log is too short to tell."""
        fresh = self.fresh
        if len(fresh) < 2:
            return None
        # A batch can arrive in two parts. Weighing each wait by its length keeps the moment
        # between the parts from passing for the step.
        waits = np.diff(self.edges[fresh + 1])
        step = float(np.quantile(waits, 0.5, weights=waits, method="inverted_cdf"))
        silent_before = self.edges[fresh[0]] - self.edges[0]
        silent_after = self.edges[-1] - self.edges[fresh[-1] + 1]
        return step if max(silent_before, silent_after) <= 2 * step else None

    def joules_between(self, start: float, end: float) -> float:
        """Energy from `start` to `end`, in Unix seconds. Samples at the edges count pro rata."""
        inside = self._overlapping(start, end)
        window = f"the window from {start:.3f} to {end:.3f}"
        if self.gaps[inside].any():
            raise JouleRouteError(
                f"{self.path} does not cover {window}: it has a gap there. "
                "The machine may have slept, its clock may have been set, or the meter may have "
                "failed. Measure again."
            )
        if not self.energy[inside].any():
            raise JouleRouteError(f"{self.path} reads zero throughout {window}.")
        if self.cpu_watts is not None and not self.cpu_watts[inside].any():
            raise JouleRouteError(f"{self.path} cannot measure {window}: {CPU_STUCK}")
        before, after = np.interp([start, end], self.edges, np.append(0, self.energy.cumsum()))
        return float(after - before)

    def watts_between(self, start: float, end: float) -> float:
        return self.joules_between(start, end) / (end - start)

    def over_trace(self, start: float, end: float) -> float:
        """The window's mean power as a multiple of the trace's, which is infinite if that is 0."""
        assert self.trace
        # A trace that lags still shows the last window's power at the start of this one.
        settled = min(start + self.trace.doubt, (start + end) / 2)
        if not self.trace.energy[self.trace._overlapping(settled, end)].any():
            return float("inf")
        return self.watts_between(start, end) / self.trace.watts_between(settled, end)

    def pressure_between(self, start: float, end: float) -> str | None:
        """The worst thermal pressure level in the window, or None if the log has none."""
        levels = [level for level in self.pressure[self._overlapping(start, end)] if level]
        return max(levels, key=PRESSURE_LEVELS.index, default=None)

    def busy_between(self, start: float, end: float) -> float:
        """The share of the window in which the GPU had work, or NaN if the log does not say."""
        if self.trace:  # it is sampled more often
            return self.trace.busy_between(start, end)
        if self.gpu_busy is None:
            return float("nan")
        inside = self._overlapping(start, end)
        return float(np.average(self.gpu_busy[inside], weights=self.elapsed[inside]))

    def _overlapping(self, start: float, end: float) -> slice:
        if not start < end:
            raise JouleRouteError(f"{self.path}: the window from {start} to {end} has no length.")
        first, last = self.edges[0], self.edges[-1]
        if start < first - _ROUNDING or end > last + _ROUNDING:
            raise JouleRouteError(
                f"{self.path} does not cover the window from {start:.3f} to {end:.3f}: "
                f"it runs from {first:.3f} to {last:.3f}."
            )
        return slice(
            max(int(np.searchsorted(self.edges, start, side="right")) - 1, 0),
            int(np.searchsorted(self.edges, end, side="left")),
        )


@dataclass(frozen=True)
class Meter:
    name: str
    interval: float  # Seconds between samples; once it has been tried, between fresh readings.
    suffix: str
    covers: str
    # It may yield a function that takes a reading now, to be called at each edge of a window.
    sample_into: Callable[[Path], AbstractContextManager[Any]]
    root_command: list[str] | None = None  # The sampler, if it has to run as root.
    without_password: str = ""  # How to let that sampler run where nobody can be asked.
    check: Callable[[PowerLog], None] | None = None  # Raises if a trial log shows it to be unfit.
    shortest_window: float = 0.0  # Seconds, however often it samples.
    cool_down: float = 1.0  # Seconds that the device takes to fall back to idle power.
    read_every: float = 0.0  # Seconds, if it is read less often than it steps.

    @contextmanager
    def record(self, path: Path) -> Iterator[Callable[[], None] | None]:
        """Write a new raw log at `path` that covers the block. Yields what `sample_into` does."""
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise JouleRouteError(f"{path} exists, and a raw log is never overwritten.") from None
        with ExitStack() as stack:
            try:
                at_edge = stack.enter_context(self.sample_into(path))
            except BaseException:
                path.unlink()  # Nothing was measured, and the name is free for another try.
                raise
            yield at_edge
