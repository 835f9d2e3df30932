"""Who takes part in the benchmark, and the files that have to be made for them."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from jouleroute.backbones import sources
from jouleroute.backbones.linear import fast_precision
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.task import Task
from jouleroute.errors import JouleRouteError
from jouleroute.exporting import exit_graph
from jouleroute.measure import contenders, runtimes
from jouleroute.measure.experiment import TRAINED
from jouleroute.measure.export import export
from jouleroute.measure.lineup import cut_to
from jouleroute.models.heads import Heads
from jouleroute.models.training import cut_depths
from jouleroute.routing import saved
from jouleroute.routing.router import Router
from jouleroute.study.run import Run
from jouleroute.tables import speed


@dataclass(frozen=True)
class Contender:
    build: Callable[[], runtimes.Classifier]
    spec: ModelSpec
    precision: str = "float32"
    file: Path | None = None  # its graph, if it is one
    classes: list[int] | None = None  # the task's class for each of its own, if they differ


class Field:
    """`entrants` by name, and in `absent` a sentence for each kind that cannot take part."""

    def __init__(self, run: Run, task: Task, device: str, scratch: Path):
        self.run, self.task, self.device, self.scratch = run, task, device, scratch
        self.pairs = not isinstance(task.splits["report"].texts[0], str)
        self.precisions = ["float32", *filter(None, [fast_precision(device)])]
        self.entrants: dict[str, Contender] = {}
        self.absent: list[str] = []
        settings = run.settings
        self.spec = settings.spec(settings.model, settings.adapter)
        if settings.train:
            self.spec = replace(self.spec, adapter=str(run.folder / TRAINED))
        with warnings.catch_warnings(action="ignore"):  # uncertified exports are timed too
            self._add_routers()
            self._add_full_depth()
            self._add_cuts()
            if settings.rival:
                self._add_rival(settings.spec(settings.rival))

    def _add_routers(self) -> None:
        folder, routed = self.run.folder / "router", contenders.routed
        thresholds: dict[str, float | None] = {"full depth": 0.0, "certified τ": None}
        if self.run.settings.task == "sst2":
            thresholds["τ = 0.20"] = 0.2
        for name, threshold in thresholds.items():
            build = partial(routed, folder, self.device, "float32", threshold)
            self.entrants[f"Router, {name}"] = Contender(build, self.spec)
        for name, product in speed.ROUTERS.items():
            if not (folder := self.run.folder / product).exists():
                continue
            router = Router.load(folder, device="cpu")
            assert router.model
            spec = router.model.source.spec
            for precision in self.precisions if product != "router" else []:
                build = partial(routed, folder, self.device, precision, None)
                self.entrants[f"{name}, {precision}"] = Contender(build, spec, precision)
            self._add_export(name, router, certified=True)

    def _add_full_depth(self) -> None:
        for name, sort in (("transformers, file order", False), (speed.REFERENCE, True)):
            build = partial(
                contenders.plain, self.spec, self.device, sort, self.run.folder / "router"
            )
            self.entrants[name] = Contender(build, self.spec)
        self._add_peers(self.spec, "ONNX Runtime", "OpenVINO")

    def _add_cuts(self) -> None:
        for name, spec, heads in self._cuts():
            router = Router.from_model(
                load_model(spec, "cpu"), heads, self.task.classes, pairs=self.pairs
            )
            self._add_export(f"{name} {cut_to(heads.layers[0])}", router)

    def _cuts(self) -> Iterator[tuple[str, ModelSpec, Heads]]:
        settings, trained = self.run.settings, {}
        if settings.train:
            trained["Model"] = self.spec, self.run.folder / TRAINED
        else:
            heads = Heads.load(self.run.folder / "router" / saved.HEADS)
            for depth in cut_depths(heads.layers[-1]):
                yield "Frozen model", self.spec, heads.only(depth)
        if settings.narrow_adapter:
            source = sources.inspect(settings.spec(settings.narrow_adapter))
            assert source.adapter
            trained["Narrow model"] = source.spec, source.adapter
        for name, (spec, folder) in trained.items():
            for cut in sorted(folder.glob("cut-*")):
                yield name, replace(spec, adapter=str(cut)), Heads.shipped_with(cut)

    def _add_rival(self, spec: ModelSpec) -> None:
        name = "DistilBERT" if "distilbert" in spec.name else Path(spec.name).name
        theirs = [label.casefold() for label in sources.inspect(spec).classes or []]
        ours, before = [label.casefold() for label in self.task.classes], set(self.entrants)
        by_name = sorted(theirs) == sorted(ours)
        if not by_name and (self.run.settings.task == "own" or len(theirs) != len(ours)):
            self.absent.append(f"{name} has no classifier for these classes; notebook 06 times it.")
            return
        build = partial(contenders.plain, spec, self.device, True)
        self.entrants[f"{name}, sorted"] = Contender(build, spec)
        self._add_peers(spec, f"{name}, ONNX", f"{name}, OpenVINO")
        for precision in self.precisions:
            build = partial(contenders.packed, spec, self.device, precision)
            self.entrants[f"{name}, our code, {precision}"] = Contender(build, spec, precision)
        model = load_model(spec, "cpu")
        self._add_export(
            name,
            Router.from_model(model, Heads.none(model.backbone.depth), theirs, pairs=self.pairs),
        )
        for key in set(self.entrants) - before if by_name else []:
            self.entrants[key] = replace(self.entrants[key], classes=list(map(ours.index, theirs)))

    def _add_export(self, name: str, router: Router, certified: bool = False) -> None:
        assert router.model and router.heads
        if reason := self._no_cpu() or exit_graph.obstacle(router.model, router.heads, router.gate):
            self.absent.append(f"No export is timed: {reason}.")
            return
        folder = self.scratch / str(len(self.entrants))
        router.export(folder, "int8", self.task.splits["certify"].texts if certified else None)
        files = (folder / saved.GRAPH, folder / saved.TOKENIZER)
        build = partial(runtimes.in_onnx_runtime, *files, router.depth, torch.get_num_threads())
        spec = router.model.source.spec
        self.entrants[f"{name}, exported, int8"] = Contender(build, spec, "int8", files[0])

    def _add_peers(self, spec: ModelSpec, in_onnx_runtime: str, in_openvino: str) -> None:
        """The model as ONNX Runtime's own tools export it, and as OpenVINO reads it."""
        source, folder = sources.inspect(spec), self.scratch / str(len(self.entrants))
        try:
            if (
                self._no_cpu()
                or not source.classes
                or source.config["model_type"] in sources.DECODERS
            ):
                raise JouleRouteError("they are for a fine-tuned encoder on the CPU")
            export(spec, folder, self.pairs)
        except (JouleRouteError, RuntimeError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            self.absent.append(f"The usual ONNX tools are not timed: {cause}.")
            return
        depth = load_model(spec, "cpu").backbone.depth
        peers = {
            f"{in_onnx_runtime}, {p}": (runtimes.in_onnx_runtime, p, p) for p in self.precisions
        }
        if find_spec("openvino"):
            peers[in_openvino] = runtimes.in_openvino, "raw", "its own choice"
        else:
            self.absent.append("OpenVINO is not installed; it comes with the `openvino` extra.")
        for name, (runtime, stem, precision) in peers.items():
            graph = folder / f"{stem}.onnx"
            build = partial(
                runtime, graph, folder / saved.TOKENIZER, depth, torch.get_num_threads()
            )
            self.entrants[name] = Contender(build, spec, precision, graph)

    def _no_cpu(self) -> str | None:
        return None if self.device == "cpu" else "it runs on the CPU, and this run did not"
