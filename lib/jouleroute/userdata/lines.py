"""Bytes as lines of text: a whole file at once, or a stream in batches."""

import codecs
import json
import re
import select
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain, count, filterfalse, islice
from typing import BinaryIO

import chardet

from jouleroute.errors import JouleRouteError
from jouleroute.text import QuotingWarning
from jouleroute.userdata.limits import MAX_TEXT_CHARACTERS
from jouleroute.userdata.table import listed

CHUNK_BYTES = 1 << 16
BATCH_CHARACTERS = 1_000_000
ANY_LINE_END = r"\r\n|\n|\r(?=.)"
BOM = "\ufeff"
ADVICE = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or shift-jis."
_BEYOND_ASCII = bytes(range(128, 256))


class Decoder:
    """Turns the bytes of a file or stream that starts with `head` into lines, a read at a time.

    `io.TextIOWrapper` must know the encoding at the start, and cannot say whether its next line
    has arrived. `route` needs that to batch what is there without waiting for more.
    """

    def __init__(self, head: bytes, encoding: str | None) -> None:
        # A byte-order mark wins over --encoding: that flag covers both data files, and only one
        # may need it.
        marked = json.detect_encoding(head)
        self.encoding = encoding if marked == "utf-8" else marked
        self.unfinished = ""  # what follows the last line end so far
        self._guessed = False
        self._decoder: codecs.IncrementalDecoder | None = None
        self._undecoded = b""
        self._line_end = ""

    @property
    def name(self) -> str:
        """Python's name for the encoding. ASCII is UTF-8 too."""
        return codecs.lookup(self.encoding or "utf-8").name

    def lines(self, data: bytes, final: bool = True) -> list[str]:
        """The lines that `data` completes. Each keeps any carriage return, as a quoted cell must.

        A lone carriage return ends lines only if it ends the first. Elsewhere it is a stray inside
        a text, and splitting there would put every later line out of step.
        """
        self.unfinished += self._decode(data, final)
        if not self._line_end and (first := re.search(r"\n|\r(?=[^\r\n])", self.unfinished)):
            self._line_end = "\n" if first[0] == "\n" else ANY_LINE_END
        if not (self._line_end or final):
            return []
        *lines, self.unfinished = re.split(self._line_end or ANY_LINE_END, self.unfinished)
        if final and self.unfinished.lstrip(BOM):
            lines.append(self.unfinished)
        # Where files were joined, any line may start with a byte-order mark.
        return [line.lstrip(BOM) for line in lines]

    def warn_of_guess(self, lines: list[str]) -> None:
        """Most code pages take any bytes, so only a person can tell that a guess is right."""
        words = (word for line in lines if not line.isascii() for word in line.split())
        if self._guessed and (shown := list(islice(filterfalse(str.isascii, words), 3))):
            self._guessed = False  # once is enough
            message = (
                f"The text is not UTF-8, and is read as {self.name}: {{}}. "
                "If that is wrong, name its encoding with --encoding."
            )
            warnings.warn(QuotingWarning(message, listed(shown)), stacklevel=2)

    def _decode(self, data: bytes, final: bool) -> str:
        data, self._undecoded = self._undecoded + data, b""
        if not self.encoding:
            # ASCII leaves the encoding open, and a read may end inside a character.
            whole = data if final else data.rstrip(_BEYOND_ASCII)
            if whole.isascii():
                self._undecoded = data[len(whole) :]
                return whole.decode()
            # Excel for Mac still saves its plain CSV in the Mac's old code pages.
            era = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC
            found = chardet.detect(whole, encoding_era=era, max_bytes=len(whole))["encoding"]
            if not found:
                raise JouleRouteError(f"It is not text, or its encoding is unclear. {ADVICE}")
            self.encoding, self._guessed = found, not found.lower().startswith("utf")
        try:
            b"\0\0\0\0".decode(self.encoding, "ignore")  # Refuses `hex` and the like.
            self._decoder = self._decoder or codecs.getincrementaldecoder(self.encoding)()
            return self._decoder.decode(data, final)
        except (LookupError, ValueError):
            raise JouleRouteError(f"It is not valid {self.encoding}. {ADVICE}") from None


def first_chunk(stream: BinaryIO) -> bytes:
    """Four bytes tell the encodings apart, but a shorter first line must not be kept waiting."""
    chunk = _read(stream)
    while 0 < len(chunk) < 4 and b"\n" not in chunk and (more := _read(stream)):
        chunk += more
    return chunk


def batches(
    stream: BinaryIO, most: int, encoding: str | None = None, head: bytes | None = None
) -> Iterator[list[str]]:
    """Yield every line, in order, blank ones included, in lists of at most `most`.

    A batch is cut short by its size in characters, or when the stream has nothing more ready.
    `head` is the stream's `first_chunk`, if that has been taken.
    """
    head = first_chunk(stream) if head is None else head
    decoder, numbers = Decoder(head, encoding), count(1)
    batch: list[str] = []
    characters = 0
    for chunk in chain([head], iter(partial(_read, stream), b""), [b""]) if head else ():
        lines = decoder.lines(chunk, final=not chunk)
        decoder.warn_of_guess(lines)
        if len(rest := decoder.unfinished) > 2 * MAX_TEXT_CHARACTERS:
            # An endless line is not held. Its last character may be the start of a line end.
            decoder.unfinished = rest[: 2 * MAX_TEXT_CHARACTERS] + rest[-1]
        for line, number in zip(lines, numbers):
            batch.append(_cut(line.rstrip("\r"), number))
            characters += len(batch[-1])
            if len(batch) >= most or characters >= BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch and not (chunk and _ready(stream)):
            yield batch
            batch, characters = [], 0


def _read(stream: BinaryIO) -> bytes:
    return getattr(stream, "read1", stream.read)(CHUNK_BYTES)  # `read` may wait for a full chunk.


def _cut(line: str, number: int) -> str:
    if len(line) > MAX_TEXT_CHARACTERS:
        message = f"Line {number:,} is cut to its first {MAX_TEXT_CHARACTERS:,} characters."
        warnings.warn(message, stacklevel=2)
    return line[:MAX_TEXT_CHARACTERS]


def _ready(stream: BinaryIO) -> bool:
    """Whether a read would return without waiting."""
    if stream.seekable():
        return True
    try:
        return bool(select.select([stream], [], [], 0)[0])
    except (OSError, ValueError):  # It has no descriptor to ask, so it may be slow.
        return False
