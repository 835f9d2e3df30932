"""A small `jouleroute run`, on the real clock: `-m standins.terminal FOLDER SETTINGS_JSON`.

It takes the terminal on standard input, if there is one, gets permission, and starts a kernel in
a session of its own. The kernel records FOLDER/log and reports in FOLDER/outcome.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

from jouleroute.energy import sampler
from jouleroute.energy.meters import find_meter, permission
from jouleroute.errors import JouleRouteError
from standins import World


def command(folder: Path, settings: dict) -> None:
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    World(folder, real_time=True, **settings["world"]).install()
    sampler.PROMPT_SECONDS = settings.get("prompt_seconds", 120)
    sampler.RENEW_SECONDS = settings.get("renew_seconds", 120)
    with permission(settings.get("wanted", "auto"), "cpu"):
        (folder / "permitted").touch()
        while (folder / "long-work").exists():
            time.sleep(0.02)
        child = [sys.executable, "-m", "standins.terminal", *sys.argv[1:], "kernel"]
        subprocess.run(child, stdin=subprocess.DEVNULL, start_new_session=True)


def kernel(folder: Path, settings: dict) -> None:
    sampler.IS_ROOT = False
    meter, why = find_meter("auto", "cpu")
    if meter:
        with meter.record(folder / "log"):
            start = time.time()
            (folder / "recording").touch()
            while (folder / "busy").exists():
                time.sleep(0.02)
            time.sleep(0.1)
            why = {"start": start, "end": time.time()}
    (folder / "outcome").write_text(json.dumps(why))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start without it.
    try:
        (kernel if sys.argv[3:] else command)(Path(sys.argv[1]), json.loads(sys.argv[2]))
    except JouleRouteError as error:
        sys.exit(str(error))
