"""Take a stage from another run: whole, or only its measurements, for a notebook to read again."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from jouleroute.files import content_hash
from jouleroute.study import folder as changing
from jouleroute.study.manifest import Manifest
from jouleroute.study.opening import ANALYSIS


def copy_stage(
    source: Path, theirs: Manifest, folder: Path, ours: Manifest, stage: str, tables: bool = True
) -> dict[str, Any]:
    """Copy a stage's files and notes into a folder and its manifest, and return its entry."""
    entry = ours["stages"][stage] = deepcopy(theirs["stages"][stage])
    entry["files"] = {f: h for f, h in entry["files"].items() if tables or not f.endswith(".csv")}
    # A router holds a threshold that was certified under the other run's tolerance.
    same = theirs["settings"]["tolerance"] == ours["settings"]["tolerance"]
    holding = [name for name in entry["products"] if same or not name.startswith("router")]
    entry["products"] = [name for name in holding if (source / name).is_dir()]
    products = tuple(f"{name}/" for name in entry["products"])
    entry["product_files"] = {
        file: digest for file, digest in entry["product_files"].items() if file.startswith(products)
    }
    changing.copy_in(source, folder, entry["files"] | entry["product_files"])
    for section in ("models", "data"):
        ours[section] |= {k: v for k, v in theirs[section].items() if v["notebook"] == stage}
    ours |= {key: ours.get(key, theirs.get(key)) for key in ("hardware", "packages", "commit")}
    return entry


def origin(theirs: Manifest, stage: str) -> dict[str, Any]:
    """Who took a stage's measurements, and under which of the settings that can change since."""
    entry = theirs["stages"][stage]
    first_hand = {
        "study": theirs["settings"]["study"],
        **{key: theirs.get(key) for key in ("commit", "hardware", "packages")},
        "settings": {name: theirs["settings"][name] for name in ANALYSIS},
        "key": content_hash(entry["identity"]),
    }
    return entry.get("borrowed", first_hand)
