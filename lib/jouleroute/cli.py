"""The `jouleroute` command: parse the arguments, call the library, and print.

Each command imports what it needs when it runs, so that --help is instant.
"""

import argparse
import json
import os
import signal
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jouleroute.errors import JouleRouteError

if TYPE_CHECKING:
    from jouleroute.routing.router import Router

# The exit statuses of `audit`, so that a scheduled job never takes an error for a verdict.
REFUTED, AUDIT_FAILED = 1, 2
# Settings that have a flag of their own. Every setting can also be given with -p.
SETTING_FLAGS = {
    "data": ("FILE", "your own table, file of lines, or Hub data set"),
    "model": ("ID_OR_FOLDER", "a plain or fine-tuned model, or a peft adapter"),
    "test_data": ("FILE", "your own test split"),
    "text_column": ("C", "the column of texts"),
    "pair_column": ("C", "the column with the second text of a pair, or `none`"),
    "label_column": ("C", "the column of labels, or `none`"),
    "group_column": ("C", "rows that share this column go to one split, and count as one"),
    "label_map": ("A=B,...", "rename a fine-tuned model's labels: LABEL_0=refund,LABEL_1=other"),
    "encoding": ("NAME", "the file's encoding, where it cannot be told"),
    "tolerance": ("SHARE", "the share of answers that may differ from full depth (default 0.02)"),
}
AddArgument = Callable[..., Any]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    failed = AUDIT_FAILED if arguments.action is audit else 1
    # Ending by exception lets a run stop its kernel and its sampler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning_once, set())
            status = arguments.action(arguments) or 0
        print(end="", flush=True)  # A full disk may show only now.
        return status
    except (JouleRouteError, OSError) as error:
        if isinstance(error, BrokenPipeError) and arguments.action is not audit:
            return _end(0)  # The reader, such as `head`, has all that it wants.
        return _end(failed, f"jouleroute: {error}\n")
    except KeyboardInterrupt:
        return _end(130, "jouleroute: interrupted\n")
    except Exception:
        return _end(failed, traceback.format_exc())


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="jouleroute", description="Measure what early exit saves a transformer classifier."
    )
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[Namespace], int | None]) -> AddArgument:
        added = commands.add_parser(action.__name__, help=action.__doc__)
        added.description = action.__doc__
        added.set_defaults(action=action)
        return added.add_argument

    add = command(run)
    add("study", nargs="?", metavar="STUDY", help="original, portable, sample, or a YAML file")
    add("--out", metavar="DIR", help="the run folder (default runs/STUDY)")
    add("--from", dest="from_run", metavar="RUN", help="reuse what is still valid in this run")
    add("--evidence", metavar="RUN", help="measure nothing: read the measurements of this run")
    add("--train", action="store_true", help="train the backbone to exit early first")
    add("--protect", action="append", metavar="CLASS", help="certify within this class too")
    add("--only", metavar="02,04", help="run just these notebooks")
    add("--no-report", action="store_true", help="save the results without rendering them")
    add("-p", nargs=2, action="append", metavar=("NAME", "VALUE"), help="change a setting (YAML)")
    _add_setting_flags(add)

    add = command(preview)
    add("file", nargs="?", metavar="FILE", help="the same as --data FILE")
    _add_setting_flags(add, without=("model", "tolerance"))

    add = command(report)
    add("run", metavar="RUN", type=Path)

    add = command(verify)
    add("run", metavar="RUN", type=Path)

    add = command(compare)
    add("runs", nargs="+", metavar="RUN", type=Path)

    add = command(route)
    add("router", metavar="ROUTER", type=Path, help="a saved or an exported router")
    add("file", nargs="?", metavar="FILE", help="a table, or lines (default: standard input)")
    add("--probabilities", action="store_true", help="add each class's probability")
    add("--threshold", type=float, metavar="T", help="0 is full depth on an entropy gate")
    add("--tolerance", type=float, metavar="SHARE", help="use the threshold certified for this")
    add("--battery", type=float, metavar="LEVEL", help="from 1 (full) to 0: raises the threshold")
    _add_loading_flags(add)
    _add_input_flags(add)

    add = command(export)
    add("router", metavar="ROUTER", type=Path)
    add("folder", metavar="DIR", type=Path)
    add("--precision", default="float32", choices=("float32", "int8"), help="default float32")
    add("--tolerance", type=float, metavar="SHARE", help="use the threshold certified for this")
    add("--data", metavar="FILE", help="texts to certify the file on (default: the run's, in int8)")
    add("--model", metavar="FOLDER", help="where the backbone is, if it has moved")
    add("--group-column", metavar="C", help="rows of --data that share this column count as one")
    _add_input_flags(add)

    add = command(audit)
    add("router", metavar="ROUTER", type=Path, help="a saved or an exported router")
    add("file", metavar="FILE", help="recent texts, as a table or lines; labels are not needed")
    add("--save", metavar="DIR", type=Path, help="write a router certified on these texts")
    add("--tolerance", type=float, metavar="SHARE", help="default: the certificate's")
    add("--reference", metavar="ROUTER", help="compare with this float32 router's full depth")
    add("--group-column", metavar="C", help="rows that share this column count as one")
    _add_loading_flags(add)
    _add_input_flags(add)

    add = command(bench)
    add("run", metavar="RUN", type=Path)
    add("--repeats", type=int, default=3, metavar="N", help="interleaved repeats (default 3)")

    add = command(joules)
    add("log", metavar="LOG", type=Path)

    command(doctor)
    return top


