"""Verdicts: the rule, the claims' rule, and what they make of the first release's evidence."""

import math

import pytest

from jouleroute.report import claims
from jouleroute.report import display as show
from jouleroute.report.verdicts import Estimate, above, below


@pytest.mark.parametrize(
    ("low", "high", "is_above", "is_below"),
    [
        (1.1, 1.5, "yes", "no"),
        (0.5, 0.9, "no", "yes"),
        (0.87, 1.35, "cannot tell", "cannot tell"),
        (1, 1.5, "cannot tell", "no"),
        (1, 1, "no", "no"),
        (math.nan, math.nan, "cannot tell", "cannot tell"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, is_above, is_below):
    ratio = Estimate(1.2, low, high)
    assert (above(ratio, 1).verdict, below(ratio, 1).verdict) == (is_above, is_below)


def test_an_inverted_ratio_keeps_its_ends_in_order():
    assert str(Estimate(2, 1.25, 4).through(lambda x: 1 / x, show.times)) == "0.50× [0.25,\xa00.80]"


@pytest.mark.parametrize(
    ("ours", "lacking", "verdict"),
    [
        (Estimate(0.38, 0.35, 0.41), "", "Agrees"),
        (Estimate(0.37, 0.10, 0.64), "", "Cannot tell"),
        (Estimate(0.37), "", "Cannot tell"),
        (Estimate(0.50, 0.45, 0.55), "", "Differs: ours is higher"),
        (Estimate(0.20, 0.15, 0.25), "", "Differs: ours is lower"),
        (Estimate(0.37, 0.36, 0.38), "another model", "Not tested here: another model"),
    ],
)
def test_a_claim_never_agrees_for_want_of_evidence(ours, lacking, verdict):
    assert claims.judge("Layers saved", 0.37, ours, 0.05, lacking)[-1] == verdict
