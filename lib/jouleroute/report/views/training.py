"""Figures and tables of notebook 01b and of the training recipes."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import Markdown

from jouleroute.report import display as show
from jouleroute.report import plots
from jouleroute.study.run import Run


def loss(run: Run) -> None:
    ax = plots.panels(height=2.8)
    for cut, line in run.table("training_loss").groupby("cut"):
        ax.plot(
            line.step, line.loss, lw=1 if cut else 2, label=f"Cut to {cut}" if cut else "To exit"
        )
    plots.layer_axis(ax, "Step")
    ax.set(ylabel="Training loss", ylim=(0, None))
    plots.legend(ax, 4)
    plt.show()


def layers(run: Run) -> None:
    ax = plots.panels(height=2.6)
    for model, line in run.table("training_layers").groupby("model"):
        ax.plot(line.layer, line.accuracy, "o-", ms=4, label=str(model).capitalize())
    plots.layer_axis(ax, "Layer")
    plots.percent_axis(ax, show.metric(run).capitalize())
    plots.legend(ax)
    plt.show()


def trials(tried: Sequence[dict[str, Any]]) -> Markdown:
    best = max(tried, key=lambda trial: trial["score"])
    return show.table(
        show.bold(
            {
                "Recipe": trial["name"],
                "Score": show.percent(trial["score"], 2),
                "Full depth": show.percent(trial["full_depth"], 2),
            },
            trial is best,
        )
        for trial in tried
    )
