"""A certified early-exit router as a scikit-learn classifier."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from jouleroute.backbones.loading import load_model
from jouleroute.data.splitting import split
from jouleroute.data.task import Rows, Task
from jouleroute.errors import JouleRouteError
from jouleroute.exits.gates import FULL_DEPTH, Gate
from jouleroute.exits.selection import Certificate, ClassGuard, grid, rows_needed
from jouleroute.files import files_in, write_file
from jouleroute.measure.experiment import Experiment
from jouleroute.measure.shaping import Shaping, fit_words
from jouleroute.routing import certifying
from jouleroute.routing.guarantee import Guarantee
from jouleroute.routing.router import Router
from jouleroute.study import readable
from jouleroute.study.settings import Settings
from jouleroute.text import Text, cleaned

SHARES = {
    "train": 0.75,
    "tune": 0.10,
    "certify": 0.15,
}  # a run's, with its reported rows trained on


class EarlyExitClassifier(ClassifierMixin, BaseEstimator):
    """Fits heads on `model`, and certifies when a text may leave. `router_` is the result.

    With `train`, the model itself is first trained to exit. `random_state` decides the split.
    """

    def __init__(
        self,
        model: str = readable.DEFAULT,
        tolerance: float = 0.02,
        train: bool = False,
        random_state: Any = 0,
        class_weight: str | None = None,
        device: str = "auto",
    ):
        self.model, self.tolerance, self.train = model, tolerance, train
        self.random_state, self.class_weight, self.device = random_state, class_weight, device

    def fit(self, X: Any, y: Any, groups: Iterable[Any] | None = None) -> "EarlyExitClassifier":
        """`X` holds texts, or pairs of them. Rows that share `groups` stay together."""
        seed = self.random_state
        seed = (
            seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31)
        )
        named = {name: getattr(self, name) for name in ("model", "class_weight", "device")}
        numbers = {"tolerance": float(self.tolerance), "split_seed": int(seed)}
        settings = Settings("").changed(named | numbers)
        classes, rows = _rows(X, y, groups)
        task = Task([str(label) for label in classes], _splits(rows, settings), {})
        if self.model == readable.DEFAULT and (reason := readable.needs_multilingual(task)):
            warnings.warn(reason, stacklevel=2)
            settings = replace(settings, model=readable.MULTILINGUAL)
        model = load_model(settings.spec(settings.model), settings.device)
        readable.require_readable(settings, model.backbone.tokenizer, task)
        balanced = settings.class_weight == "balanced"
        work = Experiment(task, model, {}, labelled=True, converged=True, balanced=balanced)
        work = _trained(work) if self.train else work.on(model, ["train", "tune"])
        self.router_, self.classes_ = _router(work, settings), classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """From the head that answered, in the order of `classes_`."""
        check_is_fitted(self)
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


def _texts(X: Any) -> list[Text]:
    """A table of one column holds texts, and one of two holds pairs."""
    if len(getattr(X, "shape", ())) == 2 and X.shape[1] in (1, 2):
        X = [row[0] if len(row) == 1 else row for row in np.asarray(X, object).tolist()]
    return list(cleaned(X))


def _rows(X: Any, y: Any, groups: Iterable[Any] | None) -> tuple[np.ndarray, Rows]:
    texts, y = _texts(X), column_or_1d(y, warn=True)
    check_consistent_length(texts, y)
    named = certifying.cells(groups, len(texts), "groups")
    if "" in (cells := certifying.cells(y, len(texts), "labels")):
        raise ValueError(f"Label {cells.index('') + 1} is missing. Leave such rows out.")
    check_classification_targets(y)
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError("The labels have one class or none, and a classifier needs two.")
    if len({isinstance(text, str) for text in texts}) > 1:
        raise JouleRouteError("Give only single texts, or only pairs.")
    return classes, Rows(np.arange(len(texts)), texts, labels, named)


def _splits(rows: Rows, settings: Settings) -> dict[str, Rows]:
    """Rows that are too few to certify anything are trained on instead."""
    needed, labels = rows_needed(settings.tolerance), np.asarray(rows.labels).tolist()

    def parts(*shares: float) -> dict[str, Rows]:
        with suppress(JouleRouteError):  # every row is needed for training
            found = split(rows.texts, labels, shares, settings.split_seed, rows.named)
            return dict(zip(SHARES, map(rows.take, found)))
        return {"train": rows, "tune": rows}

    splits = parts(*SHARES.values())
    if (held := len(splits.get("certify", ()))) >= needed:
        return splits
    warnings.warn(
        f"Running at full depth: a tolerance of {settings.tolerance:g} takes {needed:,} "
        f"independent rows to certify, and there are {held:,}. That takes about "
        f"{round(1.15 * needed / SHARES['certify'], -1):,.0f} in all.",
        stacklevel=3,
    )
    return parts(1 - SHARES["tune"], SHARES["tune"])


def _trained(work: Experiment) -> Experiment:
    """On the model as notebook 01b trains it. Its adapter's folder lasts as long as it does."""
    from jouleroute.models import training  # peft is slow to import
    from jouleroute.models.adapters import Trainee

    rows, loss = work.targets_and_loss()
    recipe = replace(training.default_recipe(len(rows), None, work.model), own_top=False)
    trainee = Trainee(work.model.source.spec, work.task.classes, recipe, work.model.device)
    trainee.fit(rows, loss, training.checkpoints())
    trainee.save(folder := Path(tempfile.mkdtemp(prefix="jouleroute-")), with_heads=False)
    training.discard(trainee.checkpoints)
    model = trainee.load_saved(folder)
    weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
    return work.on(model, ["train", "tune"])


def _router(work: Experiment, settings: Settings) -> Router:
    """Notebook 02's steps. A model's own classifier is left out, since `y` has its own classes."""
    depth, classes, seeds = work.model.backbone.depth, len(work.task.classes), [settings.split_seed]
    certifies = "certify" in work.task.splits
    layers = range(1, depth + 1) if certifies else [depth]
    options = [work.calibrate(*work.converge(one, layers, seeds))[0] for one in work.tried]
    heads = max(options, key=lambda option: work.score([option], "tune").correct.mean())
    if not certifies:
        return work.router(heads, FULL_DEPTH, None)
    (heads,), shape, _ = Shaping().apply(work, [heads], fit_words(work), settings.tolerance)
    certify, thresholds = work.score([heads], "certify"), grid("entropy", classes, depth)
    counts = Certificate.count(certify, "entropy", thresholds, None, ClassGuard(classes), shape)
    gate = Gate("entropy", counts.threshold(settings.tolerance), shape=shape)
    router = work.router(heads, gate, Guarantee(settings.tolerance, {"float32": counts}))
    return work.observed(router, certify, all_rows=True)
