"""What to ship, in words: for the first page of a user's report, and for the end of every run."""

import shlex
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jouleroute.backbones.sources import USUAL_MAX_TOKENS
from jouleroute.exits import stats
from jouleroute.exits.gates import replay
from jouleroute.exits.selection import Certificate
from jouleroute.fitting.readable import cut_warning
from jouleroute.report import display as show
from jouleroute.report import findings
from jouleroute.report.comparisons import Comparison
from jouleroute.report.verdicts import Estimate
from jouleroute.study.run import Run
from jouleroute.tables import (
    UpToDateRun,
    comparisons,
    contenders,
    costs,
    exits,
    frontier,
    recommending,
)

NAMED_CLASSES = 4  # in one sentence
ROUTERS = ("untrained", "router")  # whose being passed over needs a reason, the safest first
NOTABLE_SHARE = 0.01  # of tokens that are unknown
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


class Advice:
    """Everything here is about one model, `key`: the recommended one or, failing that, the router.

    `quote` makes a user's words safe for where the sentences go.
    """

    def __init__(self, run: Run, quote: Callable[[Any], str] = str):
        self.run, self.quote, self.task = run, quote, run.facts("task")
        self.contenders = contenders.of(run) if run.done("06") else {}
        self.compared = bool(self.contenders and run.facts("frontier")["choice"])
        if self.compared:
            self.choices = run.table("recommendation").set_index("key")
            self.recommends = self.choices.recommended.any()
            self.key = str(self.choices.recommended.idxmax()) if self.recommends else "router"
            chosen = self.contenders[self.key]
            self.exits = contenders.answered(run, chosen)
            self.gated, self.folder = chosen.gated, chosen.folder
        else:
            self.key, self.gated, self.folder = "router", True, "router"
            gate = exits.gate(run, run.table("certified").threshold[0])
            self.exits = replay(run.outputs("report").seed(0), gate)
            held = replay(run.outputs("certify").seed(0), gate)
            answers, balanced = held.prediction[0], bool(run.settings.class_weight)
            self.recommends = held.outputs.labels.min() < 0 or recommending.beats_majority(
                answers, held.outputs.labels, balanced
            )
        correct, labels = self.exits.correct[0], self.exits.outputs.labels
        self.accuracy = Estimate(correct.mean(), *stats.wilson(correct.sum(), len(correct)))
        self.layers, self.majority = self.exits.layer.mean(), exits.majority(run)
        self.commonest = quote(self.task["classes"][np.bincount(labels).argmax()])
        self.recall = {int(one): correct[labels == one].mean() for one in np.unique(labels)}
        self.better = next(self._better_on_reported_rows(), None)

    def name(self, key: str) -> str:
        plain = {"router": "the trained router" if exits.trained(self.run) else "the router"}
        plain["untrained"] = "the untrained router"
        return plain.get(key) or self.quote(self.contenders[key].name)

    def verdict(self) -> tuple[str, str]:
        """A few words, and the reason for them."""
        name, counts = self.name(self.key), self._counts()
        if not self.recommends:
            return "ship nothing yet", (
                f'No model is shown to do better than always answering "{self.commonest}". Check '
                "the columns and the labels, or add rows."
            )
        if self.better:
            return "not settled", (
                f"We chose {name}, but the reported texts show it to be worse than "
                f"{self.name(self.better)}. Add rows before you ship either."
            )
        if not self.gated or self.layers < self.task["depth"]:
            return f"use {name}", self._reason()
        short = counts.shortfall(self.run.settings.tolerance, self.task["classes"])
        cause = (
            "There are too few rows to certify an early exit."
            if short
            else "No early exit was safe."
        )
        return f"use {name}, which runs at full depth", f"{cause} {self._reason()}"

    def _reason(self) -> str:
        """Only what the recorded steps bear out, since a reader may have changed the rule."""
        if not self.compared:
            if self.contenders:
                return "This run recorded no choice among its rivals; `--evidence` makes one."
            return "It has not been set against simpler rivals."
        row, choices = self.choices.loc[self.key], self.choices
        if not row.default:
            default = self.name(self.run.facts("frontier")["choice"]["default"])
            if not (row.as_good and row.cheaper):
                return f"The rule in notebook 06 prefers it to {default}."
            grounds = (
                "is certified against your model"
                if not self.task["labelled"]
                else "is shown to be as good, in accuracy and in mean recall over the classes"
            )
            return f"It does less work than {default}, and {grounds}."
        reasons, safer = [], takewhile(lambda key: key != self.key, ROUTERS)
        for key in (key for key in safer if key in choices.index):
            name = self.name(key).capitalize()
            if (better := choices.worse_than[key]) in self.contenders:
                reasons.append(f"{name} is shown to be worse than {self.name(better)}.")
            elif not choices.beats_majority[key]:
                reasons.append(f"{name} is no better than the commonest class.")
        if self.key == "untrained":
            gain = Estimate.of(choices.loc["router"], "recall_change", show.points)
            reasons.append(
                f"Training can hurt, and is not shown to pay here: it changes mean recall by "
                f"{gain} points on the rows that choose. The trained router is saved too."
            )
        if not (choices.as_good & choices.cheaper).any():
            reasons.append("No cheaper model is shown to be as good.")
        return " ".join(reasons) or "It is the default of the rule in notebook 06."

    def _better_on_reported_rows(self) -> Iterator[str]:
        if not (self.contenders and self.task["labelled"]):
            return
        ours, labels = self.exits.prediction[0], self.exits.outputs.labels
        scores = self.choices if self.compared else recommending.scores(self.run)
        for key in scores.query("allowed").sort_values("accuracy", ascending=False).index:
            theirs = contenders.answered(self.run, self.contenders[key]).prediction[0]
            if recommending.Change.of(ours, theirs, labels).worse(self.run.measured_with.tolerance):
                yield key

    def _counts(self) -> Certificate:
        if self.key == "router":
            return exits.certificate(self.run)
        if self.gated:
            return frontier.certificates(self.run, self.key)["float32"]
        return contenders.counted_against_run(self.run, self.contenders[self.key].outputs)

    def certificate(self) -> str:
        run, counts = self.run, self._counts()
        tolerance = self._tolerance()
        if exits.distilled(run) or (self.task["own_classifier"] and not self._on_trained()):
            against = "your original model's"
        elif self._on_trained():
            against = "the trained model's at full depth"
        else:
            against = "those of its own full depth" if self.gated else "the router's at full depth"
        if counts.passing(tolerance):
            protected = ", ".join(
                f'"{self.quote(self.task["classes"][int(i)])}"' for i in counts.protected
            )
            within = f" That holds within {protected} too." if protected else ""
            return (
                f"With 95% confidence, at most {show.share(tolerance)} of its answers on texts "
                f"like these differ from {against}.{within}"
            )
        if self.gated and (short := counts.shortfall(tolerance, self.task["classes"])):
            return f"None is needed at full depth. To exit early, {self.quote(short)}."
        return (
            f"It has none. Of {counts.rows:,} certifying texts, {counts.disagreements[0]:,} got "
            f"answers that differ from {against}, which does not certify {show.share(tolerance)}."
        )

    def _tolerance(self) -> float:
        if self.key == "best":
            return frontier.tolerance(self.run)
        return (self.run.measured_with if self.compared else self.run.settings).tolerance

    def _on_trained(self) -> bool:
        return exits.trained(self.run) and self.key != "untrained"

    def saving(self) -> tuple[Estimate, str] | None:
        """What it saves of the cost of the run's model at full depth, and in which unit."""
        if self.key == "router":
            found = findings.saves_time(self.run)
            return (found.figure, "seconds") if found else None
        pair = Comparison.of(comparisons.of_notebook(self.run), self.key, "full")
        return pair.speed.through(lambda times: 1 - 1 / times, show.percent), pair.unit

    def worst_class(self) -> str:
        worst = min(self.recall, key=self.recall.__getitem__)
        rows = (self.exits.outputs.labels == worst).sum()
        name = self.quote(self.task["classes"][worst])
        return f'{round(self.recall[worst] * rows):,} of {rows:,} texts of "{name}"'

    def int8(self) -> Any:
        """Its row in int8, if that was measured as an export runs."""
        key = f"{self.key} int8"
        measured = key in self.contenders and self.run.facts("frontier")["int8_as_exported"]
        return self.run.table("rivals").set_index("key").loc[key] if measured else None

    def abstaining(self) -> Any:
        """Its row for the strictest error bound that was certified, if there is one."""
        if not self.run.holds("results/abstention.csv"):
            return None
        return next(self.run.table("abstention").query("key == @self.key").itertuples(), None)

    def warnings(self) -> list[str]:
        run, task = self.run, self.task
        found = [self.quote(message) for message in task.get("warnings", [])]
        scarce, needed = recommending.scarce_classes(run) if self.contenders else ({}, 0)
        if scarce:
            named = [f'"{self.quote(name)}" has {rows}' for name, rows in scarce.items()]
            more = len(named) > NAMED_CLASSES
            found.append(
                f"Too few rows to tell on {len(named)} of the {len(task['classes'])} classes: it "
                f"takes {needed} row{'s' * (needed > 1)} of a class, among those that choose, to "
                f"show that two models are as good on it, and {', '.join(named[:NAMED_CLASSES])}"
                f"{', among others' * more}. Do not choose on accuracy, "
                "which can hide the loss of a whole rare class."
            )
        if run.settings.train and not exits.trained(run):
            found.append(
                "The trained model could not be certified against yours, so the router is on your "
                "model as it came."
            )
        models = run.manifest["models"]
        for role in ("encoder", "rival"):
            classifier = role == "encoder" and task["own_classifier"]  # where it was not recorded
            if models.get(role, {}).get("fine_tuned_elsewhere", classifier):
                found.append(
                    f"{self.quote(models[role]['name'])} was fine-tuned elsewhere. If it was "
                    "trained on any of these rows, its figures here are too good, and the "
                    "certificate may not hold on new texts. Give it rows that it has not seen."
                )
        cut = sum(task["truncated"].values()) / sum(task["rows"].values())
        limit = task.get("max_tokens") or run.settings.max_tokens or USUAL_MAX_TOKENS
        if too_long := cut_warning(cut, limit, task.get("most_tokens", max(limit, 512))):
            found.append(too_long)
        if (unknown := task.get("unknown_share") or 0) >= NOTABLE_SHARE:
            found.append(f"The model does not know {show.percent(unknown)} of the tokens.")
        return found + measurement_flags(run)

    def commands(self, place: Path) -> list[str]:
        """What to type next, where `place` is the way to the run's folder."""
        if not (self.recommends and self.folder and (self.run.folder / self.folder).is_dir()):
            return []
        folder, int8 = shlex.quote(str(place / self.folder)), self.int8()
        precision = " --precision int8" * bool(int8 is not None and int8.certified)
        export = [] if self.better else [f"jouleroute export {folder} served{precision}"]
        return [_example(self.run, folder), *export]

    def milliseconds(self) -> float | None:
        """Its measured time for a text, in float32 and in batches."""
        if self.contenders:
            return 1000 * self.run.table("rivals").set_index("key").seconds[self.key]
        return None


