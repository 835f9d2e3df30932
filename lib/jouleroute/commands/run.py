"""`jouleroute run`."""

from collections.abc import Callable
from typing import Any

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


def add_arguments(add: Callable[..., Any]) -> None:
    add("study", nargs="?", metavar="STUDY", help="original, portable, sample, or a YAML file")
    add("--out", metavar="DIR", help="the run folder (default runs/STUDY)")
    add("--from", dest="from_run", metavar="RUN", help="reuse what is still valid in this run")
    add("--evidence", metavar="RUN", help="measure nothing: read the measurements of this run")
    add("--train", action="store_true", help="train the backbone to exit early first")
    add("--protect", action="append", metavar="CLASS", help="certify within this class too")
    add("--only", metavar="02,04", help="run just these notebooks")
    add("--no-report", action="store_true", help="save the results without rendering them")
    add("-p", nargs=2, action="append", metavar=("NAME", "VALUE"), help="change a setting (YAML)")
    for name, (value, meaning) in SETTING_FLAGS.items():
        add(f"--{name.replace('_', '-')}", metavar=value, help=meaning)


def run(arguments: Any) -> None:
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
