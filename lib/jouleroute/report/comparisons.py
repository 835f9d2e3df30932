"""Pairs of contenders as verdicts, and the tables that both the report and the terminal show."""

from dataclasses import dataclass
from html import unescape
from types import SimpleNamespace
from typing import Any

import pandas as pd

from jouleroute.report import display as show
from jouleroute.report import names
from jouleroute.report.verdicts import Estimate, Finding, above
from jouleroute.study.run import Run
from jouleroute.tables import comparisons, contenders
from jouleroute.tables.comparisons import Results
from jouleroute.tables.contenders import Contender

Cells = list[dict[str, str]]
UNMETERED = "on the unmetered CPU"
_RATIOS = {"seconds": "In batches", "latency_mean": "One text, mean"}
_RATIOS |= {"latency_p95": "One text, 95%", "gross_joules": "Energy"}


@dataclass(frozen=True)
class Comparison:
    """`change` is our accuracy less theirs, and `speed` their cost over ours in `unit`."""

    ours: Contender
    theirs: Contender
    change: Estimate
    speed: Estimate
    unit: str

    @classmethod
    def of(cls, results: Results, ours: str, theirs: str, unit: str | None = None) -> "Comparison":
        unit = unit or results.unit(ours, theirs)
        row = SimpleNamespace(**results.compare(ours, theirs, unit))
        change, speed = (
            Estimate.of(row, "change", show.points),
            Estimate.of(row, "speed", show.times),
        )
        return cls(results.contenders[ours], results.contenders[theirs], change, speed, unit)

    @property
    def faster(self) -> Finding:
        return above(self.speed, 1, self)

    @property
    def more_accurate(self) -> Finding:
        return above(self.change, 0, self)


# Notebook 06


def asked(run: Run, question: str) -> list[Comparison]:
    """The pairs that notebook 06 compares to answer one of its questions."""
    asking = comparisons.questions(run) if run.done("06") else []
    if not (pairs := [(ours, theirs) for about, ours, theirs in asking if about == question]):
        return []
    results = comparisons.of_notebook(run)
    return [Comparison.of(results, *pair) for pair in pairs]


def router_against(run: Run, key: str) -> Comparison | None:
    held = run.done("06") and key in contenders.of(run)
    return Comparison.of(comparisons.of_notebook(run), "router", key) if held else None


def best_against_rival(run: Run) -> Comparison | None:
    """Our cheapest router against the named smaller model, each in its fastest precision."""
    return next((one for one in asked(run, "best of each") if one.theirs.base == "rival"), None)


def best_against_cut(run: Run) -> Comparison | None:
    """The same router against the model cut short that is nearest to it in cost."""
    cuts = [one for one in asked(run, "best of each") if one.theirs.cut]
    return min(cuts, key=lambda one: max(one.speed.value, 1 / one.speed.value), default=None)


def best_against_cascade(run: Run) -> Comparison | None:
    """The same router against word counts and then its own model, with no other exit."""
    cascades = [one for one in asked(run, "best of each") if one.theirs.kind == "cascade"]
    return next((one for one in cascades if one.theirs.model == one.ours.model), None)


def cheaper_by(results: Results, ours: str, theirs: str) -> str:
    """Their cost over ours, marked if it is in time because the meter missed one of them."""
    compared = Comparison.of(results, ours, theirs)
    return str(compared.speed) + f" in time, {UNMETERED}" * (compared.unit != results.best_unit)


def shortlist(run: Run) -> Cells:
    """Cells for the table of rivals in a user's report."""
    table = run.table("rivals").query("arithmetic == 'float32'").set_index("key", drop=False)
    results = comparisons.of_notebook(run)
    recall = run.table("per_class").groupby("key").recall.mean()
    gain = "Speed" if results.unit("router") == "seconds" else "Texts per joule"

    def short(row: Any) -> str:
        name = row.name.removeprefix(f"{table.model['router']}, ")
        return f"router: {name}" if row.kind == "exit" else name

    return [
        {
            "Contender": show.text(short(row)),
            show.metric(run).capitalize(): show.percent(row.accuracy),
            "Mean recall": show.percent(recall[row.key]),
            gain: cheaper_by(results, row.key, "router") if row.key != "router" else "1.00×",
        }
        for row in table.sort_values("speed", ascending=False).itertuples()
    ]


