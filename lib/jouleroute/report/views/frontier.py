"""Figures and tables of notebook 06."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Markdown
from matplotlib.ticker import LogLocator, NullFormatter

from jouleroute.report import display as show
from jouleroute.report import plots
from jouleroute.study.run import Run
from jouleroute.tables import costs, recommending, rivals

ROUTERS = {
    "best": "Winner",
    "narrow": "Narrow",
    "router": "Notebook 02's",
    "untrained": "Untrained",
}
QUESTIONS = {
    "recommended": "What to use",
    "training": "Training",
    "best of each": "Exit or none",
    "width": "The width",
    "exit": "The exit",
    "arithmetic": "The arithmetic",
}
UNMEASURED = "This run timed no rivals side by side, so it recommends nothing."
UNMETERED = "on the unmetered CPU"


def metric(run: Run) -> str:
    return show.metric(run).capitalize()


def cheaper_by(run: Run, row: Any, *keys: str) -> str:
    """A row's `speed`, marked if it is in time because the meter missed one of these contenders."""
    missed = set(keys) & set(rivals.unmetered(run))
    return show.with_interval(row, "speed", show.times) + f" in time, {UNMETERED}" * bool(missed)


def candidates(run: Run) -> Markdown:
    rows = (
        show.bold(
            {
                "Heads": show.MODELS[row.model].capitalize(),
                "Gate": show.gate(row),
                metric(run): show.percent(row.accuracy),
                "Mean layers": show.number(row.layers),
                "Answers changed": show.percent(row.disagreement),
            },
            row.chosen,
        )
        for row in run.table("frontier_candidates").itertuples()
    )
    return show.table(rows, left=2)


def certified(run: Run, saved: bool) -> Markdown:
    """The routers as they were saved, or in float32 at every tolerance."""
    table, rows = run.table("frontier_tolerances"), []
    for row in table[table.saved if saved else table.arithmetic == "float32"].itertuples():
        cells = {
            "Router": ROUTERS[row.router] + (f", {row.arithmetic}" if saved else ""),
            "Gate": show.gate(row) + ("" if row.certified else ", uncertified"),
            "Tolerance": show.share(row.tolerance),
            "Differed when certifying": f"{row.differed} of {row.certifying_rows:,}",
            metric(run): show.with_interval(row, "accuracy"),
            "Change": show.with_interval(row, "change", show.points),
            "Mean layers": show.number(row.layers),
        }
        rows.append(cells)
    return show.table(rows, left=2)


def gates(run: Run) -> None:
    """The winner's heads alone, so that the lines differ only in their gate."""
    winner, ax = run.table("frontier_winner").iloc[0], plots.panels()
    curves, points = (
        table[table.model == winner.model]
        for table in map(run.table, ("frontier_curves", "frontier_points"))
    )
    for kind, line in curves.groupby("kind", sort=False):
        ax.plot(line.layers, line.accuracy, lw=1.2, label=str(kind).capitalize())
    for kind, style in (("fixed depth", ":."), ("oracle", "v")):
        line = points[points.kind == kind]
        ax.plot(line.layers, line.accuracy, style, color=plots.GREY, label=kind.capitalize())
    ax.plot(winner.layers, winner.accuracy, "*", color=plots.RED, ms=12, label="Winner")
    plots.layer_axis(ax, "Mean layers run")
    plots.percent_axis(ax, metric(run))
    plots.legend(ax)
    plt.show()


def against_cost(run: Run) -> None:
    if run.holds("results/rivals.csv"):
        table = run.table("rivals")
        dots = table.query("arithmetic == 'float32' and kind != 'lexical'")
        unit = rivals.cost_unit(run, *dots.key)
        _scatter(run, table.assign(cost=1000 * table[unit]), plots.cost_label(unit))
    else:
        curves, points, winner = map(
            run.table, ("frontier_curves", "frontier_points", "frontier_winner")
        )
        plots.frontier(curves, points, winner.iloc[0], [costs.cost_unit(run)], metric(run))
    plt.show()


def against_arithmetic(run: Run) -> Markdown | None:
    if not run.holds("results/rivals.csv"):
        return Markdown(UNMEASURED)
    table = run.table("rivals").query("arithmetic == 'float32' and kind != 'lexical'")
    _scatter(run, table.assign(cost=table.gflop), "Arithmetic per text (GFLOP)")
    plt.show()
    return None


