"""Run a notebook as a reader would after editing its cells."""

from unittest import mock

import notebooks


def execute_edited(name, edits, **parameters):
    """`edits` gives the new text for each piece of old text, which must occur exactly once."""
    cells = [cell | {"source": "".join(cell["source"])} for cell in notebooks.code_cells(name)]
    for old, new in edits.items():
        (cell,) = (cell for cell in cells if old in cell["source"])
        cell["source"] = cell["source"].replace(old, new)
    with mock.patch.object(notebooks, "code_cells", lambda _: cells):
        return notebooks.execute(name, **parameters)
