"""Named columns from any source, and their cells as text."""

import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.text import clean, identity
from jouleroute.userdata import limits

folded = identity  # Names and labels are compared as texts are.


@dataclass(frozen=True)
class Table:
    """`column(i)` reads one column's cells as they are stored, and `texts(i)` cleans them.

    A column with no header has the name "". `skipped` counts the rows above the header.
    `encoding` is None unless the source was a file of text.
    """

    header: Sequence[Any]  # as it is stored; `names` are clean
    column: Callable[[int], Sequence[Any]]
    skipped: int = 0
    separator: str = ","
    encoding: str | None = None
    stored: Any = None  # Parquet's Arrow table or JSON's objects, which hold more than cells
    _texts: dict[int, list[str]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        limits.check_columns(len(self.header))

    @cached_property
    def names(self) -> list[str]:
        return [as_text(name) for name in self.header]

    def texts(self, position: int) -> list[str]:
        try:
            if position not in self._texts:
                self._texts[position] = [as_text(value) for value in self.column(position)]
            return self._texts[position]
        except TypeError as error:
            raise JouleRouteError(
                f"Column {self.title(position)!r} holds lists or objects, such as {error}. A row "
                "takes one text and one label, so multi-label and one-hot labels are not read. "
                "Write the class's name, or choose with --text-column and --label-column."
            ) from None

    def unnamed(self, position: int) -> bool:
        """Whether the header gave the column no name, though pandas may have made one up."""
        return bool(re.fullmatch(r"(Unnamed: \d+)?", self.names[position]))

    def title(self, position: int) -> str:
        """The column's name or, if it has none, its number from 1."""
        return self.names[position] or str(position + 1)


def as_text(value: Any) -> str:
    """The cell as a clean CSV would hold it: "" if it is missing, "1" for 1.0, "a" for ["a"]."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, Iterable):
        if isinstance(value, Mapping) or len(items := list(value)) > 1:
            raise TypeError(str(value)[:60])
        return as_text(items[0]) if items else ""
    if value is None or value != value:
        return ""
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, numbers.Integral):
        return str(int(float(value))) if float(value).is_integer() else str(value)
    return str(value)


def listed(names: Iterable[str], most: int = 8) -> str:
    """Names for a message, cut short if there are many or they are long."""
    names = list(names)
    shown = ", ".join(repr(name if len(name) <= 40 else name[:39] + "…") for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextmanager
def about(source: object) -> Iterator[None]:
    """Say which source a message is about."""
    try:
        yield
    except JouleRouteError as error:
        raise JouleRouteError(f"{source}: {error}") from None
    except OSError as error:
        raise JouleRouteError(f"{source}: Cannot read it: {error.strerror or error}.") from None