def _example(run: Run, router: str) -> str:
    """A command that routes one invented row."""
    if run.facts("task")["notes"].get("pair_column"):
        row = '{"text": "One text", "pair": "and another"}'
        return f"echo '{row}' | jouleroute route {router} --text-column text --pair-column pair"
    return f"echo 'A text to classify' | jouleroute route {router}"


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


def closing_words(run: Run) -> str:
    """The verdict, the warnings and the next command, as plain text."""
    if not run.done("02"):
        return "No verdict yet: it takes notebook 02."
    run = UpToDateRun(run.folder)
    advice, depth = Advice(run), run.facts("task")["depth"]
    if run.settings.own_data:
        lines = ["Verdict: {}. {}".format(*advice.verdict())]
        lines += filter(None, [run.manifest["reason"]])
        warned, commands = advice.warnings(), advice.commands(run.folder)
        subject = advice.name(advice.key)
        figures = advice.accuracy, advice.layers
    else:  # a replication is about its own router, whatever notebook 06 would ship
        saved, subject = run.table("certified").iloc[0], "the router"
        lines = [
            f"Verdict: early exit skips {show.percent(1 - saved.layers / depth)} of the layers."
        ]
        warned, folder = measurement_flags(run), run.folder / "router"
        commands = [_example(run, shlex.quote(str(folder)))] * folder.is_dir()
        figures = Estimate(saved.accuracy), saved.layers
    lines.append(
        f"On {len(advice.exits.outputs.ids):,} reported texts, {subject} scores {figures[0]} at "
        f"{figures[1]:.1f} of {depth} layers. Always giving the commonest class scores "
        f"{show.percent(advice.majority)}."
    )
    if run.settings.own_data and advice.recommends:
        lines.append(f"Its worst class: it finds {advice.worst_class()}.")
        lines.append(f"Certificate: {advice.certificate()}")
    lines += [f"Warning: {warning}" for warning in warned]
    if not commands:
        data = None if advice.recommends else run.settings.data
        commands = [
            f"jouleroute {'preview' if data else 'verify'} {shlex.quote(str(data or run.folder))}"
        ]
    return "\n".join([*lines, "Next:", *(f"  {command}" for command in commands)])
