"""The macOS meter: run powermetrics, and read its text or plist output."""

import re
import shutil
import warnings
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jouleroute.energy import sampler
from jouleroute.energy.meter import CPU_STUCK, PRESSURE_LEVELS, Meter, PowerLog
from jouleroute.errors import JouleRouteError

TITLE, NEEDS, DEVICES = "powermetrics", "a Mac", ("cpu", "mps")
PROGRAM = "powermetrics"
INTERVAL = 0.1
COVERS = (
    "powermetrics reports Apple's estimate for the CPU, GPU and Neural Engine, other programs "
    "included. Memory, the display and storage are left out, so it is not wall power. On Intel, "
    "or before macOS 13, it reports the processor package."
)
WITHOUT_PASSWORD = (
    "for Jupyter, run `sudo visudo -f /etc/sudoers.d/powermetrics` there and add the line "
    "`%admin ALL=(root) NOPASSWD: /usr/bin/powermetrics`"
)
# A backstop: even a sampler that survived every way of stopping it ends within about an hour.
_MOST_SAMPLES = 36_000

SAMPLE_MARK = "*** Sampled system activity"
INTEL_TOTAL = "Intel energy model derived package power"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_HEADER = re.compile(
    re.escape(SAMPLE_MARK)
    + r" \(\w+ (\w+) +(\d+) (\d\d:\d\d:\d\d) (\d{4}) ([-+]\d{4})\) \(([\d.]+) ?ms elapsed\)"
)
_BLOCK = re.compile(r"\*\*\* (?:Sampled|Summary) system activity")
_TOTALS = ("Combined Power", "Package Power", INTEL_TOTAL)
_CPU = ("CPU Power", "Clusters Total Power")
_PRESSURE = "Current pressure level"
_GPU_IDLE = re.compile(r"\nGPU idle residency: *(\d*\.?\d+)%")
# Starting at a literal newline is many times faster than ^ on a log of megabytes.
_LINE = re.compile(rf"\n((?:{'|'.join((*_TOTALS, *_CPU, 'GPU Power', _PRESSURE))})[^:\n]*): *(.*)")
_WATTS = re.compile(r"(\d+\.?\d*|\.\d+) ?(m?)W\s*")
_PLIST_VALUE = re.compile(
    r"<key>(elapsed_ns|timestamp|combined_power|package_joules|cpu_power|thermal_pressure)</key>"
    r"\s*<(?:integer|real|date|string)>([^<]*)<"
)
_NOT_DELTA = re.compile(r"<key>is_delta</key>\s*<false")
# The sampler's elapsed times and the wall clock drift apart by a few milliseconds in minutes.
_DRIFT = 0.01


def find(device: str) -> Meter:
    root = _command()
    record, check = partial(sampler.record, root, progress), partial(_check, device)
    return Meter("powermetrics", INTERVAL, ".txt", COVERS, record, root, WITHOUT_PASSWORD, check)


def _check(device: str, trial: PowerLog) -> None:
    if trial.cpu_watts is not None and not trial.cpu_watts.any():
        raise JouleRouteError(f"In powermetrics, {CPU_STUCK}")
    if device == "mps" and trial.field.startswith(INTEL_TOTAL):
        raise JouleRouteError(
            "On an Intel Mac, powermetrics leaves out a separate GPU. For joules, run on the CPU."
        )


def read(text: str, path: Path) -> PowerLog | None:
    if "<key>elapsed_ns</key>" in text:
        return _parse_plist(text, path)
    if text.startswith("Machine model:") or SAMPLE_MARK in text:
        return _parse_text(text, path)
    if "must be invoked as the superuser" in text:
        raise JouleRouteError(f"{path} holds no sample: powermetrics was run without sudo.")
    return None


def _command() -> list[str]:
    if not (program := shutil.which(PROGRAM)):
        raise JouleRouteError("powermetrics is not on this machine; it comes with macOS.")
    # Text on standard output is the default on every macOS; the flag for a file is not.
    return [
        program,
        *("--samplers", "cpu_power,gpu_power,thermal"),
        *("-i", str(round(INTERVAL * 1000))),
        *("-n", str(_MOST_SAMPLES)),
        *("-b", "0"),
    ]


