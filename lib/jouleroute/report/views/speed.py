"""The benchmark's tables, as cells for the report and as text for a terminal."""

from html import unescape
from typing import Any

import pandas as pd

from jouleroute.report import display as show
from jouleroute.report.views.frontier import UNMETERED
from jouleroute.study.run import Run
from jouleroute.tables import speed

Cells = list[dict[str, str]]
_RATIOS = {"throughput": "In batches", "latency_median": "One text, median"}
_RATIOS |= {"latency_p95": "One text, 95%", "gross_joules": "Energy"}


def timings(run: Run) -> Cells:
    return [
        {
            "Contender": show.text(row.contender),
            show.metric(run).capitalize(): show.percent(row.accuracy),
            "Texts a second": show.figures(row.texts_per_second),
            "Ratio": show.with_interval(row, "speedup", show.times),
            "Median, ms": show.milli(row, "latency_median"),
            "95%, ms": show.milli(row, "latency_p95"),
        }
        | ({"Energy, mJ": _energy(row)} if hasattr(row, "gross_joules") else {})
        for row in speed.speed_field(run).sort_values("seconds").itertuples()
    ]


def _energy(row: Any) -> str:
    return UNMETERED if pd.isna(row.gross_joules) else show.milli(row, "gross_joules")


def footprints(run: Run) -> Cells:
    return [
        {
            "Contender": show.text(row.contender),
            "Memory, GB": show.number(row.peak_memory_gb),
            "Load, s": show.number(row.load_seconds, 1),
            "Weights, MB": show.number(row.file_mb, 0),
            "Share of the machine's peak": show.percent(row.peak_share, 0),
        }
        for row in speed.speed_field(run).sort_values("seconds").itertuples()
    ]


def duels(run: Run) -> Cells:
    """Each of our routers against the usual rival."""
    table, rows = speed.speed_duels(run).query("against == 'usual'"), []
    for (ours, theirs), measures in table.groupby(["ours", "theirs"], sort=False):
        rows.append({"Ours": show.text(ours), "Against": show.text(theirs)})
        for row in measures.itertuples():
            if row.measure == "accuracy":
                rows[-1]["Change, points"] = show.with_interval(row, "value", show.points)
            elif row.measure in _RATIOS:
                rows[-1][_RATIOS[row.measure]] = show.with_interval(row, "value", show.times)
    return rows


def as_text(run: Run) -> str:
    """All the tables, for a terminal, with the side measurements."""
    record, shown = run.measurement("bench"), [timings(run), footprints(run), duels(run)]
    lines = [f"{pd.DataFrame(one).map(unescape).to_string(index=False)}\n" for one in shown if one]
    peaks = (f"{rate / 1e9:,.0f} in {name}" for name, rate in record["peak_per_second"].items())
    lines.append(f"Matrix-product peak, in billions of operations a second: {', '.join(peaks)}.")
    if decoder := record["decoder"]:
        ratio, gap = (
            decoder["plain_seconds"] / decoder["packed_seconds"],
            decoder["largest_difference"],
        )
        lines.append(f"Decoder extraction: {ratio:.2f}× transformers, features within {gap:.1e}.")
    return "\n".join(lines)
