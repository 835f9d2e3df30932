"""The NVIDIA meter: one GPU's energy counter, and a trace of its power to check that by."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jouleroute.energy import clock, counters
from jouleroute.energy.meter import Meter, PowerLog
from jouleroute.errors import JouleRouteError

TITLE, NEEDS, DEVICES = "NVML", "a run on an NVIDIA GPU", ("cuda",)
INTERVAL = 0.1  # The counter steps about this often.
# On one RTX 4090, each read lost 10 ms of the counter's energy: half of it, at 50 reads a second.
COUNTER_EVERY = 1.0
COVERS = (
    "NVML reports the energy of the GPU and its memory, other programs on it included. "
    "The CPU and the rest of the machine are left out."
)
SHORTEST_WINDOW = 5.0  # Power and utilisation may be averages over a whole second.
COOL_DOWN = 10.0  # A GPU keeps its clocks up for a while after its last work.
_LONGEST_SILENCE = 2.0  # Failed reads for longer would smear one window into the next.
_COUNTER, _INSTANT, _POWER = "total energy", "instant power", "power usage"
_UTILISATION = "utilisation, %"
# Each reading's unit, and the seconds by which it may trail. Newer GPUs average power usage.
_READINGS = {_COUNTER: ("mJ", INTERVAL), _INSTANT: ("mW", INTERVAL), _POWER: ("mW", 1.0)}
_POLL = 0.05
_MIG = "NVML cannot meter a MIG slice. For joules, run on a whole GPU."


def find(device: str) -> Meter:
    return Meter(
        "nvml",
        INTERVAL,
        ".log",
        COVERS,
        partial(poll, device),
        shortest_window=SHORTEST_WINDOW,
        cool_down=COOL_DOWN,
        read_every=COUNTER_EVERY,
    )


def cuda_uuid(device: str) -> str:
    """NVML ignores CUDA_VISIBLE_DEVICES and numbers GPUs its own way, so an index will not do."""
    import torch

    try:
        uuid = str(torch.cuda.get_device_properties(device).uuid)
    except (AssertionError, RuntimeError):
        raise JouleRouteError(f"NVML has nothing to meter: PyTorch finds no {device}.") from None
    return uuid.removeprefix("GPU-").removeprefix("MIG-")


@contextmanager
def poll(device: str, path: Path) -> Iterator[Callable[[], None] | None]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise JouleRouteError(f"NVML did not start ({error}). Check the NVIDIA driver.") from None
    try:
        readers, counted = _readers(pynvml, _find_gpu(pynvml, cuda_uuid(device))), -math.inf
        unit, lag = _READINGS[next(iter(readers))]
        header = counters.header_line(
            "nvml", unit, list(readers), lag=lag, longest_silence=_LONGEST_SILENCE
        )

        def read_all(rest: float) -> list[int | None]:
            """The counter is left out unless it has gone unread for `rest` seconds."""
            nonlocal counted
            values = {name: reader() for name, reader in readers.items() if name != _COUNTER}
            if _COUNTER in readers and clock.monotonic() - counted >= rest:
                values[_COUNTER], counted = readers[_COUNTER](), clock.monotonic()
            return [values.get(name) for name in readers]

        with counters.poll(
            path,
            header,
            partial(read_all, COUNTER_EVERY),
            _POLL,
            at_edge=partial(read_all, INTERVAL / 10),  # One read serves two windows that touch.
            margin=COUNTER_EVERY + 5 * _POLL,
            failures=(pynvml.NVMLError,),
        ) as at_edge:
            yield at_edge
    except pynvml.NVMLError as error:
        raise JouleRouteError(f"NVML could not read the GPU ({error}).") from None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _find_gpu(pynvml: Any, uuid: str) -> Any:
    try:
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            raise JouleRouteError(_MIG) from None
        raise
    with suppress(pynvml.NVMLError):  # Most GPUs do not know the question.
        if pynvml.nvmlDeviceGetMigMode(gpu)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            raise JouleRouteError(_MIG)
    return gpu


def _readers(pynvml: Any, gpu: Any) -> dict[str, Callable[[], int]]:
    """By column, the readings that this GPU offers. The joules come from the first."""

    def instant_power() -> int:
        (field,) = pynvml.nvmlDeviceGetFieldValues(gpu, [pynvml.NVML_FI_DEV_POWER_INSTANT])
        if field.nvmlReturn != pynvml.NVML_SUCCESS:
            raise pynvml.NVMLError(field.nvmlReturn)
        return field.value.uiVal

    def offered(name: str, reader: Callable[[], int]) -> dict[str, Callable[[], int]]:
        try:
            reader()
        except pynvml.NVMLError:
            return {}
        return {name: reader}

    counter = offered(_COUNTER, partial(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu))
    power = offered(_POWER, partial(pynvml.nvmlDeviceGetPowerUsage, gpu))
    # Reading the instant power disturbs the counter too, so it is only for a GPU that has none.
    readers = counter | power if counter else offered(_INSTANT, instant_power) or power
    if not readers:
        raise JouleRouteError(
            "NVML reports neither energy nor power for this GPU; it may be virtual."
        )
    return readers | offered(_UTILISATION, lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)


def read(text: str, path: Path) -> PowerLog | None:
    if not (header := counters.header_of(text, "nvml", path)):
        return None
    stamps, values = counters.readings(text, header, path, sparse=header["format"] >= 3)
    log = _column(header, stamps, values, path, 0, header["unit"], float(header["lag"]))
    if _POWER in header["columns"][1:]:
        column = header["columns"].index(_POWER)
        log = replace(log, trace=_column(header, stamps, values, path, column, *_READINGS[_POWER]))
    return log


def _column(
    header: dict[str, Any],
    stamps: np.ndarray,
    values: np.ndarray,
    path: Path,
    column: int,
    unit: str,
    lag: float,
) -> PowerLog:
    names, taken = header["columns"], values[:, column] != counters.UNREAD
    stamps, values = stamps[taken], values[taken]
    elapsed, readings = np.diff(stamps), values[:, column]
    if unit == "mJ":
        millijoules = np.diff(readings)
    elif unit == "mW":
        millijoules = (readings[:-1] + readings[1:]) / 2 * elapsed
    else:
        raise ValueError(f"{unit!r} is not a unit of NVML's")
    if (millijoules < 0).any():
        raise ValueError("the energy counter fell, as it does when the driver is reloaded")
    # A step may hold up to a second that the readings before it had not yet shown.
    impossible = millijoules > 1000 * counters.MOST_WATTS * (elapsed + 1)
    return PowerLog(
        path,
        "nvml",
        names[column],
        stamps,
        elapsed,
        np.where(impossible, 0, millijoules) / 1000,
        gaps=counters.gaps(header, elapsed, impossible, path),
        doubt=lag,
        gpu_busy=values[1:, names.index(_UTILISATION)] / 100 if _UTILISATION in names else None,
    )
