"""Tables and figures of notebook 02."""

import textwrap

import matplotlib.pyplot as plt
import numpy as np
from IPython.display import Markdown

from jouleroute.exits.gates import Gate, replay
from jouleroute.report import display as show
from jouleroute.report import plots
from jouleroute.study.run import Run
from jouleroute.tables import exits


def layers(run: Run) -> None:
    ax, scores = plots.panels(height=2.4), run.table("layer_accuracy").groupby("layer").accuracy
    ax.fill_between(scores.mean().index, scores.min(), scores.max(), alpha=0.25, lw=0)
    ax.plot(scores.mean(), "o-", ms=4)
    ax.axhline(scores.mean().iloc[-1], color=plots.GREY, linestyle="--", lw=1)
    plots.layer_axis(ax, "Layer")
    plots.percent_axis(ax, _metric(run))
    plt.show()


def certified(run: Run) -> Markdown:
    return show.table(
        {
            "Seed": row.seed,
            "Certified τ": f"{row.threshold:g}",
            "Differed when certifying": f"{row.differed} of {row.certifying_rows:,}",
            _metric(run): show.percent(row.accuracy, 2),
            "Mean layers": show.number(row.layers),
            "Differed when reporting": show.percent(row.disagreement, 2),
        }
        for row in run.table("certified").itertuples()
    )


def sweep(run: Run) -> None:
    ax, chosen = plots.panels(), run.table("certified")
    fixed = run.table("layer_accuracy").groupby("layer").accuracy.mean()
    for _, line in run.table("curve").groupby("seed"):
        ax.plot(line.layers, line.accuracy, color=plots.BLUE, lw=1, alpha=0.6)
    ax.plot(fixed, ":.", color=plots.ORANGE, label="Fixed depth")
    ax.plot(chosen.layers, chosen.accuracy, "*", color=plots.RED, ms=10, label="Certified τ")
    ax.axhline(fixed.iloc[-1], color=plots.GREY, linestyle="--", lw=1, label="Full depth")
    plots.layer_axis(ax, "Mean exit layer")
    plots.percent_axis(ax, _metric(run))
    plots.legend(ax)
    plt.show()


def thresholds(run: Run) -> Markdown:
    means = run.table("curve").groupby("threshold").mean()
    return show.table(
        {
            "τ": exits.point_name(row.Index),
            _metric(run): show.percent(row.accuracy),
            "Mean layers": show.number(row.layers),
            "By token": show.number(row.token_layers),
        }
        for row in means.loc[sorted({0, *exits.reported_thresholds(run)})].itertuples()
    )


def exit_shares(run: Run) -> None:
    table = run.table("exit_shares")
    names = list(table.point.unique())
    shown = [names[-1], *names[:-1][::2]][:4]
    grid = plots.panels(2, (len(shown) + 1) // 2, 3.4, sharex=True, sharey=True, squeeze=False)
    for ax, point in zip(grid.flat, shown):
        bars = table[table.point == point]
        ax.bar(bars.layer, bars.share, color=plots.RED if point == exits.CERTIFIED else plots.BLUE)
        ax.set_title(show.point(point))
    for ax in grid[-1]:
        plots.layer_axis(ax, "Exit layer")
    for ax in grid[:, 0]:
        plots.percent_axis(ax, "Share of texts")
    plt.show()


def classes(run: Run) -> Markdown:
    table = run.table("by_class").assign(change=lambda t: t.accuracy - t.full_accuracy)
    return show.table(
        {
            "Class": show.text(row.label),
            "Rows": row.rows,
            "Full depth": show.percent(row.full_accuracy),
            "Routed": show.percent(row.accuracy),
            "Mean layers": show.number(row.layers),
        }
        for row in table.nsmallest(12, ["accuracy", "change"]).itertuples()
    )


def diagram(run: Run) -> None:
    """The layers in a row, each with its head, and the share of texts that leaves there."""
    shares = run.table("exit_shares").query("point == @exits.CERTIFIED").set_index("layer").share
    ax, depth, arrow = plots.panels(height=2.5), len(shares), {"arrowstyle": "->", "lw": 0.8}
    arriving = shares[::-1].cumsum()[::-1]
    ax.bar(shares.index, 0.8, 0.84, 2.3, color="white", edgecolor=plots.BLUE)
    ax.bar(shares.index, 0.8 * arriving, 0.84, 2.3, color=plots.BLUE, alpha=0.35)
    ax.plot(shares.index, np.full(depth, 1.55), "D", color=plots.ORANGE, ms=min(9, 110 / depth))
    ax.bar(shares.index, -0.8 * shares / shares.max(), 0.6, 0.85, color=plots.RED)
    for layer, share in shares.items():
        ax.annotate("", (layer, 1.7), (layer, 2.3), arrowprops=arrow)
        ax.annotate("", (layer, 0.85), (layer, 1.4), arrowprops=arrow)
        if depth <= 12:
            ax.text(layer, 2.7, layer, ha="center", va="center")
            below = 0.8 - 0.8 * share / shares.max()
            ax.text(layer, below, f"{share:.0%}", ha="center", va="top", size=plots.SMALL)
    ax.annotate("", (depth + 0.4, 3.3), (0.6, 3.3), arrowprops=arrow)
    ax.text(0.6, 3.4, "A text goes on until a head is sure", va="bottom")
    ax.set_yticks([2.7, 1.55, 0.6], ["Layer", "Head", "Leave"])
    ax.set(xticks=[], xlim=(0.4, depth + 0.6), ylim=(-0.4, 3.9))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    plt.show()


def examples(run: Run) -> None:
    """An easy sentence, a middling one and a hard one, each head's doubt beside the threshold."""
    outputs, texts = run.outputs("examples"), run.facts("examples")["texts"]
    threshold, names = run.table("certified").threshold[0], run.facts("task")["classes"]
    left, ranked = replay(outputs, Gate("entropy", threshold)), outputs.by_difficulty()
    axes = plots.panels(rows=3, height=4.6, sharex=True, sharey=True)
    for ax, rank in zip(axes, (0.1, 0.5, 0.9)):
        row = ranked[int(rank * len(ranked))]
        head, doubt = left.head[0, row], outputs.entropy[0, row]
        ax.bar(outputs.layers[head + 1 :], doubt[head + 1 :], color="#dddddd")
        ax.bar(outputs.layers[:head], doubt[:head], color=plots.BLUE)
        ax.bar(outputs.layers[head], doubt[head], color=plots.RED)
        ax.plot(
            outputs.layers[head],
            doubt[head],
            "*",
            color=plots.RED,
            mec="white",
            ms=14,
            clip_on=False,
            zorder=4,
        )
        ax.axhline(threshold, color=plots.GREY, linestyle="--", lw=1)
        answer = f"{names[left.prediction[0, row]]}, at layer {outputs.layers[head]}"
        ax.set_title(textwrap.fill(f"“{texts[row]}” → {answer}", 62), loc="left", size=plots.SMALL)
    axes[1].set_ylabel("Doubt (entropy, nats)")
    plots.layer_axis(axes[-1], "Layer")
    plt.show()


def _metric(run: Run) -> str:
    return show.metric(run).capitalize()
