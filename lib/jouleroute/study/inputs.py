"""Get what a study's settings name: its data and its models."""

import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from jouleroute.backbones import sources
from jouleroute.data.task import Task
from jouleroute.errors import JouleRouteError
from jouleroute.exits.selection import positions
from jouleroute.models.trained_on import TrainedOn
from jouleroute.study import benchmarks
from jouleroute.study import settings as studies
from jouleroute.study.settings import Settings
from jouleroute.text import QuotingWarning


def load_task(settings: Settings) -> Task:
    """The first study's rows: `train`, `tune`, `certify` and `report`."""
    source = sources.inspect(settings.spec(settings.model, settings.adapter))
    if settings.own_data:
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always", UserWarning)
            task = _own_task(settings, source.classes)
        ours = [one.message for one in raised if one.category in (UserWarning, QuotingWarning)]
        messages = (m.unquoted if isinstance(m, QuotingWarning) else str(m) for m in ours)
        task.warnings.extend(dict.fromkeys(messages))
        for message in task.warnings:
            warnings.warn(message, stacklevel=1)
    else:
        task = benchmarks.sst2() if settings.task == "sst2" else benchmarks.sentiment_sample()
        if source.classes and len(source.classes) != len(task.classes):
            count = len(source.classes)
            raise JouleRouteError(f"{settings.model} has {count} classes; this task has two.")
    positions(settings.protect, task.classes)  # a misspelt class is refused before any training
    if settings.train_rows:
        task.splits["train"] = task.splits["train"].sample(settings.train_rows, settings.split_seed)
    return task


def load_intents(settings: Settings) -> Task:
    if settings.intents is None:
        raise JouleRouteError("This study has no intent data, so notebook 05 does not apply.")
    return benchmarks.banking77() if settings.intents == "banking77" else benchmarks.intent_sample()


def obtain(settings: Settings, stages: Collection[str] = ("01", "05", "06a", "06")) -> None:
    """Fetch everything that these notebooks need, or raise naming all that is missing."""
    models: list[sources.ModelSpec] = []
    loaders: list[Callable[[Settings], object]] = []
    if set(stages) - {"04", "05"}:
        models.append(settings.spec(settings.model, settings.adapter))
        loaders.append(load_task)
    if "05" in stages and settings.intents:
        models += [settings.spec(settings.decoder), settings.spec(settings.sentence_encoder)]
        loaders.append(load_intents)
    if "06a" in stages and settings.exit_adapter:
        models.append(settings.spec(settings.exit_base or settings.model, settings.exit_adapter))
    if "06" in stages:
        models += map(settings.spec, filter(None, (settings.rival, settings.narrow_adapter)))
    missing = []
    checks: list[Callable[[], object]] = [partial(sources.inspect, spec) for spec in models]
    checks += [partial(load, settings) for load in loaders]
    for check in checks:
        try:
            check()
        except JouleRouteError as error:
            missing.append(str(error))
    if missing:
        raise JouleRouteError("\n".join(dict.fromkeys(missing)))
    if settings.train:
        source = sources.inspect(settings.spec(settings.model, settings.adapter))
        if source.config["model_type"] not in sources.ENCODERS:
            raise JouleRouteError(f"--train is for encoders, and {settings.model} is a decoder.")
    for spec in models:  # weights come last, once nothing else can refuse the run
        base = sources.inspect(spec).spec
        sources.locate(base.name, base.revision, weights=True)


def first_available() -> tuple[Settings, str]:
    """The first bundled study whose models and data can be had, and a sentence saying why."""
    reasons = []
    for name in studies.FALLBACKS:
        settings = studies.load(name)
        try:
            obtain(settings)
        except JouleRouteError as error:
            # The first sentence is the cause; the rest is advice.
            reasons.append(f"For {name}: {str(error).split('. ')[0].splitlines()[0].rstrip('.')}.")
            last = error
        else:
            chosen = (
                f"No study was named, and {name} is the first with its models and data at hand."
            )
            return settings, " ".join([chosen, *reasons])
    raise JouleRouteError(f"No study can run here. Even sample lacks something:\n{last}")


def _own_task(settings: Settings, model_classes: list[str] | None) -> Task:
    from jouleroute.userdata import own, usable
    from jouleroute.userdata.columns import Wanted

    if not settings.data:
        raise JouleRouteError("This study names no data. Give --data FILE.")
    others = {role: getattr(settings, f"{role}_column") for role in ("label", "pair", "group")}
    wanted = Wanted.of(settings.text_column, **others)
    read = usable.read(settings.data, settings.test_data, wanted, settings.encoding)
    classes, class_of = own.classes_of(read, model_classes, settings.label_map or {})
    trained_on = _trained_on(settings)
    more = None
    if settings.unlabelled:
        more = own.read_unlabelled(settings.unlabelled, read[0], settings.encoding)
    split = (settings.shares, settings.split_seed, trained_on)
    return own.as_task(read, classes, class_of, *split, more)


def _trained_on(settings: Settings) -> TrainedOn:
    """The rows that any of the study's models was trained on, as far as we trained it."""
    record = TrainedOn()
    specs = [settings.spec(settings.model, settings.adapter)]
    specs += map(settings.spec, filter(None, (settings.rival, settings.narrow_adapter)))
    if settings.exit_adapter:
        specs.append(settings.spec(settings.exit_base or settings.model, settings.exit_adapter))
    for spec in specs:
        try:
            with warnings.catch_warnings(action="ignore"):  # they are not about the data
                source = sources.inspect(spec)
        except JouleRouteError:  # it answers no row, and whatever loads it says why
            continue
        record |= TrainedOn.model(source)
    return record


def recorded_task(settings: Settings, facts: Mapping[str, Any]) -> Task:
    """The task again, if it still has the rows that notebook 01 recorded in `facts`."""
    task = load_task(settings)
    if any(facts["hashes"].get(name, digest) != digest for name, digest in task.hashes.items()):
        raise JouleRouteError("The data has changed since this run. Run it again from notebook 01.")
    if task.split_hash != facts["ids_sha256"]:
        raise JouleRouteError(
            "This run's rows were split otherwise than they would be now, as by an earlier release "
            "that had other rules for related or unlabelled rows. Run it again from notebook 01."
        )
    return task
