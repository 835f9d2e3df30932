"""The contenders in two heats, graphs and PyTorch models, since all at once would not fit 8 GB."""

import gc
from collections.abc import Iterator, Mapping, Sequence

from jouleroute.measure.field import Contender
from jouleroute.measure.runtimes import Classifier
from jouleroute.tables.speed import HEATS
from jouleroute.text import Text


class Heats:
    """Going through it gives each heat's name and its classifiers, loaded and warm."""

    def __init__(self, entrants: Mapping[str, Contender], warm_up: Sequence[Text]):
        self.entrants, self._warm_up = entrants, warm_up
        self._loaded: dict[str, Classifier] = {}
        self._heats = [
            (heat, [name for name, one in entrants.items() if bool(one.file) == has_file])
            for heat, has_file in zip(HEATS, (True, False))
        ]

    def __iter__(self) -> Iterator[tuple[str, dict[str, Classifier]]]:
        # Each pass begins where the last ended. That saves a load, and evens out a slow drift.
        self._heats.reverse()
        for heat, names in self._heats:
            if not names:
                continue
            if names != list(self._loaded):
                self.unload()
                for name in names:
                    self._loaded[name] = self.entrants[name].build()
                    self._loaded[name](self._warm_up)
            yield heat, self._loaded

    def unload(self) -> None:
        self._loaded.clear()
        gc.collect()
