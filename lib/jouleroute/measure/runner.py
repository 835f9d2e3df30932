"""Time the contenders in turns, on the same texts, and under the meter if there is one."""

import random
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jouleroute.backbones import sources
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.devices import choose_device, hardware
from jouleroute.energy import meters
from jouleroute.errors import JouleRouteError
from jouleroute.measure import probes, workloads
from jouleroute.measure.field import Contender, Field
from jouleroute.measure.footprint import footprint
from jouleroute.measure.heats import Heats
from jouleroute.measure.runtimes import Classifier
from jouleroute.measure.timing import Timer
from jouleroute.report.views.speed import as_text
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.tables import speed
from jouleroute.text import Text

LATENCY_TEXTS = 60  # new ones in each repeat
DECODER_TEXTS = 192
TURN_TEXTS = 224  # a whole number of batches of 32
REST_SECONDS = 0.05  # the last contender's threads spin for a moment before they sleep


def benchmark(folder: Path, repeats: int) -> str:
    """Measure, save the timings and the tables in the run, and return the tables as text."""
    if repeats < 1:
        raise JouleRouteError("--repeats must be at least 1.")
    if Run(folder).borrowed:
        raise JouleRouteError(f"{folder} was made from evidence. Benchmark a run that measured.")
    run = Run.begin("bench", None, str(folder))
    settings, task = run.settings, inputs.load_task(run.settings)
    if task.hashes != run.facts("task")["hashes"]:
        raise JouleRouteError("The data has changed since this run. Run the study again.")
    device, rows = choose_device(settings.device), task.splits["report"]
    tokens = run.outputs("report").tokens
    with ExitStack() as stack:
        stack.enter_context(meters.permission(settings.meter, device))
        field = Field(run, task, device, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        results = {
            name: _about(one) | footprint(one.build, rows.texts[:64])
            for name, one in tqdm(field.entrants.items(), desc="loading each alone", delay=2)
        }
        heats = Heats(field.entrants, rows.texts[:64])
        for name, timed in _race(heats, rows.texts, tokens, repeats).items():
            classes, answers = field.entrants[name].classes, timed.pop("answers")
            layers, each = int(tokens @ answers[:, 1]), results[name].pop("operations")
            results[name] |= timed | {"token_layers": layers, "operations": layers * each}
            results[name]["predictions"] = (
                np.take(classes, answers[:, 0]) if classes else answers[:, 0]
            )
        if (timer := Timer(run, device, *meters.find_meter(settings.meter, device))).meter:
            texts = workloads.mixed(rows, tokens, TURN_TEXTS).texts
            for heat, loaded in heats:
                timer.measure(heat, {name: partial(one, texts) for name, one in loaded.items()})
        heats.unload()
    absent = list(dict.fromkeys(field.absent))
    record = {"hardware": hardware(device), "repeats": repeats, "absent": absent, "decoder": None}
    record |= {"peak_per_second": probes.matrix_peak(device), "contenders": results}
    if run.done("05"):
        spec = settings.spec(settings.decoder, prompt=settings.prompt)
        requests = inputs.load_intents(settings).splits["train"].texts[:DECODER_TEXTS]
        record["decoder"] = probes.decoder_extraction(spec, list(map(str, requests)), device)
    run.save_measurement("bench", record)
    for table in (speed.speed, speed.speed_field, speed.speed_duels):
        run.tabulate(table)
    run.finish()
    for sentence in absent:
        print(sentence, file=sys.stderr)
    return as_text(run)


def _about(contender: Contender) -> dict[str, Any]:
    operations, weights = _model_size(contender.spec)
    size = contender.file.stat().st_size if contender.file else weights
    return {"precision": contender.precision, "file_mb": size / 1e6, "operations": operations}


@cache
def _model_size(spec: ModelSpec) -> tuple[int, int]:
    """A block's operations for one token, and the bytes of the weights on disk."""
    model = load_model(spec, "cpu")
    base = sources.locate(model.source.spec.name, model.source.spec.revision, weights=True)
    files = [*base.glob("*.safetensors")] or [*base.glob("pytorch_model*.bin")]
    files += model.source.adapter.glob("adapter_model.*") if model.source.adapter else []
    return model.backbone.operations, sum(file.stat().st_size for file in files)


def _race(
    heats: Heats, texts: Sequence[Text], tokens: np.ndarray, repeats: int
) -> dict[str, dict[str, Any]]:
    """A repeat is one pass over the texts, cut into turns so that a slow spell hits a whole heat.

    The turns are cut from the texts in order of length, and so add no padding.
    """
    edges = list(range(TURN_TEXTS, len(texts), TURN_TEXTS))
    by_length = np.split(np.argsort(tokens, kind="stable"), edges)
    as_they_come = np.split(np.arange(len(texts)), edges)
    results: dict[str, dict[str, Any]] = {
        name: {
            "seconds": [0.0] * repeats,
            "latencies": [],
            "answers": np.zeros((len(texts), 2), int),
        }
        for name in heats.entrants
    }

    def take_turn(name: str, classify: Classifier, repeat: int, turn: int) -> None:
        rows, result = (as_they_come if "file order" in name else by_length)[turn], results[name]
        time.sleep(REST_SECONDS)
        classify(texts[:1])
        # Every classifier returns its answers on the host, so no GPU work is left queued.
        seconds, answers = probes.timed(partial(classify, [texts[r] for r in rows]), "cpu")
        result["seconds"][repeat] += seconds
        result["answers"][rows] = answers
        for text in singles[turn :: len(by_length)]:
            result["latencies"].append(probes.timed(partial(classify, [text]), "cpu")[0])

    for repeat in tqdm(range(repeats), desc="timing", delay=2):
        chance = random.Random(repeat)
        singles = chance.sample(list(texts), min(LATENCY_TEXTS, len(texts)))
        for _, loaded in heats:
            for turn in range(len(by_length)):
                for name in chance.sample(list(loaded), len(loaded)):
                    take_turn(name, loaded[name], repeat, turn)
    return results
