"""A study's notebooks in running order, what each one reads, and which of them apply."""

from typing import Any

from jouleroute.files import content_hash
from jouleroute.study.settings import Settings

NOTEBOOKS = {
    "01": "01_features.ipynb",
    "01b": "01b_training.ipynb",
    "02": "02_heads.ipynb",
    "03": "03_energy.ipynb",
    "04": "04_stats.ipynb",
    "05": "05_banking77.ipynb",
    "06a": "06a_gates.ipynb",
    "06": "06_frontier.ipynb",
    "06b": "06b_deploy.ipynb",
    "07": "07_suite.ipynb",
}
NEEDS = {
    "01b": ["01"],
    "02": ["01"],
    "03": ["02"],
    "04": ["02"],
    "06a": ["02", "03"],
    "06": ["02", "03"],
    "06b": ["06"],
    "bench": ["02"],
}
ALSO_READS = {"04": ["03"], "06": ["06a"], "bench": ["05", "06"]}


def applicable(settings: Settings) -> list[str]:
    whole = not settings.curve_only
    optional = {"01b": settings.train, "05": whole and settings.intents}
    own = settings.own_data
    optional |= {"06a": whole and not own, "06": whole, "06b": whole and own}
    optional["07"] = False  # the suite is made of other runs, and is no part of one
    return [stage for stage in NOTEBOOKS if optional.get(stage, True)]


def needs(stage: str, settings: Settings) -> list[str]:
    """The stages that must be done first."""
    return ["01b"] if stage == "02" and settings.train else NEEDS.get(stage, [])


def reads(stage: str, settings: Settings) -> list[str]:
    """The stages whose change makes this one stale."""
    return needs(stage, settings) + ALSO_READS.get(stage, [])


def identity(entry: dict[str, Any]) -> str:
    """What later stages record of a stage's entry in the manifest, to notice when it changes."""
    return content_hash([entry[key] for key in ("settings", "inputs", "files")])
