"""Labels in any script can be told apart, whatever fonts the machine has."""

import matplotlib.pyplot as plt
import pytest
from matplotlib import font_manager

from jouleroute.report import plots

SCRIPT_A = "\U0001d49c"  # Matplotlib ships it in STIX, and not in its usual font.


@pytest.mark.filterwarnings("error")  # Matplotlib warns of each letter that it cannot draw
def test_a_figure_takes_a_letter_from_any_installed_font_or_else_spells_it(monkeypatch):
    only_font = font_manager.findfont("STIXGeneral:italic")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [only_font])
    labels, families = plots.legible(["退款 x", "Việt", "שלום", SCRIPT_A])
    assert labels == ["U+9000U+6B3E x", "Việt", "שלום", SCRIPT_A]
    ax = plots.panels()
    ax.set_yticks(range(4), labels, fontfamily=families)
    ax.figure.draw_without_rendering()
    plt.close(ax.figure)
