"""The Linux meter: the processor's RAPL energy counters, through powercap."""

import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jouleroute.energy import counters, rapl_sampler, sampler
from jouleroute.energy.meter import Meter, PowerLog
from jouleroute.errors import JouleRouteError

TITLE, NEEDS, DEVICES = "RAPL", "Linux outside a virtual machine", ("cpu",)
# Its sibling intel-rapl-mmio repeats the same package. AMD processors appear here too.
POWERCAP = Path("/sys/class/powercap/intel-rapl")
INTERVAL = 0.1
WITHOUT_PASSWORD = (
    "for Jupyter, run `sudo chmod a+r /sys/class/powercap/intel-rapl:*/energy_uj` there, "
    "which lasts until the next boot"
)


class Zone(NamedTuple):
    name: str
    counter: Path
    wraps_at: int


def find(device: str) -> Meter:
    try:
        zones = find_zones()
    except (OSError, ValueError):
        raise JouleRouteError("This machine's RAPL zones cannot be read.") from None
    names, files = [zone.name for zone in zones], [zone.counter for zone in zones]
    header = counters.header_line("rapl", "uJ", names, wraps_at=[zone.wraps_at for zone in zones])
    covers = (
        f"RAPL reports the processor's own energy counters ({', '.join(dict.fromkeys(names))}), "
        "other programs included. It is not wall power."
    )
    if readable(zones):
        read_all = partial(rapl_sampler.read, files)
        poll = partial(counters.poll, header=header, read=read_all, interval=INTERVAL)
        return Meter("rapl", INTERVAL, ".log", covers, poll)
    # Isolated, without site packages, and leaving no root-owned bytecode behind.
    python = [sys.executable, "-I", "-S", "-B"]
    root = [*python, rapl_sampler.__file__, str(INTERVAL), header.strip(), *map(str, files)]
    record = partial(sampler.record, root, progress)
    return Meter("rapl", INTERVAL, ".log", covers, record, root, WITHOUT_PASSWORD)


def find_zones() -> list[Zone]:
    """The zones whose sum counts nothing twice: packages and their memory, or else psys."""
    folders = [*POWERCAP.glob("intel-rapl:*"), *POWERCAP.glob("intel-rapl:*/intel-rapl:*")]
    zones = [
        Zone(
            (folder / "name").read_text().strip(),
            folder / "energy_uj",
            int((folder / "max_energy_range_uj").read_text()),
        )
        for folder in sorted(folders)
        if (folder / "energy_uj").exists()
    ]
    # A package includes core and uncore but not dram, and psys includes the package.
    if any(zone.name.startswith("package") for zone in zones):
        return [zone for zone in zones if zone.name.startswith(("package", "dram"))]
    if platform := [zone for zone in zones if zone.name == "psys"]:
        return platform
    raise JouleRouteError("This machine has no RAPL counters; virtual machines seldom do.")


def readable(zones: list[Zone]) -> bool:
    return all(os.access(zone.counter, os.R_OK) for zone in zones)


def progress(tail: bytes) -> tuple[int, float] | None:
    """Where the whole samples in `tail` end, and the Unix time that they reach."""
    lines = tail.split(b"\n")
    if len(lines) < 4:  # The header, two readings and whatever follows the last newline.
        return None
    return len(tail) - len(lines[-1]), float(lines[-2].partition(b",")[0])


def read(text: str, path: Path) -> PowerLog | None:
    """A counter that falls has wrapped if the chip could draw that much, or else was reset."""
    if not (header := counters.header_of(text, "rapl", path)):
        return None
    stamps, values = counters.readings(text, header, path)
    names, elapsed = header["columns"], np.diff(stamps)
    steps = np.diff(values, axis=0)
    fell = steps < 0
    steps += fell * np.array(header["wraps_at"], dtype=np.int64)
    if (steps < 0).any():
        raise ValueError("a counter fell by more than its range")
    most = 1e6 * counters.MOST_WATTS * (elapsed[:, None] + INTERVAL)
    # Over a long silence, such as a sleep, either could have happened.
    unknowable = fell & (elapsed[:, None] > counters.LONGEST_SILENCE)
    reset = fell & (steps > most) & (values[1:] <= most) & ~unknowable
    if reset.any():
        warnings.warn(f"{path}: a counter was reset, and is counted from zero there.", stacklevel=2)
    steps = np.where(reset, values[1:], steps)
    impossible = np.asarray(((steps > most) | unknowable).any(axis=1))
    steps[impossible] = 0
    counted = [column for column in range(len(names)) if not _mirrors(names, values, column)]
    return PowerLog(
        path,
        "rapl",
        " + ".join(names[column] for column in counted),
        stamps,
        elapsed,
        steps[:, counted].sum(axis=1) / 1e6,
        gaps=counters.gaps(header, elapsed, impossible, path),
        doubt=0.0,
    )


def _mirrors(names: list[str], values: np.ndarray, column: int) -> bool:
    """Whether this die only repeats an earlier die's counter, as on some AMD processors."""
    package, die, _ = names[column].partition("-die-")
    # Counters of their own, running since boot, would not stay within a joule of each other.
    return bool(die) and any(
        names[other].startswith(package + die)
        and np.median(np.abs(values[:, column] - values[:, other])) < 1e6
        for other in range(column)
    )
