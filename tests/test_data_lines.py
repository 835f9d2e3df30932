import io
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from jouleroute.errors import JouleRouteError
from jouleroute.userdata import lines
from jouleroute.userdata.limits import MAX_TEXT_CHARACTERS

TEXTS = ["café “ok”", "", "  ", "page\fbreak", "last"]


def read(data, **options):
    return [text for batch in lines.batches(io.BytesIO(data), 3, **options) for text in batch]


@pytest.mark.parametrize("chunk", [1, 7, 1 << 16])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_line_ends_give_the_same_texts(monkeypatch, encoding, end, chunk):
    monkeypatch.setattr(lines, "CHUNK_BYTES", chunk)
    assert read(end.join(TEXTS).encode(encoding)) == TEXTS
    assert read((end.join(TEXTS) + end).encode(encoding)) == TEXTS


@pytest.mark.parametrize(
    "text, expected",
    [
        ("", []),
        ("\ufeff", []),
        ("\n\n", ["", ""]),
        ("a\u2028b\x85c\n", ["a\u2028b\x85c"]),
        ("a\nstray\rreturn\nand\rlast", ["a", "stray\rreturn", "and\rlast"]),
        ("cafe\u0301\xa0noir", ["cafe\u0301\xa0noir"]),  # the router cleans it
    ],
)
def test_one_text_for_each_line(text, expected):
    assert read(text.encode()) == expected


def test_a_code_page_is_guessed_or_named():
    data = "привет, где мой заказ\n".encode("cp1251")
    with pytest.warns(UserWarning, match="read as cp1251: 'привет,'"):
        assert read(data) == read(data, encoding="cp1251") == ["привет, где мой заказ"]
    for wrong in ("utf-8", "klingon", "hex"):
        with pytest.raises(JouleRouteError, match="--encoding"):
            read(data, encoding=wrong)


@pytest.mark.filterwarnings("ignore:The text is not UTF-8")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_encoding_may_show_only_after_the_first_read(encoding):
    texts = ["plain words"] * 8000 + ["the café was closed"]
    assert read("\n".join(texts).encode(encoding)) == texts


@pytest.mark.parametrize("text", ["½ price", "5 µm!", "a 2×4", "€5 – “ok”…", "😀😀", "→"])
def test_short_utf8_is_never_read_as_cp1252(text):
    assert read(f"{text}\n".encode()) == [text]


def test_utf8_with_bytes_of_another_encoding_is_shown_as_read():
    line = "the café is closed\n"
    with pytest.warns(UserWarning, match="not UTF-8.*cafÃ©"):
        read((line * 5).encode() + line.encode("cp1252"))


def test_batches_are_full_across_reads_and_bounded_in_characters():
    sizes = [len(batch) for batch in lines.batches(io.BytesIO(b"some text\n" * 20_050), 100)]
    assert sizes == [100] * 200 + [50]
    long = io.BytesIO((b"x" * 100_000 + b"\n") * 25)
    assert [len(batch) for batch in lines.batches(long, 100)] == [10, 10, 5]


def test_an_endless_line_is_cut_without_being_held():
    data = b"x" * 8_000_000 + b"\r\nnext\r\n"
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="Line 1 is cut"):
            assert read(data) == ["x" * MAX_TEXT_CHARACTERS, "next"]
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def test_a_slow_pipe_is_answered_while_it_is_open():
    out, into = os.pipe()
    # The writer closes first, so that a reader that waits wrongly fails instead of hanging.
    with open(out, "rb") as reader, ThreadPoolExecutor(1) as pool, open(into, "wb", 0) as writer:
        batches = lines.batches(reader, 3)
        for data, expected in [
            (b"a\n", ["a"]),
            (b"b\r\nhal", ["b"]),
            (b"f\n\nc\nd\n", ["half", "", "c"]),
            (b"", ["d"]),
        ]:
            writer.write(data)
            assert pool.submit(next, batches).result(timeout=60) == expected


def test_it_imports_no_heavy_library():
    code = "import sys, jouleroute.userdata.lines; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
