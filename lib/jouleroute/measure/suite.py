"""One run of the suite: export a finished run's contenders in int8, score them, and time them."""

import gc
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jouleroute.backbones.loading import Model
from jouleroute.data.task import Rows
from jouleroute.devices import peak_memory_gb
from jouleroute.energy import meters
from jouleroute.exits.gates import FULL_DEPTH
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.steps import as_router
from jouleroute.measure import runtimes, workloads
from jouleroute.measure.contenders import RIVALS, cut_to, train_alone
from jouleroute.measure.experiments import reopen
from jouleroute.measure.timing import Timer
from jouleroute.models.heads import Heads
from jouleroute.routing import certifying, saved
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.router import Router
from jouleroute.study import manifest as manifests
from jouleroute.study import suite_tasks as tasks
from jouleroute.study.run import Run
from jouleroute.study.suite import Job, Plan
from jouleroute.tables import contenders, frontier
from jouleroute.tables.contenders import Contender, Kind
from jouleroute.tables.deploy import shipped_option
from jouleroute.tables.suite import ONE_THRESHOLD, RECERTIFIED, TWIN
from jouleroute.userdata import usable
from jouleroute.userdata.columns import Wanted


def measure(plan: Plan, job: Job, finished: Run, folder: str | Path) -> None:
    """Add one task and seed to the suite in `folder`. `finished` is that job's own run."""
    run = Run.begin(job.name, "suite", folder)
    work = reopen(finished)
    test, tune = _every_test_row(finished, work.task.classes), work.task.splits["tune"]
    with tempfile.TemporaryDirectory(dir=job.work) as scratch:
        exports = Exports(finished, work, Path(scratch), tune, test)
        exports.add_all(plan.cuts)
        tokens = np.array([len(row.ids) for row in work.model.backbone.tokenize(test.texts)])
        served, arrays = exports.served, exports.arrays
        del work, exports  # the timing processes need the memory
        gc.collect()
        rows = workloads.mixed(test, tokens, plan.processes * plan.rounds * plan.round_texts)
        timer = Timer(run, "cpu", *meters.find_meter(finished.settings.meter, "cpu"))
        loads = {key: one.load for key, one in served.items() if one.load}
        shape = (plan.processes, plan.rounds, plan.round_texts)
        timer.in_fresh_processes(job.name, loads, rows, *shape, finished.settings.window_seconds)
    rows_of = {"ids": test.ids, "labels": test.labels, "tokens": tokens, "tune_labels": tune.labels}
    rows_of["groups"] = tasks.related(job.task, list(map(str, test.texts)))
    run.save_arrays(job.name, rows_of | arrays)
    for split in ("certify", "report"):
        run.save_outputs(f"{job.name}.{split}", finished.outputs(f"router.float32.{split}"))
    stages = finished.manifest["stages"].values()
    memory = [peak_memory_gb(), max(stage["peak_memory_gb"] for stage in stages)]
    facts = {"task": job.task, "seed": job.seed, "plan": plan.terms(job.task)}
    facts |= {"contenders": [one.to_json() for one in served.values()], **_about(finished)}
    facts |= {"peak_memory_gb": np.round(memory, 2)}  # of this process, and of the notebooks
    run.save_facts(job.name, facts | manifests.software())
    run.finish()


def _every_test_row(run: Run, classes: list[str]) -> Rows:
    """A run keeps one of each group of related rows. The suite scores all, and groups them."""
    assert run.settings.test_data
    (read,) = usable.read(run.settings.test_data, None, Wanted.of(None), None)
    return read.rows({label: index for index, label in enumerate(classes)})


def _about(run: Run) -> dict[str, Any]:
    """What the tables need of a job's own run, with no path and no text."""
    task, training = run.facts("task"), run.facts("training")
    return {name: task[name] for name in ("classes", "rows", "depth", "unreadable", "hashes")} | {
        "tolerance": run.promise.least,
        "recipe": training["recipe"],
        "router": contenders.of(run)["router"].to_json(),
        "recommended": shipped_option(run).key,
    }


