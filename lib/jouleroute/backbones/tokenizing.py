"""Raw text to token ids, by the model's own tokenizer and with its own way of cutting.

An export uses `Shortener` too, so this module imports neither PyTorch nor transformers.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from threading import Lock
from typing import Any

from jouleroute.errors import JouleRouteError
from jouleroute.text import Text

# A tokenizer stores each call's truncation, so a call from another thread would change it midway.
_ONE_CALL = Lock()
_USUAL_LIMIT = 512
_WORD_START = "▁"  # SentencePiece puts it before a word, even an unknown one


@dataclass(frozen=True)
class Tokens:
    """One input. `ids` leaves out the `shared` leading tokens that a cached prefix supplies."""

    ids: list[int]
    span: tuple[int, int]  # the part of `ids` that mean pooling covers
    truncated: bool
    shared: int = 0
    types: list[int] | None = None  # None where every token has type 0, as in a single text
    empty: bool = False  # only a prompt's tokens are here, and `span` is the last of them
    whole: list[int] | None = None  # of a text that was cut, more of its ids, for head 0 to count

    @property
    def own(self) -> list[int]:
        """The ids without any prompt's."""
        return self.ids[slice(*self.span)]

    @property
    def counted(self) -> list[int]:
        """The ids that head 0 counts."""
        return self.whole or self.own


@dataclass(frozen=True)
class Shortener:
    """Drops what lies far past the token limit, which a tokenizer would hold in memory whole.

    The shorter text is cut to the same tokens as the whole one.
    """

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
        # A fast tokenizer joins every piece of one side's overflow to every piece of the other's,
        # which for two long documents exhausts the memory.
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


def call(tokenizer: Any, *texts: Sequence[str], limit: int | None = None, **options: Any) -> Any:
    """The tokenizer's own answer for a list of texts, or for two lists that are pairs."""
    options |= {"truncation": limit is not None, "max_length": limit, "verbose": False}
    with _ONE_CALL:
        return tokenizer(*map(list, texts), return_attention_mask=False, **options)


def most_tokens(model: Any, tokenizer: Any, position_table: Any) -> int:
    """The most tokens that the model's positions and its tokenizer allow."""
    skipped = position_table.padding_idx if position_table else None
    positions = model.config.max_position_embeddings - (0 if skipped is None else skipped + 1)
    return int(min(positions, tokenizer.model_max_length))


def encode(tokenizer: Any, texts: Sequence[Text], limit: int, whole: bool = True) -> list[Tokens]:
    """Texts and pairs, in any mixture. Unless `whole`, a span leaves out the marks around it."""
    found: dict[int, Tokens] = {}
    shorter = shortener(tokenizer, limit)
    if singles := {row: text for row, text in enumerate(texts) if isinstance(text, str)}:
        kept = [shorter.single(text) for text in singles.values()]
        found.update(zip(singles, _encode(tokenizer, [kept], limit, whole)))
    if pairs := {row: text for row, text in enumerate(texts) if not isinstance(text, str)}:
        if limit < tokenizer.num_special_tokens_to_add(pair=True) + 2:
            raise JouleRouteError(f"max_tokens is {limit}, which leaves no room for a pair.")
        # A slow tokenizer has no offsets to shorten a pair by, and keeps no overflow.
        sides = list(zip(*(shorter.pair(p) if tokenizer.is_fast else p for p in pairs.values())))
        found.update(zip(pairs, _encode(tokenizer, sides, limit, whole)))
    return [found[row] for row in range(len(texts))]


def kept_at_ends(tokenizer: Any, limit: int) -> tuple[int, int]:
    """How many ids from the start and from the end of a long text make it up once it is cut."""
    marks = call(tokenizer, ["a"], return_special_tokens_mask=True)["special_tokens_mask"][0]
    if tokenizer.truncation_side == "left":
        return marks.index(0), limit - marks.index(0)
    return limit - marks[::-1].index(0), marks[::-1].index(0)


def meaningless_ids(tokenizer: Any) -> frozenset[int]:
    """Tokens that say nothing of a text: the unknown one, any prefix, and marks."""
    blank = encode(tokenizer, ["", ("", "")], _USUAL_LIMIT)
    marks = [token for row in blank for token in row.ids]
    one, other = encode(tokenizer, ["a", "1"], _USUAL_LIMIT)
    marks += commonprefix([one.ids[:-2], other.ids[:-2]])
    named = [tokenizer.unk_token_id, tokenizer.convert_tokens_to_ids(_WORD_START)]
    return frozenset(token for token in marks + named if token is not None)


def unknown_share(tokenizer: Any, texts: Sequence[Text]) -> float:
    """The share of the texts' own tokens that are unknown. A long text counts by its start."""
    unknown, marks = tokenizer.unk_token_id, meaningless_ids(tokenizer)
    counts: Counter[int] = Counter()
    for start in range(0, len(texts), 1000):  # in parts, to bound the memory
        rows = encode(tokenizer, texts[start : start + 1000], _USUAL_LIMIT)
        counts.update(token for row in rows for token in row.ids)
    known = sum(count for token, count in counts.items() if token not in marks)
    return counts[unknown] / max(counts[unknown] + known, 1)


def shortener(tokenizer: Any, limit: int) -> Shortener:
    def tokens(text: str) -> Any:
        batch = call(tokenizer, [text], add_special_tokens=False)
        return (batch.encodings or batch.input_ids)[0]

    return Shortener(tokens, limit, tokenizer.truncation_side)


def require_known(inputs: list[Tokens], tokenizer: Any, words: int, types: int | None) -> None:
    """Refuse an id that the model's tables have no row for, which a GPU would not report."""
    for row in inputs:
        if (largest := max(row.ids)) >= words:
            token = tokenizer.convert_ids_to_tokens(largest)
            raise JouleRouteError(f"The tokenizer has {token!r}, but the model has no such token.")
        if row.types and types and max(row.types) >= types:
            raise JouleRouteError("The tokenizer marks a pair's second text; the model cannot.")


def _encode(tokenizer: Any, sides: list[Any], limit: int, whole: bool) -> list[Tokens]:
    batch = call(tokenizer, *sides, limit=limit, return_special_tokens_mask=not whole)
    # A row that fills the limit was cut if it also fills a longer one.
    truncated = set()
    if full := [row for row, ids in enumerate(batch.input_ids) if len(ids) == limit]:
        longer = call(tokenizer, *([side[row] for row in full] for side in sides), limit=limit + 1)
        truncated = {row for row, ids in zip(full, longer.input_ids) if len(ids) > limit}
    inputs, types = [], batch.get("token_type_ids")
    for row, ids in enumerate(batch.input_ids):
        ids = ids or [tokenizer.eos_token_id or 0]
        span = (0, len(ids))
        if not whole:
            inside = [i for i, mark in enumerate(batch["special_tokens_mask"][row]) if not mark]
            span = (inside[0], inside[-1] + 1) if inside else (len(ids) - 1, len(ids))
        marked = types[row] if types and any(types[row]) else None
        inputs.append(Tokens(ids, span, row in truncated, types=marked))
    return inputs
