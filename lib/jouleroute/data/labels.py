"""From the labels in a user's rows to numbered classes."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from jouleroute.data import limits
from jouleroute.data.table import as_text, folded, listed
from jouleroute.errors import JouleRouteError

_LIST_OF_ONE = re.compile(r"""^\[(['"])([^'"]*)\1\]$""")  # as pandas writes one to a CSV
# What Excel, Google Sheets and LibreOffice show where a formula failed.
_FORMULA_ERROR = re.compile(
    r"#N/A|#NAME\?|#(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|ERROR)!|Err:5\d\d"
)


def from_cells(cells: list[str]) -> list[str]:
    """Each cell's label, or "" if it holds none."""
    if errors := Counter(filter(_FORMULA_ERROR.fullmatch, cells)):
        warnings.warn(
            f"A spreadsheet's error ({listed(errors)}) is read as no label, in {errors.total():,} "
            f"of {len(cells):,} rows.",
            stacklevel=2,
        )
    return ["" if c in errors else " ".join(_LIST_OF_ONE.sub(r"\2", c).split()) for c in cells]


def own_classes(
    labels: Counter[str], label_map: dict[str, str]
) -> tuple[list[str], dict[str, int]]:
    """Return the sorted classes, and each label's class.

    Spellings of one label become the commonest, unless `label_map` gives one a name of its own.
    """
    alike = _by_key(sorted(labels, key=lambda label: (-labels[label], label)))
    usual = {label: spellings[0] for spellings in alike.values() for label in spellings}
    new = _new_names(sorted(labels), label_map, "The data", usual)
    for old, name in new.items():  # A label may be merged into a class under any of its spellings.
        spellings = alike.get(_key(name), [])
        if spellings and new.keys().isdisjoint(spellings):
            new[old] = spellings[0]
    renamed = {label: new.get(label) or new.get(usual[label], usual[label]) for label in labels}
    classes = sorted(set(renamed.values()))
    _refuse_several(classes)
    if len(classes) > limits.MAX_CLASSES:
        raise JouleRouteError(
            f"The data has {len(classes):,} different labels, and the limit is "
            f"{limits.MAX_CLASSES:,}. Is --label-column the right column?"
        )
    if merged := [
        f"{label!r} as {renamed[label]!r}"
        for label in sorted(labels.keys() - new.keys())
        if label not in (usual[label], renamed[label])
    ]:
        warnings.warn(
            f"Other spellings of a label are read as the commonest: {', '.join(merged)}. To keep "
            "one apart, give it a name of its own with --label-map.",
            stacklevel=2,
        )
    position = {name: i for i, name in enumerate(classes)}
    return classes, {label: position[name] for label, name in renamed.items()}


def match_model(
    labels: Counter[str], outputs: list[str], label_map: dict[str, str]
) -> tuple[list[str], dict[str, int]]:
    """Return the model's classes after `label_map`, in output order, and each label's class."""
    new = _new_names(outputs, label_map, "The model", {})
    classes = [new.get(name, name) for name in outputs]
    position = {name: i for i, name in enumerate(classes)}
    if len(position) < len(classes):
        twice = sorted({name for i, name in enumerate(classes) if position[name] != i})
        raise JouleRouteError(
            f"Several of the model's outputs are called {listed(twice)}. "
            "Give each its own name in --label-map."
        )
    if len(matched := match(labels, classes, {})) == len(labels):
        return classes, matched
    _refuse_several(sorted(labels))
    unmatched = sorted(labels.keys() - matched.keys())
    raise JouleRouteError(
        f"The model has no class for the labels {listed(unmatched)}; its classes are "
        f"{listed(classes)}. Say which is which with --label-map MODEL_LABEL=YOUR_LABEL,... "
        "or ignore your labels with --label-column none."
    )


def match(
    labels: Collection[str], classes: list[str], renamed: Mapping[str, str]
) -> dict[str, int]:
    """The class of each label that has one: in any spelling, by `renamed`, or as its position."""
    position = {name: i for i, name in enumerate(classes)}
    position = {old: position[new] for old, new in renamed.items() if new in position} | position
    alike, matched = _by_key(position), {}
    for label in labels:
        names = [label] if label in position else alike.get(_key(label), [])
        if len({position[name] for name in names}) == 1:
            matched[label] = position[names[0]]
    # Numbers are output positions only if they span them all: 1 and 2 could be counted from 1.
    numbers = {label: int(_key(label)) for label in labels if _key(label).isdecimal()}
    spanned = len(numbers) == len(labels) and {0, len(classes) - 1} <= set(numbers.values())
    if spanned and max(numbers.values()) < len(classes) and not any(map(str.isdecimal, alike)):
        return numbers
    return matched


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


def _new_names(
    names: list[str], label_map: dict[str, str], owner: str, usual: dict[str, str]
) -> dict[str, str]:
    """`label_map` with its keys spelt as in `names`. `usual` gives a name's commonest spelling."""
    alike = _by_key(name for name in names if usual.get(name, name) == name)
    new = {}
    for given, value in label_map.items():
        old, name = as_text(given), " ".join(as_text(value).split())
        found = [old] if old in names else alike.get(_key(old), [])
        if len(found) != 1:
            raise JouleRouteError(
                f"{owner} has no label {old!r} for --label-map to rename; it has {listed(names)}."
            )
        if not name:
            raise JouleRouteError(f"--label-map gives {old!r} an empty name.")
        new[found[0]] = name
    return new


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_key(name)].append(name)
    return groups


def _key(label: str) -> str:
    """What is left of a label without its case, a full stop, or the `.0` that pandas adds.

    A hyphen or an underscore between two words is a space. Elsewhere it has a meaning: `A-`, `-1`.
    """
    label = folded(unicodedata.normalize("NFKC", label))
    label = re.sub(r"(?<=[^\W_])([_-]| - )(?=[^\W_])", " ", label)
    return re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", label)
