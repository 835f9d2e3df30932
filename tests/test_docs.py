"""The user docs: their Python examples run, and their links lead somewhere."""

import re

import pandas as pd
import pytest

import tiny
from jouleroute.files import BUNDLED

PAGES = [BUNDLED / "README.md", BUNDLED / "CHANGELOG.md", *sorted(BUNDLED.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall("```python\n(.*?)```", page.read_text(), re.S), 1)
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("encoder"), "bert")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, encoder, heads_run, tmp_path, monkeypatch, no_kernels):
    """Only what would be slow or fetched is swapped for something small."""
    small = {
        "sentence-transformers/all-MiniLM-L6-v2": encoder,
        "runs/portable": heads_run,
        "runs/tickets/router": heads_run / "router",
        "runs/curve": "data/published",
        "data/published": BUNDLED / "data/published",
        "steps=600": "steps=2",
        "Classifier(max_loss": f"Classifier({encoder!r}, max_loss",
        "run_study(data=": f"run_study(model={encoder!r}, only=['01', '02'], report=False, data=",
    }
    code, rows = EXAMPLES[name], tiny.tickets(200)
    for large, stand_in in small.items():
        code = code.replace(large, str(stand_in))
    texts, classes = [text for text, _ in rows], list(tiny.TOPICS)
    given = {"texts": texts, "recent": texts[:100], "classes": classes}
    given["newer"] = [text for text, _ in tiny.tickets(300)[200:]]
    given["labels"] = [classes.index(label) for _, label in rows]
    given["frame"] = pd.DataFrame(rows, columns=["text", "label"])
    monkeypatch.chdir(tmp_path)
    exec(code, given)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_within_the_project_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
