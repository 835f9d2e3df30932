"""Read any meter's raw log, recognised by its content."""

import warnings
from pathlib import Path

from jouleroute.energy.known import METERS, either
from jouleroute.energy.power_log import CPU_STUCK, PowerLog
from jouleroute.errors import JouleRouteError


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