def progress(tail: bytes) -> tuple[int, float] | None:
    """Where the whole samples in `tail` end, and a Unix time that they certainly reach."""
    mark = SAMPLE_MARK.encode()
    end = tail.rfind(mark)  # A sample is known to be whole once the next has begun.
    start = tail.rfind(mark, 0, max(end, 0))
    if start < 0:
        return None
    header = tail[start:end].partition(b"\n")[0].decode(errors="replace")
    if not (times := header_times(header)):
        raise JouleRouteError(f"powermetrics wrote a header of an unknown form: {header}")
    return end, times[0]


class _Sample(NamedTuple):
    stamp: float  # The sample's end, rounded down to a whole Unix second.
    elapsed: float
    field: str | None
    watts: float
    cpu_watts: float | None
    pressure: str | None
    gpu_busy: float | None = None


def header_times(block: str) -> tuple[float, float] | None:
    """The stamp and elapsed seconds of the text sample that `block` starts with."""
    if not (header := _HEADER.match(block)):
        return None
    month, day, time, year, zone, milliseconds = header.groups()
    # strptime would expect month names in the user's language.
    moment = f"{year}-{_MONTHS.index(month) + 1:02}-{int(day):02}T{time}{zone}"
    return datetime.fromisoformat(moment).timestamp(), float(milliseconds) / 1000


def _parse_text(text: str, path: Path) -> PowerLog:
    starts = [match.start() for match in _BLOCK.finditer(text)]
    blocks = [text[start:end] for start, end in zip(starts, [*starts[1:], None])]
    # A summary block repeats the whole run.
    ends_in_sample = bool(blocks) and blocks[-1].startswith(SAMPLE_MARK)
    blocks = [block for block in blocks if block.startswith(SAMPLE_MARK)]
    if ends_in_sample:
        if _cut_short(blocks):
            blocks.pop()
            _warn_cut(path)
        elif text.rpartition("\n")[2].startswith("*"):
            _warn_cut(path)  # The cut fell in the header of the next one.
    samples = [_text_sample(block, number) for number, block in enumerate(blocks, 1)]
    if len(samples) > 1 and samples[0].elapsed > max(30, 20 * samples[1].elapsed):
        warnings.warn(f"{path}: dropped the first sample, which covers all uptime.", stacklevel=2)
        del samples[0]
    return _assemble(samples, path)


def _cut_short(blocks: list[str]) -> bool:
    """Whether the last sample stops in mid-line, or lacks a reading that the one before has."""
    last = blocks[-1]
    lines = _LINE.findall(last)
    if len(blocks) > 1:
        lacking = len(lines) < len(_LINE.findall(blocks[-2]))
    else:
        lacking = not any(name.startswith(_TOTALS) for name, _ in lines)
    unfinished = last.rpartition("\n")[2].strip()
    # An editor may have stripped the newline after a whole reading.
    whole = unfinished.startswith("*") or unfinished.endswith((" mW", *PRESSURE_LEVELS))
    return lacking or (bool(unfinished) and not whole)


def _text_sample(block: str, number: int) -> _Sample:
    if not (times := header_times(block)):
        raise ValueError(f"sample {number} has no readable time")
    lines = dict(_LINE.findall(block))
    field = next((name for total in _TOTALS for name in lines if name.startswith(total)), None)
    cpu = next((_watts(lines[name]) for name in _CPU if name in lines), None)
    watts = _watts(lines[field]) if field else 0.0
    busy = 1 - float(idle[1]) / 100 if (idle := _GPU_IDLE.search(block)) else None
    return _Sample(*times, field, watts, cpu, lines.get(_PRESSURE, "").strip(), busy)


def _watts(reading: str) -> float:
    if not (match := _WATTS.fullmatch(reading)):
        raise ValueError(f"{reading[:40]!r} is not a power")
    return float(match[1]) / (1000 if match[2] else 1)


