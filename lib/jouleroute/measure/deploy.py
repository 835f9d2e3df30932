"""Make a run's `deploy/`: score its contenders in int8, export the chosen one, and time it."""

import tempfile
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jouleroute.backbones.forward import CPU_CHUNK_TOKENS
from jouleroute.backbones.loading import Model
from jouleroute.backbones.rounding import calibrated
from jouleroute.data.task import Task
from jouleroute.energy import meters
from jouleroute.errors import JouleRouteError
from jouleroute.exits.choosing import Option
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exits.selection import positions
from jouleroute.exporting import exit_graph
from jouleroute.measure import workloads
from jouleroute.measure.contenders import RIVALS, outputs_of
from jouleroute.measure.timing import LATENCY_TEXTS, Timer
from jouleroute.measure.turns import latencies, waking
from jouleroute.models.heads import Heads
from jouleroute.routing import exports, saved
from jouleroute.routing.guarantee import Guarantee, Traffic
from jouleroute.routing.router import Router
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.tables import contenders
from jouleroute.tables.deploy import FOLDER, WHOLE, Choice, in_int8


class Deployer:
    """An export runs on the CPU, so all of this does, whatever device the run has."""

    def __init__(self, run: Run):
        self.run = run
        self.task: Task = inputs.recorded_task(run.settings, run.facts("task"))
        self.contenders = contenders.of(run)
        self._routers: dict[str, Router] = {}
        self._int8: dict[str, Model] = {}  # by the float32 model's fingerprint

    def router(self, key: str) -> Router:
        """A contender as the run saved it."""
        if key not in self._routers:
            folder = self.contenders[key].folder or Path(RIVALS, key)
            self._routers[key] = Router.load(self.run.folder / folder, device="cpu")
        return self._routers[key]

    def exportable(self, key: str) -> bool:
        router = self.router(key)
        assert router.model and router.heads
        fast = router.model.backbone.tokenizer.is_fast
        return fast and not exit_graph.obstacle(router.model, router.gate)

    def int8(self, key: str) -> Model:
        """A contender's model, rounded with the help of the training texts."""
        router = self.router(key)
        assert router.model
        held = self._int8.get(router.model.fingerprint)
        if not held or len(held.backbone.blocks) < router.depth:
            held = calibrated(router.model, self.task.splits["train"].texts, router.depth)
            self._int8[router.model.fingerprint] = held
        return held

    def score_in_int8(self, key: str) -> None:
        """Record what a contender's heads say in int8, exactly as its export would."""
        router = self.router(key)
        if not (router.depth and router.heads and self.exportable(key)):
            return
        order = [router.classes.index(name) for name in self.task.classes]
        outputs = outputs_of(self.int8(key), router.heads, order)
        for split in self.contenders[key].splits:
            # Without labels, the run takes the model's own answers for them.
            labels = self.run.outputs(f"{self.contenders[key].outputs}.{split}").labels
            rows = replace(self.task.splits[split], labels=labels)
            self.run.save_outputs(f"{in_int8(key)}.{split}", outputs(rows))

    def ship(self, choice: Choice) -> Option:
        """Write `deploy/` with the cheapest option whose own file keeps the promise.

        The file answers as the replay did unless a text lies on a threshold. If such a text breaks
        the promise, the next cheapest option is taken. The last resort is the reference.
        """
        options = choice.shippable(self.run.promise)
        for option in reversed(options):
            router = self._without_idle_heads(option)
            try:
                graph, tokenizer, served = self._served(router, option)
            except JouleRouteError:
                if option.arithmetic != "float32":
                    continue
                graph, tokenizer, served = None, "", router  # it ships as a router
            served.guarantee = self._guarantee(choice, options, option, served)
            if served.guarantee.covers(served.gate, served.engine.arithmetic):
                break
        self._write(router, served, graph, tokenizer, self.router(choice.key))
        shipped = Router.load(self.run.folder / FOLDER, device="cpu")
        self.run.save_arrays("deploy", {"report": self._answers(shipped, "report")})
        return option

    def time(self, reference: str) -> None:
        """Time the shipped file against the reference's whole model, exported in each precision."""
        whole = self.router(reference)
        assert whole.heads
        plain = self._with_heads(whole, whole.heads.top_only(), FULL_DEPTH)
        routers = {FOLDER: Router.load(self.run.folder / FOLDER, device="cpu")}
        routers[WHOLE["float32"]] = plain
        if saved.is_export(self.run.folder / FOLDER) and self.exportable(reference):
            export = partial(exports.build, plain, FULL_DEPTH, pairs=bool(plain.pairs))
            routers[WHOLE["float32"]] = export(False).router
            if self._int8:
                routers[WHOLE["int8"]] = export(self.int8(reference)).router
        rows = self.task.splits["report"]
        tokens = self.run.outputs("report").tokens
        alone = latencies(routers, workloads.mixed(rows, tokens, LATENCY_TEXTS).texts, seed=0)
        meter = self.run.measurement("live")["meter"]
        wanted = meter if meter and meters.covers(meter, "cpu") else "none"
        timer = Timer(self.run, "cpu", *meters.find_meter(wanted, "cpu"))
        wake = waking(routers, rows.texts[0])
        # Most texts may leave before any layer, so it takes large calls to fill a batch there.
        call_tokens = 4 * CPU_CHUNK_TOKENS
        timer.compare("deploy", routers, rows, tokens, call_tokens, wake=wake, latencies=alone)

    def _without_idle_heads(self, option: Option) -> Router:
        """The option as a float32 router. At full depth no head can fire, so none is kept."""
        router = self.router(option.key)
        assert router.heads
        if option.gate.threshold:
            return self._with_heads(router, router.heads, option.gate)
        heads = router.heads.without_exits() if router.depth else router.heads
        return self._with_heads(router, heads, Gate("entropy", 0, shape=(0,) * len(heads.layers)))

    def _with_heads(self, router: Router, heads: Heads, gate: Gate) -> Router:
        assert router.model
        about: dict[str, Any] = {"pairs": router.pairs, "columns": router.columns}
        changed = Router.from_model(router.model, heads, router.classes, gate, **about)
        changed.trained_on = router.trained_on
        return changed

    def _served(self, router: Router, option: Option) -> exports.Built:
        if not self.exportable(option.key):
            raise JouleRouteError("It cannot be exported.")
        int8 = option.arithmetic != "float32" and self.int8(option.key)
        built = exports.build(router, router.gate, int8, bool(router.pairs))
        exports.check(router, built.router, self.task.splits["certify"].texts)
        return built

    def _answers(self, router: Router, split: str) -> np.ndarray:
        """(2, rows): each answer, as a position in the task's classes, and its layer."""
        probabilities, layers = router.run(self.task.splits[split].texts, router.gate)
        order = np.array([self.task.classes.index(name) for name in router.classes])
        return np.array([order[probabilities.argmax(1)], layers], "i2")

    def _guarantee(
        self, choice: Choice, options: list[Option], option: Option, served: Router
    ) -> Guarantee:
        """The counts of the file's own answers, and of the stricter thresholds that also passed."""
        same = [one for one in options if one[:2] == option[:2]]
        stricter = [one for one in same if one.gate.threshold < option.gate.threshold]
        answers, layers = self._answers(served, "certify")
        replayed = [choice.exits(one, "certify").prediction[0] for one in stricter]
        counts = choice.count([*stricter, option], np.array([*replayed, answers]))
        # A rival may have the classes in an order of its own.
        order = np.array([served.classes.index(name) for name in self.task.classes])
        protected = {str(order[int(index)]): one for index, one in counts.protected.items()}
        terms = Guarantee(
            None,
            {option.arithmetic: replace(counts, protected=protected)},
            {option.arithmetic: option.gate.threshold},
            other_router=option.key != choice.key,
            protect=positions(self.run.settings.protect, served.classes),
            traffic=Traffic.of(order[answers], layers, len(order)),
        )
        return terms.promising(self.run.promise)

    def _write(
        self, router: Router, served: Router, graph: Any, tokenizer: str, reference: Router
    ) -> None:
        """An audit needs the reference and the training rows' hashes, so the run keeps those."""
        router = copy(router)
        router.guarantee = served.guarantee
        router.reference = reference
        folder = self.run.product(FOLDER)
        if graph is None:
            router.reference = copy(reference)
            router.trained_on = router.reference.trained_on = None
            router.save(folder)
            return
        with tempfile.TemporaryDirectory() as scratch:
            router.save(Path(scratch, FOLDER))
            source = exports.lasting_copy(Path(scratch, FOLDER), self.run.folder / saved.EXPORTED)
        exports.write(folder, graph, tokenizer, exports.describe(served, folder, source))
