"""A machine with one meter, a known power and a clock that moves only when told to."""

import json
import os
import random
import shlex
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from jouleroute.energy import clock, nvml, powermetrics, rapl, sampler
from standins.nvml import STEP, UUID, Nvml
from standins.powercap import LAPTOP, Powercap
from standins.powermetrics import MOMENT

START = 1_777_900_000.37  # 4 May 2026: a one-digit day, and not on a whole second.


class World:
    """`install()`, or a `with` block, makes it the only machine that this process can see.

    `meter` may be None, for a machine without one. With `real_time`, the clock is left alone
    and the power stays at `idle_watts`. `password` makes sudo ask for one. With a `step`, energy
    is published only once in that many seconds.
    """

    def __init__(
        self,
        folder,
        meter="powermetrics",
        idle_watts=2.0,
        *,
        real_time=False,
        password=None,
        ticket_seconds=300.0,
        sudo_relays=True,
        chip="apple",
        step=None,
        phase=0,
        zones=LAPTOP,
    ):
        self.folder = Path(folder).absolute()
        self.meter, self.idle_watts, self.real_time = meter, idle_watts, real_time
        self.step, self.thermal_pressure = step, "Nominal"
        self.seconds = 0.0  # Kept apart from START, whose size would round away small steps.
        self.joules = 5000.0
        self.threads, self.cpu_seconds = 1, 0.0
        self.lingering = (0.0, 0.0)  # Watts above idle that outlast any work, and for how long.
        self._worked = -1e9
        self.gpu, self._last_second = Nvml(), [(self.seconds, self.joules)]
        self.gpu.joules, self.gpu.mean_watts = self.joules, idle_watts
        if meter != "nvml":
            self.gpu.offers.clear()
        self._rng = random.Random(0)
        self._pollers = []
        self._undo = ExitStack()

        (self.folder / "bin").mkdir(parents=True, exist_ok=True)
        self._powercap = Powercap(self.folder / "powercap", zones if meter == "rapl" else {})
        self._powercap.show(self.joules)
        rules = {"password": password, "ticket_seconds": ticket_seconds, "relays": sudo_relays}
        self._add_program("sudo", rules)
        batches = {"step": step, "phase": phase}  # the share of a step that has passed at the start
        self._add_program("powermetrics", {"watts": idle_watts, "chip": chip, **batches})

    def _add_program(self, name, settings):
        (self.folder / f"{name}.json").write_text(json.dumps(settings))
        script = Path(__file__).with_name(f"{name}.py")
        command = shlex.join([sys.executable, "-I", "-S", str(script), str(self.folder)])
        program = self.folder / "bin" / name
        program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        program.chmod(0o755)

    def install(self):
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        program = "powermetrics" if self.meter == "powermetrics" else "no-powermetrics"
        patches = [
            mock.patch.dict(os.environ, PATH=path),
            mock.patch.object(sampler, "IS_ROOT", False),
            mock.patch.object(sampler, "PATIENCE", 120.0),
            mock.patch.object(powermetrics, "PROGRAM", program),
            mock.patch.object(rapl, "POWERCAP", self.folder / "powercap" / "intel-rapl"),
            mock.patch.object(nvml, "cuda_uuid", lambda device: UUID),
            self._as_pynvml(),
        ]
        self._timeline = self._undo.enter_context((self.folder / "timeline").open("wb", 0))
        if not self.real_time:
            self._note()
            patches.append(
                mock.patch.multiple(
                    clock,
                    now=lambda: START + self.seconds,
                    monotonic=lambda: self.seconds,
                    cpu_seconds=lambda: self.cpu_seconds,
                    sleep=self._rest,
                    every=self._every,
                )
            )
            if self.meter == "nvml":
                patches.append(self._every(self.step or STEP, self._step_gpu))
        for patch in patches:
            self._undo.enter_context(patch)
        return self

    __enter__ = install

    def __exit__(self, *_):
        self._undo.close()

    def work(self, seconds, watts, busy=1.0):
        """Advance the clock while drawing `watts` above idle, with this share of the device."""
        self._pass(seconds, watts, busy)
        self._worked = self.seconds

    def _rest(self, seconds):
        watts, lasting = self.lingering
        warm = min(max(self._worked + lasting - self.seconds, 0), seconds)
        if warm:
            self._pass(warm, watts, 0)
        self._pass(seconds - warm, 0.0, 0)

    def _pass(self, seconds, watts, busy):
        self.cpu_seconds += seconds * busy * self.threads
        self.gpu.busy = busy
        end = self.seconds + seconds
        self.gpu.watts = power = self.idle_watts + watts
        while self._pollers:
            poller = min(self._pollers, key=lambda poller: poller["due"])
            if poller["due"] > end:
                break
            self._advance(poller["due"], power)
            self._powercap.show(self.joules)
            poller["callback"]()
            late = 1 if self._rng.random() < 0.02 else 0.05
            poller["due"] += poller["interval"] * (1 + self._rng.uniform(0, late))
        self._advance(end, power)
        if self.meter == "powermetrics":
            self._note()

    def sudo_calls(self):
        """The arguments of every call of sudo so far."""
        calls = self.folder / "sudo.calls"
        return list(map(json.loads, calls.read_text().splitlines())) if calls.exists() else []

    def _advance(self, seconds, power):
        self.joules += power * (seconds - self.seconds)
        self.seconds = seconds

    def _note(self):
        moment = MOMENT.pack(START + self.seconds, self.joules, self.thermal_pressure.encode())
        self._timeline.write(moment)

    def _step_gpu(self):
        self.gpu.joules = max(self.gpu.joules, self.joules - self.gpu.lost)
        self._last_second.append((self.seconds, self.joules))
        while len(self._last_second) > 2 and self._last_second[0][0] < self.seconds - 1:
            del self._last_second[0]
        then, joules = self._last_second[0]
        self.gpu.mean_watts = (self.joules - joules) / (self.seconds - then)

    @contextmanager
    def _every(self, interval, callback):
        poller = {"due": self.seconds + interval, "interval": interval, "callback": callback}
        self._pollers.append(poller)
        try:
            yield
        finally:
            self._pollers.remove(poller)
            self._powercap.show(self.joules)

    @contextmanager
    def _as_pynvml(self):
        # patch.dict would also forget every module first imported in the meantime.
        real = sys.modules.get("pynvml")
        sys.modules["pynvml"] = self.gpu
        try:
            yield
        finally:
            del sys.modules["pynvml"]
            if real:
                sys.modules["pynvml"] = real
