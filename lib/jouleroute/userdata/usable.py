"""The rows of a user's data that can be used, and an account of the others."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jouleroute.data.task import Rows
from jouleroute.errors import JouleRouteError
from jouleroute.text import Text
from jouleroute.userdata import checks, columns, formats, limits
from jouleroute.userdata import labels as label_cells
from jouleroute.userdata.columns import Wanted
from jouleroute.userdata.table import Table, about, listed

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = "str | Path | pd.DataFrame"


@dataclass(frozen=True)
class Usable:
    """The usable rows of one table, the names of the columns read, and the counts of its rows."""

    ids: list[int]
    texts: list[Text]
    labels: list[str] | None
    columns: dict[str, Any]  # a name or None for each role, or a list of those that are joined
    counts: dict[str, int]
    groups: list[str] | None = None
    encoding: str | None = None
    unlabelled: Rows | None = None  # the rows that have a text and a blank label

    def digest(self) -> str:
        digest = hashlib.sha256()
        groups = [self.groups] if self.groups else []  # Stored hashes are of rows without groups.
        for row in zip(self.texts, self.labels or [""] * len(self.texts), *groups):
            digest.update(json.dumps(row).encode())
        return digest.hexdigest()

    def rows(self, class_of: dict[str, int]) -> Rows:
        labels = np.array([class_of[label] for label in self.labels]) if self.labels else None
        return Rows(np.array(self.ids), self.texts, labels, self.groups)


def read(
    data: Source, test_data: "Source | None", wanted: Wanted, encoding: str | None
) -> list[Usable]:
    """The data and, if there is any, the test data."""
    main, test = _read(data, wanted, encoding, find_test=test_data is None)
    if test_data is not None:
        whole, held_out = _read(test_data, wanted, encoding, find_test=True)
        test = held_out or whole
    if test and bool(test.columns["pair_column"]) != bool(main.columns["pair_column"]):
        raise JouleRouteError("Only one of --data and --test-data holds pairs. Give --pair-column.")
    return [main, test] if test else [main]


def notes(read: list[Usable]) -> dict[str, Any]:
    main, *tests = read
    test_columns = {f"test_{key}": name for test in tests for key, name in test.columns.items()}
    counts = {key: sum(one.counts[key] for one in read) for key in main.counts}
    return {**main.columns, **test_columns, **counts, "own_test_split": bool(tests)}


def _read(
    source: Source, wanted: Wanted, encoding: str | None, find_test: bool
) -> tuple[Usable, Usable | None]:
    """The source's rows and, from a Hub data set that has one, its own test split."""
    if not isinstance(source, str | Path):
        with about("The DataFrame"):
            return _usable(formats.from_frame(source), wanted), None
    if not formats.is_hub_id(source):
        with about(source):
            return _usable(formats.from_file(source, wanted, encoding), wanted), None
    tables = formats.from_hub(str(source))
    with about(source):
        if "train" not in tables and len(tables) != 1:
            raise JouleRouteError(
                f"It has no split called 'train', only {listed(tables)}. Save the splits that "
                "you want as files, and give them as --data and --test-data."
            )
        main = _usable(tables.pop("train" if "train" in tables else next(iter(tables))), wanted)
        for name in ("test", "validation") if find_test else ():
            if name in tables:
                test = _usable(tables[name], wanted)
                # Some data sets hide their test labels behind a plain -1.
                if not main.labels or set(test.labels or []) - {"-1"}:
                    return main, test
        return main, None


def _usable(table: Table, wanted: Wanted) -> Usable:
    found = columns.find(table, wanted)
    table = checks.join_spilled_cells(table, found)
    positions = dict(zip(("text", "pair", "label", "group"), found[:4]))
    cells = {role: table.texts(i) for role, i in positions.items() if i is not None}
    cells["text"] = found.first_texts(table)
    for role, column in cells.items():
        limit = limits.MAX_LABEL_CHARACTERS if role == "label" else limits.MAX_TEXT_CHARACTERS
        for number, cell in enumerate(column, 1):
            if len(cell) > limit:
                raise JouleRouteError(
                    f"The {role} in data row {number:,} has {len(cell):,} characters, and the "
                    f"limit is {limit:,}. Shorten it, or check --{role}-column."
                )
    texts = found.texts(table)
    labels: list[str] = []
    if found.label is not None:
        positions["label"], labels = label_cells.read(table, found.label)
    with_text = [i for i, text in enumerate(texts) if text and all(text)]
    ids = [i for i in with_text if not labels or labels[i]]
    blank = [i for i in with_text if labels and not labels[i]]
    if not ids:
        needed = "both a text and a label" if with_text else "a text. Check --text-column"
        raise JouleRouteError(f"No row has {needed}." if texts else "It has no rows.")
    checks.check(table, wanted, found)
    checks.warn_of_several_labels(texts, labels)
    names: dict[str, Any] = {
        f"{role}_column": None if i is None or table.names == [""] else table.title(i)
        for role, i in positions.items()
        if role != "group" or i is not None
    }
    if found.more_text:
        names["text_column"] = [table.title(i) for i in (found.text, *found.more_text)]
    return Usable(
        ids,
        [texts[i] for i in ids],
        [labels[i] for i in ids] if labels else None,
        names,
        {
            "rows_read": len(texts),
            "rows_above_header": table.skipped,
            "rows_without_text": len(texts) - len(with_text),
            "rows_without_label": len(with_text) - len(ids),
        },
        [cells["group"][i] for i in ids] if "group" in cells else None,
        table.encoding,
        Rows(np.arange(len(texts)), texts, None, cells.get("group")).take(blank) if blank else None,
    )
