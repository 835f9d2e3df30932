"""The split of version 0.1, in which only copies of a text were related.

It stays so that a run which that version stored gets its own rows again. Never change it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.text import identity


def own_classes(labels: Iterable[str], label_map: dict[str, str]) -> dict[str, int]:
    """Each label's class, when `late fee` and `late_fee` were still two."""
    new = {old.casefold(): name for old, name in label_map.items()}
    names = {label: new.get(label.casefold(), label).casefold() for label in labels}
    numbers = {name: number for number, name in enumerate(set(names.values()))}
    return {label: numbers[name] for label, name in names.items()}


def splits(
    rows: Rows, classes: Sequence[int], test: Rows | None, shares: Sequence[float], seed: int
) -> list[Rows]:
    """The rows for training, tuning, certifying and reporting. `classes` has one for each row."""
    test_keys = [identity(text) for text in test.texts] if test else []
    in_test = set(test_keys)
    kept = [i for i, text in enumerate(rows.texts) if identity(text) not in in_test]
    rows, labels = rows.take(kept), [classes[i] for i in kept]
    keys = [identity(text) for text in rows.texts]
    parts = [rows.take(part) for part in _split(keys, labels, shares[: 3 if test else 4], seed)]
    if test:
        parts.append(test.take(sorted(group[0] for group in _copies(test_keys, seed))))
    return parts


def _split(
    keys: Sequence[str], labels: Sequence[int], shares: Sequence[float], seed: int
) -> list[list[int]]:
    """Stratified by class. The first part keeps every copy of a text, and the others one."""
    groups = _copies(keys, seed)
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


def _copies(keys: Sequence[str], seed: int) -> list[list[int]]:
    """The positions of each key, shuffled: copies may differ in label, and any may come first."""
    groups: dict[str, list[int]] = {key: [] for key in keys}
    for position in np.random.default_rng([seed, 1]).permutation(len(keys)).tolist():
        groups[keys[position]].append(position)
    return list(groups.values())
