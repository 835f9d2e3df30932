"""Our log format for RAPL and NVML: a JSON header, then a stamp and raw readings on each line."""

import json
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jouleroute.energy import clock
from jouleroute.energy.rapl_sampler import line
from jouleroute.errors import JouleRouteError
from jouleroute.files import require_format

FORMAT = 3
# In a longer silence the machine slept, or a counter may have wrapped more than once.
LONGEST_SILENCE = 30.0
MOST_WATTS = 2000.0  # More than any one processor package or GPU can draw.
_MARGIN = 0.25  # Longer than any of these counters takes to update.
UNREAD = -1  # What an empty cell is read as.
Reader = Callable[[], Sequence[int | None]]  # None for a column that was not read this time


def header_line(meter: str, unit: str, columns: list[str], **more: Any) -> str:
    header = {"format": FORMAT, "meter": meter, "unit": unit, "columns": columns, **more}
    return json.dumps(header) + "\n"


@contextmanager
def poll(
    path: Path,
    header: str,
    read: Reader,
    interval: float,
    *,
    at_edge: Reader | None = None,
    margin: float = _MARGIN,
    failures: tuple[type[Exception], ...] = (OSError,),
) -> Iterator[Callable[[], None] | None]:
    """Append `read()` to the log every `interval` seconds, from before the block until after it.

    Yields a function that appends `at_edge()`, if that is given. Once a read has worked, one that
    raises any of `failures` is left out, and the next covers its time.
    """
    with path.open("a", encoding="utf-8", buffering=1) as log:
        log.write(header)
        lock = threading.Lock()

        def sample(reader: Reader, ignored: tuple[type[Exception], ...] = failures) -> None:
            with lock, suppress(*ignored):
                values = reader()
                log.write(line(clock.now(), values))

        sample(read, ignored=())
        with clock.every(interval, partial(sample, read)):
            clock.sleep(margin)
            yield partial(sample, at_edge) if at_edge else None
            clock.sleep(margin)
        sample(read)


def header_of(text: str, meter: str, path: Path) -> dict[str, Any] | None:
    """The header, if `text` is this meter's log in this format."""
    try:
        header = json.loads(text.partition("\n")[0])
    except ValueError:
        return None
    if not isinstance(header, dict) or "meter" not in header:
        return None
    require_format(header, FORMAT, path)
    return header if header["meter"] == meter else None


def gaps(
    header: dict[str, Any], elapsed: np.ndarray, impossible: np.ndarray, path: Path
) -> np.ndarray:
    """(samples,): where the log cannot say what was drawn. An `impossible` step gives a warning."""
    if impossible.any():
        warnings.warn(
            f"{path}: left out {impossible.sum()} of the counter's steps, which cannot be energy.",
            stacklevel=2,
        )
    return impossible | (elapsed > header.get("longest_silence", LONGEST_SILENCE))


def readings(
    text: str, header: dict[str, Any], path: Path, sparse: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the stamps (readings,) and the raw values (readings, columns).

    Only a `sparse` log may leave a cell empty.
    """
    *lines, unfinished = text.partition("\n")[2].split("\n")
    if unfinished:
        warnings.warn(f"{path}: dropped the last sample, which is cut off.", stacklevel=2)
    rows = [row.split(",") for row in lines if row]
    if any(len(row) != 1 + len(header["columns"]) for row in rows):
        raise ValueError("a line does not have the header's columns")
    if sum(bool(row[1]) or not sparse for row in rows) < 2:
        raise JouleRouteError(f"{path} holds no whole sample: that takes two readings.")
    stamps = np.array([float(row[0]) for row in rows])
    empty = sparse & np.array([[not cell for cell in row[1:]] for row in rows])
    values = np.array([[int(cell or UNREAD) for cell in row[1:]] for row in rows], dtype=np.int64)
    if not np.isfinite(stamps).all() or (values[~empty] < 0).any():
        raise ValueError("a reading is negative or not a number")
    ordered = np.maximum.accumulate(stamps)
    if (ordered - stamps).max() > 1:
        raise ValueError("its time runs backwards")
    return ordered, values
