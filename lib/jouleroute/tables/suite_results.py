"""One run of the suite, read from its evidence: its designs, and the best of each family."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations, groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from jouleroute.exits.budgets import in_turn, layers_by_token, within
from jouleroute.exits.gates import FULL_DEPTH, Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.study.run import Run
from jouleroute.tables import contenders, timings

DEPLOY, TWIN = "deploy", "twin"  # the shipped file, and the same file entered again
STATIC, NO_WORDS = "static-embeddings", "exits-alone"
THEN = ", then "  # between the keys of two models that run in turn
# With no word counts and no exits; with word counts first; with exits alone; with both.
FAMILIES = ("neither", "words", "exits", "both")


class Answers(NamedTuple):
    """What a design gave each row of a split."""

    prediction: np.ndarray
    layers: np.ndarray


class Design(NamedTuple):
    key: str
    gate: Gate = FULL_DEPTH


class Result:
    """One task and seed. Its splits are `choice`, the tuning and certifying rows, and `test`."""

    def __init__(self, run: Run, name: str):
        self.run = run
        self.name = name
        self.facts = run.facts(name)
        self.arrays = run.arrays(name)
        self.task = self.facts["task"]
        self.depth = self.facts["depth"]
        self.about = {"task": self.task, "seed": self.facts["seed"]}
        self.contenders = contenders.recorded(self.facts)
        self.whole = Design(f"cut-{self.depth}")
        self._outputs: dict[tuple[str, str], Outputs] = {}

    def outputs(self, key: str, split: str) -> Outputs:
        if THEN in key:
            return in_turn(*(self.outputs(part, split) for part in key.split(THEN)))
        if (key, split) not in self._outputs:
            entropy = self.arrays[f"{key}.{split}.entropy"][None].astype("f4")
            unrecorded = np.full_like(entropy, np.nan)
            self._outputs[key, split] = Outputs(
                seeds=np.array([self.facts["seed"]]),
                layers=self.arrays[f"{key}.layers"],
                ids=np.arange(entropy.shape[1]),
                labels=self.arrays[f"{split}.labels"],
                tokens=self.arrays[f"{split}.tokens"],
                prediction=self.arrays[f"{key}.{split}.prediction"][None],
                confidence=unrecorded,
                entropy=entropy,
                nll=unrecorded,
            )
        return self._outputs[key, split]

    def answers(self, design: Design, split: str = "test") -> Answers:
        if design.key == DEPLOY:  # the file's own, and not a replay
            return Answers(*self.arrays[f"{DEPLOY}.{split}"])
        exits = replay(self.outputs(design.key, split), design.gate)
        return Answers(exits.prediction[0], exits.layer[0])

    def correct(self, design: Design, split: str = "test") -> np.ndarray:
        """1 for each row that it gets right, and 0 for the others."""
        return (self.answers(design, split).prediction == self.arrays[f"{split}.labels"]) * 1.0

    def layers(self, design: Design, split: str = "test") -> float:
        return layers_by_token(self.answers(design, split).layers, self.arrays[f"{split}.tokens"])

    def members(self, family: str) -> list[str]:
        """The keys of a family's designs. One that may count words may also do without."""
        if family in ("exits", "both"):
            return [NO_WORDS if family == "exits" else "router"]
        fixed = [key for key, one in self.contenders.items() if one.kind == "fixed"]
        keys = [*fixed, *map(THEN.join, combinations(fixed, 2))]  # they are listed cheapest first
        if family == "words":
            keys += [key for key, one in self.contenders.items() if one.kind == "cascade"]
        return keys

    def best(
        self,
        family: str,
        budget: float | None = None,
        costed_on: str = "choice",
        judged_on: str = "choice",
    ) -> Design:
        """The family's most accurate design within a budget of layers, by default deploy/'s.

        If none is within it, this is the cheapest.
        """
        if budget is None:
            budget = self.layers(Design(DEPLOY), costed_on)
        designs = [self.within(key, budget, costed_on) for key in self.members(family)]

        def rank(design: Design) -> tuple[float, float]:
            excess = max(self.layers(design, costed_on) - budget, 0)
            return excess, -self.correct(design, judged_on).sum()

        return min(designs, key=rank)

    def within(self, key: str, budget: float, split: str) -> Design:
        """One design, at the threshold that brings it to the budget on a split."""
        gate = self.contenders[key].gate if key in self.contenders else FULL_DEPTH
        return Design(key, within(budget, self.outputs(key, split), gate))

    @cached_property
    def timed(self) -> pd.DataFrame:
        return timings.by_process(self.run, self.name)

    @cached_property
    def latencies(self) -> dict[str, list[float]]:
        return self.run.measurement(self.name)["latencies"]


def results(run: Run) -> dict[str, list[Result]]:
    """By task in the plan's order, the result of each seed that was run."""
    facts = run.facts("suite")
    found = [Result(run, name) for name in facts["runs"]]
    found.sort(key=lambda one: (facts["tasks"].index(one.task), one.facts["seed"]))
    return {task: list(seeds) for task, seeds in groupby(found, lambda one: one.task)}


def each_result(run: Run) -> Iterator[Result]:
    return (one for seeds in results(run).values() for one in seeds)
