"""Which ring each part of the library is in, as import-linter's contract lists them."""

import re

from jouleroute.files import BUNDLED

CONTRACT = re.search(r"layers = \[(.*?)\]", (BUNDLED / "pyproject.toml").read_text(), re.S)[1]
RINGS = {
    ring: re.findall(r"\w+", parts) for ring, parts in re.findall(r"# The (\w+)([^#]*)", CONTRACT)
}


def ring_of(part):
    return next(ring for ring, parts in RINGS.items() if part in parts)
