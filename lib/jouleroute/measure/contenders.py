"""Build notebook 06's contenders: score each on the same rows, record it, and keep it to time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jouleroute.backbones import sources
from jouleroute.backbones.forward import CPU_CHUNK_TOKENS
from jouleroute.backbones.linear import fast_precision
from jouleroute.backbones.loading import Model, load_model
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import positions
from jouleroute.fitting import steps, training
from jouleroute.fitting.experiment import Experiment
from jouleroute.measure import experiments
from jouleroute.models.adapters import Recipe
from jouleroute.models.features import in_shards
from jouleroute.models.heads import Heads
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing import certifying
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.live import scorer
from jouleroute.routing.router import Router
from jouleroute.study.run import Run
from jouleroute.tables import frontier
from jouleroute.tables.contenders import Contender, Kind, counted_against_run

RIVALS = "rivals"  # the run's folder in which its rivals are saved
HELD_OUT = ("certify", "report")


class Fixed(NamedTuple):
    """A model with one head, and a few words about it. `classes` are given if in its own order."""

    about: str
    model: Model
    head: Heads
    classes: list[str] | None = None
    cut: int | None = None  # the layers that it keeps, if its backbone was cut short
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
        """The model in float32 and, in a study, in the faster precision that this device has."""
        precision = fast_precision(model.device)
        if not precision or self.run.settings.own_data:  # whose int8 is notebook 06b's business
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
        splits = splits or self._splits(model)
        if cached and not classes:
            for split in splits:
                self.run.save_outputs(f"{name}.{split}", cached.score([heads], split))
            return
        outputs = outputs_of(model, heads, order)
        for split in splits:
            self.run.save_outputs(f"{name}.{split}", outputs(self.task.splits[split]))

    def _splits(self, model: Model) -> list[str]:
        """Nothing is chosen in a study's lower precision, so that needs no tuning rows."""
        tuning = self.work.held("tune", "shape") if model.arithmetic == "float32" else []
        return [*tuning, *HELD_OUT]

    def _folder(self, key: str) -> str:
        """A study's routers stand side by side. A user has one to ship, and the rest are rivals."""
        if key == "router":
            return key
        return f"{RIVALS}/{key}" if self.run.settings.own_data else f"router-{key}"

    # Adding

    def score_router(self, key: str, model: Model, heads: Heads) -> None:
        """Record a router's outputs in each precision, so that each can be certified."""
        for variant in self.precisions(model):
            self.score(f"{key}.{variant.arithmetic}", variant, heads)

    def save_router(self, key: str, model: Model, heads: Heads) -> None:
        """Save a router that has been scored, with its certificate for each precision."""
        rows = frontier.certified(self.run, key).query("saved")
        guarantee = Guarantee(
            None,
            frontier.certificates(self.run, key),
            dict(zip(rows.arithmetic, rows.threshold)),
            None if key == "untrained" else self.work.original,
            protect=positions(self.run.settings.protect, self.task.classes),
        ).promising(frontier.promise_of(self.run, key))
        gate = frontier.gate_of(self.run, key).at(rows.threshold.iloc[0])
        router = steps.as_router(self.work, heads, gate, guarantee, model)
        outputs = self.run.outputs(f"{key}.float32.certify")
        product, _, inside = self._folder(key).partition("/")
        steps.observed(self.work, router, outputs).save(self.run.product(product) / inside)

    def add_router(self, key: str, kind: Kind, about: str, model: Model, heads: Heads) -> None:
        """A router that has been scored and saved, at its certified threshold in each precision."""
        rows = frontier.certified(self.run, key).query("saved")
        for variant, row in zip(self.precisions(model), rows.itertuples()):
            one = self._described(key, kind, about, variant, f"{key}.{variant.arithmetic}")
            gate = frontier.gate_of(self.run, key).at(row.threshold)
            folder = self._folder(key)
            self._add(
                replace(one, gate=gate, certified=row.certified, folder=folder), variant, heads
            )

    def add_full_depth(self, key: str, router: str, model: Model, heads: Heads) -> None:
        """The model of the router with that key, in float32 and with no exits."""
        one = self._described(key, "fixed", "full depth", model, f"{router}.float32")
        self._add(one, model, heads.without_exits())

    def add_fixed(self, key: str, rival: Fixed) -> None:
        taken = key in self.by_key and not self.by_key[key].outputs.startswith("rivals.")
        if taken or key.split() != [key]:
            raise JouleRouteError(
                f"A rival's key must be one word that no router has, not {key!r}."
            )
        for model in self.precisions(rival.model):
            outputs = f"rivals.{key}.{model.arithmetic}"
            self.score(outputs, model, rival.head, classes=rival.classes)
            one = self._described(key, "fixed", rival.about, model, outputs)
            splits = one.splits if rival.tunable else HELD_OUT
            self._add(replace(one, splits=splits, cut=rival.cut), model, rival.head, rival.classes)

    def add_tfidf(self, model: Model, heads: Heads) -> None:
        """Head 0 of these heads, alone. It runs no layer, so it has only one precision."""
        one = Contender("tfidf", "TF-IDF", "TF-IDF", "lexical", outputs="rivals.tfidf")
        self.score(one.outputs, model, heads.only(0))
        self._add(replace(one, splits=self._splits(model)), model, heads.only(0))

    def _described(self, key: str, kind: Kind, about: str, model: Model, outputs: str) -> Contender:
        name = Path(model.source.spec.name).name
        one = Contender(key, f"{name}, {about}", name, kind, model.arithmetic)
        if one.precision != "float32":
            one = replace(one, key=f"{key} {one.precision}", name=f"{one.name}, {one.precision}")
        operations = model.backbone.operations
        return replace(one, operations=operations, outputs=outputs, splits=self._splits(model))

    def _add(
        self, one: Contender, model: Model, heads: Heads, classes: list[str] | None = None
    ) -> None:
        """Keep it to be timed. One with no gate is counted against the run's model, and saved."""
        about = (self.chunk_tokens, self.work.pairs, self.task.columns)
        classes = classes or self.task.classes
        router = Router.from_model(model, heads, classes, one.gate, None, *about)
        router.trained_on = self.work.learnt | TrainedOn.model(model.source)
        if not one.gated:
            counts = counted_against_run(self.run, one.outputs)
            one = replace(one, certified=bool(counts.passing(*self.run.promise)))
            if one.precision == "float32":
                self._counted(router, one.outputs).save(self.run.product(RIVALS) / one.key)
        self._record(replace(one, load=lambda: router))

    def _counted(self, rival: Router, outputs: str) -> Router:
        """`rival` with its counts against the run's reference, which its audits then use too."""
        settings, counts = self.run.settings, counted_against_run(self.run, outputs)
        # A rival may have the classes in an order of its own.
        protected = {
            str(rival.classes.index(self.task.classes[int(index)])): within
            for index, within in counts.protected.items()
        }
        terms = Guarantee(
            None,
            {"float32": replace(counts, protected=protected)},
            original=self.work.original,
            protect=positions(settings.protect, rival.classes),
        ).promising(self.run.promise)
        counted = certifying.stand_in(rival, self.routers()["router"], terms)
        top = self.run.outputs(f"{outputs}.certify").only(slice(-1, None))
        return steps.observed(self.work, counted, top)

    def _record(self, contender: Contender) -> None:
        self.by_key[contender.key] = contender
        described = [one.to_json() for one in self.by_key.values()]
        self.run.save_facts("frontier", self.run.facts("frontier") | {"contenders": described})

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
            yield depth, Fixed(f"trained, {cut_to(depth)}", model, head, cut=depth)

    def as_rival(self, model: Model) -> Fixed:
        """A classifier of these classes answers as it is. Any other model is trained like ours."""
        run, depth, own = self.run, model.backbone.depth, model.source.classes or []
        ours = {label.casefold(): label for label in self.task.classes}
        # A benchmark's tuning rows are from its training set, which its classifiers have learnt.
        benchmark = not run.settings.own_data
        if sorted(map(str.casefold, own)) == sorted(ours) and len(own) == len(self.task.classes):
            classes = [ours[label.casefold()] for label in own]
            return Fixed("as it is", model, Heads.none(depth), classes, tunable=not benchmark)
        if benchmark and len(own) == len(ours):  # a benchmark has one order
            return Fixed("as it is", model, Heads.none(depth), tunable=False)
        if run.settings.train and model.source.config["model_type"] in sources.ENCODERS:
            model, head = train_alone(run, model.source.spec, depth, run.product("trained-rival"))
            return Fixed("trained", model, self._refitted(model, head))
        head = self.work.on(model, ["train", "tune"]).fit_one(depth)
        return Fixed("with a new head", model, head)

    def _refitted(self, model: Model, heads: Heads) -> Heads:
        """A trained rival's head, fitted afresh where the router's are run to convergence."""
        if self.work.recipe.schedule:
            return heads
        (depth,) = heads.layers
        self.experiments.append(experiment := self.work.on(model, ["train", "tune"], depth))
        return experiment.fit_one(depth)


