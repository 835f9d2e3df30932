"""The password, and the life and death of the root sampler, in real processes."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from jouleroute.energy import rapl, sampler
from jouleroute.energy.meters import find_meter, permission, read_log
from jouleroute.errors import JouleRouteError
from standins import World
from standins.powercap import LAPTOP, Powercap


def until(condition):
    deadline = time.monotonic() + 120  # Only ever reached by a failure.
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def processes(folder, *words):
    """Live processes whose command line names `folder` and one of `words`."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        line = " ".join(process.info["cmdline"] or [])
        if str(folder) in line and any(word in line for word in words):
            found.append(process)
    return found


def samplers(folder):
    return processes(folder, "powermetrics.py", "rapl_sampler.py", "sudo.py")


class Run:
    """The command of standins.terminal, and the person at its terminal."""

    def __init__(self, folder, terminal=True, **settings):
        self.folder, self.screen = folder, b""
        self.keyboard, self.terminal = pty.openpty()
        settings.setdefault("world", {"password": "secret"})
        self.command = subprocess.Popen(
            [sys.executable, "-m", "standins.terminal", str(folder), json.dumps(settings)],
            stdin=self.terminal if terminal else subprocess.DEVNULL,
            stdout=self.terminal,
            stderr=self.terminal,
            start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(folder)},
        )

    def shown(self):
        with suppress(OSError):
            while select.select([self.keyboard], [], [], 0)[0]:
                if not (output := os.read(self.keyboard, 4096)):
                    break
                self.screen += output
        return self.screen.decode()

    def answer(self, password, prompt=1):
        until(lambda: self.shown().count("Password:") == prompt)
        os.write(self.keyboard, password + b"\n")

    def finish(self):
        until(lambda: self.shown() is not None and self.command.poll() is not None)
        outcome = self.folder / "outcome"
        return json.loads(outcome.read_text()) if outcome.exists() else None


@pytest.fixture
def start(tmp_path):
    runs = []

    def start(**settings):
        runs.append(Run(tmp_path, **settings))
        return runs[-1]

    yield start
    for process in processes(tmp_path, "standins"):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for run in runs:
        os.close(run.keyboard)
        os.close(run.terminal)
        run.command.wait()


def age_ticket(folder, seconds):
    """Let `seconds` pass for sudo's cached password. Returns the ticket and its new time."""
    (ticket,) = folder.glob("ticket-terminal-*")
    stamp = ticket.stat().st_mtime - seconds
    os.utime(ticket, (stamp, stamp))
    return ticket, stamp


def test_one_password_serves_a_kernel_with_no_terminal_twenty_minutes_later(tmp_path, start):
    (tmp_path / "long-work").touch()
    run = start(renew_seconds=0.05)
    run.answer(b"secret")
    until((tmp_path / "permitted").exists)
    for _ in range(8):
        ticket, stamp = age_ticket(tmp_path, 150)
        until(lambda: ticket.stat().st_mtime > stamp + 100)  # noqa: B023
    (tmp_path / "long-work").unlink()
    window = run.finish()

    joules = read_log(tmp_path / "log").joules_between(**window)
    assert joules == pytest.approx(2 * (window["end"] - window["start"]), rel=1e-3)
    assert run.shown().count("Password:") == 1 and "secret" not in run.shown()
    calls = map(json.loads, (tmp_path / "sudo.calls").read_text().splitlines())
    as_root = {Path(call[1]).name for call in calls if "-v" not in call}
    assert as_root == {"powermetrics"}
    assert not samplers(tmp_path) and not list(tmp_path.glob("jouleroute-*"))


def test_a_password_that_lapsed_in_sleep_is_asked_for_again(tmp_path, start):
    (tmp_path / "long-work").touch()
    run = start(renew_seconds=0.05)
    run.answer(b"secret")
    until(lambda: (tmp_path / "sudo.calls").read_text().count('["-n", "-v"]') > 1)

    def asked_again():
        age_ticket(tmp_path, 3600)
        return run.shown().count("Password:") == 2

    until(asked_again)
    run.answer(b"secret", prompt=2)
    (ticket,) = tmp_path.glob("ticket-terminal-*")
    until(lambda: ticket.stat().st_mtime > time.time() - 200)
    (tmp_path / "long-work").unlink()
    assert run.finish().keys() == {"start", "end"}


def test_with_no_terminal_nothing_prompts_and_the_run_goes_on(tmp_path, start):
    run = start(terminal=False)
    assert "start `jouleroute run` in a terminal" in run.finish()
    assert run.shown() == "" and '["-v"]' not in (tmp_path / "sudo.calls").read_text()


def test_an_unanswered_prompt_lapses_and_gives_the_terminal_back(start):
    run = start(prompt_seconds=0.7)
    assert "needs root" in run.finish()
    assert termios.tcgetattr(run.keyboard)[3] & termios.ECHO


def test_a_wrong_password_stops_a_named_meter_before_the_work(tmp_path, start):
    run = start(wanted="powermetrics")
    run.answer(b"wrong")
    assert run.finish() is None and run.command.returncode == 1
    assert "powermetrics meter cannot be used" in run.shown()
    assert not (tmp_path / "permitted").exists()


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("victim", ["kernel", "command"])
def test_no_sampler_outlives_a_signal(tmp_path, start, victim, blow):
    (tmp_path / "busy").touch()
    # The harder case: a sudo that cannot be signalled.
    run = start(world={"password": "secret", "sudo_relays": False})
    run.answer(b"secret")
    until((tmp_path / "recording").exists)
    assert samplers(tmp_path)
    (kernel,) = processes(tmp_path, "} kernel")
    (kernel if victim == "kernel" else run.command).send_signal(blow)
    until(lambda: not samplers(tmp_path))
    assert not (tmp_path / "outcome").exists()


def test_no_sampler_outlives_an_error(tmp_path):
    with World(tmp_path):
        meter, _ = find_meter("auto", "cpu")
        with pytest.raises(ZeroDivisionError), meter.record(tmp_path / "log"):
            assert samplers(tmp_path)
            raise ZeroDivisionError
        assert not samplers(tmp_path)


def test_a_sampler_that_dies_in_mid_capture_is_an_error(tmp_path):
    with World(tmp_path):
        meter, _ = find_meter("auto", "cpu")
        with pytest.raises(JouleRouteError, match="stopped early"), meter.record(tmp_path / "log"):
            (running,) = processes(tmp_path, "powermetrics.py")
            running.kill()


def test_root_only_rapl_counters_are_read_by_a_root_sampler(tmp_path, monkeypatch):
    monkeypatch.setattr(rapl, "readable", lambda zones: False)  # No file mode stops root's tests.
    tree, done = Powercap(tmp_path / "powercap", LAPTOP), threading.Event()

    def draw():
        joules = 5000.0
        while not done.wait(0.01):
            tree.show(joules := joules + 0.001)

    world = World(tmp_path, "rapl", real_time=True)
    drawing = threading.Thread(target=draw, daemon=True)
    drawing.start()
    with world, permission("auto", "cpu"):
        try:
            meter, _ = find_meter("rapl", "cpu")
        finally:
            done.set()
        drawing.join()
        tree.show(60)
        with meter.record(tmp_path / "log"):
            tree.show(100)
    log = read_log(tmp_path / "log")
    assert (log.field, log.joules) == ("package-0 + dram", pytest.approx(40))
    assert any(call[-1].endswith("energy_uj") for call in world.sudo_calls())
    assert not samplers(tmp_path) and sampler.SOCKET_VARIABLE not in os.environ
