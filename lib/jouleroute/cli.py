"""The study: the `jouleroute` command, which parses, calls the library, and prints.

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
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jouleroute.errors import JouleRouteError

if TYPE_CHECKING:
    from jouleroute.routing.router import Router
    from jouleroute.userdata.columns import Wanted

# The exit statuses of `audit`, so that a scheduled job never takes an error for a verdict.
REFUTED, AUDIT_FAILED = 1, 2
# Settings that have a flag of their own. Every setting can also be given with -p.
SETTING_FLAGS = {
    "data": ("FILE", "your own table, file of lines, or Hub data set"),
    "model": ("ID_OR_FOLDER", "a plain or fine-tuned model, or a peft adapter"),
    "test_data": ("FILE", "your own test split"),
    "unlabelled": ("FILE", "more texts, with no labels: they teach the heads, and certify"),
    "text_column": ("C", "the column of texts; repeat it to join several"),
    "pair_column": ("C", "the column with the second text of a pair, or `none`"),
    "label_column": ("C", "the column of labels, or `none`"),
    "group_column": ("C", "rows that share this column stay together, and count as one"),
    "label_map": ("A=B,...", "rename labels, or a fine-tuned model's: 0=refund,1=other"),
    "encoding": ("NAME", "the file's encoding, where it cannot be told"),
    "max_loss": ("SHARE", "the accuracy that may be lost (with labels, the default is 0.02)"),
    "tolerance": ("SHARE", "the share of answers that may change (default 0.02 with no labels)"),
}
OTHER_COLUMNS = ("label", "pair", "group")
AddArgument = Callable[..., Any]


class Once(argparse.Action):
    """A flag that takes one value. Given several, argparse would silently keep the last."""

    def __call__(self, parser: Any, arguments: Any, value: Any, flag: str | None = None) -> None:
        if getattr(arguments, self.dest) not in (None, value):
            advice = " For one-hot labels, put each row's class in one column."
            parser.error(f"{flag} takes one value.{advice if 'label-column' in str(flag) else ''}")
        setattr(arguments, self.dest, value)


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
    add("study", nargs="?", metavar="STUDY", help="original, portable, sample, suite, or a file")
    add("--out", metavar="DIR", help="the run folder (default runs/STUDY)")
    add("--from", dest="from_run", metavar="RUN", help="reuse what is still valid in this run")
    add("--evidence", metavar="RUN", help="measure nothing: read the measurements of this run")
    add("--train", action="store_true", help="train the backbone to exit early first")
    add("--protect", action="append", metavar="CLASS", help="certify within this class too")
    add("--only", metavar="02,04", help="run just these notebooks, or runs of the suite")
    add("--no-report", action="store_true", help="save the results without rendering them")
    add("-p", nargs=2, action="append", metavar=("NAME", "VALUE"), help="change a setting (YAML)")
    _add_setting_flags(add)

    add = command(preview)
    add("file", nargs="?", metavar="FILE", help="the same as --data FILE")
    _add_setting_flags(add, without=("model", "max_loss", "tolerance"))

    add = command(report)
    add("run", metavar="RUN", type=Path)

    add = command(verify)
    add("run", metavar="RUN", type=Path)

    add = command(compare)
    add("runs", nargs="+", metavar="RUN", type=Path)

    add = command(route)
    add("router", metavar="ROUTER", type=Path, help="a saved or an exported router")
    add("file", nargs="?", metavar="FILE", help="a table, or lines (default: standard input)")
    add("--out", metavar="TABLE", type=Path, help="write FILE's rows with their answers")
    add("--probabilities", action="store_true", help="add each class's probability")
    add("--threshold", type=float, metavar="T", help="0 is full depth on an entropy gate")
    add("--tolerance", type=float, metavar="SHARE", help="use the threshold certified for this")
    add("--battery", type=float, metavar="LEVEL", help="from 1 (full) to 0: raises the threshold")
    add("--max-error", type=float, metavar="SHARE", help="give no label when unsure")
    _add_loading_flags(add)
    _add_input_flags(add)

    add = command(export)
    add("router", metavar="ROUTER", type=Path)
    add("folder", metavar="DIR", type=Path)
    add("--precision", default="float32", choices=("float32", "int8"), help="default float32")
    add("--tolerance", type=float, metavar="SHARE", help="use the threshold certified for this")
    add("--max-loss", type=float, metavar="SHARE", help="the same, for the accuracy that is lost")
    add("--data", metavar="FILE", help="texts to certify the file on (default: the run's, in int8)")
    add("--model", metavar="FOLDER", help="where the backbone is, if it has moved")
    add("--max-error", type=float, metavar="SHARE", help="add the output `answered`")
    _add_input_flags(add, to_count=True)

    add = command(audit)
    add("router", metavar="ROUTER", type=Path, help="a saved or an exported router")
    add("file", metavar="FILE", help="recent texts, as a table or lines; labels are not needed")
    add("--save", metavar="DIR", type=Path, help="write a router certified on these texts")
    add("--tolerance", type=float, metavar="SHARE", help="default: the certificate's")
    add("--max-loss", type=float, metavar="SHARE", help="default: the certificate's")
    add("--reference", metavar="ROUTER", help="compare with this float32 router's full depth")
    add("--max-error", type=float, metavar="SHARE", help="test this bound against the labels")
    _add_loading_flags(add)
    _add_input_flags(add, to_count=True)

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

    if len(arguments.text_column or ()) == 1:
        (arguments.text_column,) = arguments.text_column
    given = [(name, getattr(arguments, name)) for name in SETTING_FLAGS]
    pairs = [pair for pair in given if pair[1] is not None] + (arguments.p or [])
    changes: dict[str, Any] = {}
    for name, typed in pairs:
        value = settings.parse(name, typed)
        if changes.setdefault(name, value) != value:
            raise JouleRouteError(f"{name} is given twice, as {changes[name]!r} and {value!r}.")
    changes |= {"train": True} if arguments.train else {}
    changes |= {"protect": arguments.protect} if arguments.protect else {}
    if not (suite := arguments.study == "suite"):  # whose notebook checks its own parameters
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
    print(finished.folder if arguments.no_report or suite else finished.folder / "index.html")


def preview(arguments: Namespace) -> None:
    """Show as JSON how a run would read and split a table. It needs no model."""
    from jouleroute.study import settings
    from jouleroute.userdata import own, usable

    if bool(arguments.file) == bool(arguments.data):
        raise JouleRouteError("Give one file to preview, as FILE or as --data FILE.")
    data = arguments.file or arguments.data
    read = usable.read(data, arguments.test_data, _wanted(arguments), arguments.encoding)
    label_map = settings.parse("label_map", arguments.label_map) if arguments.label_map else {}
    more = None
    if arguments.unlabelled:
        more = own.read_unlabelled(arguments.unlabelled, read[0], arguments.encoding)
    shown = own.preview(read, label_map, more)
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
    from jouleroute.routing.answering import Answering
    from jouleroute.routing.router import TEXTS_AT_ONCE
    from jouleroute.userdata import incoming, outgoing

    source, out = _source(arguments.file), arguments.out and arguments.out.expanduser()
    if out:
        outgoing.require_writable(out, source)
    router = _load_router(arguments)
    options = (arguments.threshold, arguments.tolerance, arguments.battery, arguments.max_error)
    gate, abstains = router.gate_for(*options), bool(arguments.max_error or router.max_error)
    answering = Answering(router, gate, abstains, arguments.probabilities)
    wanted = replace(_wanted(arguments, router), label="none", group="none")
    if out:
        replaced = ", in place of earlier ones" if out.exists() else ""
        rows = incoming.read(source, wanted, arguments.encoding)
        written = answering.write(out, rows)
        print(f"Wrote {len(rows.texts):,} answers to {out}{replaced}.", file=sys.stderr)
        parts: Iterable[Any] = [] if sys.stdout.isatty() else [written]
    else:
        texts = incoming.batches(source, TEXTS_AT_ONCE, wanted, arguments.encoding)
        parts = map(answering.columns, texts)
    for columns in parts:
        sys.stdout.writelines(f"{json.dumps(record)}\n" for record in answering.records(columns))
        sys.stdout.flush()


def export(arguments: Namespace) -> None:
    """Write a router as one ONNX file, with its tokenizer and its certificate."""
    from jouleroute.exits.selection import Promise
    from jouleroute.files import read_json
    from jouleroute.routing import saved
    from jouleroute.routing.certifying import promise_for
    from jouleroute.routing.router import Router
    from jouleroute.study.certifying_rows import RunRows, rows_of_run
    from jouleroute.userdata import incoming

    described = [getattr(arguments, f"{role}_column") for role in ("text", *OTHER_COLUMNS)]
    if not arguments.data and (any(described) or arguments.encoding):
        raise JouleRouteError("The columns and the encoding describe --data, which was not given.")
    router = Router.load(arguments.router, arguments.model, device="cpu")
    abstains = arguments.max_error is not None
    asked = Promise.checked(arguments.tolerance, arguments.max_loss)
    takes_labels = abstains or promise_for(router.guarantee, asked).max_loss
    int8 = arguments.precision == "int8"
    own = rows_of_run(arguments.router, abstains) if int8 and router.guarantee else RunRows()
    texts, labels, groups = own.certifying, own.labels if takes_labels else None, None
    if arguments.data:
        wanted = _wanted(arguments, router)
        wanted = wanted if takes_labels or wanted.label else replace(wanted, label="none")
        rows = incoming.read(_source(arguments.data), wanted, arguments.encoding)
        texts, labels, groups = rows.texts, _renamed(rows.labels, arguments), rows.groups
    folder = arguments.folder.expanduser()
    terms = {name: getattr(arguments, name) for name in ("tolerance", "max_loss", "max_error")}
    terms |= {"labels": labels, "groups": groups, "calibration": own.training}
    router.export(folder, arguments.precision, texts, **terms)
    config = read_json(folder / saved.EXPORT)
    shown = {key: config[key] for key in ("gate", "threshold", "certified", "certificate")}
    print(json.dumps({"folder": str(arguments.folder), "precision": arguments.precision} | shown))


def audit(arguments: Namespace) -> int:
    """Test and score a router on new texts. Exits 1 if it is refuted, and 2 on an error."""
    from jouleroute.routing.router import Router
    from jouleroute.userdata import incoming

    router = _load_router(arguments)
    rows = incoming.read(_source(arguments.file), _wanted(arguments, router), arguments.encoding)
    result = router.audit(
        rows.texts,
        arguments.save,
        tolerance=arguments.tolerance,
        max_loss=arguments.max_loss,
        reference=Router.load(arguments.reference) if arguments.reference else None,
        groups=rows.groups,
        labels=_renamed(rows.labels, arguments),
        max_error=arguments.max_error,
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
            action: Any = "append" if name == "text_column" else Once
            add(f"--{name.replace('_', '-')}", action=action, metavar=value, help=meaning)


def _add_loading_flags(add: AddArgument) -> None:
    add("--model", metavar="FOLDER", help="where the backbone is, if it has moved")
    add("--precision", help="float32 (default), int8 (CPU) or float16 (GPU)")
    add("--device", default="auto", help="mps, cuda or cpu")


def _load_router(arguments: Namespace) -> "Router":
    from jouleroute.routing.router import Router

    options = {"device": arguments.device, "precision": arguments.precision}
    return Router.load(arguments.router, arguments.model, **options)


def _add_input_flags(add: AddArgument, to_count: bool = False) -> None:
    names = {"text_column", "pair_column", "encoding"}
    names |= {"label_column", "group_column", "label_map"} if to_count else set()
    _add_setting_flags(add, without=[name for name in SETTING_FLAGS if name not in names])


def _renamed(labels: list[str] | None, arguments: Namespace) -> list[str] | None:
    """The labels after --label-map."""
    from jouleroute.study import settings

    if not arguments.label_map:
        return labels
    if labels is None:
        raise JouleRouteError("--label-map has no effect, since no labels are read.")
    renamed = (
        settings.Settings("")
        .changed({"label_map": settings.parse("label_map", arguments.label_map)})
        .label_map
        or {}
    )
    return [renamed.get(label, label) for label in labels]


def _source(file: str | None) -> Any:
    return sys.stdin.buffer if file in (None, "-") else file


def _wanted(arguments: Namespace, router: "Router | None" = None) -> "Wanted":
    """The columns that the flags name, and those that the router remembers."""
    from jouleroute.userdata.columns import Wanted

    named = {role: getattr(arguments, f"{role}_column", None) for role in OTHER_COLUMNS}
    if router and router.pairs is False:  # a column that is named like a pair's is just another
        named["pair"] = named["pair"] or "none"
    return Wanted.of(arguments.text_column, **named, remembered=(router and router.columns) or {})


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
