"""The texts to route, from a table or from lines: one for each row, in order."""

import re
import warnings
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from jouleroute.errors import JouleRouteError
from jouleroute.text import Text, clean
from jouleroute.userdata import checks, columns, formats, labels, lines
from jouleroute.userdata.columns import Wanted
from jouleroute.userdata.table import Table, about

Source = str | Path | BinaryIO
# Unlike prose, a header has no space after its commas.
_LIKE_A_HEADER = re.compile(r"(?i)text|[\w ]{0,30}([,;|\t][^\W\d][\w ]{0,30})+")


class Incoming(NamedTuple):
    """A table as it was read, and for each of its rows the text, and any label and group."""

    table: Table
    texts: list[Text]
    labels: list[str] | None = None
    groups: list[str] | None = None


def batches(
    source: Source, size: int, wanted: Wanted, encoding: str | None = None
) -> Iterator[list[Text]]:
    """Yield clean texts, empty ones included, in lists of at most `size`.

    A table is read whole. Lines are not, so they may be endless or slow to come.
    """
    for part in _parts(source, size, replace(wanted, label="none"), encoding):
        texts: list[Text] = part.texts if isinstance(part, Incoming) else [*map(clean, part)]
        yield from (texts[start : start + size] for start in range(0, len(texts), size))


def read(source: Source, wanted: Wanted, encoding: str | None = None) -> Incoming:
    """All of a table, or of some lines, which become a table of one column."""
    cells: list[str] = []
    for part in _parts(source, 1000, wanted, encoding):
        if isinstance(part, Incoming):
            return part
        cells += part
    return Incoming(Table(["text"], lambda _: cells), list(map(clean, cells)))


def _parts(
    source: Source, size: int, wanted: Wanted, encoding: str | None
) -> Iterator[Incoming | list[str]]:
    """One whole table, or else batches of lines."""
    named = any(
        getattr(wanted, role) and not wanted.without(role)
        for role in ("text", "pair", "label", "group")
    )
    # While the file is parsed, no column is guessed to be the label.
    parsed = replace(wanted, label=wanted.label or "none", every_row=True)
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    with about(path or "The input"):
        if path and (named or path.is_dir() or not path.exists()):  # It may name a sheet.
            yield _rows(formats.from_file(path, parsed, encoding), wanted)
            return
        with path.open("rb") if path else nullcontext(cast(BinaryIO, source)) as file:
            head, path = lines.first_chunk(file), path or Path("input")
            if named or formats.is_table(head, path, parsed, encoding):
                data = formats.read_within_limit(file, head)
                yield _rows(formats.from_bytes(data, path, parsed, encoding), wanted)
                return
            for number, batch in enumerate(lines.batches(file, size, encoding, head)):
                if number == 0 and _LIKE_A_HEADER.fullmatch(batch[0].replace('"', "")):
                    warnings.warn(
                        f"The first line, {batch[0]!r}, is read as a text. If it is a header, "
                        "name the texts' column with --text-column.",
                        stacklevel=2,
                    )
                yield batch


def _rows(table: Table, wanted: Wanted) -> Incoming:
    if not table.names:
        return Incoming(table, [])
    wanted = wanted.settled(table)
    known = replace(wanted, label=wanted.label or "none", every_row=True)
    found = columns.find(table, known)
    mended = checks.join_spilled_cells(table, found)
    if texts := found.texts(mended):
        checks.check(mended, known, found)
    groups = None if found.group is None else table.texts(found.group)
    column = found.label if wanted.label else _named_as_labels(table, found)
    if column is None:
        return Incoming(table, texts, None, groups)
    return Incoming(table, texts, labels.read(table, column)[1], groups)


def _named_as_labels(table: Table, found: columns.Columns) -> int | None:
    """The one unused column that is named as labels are, if there is one."""
    unused = [i for i in range(len(table.names)) if i not in (*found, *found.more_text)]
    fits = {i: Wanted().fit("label", table.names[i]) for i in unused}
    best = [i for i, fit in fits.items() if fit and fit == max(fits.values())]
    with suppress(JouleRouteError):  # it holds lists, such as tags
        if len(best) == 1 and any(table.texts(best[0])):
            if fits[best[0]] < columns.EXACT:
                warnings.warn(
                    f"The labels are read from {table.title(best[0])!r}. Name another column, or "
                    "none, with --label-column.",
                    stacklevel=2,
                )
            return best[0]
    return None
