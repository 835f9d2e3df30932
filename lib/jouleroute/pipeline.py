"""Run a study: its notebooks in order through papermill, then the report."""

import logging
import sys
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from jouleroute.backbones import sources
from jouleroute.devices import choose_device, hardware
from jouleroute.errors import JouleRouteError
from jouleroute.files import BUNDLED, content_hash, read_json
from jouleroute.report import quarto
from jouleroute.study import branching, inputs, provenance, readable, undoing
from jouleroute.study.folder import is_executed_copy, require_outside
from jouleroute.study.run import Run, open_run
from jouleroute.study.stages import NOTEBOOKS, applicable, needs
from jouleroute.tables import UpToDateRun


def run_study(
    study: str | None = None,
    *,
    out: str | Path | None = None,
    from_run: str | Path | None = None,
    only: Collection[str] | None = None,
    report: bool = True,
    evidence: str | Path | None = None,
    **settings: Any,
) -> Run:
    """What `jouleroute run` does. `data` and `test_data` may also be DataFrames."""
    with ExitStack() as stack:
        for name in ("data", "test_data"):
            if isinstance(settings.get(name), pd.DataFrame):
                # Notebooks run in other processes, and a run folder keeps no user's text.
                path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "table.parquet"
                frame = settings[name].rename(columns=str)
                mixed = [column for column, kind in frame.dtypes.items() if kind == "object"]
                frame.astype(dict.fromkeys(mixed, "string")).to_parquet(path)
                settings[name] = str(path)
        if from_run and evidence:
            raise JouleRouteError("Give --from or --evidence, not both.")
        source = Run(evidence) if evidence else None
        if from_run:
            run = branching.branch(Run(from_run), study, out, settings)
        else:
            run = open_run(study, out, settings, only is not None, evidence)
        stages = _stages(run, only, source)
        _require_no_own_notebooks(run, stages)
        require_outside(run.folder, run.manifest, run.settings.models())
        if not source:
            if "01" in stages and not from_run:
                readable.choose_model(run)
            inputs.obtain(run.settings, stages)
            _warn_of_flattery(run)
        if report:
            try:
                quarto.command()
            except JouleRouteError as error:
                _say(f"The results will be saved, but not rendered. {error}")

        run.folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(run.folder / ".run.lock", timeout=0))
        except Timeout:
            raise JouleRouteError(f"Another run is writing to {run.folder}.") from None
        if from_run:
            stack.enter_context(branching.removed_on_failure(Run(from_run), run.folder))
        meter = None if source else _meter(run, stages, stack)
        if from_run:
            branching.fill(Run(from_run), run)
        with undoing.put_back_on_failure(run.folder):
            run.adopt_settings()
            for stage in stages:
                _execute(Run(run.folder), stage, meter, source, forced=only is not None)
            if source and source.done("bench"):
                _borrow_benchmark(Run(run.folder), source)
    from jouleroute.report.advice import closing_words
    from jouleroute.report.rendering import render

    try:
        if report:
            render(run.folder)
    finally:  # a report that cannot be rendered does not withhold the verdict
        _say(closing_words(UpToDateRun(run.folder)))
    return Run(run.folder)


def _stages(run: Run, only: Collection[str] | None, source: Run | None) -> list[str]:
    possible = [stage for stage in applicable(run.settings) if not source or source.done(stage)]
    if source and not possible:
        source.require("01")
    if only is None:
        return possible
    wanted = {str(stage).strip().zfill(2) for stage in only}
    if unknown := sorted(wanted - set(possible)):
        raise JouleRouteError(f"This study has notebooks {', '.join(possible)}, not {unknown[0]}.")
    for stage in [] if source else sorted(wanted):
        for needed in set(needs(stage, run.settings)) - wanted:
            run.require(needed)
    return [stage for stage in possible if stage in wanted]


def _require_no_own_notebooks(run: Run, stages: list[str]) -> None:
    for path in (run.folder / "notebooks" / NOTEBOOKS[stage] for stage in stages):
        if path.exists() and not is_executed_copy(path):
            raise JouleRouteError(f"A run would overwrite {path}, which is yours. Move it away.")


def _meter(run: Run, stages: list[str], stack: ExitStack) -> str | None:
    """The meter's name, with permission to use it until the run ends."""
    if not {"03", "06"} & set(stages):
        return None
    from jouleroute.energy.meters import find_meter, permission

    device = choose_device(run.settings.device)
    stack.enter_context(permission(run.settings.meter, device))
    meter, about = find_meter(run.settings.meter, device)
    _say(about)
    return meter.name if meter else None


def _borrow_benchmark(run: Run, source: Run) -> None:
    if run.settings.tolerance != source.settings.tolerance:
        _say("The benchmark is left out: it timed routers certified for another tolerance.")
    elif not run.done("bench") and all(run.done(s) == source.done(s) for s in NOTEBOOKS):
        run.borrow(source, "bench")


def _execute(run: Run, stage: str, meter: str | None, evidence: Run | None, forced: bool) -> None:
    import papermill

    name = NOTEBOOKS[stage]
    source, target = BUNDLED / "notebooks" / name, run.folder / "notebooks" / name
    parameters = {"run_dir": str(run.folder)}
    if evidence:
        parameters["evidence"] = str(evidence.folder)
        measured_by = [evidence.manifest["stages"][stage]["identity"]]
    else:
        measured_by = [
            hardware(choose_device(run.settings.device)),
            stage in ("03", "06") and meter,
        ]
    context = content_hash([provenance.code_hash(source), *measured_by])
    unchanged = run.done(stage) and run.manifest["stages"][stage]["context"] == context
    # 01 always runs: it is what notices that the data or the weights have changed.
    if unchanged and run.intact(stage) and stage != "01" and not forced:
        _say(f"{name}: up to date")
        return
    _say(f"{name}: running")
    target.parent.mkdir(exist_ok=True)
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    # Written aside, so that a killed run leaves no cut-off notebook to be taken for a user's own.
    scratch = target.with_name(f".{name}")
    try:
        papermill.execute_notebook(
            # papermill formats its paths as templates.
            *(str(path).replace("{", "{{").replace("}", "}}") for path in (source, scratch)),
            parameters=parameters,
            progress_bar=False,
            log_output=True,
            stderr_file=sys.stderr,
            start_timeout=300,
            # A kernel is interrupted as it is shut down, and would log that as an error.
            extra_arguments=["--log-level=CRITICAL"],
        )
    except Exception as error:  # a cell's error, or the kernel's death
        kind, cause = getattr(error, "ename", type(error).__name__), getattr(error, "evalue", error)
        cause = cause if kind == JouleRouteError.__name__ else f"{kind}: {cause}"
        raise JouleRouteError(f"{name} failed: {cause}") from error
    finally:
        with suppress(JouleRouteError):  # a full disk can leave less than a notebook
            read_json(scratch)
            scratch.replace(target)
    run = Run(run.folder)
    if not run.done(stage):  # papermill ends quietly when a cell is interrupted
        _say(f"{name} was interrupted. Run the same command again to go on.")
        raise KeyboardInterrupt
    with run.updating() as manifest:
        manifest["stages"][stage]["context"] = context


def _warn_of_flattery(run: Run) -> None:
    settings = run.settings
    if settings.data and sources.inspect(settings.spec(settings.model, settings.adapter)).classes:
        _say("Warning: any of these rows that the model was trained on will flatter the result.")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
