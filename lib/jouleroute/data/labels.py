"""From the labels in a user's rows to numbered classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from jouleroute.data import limits
from jouleroute.data.table import as_text, folded, listed
from jouleroute.errors import JouleRouteError


def own_classes(
    labels: Counter[str], label_map: dict[str, str]
) -> tuple[list[str], dict[str, int]]:
    """Return the sorted classes, and each label's class. `label_map` renames or merges labels."""
    renamed = dict(zip(sorted(labels), _renamed(sorted(labels), label_map, "The data")))
    classes = sorted(set(renamed.values()))
    _refuse_several(classes)
    if len(classes) > limits.MAX_CLASSES:
        raise JouleRouteError(
            f"The data has {len(classes):,} different labels, and the limit is "
            f"{limits.MAX_CLASSES:,}. Is --label-column the right column?"
        )
    for alike in _by_look(classes).values():
        if len(alike) > 1:
            raise JouleRouteError(
                f"The labels {listed(alike)} may be one class spelt in several ways. Merge them "
                f"with --label-map '{alike[0]}={alike[-1]}', or use it to give one a clearer name."
            )
    position = {name: i for i, name in enumerate(classes)}
    return classes, {label: position[name] for label, name in renamed.items()}


def match_model(
    labels: Counter[str], outputs: list[str], label_map: dict[str, str]
) -> tuple[list[str], dict[str, int]]:
    """Return the model's classes after `label_map`, in output order, and each label's class."""
    classes = _renamed(outputs, label_map, "The model")
    position = {name: i for i, name in enumerate(classes)}
    if len(position) < len(classes):
        twice = sorted({name for i, name in enumerate(classes) if position[name] != i})
        raise JouleRouteError(
            f"Several of the model's outputs are called {listed(twice)}. "
            "Give each its own name in --label-map."
        )
    alike = _by_look(classes)
    matched = {}
    for label in labels:
        names = [label] if label in position else alike.get(_look(label), [])
        if len(names) == 1:
            matched[label] = position[names[0]]
    if len(matched) == len(labels):
        return classes, matched
    # Numbers are output positions only if they span them all: 1 and 2 could be counted from 1.
    numbers = {label: int(_look(label)) for label in labels if _look(label).isdecimal()}
    spanned = len(numbers) == len(labels) and {0, len(classes) - 1} <= set(numbers.values())
    if spanned and max(numbers.values()) < len(classes) and not any(map(str.isdecimal, alike)):
        return classes, numbers
    _refuse_several(sorted(labels))
    unmatched = sorted(labels.keys() - matched.keys())
    raise JouleRouteError(
        f"The model has no class for the labels {listed(unmatched)}; its classes are "
        f"{listed(classes)}. Say which is which with --label-map MODEL_LABEL=YOUR_LABEL,... "
        "or ignore your labels with --label-column none."
    )


def _refuse_several(labels: list[str]) -> None:
    """`a,b` is two labels if each starts some label; `Food, drink` and `billing|fee` are one."""
    parts = {label: re.split(r"['\"\s]*[,;|]['\"\s]*", label.strip("[]{}'\" ")) for label in labels}
    firsts = {names[0] for names in parts.values()}
    several = [
        label
        for label, names in parts.items()
        if len(set(names)) > 1 and (set(names) <= firsts or re.fullmatch(r"\[['\"].*\]", label))
    ]
    if several:
        raise JouleRouteError(
            f"Some rows have several labels, such as {listed(several, 3)}, and multi-label data is "
            "not supported. Keep one label a row or, if each of these is one class, rename it."
        )


def _renamed(names: list[str], label_map: dict[str, str], owner: str) -> list[str]:
    alike = _by_look(names)
    new = {}
    for key, value in label_map.items():
        old, name = as_text(key), " ".join(as_text(value).split())
        found = [old] if old in names else alike.get(_look(old), [])
        if len(found) != 1:
            raise JouleRouteError(
                f"{owner} has no label {old!r} for --label-map to rename; it has {listed(names)}."
            )
        if not name:
            raise JouleRouteError(f"--label-map gives {old!r} an empty name.")
        new[found[0]] = name
    return [new.get(name, name) for name in names]


def _by_look(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_look(name)].append(name)
    return groups


def _look(label: str) -> str:
    """What is left of a label without its case, a full stop, or the `.0` that pandas adds."""
    label = folded(unicodedata.normalize("NFKC", label))
    return re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", label)
