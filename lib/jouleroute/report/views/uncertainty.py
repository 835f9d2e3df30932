"""Tables and the figure of notebook 04."""

from IPython.display import Markdown

from jouleroute.report import display as show
from jouleroute.report import plots
from jouleroute.study.run import Run
from jouleroute.tables.exits import CERTIFIED


def tests(run: Run) -> Markdown:
    return show.table(
        {
            "τ": show.point(str(point), ""),
            "Spoiled, mean": show.number(seeds.harmful.mean(), 1),
            "Mended, mean": show.number(seeds.corrected.mean(), 1),
            "p by seed": ", ".join(map(show.p_value, seeds.p)),
        }
        for point, seeds in run.table("permutation_tests").groupby("point", sort=False)
    )


def changes(run: Run) -> Markdown:
    paired = run.table("paired_changes").set_index("point")
    return show.table(
        {
            "τ": show.point(row.point, ""),
            show.metric(run).capitalize(): show.with_interval(row, "accuracy"),
            "Change": show.with_interval(paired.loc[row.point], "change", show.points),
            "Change, by bootstrap": show.with_interval(row, "change", show.points),
            "Spread": show.number(100 * row.accuracy_spread),
        }
        for row in run.table("intervals").itertuples()
    )


def savings(run: Run) -> Markdown:
    table = run.table("intervals")
    names = {"Layers saved": "layers_saved", "Layers saved, by token": "token_layers_saved"}
    if "cost_saved" in table:
        names[f"{show.UNITS[table.cost_unit[0]][0].capitalize()} saved"] = "cost_saved"
    return show.table(
        {"τ": show.point(row.point, "")}
        | {heading: show.with_interval(row, name) for heading, name in names.items()}
        for row in table.itertuples()
    )


def change_against_saving(run: Run) -> None:
    ax, paired = plots.panels(height=2.8), run.table("paired_changes").set_index("point")
    for row in run.table("intervals").itertuples():
        change, chosen = paired.loc[row.point], row.point == CERTIFIED
        x, y = 100 * row.layers_saved, 100 * change.change
        colour, marker, size = (plots.RED, "*", 12) if chosen else (plots.BLUE, "o", 4)
        ax.vlines(x, 100 * change.change_low, 100 * change.change_high, color=colour, lw=1)
        ax.hlines(y, 100 * row.layers_saved_low, 100 * row.layers_saved_high, color=colour, lw=1)
        ax.plot(x, y, marker, color=colour, ms=size)
        end, offset = (change.change_high, 4) if chosen else (change.change_low, -11)
        style = {"ha": "center", "size": plots.SMALL, "color": colour}
        ax.annotate(row.point, (x, 100 * end), (0, offset), textcoords="offset points", **style)
    ax.axhline(0, color=plots.GREY, linestyle="--", lw=1)
    ax.margins(x=0.08, y=0.15)
    ax.set(xlabel="Layers saved (%)", ylabel=f"Change in {show.metric(run)} (points)")
