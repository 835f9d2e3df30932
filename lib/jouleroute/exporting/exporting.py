"""Export a router: trace it, check the graph against it, certify the graph, then keep it."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import Regex, Tokenizer, normalizers

from jouleroute.backbones.linear import INT8
from jouleroute.backbones.onnx_graph import Graph
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import Gate
from jouleroute.exporting import exit_graph, export_check, export_folder
from jouleroute.files import file_hash
from jouleroute.routing import certifying, saved
from jouleroute.routing.graph_engine import GraphEngine, encoder
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.router import Router
from jouleroute.text import Text

MOST_BYTES = 2**31  # protobuf's limit


def export(
    router: Router,
    folder: Path,
    precision: str,
    texts: Iterable[Text] | None,
    tolerance: float | None = None,
) -> None:
    _require_possible(router, precision, texts is not None, tolerance)
    assert router.model
    saved.require_room(folder, saved.EXPORT, export_folder.FILES)
    tokenizer, source = portable_tokenizer(router.model.backbone), router.folder
    # A rival from an earlier release holds no reference, and finds one only where it lies.
    movable = bool(router.guarantee) or not certifying.is_rival(router)
    kept = None if texts is None else certifying.distinct(router, texts)
    pairs = bool(kept and not isinstance(kept[0], str)) if router.pairs is None else router.pairs

    router, int8 = certifying.in_float32(router, "cpu"), precision == "int8"
    assert router.model and router.heads
    gate = replace(router.gate, threshold=router.threshold)
    if tolerance is not None and not kept:
        gate = router._gate_for(None, tolerance, None)
    arithmetic = INT8 if int8 else "float32"
    traced = (router.model, router.heads, gate, Graph(int8, int8), len(router.classes), pairs)
    graph, layers = exit_graph.trace(*traced), router.heads.layers
    if sum(len(tensor.raw_data) for tensor in graph.graph.initializer) > 0.99 * MOST_BYTES:
        advice = export_check.UNEXPORTED if int8 else "Export it with --precision int8"
        raise JouleRouteError(
            f"This model is too large for one ONNX file, which holds 2 GB. {advice}."
        )
    engine = GraphEngine(graph.SerializeToString(), encoder(tokenizer), arithmetic, layers)
    exported = Router(engine, router.classes, gate, router.guarantee, pairs)
    _check(router, exported, kept or [])

    guarantee, gate = _guarantee(router, exported, kept, tolerance)
    back: tuple[str | None, str | None] = (None, None)
    if source:
        source = export_folder.lasting_copy(source) if movable else source
        back = (export_folder.path_from(folder, source), file_hash(source / saved.ROUTER))
    about = saved.Export(router.classes, gate, guarantee, pairs, arithmetic, layers, *back)
    with saved.replacing(folder, saved.EXPORT) as scratch:
        export_folder.write(scratch, graph, tokenizer, about)


def _require_possible(
    router: Router, precision: str, has_texts: bool, tolerance: float | None
) -> None:
    if precision not in ("float32", "int8"):
        raise JouleRouteError(f"An export is in float32 or int8, not {precision}.")
    if router.exported:
        raise JouleRouteError("This router is already an export. Export the one that it came from.")
    if not (router.model and router.heads):
        _refuse("it is TF-IDF, which has no layers")
    if reason := exit_graph.obstacle(router.model, router.heads, router.gate):
        _refuse(reason)
    if tolerance is None:
        return
    if not 0 < tolerance < 1:
        raise JouleRouteError(f"A tolerance is a share between 0 and 1, not {tolerance}.")
    counted = router.guarantee and "float32" in router.guarantee.certificates
    if not (has_texts or (counted and precision == "float32")):
        raise JouleRouteError(
            f"Nothing certifies a tolerance for this export in {precision}. Give unlabelled texts "
            "like those that it will meet (--data FILE)."
        )


def _refuse(reason: str) -> NoReturn:
    raise JouleRouteError(f"This router cannot be exported: {reason}. {export_check.UNEXPORTED}.")


def portable_tokenizer(backbone: Any) -> str:
    """The model's tokenizer as JSON, set to clean, cut and pad as a router does."""
    own = backbone.tokenizer
    if not own.is_fast:
        _refuse(f"its tokenizer, {type(own).__name__}, is Python code that has no tokenizer.json")
    content = json.loads(own.backend_tokenizer.to_str())
    if own.split_special_tokens:
        # tokenizer.json has no such setting, but reads a mark that it does not list as letters.
        content["added_tokens"] = [one for one in content["added_tokens"] if not one["special"]]
    tokenizer = Tokenizer.from_str(json.dumps(content))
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


def _check(router: Router, exported: Router, texts: list[Text]) -> None:
    backbone = router.model and router.model.backbone
    probes = export_check.probes(backbone, bool(exported.pairs))
    export_check.tokens(backbone, exported, probes + texts)
    full_depth, *looser = certifying.thresholds_of(router)
    thresholds = [full_depth, exported.threshold, *looser[-1:]]
    if exported.engine.arithmetic != "float32":
        # Rounding can move an early head far. That matters only at a threshold that ships, and
        # given texts, the certificate chooses one by counting the int8 file's own answers.
        thresholds = thresholds[: 1 if texts else 2]
    sample = probes + texts[: export_check.CHECKED_TEXTS]
    export_check.answers(router, exported, sample, thresholds)


def _guarantee(
    router: Router, exported: Router, texts: list[Text] | None, asked: float | None
) -> tuple[Guarantee | None, Gate]:
    held, gate, arithmetic = router.guarantee, exported.gate, exported.engine.arithmetic
    tolerance = asked or (held.tolerance if held else certifying.DEFAULT_TOLERANCE)
    if texts:
        reference = certifying.reference_for(router)
        assert reference
        expected = certifying.at_full_depth(reference, texts)
        # A router's threshold may be strict on purpose, so unasked, its export's is no looser.
        loosen = bool(asked) or router.threshold == certifying.thresholds_of(router)[0]
        held, gate = certifying.certify(exported, texts, expected, tolerance, loosen)
    elif held:  # only float32's counts are of this file's arithmetic
        counts = {k: v for k, v in held.certificates.items() if k == arithmetic == "float32"}
        held = replace(held, tolerance=tolerance, certificates=counts, thresholds={})
    if not (held and held.covers(gate, arithmetic, tolerance)):
        ways = "give unlabelled texts like those that it will meet (--data FILE)"
        if texts:
            ways = "give more texts (--data FILE) or a larger --tolerance"
            ways += "" if arithmetic == "float32" else ", or use --precision float32"
        warnings.warn(f"This export is uncertified. To certify it, {ways}.", stacklevel=4)
    return held, gate
