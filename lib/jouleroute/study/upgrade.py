"""Bring what an older release stored up to date as it is read. No stored file is changed."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jouleroute.files import files_in
from jouleroute.study import upgrade_contenders
from jouleroute.study.settings import Settings

if TYPE_CHECKING:
    from jouleroute.study.run import Run


def manifest(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the manifest of the run in `folder`, with all that today's format holds."""
    if content["format"] == 1:
        _list_unhashed(content, folder)
    for entry in content["stages"].values():
        # A killed notebook used to leave its files in the run, before it had listed its products'.
        for name in [] if entry["identity"] else entry["products"]:
            entry["product_files"] |= {f"{name}/{file}": None for file in files_in(folder / name)}
    stored, task = content["settings"], content["data"].get("task")
    if "released_split" not in stored and (settings := Settings(**stored)).task == "own" and task:
        # Version 0.1 split a user's data by another rule, and its runs keep the rows that they had.
        kept = {"hashes": task["hashes"], "shares": settings.shares, "seed": settings.split_seed}
        stored["released_split"] = kept | {"models": settings.models()}
    return content


def facts(run: "Run", name: str, content: Any) -> Any:
    """Return the facts stored under `name`, in today's format."""
    return upgrade_contenders.facts(run, name, content)


def measurement(run: "Run", name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Return the measurement stored under `name`, in today's format."""
    return upgrade_contenders.measurement(run, name, content)


def superseded(run: "Run") -> set[str]:
    """Return the names of the stored tables that today's code would make differently."""
    return upgrade_contenders.superseded(run)


def _list_unhashed(content: dict[str, Any], folder: Path) -> None:
    """Format 1 did not list a router's files or the report's, so they are known by name."""
    report = ("index.html", "index.pdf")
    content["report"] = {name: None for name in report if (folder / name).exists()}
    for entry in content["stages"].values():
        entry["product_files"] = {
            path.relative_to(folder).as_posix(): None
            for name in entry["products"]
            for pattern in ("router.json", "heads.safetensors", "adapter/*")
            for path in (folder / name).glob(pattern)
        }
