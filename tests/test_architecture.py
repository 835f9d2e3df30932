"""docs/architecture.md says what is true of the code."""

import re

import grimp

from jouleroute.files import BUNDLED, PACKAGE
from rings import RINGS, ring_of

PAGE = (BUNDLED / "docs/architecture.md").read_text()
PACKAGES = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]


def test_each_package_names_its_ring_in_its_first_line():
    for name in PACKAGES:
        assert (PACKAGE / name / "__init__.py").read_text().startswith(f'"""The {ring_of(name)}:')


def test_the_diagram_puts_every_package_in_its_ring():
    drawn = dict(re.findall(r"subgraph \w+\[The (\w+)\](.*?)\n  end", PAGE, re.S))
    assert drawn.keys() == RINGS.keys()
    for name in PACKAGES:
        assert re.search(rf"\b{name}\[", drawn[ring_of(name)])


def test_every_arrow_is_an_import():
    graph = grimp.build_graph("jouleroute", cache_dir=None)
    arrows = re.findall(r"^  (\w+) --> (\w+)$", PAGE, re.M)
    assert len(arrows) == PAGE.count("-->") > 10
    for importer, imported in arrows:
        assert graph.direct_import_exists(
            importer=f"jouleroute.{importer}", imported=f"jouleroute.{imported}", as_packages=True
        )


def test_every_file_that_it_names_exists():
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    missing = [
        name for name in named if not any((top / name).exists() for top in (PACKAGE, BUNDLED))
    ]
    assert named and not missing