def _parse_plist(text: str, path: Path) -> PowerLog:
    # Not plistlib: process names arrive with & unescaped, and six values in 30 kB are wanted.
    *documents, rest = re.sub(r"(?s)<!--.*?-->", "", text).split("</plist>")
    if rest.strip("\0 \n\r"):
        _warn_cut(path)
    samples = []
    for number, document in enumerate(documents, 1):
        if _NOT_DELTA.search(document):
            continue  # A total since boot or since launch, not an interval.
        found = _PLIST_VALUE.findall(document)
        if [key for key, _ in found].count("elapsed_ns") != 1:
            raise ValueError(f"sample {number} does not have exactly one elapsed time")
        values = dict(found)
        elapsed = int(values["elapsed_ns"]) / 1e9
        field, watts = None, 0.0
        if "combined_power" in values:
            field, watts = "processor.combined_power", float(values["combined_power"]) / 1000
        elif "package_joules" in values and elapsed:
            field, watts = "processor.package_joules", float(values["package_joules"]) / elapsed
        cpu = float(values["cpu_power"]) / 1000 if "cpu_power" in values else None
        stamp = datetime.fromisoformat(values["timestamp"]).timestamp()
        samples.append(_Sample(stamp, elapsed, field, watts, cpu, values.get("thermal_pressure")))
    return _assemble(samples, path)


def _warn_cut(path: Path) -> None:
    warnings.warn(f"{path}: dropped the last sample, which is cut off.", stacklevel=2)


def _assemble(samples: list[_Sample], path: Path) -> PowerLog:
    if not samples:
        raise JouleRouteError(f"{path} holds no whole sample with a total power.")
    stamps, elapsed, fields, watts, cpu, pressure, busy = zip(*samples)
    if not any(fields):
        raise JouleRouteError(
            f"{path} has no total power. That takes the cpu_power sampler, "
            "on a Mac that is not a virtual machine."
        )
    if len(set(fields)) > 1:
        odd = next(number for number, field in enumerate(fields, 1) if field != fields[0])
        raise ValueError(f"samples 1 and {odd} do not report the same total power")
    seconds = np.array(elapsed)
    energy = np.array(watts) * seconds
    if not (np.isfinite(energy) & (energy >= 0)).all():
        raise ValueError("a power is negative or not a number")
    ends, doubt = align(np.array(stamps), seconds)
    edges = np.maximum.accumulate(np.append(ends[0] - seconds[0], ends))
    return PowerLog(
        path,
        "powermetrics",
        fields[0],
        edges,
        seconds,
        energy,
        gaps=(np.diff(edges) - seconds > 1) | (edges[1:] - ends > 1),
        doubt=doubt,
        cpu_watts=None if None in cpu else np.array(cpu),
        pressure=tuple(level if level in PRESSURE_LEVELS else None for level in pressure),
        gpu_busy=None if None in busy else np.array(busy),
    )


def align(stamps: np.ndarray, elapsed: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each sample's end in Unix seconds, and the seconds by which that may be out.

    Stamps are ends, rounded down to the second. Less the elapsed time so far, each puts the
    log's origin in an interval one second wide, and together they leave milliseconds. Where
    they stop agreeing, the clock has stepped: the rest of the log gets an origin of its own.
    The step's place is known only roughly, so its size counts as doubt.
    """
    since = elapsed.cumsum()
    earliest = stamps - since
    origins = np.empty(len(stamps))
    first, doubt = 0, 0.0
    while first < len(stamps):
        low = np.maximum.accumulate(earliest[first:])
        high = np.minimum.accumulate(earliest[first:]) + 1
        agreeing = int(np.count_nonzero(low <= high + _DRIFT))
        origins[first:] = (low[agreeing - 1] + high[agreeing - 1]) / 2
        doubt = max(doubt, abs(high[agreeing - 1] - low[agreeing - 1]))
        first += agreeing
    return origins + since, float(np.abs(np.diff(origins)).max(initial=doubt))
