"""Run a sampler as root: ask for the password once, and copy its output into the user's log.

The sampler writes to a pipe, never to a file. A user may be unable to signal a root process,
but can always close its pipe, and so does the death of the process that holds it.

sudo honours a password only on the terminal where it was typed. A notebook's kernel has none,
so it asks the terminal's process, over a private socket, to run the sampler for it.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection, Pipe, wait
from pathlib import Path

from jouleroute.devices import NEEDS_WSL
from jouleroute.energy import clock
from jouleroute.errors import JouleRouteError

try:
    import termios
except ImportError:
    raise JouleRouteError(NEEDS_WSL) from None

IS_ROOT = os.geteuid() == 0
PROMPT_SECONDS = 60.0
RENEW_SECONDS = 50.0  # sudo forgets after 5 minutes by default, and after 1 on strict machines.
SOCKET_VARIABLE = "JOULEROUTE_SAMPLER_SOCKET"
PATIENCE = 20.0  # Real seconds to wait for a sampler that has gone quiet, or will not stop.
_TAIL = 1 << 18  # Bytes: several samples of the largest chip.
_NOISE = ("underflow occured", "proc_pid")  # Healthy runs of powermetrics print these.

# From the end of a log: where its whole samples stop, and the Unix time that they reach.
Progress = Callable[[bytes], tuple[int, float] | None]


class NotPermitted(JouleRouteError):
    """The sampler needs root, and sudo would not start it without a password."""


def as_root(command: list[str]) -> list[str]:
    """The command line that runs `command` as root, or fails at once instead of prompting."""
    if IS_ROOT:
        return command
    if not shutil.which("sudo"):
        raise JouleRouteError("Its sampler needs root, and this machine has no sudo.")
    return ["sudo", "-n", *command]


def ask_password(cancelled: threading.Event | None = None) -> bool:
    """Let sudo prompt on our terminal, if we have one and for a limited time. True if accepted."""
    cancelled = cancelled or threading.Event()
    try:
        terminal = open("/dev/tty", "rb", buffering=0)  # noqa: SIM115
    except OSError:
        return False
    with terminal:
        if os.tcgetpgrp(terminal.fileno()) != os.getpgrp():
            return False  # A background job that reads the terminal is suspended.
        print(
            "The energy meter needs root, so sudo will ask for your password. Only the meter's "
            f"sampler runs as root. The prompt lapses in {PROMPT_SECONDS:.0f} seconds.",
            file=sys.stderr,
            flush=True,
        )
        settings = termios.tcgetattr(terminal)
        prompt = subprocess.Popen(["sudo", "-v"], stdin=terminal, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + PROMPT_SECONDS
        try:
            while prompt.poll() is None and time.monotonic() < deadline:
                if cancelled.wait(0.05):
                    break
        finally:
            if prompt.poll() is None:
                for end in (prompt.terminate, prompt.kill):
                    with suppress(PermissionError, subprocess.TimeoutExpired):
                        end()
                        prompt.wait(2)
                # Echo comes back, and half a password is not left for the shell to read.
                termios.tcsetattr(terminal, termios.TCSAFLUSH, settings)
        return prompt.returncode == 0


@contextmanager
def keep_password() -> Iterator[None]:
    """Renew this terminal's cached password, if it has one, until the block ends."""
    done = threading.Event()

    def keep_renewing() -> None:
        held = _renew()
        while held and not done.wait(RENEW_SECONDS):
            # It lapses only if the machine slept, and then someone has just woken it.
            held = _renew() or ask_password(done)

    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(5)


def _renew() -> bool:
    renewal = subprocess.run(["sudo", "-n", "-v"], stdin=subprocess.DEVNULL, capture_output=True)
    return renewal.returncode == 0


@contextmanager
def record(command: list[str], progress: Progress, path: Path) -> Iterator[None]:
    """Log the output of `command`, from a whole sample before the block to one after it."""
    with _connect(command) as copier:
        try:
            copier.send_bytes(os.fsencode(path.absolute()))
            _await_sample(copier, progress, path, after=0)
            yield
            # Aligning whole-second stamps may move the log's end back a few milliseconds.
            length = _await_sample(copier, progress, path, after=clock.now() + 0.05)
        finally:
            stopped = _stop(copier)
    if not stopped:
        raise JouleRouteError("The meter's sampler did not stop. End it with `sudo kill`.")
    os.truncate(path, length)  # It was stopped in mid-sample.


