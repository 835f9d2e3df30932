"""Notebook 03's tables and figures. Each reads a table that the run has saved."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import Markdown

from jouleroute.energy.power_log import PowerLog
from jouleroute.energy.windows import Window
from jouleroute.exits.gates import Gate, replay
from jouleroute.report import display as show
from jouleroute.report import plots
from jouleroute.study.run import Run
from jouleroute.tables import costs, discarded


def worked_example() -> tuple[PowerLog, list[Window]]:
    """An invented log: idle at 2 W, then two seconds of work at 11 W, then idle at 4 W."""
    watts, edges = np.array([2.0, 2, 11, 11, 4, 4]), np.arange(7.0)
    log = PowerLog(Path("example"), "none", "invented", edges, np.ones(6), watts, watts < 0, 0)
    return log, [{"start": start, "end": start + 2} for start in (0, 2, 4)]


def depth_figure(run: Run) -> None:
    table, quantities = run.table("depth_costs"), costs.measured(run)
    axes = plots.panels(min(len(quantities), 2), height=2.6, squeeze=False)[0]
    for quantity in quantities:
        ax, energy = axes[0 if quantity == "seconds" else 1], quantity != "seconds"
        cost, spread = 1000 * table[quantity], 1000 * table[f"{quantity}_std"].fillna(0)
        label = show.UNITS[quantity][0].split()[0]
        ax.errorbar(table.depth, cost, spread, fmt="o-", ms=3, capsize=2, label=label)
        ax.set_ylabel("Energy per text (mJ)" if energy else plots.cost_label(quantity))
        if energy:
            ax.legend()
    for ax in axes:
        plots.layer_axis(ax, "Layers run")
        ax.update_datalim([(0, 0)])
        ax.autoscale()
    plt.show()


def curve_figure(run: Run) -> None:
    plots.curve(run.table("cost_curve"), costs.cost_unit(run), show.metric(run))
    plt.show()


def cost_table(run: Run) -> Markdown:
    curve, unit, depth = run.table("cost_curve"), costs.cost_unit(run), run.facts("task")["depth"]
    quantities = costs.measured(run)
    return show.table(
        {"τ": show.point(row.point, ""), "Mean layers": show.number(row.layers)}
        | {show.heading(quantity): show.milli(row, quantity) for quantity in quantities}
        | {"Layers saved": show.percent(1 - row.layers / depth)}
        | {_saved(unit): show.percent(getattr(row, f"{unit}_saved"))}
        for row in curve[curve.reported | (curve.point == "0.00")].itertuples()
    )


def live_table(run: Run) -> Markdown:
    unit = costs.cost_unit(run)
    milli, both = show.UNITS[unit][1], (run.table("live_costs"), run.table("live_savings"))
    return show.table(
        {
            "τ": show.point(cost.point, ""),
            f"Live, {milli}": show.milli(cost, unit),
            f"Weighted, {milli}": show.milli(cost, f"{unit}_weighted"),
            "Live saving": show.with_interval(saving, f"{unit}_saved")
            if cost.point != costs.FULL
            else show.ABSENT,
            "Weighted saving": show.percent(getattr(saving, f"{unit}_weighted_saved")),
            "Layers saved, by token": show.percent(saving.token_layers_saved),
        }
        for cost, saving in zip(*(table.itertuples() for table in both))
    )


def discarded_table(run: Run) -> Markdown:
    unit = costs.cost_unit(run)
    return show.table(
        {
            "Method": row.method,
            "Texts in a batch": f"{row.batch}" + (" at first" if row.Index == 1 else ""),
            f"Full depth, {show.UNITS[unit][1]} a text": show.milli(row, unit),
            "Layers saved": show.percent(row.layers_saved),
            f"{_saved(unit)} at τ = {row.threshold:.2f}": show.with_interval(row, f"{unit}_saved"),
        }
        for row in run.table("discarded_methods").itertuples()
    )


def discarded_figure(run: Run) -> None:
    table, unit = run.table("batch_costs"), costs.cost_unit(run)
    left, right = plots.panels(2, height=2.8)
    ratio, low, high = (table[f"{unit}_ratio{end}"] for end in ("", "_low", "_high"))
    bars = pd.DataFrame([ratio - low, high - ratio]).fillna(0)
    left.errorbar(table.batch, ratio, bars, fmt="o-", ms=3, capsize=2, color=plots.GREY)
    left.set(xscale="log", xlabel="Texts in the batch", ylim=(0, None))
    left.set_ylabel(f"{show.UNITS[unit][0].capitalize()} per text, relative")
    left.set_xticks(table.batch, table.batch)
    left.minorticks_off()
    left.yaxis.set_major_formatter("{x:g}×")

    methods, full = run.table("discarded_methods"), int(table.batch.max())
    exits, _ = costs.exits_run(run, "discarded", discarded.with_exits(full), methods.threshold[0])
    layers = exits.outputs.layers
    sizes = (np.ones(len(layers)), full * (exits.layer[0] >= layers[:, None]).mean(1))
    for method, size, style in zip(methods.method, (*sizes, full * sizes[0]), (":", "o-", "--")):
        right.plot(layers, size, style, ms=3, label=method)
    right.set_ylabel("Texts in the batch")
    plots.layer_axis(right, "Layer")
    plots.legend(right)
    plt.show()


def flag_table(run: Run) -> Markdown:
    states = {True: "**Flagged**", False: "Clear"}
    rows = (
        {"Check": row.check, "Result": states.get(row.raised, "Not checked"), "Detail": row.detail}
        for row in run.table("flags").itertuples()
    )
    return show.table(rows, left=3)


def battery_table(run: Run) -> Markdown:
    totals = run.table("battery").groupby("setup", sort=False).mean(numeric_only=True)
    right = "Correct answers" if run.facts("task")["labelled"] else "Agreeing answers"
    return show.table(
        {
            "Set-up": row.Index,
            "Mean τ": show.number(row.mean_threshold),
            "Queries answered": show.number(row.answered, 0),
            right: show.number(row.correct, 0),
            show.metric(run).capitalize(): show.percent(row.correct / row.answered),
            "Answered uncertified": show.percent(row.uncertified / row.answered, 0),
        }
        for row in totals.itertuples()
    )


def battery_figure(run: Run) -> None:
    lines = run.table("battery_trace").groupby("setup", sort=False)
    left, right = plots.panels(2, height=2.9)
    for (setup, line), style in zip(lines, ("--", "s-", "o-", "^:")):
        left.plot(100 * line.charge, line.threshold, style, ms=3, label=setup)
        right.plot(100 * line.charge, line.accuracy, style, ms=3)
    for ax in (left, right):
        ax.set(xlim=(100, 0), xlabel="Simulated charge (%)")
    left.set_ylabel("Threshold τ (nats)")
    plots.percent_axis(right, show.metric(run).capitalize())
    plots.legend(left, 2)
    plt.show()


def route_figure(run: Run) -> None:
    outputs, threshold = run.outputs("report"), run.table("certified").threshold[0]
    ranked, ax = outputs.by_difficulty(), plots.panels(height=2.5)
    left_at = replay(outputs, Gate("entropy", threshold)).head[0]
    for name, rank in {"Easy": 0.1, "Middling": 0.5, "Hard": 0.9}.items():
        row = ranked[int(rank * len(ranked))]
        entropy, head = outputs.entropy[0, row], left_at[row]
        (line,) = ax.plot(outputs.layers, entropy, ".-", label=name)
        ax.plot(outputs.layers[head], entropy[head], "*", color=line.get_color(), ms=13)
    ax.axhline(threshold, color=plots.GREY, linestyle="--", lw=1, label="Certified τ")
    ax.set_ylabel("Entropy (nats)")
    plots.layer_axis(ax, "Layer")
    plots.legend(ax, 4)
    plt.show()


def _saved(unit: str) -> str:
    return f"{show.UNITS[unit][0].capitalize()} saved"
