"""Which labels are one class."""

from collections import Counter

import pandas as pd
import pytest

from jouleroute.userdata import usable
from jouleroute.userdata.columns import Wanted
from jouleroute.userdata.labels import match_model, own_classes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FEES = Counter({"Late fee": 1, "late-fee": 2, "late_fee": 5, "refund": 3})


def names(labels, **label_map):
    classes, class_of = own_classes(Counter(labels), label_map)
    return {label: classes[i] for label, i in class_of.items()}


@pytest.mark.parametrize(
    "usual, other",
    [("late_fee", "late fee"), ("late fee", "Late - Fee"), ("refund", "Refund."), ("1", "1.0")],
)
def test_a_rarer_spelling_is_read_as_the_commonest(usual, other):
    with pytest.warns(UserWarning, match=f"'{other}' as '{usual}'"):
        assert names([other, usual, usual]) == {usual: usual, other: usual}


def test_signs_keep_labels_apart():
    labels = ["A", "A-", "A+", "1", "-1", "_1", "score 1", "score -1", "C", "C#", "1.5", "15"]
    assert names(labels) == {label: label for label in labels}


@pytest.mark.parametrize(
    "label_map, expected",
    [
        ({"late_fee": "fee"}, ["fee", "fee", "fee", "refund"]),
        ({"LATE FEE": "fee"}, ["fee", "fee", "fee", "refund"]),
        ({"late-fee": "late-fee"}, ["late_fee", "late-fee", "late_fee", "refund"]),
        ({"refund": "late-fee"}, ["late_fee"] * 4),
    ],
)
def test_the_label_map_renames_a_class_or_keeps_a_spelling_apart(label_map, expected):
    with pytest.warns(UserWarning, match="'Late fee' as"):
        assert names(FEES, **label_map) == dict(zip(FEES, expected))


def test_spellings_that_the_label_map_merges_are_not_warned_of():
    for labels in (["Refund", "refund", "refund"], ["Refund", "Refund", "refund"]):
        assert set(names(labels, Refund="refund").values()) == {"refund"}


def test_any_spelling_finds_a_models_class():
    _, class_of = match_model(FEES, ["REFUND", "LATE_FEE"], {})
    assert class_of == {"Late fee": 1, "late-fee": 1, "late_fee": 1, "refund": 0}


def test_a_spreadsheets_error_is_no_label():
    frame = pd.DataFrame({"text": [*"vwxyz"], "label": ["#N/A", "N/A", "#REF!", "#WOW!", "#N/A"]})
    with pytest.warns(UserWarning, match="'#N/A', '#REF!'.* 3 of 5 rows"):
        (read,) = usable.read(frame, None, Wanted(), None)
    assert (read.labels, read.counts["rows_without_label"]) == (["N/A", "#WOW!"], 3)
