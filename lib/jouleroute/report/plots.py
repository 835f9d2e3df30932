"""One look for every figure. The notebooks' cells do the drawing."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython import get_ipython
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, fontManager, get_font_names
from matplotlib.ticker import MaxNLocator
from matplotlib_inline.backend_inline import set_matplotlib_formats

from jouleroute.exits.gates import Gate
from jouleroute.report import fonts
from jouleroute.report.display import UNITS

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = PALETTE = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY = "#555555"
# Inches. A phone shows this width in 374 pixels, where SMALL, the least size to use, is 9 high.
WIDTH, SMALL = 5.2, 9
# Matplotlib's own font lacks Chinese, Japanese and Korean, and takes them from these if it can.
_CJK_FONTS = ("Noto Sans CJK JP", "Arial Unicode MS", "Hiragino Sans", "WenQuanYi Micro Hei")


def panels(columns: int = 1, rows: int = 1, height: float = 3.0, **options: Any) -> Any:
    """The axes of a new figure that is legible on a phone if it has one or two columns."""
    _forget_callers_settings()
    plt.rcParams.update(
        {
            "axes.prop_cycle": plt.cycler(color=PALETTE),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.titlesize": 10,
            "grid.color": "#e8e8e8",
            "font.family": ["DejaVu Sans", *sorted(set(_CJK_FONTS) & set(get_font_names()))],
            "font.size": 9.5,
            "xtick.labelsize": SMALL,
            "ytick.labelsize": SMALL,
            "legend.frameon": False,
            "legend.fontsize": SMALL,
            "legend.columnspacing": 1.0,
            "legend.handlelength": 1.6,
            "legend.handletextpad": 0.5,
            "text.parse_math": False,  # a label such as $x$ is text
        }
    )
    size = (WIDTH * max(1, columns / 3), height)
    return plt.subplots(rows, columns, figsize=size, dpi=200, layout="constrained", **options)[1]


def _forget_callers_settings() -> None:
    """A report needs every figure as a PNG, whatever MPLBACKEND, matplotlibrc or IPython say."""
    shell = get_ipython()
    if hasattr(shell, "kernel"):
        shell.run_line_magic("matplotlib", "inline")
        set_matplotlib_formats("png")
    plt.style.use("default")


def dashed(ax: Axes, height: float, label: str | None = None) -> None:
    """A level to read the data against, such as full depth's score or a threshold."""
    ax.axhline(height, color=GREY, linestyle="--", lw=1, label=label)


def limits(ax: Axes, layers: np.ndarray, gate: Gate, label: str | None = None) -> None:
    """Each head's threshold, dashed. With a shape, the top head has none."""
    if not gate.shape:
        return dashed(ax, gate.threshold, label)
    below = layers[:-1]
    ax.hlines(
        gate.limits(len(below)), below - 0.5, below + 0.5, GREY, "--", lw=1, label=label or ""
    )


def error_bars(table: pd.DataFrame, name: str) -> np.ndarray:
    """(2, rows): how far `name_low` and `name_high` lie from `name`, or 0 with no interval."""
    ends = [table[f"{name}_{end}"] - table[name] for end in ("low", "high")]
    return np.nan_to_num(np.abs(ends))


def label_below(ax: Axes, xs: pd.Series, ys: pd.Series, labels: pd.Series) -> None:
    """Write each label under its point, but for those that would overprint the one before."""
    last = np.inf
    for x, y, label in zip(xs, ys, labels):
        if abs(x - last) > 0.125 * np.ptp(ax.get_xlim()):
            ax.annotate(
                label, (x, y), (0, -11), textcoords="offset points", ha="center", size=SMALL
            )
            last = x
    ax.margins(y=0.1)


def legend(ax: Axes, columns: int = 3) -> None:
    """Put the legend of `ax` above its figure, clear of the data. About 60 letters fit a line."""
    ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=columns)


def legible(labels: Sequence[str]) -> tuple[list[str], list[str]]:
    """A user's labels, with a code point for any letter that no font has, and their fonts."""
    families = ["DejaVu Sans"]
    files, code_points = fonts.search("".join(labels), families[0])
    for file in files:
        with suppress(RuntimeError):  # a font of pictures, which cannot be scaled
            fontManager.addfont(file)  # Matplotlib's own list may be older than the font
            families.append(FontProperties(fname=file).get_name())
    return [label.translate(str.maketrans(code_points)) for label in labels], families


def percent_axis(ax: Axes, label: str) -> None:
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    ax.set_ylabel(label)


def layer_axis(ax: Axes, label: str) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel(label)


def cost_label(quantity: str) -> str:
    name, unit = UNITS[quantity]
    return f"{name.capitalize()} per text ({unit})"
