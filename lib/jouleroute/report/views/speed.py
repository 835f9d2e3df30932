"""The names under which rendering.py hands the benchmark's tables to records.qmd."""

from jouleroute.report.comparisons import against_usual as duels
from jouleroute.report.comparisons import footprints, timings

__all__ = ["duels", "footprints", "timings"]
