"""Open a file, a folder, a DataFrame or a Hub data set as a table."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from jouleroute import network
from jouleroute.errors import JouleRouteError
from jouleroute.userdata import delimited, limits
from jouleroute.userdata.columns import Wanted
from jouleroute.userdata.lines import BOM, Decoder
from jouleroute.userdata.table import Table, about, folded, listed

_JSON = {".json", ".jsonl", ".ndjson"}
_TABULAR = {".csv", ".tsv", ".tab"}
_ARCHIVES = {".gz", ".bz2", ".xz", ".zip"}
_FILES = _JSON | _TABULAR | _ARCHIVES | {".parquet", ".xlsx", ".xls"}
_ZIP, _PARQUET = b"PK\x03\x04", b"PAR1\x15"
_PACKED = {b"\x1f\x8b": "gzip", b"BZh9": "bz2", b"\xfd7zXZ": "xz"}
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "It is an old or password-protected Excel file. Save it as xlsx or CSV.",
    b"%PDF-": "It is a PDF. Save the table as CSV or xlsx.",
    b"{\\rtf": "It is rich text. Save it as plain text.",
}
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_FASTTEXT = re.compile(r"(?<!\S)__label__(\S*[^\s,]),?(?:\s+,)?\s*")
_LABEL_THEN_TAB = re.compile(r"__label__[^\t]+\t")
_LABEL_OR_BLANK = re.compile("__label__|$")


def is_hub_id(source: Any) -> bool:
    """Whether `source` is `owner/name[:config]`, and not a path with a slip in it."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:.+)?", source):
        return False
    path = Path(source.partition(":")[0])
    return not path.exists() and path.suffix.lower() not in {".txt", *_FILES}


def from_hub(name: str) -> dict[str, Table]:
    """The data set's splits, with the names of its classes in place of their numbers."""
    advice = "Give --data the path of a file, or a data set as owner/name or owner/name:config."
    splits = network.dataset(name, advice)
    return {str(split): _from_dataset(rows) for split, rows in splits.items()}


def from_frame(frame: Any) -> Table:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise JouleRouteError(f"Expected a path or a DataFrame, not a {type(frame).__name__}.")
    limits.check_rows(len(frame))

    def column(position: int) -> list[Any]:
        values = frame.iloc[:, position]
        return [None if gap else value for value, gap in zip(values.tolist(), values.isna())]

    names = [name[-1] if isinstance(name, tuple) else name for name in frame.columns]
    return Table(names, column)


def split_name(source: str | Path) -> tuple[Path, str | None]:
    """The file, and the sheet or the archive's member that follows a colon."""
    path = Path(source).expanduser()
    if not path.exists() and (named := re.fullmatch(r"(?i)(.+?\.(?:xls[xm]|zip)):(.+)", str(path))):
        return Path(named[1]), named[2]
    return path, None


def from_file(source: str | Path, wanted: Wanted, encoding: str | None) -> Table:
    path, part = split_name(source)
    try:
        if path.is_dir():
            return _from_folder(path, encoding)
        limits.check_bytes(path.stat().st_size)
        with path.open("rb") as file:
            data = read_within_limit(file)
    except OSError as error:
        raise JouleRouteError(f"Cannot read it: {error.strerror or error}.") from None
    return from_bytes(data, path, wanted, encoding, part)


def read_within_limit(file: IO[bytes], head: bytes = b"") -> bytes:
    """All of a stream, counted as it comes: a pipe or an archive states no size to trust."""
    data = io.BytesIO()
    data.write(head)
    while chunk := file.read(1 << 20):
        data.write(chunk)
        limits.check_bytes(data.tell())
    return data.getvalue()


def from_bytes(
    data: bytes, path: Path, wanted: Wanted, encoding: str | None, part: str | None = None
) -> Table:
    """The content decides the format where it can, since exports are often misnamed."""
    suffix = path.suffix.lower()
    if data.startswith(_ZIP) and suffix != ".zip" and (suffix == ".xlsx" or b"xl/workbook" in data):
        from jouleroute.userdata import workbook  # openpyxl is slow to import

        return workbook.read(path, part, wanted, data)
    if data.startswith((_ZIP, *_PACKED)):
        return from_bytes(*_unpacked(data, path, part), wanted, encoding)
    if data.startswith(_PARQUET) or suffix == ".parquet":
        return _from_parquet(data)
    for start, message in _UNREAD.items():
        if data.startswith(start):
            raise JouleRouteError(message)
    _check_lines(data)
    decoder = Decoder(data, encoding)
    lines = _without_fence(decoder.lines(data))
    if re.search("[\x01-\x06]", "".join(lines[:1])):
        raise JouleRouteError("It is not text. Save the table as CSV or xlsx.")
    decoder.warn_of_guess(lines)
    return replace(_from_lines(lines, suffix, wanted), encoding=decoder.name)


