"""Which row is the header, and which columns hold the text and the label."""

import re
import statistics
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from jouleroute.errors import JouleRouteError
from jouleroute.text import Text
from jouleroute.userdata import limits
from jouleroute.userdata.table import Table, as_text, folded, listed

OTHER_NAMES = {
    "text": {"texts", "sentence", "utterance", "query", "question", "message", "body", "content"}
    | {"review", "comment", "description", "document", "tweet", "feedback", "input", "prompt"}
    | {"premise"},
    "label": {"labels", "class", "category", "intent", "target", "sentiment", "topic", "tag"},
}
PARTNERS = {"premise": "hypothesis", "query": "passage"}
EXACT = 3
HEADER_ROWS = 30
SAMPLE_ROWS = 200
_TICKED = {"1", "1.0", "true", "yes", "y", "x"}
_UNTICKED = {"0", "0.0", "false", "no", "n", ""}


@dataclass(frozen=True)
class Wanted:
    """The user's choice of columns: each a name, a number from 1, or None to find it.

    With `every_row`, empty rows and repeats of the header are kept, so that answers line up.
    A column of groups is never guessed. The columns in `more_text` are joined to the text's.
    `remembered` holds a router's own columns, as in `Task.columns`, which come before any guess.
    """

    text: str | None = None
    label: str | None = None
    pair: str | None = None
    every_row: bool = False
    group: str | None = None
    more_text: Sequence[str] = ()
    remembered: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, text: str | Sequence[str] | None, **others: Any) -> "Wanted":
        """`text` names one column, or several to join."""
        names = [text] if isinstance(text, str) else list(text or [])
        return cls(names[0] if names else None, more_text=names[1:], **others)

    def settled(self, table: Table) -> "Wanted":
        """With each remembered column that the table has, where the user has named none."""
        titles = {folded(table.title(i)) for i in range(len(table.names))}
        changes: dict[str, Any] = {
            role: name
            for role in ("pair", "label", "group")
            if not getattr(self, role) and folded(name := self.remembered.get(role) or "") in titles
        }
        texts = [] if self.text else self.remembered.get("text", [])
        missing = [name for name in texts if folded(name) not in titles]
        if missing and missing != texts:
            raise JouleRouteError(
                f"The router reads {listed(texts)} as one text, and there is no {listed(missing)}. "
                f"{_how(table, 'text')}"
            )
        if texts and not missing:
            changes |= {"text": texts[0], "more_text": texts[1:]}
        return replace(self, **changes)

    @property
    def no_labels(self) -> bool:
        return self.without("label")

    def without(self, role: str) -> bool:
        return role != "text" and folded(getattr(self, role) or "") == "none"

    def fit(self, role: str, name: str) -> int:
        """How well a header names the `role`'s column: EXACT, 2 (`body`), 1 (`mail body`) or 0."""
        asked = getattr(self, role)
        if asked and not asked.isdecimal() and not self.without(role):
            return EXACT if folded(name) == folded(asked) else 0
        if known := self.remembered.get(role):
            names = map(folded, known if role == "text" else [known])
            if folded(name) in names and not name.isdecimal():  # a number stood for no header
                return EXACT
        words = _words(name) if len(name) <= 200 else []
        stem = words[:-1] if role == "text" and words[-1:] in (["1"], ["a"]) else words
        if not 1 <= len(stem) <= 3 or stem[-1] not in {role, *OTHER_NAMES.get(role, ())}:
            return 0
        return EXACT if words == [role] else 2 if len(stem) == 1 else 1


class Columns(NamedTuple):
    """Positions in a table."""

    text: int
    pair: int | None
    label: int | None
    group: int | None
    more_text: tuple[int, ...] = ()

    @property
    def of_text(self) -> list[int]:
        """Every column that the model reads."""
        return [self.text, *self.more_text, *([] if self.pair is None else [self.pair])]

    def first_texts(self, table: Table) -> list[str]:
        """The text's columns, joined by a space. A blank cell is skipped."""
        cells = zip(*map(table.texts, (self.text, *self.more_text)))
        return [" ".join(filter(None, row)) for row in cells]

    def texts(self, table: Table) -> list[Text]:
        first = self.first_texts(table)
        return list(first if self.pair is None else zip(first, table.texts(self.pair)))


