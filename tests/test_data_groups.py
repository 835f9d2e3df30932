"""Which rows are related."""

from collections import Counter

import pytest

from jouleroute.data.splitting import groups_of, one_of_each


@pytest.mark.parametrize(
    "one, other, related",
    [
        ("Where is order #123?", "where is  order 98765", True),
        ("don't e-mail me", "dont email me...", True),
        ("订单１２３在哪里？", "订单45在哪里。", True),
        ("أين الطلب ١٢٣؟", "أين الطلب ٤", True),
        ("«ऑर्डर १२ कहाँ है।»", "ऑर्डर ९ कहाँ है", True),
        ("great 👍", "great 👎", False),
        ("it costs $5", "it costs €5", False),
        ("café", "cafe", False),
        ("ไม่", "ไม้", False),
    ],
)
def test_digits_and_punctuation_are_no_content_in_any_script(one, other, related):
    first, second = groups_of([one, other])
    assert (first == second) == related


def test_pairs_and_named_groups_form_chains():
    pairs = [("a", "b"), ("c", "d"), ("B!", "e"), ("f", "g"), ("h", "e"), ("i", "j"), ("k", "l")]
    assert groups_of(pairs).tolist() == [0, 1, 0, 2, 0, 3, 4]
    named = ["", "17", "", "17", "", "18", "a"]
    assert groups_of(pairs, named).tolist() == [0, 1, 0, 1, 0, 2, 3]
    assert groups_of([]).tolist() == one_of_each([], 0) == []


def test_each_row_of_a_group_is_drawn_as_often():
    groups = [7, 3, 7, 7, 5, 3]
    draws = [one_of_each(groups, seed) for seed in range(600)]
    assert all(sorted(groups[i] for i in d) == [3, 5, 7] and d == sorted(d) for d in draws)
    times = Counter(i for draw in draws for i in draw)
    assert [times[i] for i in range(6)] == pytest.approx([200, 300, 200, 200, 600, 300], abs=40)
