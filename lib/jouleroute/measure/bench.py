"""The benchmark: notebook 06's contenders as they would be served, and their peers."""

import gc
import random
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from jouleroute.backbones import sources
from jouleroute.backbones.linear import fast_precision
from jouleroute.data.task import Task
from jouleroute.devices import choose_device, hardware
from jouleroute.energy import meters
from jouleroute.errors import JouleRouteError
from jouleroute.exporting import exit_graph
from jouleroute.measure import peers, probes, runtimes, workloads
from jouleroute.measure.contenders import RIVALS
from jouleroute.measure.runtimes import Classifier
from jouleroute.measure.timing import LATENCY_TEXTS, WARM_UP_TEXTS, Timer
from jouleroute.measure.turns import Pace, Turns, latencies, seconds_of, waking
from jouleroute.routing import saved
from jouleroute.routing.router import Router
from jouleroute.study import inputs
from jouleroute.study.certifying_rows import rows_of
from jouleroute.study.run import Run
from jouleroute.tables import comparisons, contenders, deploy
from jouleroute.tables.contenders import Contender
from jouleroute.text import Text

DECODER_TEXTS = 192
TURN_TEXTS = 224  # a whole number of batches of 32
WITH_PEERS = ("full", "rival")


def benchmark(folder: Path, repeats: int) -> Run:
    """Measure, and save the timings and the tables in the run."""
    if repeats < 1:
        raise JouleRouteError("--repeats must be at least 1.")
    if Run(folder).borrowed:
        raise JouleRouteError(f"{folder} was made from evidence. Benchmark a run that measured.")
    Run(folder).require("06")
    if not (Path(folder).expanduser() / RIVALS).is_dir():
        raise JouleRouteError(f"{folder} does not hold its rivals. Run notebook 06 again.")
    run = Run.begin("bench", None, str(folder))
    settings = run.settings
    task = inputs.recorded_task(settings, run.facts("task"))
    device, rows = choose_device(settings.device), task.splits["report"]
    tokens, few = run.outputs("report").tokens, rows.texts[:WARM_UP_TEXTS]
    with ExitStack() as stack:
        stack.enter_context(meters.permission(settings.meter, device))
        served = Served(run, task, device, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        results: dict[str, dict[str, Any]] = {}
        for one in tqdm(served.contenders, desc="loading each alone", delay=2):
            assert one.load
            results[one.key] = runtimes.footprint(one.load, few)
            results[one.key]["file_mb"] = sum(file.stat().st_size for file in one.weights) / 1e6
        groups = Groups(served.contenders, few)
        times = time_all(groups, rows.texts, tokens, repeats)
        for one in served.contenders:
            given, layers = times[one.key].pop("answers").T
            order = np.array([task.classes.index(label) for label in one.classes])
            results[one.key] |= times[one.key]
            results[one.key] |= {"predictions": order[given], "token_layers": tokens @ layers}
        if (timer := Timer(run, device, *meters.find_meter(settings.meter, device))).meter:
            texts = workloads.mixed(rows, tokens, TURN_TEXTS).texts
            for group, loaded in groups:
                work = {key: partial(classify, texts) for key, classify in loaded.items()}
                on_cpu = [one.key for one in served.contenders if one.on_cpu and one.key in work]
                timer.measure(group, work, on_cpu=on_cpu)
        groups.unload()
    record = {"hardware": hardware(device), "repeats": repeats, "decoder": None}
    record["absent"] = list(dict.fromkeys(served.absent))
    record["contenders"] = [one.to_json() for one in served.contenders]
    record |= {"timings": results, "peak_per_second": probes.matrix_peak(device)}
    if run.done("05"):
        spec = settings.spec(settings.decoder, prompt=settings.prompt)
        requests = inputs.load_intents(settings).splits["train"].texts[:DECODER_TEXTS]
        record["decoder"] = probes.decoder_extraction(spec, list(map(str, requests)), device)
    run.save_measurement("bench", record)
    run.tabulate(comparisons.speed)
    run.tabulate(comparisons.speed_comparisons)
    run.finish()
    return Run(folder)


class Served:
    """`contenders` can each be loaded in any process. `absent` says what could not take part."""

    def __init__(self, run: Run, task: Task, device: str, scratch: Path):
        self.run, self.task, self.device, self.scratch = run, task, device, scratch
        self.precisions = ["float32", *filter(None, [fast_precision(device)])]
        self.contenders: list[Contender] = []
        self.absent: list[str] = []
        everyone = [c for c in contenders.of(run).values() if c.precision in self.precisions]
        for base in dict.fromkeys(one.base for one in everyone):
            with warnings.catch_warnings(action="ignore"):  # uncertified exports are timed too
                self._add_model([one for one in everyone if one.base == base])
        shipped = run.folder / deploy.FOLDER
        if run.done("06b") and saved.is_export(shipped):
            option, export = deploy.shipped_option(run), Router.load(shipped)
            one = replace(contenders.of(run)[option.key], arithmetic=option.arithmetic)
            one = replace(one, key=deploy.FOLDER, name="deploy/", classes=export.classes)
            self._add_file(one, shipped, export)

    def _add_model(self, forms: list[Contender]) -> None:
        """`forms` is one model in float32, then in any faster precision."""
        plain = forms[0]
        name = None if plain.folder == saved.RECOMMENDED else plain.folder
        if len(forms) == 1 and plain.kind != "lexical" and len(self.precisions) > 1:
            fast = self.precisions[1]  # which notebook 06 leaves out on a user's data
            key, title = f"{plain.key} {fast}", f"{plain.name}, {fast}"
            forms.append(replace(plain, key=key, name=title, arithmetic=fast))
        folder = self.run.folder / (name or Path(RIVALS, plain.key))
        router = Router.load(folder, device="cpu")
        assert router.model and router.heads
        about: dict[str, Any] = {"weights": _weights(router), "on_cpu": bool(router.heads.words)}
        forms = [replace(one, classes=router.classes, **about) for one in forms]
        if plain.key in WITH_PEERS:
            self._add_peers(forms[0], router)
        elif plain.kind != "exit":
            forms = forms[-1:]  # nobody would serve the slower one, and it would fill the memory
        for one in forms:
            if one.precision == "int8" or one.kind == "lexical":
                if not (reason := exit_graph.obstacle(router.model, router.gate)):
                    self._add_export(one, router)
                    continue
                self.absent.append(f"No export is timed: {reason}.")
            options = (self.device, one.precision, one.gate.threshold)
            self.contenders.append(replace(one, load=partial(runtimes.as_saved, folder, *options)))

    def _add_export(self, one: Contender, router: Router) -> None:
        """As `jouleroute export --precision int8` makes it."""
        folder = self.scratch / one.key
        rows = rows_of(self.task)
        texts = rows.certifying if one.gated else None
        labels = rows.labels if texts and self.run.promise.max_loss else None
        export = router.export(folder, "int8", texts, labels=labels, calibration=rows.training)
        self._add_file(one, folder, export)

    def _add_file(self, one: Contender, folder: Path, export: Router) -> None:
        graph, threads = folder / saved.GRAPH, torch.get_num_threads()
        load = partial(
            runtimes.in_onnx_runtime, graph, folder / saved.TOKENIZER, export.depth, threads
        )
        one = replace(one, name=f"{one.name}, exported", gate=export.current_gate, load=load)
        self.contenders.append(replace(one, weights=[graph], on_cpu=True))

    def _add_peers(self, one: Contender, router: Router) -> None:
        """The model in transformers, as ONNX Runtime's own tools export it, and in OpenVINO."""
        assert router.model and router.heads
        source, own_classifier = router.model.source, not len(router.heads.weight)

        def add(key: str, name: str, **changes: Any) -> None:
            peer = replace(one, key=f"{one.key} {key}", name=f"{one.model}, {name}", **changes)
            self.contenders.append(replace(peer, certified=False, outputs="", splits=()))

        if not own_classifier and one.key != "full":
            self.absent.append(f"{one.model} has no classifier for these classes, so no peers.")
            return
        load = partial(peers.in_transformers, source.spec, router.heads.top_only(), self.device)
        add("transformers", "transformers, sorted", load=partial(load, True))
        if one.key == "full":
            in_order = partial(load, False)
            add("transformers unsorted", "transformers, file order", load=in_order, sorts=False)
        folder = self.scratch / f"{one.key} peers"
        try:
            encoder = source.config["model_type"] in sources.ENCODERS
            if not (self.device == "cpu" and own_classifier and encoder):
                raise JouleRouteError("they are for a fine-tuned encoder on the CPU")
            peers.export(source.spec, folder, bool(router.pairs))
        except (JouleRouteError, RuntimeError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            self.absent.append(f"The usual ONNX tools are not timed: {cause}.")
            return

        def graph(runtime: Any, stem: str, arithmetic: str) -> dict[str, Any]:
            file, threads = folder / f"{stem}.onnx", torch.get_num_threads()
            load = partial(runtime, file, folder / saved.TOKENIZER, router.depth, threads)
            return {"load": load, "weights": [file], "arithmetic": arithmetic, "on_cpu": True}

        for precision in self.precisions:
            changes = graph(runtimes.in_onnx_runtime, precision, precision)
            add(f"onnxruntime {precision}", f"ONNX Runtime, {precision}", **changes)
        if find_spec("openvino"):
            add("openvino", "OpenVINO", **graph(runtimes.in_openvino, "raw", "its own choice"))
        else:
            self.absent.append("OpenVINO is not installed; it comes with the `openvino` extra.")


def _weights(router: Router) -> list[Path]:
    assert router.model
    source = router.model.source
    base = sources.locate(source.spec.name, source.spec.revision, weights=True)
    files = [*base.glob("*.safetensors")] or [*base.glob("pytorch_model*.bin")]
    return files + ([*source.adapter.glob("adapter_model.*")] if source.adapter else [])


def _is_graph(contender: Contender) -> bool:
    return contender.weights[0].suffix == ".onnx"


class Groups:
    """The ONNX files and the PyTorch models, loaded in turn, since all would not fit in memory.

    Going through it gives each group's name and, by key, its classifiers, loaded and warm.
    """

    def __init__(self, everyone: Sequence[Contender], warm_up: Sequence[Text]):
        self.contenders, self._warm_up = everyone, warm_up
        self._groups = list(zip(comparisons.GROUPS, (True, False)))
        self._loaded: dict[str, Classifier] = {}

    def __iter__(self) -> Iterator[tuple[str, dict[str, Classifier]]]:
        # Each pass begins where the last ended. That saves a load, and evens out a slow drift.
        self._groups.reverse()
        for group, graphs in self._groups:
            loads = {c.key: c.load for c in self.contenders if c.load and _is_graph(c) == graphs}
            if loads and loads.keys() != self._loaded.keys():
                self.unload()
                for key, load in loads.items():
                    self._loaded[key] = load()
                    self._loaded[key](self._warm_up)
            if loads:
                yield group, self._loaded

    def unload(self) -> None:
        self._loaded.clear()
        gc.collect()


def time_all(
    groups: Groups, texts: Sequence[Text], tokens: np.ndarray, repeats: int
) -> dict[str, dict[str, Any]]:
    """By key, each repeat's `seconds`, single texts' `latencies`, and `answers` as (texts, 2).

    A repeat is one pass over the texts, cut into turns so that a slow spell hits a whole group. The
    turns are cut from the texts in order of length, and so add no padding.
    """
    edges = list(range(TURN_TEXTS, len(texts), TURN_TEXTS))
    by_length = np.split(np.argsort(tokens, kind="stable"), edges)
    as_they_come = np.split(np.arange(len(texts)), edges)
    turns_of = {one.key: by_length if one.sorts else as_they_come for one in groups.contenders}
    results: dict[str, dict[str, Any]] = {
        key: {"seconds": [], "latencies": [], "answers": np.zeros((len(texts), 2), int)}
        for key in turns_of
    }

    def answer(key: str, classify: Classifier, turns: list[np.ndarray]) -> Sequence[Any]:
        (rows,) = turns
        answers = classify([texts[row] for row in rows])
        results[key]["answers"][rows] = answers
        return answers

    for repeat in tqdm(range(repeats), desc="timing", delay=2):
        singles = random.Random(repeat).sample(list(texts), min(LATENCY_TEXTS, len(texts)))
        for _, loaded in groups:
            work = {
                key: workloads.feeding(partial(answer, key, classify), turns_of[key], 1)
                for key, classify in loaded.items()
            }
            pace = Pace(rounds=len(by_length), wake=waking(loaded, texts[0]))
            # Every classifier returns its answers on the host, so no GPU work is left queued.
            windows = Turns(work, "cpu", repeat).take(pace)
            for key, alone in latencies(loaded, singles, repeat).items():
                results[key]["seconds"].append(sum(seconds_of(windows, key)))
                results[key]["latencies"] += alone
    return results
