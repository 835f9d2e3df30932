"""The one timing loop: workloads take turns, so that a slow spell hits them all alike."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from jouleroute.energy import clock
from jouleroute.energy.meter import Meter
from jouleroute.energy.windows import IDLE, AtEdge, Window, Workload, timed
from jouleroute.measure.workloads import Classifier, feeding
from jouleroute.text import Text

SAMPLES_PER_WINDOW = 20  # so that the two samples which straddle a window's edges matter little
SETTLE_SECONDS = 1.0
REST_SECONDS = 0.05


@dataclass(frozen=True)
class Pace:
    """How long to go on. In a round, every workload gets one window of whole passes."""

    rounds: int = 1  # at least so many
    window: float = 0  # a window lasts at least so many seconds
    seconds: float = 0  # the rounds go on for about so long
    examples: int = 0  # and until every workload has run so many
    rotating: bool = False  # each round starts one workload later, and is not shuffled
    wake: Callable[[str], None] | None = None  # gets the next workload's name, off the clock


class Turns:
    """Each window notes its `round`, and `first`: the examples that its workload ran before it."""

    def __init__(self, workloads: Mapping[str, Workload], device: str, seed: int = 0):
        self.workloads = workloads
        self.device = device
        self._examples = Counter[str]()
        self._random = random.Random(seed)

    def take(self, pace: Pace) -> list[Window]:
        """Time rounds by the clock alone."""
        began = clock.monotonic()
        before = self._examples.copy()
        names = list(self.workloads)
        windows = []
        for number in count(1):
            turn = (number - 1) % len(names)
            for name in names[turn:] + names[:turn] if pace.rotating else self._shuffled():
                if pace.wake:
                    pace.wake(name)
                windows.append(self._window(name, pace.window, number))
            fewest = min((self._examples - before).values())
            # Another round is worth starting if at least half of it fits.
            half_a_round_on = (clock.monotonic() - began) * (1 + 0.5 / number)
            enough = number >= pace.rounds and fewest >= pace.examples
            if enough and half_a_round_on >= pace.seconds:
                break
        return windows

    def metered(self, meter: Meter, log: Path, seconds: float) -> list[Window]:
        """Time one round of windows as long as the meter needs, between two spells of idling."""
        seconds = max(seconds, meter.shortest_window, SAMPLES_PER_WINDOW * meter.interval)
        settle = max(SETTLE_SECONDS, 2 * meter.interval)
        order = self._shuffled()

        def idle(at_edge: AtEdge) -> Window:
            clock.sleep(max(meter.cool_down, settle))
            window = timed(IDLE, None, 2 * seconds, self.device, at_edge)
            clock.sleep(settle)
            return window

        # A sample that straddles work and idling would leak one into the other's window, so work
        # that is not counted stands between them.
        buffer = max(5 * meter.interval, meter.shortest_window / 5)
        with meter.record(log) as at_edge:
            windows = [idle(at_edge)]
            self._window(order[0], buffer)
            windows += [self._window(name, seconds, at_edge=at_edge) for name in order]
            self._window(order[-1], buffer)
            windows.append(idle(at_edge))
        return windows

    def _window(self, name: str, seconds: float, number: int = 1, at_edge: AtEdge = None) -> Window:
        window = timed(name, self.workloads[name], seconds, self.device, at_edge)
        window |= {"round": number, "first": self._examples[name]}
        self._examples[name] += window["examples"]
        return window

    def _shuffled(self) -> list[str]:
        # In a fixed order, a laptop's heating would look like an effect of depth.
        return self._random.sample(list(self.workloads), len(self.workloads))


def seconds_of(windows: Sequence[Window], name: str, by: str = "seconds") -> list[float]:
    return [window[by] for window in windows if window["workload"] == name]


def waking(classifiers: Mapping[str, Classifier], text: Text) -> Callable[[str], None]:
    """For `Pace.wake`: let the last classifier's threads stop spinning, and wake the next one's."""

    def wake(key: str) -> None:
        clock.sleep(REST_SECONDS)
        classifiers[key]([text])

    return wake


def latencies(
    classifiers: Mapping[str, Classifier], texts: Sequence[Text], seed: int, by: str = "seconds"
) -> dict[str, list[float]]:
    """By key, each classifier's seconds for each of the texts, sent alone."""
    wake = waking(classifiers, texts[-1])
    found = {}
    for key in random.Random(seed).sample([*classifiers], len(classifiers)):
        wake(key)
        turns = Turns({key: feeding(classifiers[key], texts, 1)}, "cpu")
        found[key] = seconds_of(turns.take(Pace(rounds=len(texts))), key, by)
    return found
