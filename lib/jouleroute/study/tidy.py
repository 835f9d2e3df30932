"""A run's tables as CSV, in which a user's text stays text."""

import io
from typing import Any

import numpy as np
import pandas as pd


def to_csv(frame: pd.DataFrame) -> str:
    """CSV in which no text can be taken for a formula by a spreadsheet."""

    def inert(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r", "'"))
        return f"'{cell}" if risky else cell

    text = {name: frame[name].map(inert) for name in frame.select_dtypes(["object", "string"])}
    return frame.assign(**text).to_csv(index=False, float_format="%.13g", lineterminator="\n")


def parse_csv(text: str) -> pd.DataFrame:
    names = dict.fromkeys(("point", "workload", "label", "predicted"), str)
    frame = pd.read_csv(io.StringIO(text), dtype=names, keep_default_na=False, na_values=[""])
    classes = [name for name in ("label", "predicted") if name in frame]
    return frame.assign(**{name: frame[name].str.removeprefix("'") for name in classes})


def difference(stored: pd.DataFrame, fresh: pd.DataFrame) -> str | None:
    """Where two parsed tables first differ, beyond the last digits that processors round apart."""
    if len(stored) != len(fresh) or list(stored) != list(fresh):
        return "it does not have the rows and columns that the evidence gives"
    for column in stored:
        a, b = stored[column], fresh[column]
        if a.dtype.kind in "if" and b.dtype.kind in "if":
            same = np.isclose(a, b, rtol=1e-9, atol=1e-9, equal_nan=True)
        else:
            same = ((a == b) | (a.isna() & b.isna())).to_numpy()
        if not same.all():
            row = int(same.argmin())
            return f"line {row + 2} has {column} {a[row]}, and the evidence gives {b[row]}"
    return None