def train_alone(
    run: Run, spec: sources.ModelSpec, depth: int, folder: Path, keep: bool = False
) -> tuple[Model, Heads]:
    """Train `depth` layers and one head into `folder`, on the router's rows for as many steps."""
    recipe = replace(Recipe(**run.facts("training")["recipe"]), cut=depth)
    return training.train(experiments.untrained(run), spec, recipe, folder, keep)


def outputs_of(model: Model, heads: Heads, order: list[int]) -> Callable[[Rows], Outputs]:
    """A function that runs the heads on rows, with no cache. `order` picks each class's logit."""
    logits_of = scorer(model, heads, len(order))

    def on_shard(rows: Rows) -> Outputs:
        tokens = np.array([len(row.ids) for row in model.backbone.tokenize(rows.texts)])
        logits = logits_of(rows.texts)[..., order]
        return Outputs.from_logits(logits, rows.labels, heads.layers, rows.ids, tokens)

    def outputs(rows: Rows) -> Outputs:
        shards = in_shards(range(len(rows)))  # since logits outweigh what is kept of them
        return Outputs.concatenate([on_shard(rows.take(shard)) for shard in shards])

    return outputs


def cut_to(depth: int) -> str:
    return f"cut to {depth} layer{'s' * (depth > 1)}"