class Exports:
    """`served` describes each int8 export, and `arrays` holds what it answered."""

    def __init__(self, run: Run, work: Experiment, scratch: Path, tune: Rows, test: Rows):
        self.run, self.work, self.scratch, self.tune, self.test = run, work, scratch, tune, test
        self.own = contenders.of(run)
        self.words = Heads.load(self._folder("tfidf") / saved.HEADS).words
        self.served: dict[str, Contender] = {}
        self.arrays: dict[str, Any] = {}

    def add_all(self, cuts: list[int]) -> None:
        self._add("router", "exit", "router", router := self._saved("router"))
        self.served[TWIN] = replace(self.served["router"], key=TWIN)
        assert router.heads
        plain = self._certified(self.work.model, router.heads.without_words())
        self._add(ONE_THRESHOLD, "exit", "router with one threshold", plain)
        self._add("tfidf", "lexical", "TF-IDF", self._saved("tfidf"))
        self._add("embeddings", "fixed", "frozen embeddings", self._saved("embeddings"))
        for depth, cut in self._trained_alone(cuts):
            self._add(f"cut-{depth}", "fixed", cut_to(depth), cut, depth)
            assert cut.model and cut.heads and self.words
            cascade = self._certified(cut.model, cut.heads.with_words(self.words))
            self._add(
                f"cascade-{depth}", "cascade", f"head 0, then {cut_to(depth)}", cascade, depth
            )
        for key in {shipped_option(self.run).key} - set(self.served):
            self._add(key, self.own[key].kind, self.own[key].name, self._saved(key))

    def _trained_alone(self, cuts: list[int]) -> Iterator[tuple[int, Router]]:
        """The run's own cuts, and those of the plan that it lacks, such as the whole backbone."""
        whole, training = self.work.model.backbone.depth, self.run.facts("training")
        for depth in sorted({*training["cuts"], *(max(1, whole // part) for part in cuts)}):
            if depth in training["cuts"]:
                yield depth, self._saved(f"cut-{depth}")
                continue
            folder = self.run.folder.parent / f"cut-{depth}"
            spec = replace(self.work.model.source.spec, adapter=None)
            model, _ = train_alone(self.run, spec, depth, folder, keep=True)
            head = self.work.on(model, ["train", "tune"], depth).fit_one(depth)
            yield depth, as_router(self.work, head, model=model)

    def _certified(self, model: Model, heads: Heads) -> Router:
        """A router that is certified against its own top head, as a run's routers are."""
        work, tolerance = (
            self.work.on(model, ["certify"], heads.layers[-1]),
            self.run.promise.least,
        )
        counts = frontier.counted(self.run, work.score([heads], "certify"), FULL_DEPTH)
        router = as_router(work, heads, FULL_DEPTH.at(counts.threshold(tolerance)))
        top = as_router(work, heads.top_only())
        return certifying.stand_in(router, top, Guarantee(tolerance, {"float32": counts}))

    def _add(self, key: str, kind: Kind, name: str, router: Router, cut: int | None = None) -> None:
        """Export as `jouleroute export --precision int8` does, and score the file.

        It is entered at the router's saved threshold, and again if int8 is certified for another.
        """
        assert router.model
        one = Contender(key, name, "", kind, operations=router.model.backbone.operations, cut=cut)
        texts = self.work.task.splits["certify"].texts if one.gated else None
        with warnings.catch_warnings(action="ignore"):  # an uncertified export is recorded as one
            export = router.export(self.scratch / key, "int8", texts)
        gate, arithmetic, terms = export.current_gate, export.engine.arithmetic, export.guarantee
        certified = bool(terms and terms.covers(gate, arithmetic))
        forms = [replace(one, arithmetic=arithmetic, gate=router.current_gate, certified=certified)]
        if gate != router.current_gate:
            again = replace(forms[0], key=f"{key} {RECERTIFIED}", gate=gate)
            forms = [replace(forms[0], certified=False), *[again] * (key != ONE_THRESHOLD)]
        files = (self.scratch / key / saved.GRAPH, self.scratch / key / saved.TOKENIZER)
        for form in forms:
            options = (*files, router.depth, torch.get_num_threads(), form.gate.threshold)
            load = partial(runtimes.in_onnx_runtime, *options)
            self.served[form.key] = replace(form, load=load)
            for split, rows in (("tune", self.tune), ("test", self.test)):
                probabilities, layers = export.run(rows.texts, form.gate)
                self.arrays[f"{form.key}.{split}"] = np.array(
                    [probabilities.argmax(1), layers], "i2"
                )

    def _folder(self, key: str) -> Path:
        return self.run.folder / (self.own[key].folder or Path(RIVALS, key))

    def _saved(self, key: str) -> Router:
        return Router.load(self._folder(key), device=self.work.model.device)
