"""Export a router: trace it, check the graph against it, certify the graph, then keep it."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from jouleroute.backbones.linear import INT8
from jouleroute.backbones.onnx_graph import Graph
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate
from jouleroute.files import file_hash
from jouleroute.models import certifying, exit_graph, export_folder, saved
from jouleroute.models.graph_engine import GraphEngine, encoder
from jouleroute.models.guarantee import Guarantee
from jouleroute.models.router import Router
from jouleroute.text import Text, clean

MOST_BYTES = 2**31  # protobuf's limit
CHECKED_TEXTS = 48
_PROBES = (
    *("", "Fine.", "Why was I charged twice for the same order?", "It is not bad, but too long."),
    *(" Cafe\u0301\u00a0№ 42,\r\n東京 🙂\n", "I would like to know what happens next, please."),
)


def export(router: Router, folder: Path, precision: str, texts: Iterable[Text] | None) -> None:
    if precision not in ("float32", "int8"):
        raise JouleRouteError(f"An export is in float32 or int8, not {precision}.")
    if not (router._model and router._heads):
        kind = "already an export" if router._export else "TF-IDF, which has no layers to export"
        raise JouleRouteError(f"This router is {kind}.")
    if reason := exit_graph.obstacle(router._model, router._heads, router._gate):
        raise JouleRouteError(f"This router cannot be exported: {reason}.")
    saved.require_room(folder, saved.EXPORT, export_folder.FILES)
    tokenizer, source = portable_tokenizer(router._model.backbone), router._folder
    kept = None if texts is None else certifying.distinct(router, texts)
    pairs = bool(kept and not isinstance(kept[0], str)) if router.pairs is None else router.pairs

    router, int8 = certifying.in_float32(router, "cpu"), precision == "int8"
    assert router._model and router._heads
    gate, arithmetic = (
        replace(router._gate, threshold=router.threshold),
        INT8 if int8 else "float32",
    )
    traced = (router._model, router._heads, gate, Graph(int8, int8), len(router.classes), pairs)
    graph, layers = exit_graph.trace(*traced), router._heads.layers
    if sum(len(tensor.raw_data) for tensor in graph.graph.initializer) > 0.99 * MOST_BYTES:
        advice = "" if int8 else " Export it with --precision int8."
        raise JouleRouteError(
            f"This model is too large for one ONNX file, which holds 2 GB.{advice}"
        )
    engine = GraphEngine(graph.SerializeToString(), encoder(tokenizer), arithmetic, layers)
    exported = Router._around(engine, router.classes, gate, router._guarantee, pairs)
    check(router, exported, kept or [])

    guarantee, gate = _guarantee(router, exported, kept)
    back: tuple[str | None, str | None] = (None, None)
    if source:
        back = (export_folder.path_from(folder, source), file_hash(source / saved.ROUTER))
    about = saved.Export(router.classes, gate, guarantee, pairs, arithmetic, layers, *back)
    with saved.replacing(folder, saved.EXPORT) as scratch:
        export_folder.write(scratch, graph, tokenizer, about)


def portable_tokenizer(backbone: Any) -> str:
    """The model's tokenizer as JSON, set to clean, cut and pad as a router does."""
    own = backbone.tokenizer
    if not own.is_fast:
        raise JouleRouteError(
            f"This router cannot be exported: its tokenizer, {type(own).__name__}, is Python code "
            "that has no tokenizer.json."
        )
    tokenizer = Tokenizer.from_str(own.backend_tokenizer.to_str())
    steps = [
        normalizers.Replace("\0", ""),
        normalizers.Replace(Regex("\r\n?"), "\n"),
        normalizers.Replace("\N{NO-BREAK SPACE}", " "),
        normalizers.NFC(),
    ]
    tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    tokenizer.enable_truncation(backbone.max_tokens, direction=own.truncation_side)
    tokenizer.enable_padding(pad_id=own.pad_token_id or 0, pad_token=own.pad_token or "[PAD]")
    return tokenizer.to_str()


def check(router: Router, exported: Router, texts: list[Text]) -> None:
    """Refuse a graph that tokenises or answers unlike the router, or by its neighbours."""
    backbone = router._model and router._model.backbone
    assert backbone
    probes: list[Text] = [*_PROBES, " ".join(f"word {n}" for n in range(backbone.max_tokens))]
    if exported.pairs:
        probes = [(str(first), str(second)) for first, second in zip(probes, probes[::-1])]
    sample = [clean(text) for text in probes] + texts[:CHECKED_TEXTS]
    ours, theirs = backbone.tokenize(sample), exported._engine.encode(sample)
    if [row.ids for row in ours] != [ids for ids, _ in theirs]:
        _refuse("its tokenizer.json gives other tokens than the model's tokenizer")
    thresholds = certifying.thresholds_of(router)
    for threshold in {thresholds[0], exported.threshold, thresholds[-1]}:
        gate = replace(router._gate, threshold=threshold)
        expected, found = router._answers(sample, gate), exported._answers(sample, gate)
        same = expected.layer == found.layer
        gaps = np.abs(expected.probabilities - found.probabilities).max(1)
        # In float32, one text may lie on the threshold. int8 moves every probability a little,
        # so here it has only to be the same model: how often it differs is for its certificate.
        if exported._engine.arithmetic == "float32":
            close = (~same).sum() <= 1 and gaps[same].max() < 1e-3
        else:
            close = same.mean() >= 0.5 and np.median(gaps[same]) < 0.1
        if not close:
            _refuse(
                f"at threshold {threshold:g}, its probabilities differ by up to {gaps.max():.2g}"
            )
        alone = [exported._answers([text], gate).probabilities[0] for text in sample[:12]]
        if not np.allclose(alone, found.probabilities[:12], atol=1e-4):
            _refuse("a text gets another answer alone than in a batch")


def _refuse(fault: str) -> None:
    raise JouleRouteError(
        f"The export failed its check against the router, and was not kept: {fault}."
    )


def _guarantee(
    router: Router, exported: Router, texts: list[Text] | None
) -> tuple[Guarantee | None, Gate]:
    held, gate, arithmetic = router._guarantee, exported._gate, exported._engine.arithmetic
    tolerance = held.tolerance if held else certifying.DEFAULT_TOLERANCE
    if texts:
        reference = certifying.reference_for(router)
        assert reference
        expected = certifying.at_full_depth(reference, texts)
        # A router's threshold may be strict on purpose, so its export's is no looser.
        stood_still = router.threshold == certifying.thresholds_of(router)[0]
        return certifying.certify(exported, texts, expected, tolerance, loosen=stood_still)
    if held:  # only float32's counts are of this file's arithmetic
        counts = {k: v for k, v in held.certificates.items() if k == arithmetic == "float32"}
        held = replace(held, certificates=counts, thresholds={})
    if not (held and held.covers(gate, arithmetic, tolerance)):
        warnings.warn(
            "This export is uncertified. To certify it, give unlabelled texts like those that it "
            "will meet (--data FILE).",
            stacklevel=4,
        )
    return held, gate
