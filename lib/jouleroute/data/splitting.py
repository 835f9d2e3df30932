"""A seeded, stratified split whose unit is a distinct text, however often it is copied."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jouleroute.errors import JouleRouteError
from jouleroute.text import Text, wording


def links(texts: Sequence[Text], named: Sequence[str] | None = None) -> list[list[str]]:
    """What each row may share with another: its cell in the group column, and each text's wording.

    A blank cell links nothing.
    """
    found = [[wording(text)] if isinstance(text, str) else [*map(wording, text)] for text in texts]
    if named is None:
        return found
    # No wording holds a space, so a name is never taken for one.
    return [[f" {name}", *row] if name else row for name, row in zip(named, found, strict=True)]


def groups_of(texts: Sequence[Text], named: Sequence[str] | None = None) -> np.ndarray:
    """A group number for each row, from 0. `named` holds the group column's cells.

    Rows that share a link are in one group, and so are rows that a chain of such rows joins.
    """
    return _connected(links(texts, named))


def one_of_each(groups: Sequence[int] | np.ndarray, seed: int) -> list[int]:
    """The sorted positions of one randomly drawn row for each group."""
    return _first_of_each(np.asarray(groups), np.random.default_rng(seed).permutation(len(groups)))


def _connected(linked: list[list[str]]) -> np.ndarray:
    first: dict[str, int] = {}
    edges = [(row, first.setdefault(link, row)) for row, own in enumerate(linked) for link in own]
    ends = np.array(edges, dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(ends)), shape=(len(linked), len(linked)))
    return connected_components(graph, directed=False)[1]


def _first_of_each(groups: np.ndarray, order: np.ndarray) -> list[int]:
    return sorted(order[np.unique(groups[order], return_index=True)[1]].tolist())


def split(
    keys: Sequence[str], labels: Sequence[int], shares: Sequence[float], seed: int
) -> list[list[int]]:
    """Return the positions of the rows in each part, in order. The first part is for training.

    Rows with one key go to one part, and `shares` are shares of the keys. The first part keeps all
    its rows. The others keep one for each key, since tests and intervals take rows as independent.
    No part is empty, and the first has a row of every class.
    """
    groups = copies(keys, seed)
    by_class = defaultdict(list)
    for i in np.random.default_rng(seed).permutation(len(groups)):
        by_class[labels[groups[i][0]]].append(groups[i])

    parts: list[list[list[int]]] = [[] for _ in shares]
    reserved: list[list[int]] = []
    trained: set[int] = set()
    total = sum(shares)
    owed = [0.0 for _ in shares]
    for members in by_class.values():
        # Carrying the rounding over from class to class gives small classes their turn in every
        # part. Carrying more, after many reserved texts, would unbalance the next class.
        owed = [min(1.0, max(-1.0, texts)) for texts in owed]
        for group in members:
            owed = [texts + share / total for texts, share in zip(owed, shares)]
            classes = {labels[position] for position in group}
            if classes <= trained:
                part = owed.index(max(owed))
                parts[part].append(group)
            else:
                part = 0
                reserved.append(group)
                trained |= classes
            owed[part] -= 1

    parts[0] += reserved
    for empty in (part for part in parts if not part):
        spare = [len(part) - (len(reserved) if part is parts[0] else 1) for part in parts]
        if max(spare) < 1:
            raise JouleRouteError(
                f"Too few rows: {len(groups):,} different texts in {len(trained):,} classes leave "
                "none to hold out. Add rows, or check --label-column."
            )
        empty.append(parts[spare.index(max(spare))].pop(0))
    train = [position for group in parts[0] for position in group]
    return [sorted(train), *(sorted(group[0] for group in part) for part in parts[1:])]


def copies(keys: Sequence[str], seed: int) -> list[list[int]]:
    """The positions of each key, shuffled: copies may differ in label, and any may come first."""
    groups: dict[str, list[int]] = {key: [] for key in keys}
    for position in np.random.default_rng([seed, 1]).permutation(len(keys)).tolist():
        groups[keys[position]].append(position)
    return list(groups.values())