def _connect(command: list[str]) -> Connection:
    if address := os.environ.get(SOCKET_VARIABLE):
        with suppress(OSError):
            return Client(address, "AF_UNIX")
    command = as_root(command)
    ours, theirs = Pipe()
    threading.Thread(target=_copy, args=(command, theirs), daemon=True).start()
    return ours


def _await_sample(copier: Connection, progress: Progress, path: Path, after: float) -> int:
    """Wait for a whole sample that reaches `after`, and return the log's length up to its end."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        clock.sleep(0.05)
        if copier.poll(0.01):
            raise _why_ended(copier, path)
        with path.open("rb") as log:
            start = log.seek(max(path.stat().st_size - _TAIL, 0))
            reached = progress(log.read())
        if reached and reached[1] >= after:
            return start + reached[0]
    raise JouleRouteError(f"The meter's sampler wrote no new sample in {PATIENCE:.0f} seconds.")


def _why_ended(copier: Connection, path: Path) -> JouleRouteError:
    try:
        complaint = json.loads(copier.recv_bytes())["complaint"]
    except (EOFError, OSError):
        complaint = "the command that started it has ended"
    # Whatever the system's language, sudo and sudo-rs sign their refusals.
    if complaint.startswith("sudo") and not path.stat().st_size:
        return NotPermitted(complaint)
    return JouleRouteError(f"The meter's sampler stopped early: {complaint.rstrip('.')}.")


def _stop(copier: Connection) -> bool:
    """Have the sampler stopped, and wait until it is gone."""
    with suppress(EOFError, OSError):
        copier.send_bytes(b"stop")
        return copier.poll(2 * PATIENCE) and json.loads(copier.recv_bytes())["gone"]
    return True  # The copier has left already, and the sampler's pipe closed with it.


def _copy(command: list[str], recorder: Connection, *closing: socket.socket) -> None:
    """Run `command` into the log that `recorder` names, until that speaks again or is gone."""
    sampler, complaint = None, ""
    with recorder, tempfile.TemporaryFile() as errors:
        try:
            with open(os.fsdecode(recorder.recv_bytes()), "ab") as log:
                # Its own process group keeps our terminal, and so the cached password. But sudo
                # then leaves the terminal's settings alone, and relays our signals.
                sampler = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    process_group=0,
                )
                assert sampler.stdout
                with sampler.stdout as pipe:
                    while wait([pipe.fileno(), recorder, *closing]) == [pipe.fileno()]:
                        if not (output := os.read(pipe.fileno(), _TAIL)):
                            break
                        log.write(output)
                        log.flush()
                        # Unbuffered output comes in hundreds of pieces, and waking for each
                        # would disturb the measurement.
                        time.sleep(0.005 if len(output) < 8192 else 0)
        except (EOFError, OSError) as error:
            complaint = str(error)
        if sampler:
            with suppress(PermissionError):
                sampler.terminate()
            with suppress(subprocess.TimeoutExpired):
                sampler.wait(PATIENCE)
        errors.seek(0)
        lines = errors.read().decode(errors="replace").splitlines()
        lines = [line for line in lines if line and not any(noise in line for noise in _NOISE)]
        outcome = {
            "complaint": complaint or (lines[-1] if lines else "it gave no reason"),
            "gone": not sampler or sampler.returncode is not None,
        }
        with suppress(OSError):
            recorder.send_bytes(json.dumps(outcome).encode())


@contextmanager
def serve(command: list[str]) -> Iterator[None]:
    """Run `command`, and no other, as root for any child process that records in the block."""
    command = as_root(command)
    closing, closer = socket.socketpair()
    copiers: list[threading.Thread] = []

    def accept() -> None:
        while closing not in wait([listener, closing]):
            recorder = Connection(listener.accept()[0].detach())
            copier = threading.Thread(target=_copy, args=(command, recorder, closing), daemon=True)
            copier.start()
            copiers.append(copier)

    # Only the user can enter the folder. A socket's path is limited to about 100 bytes.
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="jouleroute-", dir=parent) as folder,
        socket.socket(socket.AF_UNIX) as listener,
        closing,
    ):
        address = os.path.join(folder, "socket")
        listener.bind(address)
        listener.listen()
        server = threading.Thread(target=accept, daemon=True)
        server.start()
        os.environ[SOCKET_VARIABLE] = address
        try:
            yield
        finally:
            os.environ.pop(SOCKET_VARIABLE, None)
            closer.close()
            server.join()
            for copier in copiers:
                copier.join(PATIENCE)