def find_header(rows: list[list[str]], wanted: Wanted) -> tuple[int, int] | None:
    """Among a sheet's first rows that are not empty: the header's (score, position), if any."""
    if not rows:
        return None
    if len(rows[0]) > 1 and rows[0] == [str(i) for i in range(len(rows[0]))]:
        return 1, 0
    usual = statistics.mode(sum(map(bool, row)) for row in rows)
    found: list[tuple[int, int]] = []
    above: list[list[str]] = []  # The rows so far that are as wide as the table.
    for position, row in enumerate(rows[:HEADER_ROWS]):
        text = max(wanted.fit("text", cell) for cell in set(row))
        label = max(wanted.fit("label", cell) for cell in set(row))
        # pandas leaves the first name empty, above its index.
        full = sum(map(bool, row[1:])) + 1 >= usual
        if above:
            # Below other rows, a word such as `text` may be a message. It is one if a header has
            # been seen already, or if it stands beside an id or a date.
            named = EXACT in (text, label) and not found and not _holds_a_number(row)
            likely = len(above) < 5 and (named or (text and label))
        else:
            likely = EXACT in (text, label) or (text and label) or (text + label and full)
        # A row of data can hold a word such as `review`, but labels turn up again below.
        below = (other for other in rows[position:] if other != row)
        if text + label >= 5 or (likely and not _share_a_cell([*above, row], below)):
            found.append((text + label, position))
        if full:
            above.append(row)
    return max(found, key=lambda pair: pair[0], default=None)


def _holds_a_number(row: list[str]) -> bool:
    return any(sum(map(str.isdigit, cell)) * 3 >= len(cell) for cell in row if cell)


def from_rows(sheet: Iterable[list[Any]], wanted: Wanted) -> Table:
    """The table among a sheet's rows of cells. Titles and empty rows are layout, not data."""
    sheet = dropwhile(is_blank, sheet)
    first = list(islice(sheet, SAMPLE_ROWS))
    filled = [i for i, row in enumerate(first) if not is_blank(row)]
    found = find_header([clean_row(first[i]) for i in filled], wanted)
    skipped = found[1] if found else 0
    start = filled[skipped] + 1 if found else 0
    header = first[start - 1] if found else []
    names = clean_row(header)

    def repeats_header(row: list[Any]) -> bool:  # as in files that were joined
        return len(row) == len(names) and all(as_text(a) == b for a, b in zip(row, names))

    rows: list[list[Any]] = []
    width = len(header)
    for row in chain(first[start:], sheet):
        if wanted.every_row or not (is_blank(row) or repeats_header(row)):
            rows.append(row)
            width = max(width, len(row))
            limits.check_cells(len(rows), width)
    header = header + [""] * (width - len(header))
    return Table(header, lambda i: [row[i] if i < len(row) else "" for row in rows], skipped)


def clean_row(row: list[Any]) -> list[str]:
    return [as_text(cell) for cell in row]


def is_blank(row: list[Any]) -> bool:
    return not any(map(as_text, row))


def find(table: Table, wanted: Wanted) -> Columns:
    if not table.names:
        raise JouleRouteError("It has no rows.")
    wanted = wanted.settled(table)
    more = tuple(_position(table, name) for name in wanted.more_text)
    pair = _named(table, wanted, "pair") if wanted.pair else None
    group = _named(table, wanted, "group") if wanted.group else None
    text = _named(table, wanted, "text", besides=[pair])
    label = _named(table, wanted, "label", besides=[pair, *more, None if wanted.label else group])
    if text is None:
        others = _others(table, pair, label, group)
        others = [i for i in others if wanted.fit("label", table.names[i]) < EXACT]
        if len(others) != 1:
            raise JouleRouteError(f"Cannot tell which column holds the text. {_how(table, 'text')}")
        text = others[0]
    if not (wanted.pair or more) and Wanted().fit("text", table.names[text]):
        pair = next((i for i in _partners(table, text) if i != label), None)
    if not wanted.label:
        _refuse_one_hot(table, label, _others(table, text, pair, group, *more))
    if label is None and not wanted.no_labels:
        others = _others(table, text, pair, group, *more)
        likely = [i for i in others if repeats(table.column(i))]
        if likely and len(others) > 1:
            raise JouleRouteError(
                f"Cannot tell which column holds the label. {_how(table, 'label')} "
                "With a fine-tuned --model, --label-column none does without labels."
            )
        label = likely[0] if likely else None
    used = [i for i in (text, *more, pair, label) if i is not None]
    if len(set(used)) < len(used) or (label is not None and label == group):
        raise JouleRouteError(f"One column is given two roles. {_how(table, 'text')}")
    labelled = label is not None and any(table.texts(label))
    return Columns(text, pair, label if labelled else None, group, more)


