"""The macOS meter: how to start powermetrics, how far its log has got, and when it is unfit."""

import shutil
from functools import partial
from pathlib import Path

from jouleroute.energy import powermetrics_log, sampler
from jouleroute.energy.meter import Meter
from jouleroute.energy.power_log import CPU_STUCK, PowerLog
from jouleroute.energy.powermetrics_log import INTEL_TOTAL, SAMPLE_MARK, header_times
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


def find(device: str) -> Meter:
    root = command()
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
        return powermetrics_log.parse_plist(text, path)
    if text.startswith("Machine model:") or SAMPLE_MARK in text:
        return powermetrics_log.parse_text(text, path)
    if "must be invoked as the superuser" in text:
        raise JouleRouteError(f"{path} holds no sample: powermetrics was run without sudo.")
    return None


def command() -> list[str]:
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
