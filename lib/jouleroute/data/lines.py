"""Bytes as lines of text: a whole file at once, or a stream in batches."""

import codecs
import json
import re
import select
import warnings
from collections.abc import Iterator
from itertools import filterfalse, islice
from typing import BinaryIO

import chardet

from jouleroute.data.limits import MAX_TEXT_CHARACTERS
from jouleroute.data.table import listed
from jouleroute.errors import JouleRouteError
from jouleroute.text import QuotingWarning, plain

CHUNK_BYTES = 1 << 16
BATCH_CHARACTERS = 1_000_000
ANY_LINE_END = re.compile(r"\r\n|\n|\r(?=.)")
ADVICE = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 or shift-jis."
_BEYOND_ASCII = bytes(range(128, 256))


class Decoder:
    """Decodes a stream that starts with `head`. Pass each of its lines through `mend`."""

    def __init__(self, head: bytes, encoding: str | None) -> None:
        # A mark outranks the option, which may be meant for the other of two files.
        marked = json.detect_encoding(head)
        self.encoding = encoding if marked == "utf-8" else marked
        self.guessed = False
        self._decoder: codecs.IncrementalDecoder | None = None
        self._held = b""

    def decode(self, data: bytes, final: bool) -> str:
        data, self._held = self._held + data, b""
        if not self.encoding:
            # ASCII leaves the encoding open, and a read may end inside a character.
            whole = data if final else data.rstrip(_BEYOND_ASCII)
            if whole.isascii():
                self._held = data[len(whole) :]
                return whole.decode()
            era = chardet.EncodingEra.MODERN_WEB
            found = chardet.detect(whole, encoding_era=era, max_bytes=len(whole))["encoding"]
            if not found:
                raise JouleRouteError(f"It is not text, or its encoding is unclear. {ADVICE}")
            self.encoding, self.guessed = found, not found.lower().startswith("utf")
        try:
            b"\0\0\0\0".decode(self.encoding, "ignore")  # Refuses `hex` and the like.
            self._decoder = self._decoder or codecs.getincrementaldecoder(self.encoding)()
            return self._decoder.decode(data, final)
        except (LookupError, ValueError):
            raise JouleRouteError(f"It is not valid {self.encoding}. {ADVICE}") from None

    def lines(self, data: bytes, final: bool = True) -> list[str]:
        """The lines of a file without their ends. If it is not `final`, the last is unfinished."""
        text = self.decode(data, final)
        return [self.mend(line) for line in (line_end(text) or ANY_LINE_END).split(text)]

    @property
    def name(self) -> str:
        """Python's name for the encoding. ASCII is UTF-8 too."""
        return codecs.lookup(self.encoding or "utf-8").name

    def say_guess(self, lines: list[str]) -> None:
        """Most code pages take any bytes, so only a person can tell that a guess is right."""
        words = (word for line in lines if not line.isascii() for word in line.split())
        if self.guessed and (shown := list(islice(filterfalse(str.isascii, words), 3))):
            self.guessed = False
            message = (
                f"The text is not UTF-8, and is read as {self.name}: {{}}. "
                "If that is wrong, name its encoding with --encoding."
            )
            warnings.warn(QuotingWarning(message, listed(shown)), stacklevel=2)

    def mend(self, line: str) -> str:
        """Drop what is left of a line end, and the marks of files that were joined."""
        return line.lstrip("\ufeff").rstrip("\r")


def line_end(text: str) -> re.Pattern[str] | None:
    """The pattern that ends lines, or None if `text` does not show it yet.

    A lone carriage return counts only if the first line ends with one. Elsewhere it is a stray
    inside a text, and splitting there would put every later line out of step.
    """
    first = re.search(r"\n|\r(?=[^\r\n])", text)
    return first and (re.compile("\n") if first[0] == "\n" else ANY_LINE_END)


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
    batch: list[str] = []
    characters = 0
    for lines in _lines_by_chunk(stream, encoding, first_chunk(stream) if head is None else head):
        for line in lines:
            batch.append(line)
            characters += len(line)
            if len(batch) >= most or characters >= BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch and not _ready(stream):
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _lines_by_chunk(stream: BinaryIO, encoding: str | None, chunk: bytes) -> Iterator[list[str]]:
    """After each read, yield the lines that it completed."""
    decoder = Decoder(chunk, encoding)
    pending, end, number = "", None, 0
    while True:
        pending += decoder.decode(chunk, final=not chunk)
        end = end or line_end(pending)
        *lines, pending = end.split(pending) if end else [pending]
        if not chunk and pending.lstrip("\ufeff"):
            lines += (end or ANY_LINE_END).split(pending)
        if len(pending) > 2 * MAX_TEXT_CHARACTERS:
            # The last character stays, as it may be the start of a line end.
            pending = pending[: 2 * MAX_TEXT_CHARACTERS] + pending[-1]
        decoder.say_guess(lines)
        yield [_cut(decoder.mend(line), n) for n, line in enumerate(lines, number + 1)]
        number += len(lines)
        if not chunk:
            return
        chunk = _read(stream)


def _read(stream: BinaryIO) -> bytes:
    return getattr(stream, "read1", stream.read)(CHUNK_BYTES)  # `read` may wait for a full chunk.


def _cut(line: str, number: int) -> str:
    if len(line) > MAX_TEXT_CHARACTERS:
        message = f"Line {number:,} is cut to its first {MAX_TEXT_CHARACTERS:,} characters."
        warnings.warn(message, stacklevel=2)
    return plain(line[:MAX_TEXT_CHARACTERS])


def _ready(stream: BinaryIO) -> bool:
    """Whether a read would return without waiting."""
    if stream.seekable():
        return True
    try:
        return bool(select.select([stream], [], [], 0)[0])
    except (OSError, ValueError):  # It has no descriptor to ask, so it may be slow.
        return False