def _scatter(run: Run, table: pd.DataFrame, label: str) -> None:
    """Float32 alone: each contender's faster twin would only double the dots."""
    ax, plain = plots.panels(height=4.2), table[table.arithmetic == "float32"]
    # TF-IDF costs so little that, as a dot, it would squeeze the rest into a corner.
    lexical, plain = plain[plain.kind == "lexical"], plain[plain.kind != "lexical"]
    for colour, (model, own) in zip(plots.PALETTE, plain.groupby("model", sort=False)):
        name = str(model) if len(str(model)) <= 24 else f"{str(model)[:23]}…"
        fixed = own[own.kind != "exit"].sort_values("cost")
        ax.plot(fixed.cost, fixed.accuracy, "o:", color=colour, ms=5, lw=1, label=name)
        for row in fixed.itertuples():
            place = (row.cost, row.accuracy)
            ax.annotate(
                f"{row.layers:g}", place, (4, -10), textcoords="offset points", size=plots.SMALL
            )
        for row in own[own.kind == "exit"].itertuples():
            up = [[row.accuracy - row.accuracy_low], [row.accuracy_high - row.accuracy]]
            ax.errorbar(
                row.cost, row.accuracy, abs(pd.DataFrame(up)), fmt="*", c=colour, ms=12, lw=0.8
            )
            above = {"textcoords": "offset points", "ha": "center", "size": plots.SMALL}
            ax.annotate(str(row.key), (row.cost, row.accuracy_high), (0, 3), **above)
    for row in lexical.itertuples():
        cost = "not metered" if pd.isna(row.cost) else f"at {row.cost:.2g}"
        named = f"TF-IDF, {cost}" + ", recommended" * row.recommended
        ax.axhline(row.accuracy, color=plots.GREY, ls="--", lw=1, label=named)
    ax.plot([], [], "*", color=plots.GREY, ms=10, label="Early exit")
    chosen = plain[plain.recommended]
    if len(chosen):
        ring = {"mfc": "none", "mec": "black", "ms": 16, "label": "Recommended"}
        ax.plot(chosen.cost, chosen.accuracy, "o", **ring)
    ax.set(xscale="log", xlabel=label)
    wide = plain.cost.max() > 100 * plain.cost.min()
    ax.xaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5)))
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.margins(0.08)
    plots.percent_axis(ax, metric(run))
    plots.legend(ax, 2)


def contenders(run: Run) -> Markdown:
    if not run.holds("results/rivals.csv"):
        points = run.table("frontier_points").query("cost_from == 'live'")
        names = [f"{show.MODELS[row.model]}, {row.kind}" for row in points.itertuples()]
        table = points.assign(name=names, recommended=False)
    else:
        table = run.table("rivals")
    units = [unit for unit in dict.fromkeys(["seconds", costs.cost_unit(run)]) if unit in table]

    def cells(row: Any) -> dict[str, str]:
        shown = {"Contender": show.text(row.name), metric(run): show.with_interval(row, "accuracy")}
        if "change" in table:
            shown["Against the router"] = show.with_interval(row, "change", show.points)
        shown["Mean layers"] = show.number(row.layers)
        for unit in units:
            missed = pd.isna(getattr(row, unit))
            shown[show.heading(unit)] = UNMETERED if missed else show.milli(row, unit)
        return shown

    return show.table(
        show.bold(cells(row), row.recommended) for row in table.sort_values("seconds").itertuples()
    )


def duels(run: Run) -> Markdown:
    if not run.holds("results/duels.csv"):
        return Markdown(UNMEASURED)
    rows = (
        {
            "Question": QUESTIONS[row.question],
            "This": show.text(row.ours_name),
            "Against": show.text(row.theirs_name),
            "Change": show.with_interval(row, "change", show.points),
            "Cheaper by": cheaper_by(run, row, row.ours, row.theirs),
            "Less work by": show.times(row.gflop_ratio),
        }
        for row in run.table("duels").itertuples()
        if row.ours != row.theirs
    )
    return show.table(rows, left=3)


def recommendation(run: Run) -> Markdown:
    if not run.holds("results/rivals.csv"):
        return Markdown(UNMEASURED)
    names = run.table("rivals").set_index("key")["name"]

    def outcome(row: Any) -> str:
        reasons = {
            "Recommended": row.recommended,
            "Not certified": not row.allowed,
            "No better than the commonest class": not row.beats_majority,
            f"Worse than {show.text(names.get(row.worse_than))}": row.worse_than,
            "The default": row.default,
            "Not shown to be as good": not row.as_good,
        }
        return next(
            (words for words, holds in reasons.items() if holds),
            "As good, but not the cheapest" if row.cheaper else "Not clearly cheaper",
        )

    rows = (
        show.bold(
            {
                "Contender": show.text(names[row.key]),
                "Outcome": outcome(row),
                metric(run): show.with_interval(row, "change", show.points),
                "Mean recall": show.with_interval(row, "recall_change", show.points),
                "GFLOP": show.figures(row.gflop),
            },
            row.recommended,
        )
        for row in recommending.recommendation(run).itertuples()
    )
    return show.table(rows, left=2)
