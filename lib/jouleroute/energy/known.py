"""The meters that there are."""

from types import ModuleType

from jouleroute.energy import nvml, powermetrics, rapl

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
