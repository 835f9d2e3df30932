"""What a run on a user's data ships: the options, the choice, and the file (notebook 06b)."""

from functools import cached_property

import numpy as np
import pandas as pd

from jouleroute.backbones.sessions import CALIBRATED
from jouleroute.exits import choosing, selection
from jouleroute.exits.choosing import Option
from jouleroute.exits.gates import Exits, Gate, replay
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import Certificate, Promise
from jouleroute.study.run import Run
from jouleroute.tables import contenders, timings
from jouleroute.tables.exits import class_count, class_guard, scored
from jouleroute.tables.frontier import paired_change

FOLDER = "deploy"
WHOLE = {"float32": "whole", "int8": "whole int8"}  # what the shipped file is timed against
OTHER_PROMISES = (0.5, 1, 2)  # as multiples of the run's own


def reference_key(run: Run) -> str:
    """The contender whose full depth the promise is counted against.

    It is the user's own classifier if they gave one, or else the most accurate whole model on the
    tuning rows.
    """
    everyone = contenders.of(run)
    if run.facts("task")["own_classifier"]:
        return "untrained" if "untrained" in everyone else "router"

    def accuracy(key: str) -> float:
        return run.outputs(f"{everyone[key].outputs}.tune").correct[0, :, -1].mean()

    return max((key for key in ("router", "untrained", "rival") if key in everyone), key=accuracy)


class Choice:
    """The run's options in order, and what each answers. `int8_cost` is as a share of float32's."""

    def __init__(self, run: Run, int8_cost: float | None = None):
        self.run = run
        self.int8_cost = int8_cost or run.facts("deploy")["int8_cost"]
        self.contenders = contenders.of(run)
        self.key = reference_key(run)
        self._outputs: dict[tuple[str, str, str], Outputs] = {}

    def outputs(self, key: str, arithmetic: str, split: str) -> Outputs:
        """`tuning` stands for the tuning rows and any unlabelled ones that shape the gate."""
        if split == "tuning":
            held = [split for split in ("tune", "shape") if split in self.contenders[key].splits]
            return Outputs.concatenate([self.outputs(key, arithmetic, one) for one in held])
        if (key, arithmetic, split) not in self._outputs:
            stem = self.contenders[key].outputs if arithmetic == "float32" else in_int8(key)
            self._outputs[key, arithmetic, split] = self.run.outputs(f"{stem}.{split}")
        return self._outputs[key, arithmetic, split]

    def expected(self, split: str) -> np.ndarray:
        """The reference's answers."""
        return self.outputs(self.key, "float32", split).prediction[0, :, -1]

    def exits(self, option: Option, split: str) -> Exits:
        return replay(self.outputs(option.key, option.arithmetic, split), option.gate)

    def options_of(self, key: str, arithmetic: str) -> list[Option]:
        one = self.contenders[key]
        thresholds = selection.grid("entropy", class_count(self.run), 0) if one.gated else [0.0]
        gflop = (one.operations or 0) / 1e9
        layer_cost = gflop if arithmetic == "float32" else gflop * self.int8_cost
        tuning = self.outputs(key, arithmetic, "tuning")
        gates = map(one.gate.at, thresholds)
        expected = self.expected("tuning")
        return choosing.options_of(key, arithmetic, gates, tuning, expected, layer_cost)

    @cached_property
    def options(self) -> list[Option]:
        """From the reference to the cheapest, among all that has been scored so far."""
        # `full` is the router's own full depth again.
        keys = [key for key in self.contenders if key != "full"]
        forms = [(key, "float32") for key in keys]
        forms += [(key, CALIBRATED) for key in keys if self.run.holds(f"outputs/{in_int8(key)}.*")]
        reference = self.options_of(self.key, "float32")[0]._replace(risk=0.0)
        everything = [option for form in forms for option in self.options_of(*form)]
        return choosing.in_order(everything, reference)

    def count(self, options: list[Option], answers: np.ndarray | None = None) -> Certificate:
        """These options against the reference, on the certifying rows."""
        if answers is None:
            answers = np.array([self.exits(one, "certify").prediction[0] for one in options])
        labelled = self.run.facts("task")["labelled"]
        labels = self.run.outputs("certify").labels if labelled else None
        gates = [one.gate for one in options]
        guard = class_guard(self.run)
        return Certificate.of(gates, answers, self.expected("certify"), guard, labels)

    @cached_property
    def counts(self) -> Certificate:
        return self.count(self.options)

    def shippable(self, promise: Promise) -> list[Option]:
        """The options that keep the promise, the cheapest last."""
        return [self.options[index] for index in choosing.shippable(self.counts, promise)]


