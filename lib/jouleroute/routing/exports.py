"""The steps of `Router.export`: trace a graph, check it, certify it, and write its folder."""

import os
import shutil
import tempfile
import warnings
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import require_share
from jouleroute.exits.gates import Gate
from jouleroute.exits.selection import Promise
from jouleroute.exporting import exporting
from jouleroute.exporting.exporting import UNEXPORTED, fail_check, refuse
from jouleroute.exporting.readme import readme
from jouleroute.files import file_hash, write_file
from jouleroute.routing import certifying, saved
from jouleroute.routing.certifying import AnyRouter, Certifiable, Sample
from jouleroute.routing.engine import ExportEngine, GraphEngine
from jouleroute.routing.guarantee import Guarantee
from jouleroute.text import Text

if TYPE_CHECKING:
    from jouleroute.backbones.loading import Model

FILES = [saved.EXPORT, saved.GRAPH, saved.TOKENIZER, saved.README]
CHECKED_TEXTS = 48  # of the user's, for their answers; all have their tokens checked


def require_possible(
    router: Certifiable, folder: Path, precision: str, has_texts: bool, asked: Promise | None
) -> None:
    """Refuse whatever can be refused before the work begins."""
    engine = router.engine
    if precision not in ("float32", "int8"):
        raise JouleRouteError(f"An export is in float32 or int8, not {precision}.")
    if isinstance(engine, ExportEngine):
        raise JouleRouteError("This router is already an export. Export the one that it came from.")
    if not (engine.model and engine.heads):
        refuse("it is an earlier release's TF-IDF. Run again for one that can be")
    from jouleroute.exporting import exit_graph  # it imports PyTorch

    if reason := exit_graph.obstacle(engine.model, router.gate):
        refuse(reason)
    counted = router.guarantee and "float32" in router.guarantee.certificates
    if asked and not (has_texts or (counted and precision == "float32")):
        raise JouleRouteError(
            f"Nothing certifies {asked} for this export in {precision}. Give texts "
            "like those that it will meet (--data FILE)."
        )
    saved.require_room(folder, saved.EXPORT, FILES)


class Built(NamedTuple):
    """An export that is not yet on disk."""

    graph: Any  # the ONNX model
    tokenizer: str  # as JSON
    router: Any  # one that runs those two


def build(
    router: Certifiable, gate: Gate, int8: "Model | bool", pairs: bool, abstains: bool = False
) -> Built:
    """Trace a float32 router. For int8, give True, or what `calibrated` makes of its model."""
    from jouleroute.backbones.linear import INT8
    from jouleroute.backbones.tracing import Graph
    from jouleroute.exporting import exit_graph

    model, heads = router.engine.model, router.engine.heads
    assert model and heads
    if int8 is True:
        arithmetic = INT8
    else:
        model = int8 or model
        arithmetic = model.arithmetic
    blank = Graph(bool(int8), bool(int8))
    graph = exit_graph.trace(model, heads, gate, blank, len(router.classes), pairs, abstains)
    exporting.require_one_file(graph, bool(int8))
    tokenizer = exporting.portable_tokenizer(model.backbone, heads.reach)
    exported = copy(router)
    encode = exporting.encoder(tokenizer)
    exported.engine = GraphEngine(graph.SerializeToString(), encode, arithmetic, heads.layers)
    exported.gate = gate
    exported.threshold = gate.threshold
    exported.pairs = pairs
    return Built(graph, tokenizer, exported)


def check(router: Certifiable, exported: Certifiable, texts: list[Text]) -> None:
    """Refuse an export that tokenises or answers unlike its router."""
    assert router.engine.model and router.engine.heads
    backbone = router.engine.model.backbone
    probes = exporting.probes(backbone, bool(exported.pairs))
    reach = router.engine.heads.reach
    exporting.check_tokens(backbone, reach, exported.engine.encode, probes + texts)
    full_depth, *looser = certifying.thresholds_of(router)
    thresholds = [full_depth, exported.threshold, *looser[-1:]]
    if exported.engine.arithmetic != "float32":
        # Rounding can move an early head far. That matters only at a threshold that ships, and
        # given texts, the certificate chooses one by counting the int8 file's own answers.
        thresholds = thresholds[: 1 if texts else 2]
    for threshold in dict.fromkeys(thresholds):
        _check_answers(router, exported, probes + texts[:CHECKED_TEXTS], threshold)


def _check_answers(
    router: Certifiable, exported: Certifiable, texts: list[Text], threshold: float
) -> None:
    gate, bug = router.gate.at(threshold), f"{UNEXPORTED}, and report this as a bug"
    expected, found = router.run(texts, gate), exported.run(texts, gate)
    same = expected.layer == found.layer
    gaps = np.abs(expected.probabilities - found.probabilities).max(1)
    fault = f"at threshold {threshold:g}, its probabilities differ by up to {gaps.max():.2g}"
    if exported.engine.arithmetic == "float32":
        if (~same).sum() > 1 or gaps[same].max() >= 1e-3:  # one text may lie on the threshold
            fail_check(fault, bug)
    # int8 moves every probability a little, so it has only to be the same model.
    elif same.mean() < 0.5 or np.median(gaps[same]) >= 0.1:
        ways = ["export it with --precision float32"]
        if any(expected.layer < router.engine.layers[-1]):
            ways.append("give --data FILE, so that a threshold is certified for int8 itself")
        if router.engine.heads and router.engine.heads.pooling == "first":
            ways.append("run again with `-p pooling mean`, which rounding moves far less")
        fail_check(fault, f"int8 rounds too coarsely for its heads, so {', or '.join(ways)}")
    alone = [exported.run([text], gate).probabilities[0] for text in texts[:12]]
    if not np.allclose(alone, found.probabilities[:12], atol=1e-4):
        fail_check("a text gets another answer alone than in a batch", bug)


