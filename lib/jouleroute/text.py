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

_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese
_BETWEEN_WORDS = r"\s\d!-#%-*,./:;?@\[-\]_{}¡¿،؟।\u2010-\u2027\u3000-\u303f\uff00-\uff20"
_WORD = re.compile(rf"[{_UNSPACED}]|(?!-)(?:[^{_BETWEEN_WORDS}{_UNSPACED}]|['’](?=\w))+")
# Several words of one name, with the particles that stand between them in lower case.
_NAMES = re.compile(r"\*(?: (?:(?:van|von|de|der|den|da|di|del|la|al|bin) )*\*)+")
FEWEST_TEMPLATE_WORDS = 3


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


def template(text: str) -> str | None:
    """Equal for texts that differ only in words that begin with a capital, as names do.

    It is None where there is no such word, or too little else to tell one text from another.
    """
    words = _WORD.findall(clean(text))
    rest = [word for word in words if not word[0].isupper()]
    if len(rest) == len(words) or len(rest) < max(FEWEST_TEMPLATE_WORDS, len(words) / 3):
        return None
    marked = " ".join("*" if word[0].isupper() else word.casefold() for word in words)
    return _NAMES.sub("*", marked)


def words_of(text: str) -> list[str]:
    """The words, without digits or punctuation. In a script with no spaces, each sign is one."""
    return _WORD.findall(clean(text).casefold())


class _Dropping(dict[int, int | None]):
    """A table for `str.translate`, filled in as characters are met, since Unicode is large."""

    def __missing__(self, code: int) -> int | None:
        kind = unicodedata.category(chr(code))
        self[code] = None if kind == "Nd" or kind[0] == "P" or chr(code).isspace() else code
        return self[code]


_WITHOUT_DIGITS_OR_PUNCTUATION = _Dropping()