# The benchmark


def benchmarked(run: Run, against: str) -> dict[str, Comparison]:
    """By measure, our fastest router against the `best` or the `usual` rival."""
    if not run.done("bench"):
        return {}
    table, results = run.table("speed_comparisons"), comparisons.of_benchmark(run)
    rows = table[table.ours.isin(table.ours.head(1)) & (table.against == against)].itertuples()
    return {row.measure: Comparison.of(results, row.ours, row.theirs, row.measure) for row in rows}


def steps(run: Run) -> dict[str, Comparison]:
    """From the named rival to the narrow router, one change at a time. Their ratios multiply."""
    everyone = contenders.recorded(run.measurement("bench")) if run.done("bench") else {}
    if "rival" not in run.manifest["models"]:
        return {}
    depth = run.manifest["models"]["rival"]["depth"]
    keys = ["rival onnxruntime float32", "rival onnxruntime int8", f"narrow-cut-{depth} int8"]
    if not set(keys := [*keys, "narrow int8"]) <= set(everyone):
        return {}
    results, changes = comparisons.of_benchmark(run), ("int8", "width", "exits")
    return {what: Comparison.of(results, *pair) for what, *pair in zip(changes, keys[1:], keys)}


def _names(run: Run) -> dict[str, str]:
    everyone = contenders.recorded(run.measurement("bench"))
    return {key: names.short(run, one) for key, one in everyone.items()}


def timings(run: Run) -> Cells:
    name = _names(run)
    return [
        {
            "Contender": name[row.key],
            show.metric(run).capitalize(): show.percent(row.accuracy),
            "In batches, ms": show.figures(1000 / row.texts_per_second),
            "Ratio": show.with_interval(row, "speed", show.times),
            "Median, ms": show.milli(row, "latency_median"),
            "95%, ms": show.milli(row, "latency_p95"),
        }
        | ({"Energy, mJ": cost(row, "gross_joules")} if hasattr(row, "gross_joules") else {})
        for row in run.table("speed").sort_values("seconds").itertuples()
    ]


def cost(row: Any, unit: str) -> str:
    return UNMETERED if pd.isna(getattr(row, unit)) else show.milli(row, unit)


def footprints(run: Run) -> Cells:
    name = _names(run)
    return [
        {
            "Contender": name[row.key],
            "Memory, GB": show.number(row.peak_memory_gb),
            "Load, s": show.number(row.load_seconds, 1),
            "Weights, MB": show.number(row.file_mb, 0),
            "Share of the machine's peak": show.percent(row.peak_share, 0),
        }
        for row in run.table("speed").sort_values("seconds").itertuples()
    ]


def against_usual(run: Run) -> Cells:
    """Each of our routers against the usual rival."""
    table, rows = run.table("speed_comparisons").query("against == 'usual'"), []
    name = _names(run)
    for _, measures in table.groupby("ours", sort=False):
        first = measures.iloc[0]
        rows.append({"Ours": name[first.ours], "Against": name[first.theirs]})
        rows[-1]["Change, points"] = show.with_interval(first, "change", show.points)
        for row in measures[measures.measure.isin(_RATIOS)].itertuples():
            rows[-1][_RATIOS[row.measure]] = show.with_interval(row, "speed", show.times)
    return rows


def as_text(run: Run) -> str:
    """All the benchmark's tables, for a terminal, with the side measurements."""
    record, shown = run.measurement("bench"), [timings(run), footprints(run), against_usual(run)]
    lines = [f"{pd.DataFrame(one).map(unescape).to_string(index=False)}\n" for one in shown if one]
    peaks = (f"{rate / 1e9:,.0f} in {name}" for name, rate in record["peak_per_second"].items())
    lines.append(f"Matrix-product peak, in billions of operations a second: {', '.join(peaks)}.")
    if decoder := record["decoder"]:
        ratio = decoder["plain_seconds"] / decoder["packed_seconds"]
        gap = decoder["largest_difference"]
        lines.append(f"Decoder extraction: {ratio:.2f}× transformers, features within {gap:.1e}.")
    return "\n".join(lines)
