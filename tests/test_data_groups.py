"""Which rows are related."""

from collections import Counter

import pandas as pd
import pytest

from jouleroute import JouleRouteError
from jouleroute.data.splitting import groups_of, one_of_each
from own_data import load
from tiny import word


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


def pairs(numbers):
    rows = [(f"first {word(a)}", f"first {word(b)}", "xy"[b % 2]) for a, b in numbers]
    return pd.DataFrame(rows, columns=["text", "text_pair", "label"])


def sides(rows):
    return {side for pair in rows.texts for side in pair}


def test_a_customer_stays_in_one_split_and_keeps_it_as_their_rows_grow():
    def splits_of_customers(count):
        rows = [(word(i), "ab"[i % 7 % 2], f"c{i % 250}") for i in range(count)]
        task = load(pd.DataFrame(rows, columns=["text", "label", "who"]), group_column="who")
        assert task.notes["independent_rows"] == 250
        assert all(len(rows) == len(set(rows.named)) for rows in list(task.splits.values())[1:])
        return [set(rows.ids % 250) for rows in task.splits.values()]

    few, many = splits_of_customers(500), splits_of_customers(1500)
    assert few == many and sum(map(len, many)) == 250


@pytest.mark.parametrize("seed", range(6))
def test_a_long_chain_of_pairs_is_trained_on_and_never_wasted(seed):
    chain, alone = [(i, i + 1) for i in range(300)], [(i, i + 1) for i in range(1000, 1400, 2)]
    task = load(pairs(chain + alone), seed=seed)
    assert set(range(300)) <= set(task.splits["train"].ids)
    assert (task.notes["independent_rows"], task.notes["copies_set_aside"]) == (201, 0)


def test_few_queries_with_many_passages_are_refused_with_a_way_that_works():
    data = pairs((i % 8, i) for i in range(100, 500))
    with pytest.raises(JouleRouteError, match="as 8 independent.*join each pair into one text"):
        load(data)
    joined = data.assign(text=data.text + " " + data.pop("text_pair"))
    assert load(joined.drop(columns="text_pair", errors="ignore")).notes["independent_rows"] == 400
    with pytest.warns(UserWarning, match="400 rows count as only 40"):
        load(pairs((i % 40, i) for i in range(100, 500)))


def test_only_rows_that_share_something_with_a_test_row_are_set_aside():
    chain, alone = [(i, i + 1) for i in range(50)], [(i, i + 1) for i in range(1000, 1400, 2)]
    task = load(pairs(chain + alone), test_data=pairs([(10, 900), (900, 901), (902, 903)]))
    report = task.splits.pop("report")
    assert (task.notes["rows_also_in_test"], len(report)) == (2, 2)
    assert not any(f"first {word(10)}" in sides(rows) for rows in task.splits.values())