def _check_lines(data: bytes) -> None:
    """Refuse far too many rows before they are split up, which takes many times their size."""
    lines = data.count(b"\n")
    limits.check_rows(lines // 20)  # The margin is for line breaks inside texts.
    rows, quoted = 0, False
    for line in io.BytesIO(data) if lines > 2 * limits.MAX_ROWS else ():
        # Indented lines are inside a JSON object, which takes two that are not: `{` and `}`.
        rows += not (quoted or line[:1].isspace())
        quoted ^= line.count(b'"') % 2 == 1
        limits.check_rows(rows // 2)


def _from_lines(lines: list[str], suffix: str, wanted: Wanted) -> Table:
    first = next((line for line in lines if line.strip()), "")
    if suffix in _JSON or _JSON_START.match("".join(lines[:5])):
        return _from_json("\n".join(lines))
    if _FASTTEXT.search(first):
        return _from_fasttext(lines, wanted)
    return delimited.read(lines, wanted, tabular=suffix in _TABULAR)


def _from_fasttext(lines: list[str], wanted: Wanted) -> Table:
    """A text on each line, in which any word that starts with __label__ is a label."""
    labelled = [line for line in lines if "__label__" in line]
    if all(_LABEL_THEN_TAB.match(line) and line.count("__label__") == 1 for line in labelled):
        # A table writer made it, so a label may hold spaces, and a text may be in quotes.
        table = delimited.with_separator(["label\ttext", *lines], "\t", 2, Wanted())
        names = [name.removeprefix("__label__") for name in table.texts(0)]
        if len(table.names) == 2 and all(map(_LABEL_OR_BLANK.match, table.texts(0))):
            return Table(["text", "label"], [table.column(1), names].__getitem__)
    for number, (line, following) in enumerate(pairwise(lines), 1):
        text = _FASTTEXT.sub("", line)
        if text.startswith('"') and text.count('"') % 2 and "__label__" not in following:
            raise JouleRouteError(
                f"Line {number:,} opens a quoted text that goes on below, but in fastText's format "
                "a text is one line. Take the line breaks out, or save it as CSV with a header."
            )
    rows = [line.rstrip("\r") for line in lines if line.strip() or wanted.every_row]
    texts = [_FASTTEXT.sub("", row) for row in rows]
    labels = [_FASTTEXT.findall(row) for row in rows]
    return Table(["text", "label"], (texts, labels).__getitem__)


def is_table(head: bytes, path: Path, wanted: Wanted, encoding: str | None) -> bool:
    """Whether what starts with `head` is anything but a text on each line."""
    if path.suffix.lower() in _FILES or head.startswith((_ZIP, _PARQUET, *_PACKED, *_UNREAD)):
        return True
    decoder = Decoder(head, encoding)
    lines = decoder.lines(head, final=False)
    start = "\n".join([*lines[:5], decoder.unfinished.lstrip(BOM)])
    return bool(
        _JSON_START.match(start)
        or _FASTTEXT.search(start)
        or delimited.headed(lines, wanted, False)
    )


def _unpacked(data: bytes, path: Path, member: str | None) -> tuple[bytes, Path]:
    """The file inside, and its name. `fsspec.open` goes by a name, which standard input lacks."""
    from fsspec.compression import compr

    try:
        if not data.startswith(_ZIP):
            codec = next(name for start, name in _PACKED.items() if data.startswith(start))
            inner = path.with_suffix("") if path.suffix.lower() in _ARCHIVES else path
            return read_within_limit(compr[codec](io.BytesIO(data), mode="rb")), inner
        archive = zipfile.ZipFile(io.BytesIO(data))
        names = [name for name in archive.namelist() if name[-1] != "/" and not _hidden(name)]
        if len(chosen := [name for name in names if member in (None, name)]) == 1:
            return read_within_limit(archive.open(chosen[0])), Path(chosen[0])
    except JouleRouteError:
        raise
    except Exception as error:  # zipfile and each codec fail in their own way.
        raise JouleRouteError(f"It cannot be unpacked: {error}.") from None
    raise JouleRouteError(
        f"It holds {listed(names) or 'nothing'}. Choose one as in '{path.name}:FILE', or unpack it."
    )


def _from_folder(folder: Path, encoding: str | None) -> Table:
    """A folder for each class, and a file in it for each text."""
    files = sorted(p for p in folder.glob("*/*") if not _hidden(str(p.relative_to(folder))))
    if not files or any(path.is_dir() or path.suffix in _FILES for path in files):
        raise JouleRouteError(
            "A folder must hold a folder for each class, and those a text file for each row. "
            "Give such a folder, or one file."
        )
    limits.check_rows(len(files))
    limits.check_bytes(sum(path.stat().st_size for path in files))
    texts, encodings = [], set()
    for path in files:
        with about(path.relative_to(folder)):
            decoder = Decoder(data := path.read_bytes(), encoding)
            texts.append("\n".join(decoder.lines(data)))
        if decoder.name not in encodings:
            decoder.warn_of_guess(texts[-1:])
            encodings.add(decoder.name)
    cells = texts, [path.parent.name for path in files]
    return Table(["text", "label"], cells.__getitem__, encoding=", ".join(sorted(encodings)))


def _hidden(name: str) -> bool:
    """Whether it is what an operating system leaves behind."""
    return bool(re.search(r"(^|/)(\.[^/]|__MACOSX|Thumbs\.db|desktop\.ini)", name))


def _without_fence(lines: list[str]) -> list[str]:
    """Drop the code fence around a table copied from Markdown, keeping the line numbers."""
    filled = [i for i, line in enumerate(lines) if line.strip()]
    if filled and lines[filled[0]].startswith("```") and lines[filled[-1]].strip() == "```":
        return [""] * (filled[0] + 1) + lines[filled[0] + 1 : filled[-1]]
    return lines


def _from_json(text: str) -> Table:
    objects, records = [], []
    names: dict[str, str] = {}  # By folded name, as spelling may differ from line to line.
    spelling = cache(lambda key: names.setdefault(folded(key), key))
    for value in _json_values(text):
        record = value if isinstance(value, dict) else {"text": value}
        objects.append(record)
        records.append({spelling(key): cell for key, cell in record.items()})
        limits.check_rows(len(records))
        limits.check_columns(len(names))
        if len(records[-1]) < len(record):
            raise JouleRouteError(
                f"Row {len(records):,} has keys that differ only in case or spaces: "
                f"{listed(record)}. Rename one."
            )
    if {"data", "annotations"} <= names.keys():
        raise JouleRouteError("It is Label Studio's full JSON. Export as CSV or JSON-MIN instead.")
    keys = list(names.values())
    return Table(keys, lambda i: [row.get(keys[i]) for row in records], stored=objects)


def _json_values(text: str) -> Iterator[Any]:
    """The rows of JSON Lines, of indented objects one after another, or of one array."""
    decoder, position = json.JSONDecoder(strict=False), 0
    end = len(text.rstrip())
    if (array := re.match(r"\s*\[(?=\s*\{)", text)) and text[end - 1] == "]":
        position, end = array.end(), end - 1  # Row by row, so that the limit stops it in time.
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < end:
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise JouleRouteError(f"It is not valid JSON Lines: {error}.") from None
        whole_file = gap.start() == 0 and not text[position:].strip()
        yield from value if whole_file and isinstance(value, list) else [value]


def _from_parquet(data: bytes) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        limits.check_rows(file.metadata.num_rows)
        limits.check_columns(len(file.schema_arrow))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_bytes(sum(group.total_byte_size for group in groups))
        # That size counts a repeated text once, so the rows are unpacked a few at a time too.
        size = 0
        for batch in file.iter_batches(64, use_threads=False):
            for cells in batch.columns:
                size += (
                    cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
                ).nbytes
            limits.check_bytes(size)
        table = file.read()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise JouleRouteError(f"It is not readable Parquet: {error}") from None
    # pandas stores a frame's index as a column once its rows have been filtered.
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    names = [table.column_names[i] for i in kept]
    return Table(names, lambda i: table.column(kept[i]).to_pylist(), stored=table)


def _from_dataset(rows: Any) -> Table:
    def column(position: int) -> list[Any]:
        limits.check_rows(len(rows))
        name = rows.column_names[position]
        values = rows.select_columns(name).with_format("arrow")[:].column(0).to_pylist()
        if classes := getattr(rows.features[name], "names", None):
            # A hidden label is -1.
            return [None if value is None or value < 0 else classes[value] for value in values]
        return values

    return Table(list(rows.column_names), column)
