"""The commands that a report prints. They run as copied, and hold no path of the machine."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from jouleroute.files import BUNDLED
from jouleroute.study.folder import without_drafts


@dataclass(frozen=True)
class Commands:
    """They are typed at the top of the checkout that holds the run, or else in the run's folder."""

    folder: Path  # the run, from there
    name: str

    @classmethod
    def of(cls, run: Path) -> "Commands":
        run = Path(without_drafts(str(run.resolve())))
        inside = (BUNDLED / "run").is_file() and run.is_relative_to(BUNDLED.resolve())
        return cls(run.relative_to(BUNDLED.resolve()) if inside else Path(), run.name)

    @property
    def in_checkout(self) -> bool:
        return self.folder != Path()

    @property
    def where(self) -> str:
        if self.in_checkout:
            return "in the project's top folder"
        return "in this report's folder, with JouleRoute's environment active"

    @property
    def setup(self) -> list[str]:
        return ["./run install", ". .venv/bin/activate"] * self.in_checkout

    def path(self, inside: str = "") -> str:
        return shlex.quote(str(self.folder / inside))

    def link(self, words: str, file: str) -> str:
        """In Markdown, a file of the project. Only a report inside a checkout can link to it."""
        if not self.in_checkout:
            return f"{words} (`{file}`)"
        return f"[{words}]({'../' * len(self.folder.parts)}{file})"

    def beside(self, purpose: str) -> str:
        """A folder for a new run."""
        return shlex.quote(f"{'runs' if self.in_checkout else '..'}/{self.name}-{purpose}")

    def recompute(self, stage: str | None = None) -> str:
        """One line that executes a notebook again on the evidence, or all of them."""
        run = "./run" if self.in_checkout else "jouleroute run"
        if stage == "07":
            return "./run suite --evidence data/suite"
        only = f" --only {stage} --no-report" if stage and stage != "08" else ""
        return f"{run} --evidence {self.path()} --out {self.beside('again')}{only}"
