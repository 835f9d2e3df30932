"""The product: a certified early-exit router as a scikit-learn classifier."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import (
    Tags,
    check_consistent_length,
    check_random_state,
    check_scalar,
    column_or_1d,
)
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jouleroute.backbones.loading import Model
from jouleroute.backbones.sources import ModelSpec
from jouleroute.data.splitting import split
from jouleroute.data.task import Rows, Task
from jouleroute.data.unlabelled import more_texts, with_unlabelled
from jouleroute.errors import JouleRouteError
from jouleroute.exits.selection import USUAL_SHARE, Promise, grid, rows_needed
from jouleroute.files import files_in, write_file
from jouleroute.fitting import readable, steps
from jouleroute.fitting.experiment import Experiment
from jouleroute.fitting.recipe import OURS
from jouleroute.fitting.shaping import at_full_depth, fit_words
from jouleroute.fitting.training import trained_to_exit
from jouleroute.models.logistic import ClassWeight
from jouleroute.models.trained_on import TrainedOn
from jouleroute.routing import certifying
from jouleroute.routing.router import Router
from jouleroute.text import Text, cleaned
from jouleroute.userdata.checks import markup_warning

# A run's shares, with its reported rows trained on.
SHARES = {"train": 0.75, "tune": 0.10, "certify": 0.15}


class InvalidInput(JouleRouteError, ValueError):
    """scikit-learn's tools expect a ValueError, and this package's callers a JouleRouteError."""


@contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except (JouleRouteError, ValueError) as error:
        if isinstance(error, NotFittedError):
            raise
        raise InvalidInput(str(error)) from error


class EarlyExitClassifier(ClassifierMixin, BaseEstimator):
    """Fits heads on `model`, and certifies when a text may leave. `router_` is the result.

    With neither a `tolerance` nor a `max_loss`, it promises to lose at most 2 points of accuracy.
    With `train`, the model itself is first trained to exit. `random_state` decides the split.
    """

    def __init__(
        self,
        model: str = readable.DEFAULT,
        tolerance: float | None = None,
        train: bool = False,
        random_state: Any = 0,
        class_weight: str | dict[Any, float] | None = None,
        device: str = "auto",
        max_tokens: int | None = None,
        max_loss: float | None = None,
    ):
        self.model = model
        self.tolerance = tolerance
        self.train = train
        self.random_state = random_state
        self.class_weight = class_weight
        self.device = device
        self.max_tokens = max_tokens
        self.max_loss = max_loss

    @_as_value_errors()
    def fit(
        self, X: Any, y: Any, groups: Iterable[Any] | None = None, unlabelled: Any = None
    ) -> "EarlyExitClassifier":
        """`X` holds texts, or pairs of them. Rows that share `groups` stay together.

        `unlabelled` holds more such texts, which teach the early heads and certify the gate.
        """
        validate_data(self, X, skip_check_array=True, ensure_2d=False)  # notes the columns' names
        promise = Promise.checked(self.tolerance, self.max_loss) or Promise(max_loss=USUAL_SHARE)
        seed = _seed(self.random_state)
        classes, rows = _rows(X, y, groups)
        weights = _class_weight(self.class_weight, classes)
        # `y` has its own classes, so a classifier that the model came with is of no use.
        recipe = replace(OURS, seeds=[seed], class_weight=weights, keeps_classifier=False)

        model = self._open_model(rows.sample(readable.SAMPLE).texts)
        more = _unlabelled(unlabelled, rows)
        splits = _splits(rows, more, promise, seed, TrainedOn.model(model.source))
        task = Task([str(label) for label in classes], splits, {})
        work = Experiment(task, model, {}, labelled=True, recipe=recipe)
        work = trained_to_exit(work, seed) if self.train else work.on(model, ["train", "tune"])
        self.router_ = _router(work, promise)
        self.classes_ = classes
        return self

    def _open_model(self, texts: list[Text]) -> Model:
        """The model that can read these texts. It warns of what that model will not read."""
        name = str(self.model)
        if name == readable.DEFAULT:
            name, reason = readable.default_for(texts)
            if name != readable.DEFAULT:
                warnings.warn(reason, stacklevel=4)
        if self.max_tokens is not None:
            check_scalar(self.max_tokens, "max_tokens", Integral, min_val=1)
        spec = ModelSpec.named(name, None, None, self.max_tokens and int(self.max_tokens))
        model = steps.open_model(spec, self.device, texts)
        backbone = model.backbone
        cut = fmean(row.truncated for row in backbone.tokenize(texts))
        too_long = readable.cut_warning(cut, backbone.max_tokens, backbone.most_tokens)
        for message in filter(None, [too_long, markup_warning(texts)]):
            warnings.warn(message, stacklevel=4)
        return model

    @_as_value_errors()
    def predict_proba(self, X: Any) -> np.ndarray:
        """From the head that answered, in the order of `classes_`."""
        check_is_fitted(self, "router_")
        validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
        return self.router_.answers(_texts(X)).probabilities.astype(float)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A router's pickle only names its weights, and a trained one's are in a passing folder."""
        state = dict(super().__getstate__())
        if "router_" in state and self.router_.model and self.router_.model.source.adapter:
            with tempfile.TemporaryDirectory() as scratch:
                self.router_.save(folder := Path(scratch))
                state["router_"] = {name: (folder / name).read_bytes() for name in files_in(folder)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(files := state.get("router_"), dict):
            folder = Path(tempfile.mkdtemp(prefix="jouleroute-"))
            for name, content in files.items():
                write_file(folder / name, content)
            self.router_ = Router.load(folder, device=self.device)
            self.router_.folder = None
            weakref.finalize(self.router_.model, shutil.rmtree, folder, ignore_errors=True)


def _seed(random_state: Any) -> int:
    generator = check_random_state(random_state)  # which refuses what is no seed
    return int(random_state if isinstance(random_state, Integral) else generator.randint(2**31))


def _texts(X: Any) -> list[Text]:
    """A table of one column holds texts, and one of two holds pairs."""
    if len(getattr(X, "shape", ())) == 2 and X.shape[1] in (1, 2):
        X = [row[0] if len(row) == 1 else row for row in np.asarray(X, object).tolist()]
    return list(cleaned(X))


def _rows(X: Any, y: Any, groups: Iterable[Any] | None) -> tuple[np.ndarray, Rows]:
    texts = _texts(X)
    # As objects, or NumPy would turn a NaN among names into "nan", and nullable integers to floats.
    given = column_or_1d(np.asarray(y, object), warn=True).tolist()
    check_consistent_length(texts, given)
    named = certifying.cells(groups, len(texts), "groups")
    cells = certifying.cells(given, len(texts), "labels")
    if "" in cells:
        raise ValueError(f"Label {cells.index('') + 1} is missing. Leave such rows out.")
    if len({isinstance(label, str) for label in given}) > 1:
        raise ValueError("The labels mix strings and numbers. Give one kind.")
    y = column_or_1d(y) if isinstance(y, np.ndarray) and y.dtype != object else np.array(given)
    check_classification_targets(y)
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError("The labels have one class or none, and a classifier needs two.")
    if len({isinstance(text, str) for text in texts}) > 1:
        raise JouleRouteError("Give only single texts, or only pairs.")
    return classes, Rows(np.arange(len(texts)), texts, labels, named)


def _class_weight(asked: Any, classes: np.ndarray) -> ClassWeight:
    """A dict's keys become positions in `classes`."""
    if asked in (None, "balanced"):
        return asked
    if not isinstance(asked, dict):
        raise ValueError(f"class_weight is None, 'balanced' or a dict, not {asked!r}.")
    weights = compute_class_weight(asked, classes=classes, y=classes)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(f"class_weight must hold numbers from 0 up, not {asked!r}.")
    return dict(enumerate(weights.tolist()))


def _unlabelled(X: Any, labelled: Rows) -> Rows:
    texts = [] if X is None else [text for text in _texts(X) if any(text)]
    if any(isinstance(text, str) != isinstance(labelled.texts[0], str) for text in texts):
        raise JouleRouteError("The unlabelled texts must be pairs if, and only if, the others are.")
    return Rows(len(labelled) + np.arange(len(texts)), texts, None)


def _splits(
    rows: Rows, unlabelled: Rows, promise: Promise, seed: int, trained_on: TrainedOn
) -> dict[str, Rows]:
    """Rows that are too few to certify anything are trained on instead."""
    labels = np.asarray(rows.labels).tolist()

    def parts(*shares: float) -> dict[str, Rows]:
        with suppress(JouleRouteError):  # every row is needed for training
            found = split(rows.texts, labels, shares, seed, rows.named, trained_on)
            return dict(zip(SHARES, map(rows.take, found)))
        return {"train": rows, "tune": rows}

    splits = parts(*SHARES.values())
    if len(unlabelled):
        splits = with_unlabelled(splits, unlabelled, seed, trained_on)
    held = len(splits.get("certify", ()))
    needed = rows_needed(promise.least)
    if held >= needed:
        return splits
    warnings.warn(
        f"Running at full depth: {promise} takes {needed:,} independent rows to certify, and "
        f"there are {held:,}. {more_texts(needed, held, SHARES['certify'])}",
        stacklevel=4,
    )
    return parts(1 - SHARES["tune"], SHARES["tune"])


def _router(work: Experiment, promise: Promise) -> Router:
    depth = work.model.backbone.depth
    if not work.held("certify"):
        top, _ = work.calibrate(work.fit_one(depth))
        return steps.as_router(work, at_full_depth(work, top, fit_words(work)))
    design = steps.fit_design(work, promise)
    thresholds = grid("entropy", len(work.task.classes), depth)
    return steps.certified_router(work, design.heads[0], design.gate, thresholds, promise)
