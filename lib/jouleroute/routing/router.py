"""The router that users call: an engine, a gate and its certificates.

PyTorch is imported only where it is used, since an exported router runs without it.
"""

import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jouleroute.errors import JouleRouteError
from jouleroute.exits.abstaining import require_share
from jouleroute.exits.battery import empty_threshold, threshold_at
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exits.selection import Promise
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing import auditing, certifying, exports, saved
from jouleroute.routing.engine import Answers, Engine, ExportEngine, Guesses, LexicalEngine
from jouleroute.routing.guarantee import Guarantee
from jouleroute.text import Text, cleaned

if TYPE_CHECKING:
    from jouleroute.backbones.loading import Model
    from jouleroute.models.heads import Heads

TEXTS_AT_ONCE = 1024


class Decision(NamedTuple):
    label: str | None  # None only with a `max_error`, where the router is unsure
    layer: int  # counted from 1; 0 where no layer ran
    confidence: float


class Router:
    """Call it on texts, from any number of threads. `Router.load` opens a saved one."""

    def __init__(
        self,
        engine: Engine,
        classes: Sequence[str],
        gate: Gate = FULL_DEPTH,
        guarantee: Guarantee | None = None,
        pairs: bool | None = None,
        columns: dict[str, Any] | None = None,
    ):
        """With `pairs` true it takes only pairs of texts, and with false only single ones.

        `columns` names those that its run read, so that a later file needs no flags.
        """
        gate.require_heads(len(engine.layers))
        self.engine, self.gate, self.guarantee = engine, gate, guarantee
        self.classes, self.depth, self.threshold = list(classes), engine.layers[-1], gate.threshold
        self.pairs, self.columns = pairs, columns
        self.max_error: float | None = None  # set where an export always abstains
        self.battery_threshold = empty_threshold(len(classes))  # τ when the battery is empty
        self.folder: Path | None = None  # where it was loaded from
        self.home = saved.Home()  # what the place that it was loaded from says of it
        self.trained_on: TrainedOn | None = None  # the texts that it was fitted on, if known
        self.reference: Router | None = None  # what it was counted against, until it is saved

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
        columns: dict[str, Any] | None = None,
    ) -> "Router":
        from jouleroute.routing import live

        engine = live.engine_for(model, heads, gate, len(classes), chunk_tokens)
        return cls(engine, classes, gate, guarantee, pairs, columns)

    @property
    def model(self) -> "Model | None":
        return self.engine.model

    @property
    def heads(self) -> "Heads | None":
        return self.engine.heads

    @property
    def current_gate(self) -> Gate:
        """The gate at `threshold`, which the user or another precision may have changed."""
        return self.gate.at(self.threshold)

    # Routing

    def __call__(
        self,
        texts: Iterable[Text],
        threshold: float | None = None,
        *,
        tolerance: float | None = None,
        battery: float | None = None,
        max_error: float | None = None,
    ) -> list[Decision]:
        """One decision per text, in order.

        The gate uses `threshold`, or the loosest one certified for `tolerance`, or the saved one.
        A `battery` level from 1 down to 0 then raises it. An uncertified result gives a warning.
        With `max_error` instead, an unsure text gets no label, so that at most that share of the
        labels are wrong.
        """
        gate = self.gate_for(threshold, tolerance, battery, max_error)
        parts = self._route(texts, gate, bool(max_error or self.max_error))
        return [one for part in parts for one in self.decisions(*part)]

    def answers(
        self,
        texts: Iterable[Text],
        threshold: float | None = None,
        *,
        tolerance: float | None = None,
        battery: float | None = None,
        max_error: float | None = None,
    ) -> Answers:
        """As a call, but gives arrays: `probabilities` in the order of `classes`, and `layer`.

        Where the router abstains, the probabilities are NaN.
        """
        gate = self.gate_for(threshold, tolerance, battery, max_error)
        answers, answered = self.joined(texts, gate, bool(max_error or self.max_error))
        answers.probabilities[~answered] = np.nan
        return answers

    def decisions(self, answers: Answers, answered: np.ndarray | None = None) -> list[Decision]:
        """A text that is not `answered`, or whose probabilities are NaN, gets no label."""
        confidence = answers.probabilities.max(1).astype("f4")
        answered = ~np.isnan(confidence) if answered is None else answered
        best = zip(answers.probabilities.argmax(1).tolist(), answered.tolist())
        labels = (self.classes[index] if sure else None for index, sure in best)
        return list(map(Decision, labels, answers.layer.tolist(), confidence.tolist()))

    def run(self, texts: Iterable[Text], gate: Gate) -> Answers:
        """The answers under exactly this gate, with no look at the certificate."""
        return self.joined(texts, gate, abstains=False)[0]

    def joined(self, texts: Iterable[Text], gate: Gate, abstains: bool) -> Guesses:
        """As `run`, and whether each text is answered."""
        none = Answers(np.zeros((0, len(self.classes)), "f4"), np.zeros(0, int))
        answers, answered = zip((none, np.zeros(0, bool)), *self._route(texts, gate, abstains))
        return Answers(*map(np.concatenate, zip(*answers))), np.concatenate(answered)

    def _route(self, texts: Iterable[Text], gate: Gate, abstains: bool) -> Iterator[Guesses]:
        for inputs in self._encoded(texts):
            if abstains:
                yield self.engine.abstain(inputs, gate)
            else:
                yield self.engine.run(inputs, gate), np.ones(len(inputs), bool)

    def _encoded(self, texts: Iterable[Text]) -> Iterator[list[Any]]:
        remaining, engine = self.cleaned(texts), self.engine
        if not (batch := list(islice(remaining, TEXTS_AT_ONCE))):
            return
        inputs = engine.encode(batch)
        # The next batch is tokenised while this one runs, so that a GPU does not wait for it.
        with ThreadPoolExecutor(1) as ahead:
            while batch := list(islice(remaining, TEXTS_AT_ONCE)):
                upcoming = ahead.submit(engine.encode, batch)
                yield inputs
                inputs = upcoming.result()
        yield inputs

    def cleaned(self, texts: Iterable[Text]) -> Iterator[Text]:
        """The texts as the engine gets them."""
        return cleaned(texts, self.pairs)

    def gate_for(
        self,
        threshold: float | None = None,
        tolerance: float | None = None,
        battery: float | None = None,
        max_error: float | None = None,
    ) -> Gate:
        """The gate that a call with these options uses. It warns if that is not certified."""
        if (max_error := self.max_error if max_error is None else max_error) is not None:
            require_share(max_error)
            certifying.refuse_beside_max_error(self, threshold, tolerance, battery)
            return certifying.error_bound(self).gate(max_error)
        arithmetic, guarantee = self.engine.arithmetic, self.guarantee
        asked = Promise.checked(tolerance, None)
        if asked:
            if threshold is not None:
                raise JouleRouteError("Give a threshold or a tolerance, not both.")
            threshold = self._threshold_for(asked)
        threshold = self.threshold if threshold is None else threshold
        if battery is not None:
            if self.gate.kind != "entropy":
                raise JouleRouteError(f"A battery needs an entropy gate, not {self.gate.kind}.")
            threshold = threshold_at(battery, threshold, self.battery_threshold)
        gate = self.gate.at(threshold)
        if guarantee and not guarantee.covers(gate, arithmetic, asked):
            message = f"Threshold {threshold:.4g} in {arithmetic} is not certified"
            if guarantee.other_router:
                message = f"This model's answers are not certified against {guarantee.against}"
            warnings.warn(f"{message} for {asked or guarantee.promise}.", stacklevel=3)
        return gate

    def _threshold_for(self, promise: Promise) -> float:
        """The loosest threshold that the saved counts certify for this promise."""
        arithmetic = self.engine.arithmetic
        certificate = self.guarantee and self.guarantee.certificates.get(arithmetic)
        if not certificate:
            raise JouleRouteError(f"This router holds no certificate for {arithmetic}.")
        if shortfall := certificate.shortfall(promise, self.classes):
            warnings.warn(f"Running at full depth: {shortfall}.", stacklevel=4)
        return certificate.threshold(*promise)

    # Saving and loading

    def save(self, folder: str | Path, with_model: bool = False) -> None:
        """Write the heads, the gate and any adapter, in place of an earlier router there.

        The backbone is named, not copied, unless `with_model` or it came with this router.
        """
        model = self.model
        came_with = model and self.folder and self.folder / "model" == Path(model.source.spec.name)
        with saved.replacing(Path(folder).expanduser(), saved.ROUTER) as scratch:
            spec = self.engine.save(scratch, with_model or bool(came_with))
            if self.guarantee and self.guarantee.other_router:
                self._save_reference(scratch / saved.REFERENCE, with_model)
            about = (self.classes, self.current_gate, self.guarantee, self.pairs, self.columns)
            fingerprint = model.fingerprint if model else None
            saved.write(scratch, saved.Description(spec, fingerprint, *about, self.trained_on))

    def _save_reference(self, folder: Path, with_model: bool) -> None:
        if not self.reference:
            shutil.copytree(self._reference_folder(), folder)
        elif isinstance(self.reference.engine, ExportEngine):
            shutil.copytree(self.reference.engine.folder, folder)
        else:
            self.reference.save(folder, with_model)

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
        return saved.read_whole(folder, lambda: cls._load(folder, model, device, precision))

    @classmethod
    def _load(
        cls, folder: Path, model: str | Path | None, device: str, precision: str | None
    ) -> "Router":
        stored: saved.Export | saved.Description
        engine: Engine
        if saved.is_export(folder):
            stored = saved.read_export(folder)
            _refuse_options(f"{folder} is an export", stored.arithmetic, model, device, precision)
            engine = ExportEngine(folder, stored)
        elif (stored := saved.read(folder)).model is None:
            _refuse_options(f"{folder} is TF-IDF", "float32", model, device, precision)
            engine = LexicalEngine(folder)
        else:
            from jouleroute.routing import live

            moved_to = str(model) if model else None
            engine = live.load(folder, stored, moved_to, device, precision or "float32")
        about = (stored.classes, stored.gate, stored.guarantee, stored.pairs, stored.columns)
        router = cls(engine, *about)
        router.max_error = stored.max_error if isinstance(stored, saved.Export) else None
        router.trained_on = stored.trained_on if isinstance(stored, saved.Description) else None
        if stored.guarantee:
            router.threshold = stored.guarantee.thresholds.get(engine.arithmetic, router.threshold)
        router.folder = folder
        router.home = saved.home(folder)
        return router

    def in_float32(self, device: str | None = None) -> "Router":
        """The same model and heads in float32, by default on the same device."""
        from jouleroute.routing import live

        model, heads = self.model, self.heads
        assert model and heads
        if model.arithmetic == "float32" and device in (None, model.device):
            return self
        named = (model.source.spec, model.fingerprint)
        asked = model.asked_device if model.device != "cpu" else "cpu"
        twin, exact = copy(self), live.open_model(*named, device or asked, "float32")
        twin.engine = live.LiveEngine(exact, heads, None)
        twin._move_threshold(model.arithmetic)
        return twin

    def _move_threshold(self, before: str) -> None:
        """Each arithmetic has its own certified threshold. One that the user has set stays."""
        thresholds, now = (
            self.guarantee.thresholds if self.guarantee else {},
            self.engine.arithmetic,
        )
        if now != before and self.threshold == thresholds.get(before):
            self.threshold = thresholds.get(now, self.gate.threshold)

    def __getstate__(self) -> tuple[dict[str, Any], str]:
        """A pickle names the weights. A forked worker may have to load them in float32."""
        return vars(self), self.engine.arithmetic

    def __setstate__(self, state: tuple[dict[str, Any], str]) -> None:
        vars(self).update(state[0])
        self._move_threshold(state[1])

    # What the certificate is against

    @property
    def is_rival(self) -> bool:
        """Whether it stands in for a larger model, so that its own full depth is no reference."""
        if self.guarantee and not self.guarantee.own_reference:
            return self.guarantee.other_router
        if self.home.stands_in:
            return True
        return self.depth < (self.model.backbone.depth if self.model else 1)

    def find_reference(self) -> "Router | None":
        """What the certificate is against, in float32; None if an int8 export cannot find it."""
        guarantee, exact = self.guarantee, self.engine.arithmetic == "float32"
        if guarantee and guarantee.original:
            from jouleroute.routing import live

            device = self.model.asked_device if self.model else "cpu"
            return Router.from_model(*live.load_original(guarantee.original, device), self.classes)
        if isinstance(self.engine, ExportEngine):
            source = self.engine.source()
            rival = self.is_rival or (source and saved.home(source).stands_in)
            if exact and not rival:
                return self
            if source:
                return Router.load(source).find_reference()
            if not rival:
                return None
        elif not self.is_rival:
            return self if exact else self.in_float32()
        elif guarantee and guarantee.other_router:
            return self.reference or self._load_related(self._reference_folder())
        elif self.home.reference:
            return self._load_related(self.home.reference)
        raise JouleRouteError(
            "This model is counted against another, from the run that made it, which cannot be "
            "found. Name that router with --reference."
        )

    def find_trained_on(self) -> TrainedOn | None:
        """The texts that it was fitted on. An export has no record, so it asks its router."""
        source = self.engine.source() if isinstance(self.engine, ExportEngine) else None
        return saved.read(source).trained_on if source else self.trained_on

    def _load_related(self, folder: Path) -> "Router":
        """The router in `folder`. If it shares this one's backbone, it follows where that moved."""
        if not (self.model and self.folder) or saved.is_export(folder):
            return Router.load(folder)
        ours, theirs = (saved.read(place).model for place in (self.folder, folder))
        now = self.model.source.spec.name
        moved = ours and theirs and ours.name == theirs.name != now
        return Router.load(folder, now if moved else None, device=self.model.asked_device)

    # Exporting and auditing

    def export(
        self,
        folder: str | Path,
        precision: str = "float32",
        texts: Iterable[Text] | None = None,
        *,
        tolerance: float | None = None,
        max_loss: float | None = None,
        labels: Iterable[Any] | None = None,
        groups: Iterable[Any] | None = None,
        max_error: float | None = None,
        calibration: Iterable[Text] | None = None,
    ) -> "Router":
        """Write a folder that ONNX Runtime alone can run, and return it as a router.

        Given `texts`, the file itself is certified on them, and on their `labels` where a maximum
        loss is promised. Without, float32 keeps this router's certificate, and int8 is marked
        uncertified. With a `tolerance` or a `max_loss`, the file's own threshold is the loosest
        that is certified for it. Rows that share `groups` count once.

        With `max_error` the file abstains, and its errors are counted on `texts` and `labels`.
        `calibration` holds training texts, with whose help int8 is rounded more finely.
        """
        folder = Path(folder).expanduser()
        asked = Promise.checked(tolerance, max_loss)
        exports.require_possible(self, folder, precision, texts is not None, asked)
        if calibration is not None and precision != "int8":
            raise JouleRouteError("Calibration texts have no effect on an export in float32.")
        sample = None if texts is None else certifying.distinct(self, texts, groups, labels)
        kept = sample.texts if sample else []
        pairs = bool(kept and not isinstance(kept[0], str)) if self.pairs is None else self.pairs
        router = self.in_float32("cpu")
        if max_error is not None:
            certifying.refuse_beside_max_error(self, tolerance, max_loss)
            router = exports.abstaining(router, precision, sample, max_error)
        elif labels is not None and not certifying.promise_for(self.guarantee, asked).max_loss:
            raise JouleRouteError(
                "An export's labels have no effect without a maximum loss or a maximum error."
            )
        gate = router.current_gate
        if asked and not sample:
            gate = gate.at(router._threshold_for(asked))

        int8 = precision == "int8" and router._in_int8(calibration, kept)
        graph, tokenizer, exported = exports.build(router, gate, int8, pairs, bool(max_error))
        exported.guarantee = self.guarantee
        exports.check(router, exported, kept)
        exported.max_error = max_error
        exported.guarantee, exported.gate = (
            exports.bound_errors(exported, sample, max_error)
            if max_error
            else exports.certify(router, exported, sample, asked)
        )

        source = self.folder
        # A rival from an earlier release holds no reference, and finds one only where it lies.
        if source and self.home.copies and (self.guarantee or not self.is_rival):
            source = exports.lasting_copy(source, self.home.copies)
        exports.write(folder, graph, tokenizer, exports.describe(exported, folder, source))
        return Router.load(folder)

    def _in_int8(self, calibration: Iterable[Text] | None, counted: list[Text]) -> "Model | bool":
        """The model rounded on those `calibration` texts that are not `counted`, or else True."""
        from jouleroute.backbones.rounding import calibrated

        if calibration is None:
            return True
        certifying_texts = set(counted)
        texts = [text for text in self.cleaned(calibration) if text not in certifying_texts]
        if not texts:
            raise JouleRouteError("Calibrate on training texts, not on those that certify.")
        assert self.model
        return calibrated(self.model, texts, self.depth) if self.depth else True

    def audit(
        self,
        texts: Iterable[Text],
        save: str | Path | None = None,
        *,
        tolerance: float | None = None,
        max_loss: float | None = None,
        reference: "Router | None" = None,
        groups: Iterable[Any] | None = None,
        labels: Iterable[Any] | None = None,
        max_error: float | None = None,
    ) -> auditing.Audit:
        """Test the certificate on new texts. `save` gets a router certified on them.

        `reference`, at full depth, stands in for the model that the certificate is against.
        Related texts count once, as do those with the same value in `groups`. With `labels` it is
        scored too, and a maximum loss is tested. With `max_error` the verdict is about that bound.
        """
        export = self.engine if isinstance(self.engine, ExportEngine) else None
        if save is not None:
            files = exports.FILES if export else [saved.ROUTER, saved.HEADS]
            saved.require_room(save := Path(save).expanduser(), files[0], files)
        if (max_error := self.max_error if max_error is None else max_error) is not None:
            self.gate_for(tolerance=tolerance or max_loss, max_error=max_error)
        promise = certifying.promise_for(self.guarantee, Promise.checked(tolerance, max_loss))
        sample, renewed = certifying.distinct(self, texts, groups, labels), copy(self)
        if not max_error or (save is not None and not self.max_error):
            held = replace(
                self.guarantee or Guarantee(None).promising(promise), other_router=self.is_rival
            )
            reference, against = auditing.choose_reference(self, reference, held)
            expected = certifying.at_full_depth(reference, sample.texts, self.classes)
            renewed.guarantee, renewed.reference = held, reference

        def judged(router: Router) -> auditing.Audit:
            if max_error:
                return auditing.judge_errors(router, sample, max_error)
            return auditing.judge(router, sample, expected, promise, against)

        result = judged(self)
        if save is None:
            return result
        if self.find_trained_on() is None:
            warnings.warn(
                "No record of this router's training rows can be found, so none is set aside. "
                "What is saved holds only if it was trained on none of these texts.",
                stacklevel=2,
            )

        if self.max_error:
            held, gate = exports.bound_errors(self, sample, self.max_error)
        else:
            held, gate = certifying.certify(renewed, sample, expected, promise)
            if len(sample.labelled) and self.model:
                errors = {self.engine.arithmetic: certifying.count_errors(self, sample)}
                held = replace(held, errors=errors)
        renewed.guarantee, renewed.gate, renewed.threshold = held, gate, gate.threshold
        after = judged(renewed)
        if export:
            exports.write_again(export, gate, held, Path(save))
        else:
            renewed.save(save)
        before = {key: getattr(result, key) for key in ("verdict", "threshold", "rows", "differed")}
        return replace(after, saved_threshold=gate.threshold, before=before)


def _refuse_options(
    what: str, arithmetic: str, model: Any, device: str, precision: str | None
) -> None:
    own = arithmetic.partition("-")[0]
    if model or device not in ("auto", "cpu") or precision not in (None, own):
        raise JouleRouteError(
            f"{what}: it holds its own model, and runs on the CPU in {own}. "
            "Give no other model, device or precision."
        )
