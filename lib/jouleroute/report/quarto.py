"""Find Quarto, or install it: PATH first, then conda-forge, then PyPI."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

from jouleroute.errors import JouleRouteError
from jouleroute.files import cache_folder

VERSION = "1.9.38"
ADVICE = (
    "Install Quarto from https://quarto.org/docs/get-started/, or install micromamba or conda, "
    "then render with `jouleroute report RUN`."
)
Command = tuple[str, dict[str, str]]  # the program, and the environment that it needs


def find() -> Command | None:
    """A Quarto that is already here and works."""
    prefix = _conda_prefix()
    # Outside an activated environment, conda-forge's build has to be told where its tools are.
    tools = {"DENO": "deno", "PANDOC": "pandoc", "TYPST": "typst", "ESBUILD": "esbuild"}
    conda = {f"QUARTO_{name}": str(prefix / "bin" / tool) for name, tool in tools.items()}
    conda["QUARTO_DART_SASS"] = str(prefix / "bin" / "sass")
    conda["QUARTO_SHARE_PATH"] = str(prefix / "share" / "quarto")
    candidates: list[tuple[str | None, dict[str, str]]] = [
        (shutil.which("quarto"), {}),
        (shutil.which("quarto", path=prefix / "bin"), conda),
        (shutil.which("quarto", path=Path(sys.executable).parent), {}),
    ]
    for program, variables in candidates:
        if program and version(found := (program, {**os.environ, **variables})):
            return found
    return None


def version(command: Command) -> str | None:
    program, environment = command
    result = subprocess.run([program, "--version"], env=environment, capture_output=True, text=True)
    return result.stdout.strip() if result.returncode == 0 else None


def command() -> Command:
    """A working Quarto, installed now if need be."""
    found = find()
    if found is None:
        failures = _install()
        if (found := find()) is None:
            raise JouleRouteError(f"Quarto is not installed, and {failures}")
    return found


@cache  # one attempt in a process
def _install() -> str:
    prefix, failures = _conda_prefix(), {}
    create = ["create", "-y", "-q", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
    managers = [path for name in ("micromamba", "mamba", "conda") if (path := shutil.which(name))]
    routes = {"conda-forge": [managers[0], *create, f"quarto={VERSION}"]} if managers else {}
    routes["PyPI"] = [sys.executable, "-m", "pip", "install", "-q", f"quarto-cli=={VERSION}"]
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        for source, install in routes.items():
            if find():
                break
            print(f"Getting Quarto from {source}.", file=sys.stderr, flush=True)
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted attempt left
            failures[source] = _attempt(install)
    causes = "".join(f"\n{source}: {cause}" for source, cause in failures.items())
    return f"getting it from {' and from '.join(failures)} failed. {ADVICE}{causes}"


def _attempt(install: list[str]) -> str:
    """Run an installer, and return what to say if no working Quarto comes of it."""
    result = subprocess.run(
        install, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace"
    )
    if result.returncode == 0:
        return "it was installed, but `quarto --version` fails."
    said = [line.strip() for line in (result.stderr or result.stdout).splitlines() if line.strip()]
    # pip ends with boilerplate; the cause is the exception that the build raised.
    raised = [line for line in said if re.match(r"[\w.]+Error: ", line)]
    return " ".join(raised[-2:] or said[-4:]) or f"exit status {result.returncode}."


def _conda_prefix() -> Path:
    return cache_folder().resolve() / f"quarto-{VERSION}"
