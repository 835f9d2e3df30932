"""The study: run its notebooks in order through papermill, and then render the report."""

import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from jouleroute.devices import choose_device, hardware
from jouleroute.errors import JouleRouteError
from jouleroute.files import (
    BUNDLED,
    content_hash,
    copy_file,
    read_json,
    write_file,
    write_json,
)
from jouleroute.report import quarto
from jouleroute.study import folder as folders
from jouleroute.study import inputs, opening, reuse
from jouleroute.study import manifest as manifests
from jouleroute.study.executing import execute
from jouleroute.study.model_choice import choose_model
from jouleroute.study.run import Run, open_run
from jouleroute.study.settings import Settings
from jouleroute.study.stages import NOTEBOOKS, applicable, needs
from jouleroute.tables import UpToDateRun

TIMED = ("03", "06", "06b")  # the stages that use a meter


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
    """What `jouleroute run` does. Each file of data may also be a DataFrame."""
    if study == "suite":
        if from_run:
            raise JouleRouteError("The suite takes no --from: each of its runs starts afresh.")
        return Run(_run_suite(out, evidence, only and list(only), settings))
    with ExitStack() as stack:
        for name in ("data", "test_data", "unlabelled"):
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
        earlier = Run(from_run) if from_run else None
        if earlier:
            run = open_run(study, earlier.folder, settings, keep_settings=True)
            folder, key = opening.settle_from(earlier.folder, run.settings, out)
            run.manifest = (manifests.stored(folder) or run.manifest) | {"branch": key}
        else:
            run = open_run(study, out, settings, only is not None, evidence)
            folder = run.folder
        stages = _stages(run, only, source)
        _require_no_own_notebooks(folder, stages)
        folders.require_outside(folder, run.manifest, run.settings.models())
        if not source:
            if "01" in stages and not from_run:
                choose_model(run)
            inputs.obtain(run.settings, stages)
        if report:
            try:
                quarto.command()
            except JouleRouteError as error:
                _say(f"The results will be saved, but not rendered. {error}")

        stack.enter_context(folders.locked(folder))
        draft, forced = folder / folders.DRAFT, only is not None
        with ExitStack() as measuring:
            measuring.enter_context(_explaining_failure(folder, earlier))
            meter = None if source else _meter(run, stages, measuring)
            _open_draft(draft, run, earlier, resume=not forced)
            for stage in stages:
                _execute(Run(draft), stage, meter, source, forced)
                if _only_adds(folder, earlier):
                    _commit(draft)
            if source and source.done("bench"):
                _take_benchmark(Run(draft), source)
        _finish(draft, report)
    return Run(folder)


def _run_suite(out: Any, evidence: Any, only: Any, asked: dict[str, Any]) -> Path:
    """Notebook 07, to which `asked` are parameters. It keeps each run as that finishes."""
    from jouleroute.energy.meters import permission

    folder, name = open_run("suite", out, {}, True, evidence).folder, NOTEBOOKS["07"]
    with ExitStack() as stack:
        if not evidence:
            stack.enter_context(permission(Settings("").meter, "cpu"))
        executed = Path(stack.enter_context(tempfile.TemporaryDirectory())) / name
        parameters = asked | {
            "run_dir": str(folder),
            "evidence": evidence and str(evidence),
            "only": only,
        }
        execute(name, executed, parameters)
        cells = read_json(executed)["cells"]
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        if any(output.get("ename") == "KeyboardInterrupt" for output in outputs):
            _say(f"{name} was interrupted. Run the same command again to go on.")
            raise KeyboardInterrupt
        if not only:
            _require_no_own_notebooks(folder, ["07"])
            copy_file(executed, folder / "notebooks" / name)
    return folder


def _open_draft(draft: Path, run: Run, earlier: Run | None, resume: bool) -> None:
    """Start with all that still holds: from an interrupted command, the folder, and `--from`."""
    if not (resume and manifests.stored(draft)):
        folders.discard(draft)
    for unfinished in draft.glob(f"{folders.DRAFT}-*"):
        folders.discard(unfinished)
    with folders.locked(draft):
        manifest = manifests.stored(draft) or manifests.empty()
        manifest |= {key: run.manifest[key] for key in ("reason", "branch") if key in run.manifest}
        manifest["settings"] = asdict(run.settings)
        reuse.take_valid(draft, manifest, draft.parent)
        if earlier:
            reuse.take_valid(draft, manifest, earlier.folder)


def _has_new_results(folder: Path, earlier: Run | None) -> bool:
    """Whether the draft has finished a stage that neither the folder nor `--from` holds."""

    def results(place: Path) -> set[str]:
        return set(manifests.identities(manifests.stored(place) or manifests.empty()).values())

    known = results(folder) | (results(earlier.folder) if earlier else set())
    return bool(results(folder / folders.DRAFT) - known)


def _only_adds(folder: Path, earlier: Run | None) -> bool:
    """Whether the draft can be shown before the end, as a first run's can, with nothing lost."""
    old, new = manifests.stored(folder) or manifests.empty(), manifests.read(folder / folders.DRAFT)
    loses = old["report"] or manifests.identities(old).keys() - new["stages"].keys()
    return not loses and _has_new_results(folder, earlier)


def _commit(draft: Path) -> None:
    manifest = manifests.read(draft)
    files = [*manifests.listed(manifest), *folders.executed_copies(draft, manifest["stages"])]
    folders.commit_draft(draft, manifest, files)


