"""What a classifier is given: one text, or a pair of them."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import overload

from jouleroute.errors import JouleRouteError

Text = str | tuple[str, str]
_OF_TABLES = ("columns", "column_names")  # pandas and Polars; Arrow and datasets
# JSON can hold half of an emoji that an export cut in two, and tokenizers refuse such a text.
_SURROGATE = re.compile("[\ud800-\udfff]")


class QuotingWarning(UserWarning):
    """A warning that shows some of a user's text where `message` has `{}`.

    A run keeps only `unquoted`, since its folder holds no user's text.
    """

    def __init__(self, message: str, quote: str):
        super().__init__(message.replace("{}", quote, 1))
        self.unquoted = message.replace("{}", "[see `jouleroute preview`]", 1)


@overload
def clean(text: str) -> str: ...
@overload
def clean(text: tuple[str, str]) -> tuple[str, str]: ...
def clean(text: Text) -> Text:
    """One spelling for accents, spaces and line ends, which look alike except to tokenizers.

    Readers and routers both call it, so a text is routed as it was certified.
    """
    if not isinstance(text, str):
        first, second = text
        return clean(first), clean(second)
    text = text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n").strip()
    return text if text.isascii() else plain(text)


def cleaned(texts: Iterable[Text], pairs: bool | None = None) -> Iterator[Text]:
    """Each text, clean. Anything else is refused, as is the kind that `pairs` rules out."""
    if isinstance(texts, str):
        raise JouleRouteError("Give a list of texts, even for one: router([text]).")
    if isinstance(texts, Mapping) or any(hasattr(texts, name) for name in _OF_TABLES):
        raise JouleRouteError(
            f"Give one column of the {type(texts).__name__}, as in router(table['text']). "
            "For pairs, zip two columns."
        )
    for number, text in enumerate(texts, 1):
        paired = isinstance(text, tuple | list) and len(text) == 2
        for part in text if paired else [text]:
            if not isinstance(part, str):
                raise JouleRouteError(f"Text {number} is {type(part).__name__}, not a string.")
        if pairs is not None and paired != pairs:
            wanted = "pairs of texts (--pair-column)" if pairs else "single texts"
            found = "a pair" if paired else "a single text"
            raise JouleRouteError(f"This router takes {wanted}, and text {number} is {found}.")
        yield clean(text)


def plain(text: str) -> str:
    """The text with composed accents, and no no-break space or half character."""
    text = _SURROGATE.sub("\ufffd", text).replace("\N{NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", text)


def identity(text: Text) -> str:
    """Equal for copies of one text: those that differ at most in case or white space.

    Copies get nearly the same answers, so together they are one observation, not several.
    """
    parts = [text] if isinstance(text, str) else text
    return "\t".join(" ".join(clean(part).casefold().split()) for part in parts)


def wording(text: str) -> str:
    """Equal for texts that differ at most in case, white space, digits or punctuation.

    Symbols, emoji among them, say something, and stay.
    """
    return clean(text).casefold().translate(_WITHOUT_DIGITS_OR_PUNCTUATION)


class _Dropping(dict[int, int | None]):
    """A table for `str.translate`, filled in as characters are met, since Unicode is large."""

    def __missing__(self, code: int) -> int | None:
        kind = unicodedata.category(chr(code))
        self[code] = None if kind == "Nd" or kind[0] == "P" or chr(code).isspace() else code
        return self[code]


_WITHOUT_DIGITS_OR_PUNCTUATION = _Dropping()