def certify(
    router: Certifiable, exported: Certifiable, sample: Sample | None, asked: Promise | None
) -> tuple[Guarantee | None, Gate]:
    """The export's own guarantee and gate. It warns if the gate is not certified."""
    held, gate = router.guarantee, exported.gate
    arithmetic = exported.engine.arithmetic
    promise = certifying.promise_for(held, asked)
    if sample:
        reference = router.find_reference()
        assert reference
        expected = certifying.at_full_depth(reference, sample.texts, router.classes)
        # A router's threshold may be strict on purpose, so unasked, its export's is no looser.
        loosen = bool(asked) or router.threshold == certifying.thresholds_of(router)[0]
        held, gate = certifying.certify(exported, sample, expected, promise, loosen)
    elif held:  # only float32's counts are of this file's arithmetic
        counts = {k: v for k, v in held.certificates.items() if k == arithmetic == "float32"}
        held = replace(held.promising(promise), certificates=counts, thresholds={})
        if held.traffic and gate != router.gate:
            held = replace(held, traffic=replace(held.traffic, layers=None))
    if not (held and held.covers(gate, arithmetic)):
        ways = "give unlabelled texts like those that it will meet (--data FILE)"
        if sample:
            looser = "--max-loss" if promise.max_loss else "--tolerance"
            ways = f"give more texts (--data FILE) or a larger {looser}"
            ways += "" if arithmetic == "float32" else ", or use --precision float32"
        warnings.warn(f"This export is uncertified. To certify it, {ways}.", stacklevel=3)
    return held and replace(held, errors={}), gate


def abstaining(
    router: AnyRouter, precision: str, sample: Sample | None, max_error: float
) -> AnyRouter:
    """A copy of `router` under the gate that abstains. Labels may yet move its threshold."""
    require_share(max_error)
    twin = copy(router)
    if sample and len(sample.labelled):
        twin.gate = Gate("confidence", 1 - max_error)
    elif sample or precision != "float32":
        raise JouleRouteError(
            f"To abstain in {precision}, this export's errors must be counted on labelled texts "
            "that it was not trained on. Give --data FILE, with --label-column if need be."
        )
    else:
        twin.gate = router.gate_for(max_error=max_error)
    twin.threshold = twin.gate.threshold
    return twin


def bound_errors(
    exported: Certifiable, sample: Sample | None, max_error: float
) -> tuple[Guarantee, Gate]:
    """The guarantee and the gate of an export that abstains: by `sample`, or by stored counts."""
    held, arithmetic = exported.guarantee, exported.engine.arithmetic
    if sample and len(sample.labelled):
        bound = certifying.count_errors(exported, sample)
    elif sample or not held:
        raise JouleRouteError("Only labelled texts can certify an export that abstains.")
    else:
        bound = held.errors[arithmetic]
    terms = Guarantee(None, errors={arithmetic: bound})
    return terms.promising(certifying.promise_for(held, None)), bound.gate(max_error)


def describe(exported: Certifiable, folder: Path, source: Path | None) -> saved.Export:
    """What an export in `folder` says of itself, and of the saved router that was its `source`."""
    policy = (exported.classes, exported.gate, exported.guarantee, bool(exported.pairs))
    path, digest = None, None
    if source:
        path, digest = _path_from(folder, source), file_hash(source / saved.ROUTER)
    engine = (exported.engine.arithmetic, exported.engine.layers)
    return saved.Export(*policy, *engine, path, digest, exported.columns, exported.max_error)


def write(folder: Path, graph: Any, tokenizer: str, export: saved.Export) -> None:
    gate, arithmetic = export.gate, export.arithmetic
    exporting.set_default_threshold(graph, gate.threshold)
    joined = export.columns["text"] if export.columns else []
    words = readme(export.layers[-1], arithmetic, gate, export.pairs, export.certificate, joined)
    with saved.replacing(folder, saved.EXPORT) as scratch:
        write_file(scratch / saved.GRAPH, graph.SerializeToString())
        write_file(scratch / saved.TOKENIZER, tokenizer)
        write_file(scratch / saved.README, words)
        saved.write_export(scratch, export)


def write_again(engine: ExportEngine, gate: Gate, guarantee: Guarantee, folder: Path) -> None:
    """Copy a loaded export to `folder`, with another gate and guarantee."""
    import onnx

    source, export = engine.folder, engine.export
    back = export.router and _path_from(folder, source / export.router)
    export = replace(export, gate=gate, guarantee=guarantee, router=back)
    tokenizer = (source / saved.TOKENIZER).read_text(encoding="utf-8")
    write(folder, onnx.load(source / saved.GRAPH), tokenizer, export)


def lasting_copy(router: Path, copies: Path) -> Path:
    """A copy of a router's folder, in `copies`. If that cannot be written to, the folder itself."""
    kept = copies / f"{router.name}-{file_hash(router / saved.ROUTER)[:12]}"
    if not kept.exists():
        with suppress(OSError):
            copies.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=copies) as scratch:
                shutil.copytree(router, Path(scratch, "router")).rename(kept)
    return kept if kept.exists() else router


def _path_from(folder: Path, target: Path) -> str:
    return os.path.relpath(target.resolve(), folder.resolve())
