"""How one contender does class by class (notebook 06)."""

import matplotlib.pyplot as plt
import numpy as np
from IPython.display import Markdown

from jouleroute.exits.stats import wilson
from jouleroute.report import display as show
from jouleroute.report import plots
from jouleroute.study.run import Run

WORST = 12  # classes in the figure
LONGEST_LABEL = 26


def scores(run: Run, key: str) -> None:
    """Recall with its interval, and precision, for the worst classes."""
    table = run.table("per_class").query("key == @key and rows > 0").head(WORST)
    ax, places = plots.panels(height=1.1 + 0.26 * len(table)), np.arange(len(table))
    ends = np.array([wilson(round(row.recall * row.rows), row.rows) for row in table.itertuples()])
    ax.hlines(places, *ends.T, color=plots.BLUE, lw=1)
    ax.plot(table.recall, places, "o", color=plots.BLUE, ms=5, label="Recall")
    ax.plot(table.precision, places, "x", color=plots.ORANGE, ms=6, label="Precision")
    labels, families = plots.legible(list(table.label))
    names = [n if len(n) <= LONGEST_LABEL else f"{n[: LONGEST_LABEL - 1]}…" for n in labels]
    ax.set_yticks(
        places, [f"{name} ({rows:,})" for name, rows in zip(names, table.rows)], fontfamily=families
    )
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    plots.legend(ax)
    plt.show()


def confusions(run: Run, key: str) -> Markdown | None:
    rows = [
        {"Class": show.text(row.label), "Answered": show.text(row.predicted), "Texts": row.rows}
        for row in run.table("confusions").query("key == @key").itertuples()
    ]
    return show.table(rows, left=2) if rows else None
