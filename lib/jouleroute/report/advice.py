"""What to ship, in words: for the first page of a user's report, and for the end of every run."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jouleroute.backbones.sources import USUAL_MAX_TOKENS
from jouleroute.data.unlabelled import more_texts
from jouleroute.exits import stats
from jouleroute.exits.gates import replay
from jouleroute.exits.selection import rows_needed
from jouleroute.fitting.readable import cut_warning
from jouleroute.report import display as show
from jouleroute.report import findings
from jouleroute.report.remedies import measurement_flags
from jouleroute.report.verdicts import Estimate
from jouleroute.study.run import Run
from jouleroute.tables import UpToDateRun, contenders, deploy, exits

NOTABLE_SHARE = 0.01  # of tokens that are unknown


class Advice:
    """Everything here is about `deploy/` or, in a run that has made none, about `router/`.

    `quote` makes a user's words safe for where the sentences go, and `figure` marks a measured one.
    """

    def __init__(
        self, run: Run, quote: Callable[[Any], str] = str, figure: Callable[[str], str] = str
    ):
        self.run = run
        self.quote = quote
        self.figure = figure
        self.task = run.facts("task")
        self.counts = exits.certificate(run)
        self.labels = run.outputs("report").labels
        self.row = run.table("deploy").iloc[0] if run.done("06b") else None
        if self.row is not None:
            self.folder = deploy.FOLDER
            self.promise = run.measured_promise
            self.answers, layers = run.arrays("deploy")["report"]
        else:
            self.folder = "router"
            self.promise = run.promise
            gate = exits.gate(run, run.table("certified").threshold[0])
            replayed = replay(run.outputs("report").seed(0), gate)
            self.answers, layers = replayed.prediction[0], replayed.layer[0]
        correct = self.answers == self.labels
        self.accuracy = Estimate(correct.mean(), *stats.wilson(correct.sum(), len(correct)))
        self.layers = layers.mean()
        self.classes = contenders.by_class(run, self.answers).dropna(subset="recall")
        self.commonest = quote(self.task["classes"][np.bincount(self.labels).argmax()])
        balanced = bool(run.settings.class_weight)
        self.useful = stats.beats_majority(self.answers, self.labels, balanced)

    def verdict(self, place: Path) -> tuple[str, str]:
        """A first sentence, and the rest. `place` is the way to the run's folder."""
        share = self.figure(self.accuracy.bare)
        texts = f"{len(self.labels):,} held-out texts"
        score = f"is {share} accurate on {texts}"
        if not self.task["labelled"]:
            score = f"agrees with your model on {share} of {texts}"
        if not self.useful:
            usual = self.figure(show.percent(exits.majority(self.run)))
            return "Ship nothing yet.", (
                f'The model {score}, and always answering "{self.commonest}" scores {usual}. '
                "It is not shown to do better. Check the columns and the labels, or add rows."
            )
        folder = self.quote(place / self.folder) if place.parts else f"the folder {self.folder}"
        if self.row is None:
            first = f"This run made no deploy folder, so it describes {folder}."
            return first, f"It {score}. {self.certificate()}"
        times = self.figure(show.number(self.row.speed_float32, 1))
        claims = [f"It {score}", *self._against_tfidf()]
        claims += [] if self.is_reference else [f"{times} times as fast as the whole model"]
        listed = ", ".join(claims[:-1]) + ", and " * (len(claims) > 1) + claims[-1]
        return f"Ship {folder}.", f"{listed}. {self.certificate()}"

    @property
    def is_reference(self) -> bool:
        """Whether it is the very model that the promise is counted against."""
        if self.row is None:
            return not (self.run.table("certified").threshold[0] or exits.distilled(self.run))
        whole = self.row.key == self.row.reference and not self.row.threshold
        return whole and self.row.arithmetic == "float32"

    def _against_tfidf(self) -> list[str]:
        assert self.row is not None
        if not self.task["labelled"] or self.row.key == "tfidf":
            return []
        points = round(100 * (self.row.accuracy - self.row.tfidf_accuracy))
        side = "above" if points > 0 else "below"
        gap = f"{abs(points)} point{'s' * (abs(points) > 1)} {side}" if points else "level with"
        return [f"{gap} TF-IDF"]

    def certificate(self) -> str:
        """The promise that it keeps or, if it is the reference, why nothing cheaper does."""
        if self.row is None and not (self.is_reference or self.counts.passing(*self.promise)):
            return f"It is not certified for {self.promise}. Run notebook 06b for one that is."
        if not self.is_reference:
            link = "from" if self.promise.tolerance else "against"
            said = f"With 95% confidence {self.promise.in_words()} {link} {self._whole()}."
            for name in self.run.settings.protect or ():
                share = show.share(self.promise.least)
                said += f' At most {share} of the answers "{self.quote(name)}" change.'
            return said
        short = self.counts.shortfall(self.promise, self.task["classes"])
        if not short:
            return (
                "It is the whole model, since nothing cheaper could be shown to keep "
                f"{self.promise}. More texts, or a looser promise, may change that."
            )
        needed = rows_needed(self.promise.least)
        more = more_texts(needed, self.counts.rows, self.run.settings.shares[2])
        remedy = more if self.counts.rows < needed else "Add texts of that class, labelled or not."
        return f"It runs every layer, since {self.quote(short)}. {remedy}"

    def _whole(self) -> str:
        if self.task["own_classifier"] and (self.row is not None or not self.task["labelled"]):
            return "your own classifier"
        return "the whole model" if self.row is None else "that model"

    def what(self) -> str:
        """What is in `deploy/`, and what the whole model is."""
        assert self.row is not None
        row, everyone = self.row, contenders.of(self.run)
        one = everyone[row.key]
        if one.kind == "lexical":
            return "TF-IDF alone: word counts and logistic regression, with no transformer"
        model = self._model(row.key)
        if one.kind == "cascade" and row.threshold:
            model = f"word counts where those are sure, and otherwise {model}"
        elif one.gated and row.threshold:
            model = f"{model}, with early exits"
        elif one.cut:
            model = f"the first {one.cut} layer{'s' * (one.cut > 1)} of {model}"
        return f"{model}, in {row.arithmetic.partition('-')[0]}"

    def reference(self) -> str:
        assert self.row is not None
        words = " and adding word counts" * self.run.facts("deploy")["reference_counts_words"]
        return f"{self._model(self.row.reference)}, running every layer in float32{words}"

    def _model(self, key: str) -> str:
        name = self.quote(contenders.of(self.run)[key].model)
        as_it_came = key in ("untrained", "embeddings", "rival") or not self.run.settings.train
        if key in ("router", "cascade") and not exits.trained(self.run):
            as_it_came = True
        return name if as_it_came else f"{name} as we trained it"

    def worst_class(self) -> str:
        worst = self.classes.loc[self.classes.recall.idxmin()]
        found = round(worst.recall * worst.rows)
        return f'{found:,} of {worst.rows:,} texts of "{self.quote(worst.label)}"'

    def warnings(self) -> list[str]:
        """Only what calls for an action."""
        said = [self.quote(message) for message in self.task.get("warnings", [])]
        # Those checks are of `router/` in PyTorch, and do not bear on the shipped file's figures.
        checks = measurement_flags(self.run) if self.row is None else []
        return [*said, *self._about_results(), *self._about_reading(), *checks]

    def _about_results(self) -> Iterator[str]:
        run = self.run
        kept = findings.deploy_keeps_promise(run)
        if kept and kept.verdict == "no":
            yield (
                "On the held-out texts it loses more than was promised. If they come from another "
                "file than the rest, join the two. Otherwise, try another `-p split_seed`."
            )
        missed = self.classes.query("recall == 0 and rows >= 3")
        if len(missed) and self.useful:
            others = f", nor {len(missed) - 1} more" * (len(missed) > 1)
            yield (
                f'It never finds the class "{self.quote(missed.label.iloc[0])}"{others}. '
                "Add rows of such classes, or try "
                "`-p class_weight balanced`."
            )
        if run.settings.train and not exits.trained(run):
            yield (
                "The trained model was too unlike yours to certify, so the router is on your "
                "model as it came. More texts or a looser promise would help."
            )
        models = run.manifest["models"]
        for role in ("encoder", "rival"):
            classifier = role == "encoder" and self.task["own_classifier"]  # if it is not recorded
            if models.get(role, {}).get("fine_tuned_elsewhere", classifier):
                yield (
                    f"{self.quote(models[role]['name'])} was fine-tuned elsewhere. If it was "
                    "trained on any of these rows, its figures here are too good, and the "
                    "certificate may not hold on new texts. Give it rows that it has not seen."
                )

    def _about_reading(self) -> Iterator[str]:
        task = self.task
        cut = sum(task["truncated"].values()) / sum(task["rows"].values())
        limit = task.get("max_tokens") or self.run.settings.max_tokens or USUAL_MAX_TOKENS
        if too_long := cut_warning(cut, limit, task.get("most_tokens", max(limit, 512))):
            yield too_long
        if (unknown := task.get("unknown_share") or 0) >= NOTABLE_SHARE:
            yield (
                f"The model does not know {show.percent(unknown)} of the tokens. If they matter, "
                "name another --model."
            )

    def commands(self, place: Path) -> list[str]:
        """What to type next, where `place` is the way to the run's folder."""
        if not (self.useful and (self.run.folder / self.folder).is_dir()):
            return []
        return [_example(self.run, place / self.folder)]


