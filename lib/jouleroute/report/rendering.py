"""Render a run: fill the report's templates from its findings and figures, then run Quarto."""

import html
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from scipy.stats import gmean

from jouleroute import tables
from jouleroute.errors import JouleRouteError
from jouleroute.exits import guard
from jouleroute.files import BUNDLED
from jouleroute.report import claims, comparisons, display, findings, fonts, links, names, quarto
from jouleroute.report.advice import Advice
from jouleroute.report.commands import Commands
from jouleroute.report.exhibits import PAGE, Notebooks, executed, exhibits, notebooks_page
from jouleroute.report.remedies import measurement_flags
from jouleroute.report.slider import slider_data
from jouleroute.study import suite
from jouleroute.study.folder import locked
from jouleroute.study.run import Run
from jouleroute.study.settings import STUDIES
from jouleroute.study.stages import NOTEBOOKS
from jouleroute.study.suite_tasks import SOURCES
from jouleroute.study.upgrade import misranked
from jouleroute.tables import contenders, costs, discharge, frontier
from jouleroute.tables.exits import majority
from jouleroute.tables.verify import verify

SOURCE = BUNDLED / "report"
# Quarto exits 0 on an unknown reference or variable, and leaves one of these marks in the page.
_BROKEN = re.compile(r"<strong>(\?(?:var:|meta:|@)[^<]*)|data-cites=\"([^\"]*)\">[^/]*\?</strong>")
_PANDOC = ["--standalone", "--embed-resources", "--mathml", "--toc", "--toc-depth=1"]
_PANDOC += ["--css=notebooks.css", "--css=tables.css", "--lua-filter=filters.lua"]
_PANDOC += ["--include-after-body=pages.html"]


def render(folder: str | Path, kept_in: Path | None = None) -> Path:
    """Write index.html, index.pdf and notebooks.html into the run folder, and return the first.

    If its evidence will be `kept_in` another folder, the report's commands name that one.
    """
    folder = Run(folder).folder  # only a run folder gets a lock
    with locked(folder):
        _render(Run(folder), kept_in)
    return folder / "index.html"


def _render(run: Run, kept_in: Path | None = None) -> None:
    run.require("02")
    for stage, name in NOTEBOOKS.items():
        shown_in_another = "facts" in run.manifest["stages"].get(stage, {})  # see upgrade.py
        if run.done(stage) and not (shown_in_another or (run.folder / "notebooks" / name).exists()):
            raise JouleRouteError(
                f"The report takes its figures from {run.folder / 'notebooks' / name}, which is "
                f"missing. With no model, `jouleroute run --evidence {run.folder} --out NEW` "
                "executes the notebooks and renders their report."
            )
    verify(run.folder, report=False)
    if misranked(run):  # its figures are drawn already, so only the notebooks can mend it
        raise JouleRouteError(
            "This run ranked TF-IDF by the joules of a GPU that it does not use. With no model or "
            f"meter, `jouleroute run --evidence {run.folder} --out NEW` gives the right report."
        )
    try:
        command = quarto.command()
    except JouleRouteError as error:
        raise JouleRouteError(f"The results are saved in {run.folder}. {error}") from None
    commands = Commands.of(kept_in or run.folder)
    # Built elsewhere, so that a failed build leaves no half-made report in the run.
    with tempfile.TemporaryDirectory() as scratch:
        project, notebooks = Path(scratch).resolve() / "report", executed(run, Path(scratch))
        source, _ = compose(run, notebooks, commands)
        shutil.copytree(SOURCE, project, ignore=shutil.ignore_patterns("published", "*.qmd"))
        (project / "index.qmd").write_text(source, encoding="utf-8")
        _spell_missing_letters(html.unescape(source), project / "style.typ")
        for exhibit in exhibits(notebooks).values():
            exhibit.save(project)
        _quarto(command, project, "render")
        if broken := _BROKEN.findall((project / "index.html").read_text(encoding="utf-8")):
            named = ", ".join(map("".join, broken))
            raise JouleRouteError(f"The report has a broken reference: {named}")
        page = notebooks_page(run, notebooks, commands)
        (project / "notebooks.md").write_text(page, encoding="utf-8")
        _quarto(command, project, "pandoc", "notebooks.md", f"--output={PAGE}", *_PANDOC)
        run.save_report(project)


