"""Tables and the figure of notebook 05."""

from functools import partial

import matplotlib.pyplot as plt
from IPython.display import Markdown

from jouleroute.report import display as show
from jouleroute.report import plots
from jouleroute.study.run import Run

_fine = partial(show.percent, digits=2)


def heads(run: Run) -> Markdown:
    return show.table(
        {"Block": layer}
        | {
            f"Seed {r.seed}": f"{show.with_interval(r, 'accuracy')}, T\u00a0{r.temperature:g}"
            for r in seeds.itertuples()
        }
        for layer, seeds in run.table("banking77_heads").groupby("layer")
    )


def verdicts(run: Run) -> Markdown:
    blocks = run.outputs("banking77.tune").layers
    rows = (
        {
            "Seed": row.seed,
            "Candidate": show.gate(row),
            "From block": blocks[
                min(max(row.earliest - 1, row.kind == "agreement"), len(blocks) - 1)
            ],
            "Harmful": f"{row.guard_harmful} of {row.guard_rows}",
            "Bound": show.percent(row.guard_bound, 4 if 0.01 < row.guard_bound < 0.0101 else 2),
            "Verdict": "Passed" if row.passed else "**Rejected**",
        }
        for row in run.table("banking77_guard").itertuples()
    )
    return show.table(rows, left=2)


def policies(run: Run) -> Markdown:
    rows = (
        {
            "Seed": "All" if row.policy == "TF-IDF" else f"{row.seed:.0f}",
            "Policy": row.policy[0].upper() + row.policy[1:],
            "Accuracy": show.with_interval(row, "accuracy", _fine),
            "No repeats": _fine(row.accuracy_without_repeats),
            "Blocks skipped": show.percent(row.blocks_skipped),
            "Spoiled": show.number(row.harmful, 0),
            "Mended": show.number(row.corrected, 0),
        }
        for row in run.table("banking77_policies").itertuples()
    )
    return show.table(rows, left=2)


def exits(run: Run) -> Markdown:
    table, blocks = run.table("banking77_policies"), run.outputs("banking77.tune").layers
    rows = (
        {"Seed": f"{row['seed']:.0f}", "Policy": row["policy"].capitalize()}
        | {f"Block {layer}": show.number(row[f"left_at_{layer}"], 0) for layer in blocks}
        for _, row in table[table.policy.str.contains("candidate|served")].iterrows()
    )
    return show.table(rows, left=2)


def timing(run: Run) -> Markdown:
    return show.table(
        {
            "Path": row.path.capitalize(),
            "Calls": row.calls,
            "Median, ms": show.milli(row, "median_seconds"),
            "Mean, ms": show.milli(row, "mean_seconds"),
            "Blocks run": f"{row.blocks_run:,}",
        }
        for row in run.table("banking77_timing").itertuples()
    )


def strictness(run: Run) -> Markdown:
    sizes = run.facts("banking77")["rows"]
    return show.table(
        {
            "True harmful rate": _fine(row.harm_rate),
            f"Passes on {sizes['calibration']:,} calibration rows": show.percent(
                row.pass_chance, 0
            ),
            f"Passes on {sizes['fresh']:,} fresh rows": show.percent(row.fresh_pass_chance, 0),
            "Rows for an 80% chance": show.number(row.rows_for_80_percent, 0),
        }
        for row in run.table("guard_strictness").itertuples()
    )


def explored(run: Run) -> None:
    ax = plots.panels(height=2.8)
    for features, style in zip(run.facts("banking77")["explored"], ("o--", "o-", "s--", "s-")):
        tune = run.outputs(f"explore.{features}.tune")
        share, label = 100 * tune.layers / tune.depth, show.features(features)
        ax.plot(share, tune.correct[0].mean(0), style, ms=3, label=label)
    ax.set_xlabel("Share of the model's blocks run (%)")
    plots.percent_axis(ax, "Tuning accuracy")
    plots.legend(ax, 2)
    plt.show()


def candidates(run: Run) -> Markdown:
    rows = (
        show.bold(
            {
                "Features": show.features(row.features),
                "Gate": show.gate(row),
                "Accuracy": show.percent(row.accuracy),
                "Blocks skipped": show.percent(row.blocks_skipped),
                "Harmful": row.harmful,
            },
            row.chosen,
        )
        for row in run.table("explore_candidates").itertuples()
    )
    return show.table(rows, left=2)


def fixed_depths(run: Run) -> Markdown:
    rows = []
    for features, line in run.table("explore_fixed_depths").groupby("features", sort=False):
        first, best = line.iloc[0], line.loc[line.tuning_accuracy.idxmax()]
        rows.append(
            {
                "Features": show.features(str(features)),
                "One block, tuning": show.percent(first.tuning_accuracy),
                "One block, test": show.percent(first.accuracy),
                "Best depth": f"{best.layer} of {len(line)}",
                "There, test": show.percent(best.accuracy),
            }
        )
    return show.table(rows)


def trained(run: Run) -> Markdown:
    policy = run.table("intents_trained").iloc[0]
    routed = {
        "Model": f"Trained to exit: {show.gate(policy)}",
        "Accuracy": show.with_interval(policy, "accuracy"),
        "Mean layers": show.number(policy.layers),
    }
    full = {"Model": "The same at full depth", "Accuracy": show.percent(policy.full_accuracy)}
    cuts = (
        {
            "Model": f"Cut to {row.layers}, trained alike",
            "Accuracy": show.with_interval(row, "accuracy"),
            "Mean layers": row.layers,
            "The exit's lead, points": show.with_interval(row, "change", show.points),
        }
        for row in run.table("intents_cut").itertuples()
    )
    return show.table([routed, full | {"Mean layers": policy.depth}, *cuts])
