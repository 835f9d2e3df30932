"""The texts to route, from a table or from lines: one for each row, in order."""

import re
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO, cast

from jouleroute.data import checks, columns, formats, lines
from jouleroute.data.table import Table, about
from jouleroute.text import Text, clean

# Unlike prose, a header has no space after its commas.
_LIKE_A_HEADER = re.compile(r"(?i)text|[\w ]{0,30}([,;|\t][^\W\d][\w ]{0,30})+")


def batches(
    source: str | Path | BinaryIO,
    size: int,
    *,
    text_column: str | None = None,
    pair_column: str | None = None,
    encoding: str | None = None,
) -> Iterator[list[Text]]:
    """Yield clean texts, empty ones included, in lists of at most `size`.

    A table is read whole. Lines are not, so they may be endless or slow to come.
    """
    wanted = columns.Wanted(text_column, "none", pair_column, every_row=True)
    named = text_column or (pair_column and not wanted.without("pair"))
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    with about(path or "The input"):
        if named or (path and (path.is_dir() or not path.exists())):  # It may name a sheet.
            yield from _rows(_table(source, wanted, encoding), wanted, size)
            return
        with path.open("rb") if path else nullcontext(cast(BinaryIO, source)) as file:
            head, path = lines.first_chunk(file), path or Path("input")
            if formats.is_table(head, path, wanted, encoding):
                data = formats.read_within_limit(file, head)
                yield from _rows(formats.from_bytes(data, path, wanted, encoding), wanted, size)
                return
            for number, batch in enumerate(lines.batches(file, size, encoding, head)):
                if number == 0 and _LIKE_A_HEADER.fullmatch(batch[0].replace('"', "")):
                    warnings.warn(
                        f"The first line, {batch[0]!r}, is read as a text. If it is a header, "
                        "name the texts' column with --text-column.",
                        stacklevel=2,
                    )
                yield [clean(line) for line in batch]


def read_all(
    source: str | Path | BinaryIO, group_column: str | None = None, **options: Any
) -> tuple[list[Text], list[str] | None]:
    """Every text that `batches` gives, and each row's cell in `group_column`, if that is named."""
    if not group_column:
        return [text for batch in batches(source, 1000, **options) for text in batch], None
    text, pair, encoding = map(options.get, ("text_column", "pair_column", "encoding"))
    wanted = columns.Wanted(text, "none", pair, every_row=True, group=group_column)
    with about(source if isinstance(source, str | Path) else "The input"):
        table = _table(source, wanted, encoding)
        found = columns.find(table, wanted)
        texts = _texts(table, wanted, found)
        return texts, [""] * len(texts) if found.group is None else table.texts(found.group)


def _table(source: str | Path | BinaryIO, wanted: columns.Wanted, encoding: str | None) -> Table:
    if isinstance(source, str | Path):
        return formats.from_file(source, wanted, encoding)
    return formats.from_bytes(formats.read_within_limit(source), Path("input"), wanted, encoding)


def _rows(table: Table, wanted: columns.Wanted, size: int) -> Iterator[list[Text]]:
    texts = _texts(table, wanted, columns.find(table, wanted)) if table.names else []
    yield from (texts[start : start + size] for start in range(0, len(texts), size))


def _texts(table: Table, wanted: columns.Wanted, found: columns.Columns) -> list[Text]:
    table = checks.join_spilled_cells(table, found)
    if texts := found.texts(table):
        checks.check(table, wanted, found)
    return texts