def in_int8(key: str) -> str:
    """The stem of the outputs that a contender gives in int8."""
    return f"deploy.{key}.int8"


def shipped_option(run: Run) -> Option:
    stored = run.facts("deploy")["shipped"]
    return Option(**stored | {"gate": Gate(**stored["gate"])})


def deploy_options(run: Run) -> pd.DataFrame:
    """Every option in the order of testing. `gflop` counts int8's arithmetic at its lower cost."""
    choice = Choice(run)
    counts = choice.counts
    table = pd.DataFrame(
        {"key": one.key, "arithmetic": one.arithmetic, "threshold": one.gate.threshold}
        | {"gflop": one.cost, "expected_changed": one.risk}
        for one in choice.options
    )
    table["changed"] = np.array(counts.disagreements) / counts.rows
    if counts.losses:
        table["loss"] = np.subtract(counts.losses.lost, counts.losses.gained) / counts.losses.rows
    shippable = choosing.shippable(counts, run.measured_promise)
    return table.assign(shippable=table.index.isin(shippable))


def deploy_promises(run: Run) -> pd.DataFrame:
    """What a stricter and a looser promise would ship, replayed on the reported rows."""
    choice = Choice(run)
    whole = choice.options[0].cost
    promises = {run.promise, *map(run.measured_promise.times, OTHER_PROMISES)}
    rows = []
    for promise in sorted((one for one in promises if max(filter(None, one)) < 1), key=_strictness):
        option = choice.shippable(promise)[-1]
        exits = choice.exits(option, "report")
        answers, layers = exits.prediction[0], exits.layer[0]
        own = promise == run.measured_promise
        if own:  # the file itself
            option = shipped_option(run)
            answers, layers = run.arrays("deploy")["report"]
        rows.append(
            promise._asdict()
            | {"shipped": own, "key": option.key, "arithmetic": option.arithmetic}
            | {"accuracy": np.mean(answers == exits.outputs.labels), "layers": layers.mean()}
            | {"changed": np.mean(answers != choice.expected("report"))}
            | {"cost_share": option.cost / whole}
        )
    return pd.DataFrame(rows).astype({"tolerance": float, "max_loss": float})


def _strictness(promise: Promise) -> tuple[float, str]:
    return promise.least, str(promise)


def deploy(run: Run) -> pd.DataFrame:
    """The shipped file's own answers to the reported rows, and its speed, in one row."""
    choice = Choice(run)
    option = shipped_option(run)
    answers, layers = run.arrays("deploy")["report"]
    labels = run.outputs("report").labels
    expected = choice.expected("report")
    tfidf = contenders.answered(run, choice.contenders["tfidf"]).correct[0]
    row = {"key": option.key, "arithmetic": option.arithmetic, "threshold": option.gate.threshold}
    row |= {"reference": choice.key, **scored(answers == labels), "layers": layers.mean()}
    row |= {"reference_accuracy": np.mean(expected == labels), "tfidf_accuracy": tfidf.mean()}
    row |= paired_change(answers == labels, expected == labels)
    row["changed"] = np.mean(answers != expected)
    row["mean_recall"] = contenders.by_class(run, answers).recall.mean()

    timed = timings.ratios(run, "deploy", FOLDER).set_index("workload")
    alone = run.measurement("deploy")["latencies"]
    row["seconds"] = timed.seconds[FOLDER]
    row["latency_median"], row["latency_p95"] = np.quantile(alone[FOLDER], [0.5, 0.95])
    for precision, whole in WHOLE.items():
        if whole in alone:
            for end in ("", "_low", "_high"):
                row[f"speed_{precision}{end}"] = timed[f"seconds_ratio{end}"][whole]
            row[f"latency_p95_{precision}"] = np.quantile(alone[whole], 0.95)
    if "gross_joules" in timed:
        for end in ("", "_low", "_high"):
            row[f"energy{end}"] = timed[f"gross_joules_ratio{end}"][WHOLE["float32"]]
    return pd.DataFrame([row])


def deploy_classes(run: Run) -> pd.DataFrame:
    return contenders.by_class(run, run.arrays("deploy")["report"][0])


def deploy_confusions(run: Run) -> pd.DataFrame:
    return contenders.mistakes(run, run.arrays("deploy")["report"][0])
