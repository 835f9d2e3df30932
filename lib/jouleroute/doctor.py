"""The study: say what works on this machine, and how to mend what does not."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from jouleroute.backbones import sources
from jouleroute.data.task import Task
from jouleroute.devices import choose_device, hardware
from jouleroute.energy.meters import find_meter
from jouleroute.errors import JouleRouteError
from jouleroute.files import cache_folder
from jouleroute.report import quarto
from jouleroute.study import benchmarks, settings


def examine() -> Iterator[tuple[str, str]]:
    """Yield (subject, finding). The checks run side by side, as some wait for the network."""
    checks: dict[str, Callable[[], str]] = {
        "Device": _device,
        "Meter": lambda: find_meter("auto", choose_device())[1],
        "Quarto": _quarto,
        "Cache": lambda: str(cache_folder()),
        "SST-2": partial(_data, benchmarks.sst2),
        "BANKING77": partial(_data, benchmarks.banking77),
    }
    for name in ("original", "portable"):
        study = settings.load(name)
        checks[f"{name} encoder"] = partial(_model, study.spec(study.model, study.adapter))
        checks[f"{name} decoder"] = partial(_model, study.spec(study.decoder))
    with ThreadPoolExecutor(len(checks)) as pool:
        for subject, future in [(subject, pool.submit(check)) for subject, check in checks.items()]:
            try:
                yield subject, future.result()
            except JouleRouteError as error:
                yield subject, f"Not available. {error}"


def _device() -> str:
    machine = hardware(choose_device())
    chip = machine["gpu"] or machine["processor"]
    return f"{machine['device']}: {chip}, {machine['cores']} cores, {machine['memory_gb']} GB."


def _quarto() -> str:
    if found := quarto.find():
        return f"Version {quarto.version(found)}."
    return f"{quarto.lack()}; a run will try conda-forge, then PyPI. If both fail: {quarto.ADVICE}"


def _data(load: Callable[[], Task]) -> str:
    load()
    return "Available, and its hashes match."


def _model(spec: sources.ModelSpec) -> str:
    sources.inspect(spec)
    return f"{spec.name} is available."
