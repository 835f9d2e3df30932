"""Two contenders on the same rows: how much more accurate ours is, and how much faster."""

from dataclasses import dataclass
from typing import Any

from jouleroute.exits.gates import replay
from jouleroute.report import display as show
from jouleroute.report.verdicts import Estimate, Finding, above, paired_change
from jouleroute.report.views.frontier import cheaper_by
from jouleroute.study.run import Run
from jouleroute.tables import contenders, costs, frontier, rivals, speed


@dataclass(frozen=True)
class Duel:
    """`change` is our accuracy less theirs, and `speed` their cost over ours. `key` is theirs."""

    ours: str
    theirs: str
    key: str
    change: Estimate
    speed: Estimate
    unit: str = "seconds"

    @property
    def faster(self) -> Finding:
        return above(self.speed, 1, self)

    @property
    def more_accurate(self) -> Finding:
        return above(self.change, 0, self)


def asked(run: Run, question: str) -> list[Duel]:
    """Notebook 06's answers to one of the questions in its table of duels."""
    if not (run.done("06") and run.holds("results/duels.csv")):
        return []
    return [
        Duel(
            row.ours_name,
            row.theirs_name,
            row.theirs,
            *_estimates(row),
            rivals.cost_unit(run, row.ours, row.theirs),
        )
        for row in run.table("duels").itertuples()
        if row.question == question
    ]


def router_against(run: Run, key: str) -> Duel | None:
    """The run's own router against one of its rivals."""
    if not run.done("06"):
        return None
    if not run.holds("results/rivals.csv"):
        return _before_rivals(run, f"{run.facts('heads')['pooling']}, entropy", key)
    table = run.table("rivals").set_index("key")
    if key not in table.index:
        return None
    change, ratio = _estimates(table.loc[key])  # the table has it the other way round
    change = change.through(lambda lead: -lead, show.points)
    ratio = ratio.through(lambda times: 1 / times, show.times)
    unit = rivals.cost_unit(run, "router", key)
    return Duel(table["name"]["router"], table["name"][key], key, change, ratio, unit)


def best_against_rival(run: Run) -> Duel | None:
    """Our cheapest router against the named smaller model, each in its fastest arithmetic."""
    if run.done("06") and not run.holds("results/rivals.csv"):
        winner = run.table("frontier_winner").iloc[0]
        return _before_rivals(run, f"{winner.model}, {winner.kind}", "rival")
    return next((duel for duel in asked(run, "best of each") if duel.key.startswith("rival")), None)


def best_against_cut(run: Run) -> Duel | None:
    """The same router against the model cut short that is nearest to it in cost."""
    cuts = [duel for duel in asked(run, "best of each") if "cut-" in duel.key]
    return min(cuts, key=lambda duel: max(duel.speed.value, 1 / duel.speed.value), default=None)


def on_every_measure(run: Run, against: str) -> dict[str, Finding]:
    """From the bench: whether our fastest router beats the `best` or the `usual` rival."""
    if not run.done("bench"):
        return {}
    table = speed.speed_duels(run)
    rows = (
        table[(table.ours == table.ours[0]) & (table.against == against)] if len(table) else table
    )
    return {
        row.measure: above(Estimate.of(row, "value", show.points), 0, row)
        if row.measure == "accuracy"
        else above(Estimate.of(row, "value", show.times), 1, row)
        for row in rows.itertuples()
    }


def benched(run: Run, against: str) -> Duel | None:
    """The same in batches, as a duel."""
    if not (measures := on_every_measure(run, against)):
        return None
    accuracy, throughput = measures["accuracy"], measures["throughput"]
    row = throughput.about
    return Duel(row.ours, row.theirs, against, accuracy.figure, throughput.figure)


def shortlist(run: Run, chosen: str | None) -> list[dict[str, str]]:
    """Cells for the first page of a user's report, with the `chosen` contender in bold."""
    table = run.table("rivals").query("arithmetic == 'float32'").set_index("key", drop=False)
    figures = ["threshold", "accuracy", "layers"]
    if table.loc["best", figures].equals(table.loc["router", figures]):
        table = table.drop("best")  # the best gate is the router's own
    recall = contenders.per_class(run).groupby("key").recall.mean()
    gain = "Speed" if rivals.cost_unit(run, "router") == "seconds" else "Texts per joule"
    return [
        show.bold(
            {
                "Contender": show.text(row.name.removeprefix(f"{table.model['router']}, ")),
                show.metric(run).capitalize(): show.percent(row.accuracy),
                "Mean recall": show.percent(recall[row.key]),
                gain: show.times(1) if row.key == "router" else cheaper_by(run, row, row.key),
            },
            row.key == chosen,
        )
        for row in table.sort_values("speed", ascending=False).itertuples()
    ]


def _estimates(row: Any) -> tuple[Estimate, Estimate]:
    return Estimate.of(row, "change", show.points), Estimate.of(row, "speed", show.times)


def _before_rivals(run: Run, workload: str, key: str) -> Duel | None:
    """From a run of the first release, which timed notebook 06's contenders in float32 only."""
    if key not in run.facts("frontier")["controls"]:
        return None
    model, gate = frontier.operating_gates(run)[workload]
    ours = replay(run.outputs(f"frontier.{model}.report"), gate).correct
    change = paired_change(ours, run.outputs(f"frontier.{key}.report").correct[..., -1])
    timed = costs.ratios(run, "frontier", workload).set_index("workload").loc[key]
    theirs = run.manifest["models"][key]["name"] if key == "rival" else show.MODELS[key]
    ratio = Estimate.of(timed, "seconds_ratio", show.times)
    return Duel(f"the router on the {show.MODELS[model]}", theirs, key, change, ratio)
