"""The texts to route: one for each row, whatever holds them."""

import gzip
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from jouleroute.errors import JouleRouteError
from jouleroute.text import clean, identity
from jouleroute.userdata import incoming
from jouleroute.userdata.columns import Wanted

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TEXTS = ["where is it, then?", "", "text", "café noir", "where is it, then?", "NA"]
FRAME = pd.DataFrame({"id": [1, None, "id", 4, 5, 6], "text": TEXTS, "label": None})
LINES = "".join(f" {text}\r\n" for text in TEXTS).replace("é ", "e\u0301\xa0").encode()
FRAME.to_excel(BOOK := io.BytesIO(), index=False)
SAVES = {
    "new.txt": LINES,
    "new.txt.gz": gzip.compress(LINES),
    "new.csv": FRAME[["id", "text"]].to_csv(index=False).encode(),
    "unicode.tsv": ("\n\n" + FRAME.to_csv(sep="\t")).encode("utf-16"),
    "message.csv": FRAME.to_csv(index=False, header=["n", "Message", "by"], sep=";").encode(),
    "new.csv.gz": gzip.compress(FRAME.to_csv(index=False).encode()),
    "new.jsonl": FRAME.to_json(orient="records", lines=True).encode(),
    "new.parquet": FRAME[["text"]].to_parquet(),
    "new.xlsx": BOOK.getvalue(),
    "fasttext.txt": "".join(f"__label__a __label__b {text}\n" for text in TEXTS).encode(),
}


def batches(source, size, text_column=None, pair_column=None):
    return incoming.batches(source, size, Wanted(text_column, pair=pair_column))


def read_all(source, group, text_column):
    rows = incoming.read(source, Wanted(text_column, group=group))
    return rows.texts, rows.groups


def read(source, **options):
    source = io.BytesIO(source) if isinstance(source, bytes) else source
    return [text for batch in batches(source, 4, **options) for text in batch]


@pytest.mark.parametrize("name", SAVES)
def test_no_row_is_dropped_or_added(tmp_path, name):
    (tmp_path / name).write_bytes(SAVES[name])
    assert list(batches(str(tmp_path / name), 4)) == [TEXTS[:4], TEXTS[4:]]
    assert read(SAVES[name]) == TEXTS


def test_one_column(tmp_path):
    (file := tmp_path / "one.csv").write_text("text\nfirst, of two\n\nlast\n")
    assert (
        read(file) == read(file.read_bytes(), text_column="text") == ["first, of two", "", "last"]
    )
    file.write_text("complaint\nit broke\n")
    assert read(file, text_column="complaint") == ["it broke"]
    with pytest.warns(UserWarning, match="'complaint', is read as data"):
        assert len(read(file)) == 2


@pytest.mark.parametrize(
    "texts",
    [
        ["call, text, or write"],
        ["review", "a\tb"],
        ["fax, text", "no", "{braces}"],
        ["a", "the box, label, review", "b", "c"],
        [],
    ],
)
def test_lines_that_look_a_little_like_a_table_are_lines(texts):
    assert read("".join(f"{text}\n" for text in texts).encode()) == texts


def test_a_title_is_skipped_with_a_warning():
    with pytest.warns(UserWarning, match="skipped above the header: 1"):
        assert read(b"Export\n" + SAVES["new.csv"]) == TEXTS


@pytest.mark.parametrize("header", ["id,complaint", '"Case no";"What happened"', "text"])
def test_lines_under_what_may_be_a_header_are_warned_of(header):
    with pytest.warns(UserWarning, match="--text-column"):
        assert read(f"{header}\n7,it broke\n".encode()) == [header, "7,it broke"]


def test_pairs():
    data = b"sentence1,sentence2\na,b\nc,\n"
    assert read(data) == [("a", "b"), ("c", "")]
    assert read(data, pair_column="none") == ["a", "c"]
    assert read(b"a\tb c\nd\te\n", text_column="2", pair_column="1") == [("b c", "a"), ("e", "d")]


def test_each_row_keeps_its_group(tmp_path):
    (file := tmp_path / "new.csv").write_text("customer,complaint\nann,it broke\n,late\nbo,\n")
    expected = ["it broke", "late", ""], ["ann", "", "bo"]
    assert read_all(file, "Customer", text_column="complaint") == expected
    assert read_all(io.BytesIO(file.read_bytes()), "1", text_column="complaint") == expected
    with pytest.raises(JouleRouteError, match="no column 'thread'.*--group-column"):
        read_all(file, "thread", text_column="complaint")


def test_a_header_alone_has_no_answers_and_a_missing_file_is_named(tmp_path):
    (tmp_path / "none.csv").write_text("id,text\n")
    assert read(tmp_path / "none.csv") == []
    with pytest.raises(JouleRouteError, match="gone.txt: Cannot read it: No such file"):
        read(tmp_path / "gone.txt")


def test_lines_from_a_slow_pipe_are_not_kept_waiting():
    out, into = os.pipe()
    # The writer closes first, so that a reader that waits wrongly fails instead of hanging.
    with open(out, "rb") as reader, ThreadPoolExecutor(1) as pool, open(into, "wb", 0) as writer:
        arriving = batches(reader, 4, pair_column="none")
        for text in ("call, text, or write", "b"):
            writer.write(f"{text}\n".encode())
            assert pool.submit(next, arriving).result(timeout=60) == [text]


def test_cleaning_and_identity():
    assert clean((" cafe\u0301\xa0au\r\nlait\0 ", "\ud83d")) == ("café au\nlait", "\ufffd")
    assert identity("Cafe\u0301  Noir\n") == identity("café noir") != identity("cafe noir")
    assert len({identity(text) for text in [("a b", "c"), ("a", "b c"), "a b\tc"]}) == 3