def run(arguments: Namespace) -> None:
    """Run a study's notebooks and render its report."""
    from jouleroute.pipeline import run_study
    from jouleroute.study import settings

    given = [(name, getattr(arguments, name)) for name in SETTING_FLAGS]
    pairs = [pair for pair in given if pair[1] is not None] + (arguments.p or [])
    changes = {name: settings.parse(name, value) for name, value in pairs}
    changes |= {"train": True} if arguments.train else {}
    changes |= {"protect": arguments.protect} if arguments.protect else {}
    settings.Settings("").changed(changes)  # a mistake shows before anything is fetched
    finished = run_study(
        arguments.study,
        out=arguments.out,
        from_run=arguments.from_run,
        only=arguments.only.split(",") if arguments.only else None,
        evidence=arguments.evidence,
        report=not arguments.no_report,
        **changes,
    )
    print(finished.folder if arguments.no_report else finished.folder / "index.html")


def preview(arguments: Namespace) -> None:
    """Show as JSON how a run would read and split a table. It needs no model."""
    from jouleroute.data import own, usable
    from jouleroute.data.columns import Wanted
    from jouleroute.study import settings

    if bool(arguments.file) == bool(arguments.data):
        raise JouleRouteError("Give one file to preview, as FILE or as --data FILE.")
    columns = arguments.text_column, arguments.label_column, arguments.pair_column
    wanted = Wanted(*columns, group=arguments.group_column)
    data = arguments.file or arguments.data
    read = usable.read(data, arguments.test_data, wanted, arguments.encoding)
    label_map = settings.parse("label_map", arguments.label_map) if arguments.label_map else {}
    shown = own.preview(read, label_map)
    print(json.dumps(shown, indent=1, ensure_ascii=sys.stdout.encoding != "utf-8"))


def report(arguments: Namespace) -> None:
    """Render a run's report again, running no model."""
    from jouleroute.report.rendering import render

    print(render(arguments.run))


def verify(arguments: Namespace) -> None:
    """Recompute a run's tables from its head outputs, timings and raw logs."""
    from jouleroute.study.run import Run
    from jouleroute.tables import verify

    files, tables = verify.verify(arguments.run)
    print(f"{arguments.run} verifies: {files} files are as recorded, and {tables} tables follow.")
    if names := verify.hashed_only(Run(arguments.run)):
        print(f"Checked by hash alone, as they are no longer made this way: {', '.join(names)}.")
    if None in Run(arguments.run).manifest["report"].values():
        print("Its report was rendered before reports were hashed, and could not be checked.")


def compare(arguments: Namespace) -> None:
    """Print what differs between runs, and their headline figures side by side."""
    from jouleroute.report.comparing import compare_runs

    print(compare_runs(arguments.runs))


def route(arguments: Namespace) -> None:
    """Classify each row or line, and print a JSON line for it: label, layer, confidence."""
    from jouleroute.data import incoming
    from jouleroute.routing.router import TEXTS_AT_ONCE

    router = _load_router(arguments)
    gate = {name: getattr(arguments, name) for name in ("threshold", "tolerance", "battery")}
    router([], **gate)  # a bad gate is refused before any input is awaited
    for texts in incoming.batches(size=TEXTS_AT_ONCE, **_input(arguments.file, arguments, router)):
        answers = router.answers(texts, **gate)
        for decision, shares in zip(router.decisions(answers), answers.probabilities.astype("f4")):
            line = decision._asdict()
            if arguments.probabilities:
                line["probabilities"] = dict(zip(router.classes, shares.tolist()))
            print(json.dumps(line))
        sys.stdout.flush()


