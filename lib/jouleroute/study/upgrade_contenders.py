"""Bring what older runs recorded about their contenders up to date, as it is read."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jouleroute.study.run import Run


def facts(run: "Run", name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Return the facts stored under `name`, in today's format."""
    return content


def measurement(run: "Run", name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Return the measurement stored under `name`, in today's format."""
    return content


def superseded(run: "Run") -> set[str]:
    """Return the names of the stored tables that today's code would make differently."""
    return set()
