"""The study: every table of a run, as a function of its evidence, named as its CSV file is.

Notebooks call these to write the tables, and `jouleroute verify` calls them again to check. None
of them imports torch.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules

import pandas as pd

from jouleroute.study import upgrade
from jouleroute.study.run import Run
from jouleroute.study.tidy import parse_csv, to_csv


def by_name() -> dict[str, Callable[[Run], pd.DataFrame]]:
    """Every function in this package that takes a run alone and returns a DataFrame."""
    modules = [import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)]
    return {
        name: function
        for module in modules
        for name, function in vars(module).items()
        if inspect.isfunction(function)
        and function.__annotations__ == {"run": Run, "return": pd.DataFrame}
    }


class UpToDateRun(Run):
    """A run that gives today's tables, whichever release stored it.

    A table that the run lacks, or holds in a superseded form, is computed from its evidence.
    """

    def table(self, name: str) -> pd.DataFrame:
        function = by_name().get(name)
        if function and (not self.holds(f"results/{name}.csv") or name in upgrade.superseded(self)):
            return parse_csv(to_csv(function(self)))
        return upgrade.table(name, super().table(name))
