"""A stand-in for powermetrics: `powermetrics.py FOLDER [OPTIONS]`, and its two output formats.

It samples FOLDER/timeline, where a World notes its time and energy. If that is empty, it
follows the real clock at the `watts` of FOLDER/powermetrics.json.
"""

import argparse
import bisect
import json
import os
import random
import select
import signal
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

MOMENT = struct.Struct("dd16s")  # Unix seconds, joules so far, thermal pressure
PREAMBLE = (
    "Machine model: Mac17,3\nOS version: 25E253\nBoot arguments: \n"
    "Boot time: Sun May  3 09:00:00 2026\n\n\n"
)
ZONE_HOURS = -5


def durations(interval: float, rng: random.Random) -> Iterator[float]:
    """Always longer than requested, and now and then much longer."""
    while True:
        late = rng.uniform(0.05, 0.2) if rng.random() < 0.02 else 0
        yield interval + rng.uniform(0.004, 0.014) + late


def sections(watts: float, pressure: str | None = "Nominal", chip: str = "apple") -> list[str]:
    """The sections of a text sample. `chip` is apple, cpu-stuck, intel or virtual."""
    total = round(watts * 1000)
    gpu = total // 4
    cpu = 0 if chip == "cpu-stuck" else total - gpu
    processor = (
        "E-Cluster HW active frequency: 1100 MHz\n"
        "E-Cluster HW active residency:  40.00% (1020 MHz:  39% 1404 MHz: .50%)\n\n"
        f"CPU Power: {cpu} mW\nGPU Power: {gpu} mW\nANE Power: 0 mW\n"
        f"Combined Power (CPU + GPU + ANE): {cpu + gpu} mW\n"
    )
    if chip == "intel":
        processor = f"Intel energy model derived package power (CPUs+GT+SA): {watts:.2f}W\n"
    found = [
        f"**** Processor usage ****\n\n{processor}\n" if chip != "virtual" else "",
        f"**** Thermal pressure ****\n\nCurrent pressure level: {pressure}\n\n" if pressure else "",
        f"**** GPU usage ****\n\nGPU idle residency:  75.00%\nGPU Power: {gpu + 40} mW\n\n",
    ]
    return [section for section in found if section]


def text_sample(end: float, elapsed: float, body: list[str], kind: str = "Sampled") -> str:
    # asctime pads a one-digit day with a space, as powermetrics does.
    stamp = f"{time.asctime(time.gmtime(int(end) + ZONE_HOURS * 3600))} {ZONE_HOURS:+03}00"
    header = f"*** {kind} system activity ({stamp}) ({elapsed * 1000:.2f}ms elapsed) ***"
    return f"\n{header}\n\n\n{''.join(body)}"


def plist_entries(end: float, elapsed: float, watts: float, pressure: str = "Nominal") -> list[str]:
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(int(end)))
    return [
        "<key>is_delta</key><true/>\n",
        f"<key>elapsed_ns</key><integer>{round(elapsed * 1e9)}</integer>\n",
        f"<key>timestamp</key><date>{stamp}</date>\n",
        "<key>tasks</key><array><dict><key>name</key><string>Q&A</string></dict></array>\n",
        f"<key>processor</key>\n<dict>\n<key>cpu_power</key>\n<real>{watts * 750:g}</real>\n"
        f"<key>gpu_power</key>\n<real>{watts * 250:g}</real>\n"
        f"<key>combined_power</key>\n<real>{watts * 1000:g}</real>\n</dict>\n",
        f"<key>thermal_pressure</key><string>{pressure}</string>\n",
        "<key>gpu</key>\n<dict>\n<key>idle_ratio</key><real>nan</real>\n</dict>\n",
    ]


def plist_sample(entries: list[str]) -> str:
    opening = '<?xml version="1.0" encoding="UTF-8"?>\n<plist version="1.0">\n<dict>\n'
    return f"{opening}{''.join(entries)}</dict>\n</plist>\n"


class Timeline:
    """A World's time and energy, read as the World writes them."""

    def __init__(self, path: Path):
        self.file = path.open("rb", buffering=0)
        self.file.seek((path.stat().st_size // MOMENT.size - 1) * MOMENT.size)
        self.moments = [MOMENT.unpack(self.file.read(MOMENT.size))]
        self.start = self.moments[0][0]
        self.unread = b""

    def at(self, moment: float) -> tuple[float, str]:
        """Joules so far and the pressure at `moment`, once the World has got there."""
        while self.moments[-1][0] <= moment:
            self.unread += self.file.read()
            whole = len(self.unread) - len(self.unread) % MOMENT.size
            self.moments += MOMENT.iter_unpack(self.unread[:whole])
            self.unread = self.unread[whole:]
            # A stopped clock brings no next write to fail, so look for the closed pipe instead.
            if not whole and select.select([sys.stdout], [], [], 0.005)[0]:
                sys.exit()
        index = bisect.bisect(self.moments, moment, key=lambda entry: entry[0])
        (start, before, _), (end, after, pressure) = self.moments[index - 1 : index + 1]
        joules = before + (after - before) * (moment - start) / (end - start)
        return joules, pressure.rstrip(b"\0").decode()


class RealTime:
    def __init__(self, watts: float):
        self.watts, self.start = watts, time.time()

    def at(self, moment: float) -> tuple[float, str]:
        time.sleep(max(moment - time.time(), 0))
        return self.watts * (moment - self.start), "Nominal"


def main(folder: Path, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("powermetrics")
    parser.add_argument("-s", "--samplers", required=True)
    parser.add_argument("-i", type=int, default=5000)
    parser.add_argument("-n", type=int, default=0)
    parser.add_argument("-b", type=int)
    options = parser.parse_args(arguments)
    samplers = options.samplers.split(",")
    if not set(samplers) <= {"cpu_power", "gpu_power", "ane_power", "thermal"}:
        sys.exit("powermetrics: unrecognized sampler")
    if "STANDIN_ROOT" not in os.environ:
        sys.exit("powermetrics must be invoked as the superuser")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    settings = json.loads((folder / "powermetrics.json").read_text())
    chip = settings["chip"] if "cpu_power" in samplers else "virtual"
    timeline = folder / "timeline"
    source = Timeline(timeline) if timeline.stat().st_size else RealTime(settings["watts"])

    print(PREAMBLE, end="")
    end = source.start
    before, _ = source.at(end)
    step = settings["step"] or 0
    published, held_back = end - settings["phase"] * step, 0
    for count, elapsed in enumerate(durations(options.i / 1000, random.Random(0)), 1):
        end += elapsed
        joules, pressure = source.at(end)
        if end - published < step:
            joules, held_back = before + held_back, 0
        elif step:  # a batch arrives in two parts, which fall in neighbouring samples
            published, held_back = end, 0.3 * (joules - before)
            joules -= held_back
        body = sections((joules - before) / elapsed, pressure * ("thermal" in samplers), chip)
        print(text_sample(end, elapsed, body), end="", flush=options.b in (0, 1))
        before = joules
        if count % 50 == 1:
            print("Second underflow occured.\nproc_pidpath(311) failed", file=sys.stderr)
        if count == options.n:
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
