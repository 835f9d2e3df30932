"""Numbers, text and tables as Markdown, for the notebooks and the report."""

import inspect
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
from IPython.display import Markdown

from jouleroute.study.run import Run

ABSENT = "–"
# Name and unit, in thousandths, of each quantity that can be measured.
UNITS = {
    "seconds": ("time", "ms"),
    "gross_joules": ("gross energy", "mJ"),
    "net_joules": ("net energy", "mJ"),
}
POOLINGS = {"first": "first token", "last": "last position", "mean": "mean of tokens"}
MODELS = POOLINGS | {"exit-aware": "exit-aware adapter", "tfidf": "TF-IDF", "rival": "DistilBERT"}


def text(value: Any) -> str:
    """Make a user's text inert in Markdown, Quarto shortcodes, maths and HTML."""
    flat = " ".join(str(value).split())
    return re.sub(r"[!-/:-@\[-`{-~]", lambda mark: f"&#{ord(mark[0])};", flat)


def metric(run: Run) -> str:
    """With no labels, a run scores answers against the model's own."""
    return "accuracy" if run.facts("task")["labelled"] else "agreement"


def number(value: float, digits: int = 2, sign: str = "") -> str:
    if value is None or math.isnan(value):
        return ABSENT
    rounded = round(value, digits) + 0.0
    return f"{rounded:{sign if rounded else ''},.{digits}f}".replace("-", "−")


def percent(share: float, digits: int = 1) -> str:
    return ABSENT if math.isnan(share) else f"{number(100 * share, digits)}%"


class Setting(str):
    """A figure that was chosen and not measured, so that no cell has to show it."""


def share(setting: float) -> str:
    """A setting such as a tolerance, with as many digits as it was given."""
    return Setting(f"{100 * setting:g}%")


def points(share: float) -> str:
    """A difference of two shares, in percentage points."""
    return number(100 * share, 2, "+")


def times(ratio: float) -> str:
    return ABSENT if math.isnan(ratio) else f"{number(ratio)}×"


def speed(ratio: float) -> str:
    """To one decimal, for a speed that varies by more than that between seeds."""
    return f"{ratio:.1f}×"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def figures(value: float) -> str:
    """Three significant figures, with no exponent."""
    if math.isnan(value) or not value:
        return number(value, 0)
    return number(value, max(0, 2 - math.floor(math.log10(abs(value)))))


def milli(row: Any, name: str) -> str:
    """A row's `name` in thousandths, with the standard deviation in `name_std` if there is one."""
    return mean_milli(getattr(row, name), getattr(row, f"{name}_std", math.nan))


def mean_milli(mean: float, std: float = math.nan) -> str:
    shown = figures(1000 * mean)
    digits = len(shown.partition(".")[2])
    return shown if math.isnan(std) else f"{shown}\u00a0±\u00a0{number(1000 * std, digits)}"


def with_interval(row: Any, name: str, form: Any = percent) -> str:
    """A row's `name`, then `name_low` and `name_high` in brackets."""
    value, low, high = (getattr(row, name + end) for end in ("", "_low", "_high"))
    return interval(value, low, high, form)


def interval(value: float, low: float, high: float, form: Any = percent) -> str:
    """A value, then its interval in brackets if it has one."""
    if math.isnan(low) or math.isnan(high):
        return form(value)
    return f"{form(value)} [{form(low).rstrip('%×')},\u00a0{form(high).rstrip('%×')}]"


def gate(row: Any) -> str:
    """A row's `kind` and `threshold` in words."""
    threshold = f"{row.threshold:.6g}"
    if row.kind not in ("entropy", "confidence", "agreement"):
        return f"{row.kind} {threshold}"
    if row.kind == "entropy":
        return f"entropy below {threshold}" if row.threshold else "no early exit"
    if row.threshold > 1:
        return "no early exit"
    return f"confidence {threshold}" + (" with agreement" if row.kind == "agreement" else "")


def point(name: str, prefix: str = "τ = ") -> str:
    """A row's `point` in words: a threshold, the certified one, or full depth."""
    return prefix + name if name[0].isdigit() else name.capitalize()


def heading(quantity: str) -> str:
    name, unit = UNITS[quantity]
    return f"{name.capitalize()}, {unit}"


def features(name: str) -> str:
    """`decoder-last` in words."""
    model, _, pooling = name.partition("-")
    return f"{model.capitalize()}, {POOLINGS[pooling]}"


def bold(cells: Mapping[str, Any], chosen: bool = True) -> dict[str, Any]:
    """A row for `table`, in bold if it is the chosen one."""
    return {heading: f"**{cell}**" if chosen else cell for heading, cell in cells.items()}


def source(*functions: Callable[..., Any]) -> Markdown:
    """The library's own code for these functions: what a notebook shows is then what runs."""
    code = "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)
    return Markdown(f"```python\n{code}```")


def table(rows: Iterable[Mapping[str, Any]], left: int = 1) -> Markdown:
    """A table of formatted cells, with the first `left` columns aligned left and the rest right.

    It is Markdown because an HTML output would make the report load scripts from the network.
    """
    frame = pd.DataFrame(list(rows)).fillna(ABSENT).astype(str)
    rules = []
    for position, column in enumerate(frame):
        cells = [re.sub(r"&#\d+;", "_", cell) for cell in frame[column]]
        # Pandoc takes the columns' relative widths from the lengths of these rules.
        longest_word = max(len(word) for word in f"{column} {' '.join(cells)}".split(" "))
        width = max(longest_word, min(max(map(len, cells)), 40), len(column) // 2) + 3
        rules.append(":" + "-" * 4 * width if position < left else "-" * 4 * width + ":")
    lines = [list(frame.columns), rules, *frame.to_numpy().tolist()]
    return Markdown("\n".join(f"| {' | '.join(line)} |" for line in lines))
