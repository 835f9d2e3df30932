"""How much data a user may bring. docs/own-data.md lists the same numbers."""

from jouleroute.errors import JouleRouteError

MAX_ROWS = 1_000_000
MAX_COLUMNS = 16_384  # as in Excel
MAX_CELLS = 100_000_000  # rows times columns, in a CSV or a sheet
MAX_CLASSES = 1_000
MAX_TEXT_CHARACTERS = 100_000
MAX_LABEL_CHARACTERS = 500
MAX_CELL_CHARACTERS = 10_000_000  # in any column of a CSV, read or not
MAX_FILE_BYTES = 1_000_000_000
MIN_TEXTS = 20


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise JouleRouteError(f"It has more rows than the limit of {MAX_ROWS:,}. Use a sample.")


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise JouleRouteError(
            f"It has more columns than the limit of {MAX_COLUMNS:,}. Keep only those you need."
        )


def check_cells(rows: int, columns: int) -> None:
    check_rows(rows)
    if rows * columns > MAX_CELLS:
        raise JouleRouteError(
            f"Its cells reach column {columns:,}, so it has more than the limit of {MAX_CELLS:,}. "
            "Delete the columns that you do not need."
        )


def check_bytes(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise JouleRouteError(
            f"Unpacked, it is larger than the limit of {MAX_FILE_BYTES:,} bytes. Use a sample."
        )