def compose(run: Run, notebooks: Notebooks, commands: Commands) -> tuple[str, list[str]]:
    """The report's Quarto source, and any figure in its prose that leads to no cell."""
    run = tables.UpToDateRun(run.folder)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SOURCE),
        undefined=jinja2.StrictUndefined,
        finalize=links.mark,
        trim_blocks=True,
        lstrip_blocks=True,
        # Quarto has a use for {{ }} and {# }, so the templates use other brackets.
        variable_start_string="«",
        variable_end_string="»",
        comment_start_string="{%#",
        comment_end_string="#%}",
    )
    formats = ["text", "number", "percent", "share", "points", "times", "speed", "milli"]
    formats += ["with_interval", "gate", "p_value"]
    templates.filters |= {name: getattr(display, name) for name in formats}
    templates.filters["title_of"] = lambda task: SOURCES[task].title
    table, shown = cache(run.table), exhibits(notebooks)
    unplaced = dict(shown)
    cited: set[str] = set()

    def embed(label: str, caption: str | None = None) -> str:
        """The figure or table, if this run has it. The appendix takes any others that are cited."""
        return unplaced.pop(label).markdown(caption) if label in unplaced else ""

    def see(*labels: str) -> str:
        cited.update(labels)
        held = [f"@{label}" for label in labels if label in shown]
        return f" ({', '.join(held)})" if held else ""

    def source(label: str) -> str:
        return shown[label].link if label in shown else ""

    context: dict[str, Any] = {
        "run": run,
        "settings": run.settings,
        "task": run.facts("task"),
        "models": run.manifest["models"],
        "metric": display.metric(run),
        "flagged": measurement_flags(run),
        "unit": costs.cost_unit(run) if run.done("03") else None,
        "found": findings.of(run),
        "table": table,
        "row": lambda name, query: table(name).query(query).iloc[0],
        "embed": embed,
        "see": see,
        "source": source,
        "cells": links.cells,
        "commands": commands,
        "name": partial(names.short, run),
        "backbone": names.backbone,
        "suite": tables.UpToDateRun(suite.PUBLISHED) if "07" in notebooks else None,
        "gmean": gmean,
        "lacking": suite.lacking,
        "processors": suite.processors,
        "contenders": contenders,
        "studies": STUDIES,
        "comparisons": comparisons,
        "advise": lambda: Advice(run, display.text, links.mark),
        "majority": majority(run),
        "unplaced": unplaced,
        "cited": cited,
        "slider": lambda: slider_data(run),
        "show": display,
        "findings": findings,
        "claims": claims,
        "guard": guard,
        "battery": discharge,
        "frontier": frontier,
        "tables": tables.by_name(),
    }
    try:
        return links.resolve(templates.get_template("index.qmd").render(context), shown)
    except jinja2.TemplateError as error:
        raise JouleRouteError(f"The report's template is broken: {error}") from error


def _quarto(command: quarto.Command, project: Path, *arguments: str) -> None:
    program, environment = command
    result = subprocess.run(
        [program, *arguments], cwd=project, env=environment, capture_output=True, text=True
    )
    if result.returncode or "Could not fetch resource" in result.stderr:
        raise JouleRouteError(f"Quarto could not render the report:\n{result.stderr[-2000:]}")


def _spell_missing_letters(source: str, style: Path) -> None:
    """Typst takes a letter from any installed font that has it, or else silently prints a box."""
    if code_points := fonts.search(source, "DejaVu Sans Mono")[1]:
        with style.open("a", encoding="utf-8") as file:
            file.writelines(f'#show "{one}": box("{code}")\n' for one, code in code_points.items())
        print(
            f"No installed font has {' '.join([*code_points][:5])}, so the PDF gives code points. "
            "Install one (on Debian, fonts-noto-cjk or fonts-noto-core) and render again.",
            file=sys.stderr,
        )
