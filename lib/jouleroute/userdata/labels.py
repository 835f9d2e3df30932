"""From the labels in a user's rows to numbered classes."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from jouleroute.errors import JouleRouteError
from jouleroute.userdata import limits
from jouleroute.userdata.table import Table, as_text, folded, listed

_LIST_OF_ONE = re.compile(r"""^\[(['"])([^'"]*)\1\]$""")  # as pandas writes one to a CSV
_ONE_HOT = re.compile(r"[\[(]? *[01](\.0*)?([,;| ] *[01](\.0*)?)+ *[\])]?")
_PRODIGY_REPLIES = {"accept", "reject", "ignore", ""}
_JOINER = re.compile(r"\s*[#/+&]\s*|\s+")
# What Excel, Google Sheets and LibreOffice show where a formula failed.
_FORMULA_ERROR = re.compile(
    r"#N/A|#NAME\?|#(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|ERROR)!|Err:5\d\d"
)


def read(table: Table, column: int) -> tuple[int, list[str]]:
    """The column that really holds the labels, and each row's label, or "" if it has none.

    In a file from Prodigy, `label` is the question that was asked, and `answer` is the reply.
    """
    cells = from_cells(table.texts(column))
    replied = table.names.index("answer") if "answer" in table.names else None
    replies = [] if replied is None else [str(cell or "") for cell in table.column(replied)]
    if replied is None or not any(replies) or not set(replies) <= _PRODIGY_REPLIES:
        return column, cells
    if column == replied or len(set(cells) - {""}) == 1:  # one question, so yes and no are classes
        column = replied
        cells = replies
        kept = ["accept", "reject"]
    else:
        kept = ["accept"]
    if others := sum(reply not in kept for reply in replies):
        warnings.warn(
            f"The column 'answer' is read as Prodigy's. {others:,} of {len(replies):,} rows count "
            f"as unlabelled, since their answer is not {' or '.join(kept)}.",
            stacklevel=2,
        )
    return column, [cell if reply in kept else "" for cell, reply in zip(cells, replies)]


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
    matched = match(labels, classes, {})
    if len(matched) == len(labels):
        return classes, matched
    if numbered := _as_positions(labels, classes):
        read = listed(f"{label} as {classes[i]}" for label, i in sorted(numbered.items()))
        warnings.warn(
            f"The labels are numbers, and are read as the model's outputs in order: {read}. If "
            "they are numbered otherwise, say how with --label-map MODEL_LABEL=YOUR_LABEL,...",
            stacklevel=2,
        )
        return classes, numbered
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
    """The class of each label that has one: in any spelling, or by `renamed`."""
    position = {name: i for i, name in enumerate(classes)}
    position = {old: position[new] for old, new in renamed.items() if new in position} | position
    alike = _by_key(position)
    matched = {}
    for label in labels:
        # transformers calls an unnamed output LABEL_0, which can only be the label 0.
        spellings = alike.get(_key(label)) or alike.get(f"label {_key(label)}", [])
        names = [label] if label in position else spellings
        if len({position[name] for name in names}) == 1:
            matched[label] = position[names[0]]
    return matched


def _as_positions(labels: Collection[str], classes: list[str]) -> dict[str, int]:
    """The labels as output positions, if they span them all: 1 and 2 could be counted from 1."""
    numbers = {label: int(_key(label)) for label in labels if _key(label).isdecimal()}
    if len(numbers) < len(labels) or any(_key(name).isdecimal() for name in classes):
        return {}
    spanned = min(numbers.values()) == 0 and max(numbers.values()) == len(classes) - 1
    return numbers if spanned else {}


def _refuse_several(labels: list[str]) -> None:
    """Refuse labels that are several classes joined, or a 0 or 1 for each class."""
    if labels and all(map(_ONE_HOT.fullmatch, labels)):
        raise JouleRouteError(
            f"The labels are one-hot or multi-label vectors, such as {listed(labels, 2)}. Write "
            "each row's one class by its name or number."
        )
    # `a,b` is two labels if each starts some label. `Food, drink` and `billing|fee` are one.
    parts = {label: re.split(r"['\"\s]*[,;|]['\"\s]*", label.strip("[]{}'\" ")) for label in labels}
    firsts = {names[0] for names in parts.values()}
    whole = set(labels)

    def in_a_list(label: str) -> bool:
        bracketed = re.fullmatch(r"\[['\"].*\]", label)
        return len(set(parts[label])) > 1 and bool(bracketed or set(parts[label]) <= firsts)

    # Other marks also stand inside one name, as in `C#` or `very good`. So they join labels only
    # where every part is a label by itself.
    @cache
    def joined(label: str) -> bool:
        halves = ((label[: mark.start()], label[mark.end() :]) for mark in _JOINER.finditer(label))
        return any(a in whole and a != b and (b in whole or joined(b)) for a, b in halves)

    if several := [label for label in labels if in_a_list(label) or joined(label)]:
        raise JouleRouteError(
            f"Some rows have several labels, such as {listed(several, 3)}, and multi-label data is "
            "not supported. Keep one label a row or, if each of these is one class, rename it "
            "with --label-map."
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
