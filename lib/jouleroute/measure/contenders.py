"""Build notebook 06's contenders: score each on the same rows, record it, and keep it to time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jouleroute.backbones import sources
from jouleroute.backbones.forward import CPU_CHUNK_TOKENS
from jouleroute.backbones.linear import fast_precision
from jouleroute.backbones.loading import Model, load_model
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import positions
from jouleroute.measure.experiment import Experiment
from jouleroute.models import training
from jouleroute.models.adapters import Recipe, Trainee
from jouleroute.models.features import in_shards
from jouleroute.models.heads import Heads
from jouleroute.routing import certifying, saved
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.live import scorer
from jouleroute.routing.router import Router
from jouleroute.study.run import Run
from jouleroute.tables import frontier
from jouleroute.tables.contenders import Contender, counted_against_run

RIVALS = "rivals"  # the run's folder in which the benchmark finds the models with no exits
SPLITS = ("tune", "certify", "report")


class Fixed(NamedTuple):
    """A model with one head, and a few words about it. `classes` are given if in its own order."""

    about: str
    model: Model
    head: Heads
    classes: list[str] | None = None
    tunable: bool = True  # false if it may have learnt the tuning rows, which then cannot judge it


class Contenders:
    """Each `add_` method records one more contender in the run, in every precision."""

    def __init__(self, run: Run, work: Experiment):
        self.run, self.work, self.task = run, work, work.task
        # A batch that just saturates the run's model would starve a narrower rival.
        self.chunk_tokens = max(run.measurement("depths")["chunk_tokens"], CPU_CHUNK_TOKENS)
        self.by_key: dict[str, Contender] = {}
        self.experiments = [work]  # a model that one of these is on is scored from cached features
        self._fast: dict[str, Model] = {}

    def routers(self) -> dict[str, Router]:
        """By key, what answers texts."""
        return {key: one.load() for key, one in self.by_key.items() if one.load}

    def precisions(self, model: Model) -> list[Model]:
        """The model in float32 and, if this device has one, in its faster precision."""
        if not (precision := fast_precision(model.device)):
            return [model]
        if model.fingerprint not in self._fast:
            self._fast[model.fingerprint] = load_model(model.source.spec, model.device, precision)
        return [model, self._fast[model.fingerprint]]

    def score(
        self,
        name: str,
        model: Model,
        heads: Heads,
        splits: Sequence[str] = (),
        classes: list[str] | None = None,
    ) -> None:
        """Record the outputs `name.SPLIT`, by default of every split that a contender needs."""
        order = [(classes or self.task.classes).index(label) for label in self.task.classes]
        cached = next((one for one in self.experiments if one.model is model), None)
        if cached and not classes:
            for split in splits or _splits(model):
                self.run.save_outputs(f"{name}.{split}", cached.score([heads], split))
            return
        logits_of = scorer(model, heads, len(order))

        def outputs(rows: Rows) -> Outputs:
            tokens = np.array([len(row.ids) for row in model.backbone.tokenize(rows.texts)])
            logits = logits_of(rows.texts)[..., order]
            return Outputs.from_logits(logits, rows.labels, heads.layers, rows.ids, tokens)

        for split in splits or _splits(model):
            rows = self.task.splits[split]  # in shards, since logits outweigh what is kept of them
            parts = [outputs(rows.take(shard)) for shard in in_shards(range(len(rows)))]
            self.run.save_outputs(f"{name}.{split}", Outputs.concatenate(parts))

    # Adding

    def add_router(self, key: str, about: str, model: Model, heads: Heads) -> None:
        """A router that has been scored, at its gates in `frontier_tolerances`. It is saved too."""
        rows = self.run.table("frontier_tolerances").query("saved and router == @key")
        folder = "router" if key == "router" else f"router-{key}"
        gates = [*map(frontier.gate_of(self.run, key).at, rows.threshold)]
        for variant, gate, certified in zip(self.precisions(model), gates, rows.certified):
            outputs = f"{key}.{variant.arithmetic}"
            self._add(key, about, variant, heads, outputs, certified, gate, folder)
        if key == "router":
            return  # notebook 02 saved it
        guarantee = Guarantee(
            float(rows.tolerance.iloc[0]),
            frontier.certificates(self.run, key),
            dict(zip(rows.arithmetic, rows.threshold)),
            None if key == "untrained" else self.work.original,
            protect=positions(self.run.settings.protect, self.task.classes),
        )
        router = self.work.router(heads, gates[0], guarantee, model)
        certify = self.run.outputs(f"{key}.float32.certify")
        self.work.observed(router, certify).save(self.run.product(folder))

    def add_full_depth(self, key: str, router: str, model: Model, heads: Heads) -> None:
        """The model of the router with that key, in float32 and with only its top head."""
        outputs = f"{router}.float32"
        self._add(key, "full depth", model, heads.top_only(), outputs, self._matches(outputs))

    def add_fixed(self, key: str, rival: Fixed) -> None:
        taken = key in self.by_key and not self.by_key[key].outputs.startswith("rivals.")
        if taken or key.split() != [key]:
            raise JouleRouteError(
                f"A rival's key must be one word that no router has, not {key!r}."
            )
        for model in self.precisions(rival.model):
            outputs = f"rivals.{key}.{model.arithmetic}"
            self.score(outputs, model, rival.head, classes=rival.classes)
            certified = self._matches(outputs)
            self._add(key, rival.about, model, rival.head, outputs, certified, own=rival.classes)
        if not rival.tunable:
            self._record(replace(self.by_key[key], splits=SPLITS[1:]))

    def add_tfidf(self, model: Model, heads: Heads) -> None:
        """Head 0 of these heads, alone. It runs no layer, so it has only one precision."""
        self.score(outputs := "rivals.tfidf", model, alone := heads.only(0))
        self._add("tfidf", "", model, alone, outputs, self._matches(outputs))

    def save_recommended(self, key: str) -> None:
        """Save a contender that has no exits as the one to deploy."""
        counted = self._counted(self.routers()[key], self.by_key[key].outputs)
        counted.save(self.run.product(saved.RECOMMENDED))
        for other in [one for one in self.by_key.values() if one.folder == saved.RECOMMENDED]:
            self._record(replace(other, folder=None))
        self._record(replace(self.by_key[key], folder=saved.RECOMMENDED))

    def _add(
        self,
        key: str,
        about: str,
        model: Model,
        heads: Heads,
        outputs: str,
        certified: bool,
        gate: Gate = FULL_DEPTH,
        folder: str | None = None,
        own: list[str] | None = None,
    ) -> None:
        classes, name = own or self.task.classes, Path(model.source.spec.name).name
        about_rows: dict[str, Any] = {"pairs": self.work.pairs, "columns": self.task.columns}
        router = Router.from_model(
            model, heads, classes, gate, None, self.chunk_tokens, **about_rows
        )
        router.trained_on = self.work.learnt
        kind: Any = "fixed" if not folder else "cascade" if key.endswith("cascade") else "exit"
        if (precision := model.arithmetic.partition("-")[0]) != "float32":
            key, about = f"{key} {precision}", f"{about}, {precision}"
        elif not folder:
            self._counted(router, outputs).save(self.run.product(RIVALS) / key)
        operations = model.backbone.operations
        one = Contender(key, f"{name}, {about}", name, kind, model.arithmetic, operations, gate)
        if not router.depth:
            one = Contender(key, "TF-IDF", "TF-IDF", "lexical")
        one = replace(one, certified=certified, folder=folder, outputs=outputs)
        self._record(replace(one, splits=_splits(model), load=lambda: router))

    def _counted(self, rival: Router, outputs: str) -> Router:
        """`rival` with its counts against the run's reference, which its audits then use too."""
        settings, counts = self.run.settings, counted_against_run(self.run, outputs)
        # A rival may have the classes in an order of its own.
        protected = {
            str(rival.classes.index(self.task.classes[int(index)])): within
            for index, within in counts.protected.items()
        }
        terms = Guarantee(
            settings.tolerance,
            {"float32": replace(counts, protected=protected)},
            original=self.work.original,
            protect=positions(settings.protect, rival.classes),
        )
        counted = certifying.stand_in(rival, self.routers()["router"], terms)
        top = self.run.outputs(f"{outputs}.certify").only(slice(-1, None))
        return self.work.observed(counted, top)

    def _record(self, contender: Contender) -> None:
        self.by_key[contender.key] = contender
        described = [one.to_json() for one in self.by_key.values()]
        self.run.save_facts("frontier", self.run.facts("frontier") | {"contenders": described})

    def _matches(self, outputs: str) -> bool:
        """Whether a top head's answers are certified to match the run's reference."""
        return bool(counted_against_run(self.run, outputs).passing(self.run.settings.tolerance))

    # Models to add

    def shipped(self, spec: sources.ModelSpec) -> tuple[Model, Heads]:
        """An adapter that was trained to exit, and its heads."""
        model = load_model(spec, self.work.model.device)
        if not model.source.adapter:
            raise JouleRouteError(f"{spec.name} is not an adapter that was trained to exit.")
        heads = Heads.shipped_with(model.source.adapter)
        if (count := heads.weight.shape[1]) != len(self.task.classes):
            raise JouleRouteError(
                f"{model.source.adapter.name} has {count} classes, and this task has "
                f"{len(self.task.classes)}."
            )
        return model, heads

    def trained_cuts(self, whole: Model, folder: Path, refit: bool) -> Iterator[tuple[int, Fixed]]:
        """By depth, the cuts of a backbone that were trained with the adapter in `folder`."""
        cuts = {int(cut.name.removeprefix("cut-")): cut for cut in folder.glob("cut-*")}
        for depth, cut in sorted(cuts.items()):
            model = load_model(replace(whole.source.spec, adapter=str(cut)), whole.device)
            head = Heads.shipped_with(cut)
            head = self._refitted(model, head) if refit else head
            yield depth, Fixed(f"trained, {cut_to(depth)}", model, head)

    def as_rival(self, model: Model) -> Fixed:
        """A classifier of these classes answers as it is. Any other model is trained like ours."""
        run, depth, own = self.run, model.backbone.depth, model.source.classes or []
        ours = {label.casefold(): label for label in self.task.classes}
        # A benchmark's tuning rows are from its training set, which its classifiers have learnt.
        benchmark = run.settings.task != "own"
        if sorted(map(str.casefold, own)) == sorted(ours) and len(own) == len(self.task.classes):
            classes = [ours[label.casefold()] for label in own]
            return Fixed("as it is", model, Heads.none(depth), classes, not benchmark)
        if benchmark and len(own) == len(ours):  # a benchmark has one order
            return Fixed("as it is", model, Heads.none(depth), tunable=False)
        if run.settings.train and model.source.config["model_type"] in sources.ENCODERS:
            model, head = train_alone(run, model.source.spec, depth, run.product("trained-rival"))
            return Fixed("trained", model, self._refitted(model, head))
        head = self.work.on(model, ["train", "tune"]).fit_one(depth)
        return Fixed("with a new head", model, head)

    def _refitted(self, model: Model, heads: Heads) -> Heads:
        """A trained rival's head, fitted afresh where the router's are run to convergence."""
        if not self.work.converged:
            return heads
        (depth,) = heads.layers
        self.experiments.append(experiment := self.work.on(model, ["train", "tune"], depth))
        return experiment.fit_one(depth)


def train_alone(
    run: Run, spec: sources.ModelSpec, depth: int, folder: Path, keep: bool = False
) -> tuple[Model, Heads]:
    """Train `depth` layers and one head into `folder`, on the router's rows for as many steps.

    To `keep` the last checkpoint lets a later call skip the training.
    """
    work, recipe = Experiment.untrained(run), Recipe(**run.facts("training")["recipe"])
    trainee = Trainee(spec, work.task.classes, replace(recipe, cut=depth), work.model.device)
    trainee.fit(*work.targets_and_loss(), folder if keep else training.checkpoints())
    trainee.save(folder, with_heads=False)
    if not keep:
        training.discard(trainee.checkpoints)
    return trainee.load_saved(folder), trainee.exit_heads()


def _splits(model: Model) -> Sequence[str]:
    """Nothing is chosen in a lower precision, so it needs no tuning rows."""
    return SPLITS if model.arithmetic == "float32" else SPLITS[1:]


def cut_to(depth: int) -> str:
    return f"cut to {depth} layer{'s' * (depth > 1)}"
