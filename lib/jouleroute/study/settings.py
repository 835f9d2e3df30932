"""A study's settings, the notebook that each one belongs to, and which study to run."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, TypeAdapter, ValidationError

from jouleroute.backbones.sources import ModelSpec
from jouleroute.energy.meters import check_name
from jouleroute.errors import JouleRouteError
from jouleroute.exits.selection import USUAL_SHARE, Promise
from jouleroute.files import BUNDLED
from jouleroute.fitting.readable import DEFAULT

FALLBACKS = ("original", "portable", "sample")  # with no study named, the first that can run
STUDIES = (*FALLBACKS, "curve", "suite")
# The settings that only change how measurements are read.
ANALYSIS = ("tolerance", "max_loss", "thresholds", "battery_threshold")
MOST_SEEDS = 100  # each seed keeps its own heads and outputs in memory

Count = Annotated[int, Field(gt=0, lt=2**32)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Amount = Annotated[float, Field(gt=0, lt=2**32)]
Threshold = Annotated[float, Field(ge=0, lt=2**32)]


def _in(stage: str, default: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"stage": stage})


@dataclass(frozen=True)
class Settings:
    """Changing a setting makes its notebook's results stale, and those that were built on them."""

    study: str
    task: Literal["sst2", "sample", "own"] = _in("01", "own")
    data: str | None = _in("01", None)
    test_data: str | None = _in("01", None)
    unlabelled: str | None = _in("01", None)
    text_column: str | list[str] | None = _in("01", None)
    pair_column: str | None = _in("01", None)
    label_column: str | None = _in("01", None)
    group_column: str | None = _in("01", None)
    label_map: dict[str, str] | None = _in("01", None)
    class_weight: Literal["balanced"] | None = _in("01", None)
    encoding: str | None = _in("01", None)
    shares: list[Amount] = _in("01", [0.60, 0.10, 0.15, 0.15])
    split_seed: Seed = _in("01", 0)
    train_rows: Count | None = _in("01", None)
    model: str = _in("01", DEFAULT)
    adapter: str | None = _in("01", None)
    max_tokens: Count | None = _in("01", None)
    device: str = _in("01", "auto")

    train: bool = _in("01b", False)
    train_passes: Amount | None = _in("01b", None)
    train_minutes: Amount | None = _in("01b", None)

    seeds: list[Seed] = _in("02", [0, 1, 2, 3, 4])
    pooling: Literal["auto", "first", "last", "mean"] = _in("02", "auto")
    calibrate: bool = _in("02", True)
    tolerance: Amount | None = _in("02", None)
    max_loss: Amount | None = _in("02", None)
    protect: list[str] | None = _in("02", None)
    thresholds: list[Threshold] | None = _in("02", None)

    meter: str = _in("03", "auto")
    captures: Count = _in("03", 3)
    depths: list[Count] | None = _in("03", None)
    window_seconds: Amount = _in("03", 2.0)
    measure_rows: Count = _in("03", 250)
    battery_threshold: Threshold | None = _in("03", None)
    curve_only: bool = _in("03", False)

    intents: Literal["banking77", "sample"] | None = _in("05", None)
    decoder: str = _in("05", "HuggingFaceTB/SmolLM2-135M-Instruct")
    # The source protocol's prompt, word for word: every feature depends on it.
    prompt: str = _in(
        "05",
        "Read this customer support request and identify its banking intent.\n"
        "Request: {text}\nIntent:",
    )
    banking77_seeds: list[Seed] = _in("05", [17, 29, 43])
    timing_rows: Count = _in("05", 96)
    timing_device: str = _in("05", "cpu")
    sentence_encoder: str = _in("05", "sentence-transformers/all-MiniLM-L6-v2")

    exit_adapter: str | None = _in("06a", None)
    exit_base: str | None = _in("06a", None)
    best_tolerance: Amount | None = _in("06a", None)
    layer_budget: Amount | None = _in("06a", None)

    narrow_adapter: str | None = _in("06", None)
    rival: str | None = _in("06", None)

    @property
    def own_data(self) -> bool:
        """Whether the rows are a user's, and not a benchmark's."""
        return self.task == "own"

    def of(self, stage: str) -> dict[str, Any]:
        own = [f.name for f in fields(self) if f.metadata.get("stage") == stage]
        return {name: getattr(self, name) for name in own}

    def models(self) -> list[str]:
        """The models and adapters that answer the task's rows."""
        named = self.model, self.adapter, self.rival, self.exit_adapter, self.narrow_adapter
        return [name for name in named if name]

    def spec(self, model: str, adapter: str | None = None, prompt: str | None = None) -> ModelSpec:
        return ModelSpec.named(model, adapter, prompt, self.max_tokens)

    def check(self) -> None:
        """Refuse a setting that another leaves without effect."""
        for name in ("train_passes", "train_minutes"):
            if getattr(self, name) and not self.train:
                raise JouleRouteError(f"{name} has no effect without training. Add --train.")
        for name in ("class_weight", "max_loss", "unlabelled"):
            if getattr(self, name) and not self.own_data:
                raise JouleRouteError(f"{name} is for your own data: a study's recipe is fixed.")
        for name in ("exit_adapter", "exit_base", "best_tolerance", "layer_budget"):
            if getattr(self, name) and self.own_data:
                raise JouleRouteError(f"{name} has no effect on your own data: it is for 06a.")
        if self.prompt != Settings("").prompt and not self.intents:
            raise JouleRouteError("prompt has no effect here: it is for notebook 05's decoder.")
        for name in ("rival", "exit_adapter", "narrow_adapter"):
            if getattr(self, name) and self.curve_only:
                raise JouleRouteError(f"{name} has no effect with curve_only: it has no rivals.")

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        checked = {name: _checked(name, value) for name, value in changes.items()}
        for name in _PATHS:  # a notebook may be opened from another folder
            if checked.get(name) and (path := Path(checked[name]).expanduser()).exists():
                checked[name] = str(path.resolve())
        changed = replace(self, **checked)
        if changed.tolerance or changed.own_data:
            return changed
        return replace(changed, tolerance=USUAL_SHARE)  # a study's promise is always a tolerance

    def promise(self, labelled: bool) -> Promise:
        """What was asked for or, by default, a maximum loss with labels and a tolerance without."""
        usual = Promise(max_loss=USUAL_SHARE) if labelled else Promise(USUAL_SHARE)
        return Promise.checked(self.tolerance, self.max_loss) or usual


