"""Start from what another run leaves valid: for `--from`, `--evidence`, and running again."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from jouleroute.files import content_hash, copy_file
from jouleroute.study import manifest as manifests
from jouleroute.study.folder import commit, executed_copies, files_under, require_intact
from jouleroute.study.manifest import Manifest
from jouleroute.study.settings import ANALYSIS, Settings
from jouleroute.study.stages import identity, reads

_CERTIFIED = ("router", "deploy")  # how the names of such products begin


def take_valid(draft: Path, ours: Manifest, source: Path) -> None:
    """Give a draft each stage of `source` that it lacks and that holds under its settings.

    It gets every log too, since a measurement may serve again.
    """
    settings, theirs = Settings(**ours["settings"]), manifests.stored(source) or manifests.empty()
    manifests.drop_stale(ours)
    lacking = sorted(theirs["stages"].keys() - ours["stages"].keys())
    for stage in lacking:
        manifests.copy_stage(ours, theirs, stage)
    taken = [stage for stage in lacking if manifests.done(ours, settings, stage)]
    manifests.drop_stale(ours)
    files = {f: h for stage in taken for f, h in manifests.files_of(ours["stages"][stage]).items()}
    names = [*files, *executed_copies(source, taken), *files_under(source, "logs")]
    if source == draft.parent:
        commit(draft, ours, source, names)
    else:  # two runs must not share a file, or editing one would alter the other
        require_intact(source, files)
        commit(draft, ours, source, names, copy_file)


def take_evidence(draft: Path, ours: Manifest, source: Path, stage: str, tables: bool) -> None:
    """Give a draft a stage's measurements: finished with its `tables`, or else to be read again."""
    settings, theirs = Settings(**ours["settings"]), manifests.read(source)
    entry = manifests.copy_stage(ours, theirs, stage)
    entry["files"] = {f: h for f, h in entry["files"].items() if tables or not f.endswith(".csv")}
    # A router holds a threshold that was certified under the other run's promise.
    same = Settings(**theirs["settings"]).promise(True) == settings.promise(True)
    holding = [name for name in entry["products"] if same or not name.startswith(_CERTIFIED)]
    entry["products"] = [name for name in holding if (source / name).is_dir()]
    products = tuple(f"{name}/" for name in entry["products"])
    entry["product_files"] = {
        file: digest for file, digest in entry["product_files"].items() if file.startswith(products)
    }
    entry |= {"settings": settings.of(stage), "inputs": manifests.inputs(ours, settings, stage)}
    entry |= {"context": None, "borrowed": _origin(theirs, stage)}
    entry["identity"] = identity(entry) if tables else None
    require_intact(source, files := manifests.files_of(entry))
    commit(draft, ours, source, files, copy_file)


def take_unchanged_evidence(draft: Path, ours: Manifest, source: Path, stage: str) -> None:
    """Give a draft the stages that `stage` reads, as far as no changed setting reaches them."""
    theirs = manifests.read(source)
    settings, measured = Settings(**ours["settings"]), Settings(**theirs["settings"])

    def take(stages: Collection[str]) -> bool:
        """Whether all of these are unchanged."""
        unchanged = True
        for one in (one for one in stages if manifests.done(theirs, measured, one)):
            if not (take(reads(one, settings)) and settings.of(one) == measured.of(one)):
                unchanged = False
            elif not manifests.done(ours, settings, one):
                take_evidence(draft, ours, source, one, tables=True)
        return unchanged

    for held, entry in list(ours["stages"].items()):
        if held not in theirs["stages"] or entry.get("borrowed") != _origin(theirs, held):
            manifests.remove_stage(ours, held)  # it came from other evidence
    take(reads(stage, settings))


def _origin(theirs: Manifest, stage: str) -> dict[str, Any]:
    """Who took a stage's measurements, and under which of the settings that can change since."""
    entry = theirs["stages"][stage]
    first_hand = {
        "study": theirs["settings"]["study"],
        **{key: theirs.get(key) for key in ("commit", "hardware", "packages")},
        "settings": {name: theirs["settings"].get(name) for name in ANALYSIS},
        "key": content_hash(entry["identity"]),
    }
    return entry.get("borrowed", first_hand)
