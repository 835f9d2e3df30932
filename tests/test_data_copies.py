"""The certificate keeps its promise when rows are related."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from jouleroute.data.splitting import split
from jouleroute.exits.selection import RISK, Certificate
from own_data import load
from tiny import word

TOLERANCE = 0.1
THRESHOLDS = np.linspace(0, 0.5, 51)
GROUPS, DRAWS = 400, 100
WORDS = [word(number) for number in range(4000)]


def certified(difficulty):
    """A row's answer changes once the threshold passes its difficulty."""
    changed = (difficulty[:, None] < THRESHOLDS).sum(axis=0)
    return Certificate(len(difficulty), list(THRESHOLDS), list(changed)).threshold(TOLERANCE)


def draw(kind, rng):
    """Each row's group and difficulty.

    A random row of a random group has a uniform difficulty, so a threshold is also the true value
    of what the certificate bounds.
    """
    hardness = rng.random(GROUPS)
    sizes = {
        "single rows": 1,
        "five copies": 5,
        "long tail": np.minimum(rng.zipf(1.7, GROUPS), 40),
        "easy groups are large": np.where(hardness > 0.5, 6, 1),
        "a group's first row is easy": 2,
    }[kind]
    group = np.repeat(np.arange(GROUPS), sizes)
    if kind == "a group's first row is easy":
        return group, (hardness[group] + (np.arange(len(group)) % 2 == 0)) / 2
    return group, hardness[group]


@pytest.mark.parametrize(
    "kind, related_by, every_row_holds",
    [
        ("single rows", "digits", True),
        ("five copies", "digits", False),
        ("long tail", "a shared text", False),
        ("easy groups are large", "name", False),
        ("a group's first row is easy", "name", True),
    ],
)
def test_coverage_through_the_real_split(kind, related_by, every_row_holds):
    thresholds, counting_every_row = [], []
    for seed in range(DRAWS):
        group, difficulty = draw(kind, np.random.default_rng(seed))
        texts = [
            {
                "digits": f"{WORDS[g]} #{row}",
                "a shared text": (f"passage {WORDS[row]}", f"query {WORDS[g]}"),
                "name": WORDS[row],
            }[related_by]
            for row, g in enumerate(group.tolist())
        ]
        named = list(map(str, group.tolist())) if related_by == "name" else None
        certify = split(texts, (group % 3).tolist(), (0.6, 0.1, 0.15, 0.15), seed, named)[2]
        thresholds.append(certified(difficulty[certify]))
        counting_every_row.append(certified(difficulty[np.isin(group, group[certify])]))

    def holds(thresholds):
        broken = int((np.array(thresholds) > TOLERANCE).sum())
        return binomtest(broken, DRAWS, RISK, "greater").pvalue > 0.01

    assert holds(thresholds) and np.median(thresholds) > 0
    assert holds(counting_every_row) == every_row_holds


def test_copies_add_nothing_to_the_held_out_rows():
    once = pd.DataFrame({"text": WORDS[:100], "label": list("ab" * 50)})
    thrice = pd.concat([once, once.assign(text=once.text.str.upper()), once])
    single, tripled = load(once), load(thrice)
    for name in ("tune", "certify", "report"):
        assert sorted(map(str.lower, tripled.splits[name].texts)) == sorted(
            single.splits[name].texts
        )
    trained = len(single.splits["train"])
    assert len(tripled.splits["train"]) == 3 * trained
    assert tripled.notes["copies_set_aside"] == 2 * (100 - trained)
    assert (tripled.notes["repeated_texts"], tripled.notes["independent_rows"]) == (200, 100)


def test_which_copy_stays_does_not_follow_the_files_order():
    held_out = split(WORDS[:300] * 2, [0] * 600, (0.5, 0.5), 0)[1]
    assert np.mean(np.array(held_out) < 300) == pytest.approx(0.5, abs=0.12)
