"""Files as people save them give the rows that a clean file gives."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from contextlib import nullcontext

import openpyxl
import pandas as pd
import pytest

from jouleroute.errors import JouleRouteError
from jouleroute.userdata import limits
from own_data import load
from tiny import word

TEXTS = ["café “ok”", "one, two; three", '"No", he said', "two\nlines", "NA", "null", "007"]
TEXTS += [f"ticket {word(i)}" for i in range(20)]
ROWS = [(text, ["NA", "007", "=1+1"][i % 3]) for i, text in enumerate(TEXTS)]
PLAIN = [(f"ticket {word(i)}", "ab"[i % 2]) for i in range(24)]


def written(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


def parsed(task):
    found = {
        int(number): (text, None if rows.labels is None else task.classes[rows.labels[i]])
        for rows in task.splits.values()
        for i, (number, text) in enumerate(zip(rows.ids, rows.texts))
    }
    return [found[number] for number in sorted(found)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / name, **options)

    return read


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
            for cell in sheet[sheet.max_row]:
                cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    book.save(out)
    return out.getvalue()


def zipped(**members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # A sound file raises no doubt.
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
SAVES = {
    "semicolons.csv": written(delimiter=";"),
    "tabs.tsv": written(delimiter="\t"),
    "all-quoted.tsv": written(delimiter="\t", quoting=csv.QUOTE_ALL),
    "excel-unicode.txt": written(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16-unmarked.csv": written().encode("utf-16-le"),
    "bom.csv": written().encode("utf-8-sig"),
    "windows.csv": written().replace("\n", "\r\n"),
    "old-mac.csv": written().replace("\n", "\r"),
    "look-alikes.csv": written().replace("é ", "e\u0301\xa0"),
    "title.csv": "Tickets, March, all teams\nDescription,Export\n\n" + written(),
    "separator-hint.csv": "sep=|\n" + written(delimiter="|"),
    "empty-rows.csv": written([(), ("", ""), *ROWS[:3], ("  ",), *ROWS[3:], ("", "")]),
    "header-case.csv": written(header=(" TEXT ", "Label ")),
    "other-names.csv": written(header=("Customer Message", "ticket_category")),
    "unknown-label.csv": written(header=("text", "Abteilung")),
    "index.csv": written([(i, b, a) for i, (a, b) in enumerate(ROWS)], ("", "label", "text")),
    "joined.csv": written(ROWS[:9]) + "\ufeff" + written(ROWS[9:]),
    "fenced.csv": f"```csv\n{written()}```\n",
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).replace('"text"', '"Text"', 3),
    "array.json": json.dumps(RECORDS, indent=2),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
    "book.xlsx": workbook(Notes=[["Read me"]], Data=[["Export"], [], ["Text", "Label"], *ROWS]),
    "single-quotes.csv": written(quotechar="'", quoting=csv.QUOTE_ALL),
    "padded.csv": written([(*row, "", "") for row in ROWS], ("text", "label", "", "")),
    "lists-of-one.jsonl": "\n".join(json.dumps({"text": a, "label": [b]}) for a, b in ROWS),
    "packed.csv.gz": gzip.compress(written().encode()),
    "packed.csv.bz2": bz2.compress(written().encode()),
    "packed.jsonl.xz": lzma.compress("\n".join(map(json.dumps, RECORDS)).encode()),
    "finder.zip": zipped(**{"in/": "", "in/a.csv": written(), "__MACOSX/in/._a.csv": "\0\5"}),
    "book.zip": zipped(**{"a.xlsx": workbook(Data=[["text", "label"], *ROWS])}),
    "misnamed-book.csv": workbook(Data=[["text", "label"], *ROWS]),
}


@pytest.mark.parametrize("name", SAVES)
def test_a_messy_save_reads_as_the_clean_table(read, name):
    task, clean = read(SAVES[name], name), load(pd.DataFrame(RECORDS))
    assert parsed(task) == ROWS
    assert task.hashes == clean.hashes and task.notes["rows_read"] == len(ROWS)
    assert task.notes["rows_above_header"] == {"title.csv": 2, "book.xlsx": 1}.get(name, 0)


@pytest.mark.parametrize(
    "texts",
    [['"opens', "between", 'closes"'], ['"Whole"', 'a 5" disk', '"Great" film'], ['"never closed']],
)
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_in_a_tsv_are_text(read, texts, order):
    rows = [(text, "a") for text in texts] + PLAIN
    content = "".join("\t".join(row[::order]) + "\n" for row in [("text", "label"), *rows])
    ambiguous = texts[0] == '"opens'  # by the standard, those lines are one cell
    with pytest.warns(UserWarning, match="opens a quote") if ambiguous else nullcontext():
        assert parsed(read(content, "data.tsv")) == rows


@pytest.mark.parametrize("quote", "'\"")
def test_a_quote_that_was_not_doubled_spoils_no_other_cell(read, quote):
    content = written(PLAIN, quotechar=quote, quoting=csv.QUOTE_ALL)
    content += "^a 5^ disk^,^a^\n".replace("^", quote)
    assert parsed(read(content)) == [*PLAIN, ("^a 5^ disk^".replace("^", quote), "a")]


def test_whole_numbers_have_no_decimal_point(read):
    frame = pd.DataFrame({"text": TEXTS, "label": [None] + [i % 2 for i in range(26)]})
    tasks = [
        load(frame),
        load(frame.astype({"label": "Int64"})),
        read(frame.to_parquet(), "data.parquet"),
        read(frame.to_json(orient="records", lines=True), "data.jsonl"),
        read(workbook(Data=[["text", "label"], *frame.values.tolist()]), "data.xlsx"),
    ]
    for task in tasks:
        assert (task.classes, task.notes["rows_without_label"]) == (["0", "1"], 1)


def test_half_an_emoji_is_replaced(read):
    content = "\n".join(json.dumps({"text": a + "\ud83d", "label": b}) for a, b in PLAIN)
    assert parsed(read(content, "data.jsonl"))[0] == ("ticket a\ufffd", "a")


def test_plain_lines_keep_their_commas_and_quotes(read):
    texts = ["Thanks, great review", '"Yes"', *(f"hello, number {word(i)}" for i in range(20))]
    expected = [(text, None) for text in texts]
    assert parsed(read("\n".join(texts), "data.txt", model_classes=["a", "b"])) == expected
    one_column = written([[text] for text in texts], ["text"])
    assert parsed(read(one_column, model_classes=["a", "b"])) == expected


def test_columns_by_name_or_number(read):
    named = "Export\n" + written(header=("Anliegen", "Abteilung"))
    assert parsed(read(named, text_column="anliegen", label_column="Abteilung")) == ROWS
    headless = written(ROWS[1:], ROWS[0])
    assert parsed(read(headless, text_column="1", label_column="2")) == ROWS
    with pytest.warns(UserWarning, match="If it is a header"):
        read(written(header=("Anliegen", "Abteilung")), text_column="1", label_column="2")


@pytest.mark.parametrize("position", [1, 3, 15])
@pytest.mark.parametrize(
    "separator, row",
    [(",", ("one more question", "odd_category")), ("\t", ("send a mail, text, or fax", "a"))],
)
def test_a_row_of_data_is_not_taken_for_the_header(read, separator, row, position):
    rows = [*PLAIN[:position], row, *PLAIN[position:]]
    content = written(rows[1:], rows[0], delimiter=separator)
    assert parsed(read(content, text_column="1", label_column="2")) == rows


@pytest.mark.parametrize("form", ["__label__{1} {0}", "__label__{1} , {0}", "__label__{1}\t{0}"])
def test_fasttext_lines(read, form):
    assert parsed(read("\n".join(form.format(*row) for row in PLAIN), "train.txt")) == PLAIN


def test_a_folder_for_each_class(tmp_path):
    for i, (text, label) in enumerate(ROWS):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{i}.txt").write_text(f"{text}\r\n", encoding="utf-8")
    (tmp_path / "NA/.DS_Store").write_bytes(b"\0\0\0\1")
    (tmp_path / "README").write_text("About these tickets")
    assert sorted(parsed(load(tmp_path))) == sorted(ROWS)
    (tmp_path / "NA/more").mkdir()
    with pytest.raises(JouleRouteError, match="a folder for each class"):
        load(tmp_path)


def test_a_member_of_a_zip_by_name(read, tmp_path):
    (tmp_path / "all.zip").write_bytes(zipped(**{"a.csv": written(), "b.csv": written(PLAIN)}))
    assert parsed(load(f"{tmp_path}/all.zip:b.csv")) == PLAIN


def test_a_charset_named_in_a_text_is_not_the_files(read):
    rows = [("Content-Type: text/html; charset=windows-1252 für Sie", "a"), *PLAIN]
    assert parsed(read(written(rows))) == rows


def test_a_sheet_by_name(read, tmp_path):
    book = workbook(Old=[["text", "label"], *PLAIN], New=[["text", "label"], *ROWS])
    with pytest.raises(JouleRouteError, match="data.xlsx:Old"):
        read(book, "data.xlsx")
    assert parsed(load(f"{tmp_path}/data.xlsx:new")) == ROWS


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("Le café était fermé, et ma commande a coûté 5 € de plus", "cp1252"),
        ("Le café était fermé, et ma commande a coûté 5 € de plus", "mac-roman"),
        ("Proszę o zwrot pieniędzy, bo płatność została pobrana", "cp1250"),
        ("Где мой заказ, и когда вернут деньги", "cp1251"),
        ("注文した商品がまだ届いていません", "cp932"),
    ],
)
def test_a_code_page_is_recognised_and_named(read, text, encoding):
    rows = [(f"{word(i + 50)} {text} {word(i)}", "ab"[i % 2]) for i in range(24)]
    with pytest.warns(UserWarning, match=f"read as {encoding}"):
        assert parsed(read(written(rows).encode(encoding))) == rows


def test_a_named_encoding_is_taken_without_a_doubt(read):
    rows = [("un café très bon", "a"), *PLAIN]
    assert parsed(read(written(rows).encode("mac-roman"), encoding="mac-roman")) == rows


@pytest.mark.parametrize("text", ["late; again", "it's late", "two\nlines"])
@pytest.mark.parametrize("order", [1, -1])
def test_single_quotes_that_only_one_late_row_needs(read, text, order):
    rows = [*((f"ticket {word(i)}", "ab"[i % 2]) for i in range(300)), (text, "a")]
    header = ("text", "label")[::order]
    content = written([row[::order] for row in rows], header, delimiter=";", quotechar="'")
    assert parsed(read(content)) == rows


def test_apostrophes_are_not_taken_for_quotes(read):
    rows = [("'tis late", "a"), *PLAIN, ("the twins'", "b"), ("'Fine'", "a"), ("one, two", "b")]
    assert parsed(read(written(rows))) == rows


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("between", [0, 20])
def test_rows_between_a_stray_quote_and_an_inch_mark_stay_rows(read, order, between):
    rows = [PLAIN[0], ('"Great screen', "a"), *PLAIN[1 : between + 1], ('it is 24"', "b")]
    rows += PLAIN[between + 1 :]
    content = "".join(",".join(row[::order]) + "\n" for row in [("text", "label"), *rows])
    with pytest.warns(UserWarning, match=f"Line 3 .* line {between + 4} .* read as rows"):
        assert parsed(read(content)) == rows


@pytest.mark.parametrize("order", [1, -1])
def test_a_text_whose_lines_have_as_many_commas_as_a_row_is_one_text(read, order):
    texts = ["Hi, you\nhelp", "Help\nthanks, Bo", "Hi,\nlate,\nagain,\nBo", "x,a\ny,b\nz, z, z"]
    rows = [*((text, "a") for text in texts), *PLAIN]
    assert parsed(read(written([row[::order] for row in rows], ("text", "label")[::order]))) == rows


def test_lines_that_could_be_rows_or_one_text_are_named(read):
    rows = [("Order:\nnails,5\nscrews,6\nbolts,7", "a"), *PLAIN]
    with pytest.warns(UserWarning, match="Line 2 .* line 5 .* one row"):
        assert parsed(read(written([row[::-1] for row in rows], ("label", "text")))) == rows


SPILLED = [("a", "late", " again", " and torn"), ("b", "wet", " too"), *(r[::-1] for r in PLAIN)]
PADDED = written([(*row, "", "")[:4] for row in SPILLED], ("team", "text", "", ""))
SPILLS = {
    "padded.csv": PADDED,
    "ragged.csv": written(SPILLED, ("team", "text")),
    "book.xlsx": workbook(Data=[["team", "text"], *SPILLED]),
    "from-pandas.parquet": pd.read_csv(io.StringIO(PADDED)).to_parquet(),
}


@pytest.mark.parametrize("name", SPILLS)
def test_cells_that_spilled_are_joined_to_their_text(read, name):
    with pytest.warns(UserWarning, match="In 2 of 26 rows .* joined"):
        task = read(SPILLS[name], name)
    assert parsed(task) == [("late, again, and torn", "a"), ("wet, too", "b"), *PLAIN]


REFUSED = [
    ("a.csv", "", "no rows"),
    ("a.csv", "text,label\n", "no rows"),
    ("a.csv", written(PLAIN, ("nice review", "a")), "numbers from 1"),
    ("a.csv", written(PLAIN, ("body", "message")), "'body', 'message'.*--text-column"),
    ("a.csv", written([(*r, r[1]) for r in PLAIN], ("text", "team", "lang")), "--label-column"),
    ("a.csv", "id,label\n1,a\n2,b\n", "'id' has no words"),
    ("a.csv", written(PLAIN) + "late, again,a\n", "Line 26 has 3 cells"),
    ("a.csv", written(PLAIN) + '"one\nsaid "two" twice",a\n', "Line 26 opens a quote"),
    ("a.csv", written([("x" * 100_001, "a"), *PLAIN]), "row 1 .* limit is 100,000"),
    ("a.csv", written([("x" * 140_000, "a")], quoting=csv.QUOTE_ALL), "limit is 100,000"),
    ("a.csv", bytes(range(1, 256)) * 4, "not text"),
    ("a.csv", "text,label,,\nfine,b,,\ncut,in,three,a\n", "Line 3 has 4 cells"),
    ("a.csv", written([("x, y " * 200_000, "a"), *PLAIN]), "row 1 has 999,999 .* is 100,000"),
    ("a.csv", written([*PLAIN, ("x, y " * 2_000_001, "a")]), "Line 26 .* limit of 10,000,000"),
    ("a.xlsx", workbook(Data=[["label", "text"], ["a", "cut", "here"]]), "row 1 .* 'here'"),
    ("a.txt", "__label__a __label__b both", r"\['a', 'b'\].*multi-label"),
    ("a.json", '[{"data": {"text": "a"}, "annotations": []}]', "JSON-MIN"),
    ("a.csv.gz", SAVES["packed.csv.gz"][:-20], "cannot be unpacked"),
    ("a.zip", zipped(train="", test=""), "'train', 'test'.*a.zip:FILE"),
    ("a.jsonl", '{"text": "a"}\n{"text": \n', "not valid JSON"),
    ("a.jsonl", '{"text": "a", "label": ["b", "c"]}', "lists"),
    ("a.parquet", "nonsense", "not readable Parquet"),
    ("a.xlsx", SAVES["book.xlsx"][:900], "not a readable xlsx"),
    ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as xlsx"),
]


@pytest.mark.parametrize("name, content, message", REFUSED, ids=[case[2] for case in REFUSED])
def test_a_refusal_names_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(JouleRouteError, match=f"{name}: .*{message}"):
        read(content, name)


def test_a_mistyped_path_is_not_sought_on_the_hub():
    with pytest.raises(JouleRouteError, match="No such file"):
        load("nowhere/tickets.csv")


@pytest.mark.parametrize("name", ["bom.csv", "lines.jsonl", "table.parquet", "book.xlsx"])
@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_COLUMNS", "MAX_FILE_BYTES", "MAX_CLASSES"])
def test_limits(read, monkeypatch, name, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(JouleRouteError, match="limit (of|is) 1"):
        read(SAVES[name], name)
