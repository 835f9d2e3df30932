"""What one run of the suite sets against deploy/: models that are trained and rounded alike."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from jouleroute.backbones.loading import Model
from jouleroute.backbones.rounding import calibrated
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exporting.exporting import portable_tokenizer
from jouleroute.files import write_file
from jouleroute.fitting import shaping
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.steps import as_router
from jouleroute.measure import experiments, runtimes, static
from jouleroute.measure.contenders import RIVALS, cut_to, train_alone
from jouleroute.measure.runtimes import Scorer
from jouleroute.models.heads import Heads
from jouleroute.routing import exports, saved
from jouleroute.routing.live import scorer
from jouleroute.routing.router import Router
from jouleroute.study.run import Run
from jouleroute.tables.contenders import Contender, Kind
from jouleroute.tables.suite_results import NO_WORDS, STATIC, THEN, Design
from jouleroute.text import Text


class Scored(NamedTuple):
    contender: Contender
    layers: Sequence[int]
    logits: np.ndarray  # (texts, heads, classes)


class Rivals:
    """`run` is a finished run with training. Each rival answers `texts`, and can then be served."""

    def __init__(self, run: Run, work: Experiment, texts: list[Text], scratch: Path):
        self.run = run
        self.work = work
        self.texts = texts
        self.scratch = scratch
        self.words = Heads.load(run.folder / RIVALS / "tfidf" / saved.HEADS).words
        inputs = work.model.backbone.tokenize_whole(texts, work.reach)
        self.tokens = np.array([len(row.ids) for row in inputs])
        self.unreadable = work.model.backbone.unreadable(inputs)
        self._ids = [row.counted for row in inputs]
        self._static = static.distilled(experiments.untrained(run), self._ids)
        self._parts: dict[str, tuple[Router, Model]] = {}  # by key; the model is in int8

    def scored(self) -> Iterator[Scored]:
        """The models with no exits, cheapest first, and then the one with exits."""
        embeddings = Contender(STATIC, "static embeddings", "", "fixed")
        yield Scored(embeddings, [0], self._static.logits(self._ids)[:, None])
        for depth, model, head in self._trained_alone():
            yield from self._without_exits(depth, model, head)
        yield from self._with_exits()

    def loader(self, design: Design) -> Callable[[], Scorer]:
        """Export a design, and return what loads it on one thread."""
        threshold = design.gate.threshold
        if THEN in design.key:
            first, then = (self.loader(Design(key)) for key in design.key.split(THEN))
            return partial(in_turn, first, then, threshold)
        graph = self.scratch / design.key / saved.GRAPH
        tokenizer = self.scratch / design.key / saved.TOKENIZER
        if design.key == STATIC:
            write_file(tokenizer, portable_tokenizer(self.work.model.backbone, self.work.reach))
            return partial(static.as_lookup, self._static, tokenizer)
        router, int8 = self._parts[design.key]
        if not graph.exists():
            built = exports.build(router, router.gate, int8, pairs=False)
            write_file(graph, built.graph.SerializeToString())
            write_file(tokenizer, built.tokenizer)
        return partial(runtimes.in_onnx_runtime, graph, tokenizer, router.depth, 1, threshold)

    def _trained_alone(self) -> Iterator[tuple[int, Model, Heads]]:
        """The run's own cuts, and then the whole backbone, which a run does not train alone."""
        for depth in self.run.facts("training")["cuts"]:
            cut = Router.load(self.run.folder / RIVALS / f"cut-{depth}", device="cpu")
            assert cut.model and cut.heads
            yield depth, cut.model, cut.heads
        depth = self.work.model.backbone.depth
        spec = replace(self.work.model.source.spec, adapter=None)
        folder = self.run.folder.parent / f"cut-{depth}"
        model, _ = train_alone(self.run, spec, depth, folder, keep=True)
        yield depth, model, self.work.on(model, ["train", "tune"], depth).fit_one(depth)

    def _without_exits(self, depth: int, model: Model, head: Heads) -> Iterator[Scored]:
        """The model alone, and after head 0. It may add head 0's logits, as the router may."""
        assert self.words
        score = self._scorer(model, head)
        yield score(f"cut-{depth}", cut_to(depth), "fixed", head)
        blend = shaping.blend_at_top(self.work.on(model, ["tune"], depth), head, self.words)
        cascade = head.with_words(self.words, np.array([blend], "f4"))
        yield score(f"cascade-{depth}", f"head 0, then {cut_to(depth)}", "cascade", cascade)
        if depth == model.backbone.depth:
            yield score("tfidf", "TF-IDF", "lexical", cascade.only(0))

    def _with_exits(self) -> Iterator[Scored]:
        """The run's router, and its heads without head 0 under a gate that is shaped for them."""
        router = Router.load(self.run.folder / "router", device="cpu")
        assert router.model and router.heads
        plain = router.heads.without_words()
        score = self._scorer(router.model, plain)
        yield score("router", "router", "exit", router.heads, router.gate.at(0))
        shape = router.gate.shape
        if router.heads.words:
            assert self.work.recipe.shaping
            allowed = shaping.allowed_changes(self.work, self.work.recipe.shaping, self.run.promise)
            _, shape = shaping.tuning_of(self.work, plain).shape(allowed)
        yield score(
            NO_WORDS, "router with no head 0", "exit", plain, Gate("entropy", 0, shape=shape)
        )

    def _scorer(self, model: Model, plain: Heads) -> Callable[..., Scored]:
        """Run the model once in int8. Head 0 can then be added with no second pass."""
        int8 = calibrated(model, self.work.task.splits["train"].texts, plain.layers[-1])
        by_head = scorer(int8, plain, len(self.work.task.classes))(self.texts).swapaxes(0, 1)

        def score(key: str, name: str, kind: Kind, heads: Heads, gate: Gate = FULL_DEPTH) -> Scored:
            self._parts[key] = as_router(self.work, heads, gate, model=model), int8
            logits = heads.stacked([*by_head[: len(heads.above)]], self._ids, self.unreadable)
            contender = Contender(key, name, "", kind, int8.arithmetic, gate=gate)
            return Scored(contender, heads.layers, logits)

        return score


def in_turn(
    load_first: Callable[[], Scorer], load_then: Callable[[], Scorer], threshold: float
) -> Scorer:
    """The second model answers the texts on which the first one's entropy reaches `threshold`."""
    first, then = load_first(), load_then()

    def scores(texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray]:
        probabilities, layers = first.scores(texts)
        unsure = np.flatnonzero(entr(probabilities).sum(1) >= threshold).tolist()
        if unsure:
            probabilities[unsure], more = then.scores([texts[row] for row in unsure])
            layers[unsure] += more
        return probabilities, layers

    return Scorer(scores)
