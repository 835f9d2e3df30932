"""One run of the suite: score a finished run's deploy/ and its rivals, and time them."""

import gc
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jouleroute.data.splitting import one_of_each
from jouleroute.data.task import Rows
from jouleroute.devices import peak_memory_gb
from jouleroute.energy import meters
from jouleroute.exits.abstaining import ErrorBound
from jouleroute.exits.outputs import Outputs, summarise
from jouleroute.measure import runtimes, workloads
from jouleroute.measure.contenders import outputs_of
from jouleroute.measure.deploy import Deployer
from jouleroute.measure.experiments import reopen
from jouleroute.measure.runtimes import Scorer
from jouleroute.measure.suite_rivals import Rivals
from jouleroute.measure.timing import Timer
from jouleroute.routing import saved
from jouleroute.routing.router import Router
from jouleroute.study import manifest as manifests
from jouleroute.study import suite_tasks as tasks
from jouleroute.study.run import Run
from jouleroute.study.suite import Job, Plan
from jouleroute.tables import deploy
from jouleroute.tables.suite_results import DEPLOY, STATIC, TWIN, Design, Result
from jouleroute.userdata import usable
from jouleroute.userdata.columns import Wanted


def measure(plan: Plan, job: Job, finished: Run, folder: str | Path) -> None:
    """Add one task and seed to the suite in `folder`. `finished` is that job's own run."""
    run = Run.begin(job.name, "suite", folder)
    with tempfile.TemporaryDirectory(dir=job.work) as scratch:
        loads, test = _score(run, plan, job, finished, Path(scratch))
        gc.collect()  # the timing processes need the memory
        tokens = run.arrays(job.name)["test.tokens"]
        size = max(1, round(plan.round_tokens / tokens.mean()))
        rows = workloads.mixed(test, tokens, plan.processes * plan.rounds * size)
        timer = Timer(run, "cpu", *meters.find_meter(finished.settings.meter, "cpu"))
        timer.in_fresh_processes(job.name, loads, rows, plan.processes, plan.rounds, size)
    run.finish()


def _score(
    run: Run, plan: Plan, job: Job, finished: Run, scratch: Path
) -> tuple[dict[str, Callable[[], Scorer]], Rows]:
    """Record every answer. Return what loads each thing to time, and the test rows."""
    work = reopen(finished)
    test, classes = _test_rows(job, work.task.classes)
    choice = Rows.joined([work.task.splits["tune"], work.task.splits["certify"]])
    rows = Rows.joined([choice, test])
    splits = {"choice": slice(len(choice)), "test": slice(len(choice), None)}

    rivals = Rivals(finished, work, rows.texts, scratch)
    shipped = _shipped(finished)
    probabilities, layers = shipped().scores(rows.texts)
    assert rows.labels is not None
    arrays: dict[str, Any] = {"groups": tasks.related(job.task, list(map(str, test.texts)))}
    for split, part in splits.items():
        arrays[f"{split}.labels"] = rows.labels[part]
        arrays[f"{split}.tokens"] = rivals.tokens[part]
        arrays[f"{DEPLOY}.{split}"] = np.array([probabilities.argmax(1), layers], "i2")[:, part]
    contenders = []
    for contender, head_layers, logits in rivals.scored():
        contenders.append(contender.to_json())
        prediction, _, entropy = summarise(logits)
        if contender.gated:
            entropy[:, -1] = 0  # no gate reads it, and zeros take no room
        arrays[f"{contender.key}.layers"] = np.array(head_layers)
        for split, part in splits.items():
            arrays[f"{contender.key}.{split}.prediction"] = prediction[part]
            arrays[f"{contender.key}.{split}.entropy"] = entropy[part].astype("f2")

    independent = one_of_each(arrays["groups"], 0)
    readable = ~rivals.unreadable[splits["test"]][independent]
    expected, errors = _in_float32(finished, test.take(independent), readable)
    arrays["reference"] = np.array([independent, expected], "i4")
    run.save_arrays(job.name, arrays)
    facts = {"task": job.task, "seed": job.seed, "plan": plan.terms(job.task), "classes": classes}
    facts |= {"contenders": contenders, "errors": errors, **_about(finished)}
    run.save_facts(job.name, facts | manifests.software())

    result = Result(run, job.name)
    designs = {key: Design(key) for key in (result.whole.key, "tfidf", STATIC)}
    designs |= {family: result.best(family) for family in ("neither", "words")}
    loads = {name: rivals.loader(design) for name, design in designs.items()}
    return {DEPLOY: shipped, TWIN: shipped, **loads}, test


def _test_rows(job: Job, known: list[str]) -> tuple[Rows, list[str]]:
    """Every test row, read as a run reads. A class that no training row has is added at the end."""
    (read,) = usable.read(str(job.test), None, Wanted.of(None), None)
    classes = [*known, *sorted({*(read.labels or [])} - {*known})]
    return read.rows({label: index for index, label in enumerate(classes)}), classes


def _shipped(run: Run) -> Callable[[], Scorer]:
    folder = run.folder / deploy.FOLDER
    files = folder / saved.GRAPH, folder / saved.TOKENIZER
    return partial(runtimes.in_onnx_runtime, *files, run.facts("task")["depth"], 1)


def _in_float32(run: Run, rows: Rows, readable: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """To check the run's promises: its reference's answers, and its router's errors."""
    saved_as = Deployer(run).router
    router = saved_as("router")
    outputs = _outputs(router, rows)
    assert router.guarantee
    errors = {"certify": router.guarantee.errors["float32"]}
    errors["test"] = ErrorBound.count(outputs, readable)
    if (key := deploy.reference_key(run)) != "router":
        outputs = _outputs(saved_as(key), rows)
    return outputs.prediction[0, :, -1], {split: asdict(one) for split, one in errors.items()}


def _outputs(router: Router, rows: Rows) -> Outputs:
    assert router.model and router.heads and rows.labels is not None
    order = list(range(len(router.classes)))
    # The labels go in afterwards, since one of a class that it never learnt has no logit.
    outputs = outputs_of(router.model, router.heads, order)(replace(rows, labels=None))
    return replace(outputs, labels=rows.labels)


def _about(run: Run) -> dict[str, Any]:
    """What the tables need of a job's own run, with no path and no text."""
    task = run.facts("task")
    option = deploy.shipped_option(run)
    shipped: dict[str, Any] = {"key": option.key, "arithmetic": option.arithmetic}
    shipped |= {"threshold": option.gate.threshold, "reference": deploy.reference_key(run)}
    stages = run.manifest["stages"].values()
    return {name: task[name] for name in ("rows", "depth", "hashes")} | {
        "promise": run.promise._asdict(),
        "recipe": run.facts("training")["recipe"],
        "shipped": shipped,
        "run_seconds": round(sum(stage["seconds"] for stage in stages)),
        "peak_memory_gb": round(max(peak_memory_gb(), *(s["peak_memory_gb"] for s in stages)), 2),
    }
