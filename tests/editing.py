"""Edit a notebook's cell as a reader would, for `notebooks.execute` to run."""

import notebooks


def edit(monkeypatch, old, new):
    """From now on, run `new` in place of `old`. The test should fail if nothing is replaced."""
    unedited = notebooks.code_cells

    def edited(name):
        return [c | {"source": "".join(c["source"]).replace(old, new)} for c in unedited(name)]

    monkeypatch.setattr(notebooks, "code_cells", edited)
