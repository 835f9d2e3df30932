"""Drop what lies far past the token limit, which a tokenizer would hold in memory whole.

An export uses this too, so it needs neither PyTorch nor transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jouleroute.text import Text


@dataclass(frozen=True)
class Shortener:
    """Gives a shorter text, which the tokenizer cuts to the same tokens."""

    tokens: Callable[[str], Any]  # all of a text's own: an Encoding, or a slow tokenizer's list
    limit: int
    side: str  # the end that the tokenizer cuts off

    def __call__(self, text: Text) -> Text:
        return self.single(text) if isinstance(text, str) else self.pair(text)

    def single(self, text: str) -> str:
        size = max(16 * self.limit, 1024)
        while size < len(text):
            part = text[:size] if self.side == "right" else text[-size:]
            # Twice the limit, since the tokens near the break may not be the whole text's.
            if len(self.tokens(part)) > 2 * self.limit:
                return part
            size *= 4
        return text

    def pair(self, pair: tuple[str, str]) -> tuple[str, str]:
        """A fast tokenizer joins every piece of one side's overflow to every piece of the other's,
        which for two long documents exhausts the memory.
        """
        limit = self.limit
        if max(map(len, pair)) <= 8 * limit:
            return pair
        parts = self.single(pair[0]), self.single(pair[1])
        if min(len(self.tokens(part)) for part in parts) <= 2 * limit:
            return parts
        # The longer side must stay the longer, since it is the one that gets an odd token.
        first, second = map(self.tokens, pair)
        kept = (4 * limit, 2 * limit) if len(first) > len(second) else (2 * limit, 4 * limit)
        return self.within(pair[0], first, kept[0]), self.within(pair[1], second, kept[1])

    def within(self, text: str, encoding: Any, tokens: int) -> str:
        """The part of `text` that holds so many of its tokens, at the end that is kept."""
        if len(encoding) <= tokens:
            return text
        if self.side == "left":
            return text[encoding.offsets[-tokens - 1][1] :]
        return text[: encoding.offsets[tokens][0]]
