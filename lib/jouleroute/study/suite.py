"""The suite's plan, and which of its runs a folder still lacks.

A suite is one run folder. Each task and seed is a stage in it, named as in `r8-2`.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jouleroute.errors import JouleRouteError
from jouleroute.files import BUNDLED, cache_folder, content_hash, write_file
from jouleroute.study import manifest as manifests
from jouleroute.study import suite_tasks as tasks
from jouleroute.study.run import Run, refuse_unknown_parameters
from jouleroute.study.settings import Settings, parse, suggestion
from jouleroute.userdata.limits import MIN_TEXTS

PUBLISHED = BUNDLED / "data" / "suite"


@dataclass(frozen=True)
class Plan:
    """By task, the backbone and the most rows to draw. `changes` go on top of `settings`."""

    models: dict[str, str]
    rows: dict[str, int]
    seeds: list[int]
    settings: dict[str, Any]  # of every run
    processes: int
    rounds: int  # in each process
    round_tokens: int
    rehearsal: bool = False
    changes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for rows in self.rows.values():
            if type(rows) is not int or rows < MIN_TEXTS:
                raise JouleRouteError(f"rows is a whole number from {MIN_TEXTS}, not {rows!r}.")
        if not isinstance(self.rehearsal, bool):
            raise JouleRouteError(f"rehearse is true or false, not {self.rehearsal!r}.")
        if not isinstance(self.changes, dict):
            raise JouleRouteError("changes maps settings to values, as in {max_loss: 0.01}.")
        Settings("").changed(self.settings | self.changes)

    def terms(self, task: str) -> dict[str, Any]:
        """What a run of this task is made under. A model's folder goes by its last name alone."""
        shared = {k: v for k, v in asdict(self).items() if k not in ("models", "seeds")}
        return shared | {"model": Path(self.models[task]).name, "rows": self.rows[task]}


class Job(NamedTuple):
    """One task and seed. `work` holds its texts and models, which the evidence must not."""

    task: str
    seed: int
    work: Path

    @property
    def name(self) -> str:
        return f"{self.task}-{self.seed}"

    @property
    def test(self) -> Path:
        """The test rows, which the job's own run is never given."""
        return self.work / "test.csv"


def jobs(plan: Plan, wanted_tasks: Any = None, seeds: Any = None, only: Any = None) -> list[Job]:
    """The plan's runs, every task's first seed first. Each filter may be one value or a list."""
    refuse_unknown_parameters("07", ())
    wanted_tasks, seeds = _listed(wanted_tasks) or [*plan.models], _listed(seeds) or plan.seeds
    _require_known("task", wanted_tasks, [*plan.models])
    if not all(str(seed).isdigit() for seed in seeds):
        raise JouleRouteError(f"A seed is a whole number from 0, and these are {seeds}.")
    found = [
        Job(
            task, seed, cache_folder() / "suite" / content_hash([plan.terms(task), task, seed])[:16]
        )
        for seed in dict.fromkeys(map(int, seeds))
        for task in plan.models
        if task in wanted_tasks
    ]
    _require_known("run", _listed(only), [job.name for job in found])
    return [job for job in found if not only or job.name in _listed(only)]


def finished(run: Run) -> list[str]:
    """The names of the runs that a suite's folder holds."""
    return sorted(s for s in run.manifest["stages"] if s.rpartition("-")[0] and run.done(s))


def remaining(
    plan: Plan, wanted: list[Job], folder: str | Path
) -> Iterator[tuple[Job, dict[str, Any]]]:
    """Each job that `folder` lacks, and the settings of its run. It says how long is left."""
    done = finished(held := Run(folder)) if manifests.stored(folder) else []
    for name in done:
        facts = held.facts(name)
        if facts["task"] not in plan.models or facts["plan"] != plan.terms(facts["task"]):
            raise JouleRouteError(f"{folder} holds {name} under another plan. Give another folder.")
    todo = [job for job in wanted if job.name not in done]
    # All are read first, so that a missing file shows before hours are spent.
    drawn = [tasks.draw(job.task, plan.rows[job.task], job.seed, plan.rehearsal) for job in todo]
    sizes = [train.text.str.len().sum() for train, _ in drawn]  # time grows with the text
    began = time.monotonic()
    for number, (job, tables) in enumerate(zip(todo, drawn)):
        left = "The time left is known after the first."
        if number:
            minutes = (time.monotonic() - began) / 60 * sum(sizes[number:]) / sum(sizes[:number])
            left = f"About {minutes:,.0f} minutes are left."
        place = len(wanted) - len(todo) + number + 1
        print(f"Run {place} of {len(wanted)}: {job.name}. {left}", file=sys.stderr, flush=True)
        data = job.work / "train.csv"
        for path, table in zip((data, job.test), tables):
            write_file(path, table.to_csv(index=False, lineterminator="\r\n"))
        own = {"data": data, "out": job.work / "run", "model": plan.models[job.task]}
        yield job, own | {"split_seed": job.seed} | plan.settings | plan.changes


def gather(plan: Plan, run_dir: str | Path | None, evidence: str | Path | None) -> Run:
    """Begin notebook 07 on every run that `run_dir` holds or, by default, on the published ones."""
    run = Run.begin("07", "suite", run_dir, evidence=evidence or (None if run_dir else PUBLISHED))
    if run.measuring:
        names = finished(run)
        for file in [file for name in names for file in run.manifest["stages"][name]["files"]]:
            run.use_log(file)  # so that a reader of this evidence gets them with the notebook's own
    else:
        names = run.facts("suite")["runs"]
    run.save_facts("suite", {"tasks": [*plan.models], "runs": names, "seeds": plan.seeds})
    return run


def lacking(run: Run) -> str:
    """In words, which of the planned runs were not gathered, or nothing if all were."""
    facts, missing = run.facts("suite"), dict[str, list[str]]()
    for task in facts["tasks"]:
        seeds = [seed for seed in facts["seeds"] if f"{task}-{seed}" in facts["runs"]]
        if len(seeds) < len(facts["seeds"]):
            count = f"{len(seeds)} of {len(facts['seeds'])} seeds" if seeds else "no run"
            missing.setdefault(count, []).append(tasks.SOURCES[task].title)
    return "; ".join(
        f"{count} for {'every task' if len(names) == len(facts['tasks']) else ', '.join(names)}"
        for count, names in missing.items()
    )


def processors(run: Run) -> list[str]:
    """The processors that the gathered runs were timed on."""
    names = run.facts("suite")["runs"]
    return sorted({run.measurement(name)["hardware"]["processor"] for name in names})


def departures(plan: Plan, run: Run) -> list[str]:
    """In words, how the gathered runs differ from `plan`."""
    found = [f"Fewer runs than planned: {missing}."] if (missing := lacking(run)) else []
    if len(used := processors(run)) > 1:
        found.append(f"Timed on {' and '.join(used)}, so compare times only within a run.")
    for facts in map(run.facts, run.facts("suite")["runs"]):
        planned = plan.terms(facts["task"]) | {"rehearsal": False, "changes": {}}
        found += [f"Run with {k} {v}." for k, v in facts["plan"].items() if v != planned[k]]
    return list(dict.fromkeys(found))


def _listed(value: Any) -> list[Any]:
    value = parse("a list", value)  # papermill's -p gives one as text
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _require_known(kind: str, names: list[Any], known: list[str]) -> None:
    if unknown := [str(name) for name in names if name not in known]:
        hint = suggestion(unknown[0], known) or f" It has {', '.join(known)}."
        raise JouleRouteError(f"The suite has no {kind} {unknown[0]!r}.{hint}")
