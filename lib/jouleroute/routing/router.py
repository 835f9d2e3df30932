"""The router that users call: texts in, a decision for each out, under a gate and a guarantee.

PyTorch is imported only where it is used, since an exported router runs without it.
"""

import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.exits.battery import empty_threshold, threshold_at
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.routing import saved, workers
from jouleroute.routing.engine import Answers, Engine, LexicalEngine
from jouleroute.routing.graph_engine import open_export
from jouleroute.routing.guarantee import Guarantee
from jouleroute.text import Text, clean

if TYPE_CHECKING:
    from jouleroute.backbones.loading import Model
    from jouleroute.models.heads import Heads
    from jouleroute.routing.auditing import Audit

FORMAT = saved.FORMAT
TEXTS_AT_ONCE = 1024
_OF_TABLES = ("columns", "column_names")  # pandas and Polars; Arrow and datasets


class Decision(NamedTuple):
    label: str
    layer: int  # counted from 1
    confidence: float


class Router:
    """Call it on texts, from any number of threads. `Router.load` opens a saved one."""

    model: "Model | None" = None
    heads: "Heads | None" = None
    chunk_tokens: int | None = None
    folder: Path | None = None  # where it was loaded from
    exported: saved.Export | None = None
    _reference: "Router | None" = None  # what it was counted against, until it is saved

    def __init__(
        self,
        engine: Engine,
        classes: Sequence[str],
        gate: Gate = FULL_DEPTH,
        guarantee: Guarantee | None = None,
        pairs: bool | None = None,
    ):
        """With `pairs` true it takes only pairs of texts, and with false only single ones."""
        self.engine, self.gate, self.guarantee = engine, gate, guarantee
        self.classes, self.depth, self.threshold = list(classes), engine.layers[-1], gate.threshold
        self.pairs = pairs
        self.battery_threshold = empty_threshold(len(classes))  # τ when the battery is empty

    @classmethod
    def from_model(
        cls,
        model: "Model",
        heads: "Heads",
        classes: Sequence[str],
        gate: Gate = FULL_DEPTH,
        guarantee: Guarantee | None = None,
        chunk_tokens: int | None = None,
        pairs: bool | None = None,
    ) -> "Router":
        from jouleroute.backbones.forward import default_chunk_tokens
        from jouleroute.routing.live import engine_for

        outputs = heads.weight.shape[1] if len(heads.weight) else len(model.source.classes or [])
        if outputs != len(classes):
            raise JouleRouteError(f"{len(classes)} classes are named for {outputs} outputs.")
        chunk_tokens = chunk_tokens or default_chunk_tokens(model.backbone.device)
        engine = engine_for(model, heads, gate, len(classes), chunk_tokens)
        router = cls(engine, classes, gate, guarantee, pairs)
        router.model, router.heads, router.chunk_tokens = model, heads, chunk_tokens
        return router

    # Routing

    def __call__(
        self,
        texts: Iterable[Text],
        threshold: float | None = None,
        *,
        tolerance: float | None = None,
        battery: float | None = None,
    ) -> list[Decision]:
        """One decision per text, in order.

        The gate uses `threshold`, or the loosest one certified for `tolerance`, or the saved one.
        A `battery` level from 1 down to 0 then raises it. An uncertified result gives a warning.
        """
        gate = self._gate_for(threshold, tolerance, battery)
        return [one for part in self._route(texts, gate) for one in self.decisions(part)]

    def answers(
        self,
        texts: Iterable[Text],
        threshold: float | None = None,
        *,
        tolerance: float | None = None,
        battery: float | None = None,
    ) -> Answers:
        """As a call, but gives arrays: `probabilities` in the order of `classes`, and `layer`."""
        return self._answers(texts, self._gate_for(threshold, tolerance, battery))

    def decisions(self, answers: Answers) -> list[Decision]:
        labels = (self.classes[index] for index in answers.probabilities.argmax(1).tolist())
        confidence = answers.probabilities.max(1).astype("f4").tolist()
        return [Decision(*fields) for fields in zip(labels, answers.layer.tolist(), confidence)]

    def _answers(self, texts: Iterable[Text], gate: Gate) -> Answers:
        none = Answers(np.zeros((0, len(self.classes)), "f4"), np.zeros(0, int))
        return Answers(*map(np.concatenate, zip(none, *self._route(texts, gate))))

    def _route(self, texts: Iterable[Text], gate: Gate) -> Iterator[Answers]:
        remaining, engine = self._cleaned(texts), self.engine
        if not (batch := list(islice(remaining, TEXTS_AT_ONCE))):
            return
        inputs = engine.encode(batch)
        # The next batch is tokenised while this one runs, so that a GPU does not wait for it.
        with ThreadPoolExecutor(1) as ahead:
            while batch := list(islice(remaining, TEXTS_AT_ONCE)):
                upcoming = ahead.submit(engine.encode, batch)
                yield engine.run(inputs, gate)
                inputs = upcoming.result()
        yield engine.run(inputs, gate)

    def _cleaned(self, texts: Iterable[Text]) -> Iterator[Text]:
        if isinstance(texts, str):
            raise JouleRouteError("Give a list of texts, even for one: router([text]).")
        if isinstance(texts, Mapping) or any(hasattr(texts, name) for name in _OF_TABLES):
            raise JouleRouteError(
                f"Give one column of the {type(texts).__name__}, as in router(table['text']). "
                "For pairs, zip two columns."
            )
        for number, text in enumerate(texts, 1):
            paired = isinstance(text, tuple | list) and len(text) == 2
            for part in text if paired else [text]:
                if not isinstance(part, str):
                    raise JouleRouteError(f"Text {number} is {type(part).__name__}, not a string.")
            if self.pairs is not None and paired != self.pairs:
                wanted = "pairs of texts (--pair-column)" if self.pairs else "single texts"
                found = "a pair" if paired else "a single text"
                raise JouleRouteError(f"This router takes {wanted}, and text {number} is {found}.")
            yield clean(text)

    def _gate_for(
        self, threshold: float | None, tolerance: float | None, battery: float | None
    ) -> Gate:
        arithmetic, guarantee = self.engine.arithmetic, self.guarantee
        if tolerance is not None:
            if threshold is not None:
                raise JouleRouteError("Give a threshold or a tolerance, not both.")
            if not (certificate := guarantee and guarantee.certificates.get(arithmetic)):
                raise JouleRouteError(f"This router holds no certificate for {arithmetic}.")
            threshold = certificate.threshold(tolerance)
            if shortfall := certificate.shortfall(tolerance, self.classes):
                warnings.warn(f"Running at full depth: {shortfall}.", stacklevel=3)
        threshold = self.threshold if threshold is None else threshold
        if battery is not None:
            if self.gate.kind != "entropy":
                raise JouleRouteError(f"A battery needs an entropy gate, not {self.gate.kind}.")
            threshold = threshold_at(battery, threshold, self.battery_threshold)
        gate = replace(self.gate, threshold=threshold)
        if guarantee and not guarantee.covers(gate, arithmetic, tolerance or guarantee.tolerance):
            message = f"Threshold {threshold:.4g} in {arithmetic} is not certified for a tolerance"
            if guarantee.other_router:
                message = f"This model's answers are not certified to match {guarantee.against}"
                message += ", within a tolerance"
            warnings.warn(f"{message} of {tolerance or guarantee.tolerance:g}.", stacklevel=3)
        return gate

    # Keeping

    def save(self, folder: str | Path, with_model: bool = False) -> None:
        """Write the heads, the gate and any adapter, in place of an earlier router there.

        The backbone is named, not copied, unless `with_model` or it came with this router.
        """
        if self.exported:
            raise JouleRouteError(f"An export is kept by copying its folder, {self.folder}.")
        spec = fingerprint = None
        with saved.replacing(Path(folder).expanduser(), saved.ROUTER) as scratch:
            if self.model and self.heads:
                from jouleroute.routing.live import copy_model

                own = self.folder and self.folder / "model" == Path(self.model.source.spec.name)
                spec = copy_model(self.model, scratch, with_model or bool(own))
                fingerprint = self.model.fingerprint
                self.heads.save(scratch / saved.HEADS)
            elif isinstance(self.engine, LexicalEngine):
                self.engine.lexical.save(scratch / saved.LEXICAL)
            if self.guarantee and self.guarantee.other_router:
                self._save_reference(scratch / saved.REFERENCE, with_model)
            gate = replace(self.gate, threshold=self.threshold)
            about = (self.classes, gate, self.guarantee, self.pairs)
            saved.write(scratch, saved.Description(spec, fingerprint, *about))

    def _save_reference(self, folder: Path, with_model: bool) -> None:
        if self._reference and not self._reference.exported:
            self._reference.save(folder, with_model)
        elif source := self._reference.folder if self._reference else self._reference_folder():
            shutil.copytree(source, folder)

    def _reference_folder(self) -> Path:
        assert self.folder
        if saved.read(self.folder).guarantee != self.guarantee:
            raise JouleRouteError(f"{self.folder} has changed since this router was loaded.")
        return self.folder / saved.REFERENCE

    @classmethod
    def load(
        cls,
        folder: str | Path,
        model: str | Path | None = None,
        *,
        device: str = "auto",
        precision: str | None = None,
    ) -> "Router":
        """Open a saved router, by default in float32, or an export in its own precision.

        `model` is where the backbone is now, if it has moved. Other weights are refused.
        """
        folder = Path(folder).expanduser().resolve()
        if saved.is_export(folder):
            export = saved.read_export(folder)
            _refuse_options(f"{folder} is an export", export.arithmetic, model, device, precision)
            about = (export.classes, export.gate, export.guarantee, export.pairs)
            router = cls(open_export(folder, export), *about)
            router.folder, router.exported = folder, export
            return router
        stored = saved.read(folder)
        if (spec := stored.model) is None:
            from jouleroute.models.lexical import Lexical

            _refuse_options(f"{folder} is TF-IDF", "float32", model, device, precision)
            lexical = Lexical.load(folder / saved.LEXICAL)
            router = cls(
                LexicalEngine(lexical), stored.classes, FULL_DEPTH, stored.guarantee, stored.pairs
            )
        else:
            from jouleroute.models.heads import Heads
            from jouleroute.routing.live import open_model

            if spec.adapter:
                spec = replace(spec, adapter=str((folder / spec.adapter).resolve()))
            if model:
                spec = replace(spec, name=str(model), revision=None)
            elif spec.name.startswith("./"):
                spec = replace(spec, name=str((folder / spec.name).resolve()))
            loaded = open_model(spec, stored.fingerprint, device, precision or "float32")
            heads, rule = Heads.load(folder / saved.HEADS), (stored.gate, stored.guarantee)
            try:
                router = cls.from_model(loaded, heads, stored.classes, *rule, pairs=stored.pairs)
            except JouleRouteError as error:  # format 1 has no checksum to catch this sooner
                raise JouleRouteError(f"{folder / saved.ROUTER} is damaged: {error}") from None
        if stored.guarantee:
            thresholds = stored.guarantee.thresholds
            router.threshold = thresholds.get(router.engine.arithmetic, router.threshold)
        router.folder = folder
        return router

    def export(
        self,
        folder: str | Path,
        precision: str = "float32",
        texts: Iterable[Text] | None = None,
        *,
        tolerance: float | None = None,
    ) -> "Router":
        """Write a folder that ONNX Runtime alone can run, and return it as a router.

        Given `texts`, the file itself is certified on them. Without, float32 keeps this router's
        certificate, and int8 is marked uncertified. With a `tolerance`, the file's own threshold
        is the loosest that is certified for it.
        """
        from jouleroute.exporting.exporting import export

        export(self, Path(folder).expanduser(), precision, texts, tolerance)
        return Router.load(folder)

    def audit(
        self,
        texts: Iterable[Text],
        save: str | Path | None = None,
        *,
        tolerance: float | None = None,
        reference: "Router | None" = None,
        groups: Iterable[Any] | None = None,
    ) -> "Audit":
        """Test the certificate on unlabelled texts. `save` gets a router certified on them.

        `reference`, at full depth, stands in for the model that the certificate is against.
        Related texts count once, as do those with the same value in `groups`.
        """
        from jouleroute.routing.auditing import audit

        return audit(self, texts, save, tolerance, reference, groups)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names the weights, and whoever opens it loads them."""
        return workers.pack(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(workers.unpack(state))

    def __copy__(self) -> "Router":
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _refuse_options(
    what: str, arithmetic: str, model: Any, device: str, precision: str | None
) -> None:
    own = arithmetic.partition("-")[0]
    if model or device not in ("auto", "cpu") or precision not in (None, own):
        raise JouleRouteError(
            f"{what}: it holds its own model, and runs on the CPU in {own}. "
            "Give no other model, device or precision."
        )