def _refuse_one_hot(table: Table, label: int | None, others: list[int]) -> None:
    """Refuse labels that are written as a column of marks for each class."""
    if label is not None and _marks(table.column(label)) is None:
        return
    marks = {i: found for i in others if (found := _marks(table.column(i))) is not None}
    marked = [sum(row) for row in zip(*marks.values())]
    one_hot = set(marked) == {1}
    if len(marks) < 2 or (label is not None and not (one_hot and table.names[label] != "label")):
        return
    names = listed(table.title(i) for i in marks)
    if one_hot:
        raise JouleRouteError(
            f"The labels are one-hot: {names} are a column for each class. Put each row's class "
            'in one column, as with frame["label"] = frame[classes].idxmax(axis=1) in pandas.'
        )
    raise JouleRouteError(
        f"{names} look like one-hot or multi-label columns, one for each class. Put one class a "
        "row in one column, or name one column with --label-column."
    )


def _marks(cells: Sequence[Any]) -> list[bool] | None:
    """Whether each cell is ticked, if the column holds nothing but ticks."""
    ticks = []
    for cell in cells:
        mark = "" if cell is None else str(cell).strip().casefold()
        if mark not in _TICKED and mark not in _UNTICKED:
            return None
        ticks.append(mark in _TICKED)
    return ticks if any(ticks) else None


def _position(table: Table, name: str) -> int:
    found = _named(table, Wanted(name), "text")
    assert found is not None
    return found


def repeats(values: Iterable[object]) -> bool:
    """Whether the values could be labels, as ids and time stamps could not."""
    filled = [str(value).strip() for value in values if value is not None and str(value).strip()]
    return 2 <= len(set(filled)) <= len(filled) / 2


def _named(table: Table, wanted: Wanted, role: str, besides: Container[object] = ()) -> int | None:
    asked = getattr(wanted, role)
    if wanted.without(role):
        return None
    if asked and table.names.count(asked) == 1:
        return table.names.index(asked)
    if asked and asked.isdecimal() and 1 <= int(asked) <= len(table.names):
        return int(asked) - 1
    fits = [0 if i in besides else wanted.fit(role, name) for i, name in enumerate(table.names)]
    best = [i for i, fit in enumerate(fits) if fit and fit == max(fits)]
    if asked and (not best or asked.isdecimal()):
        raise JouleRouteError(f"It has no column {asked!r}. {_how(table, role)}")
    if len(best) > 1:
        raise JouleRouteError(
            f"The {role} could be in any of {listed(table.names[i] for i in best)}. "
            f"Choose with --{role}-column, by name or by number from 1."
            + " Repeat it to join them, or name the second of a pair with --pair-column."
            * (role == "text")
        )
    return best[0] if best else None


def _partners(table: Table, text: int) -> list[int]:
    """The columns that are named as the second half of a pair with the text's."""
    *stem, last = words = _words(table.names[text])
    second = {"1": "2", "a": "b", **PARTNERS}.get(last, "")
    names = [[*words, "pair"], [*words, "2"], [*stem, second]]
    return [i for i, name in enumerate(table.names) if _words(name) in names]


def _words(name: str) -> list[str]:
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", name.casefold())


def _share_a_cell(rows: Iterable[list[str]], others: Iterable[list[str]]) -> bool:
    cells = {(i, cell) for row in rows for i, cell in enumerate(row) if cell}
    return any(not cells.isdisjoint(enumerate(other)) for other in others)


def _others(table: Table, *taken: int | None) -> list[int]:
    """The columns that are left, less those with no name that hold nothing or what spilled."""
    headed = any(table.names)

    def counts(position: int) -> bool:
        cells = table.column(position)
        filled = sum(cell is not None and bool(str(cell).strip()) for cell in cells)
        return filled > (len(cells) / 2 if headed else 0)

    return [
        i for i in range(len(table.names)) if i not in taken and (not table.unnamed(i) or counts(i))
    ]


def _how(table: Table, role: str) -> str:
    if any(table.names):
        return f"Name it with --{role}-column; the columns are {listed(table.names, 20)}."
    first = (as_text(cell) for i in range(len(table.names)) for cell in table.column(i)[:1])
    return (
        f"No header was recognised, and the first row is {listed(first)}. Give --text-column and "
        "--label-column as names or, if there is no header, as numbers from 1. "
        "A file of one text per line should end in .txt."
    )
