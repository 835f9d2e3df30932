"""Settings as people type them."""

import pytest

from jouleroute import JouleRouteError
from jouleroute.study.settings import Settings, parse


@pytest.mark.parametrize(
    "given, classes",
    [
        ("fraud", ["fraud"]),
        ("late fee: other, or not", ["late fee: other, or not"]),
        ("1.10", ["1.10"]),
        ("[fraud, 007, no]", ["fraud", "007", "no"]),
        (3, ["3"]),
        ((0, "fraud"), ["0", "fraud"]),
        ("null", None),
    ],
)
def test_protect_takes_one_class_or_several(given, classes):
    assert Settings("").changed({"protect": parse("protect", given)}).protect == classes


@pytest.mark.parametrize("name", ["seeds", "banking77_seeds"])
def test_the_number_of_seeds_is_limited(name):
    assert len(getattr(Settings("").changed({name: range(100)}), name)) == 100
    with pytest.raises(JouleRouteError, match="101 seeds, and the limit is 100"):
        Settings("").changed({name: range(101)})
