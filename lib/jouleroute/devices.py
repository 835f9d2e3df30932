"""Which device does the work, and what machine it sits in."""

import os
import platform
import subprocess
import warnings
from pathlib import Path
from typing import Any

from jouleroute.errors import JouleRouteError

NEEDS_WSL = "JouleRoute runs on Linux and macOS. On Windows, use WSL: `wsl --install`."
FORKED = (
    "This process was forked from one that had opened the GPU, so it cannot use it. "
    "For a GPU in workers, start them with the `spawn` method."
)
_gpu_opened_by: int | None = None  # a process id, which a forked child inherits


def forked_from_gpu() -> bool:
    """Neither CUDA nor MPS works in a child forked after its parent had opened the device."""
    return _gpu_opened_by not in (None, os.getpid())


def choose_device(wanted: str = "auto", precision: str = "float32") -> str:
    """MPS, then CUDA, then CPU, unless one is named. Only the CPU runs int8."""
    import torch

    global _gpu_opened_by
    if wanted == "auto" and precision == "int8":
        return "cpu"
    if forked_from_gpu():
        if wanted not in ("auto", "cpu"):
            raise JouleRouteError(FORKED)
        if wanted == "auto":
            warnings.warn(f"{FORKED} Using the CPU.", stacklevel=2)
        return "cpu"
    present = ["mps"] if torch.backends.mps.is_available() else []
    # The count comes from NVML, which also sees a GPU whose driver is too old for CUDA to start.
    if (count := torch.cuda.device_count()) and torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(count))]
    elif count and wanted != "cpu":
        why = (
            f"There is an NVIDIA GPU, but CUDA {torch.version.cuda} cannot start on it. "
            "Its driver is probably too old: update it."
        )
        if wanted.startswith("cuda"):
            raise JouleRouteError(why)
        warnings.warn(f"{why} Using the CPU.", stacklevel=2)
    if present:
        _gpu_opened_by = os.getpid()
    present.append("cpu")
    if wanted != "auto" and wanted not in present:
        raise JouleRouteError(f"There is no device {wanted!r} here. Choose {', '.join(present)}.")
    return present[0] if wanted == "auto" else wanted


def synchronise(device: str) -> None:
    """Wait for queued GPU work, which would otherwise fall outside a timed window."""
    import torch

    if device == "mps":
        torch.mps.synchronize()
    elif device.startswith("cuda"):
        torch.cuda.synchronize(device)


def hardware(device: str) -> dict[str, Any]:
    if platform.system() == "Windows":
        raise JouleRouteError(NEEDS_WSL)
    import torch

    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "device": device,
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }


def peak_memory_gb() -> float:
    """The most memory that this process has held."""
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's peak too
        line = next(line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
        return int(line.split()[1]) * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _processor() -> str:
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