def _example(run: Run, router: Path) -> str:
    """A command that routes one invented row."""
    route = f"jouleroute route {shlex.quote(str(router))}"
    if run.facts("task")["notes"].get("pair_column"):
        row = '{"text": "One text", "pair": "and another"}'
        return f"echo '{row}' | {route} --text-column text --pair-column pair"
    return f"echo 'A text to classify' | {route}"


def closing_words(run: Run) -> str:
    """The verdict, the warnings and the next command, as plain text."""
    if not run.done("02"):
        return "No verdict yet: it takes notebook 02."
    run = UpToDateRun(run.folder)
    check = f"jouleroute verify {shlex.quote(str(run.folder))}"
    if run.settings.own_data:
        advice = Advice(run)
        lines = [" ".join(advice.verdict(run.folder)), *filter(None, [run.manifest["reason"]])]
        warned = advice.warnings()
        preview = f"jouleroute preview {shlex.quote(str(run.settings.data))}"
        commands = advice.commands(run.folder) or [check if advice.useful else preview]
    else:
        saved = run.table("certified").iloc[0]
        task = run.facts("task")
        depth = task["depth"]
        lines = [
            f"Verdict: early exit skips {show.percent(1 - saved.layers / depth)} of the layers.",
            f"On {task['rows']['report']:,} reported texts, the router scores "
            f"{show.percent(saved.accuracy)} at {saved.layers:.1f} of {depth} layers. Always "
            f"giving the commonest class scores {show.percent(exits.majority(run))}.",
        ]
        warned = measurement_flags(run)
        router = run.folder / "router"
        commands = [_example(run, router) if router.is_dir() else check]
    lines += [f"Warning: {warning}" for warning in warned]
    return "\n".join([*lines, "Next:", *(f"  {command}" for command in commands)])
