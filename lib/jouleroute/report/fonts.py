"""Find fonts for a user's labels. With none, every letter would be drawn as the same empty box."""

import re
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

# Matplotlib and Typst bring fonts for Latin, Greek, Cyrillic and punctuation.
_UNCOMMON = re.compile("[^\\x00-\\u052f\\u1e00-\\u206f]")


def search(text: str, bundled: str) -> tuple[list[str], dict[str, str]]:
    """The font files that `text` needs, and a code point for each letter that no font has.

    `bundled` names the family that is there even if none is installed.
    """
    missing, needed = set(filter(str.isprintable, _UNCOMMON.findall(text))), []
    # A Mac's LastResort has every letter, each as a box.
    installed = [path for path in font_manager.findSystemFonts() if "LastResort" not in path]
    for path in [font_manager.findfont(bundled), *sorted(installed)]:
        if not missing:
            break
        with suppress(RuntimeError):  # a font that FreeType cannot open
            font = FT2Font(path)
            if found := {letter for letter in missing if font.get_char_index(ord(letter))}:
                needed.append(path)
                missing -= found
    return needed, {letter: f"U+{ord(letter):04X}" for letter in sorted(missing)}
