"""The routers and rivals of notebook 06: each is scored on the same rows, and kept to be timed."""

from contextlib import suppress
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

import numpy as np

from jouleroute.backbones import sources
from jouleroute.backbones.linear import fast_precision
from jouleroute.backbones.loading import Model, load_model
from jouleroute.data.splitting import groups_of
from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exits.outputs import Outputs
from jouleroute.exits.selection import positions
from jouleroute.measure.experiment import Experiment
from jouleroute.models import lexical, training
from jouleroute.models.adapters import Recipe, Trainee
from jouleroute.models.heads import Heads
from jouleroute.routing import certifying, saved
from jouleroute.routing.engine import LexicalEngine
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.live import scorer
from jouleroute.routing.router import Router
from jouleroute.study.run import Run
from jouleroute.tables import contenders, frontier


class Lineup:
    """`routers` are the contenders by key; `entries` is what the tables need to know of them."""

    def __init__(self, run: Run, work: Experiment):
        self.run, self.work, self.task = run, work, work.task
        self.chunk_tokens = run.measurement("depths")["chunk_tokens"]
        self.routers: dict[str, Router] = {}
        self.entries: dict[str, dict] = {}
        self.benches = [work]  # whose features are cached, and so need not be computed again
        self._fast: dict[str, Model] = {}

    def arithmetics(self, model: Model) -> list[Model]:
        """The model in float32 and, if this device has one, in its faster arithmetic."""
        if not (precision := fast_precision(model.device)):
            return [model]
        if model.fingerprint not in self._fast:
            self._fast[model.fingerprint] = load_model(model.source.spec, model.device, precision)
        return [model, self._fast[model.fingerprint]]

    def score(
        self, name: str, model: Model, heads: Heads, *splits: str, classes: list[str] | None = None
    ) -> None:
        """Record `name.SPLIT`. `classes` names the heads' outputs, if in an order of their own."""
        order = [(classes or self.task.classes).index(label) for label in self.task.classes]
        bench = next((one for one in self.benches if one.model is model), None)
        if bench and not classes:
            for split in splits:
                self.run.save_outputs(f"{name}.{split}", bench.score([heads], split))
            return
        logits_of = scorer(model, heads, len(order))
        for split in splits:
            rows = self.task.splits[split]
            logits = logits_of(rows.texts)[..., order]
            tokens = np.array([len(row.ids) for row in model.backbone.tokenize(rows.texts)])
            outputs = Outputs.from_logits(logits, rows.labels, heads.layers, rows.ids, tokens)
            self.run.save_outputs(f"{name}.{split}", outputs)

    def add(
        self,
        key: str,
        about: str,
        model: Model,
        heads: Heads,
        outputs: str,
        gate: Gate = FULL_DEPTH,
        *,
        certified: bool = False,
        folder: str | None = None,
        classes: list[str] | None = None,
    ) -> None:
        """Enter a model whose `outputs` are recorded. With a single head it has no exits."""
        name = Path(model.source.spec.name).name
        if model.arithmetic != "float32":
            precision = model.arithmetic.partition("-")[0]
            key, about = f"{key} {precision}", f"{about}, {precision}"
        self.routers[key] = Router.from_model(
            model,
            heads,
            classes or self.task.classes,
            gate,
            None,
            self.chunk_tokens,
            self.work.pairs,
        )
        self.entries[key] = {
            "name": f"{name}, {about}",
            "model": name,
            "kind": "exit" if len(heads.layers) > 1 else "fixed",
            "arithmetic": model.arithmetic,
            "operations": model.backbone.operations,
            "outputs": outputs,
            "gate": asdict(gate),
            "certified": certified,
            "folder": folder,
        }

    def add_fixed(
        self, key: str, about: str, model: Model, heads: Heads, classes: list[str] | None = None
    ) -> None:
        """Score and enter a rival with one head, in each arithmetic that the routers get."""
        for variant in self.arithmetics(model):
            outputs = f"rivals.{key}.{variant.arithmetic}"
            self.score(outputs, variant, heads, *splits_for(variant), classes=classes)
            passed = self.matches_reference(outputs)
            self.add(key, about, variant, heads, outputs, certified=passed, classes=classes)

    def matches_reference(self, outputs: str) -> bool:
        counts = contenders.counted_against_run(self.run, outputs)
        return bool(counts.passing(self.run.settings.tolerance))

    def add_embeddings(self, frozen: Experiment) -> None:
        """What a user would write first: logistic regression on unit-length sentence embeddings."""
        (heads,) = frozen.converge("unit", [frozen.model.backbone.depth], [0])
        self.add_fixed("embeddings", "frozen embeddings", frozen.model, heads)

    def add_cuts(self, prefix: str, folder: Path) -> None:
        """The cut rivals that were trained with the adapter in `folder`."""
        for cut in sorted(folder.glob("cut-*"), key=lambda path: int(path.name[4:])):
            spec = replace(self.work.model.source.spec, adapter=str(cut))
            spec = self.run.settings.spec(str(cut)) if prefix else spec
            model, heads = load_model(spec, self.work.model.device), Heads.shipped_with(cut)
            heads = heads if prefix else self.refitted(model, heads)
            self.add_fixed(prefix + cut.name, f"trained, {cut_to(heads.layers[0])}", model, heads)

    def refitted(self, model: Model, heads: Heads) -> Heads:
        """A trained rival's head, fitted afresh where the router's are run to convergence."""
        if not self.work.converged:
            return heads
        self.benches.append(bench := self.work.on(model, ["train", "tune"]))
        return bench.fit_one(heads.layers[0])

    def add_certified(self, key: str, about: str, model: Model, heads: Heads) -> None:
        """Enter a router in each arithmetic, as `frontier_tolerances` has it, and save it."""
        rows = self.run.table("frontier_tolerances").query("saved and router == @key")
        folder = "router" if key == "router" else f"router-{key}"
        gates = [Gate(row.kind, row.threshold) for row in rows.itertuples()]
        for variant, gate, certified in zip(self.arithmetics(model), gates, rows.certified):
            outputs = f"{key}.{variant.arithmetic}"
            self.add(key, about, variant, heads, outputs, gate, certified=certified, folder=folder)
        if key == "router":
            return  # notebook 02 saved it
        guarantee = Guarantee(
            float(rows.tolerance.iloc[0]),
            frontier.certificates(self.run, key),
            dict(zip(rows.arithmetic, rows.threshold)),
            None if key == "untrained" else self.work.original,
            protect=positions(self.run.settings.protect, self.task.classes),
        )
        router = Router.from_model(
            model, heads, self.task.classes, gates[0], guarantee, pairs=self.work.pairs
        )
        router.save(self.run.product(folder))

    def save_rival(self, key: str) -> None:
        """Save a contender that has no exits, with its counts against the run's reference."""
        settings, rival, original = self.run.settings, self.routers[key], self.work.original
        protect = positions(settings.protect, rival.classes)
        terms = Guarantee(settings.tolerance, original=original, protect=protect)
        reference = Router.load(self.run.folder / "router", device=self.work.model.device)
        counted = certifying.stand_in(rival, reference, self.task.splits["certify"].texts, terms)
        counted.save(self.run.product(saved.RECOMMENDED))

    def add_lexical(self, train: Rows) -> None:
        """TF-IDF on words or on letters, whichever does better on the tuning rows."""
        own, tune, fitted = self.work.converged, self.task.splits["tune"], {}
        groups = groups_of(train.texts, train.named) if own else None
        kinds = {"words": lexical.WORDS, "letters": lexical.LETTERS}
        # The protocol's penalty is too strong to learn a rare class, so users get a weak one too.
        for (name, terms), strength in product(kinds.items(), (4, 100) if own else (4,)):
            with suppress(ValueError):  # the texts hold no such term, or the rows only one class
                options = (terms, groups, strength, self.work.balanced)
                fitted[name, strength] = lexical.Lexical(train, len(self.task.classes), *options)
        if not fitted:
            return
        scores = {option: model.score(tune) for option, model in fitted.items()}
        best = max(scores, key=lambda o: (scores[o].correct.sum(), -scores[o].nll.sum()))
        for split in ("tune", "certify", "report"):
            self.run.save_outputs(
                f"rivals.tfidf.{split}", fitted[best].score(self.task.splits[split])
            )
        self.routers["tfidf"] = Router(
            LexicalEngine(fitted[best]), self.task.classes, pairs=self.work.pairs
        )
        self.entries["tfidf"] = {
            "name": f"TF-IDF on {best[0]}",
            "model": "TF-IDF",
            "kind": "lexical",
            "arithmetic": "float32",
            "operations": None,
            "outputs": "rivals.tfidf",
            "gate": asdict(FULL_DEPTH),
            "certified": self.matches_reference("rivals.tfidf"),
            "folder": None,
        }

    def add_rival(self, model: Model) -> None:
        """A classifier of these classes answers as it is. Any other model is trained like ours."""
        run, depth, own = self.run, model.backbone.depth, model.source.classes or []
        ours = {label.casefold(): label for label in self.task.classes}
        if sorted(map(str.casefold, own)) == sorted(ours) and len(own) == len(self.task.classes):
            classes = [ours[label.casefold()] for label in own]
            self.add_fixed("rival", "as it is", model, Heads.none(depth), classes)
        elif run.settings.task != "own" and len(own) == len(ours):  # a benchmark has one order
            self.add_fixed("rival", "as it is", model, Heads.none(depth))
        elif run.settings.train and model.source.config["model_type"] in sources.ENCODERS:
            recipe = replace(Recipe(**run.facts("training")["recipe"]), cut=depth)
            trainee = Trainee(model.source.spec, self.task.classes, recipe, model.device)
            trainee.fit(*Experiment.untrained(run).lessons(), training.checkpoints())
            folder = run.product("trained-rival")
            trainee.save(folder, with_heads=False)
            training.discard(trainee.checkpoints)
            model = trainee.load_saved(folder)
            self.add_fixed("rival", "trained", model, self.refitted(model, trainee.exit_heads()))
        else:
            heads = self.work.on(model, ["train", "tune"]).fit_one(depth)
            self.add_fixed("rival", "with a new head", model, heads)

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


def splits_for(model: Model) -> list[str]:
    """Nothing is chosen in a cheaper arithmetic, so it needs no tuning rows."""
    return ["tune"] * (model.arithmetic == "float32") + ["certify", "report"]


def cut_to(depth: int) -> str:
    return f"cut to {depth} layer{'s' * (depth > 1)}"
