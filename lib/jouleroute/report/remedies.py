"""What to do about each check of a measurement that fails."""

import pandas as pd

from jouleroute.study.run import Run
from jouleroute.tables import costs

MOSTLY_BUSY = 0.6  # of the time
REMEDIES = {
    "Saving above the layer saving": (
        "The measured saving is larger than the skipped layers can explain. Close other programs "
        "and measure again."
    ),
    "Idle drift": (
        "Idle power drifted during the measurement, which blurs the net joules. Close other "
        "programs, let the machine settle, and measure again."
    ),
    "Thermal pressure": (
        "The machine ran hot and may have slowed down. Let it cool, and measure again."
    ),
    "Net energy at or below zero": (
        "Some work seemed to draw less than idle, so savings are given in gross joules. Close "
        "other programs and measure again."
    ),
    "Clock alignment": (
        "The meter's log cannot be placed in time closely enough. Measure again with a larger "
        "`-p window_seconds`."
    ),
    costs.SENSOR_CHECK: (
        "The GPU's two sensors disagree, so its joules are in doubt. Stop other programs that "
        "read or use the GPU, and measure again."
    ),
    costs.BUSY_CHECK: (
        "The device spent much of the measurement waiting, so a busy one would cost less for each "
        "text and may save another share. Close other programs and measure again. In a container, "
        "set OMP_NUM_THREADS to the cores that it really has."
    ),
}


def measurement_flags(run: Run) -> list[str]:
    """What each failed check means and what to do, for those that bear on the result."""
    if not run.done("03"):
        return []
    checks = pd.concat([run.table("flags"), costs.sensor_flag(run)])
    raised = checks.query("raised == True").check.unique()
    return [REMEDIES[check] for check in raised if check != costs.BUSY_CHECK or _waited(run)]


def _waited(run: Run) -> bool:
    """Whether the device was idle for long enough to change how the costs should be read.

    Any wait dilutes joules. Seconds are timed in turns, so a machine that is shared now and then
    slows both sides alike, and only a device that mostly waits makes them mislead.
    """
    return costs.cost_unit(run) != "seconds" or run.table("rounds").busy.mean() < MOSTLY_BUSY
