"""What every meter gives: a `Meter` that records a log, and the `PowerLog` read from one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jouleroute.energy.power_log import PowerLog
from jouleroute.errors import JouleRouteError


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