def export(arguments: Namespace) -> None:
    """Write a router as one ONNX file, with its tokenizer and its certificate."""
    from jouleroute.data import incoming
    from jouleroute.files import read_json
    from jouleroute.routing import certifying, saved
    from jouleroute.routing.router import Router
    from jouleroute.study.certifying_rows import certifying_texts

    columns = (arguments.text_column, arguments.pair_column, arguments.group_column)
    if not arguments.data and (any(columns) or arguments.encoding):
        raise JouleRouteError("The columns and the encoding describe --data, which was not given.")
    router, texts = Router.load(arguments.router, arguments.model, device="cpu"), None
    folder = arguments.folder.expanduser()
    if arguments.data:
        source = _input(arguments.data, arguments, router)
        texts, groups = incoming.read_all(group_column=arguments.group_column, **source)
        if groups is not None:
            texts = certifying.distinct(router, texts, groups)
    elif arguments.precision == "int8" and router.guarantee:
        texts = certifying_texts(arguments.router)
    router.export(folder, arguments.precision, texts, tolerance=arguments.tolerance)
    config = read_json(folder / saved.EXPORT)
    shown = {key: config[key] for key in ("gate", "threshold", "certified", "certificate")}
    print(json.dumps({"folder": str(arguments.folder), "precision": arguments.precision} | shown))


def audit(arguments: Namespace) -> int:
    """Test a router's certificate on new texts. Exits 1 if it is refuted, and 2 on an error."""
    from jouleroute.data import incoming
    from jouleroute.routing.router import Router

    router = _load_router(arguments)
    source = _input(arguments.file, arguments, router)
    texts, groups = incoming.read_all(group_column=arguments.group_column, **source)
    reference = Router.load(arguments.reference) if arguments.reference else None
    result = router.audit(
        texts, arguments.save, tolerance=arguments.tolerance, reference=reference, groups=groups
    )
    print(json.dumps(asdict(result)))
    return REFUTED if result.holds is False else 0


def bench(arguments: Namespace) -> None:
    """Time a run's routers against transformers, ONNX Runtime, OpenVINO and its rivals."""
    from jouleroute.measure.bench import benchmark
    from jouleroute.report.comparisons import as_text
    from jouleroute.report.rendering import render
    from jouleroute.study.folder import locked
    from jouleroute.study.run import Run

    with locked(Run(arguments.run).folder):
        rendered = (arguments.run / "index.html").exists()
        run = benchmark(arguments.run, arguments.repeats)
        for sentence in run.measurement("bench")["absent"]:
            print(sentence, file=sys.stderr)
        print(as_text(run), flush=True)
        if rendered:  # the table belongs in the report
            render(arguments.run)


def joules(arguments: Namespace) -> None:
    """Total a powermetrics, RAPL or NVML log."""
    from jouleroute.energy.meters import read_log

    log = read_log(arguments.log)
    totals = {name: getattr(log, name) for name in ("samples", "seconds", "joules", "field")}
    print(json.dumps(totals))


def doctor(arguments: Namespace) -> None:
    """Check the device, meter, Quarto, data and models."""
    from jouleroute.doctor import examine

    for subject, finding in examine():
        print(f"{subject:17} {finding}", flush=True)


def _add_setting_flags(add: AddArgument, without: Sequence[str] = ()) -> None:
    for name, (value, meaning) in SETTING_FLAGS.items():
        if name not in without:
            add(f"--{name.replace('_', '-')}", metavar=value, help=meaning)


def _add_loading_flags(add: AddArgument) -> None:
    add("--model", metavar="FOLDER", help="where the backbone is, if it has moved")
    add("--precision", help="float32 (default), int8 (CPU) or float16 (GPU)")
    add("--device", default="auto", help="mps, cuda or cpu")


def _load_router(arguments: Namespace) -> "Router":
    from jouleroute.routing.router import Router

    options = {"device": arguments.device, "precision": arguments.precision}
    return Router.load(arguments.router, arguments.model, **options)


def _add_input_flags(add: AddArgument) -> None:
    add("--text-column", metavar="C", help="the column of texts")
    add("--pair-column", metavar="C", help="the column with the second text of a pair, or `none`")
    add("--encoding", metavar="NAME", help="the input's encoding, where it cannot be told")


def _input(file: str | None, arguments: Namespace, router: "Router") -> dict[str, Any]:
    """The keyword arguments with which `data.incoming` reads `file` for this router."""
    flags = {name: getattr(arguments, name) for name in ("text_column", "pair_column", "encoding")}
    if router.pairs is False:  # a column that is named like a pair's is then just another column
        flags["pair_column"] = flags["pair_column"] or "none"
    return {"source": sys.stdin.buffer if file in (None, "-") else file, **flags}


def _show_warning_once(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    # The "once" filter forgets what it has shown whenever a library changes the filters.
    if str(message) not in shown:
        shown.add(str(message))
        print(f"jouleroute: warning: {message}", file=sys.stderr)


def _end(status: int, message: str = "") -> int:
    """Print the message, and drop any output that cannot be written.

    Python would try to write it again as it exits, and replace our status with 120.
    """
    with suppress(OSError):
        print(message, end="", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        try:
            print(end="", file=stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status