def _finish(draft: Path, report: bool) -> None:
    """Render the draft, commit it, and give the verdict. A failed report withholds neither."""
    from jouleroute.report.advice import closing_words
    from jouleroute.report.rendering import render

    failure = None
    try:
        if report:
            render(draft)
    except JouleRouteError as error:
        failure = folders.without_drafts(str(error))
    _commit(draft)
    folders.discard(draft)
    _say(closing_words(UpToDateRun(draft.parent)))
    if failure:
        raise JouleRouteError(failure)


@contextmanager
def _explaining_failure(folder: Path, earlier: Run | None) -> Iterator[None]:
    """Say what a failed command leaves. A draft stays only if there is something to resume."""
    draft, before = folder / folders.DRAFT, manifests.stored(folder)
    try:
        yield
    except (JouleRouteError, OSError) as error:
        copied = folders.files_under(earlier.folder, "logs") if earlier else []
        measured = any(f"logs/{log.name}" not in copied for log in draft.glob("**/logs/*"))
        now, resumable = manifests.stored(folder), _has_new_results(folder, earlier)
        if earlier and not (now or resumable or measured):
            shutil.rmtree(draft, ignore_errors=True)
            (folder / folders.LOCK).unlink()
            with suppress(OSError):  # it holds a file of the user's
                folder.rmdir()
            raise JouleRouteError(f"{error}\nNothing was left in {folder}.") from error
        lines = [str(error)]
        if now:
            state = "is as it was" if now == before else "holds the notebooks that finished"
            lines += [f"{folder} {state}."]
        if resumable or now != before:
            lines += ["The same command goes on from where this one stopped."]
        else:
            with suppress(OSError):
                folders.discard(draft)
        raise JouleRouteError("\n".join(lines)) from error
    finally:
        with suppress(OSError):  # on a full disk, the logs wait in the draft
            folders.keep_logs(draft)


def _stages(run: Run, only: Collection[str] | None, source: Run | None) -> list[str]:
    possible = [*filter(source.done, NOTEBOOKS)] if source else applicable(run.settings)
    if source and not possible:
        source.require("01")
    if only is None:
        return possible
    wanted = {str(stage).strip().zfill(2) for stage in only}
    if "06" in wanted:  # it stands for each notebook of that number
        wanted |= {stage for stage in possible if stage.startswith("06")}
    if unknown := sorted(wanted - set(possible)):
        raise JouleRouteError(f"This study has notebooks {', '.join(possible)}, not {unknown[0]}.")
    for stage in [] if source else sorted(wanted):
        for needed in set(needs(stage, run.settings)) - wanted:
            run.require(needed)
    return [stage for stage in possible if stage in wanted]


def _require_no_own_notebooks(folder: Path, stages: list[str]) -> None:
    for path in (folder / "notebooks" / NOTEBOOKS[stage] for stage in stages):
        if path.exists() and not folders.is_executed_copy(path):
            raise JouleRouteError(f"A run would overwrite {path}, which is yours. Move it away.")


def _meter(run: Run, stages: list[str], stack: ExitStack) -> str | None:
    """The meter's name, with permission to use it until the run ends."""
    if not set(TIMED) & set(stages):
        return None
    from jouleroute.energy.meters import find_meter, permission

    device = choose_device(run.settings.device)
    stack.enter_context(permission(run.settings.meter, device))
    meter, about = find_meter(run.settings.meter, device)
    _say(about)
    return meter.name if meter else None


def _take_benchmark(run: Run, source: Run) -> None:
    if run.settings.promise(True) != source.settings.promise(True):
        _say("The benchmark is left out: it timed routers certified for another promise.")
    elif not run.done("bench") and all(run.done(s) == source.done(s) for s in NOTEBOOKS):
        reuse.take_evidence(run.folder, run.manifest, source.folder, "bench", tables=True)


def _execute(run: Run, stage: str, meter: str | None, evidence: Run | None, forced: bool) -> None:
    name = NOTEBOOKS[stage]
    source, target = BUNDLED / "notebooks" / name, run.folder / "notebooks" / name
    # Spelt out, since Path would drop a leading "./", and `without_drafts` looks for the slash.
    parameters = {"run_dir": f"{run.folder.parent}/{run.folder.name}"}
    if evidence:
        parameters["evidence"] = str(evidence.folder)
        measured_by = [evidence.manifest["stages"][stage]["identity"]]
    else:
        measured_by = [
            hardware(choose_device(run.settings.device)),
            stage in TIMED and meter,
        ]
    context = content_hash([manifests.code_hash(source), *measured_by])
    unchanged = run.done(stage) and run.manifest["stages"][stage]["context"] == context
    # 01 always runs: it is what notices that the data or the weights have changed.
    if unchanged and run.intact(stage) and stage != "01" and not forced:
        _say(f"{name}: up to date")
        return
    _say(f"{name}: running")
    if stage in run.manifest["stages"]:
        _set_context(run, stage, "running")  # `Run.finish` clears it
    target.parent.mkdir(exist_ok=True)
    executed = target.with_name(f".{name}")  # papermill saves it after every cell
    execute(name, executed, parameters)
    run = Run(run.folder)
    # papermill ends quietly when a cell is interrupted.
    if not run.done(stage) or run.manifest["stages"][stage]["context"]:
        _say(f"{name} was interrupted. Run the same command again to go on.")
        raise KeyboardInterrupt
    write_file(target, folders.without_drafts(executed.read_text(encoding="utf-8")))
    _set_context(run, stage, context)


def _set_context(run: Run, stage: str, context: str) -> None:
    """Record the code and the machine that a stage ran with, which decide if it is up to date."""
    run.manifest["stages"][stage]["context"] = context
    write_json(run.folder / manifests.NAME, run.manifest)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
