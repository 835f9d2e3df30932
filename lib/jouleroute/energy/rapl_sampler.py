"""Print RAPL counters until the reader goes away: rapl_sampler.py INTERVAL HEADER COUNTER...

This file runs as root where only root may read the counters. So it imports nothing but the
standard library, and writes nowhere but to standard output.
"""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def read(counters: list[Path]) -> list[int]:
    return [int(counter.read_text()) for counter in counters]


def line(stamp: float, values: Sequence[int | None]) -> str:
    cells = ("" if value is None else str(value) for value in values)
    return f"{stamp:.6f},{','.join(cells)}\n"


def main(interval: str, header: str, *counters: str) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    print(header)
    files = [Path(counter) for counter in counters]
    read(files)  # If they cannot be read at all, say why.
    while True:
        with suppress(OSError):  # The next reading covers a failed one's time.
            values = read(files)
            print(line(time.time(), values), end="", flush=True)
        time.sleep(float(interval))


if __name__ == "__main__":
    main(*sys.argv[1:])
