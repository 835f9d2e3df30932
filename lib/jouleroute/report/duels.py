"""The name under which rendering.py hands `comparisons` to the templates."""

from jouleroute.report.comparisons import asked, benchmarked, shortlist

__all__ = ["asked", "benchmarked", "shortlist"]
