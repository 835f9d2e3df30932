"""Find the meter that covers a device, get permission to use it, and read any meter's log."""

import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from jouleroute.energy import clock, nvml, powermetrics, rapl, sampler
from jouleroute.energy.meter import CPU_STUCK, Meter, PowerLog
from jouleroute.errors import JouleRouteError

# In order of preference. Each meter's file gives:
# - `TITLE`, its name in a sentence, and `NEEDS`, the machine that has one;
# - `DEVICES`, the kinds of device whose work it covers;
# - `find(device)`, which returns a `Meter` or raises, saying what is wrong and how to mend it;
# - `read(text, path)`, which returns a `PowerLog`, or None if the log is another meter's.
METERS: dict[str, ModuleType] = {"powermetrics": powermetrics, "rapl": rapl, "nvml": nvml}


def covers(meter: str, device: str) -> bool:
    """Whether this meter sees work that runs on this device."""
    return device.partition(":")[0] in METERS[meter].DEVICES


def either(choices: list[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


class NoEnergy(JouleRouteError):
    """The log is sound, but holds no energy."""


def read_log(path: Path) -> PowerLog:
    """Read the log of any meter that we know, or refuse it and say why."""
    try:
        text = path.read_bytes().decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    except FileNotFoundError:
        raise JouleRouteError(f"{path} is missing.") from None
    except OSError as error:
        raise JouleRouteError(f"{path} cannot be read: {error.strerror}.") from None
    if not text.strip():
        raise JouleRouteError(f"{path} is empty: the meter wrote no sample.")
    try:
        log = next(filter(None, (meter.read(text, path) for meter in METERS.values())), None)
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise JouleRouteError(f"{path} is damaged: {error}") from None
    if log is None:
        raise JouleRouteError(f"{path} is not a {either([m.TITLE for m in METERS.values()])} log.")
    if not log.energy.any():
        raise NoEnergy(f"{path} is all zero: the meter reported no power in any sample.")
    if log.cpu_watts is not None and not log.cpu_watts.any():
        warnings.warn(f"{path}: {CPU_STUCK}", stacklevel=2)
    return log


# Seconds. The long one is for a chip that publishes its energy only every few seconds.
SHORT_TRIAL, LONG_TRIAL = 0.5, 8.0
FEWEST_READINGS = 3  # in the short trial, since two may be the parts of one batch


def find_meter(wanted: str, device: str) -> tuple[Meter | None, str]:
    """Return a meter that has just been seen to work and what it covers, or None and why.

    Never prompts. The lack of a meter that is wanted by name is an error.
    """
    check_name(wanted)
    if wanted == "none":
        return None, "The meter is switched off. For joules, run with `-p meter auto`."
    try:
        meter = _try_out(_locate(wanted, device))
    except JouleRouteError as error:
        if wanted == "auto":
            return None, str(error)
        raise JouleRouteError(f"The {wanted} meter cannot be used. {error}") from None
    return meter, meter.covers


@contextmanager
def permission(wanted: str, device: str) -> Iterator[None]:
    """Ask for the password now if the meter needs one, and let child processes record later."""
    check_name(wanted)
    with ExitStack() as stack:
        if command := _authorise(wanted, device):
            stack.enter_context(sampler.keep_password())
            stack.enter_context(sampler.serve(command))
        if shutil.which("caffeinate"):
            # A Mac left alone falls asleep, which lets the password lapse and ruins a capture.
            awake = stack.enter_context(
                subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
            )
            stack.callback(awake.terminate)
        if wanted != "auto":
            find_meter(wanted, device)
        yield


def _authorise(wanted: str, device: str) -> list[str] | None:
    """The sampler's command, if it needs sudo and this terminal may now run it."""
    if wanted == "none" or sampler.IS_ROOT:
        return None
    try:
        meter = _locate(wanted, device)
    except JouleRouteError:
        return None
    try:
        if meter.root_command:
            _trial(meter, 0)
    except NoEnergy:
        pass  # It ran, and a longer trial may yet show power.
    except JouleRouteError as error:
        if not (isinstance(error, sampler.NotPermitted) and sampler.ask_password()):
            return None
    return meter.root_command


def check_name(wanted: str) -> None:
    if wanted not in ("auto", "none", *METERS):
        raise JouleRouteError(f"No meter is named {wanted!r}. Use auto, none, {', '.join(METERS)}.")


def _locate(wanted: str, device: str) -> Meter:
    suitable = [name for name in METERS if covers(name, device)]
    if wanted != "auto":
        if wanted not in suitable:
            covered = " or ".join(METERS[wanted].DEVICES)
            raise JouleRouteError(f"It does not cover work on {device}, only on {covered}.")
        return METERS[wanted].find(device)
    for name in suitable:
        with suppress(JouleRouteError):
            return METERS[name].find(device)
    needs = either([f"{kind.NEEDS} ({kind.TITLE})" for kind in METERS.values()])
    raise JouleRouteError(f"This machine has no energy meter for {device}. Joules need {needs}.")


def _try_out(meter: Meter) -> Meter:
    """The meter with the step that it really has. One can be present and yet read nothing."""
    log = None
    with suppress(NoEnergy):
        log = _trial(meter, SHORT_TRIAL)
    if not (log and log.step and len(log.fresh) >= FEWEST_READINGS):
        log = _trial(meter, LONG_TRIAL)
    if meter.check:
        meter.check(log)
    if not log.step:
        raise JouleRouteError(
            f"{meter.name} gave one reading in {LONG_TRIAL:.0f} seconds, too few to measure with."
        )
    # Every sampler runs a little late, which is no reason to lengthen the windows.
    slow = log.step > 1.5 * max(meter.interval, meter.read_every)
    return replace(meter, interval=log.step) if slow else meter


def _trial(meter: Meter, seconds: float) -> PowerLog:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "trial")
        try:
            with meter.record(path):
                clock.sleep(seconds)
            return read_log(path)
        except sampler.NotPermitted:
            raise sampler.NotPermitted(
                f"The {meter.name} sampler needs root, and sudo wants a password for that. For "
                "joules, start `jouleroute run` in a terminal, which asks once; "
                f"{meter.without_password}."
            ) from None
        except (JouleRouteError, OSError) as error:
            # These words are published in the report, so the machine's paths stay out.
            cause = str(error).replace(str(path), f"A trial log from {meter.name}")
            kind = NoEnergy if isinstance(error, NoEnergy) else JouleRouteError
            raise kind(re.sub(r"(?<![\w`])/[^:'\"]*/", "", cause)) from None