_TYPES: dict[str, Any] = {f.name: f.type for f in fields(Settings) if "stage" in f.metadata}
_PATHS = (
    *("data", "test_data", "unlabelled", "model", "adapter", "decoder", "sentence_encoder"),
    *("exit_adapter", "exit_base", "rival", "narrow_adapter"),
)


def load(study: str) -> Settings:
    """A bundled study by name, or a YAML file, which may start from another with `extends`."""
    path = BUNDLED / "data" / "studies" / f"{study}.yaml" if study in STUDIES else Path(study)
    if not path.is_file():
        raise JouleRouteError(f"There is no study {study!r}. Give {', '.join(STUDIES)} or a file.")
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise JouleRouteError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise JouleRouteError(f"{path} should hold settings as `name: value` lines.")
    parent = content.pop("extends", None)
    if parent not in (None, *STUDIES):
        raise JouleRouteError(f"{path} can extend {', '.join(STUDIES)}, not {parent!r}.")
    if "exit_adapter" in content:  # a study that replaces one shipped adapter wants neither
        content.setdefault("narrow_adapter", None)
    for name in _PATHS:
        if isinstance(content.get(name), str) and (path.parent / content[name]).exists():
            content[name] = str(path.parent / content[name])
    return replace(load(parent) if parent else Settings(""), study=path.stem).changed(content)


def names_model(study: str | None) -> bool:
    """Whether a study that `load` accepts chooses its own model."""
    if not study or study in STUDIES:
        return bool(study)
    return "model" in yaml.safe_load(Path(study).read_bytes())


def for_data(data: str) -> Settings:
    """The defaults for a user's own data, named after it."""
    name = Path(data).stem
    return Settings(f"own-{name}" if name in STUDIES else name)


def parse(name: str, value: Any) -> Any:
    """Read a value typed on a command line as YAML, unless the setting is plain text."""
    plain = name in _TYPES and value != "null" and not _complaint(name, value)
    if plain or not isinstance(value, str):
        return value
    if name == "protect" and value != "null" and not value.startswith("["):
        return [value]
    if name == "label_map" and not value.startswith("{") and "=" in value:
        # Split only at a comma that starts another pair, since a label may hold one.
        pairs = (pair.partition("=") for pair in re.split(r",(?=[^,=]+=)", value))
        return {old.strip(): new.strip() for old, _, new in pairs}
    try:
        # The base loader keeps class names such as 007 and no as they were typed.
        names = name == "protect" and value != "null"
        parsed = yaml.load(value, yaml.BaseLoader if names else yaml.SafeLoader)
    except yaml.YAMLError:
        raise JouleRouteError(f"The value of {name} is not valid YAML: {value}") from None
    try:
        return float(parsed) if isinstance(parsed, str) else parsed  # YAML reads 1e-2 as text
    except ValueError:
        return parsed


def suggestion(name: str, names: Collection[str]) -> str:
    near = difflib.get_close_matches(name, names, n=1)
    return f" Did you mean {near[0]}?" if near else ""


def _checked(name: str, value: Any) -> Any:
    if name not in _TYPES:
        raise JouleRouteError(f"There is no setting {name!r}.{suggestion(str(name), _TYPES)}")
    if isinstance(value, Path) or (name.endswith("_column") and type(value) is int):
        value = str(value)
    value = list(value) if isinstance(value, tuple | range) else value
    if value is not None and (name == "protect" or (name, type(value)) == ("text_column", list)):
        named = value if isinstance(value, list) else [value]
        value = [str(one) if type(one) in (int, float) else one for one in named]
    if complaint := _complaint(name, value):
        raise JouleRouteError(f"The setting {name} cannot be {value!r}: {complaint}.")
    if name == "meter":
        check_name(value)
    if name in ("tolerance", "best_tolerance", "max_loss") and value and value >= 1:
        raise JouleRouteError(f"{name} is a share below 1, such as 0.02, not {value}.")
    if name.endswith("seeds") and len(value) > MOST_SEEDS:
        raise JouleRouteError(f"{name} has {len(value):,} seeds, and the limit is {MOST_SEEDS}.")
    if name.endswith("seeds") and len(set(value)) < len(value):
        raise JouleRouteError(f"{name} repeats a seed, which would understate the spread.")
    return value


def _complaint(name: str, value: Any) -> str | None:
    """Why this setting cannot take this value, if it cannot."""
    try:
        TypeAdapter(_TYPES.get(name, Any)).validate_python(value, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        return first["msg"].replace("Input", repr(first["input"]) if first["loc"] else "it")
    return "it should have at least one item" if value == [] else None
