"""Find Quarto, or install it: PATH first, then conda-forge, then PyPI."""

import os
import re
import shutil
import ssl
import subprocess
import sys
from functools import cache
from pathlib import Path

import certifi
from filelock import FileLock

from jouleroute.errors import JouleRouteError
from jouleroute.files import cache_folder

VERSION = "1.9.38"
OLDEST = "1.9.37"  # Up to 1.8, a PDF with a callout has to download a Typst package.
ADVICE = (
    "Install Quarto from https://quarto.org/docs/get-started/, or install micromamba or conda, "
    "then render with `jouleroute report RUN`."
)
CERTIFICATES = (
    "Python could not check the server's certificate. With python.org's Python on a Mac, run "
    "`Install Certificates.command` in its folder under Applications. Behind a proxy, set "
    "SSL_CERT_FILE to the proxy's certificate."
)
Command = tuple[str, dict[str, str]]  # the program, and the environment that it needs


def find() -> Command | None:
    """A Quarto that is already here, works and is new enough."""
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
        if program and _suits(found := (program, {**os.environ, **variables})):
            return found
    return None


def version(command: Command) -> str | None:
    program, environment = command
    try:
        return subprocess.check_output(
            [program, "--version"], env=environment, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def lack() -> str:
    """Why `find` found none, as the start of a sentence."""
    if (program := shutil.which("quarto")) and (old := version((program, dict(os.environ)))):
        return f"The Quarto on PATH is {old}, but the PDF needs {OLDEST} or newer"
    return "No working Quarto is installed"


def _suits(command: Command) -> bool:
    found, oldest = (re.findall(r"\d+", one or "") for one in (version(command), OLDEST))
    return list(map(int, found)) >= list(map(int, oldest))


def command() -> Command:
    """A working Quarto, installed now if need be."""
    found = find()
    if found is None:
        failures = _install()
        if (found := find()) is None:
            raise JouleRouteError(f"{lack()}, and {failures}")
    return found


@cache  # one attempt in a process
def _install() -> str:
    prefix, failures = _conda_prefix(), dict[str, str]()
    create = ["create", "-y", "-q", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
    managers = [path for name in ("micromamba", "mamba", "conda") if (path := shutil.which(name))]
    routes = {"conda-forge": [managers[0], *create, f"quarto={VERSION}"]} if managers else {}
    routes["PyPI"] = [sys.executable, "-m", "pip", "install", "-q", f"quarto-cli=={VERSION}"]
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        for source, install in routes.items():
            if find():
                break
            why = f"That failed ({[*failures.values()][-1]})" if failures else lack()
            print(f"{why}. Getting Quarto from {source}.", file=sys.stderr, flush=True)
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted attempt left
            failures[source] = _attempt(install)
    causes = "".join(f"\n{source}: {cause}" for source, cause in failures.items())
    return f"getting it from {' and from '.join(failures)} failed. {ADVICE}{causes}"


def _attempt(install: list[str]) -> str:
    """Run an installer, and return what to say if no working Quarto comes of it."""
    environment, trusted = dict(os.environ), ssl.get_default_verify_paths()
    if not (trusted.cafile or trusted.capath):
        # python.org's Mac Python has no certificates, and PyPI's package downloads with urllib.
        environment["SSL_CERT_FILE"] = certifi.where()
    try:
        result = subprocess.run(
            install,
            env=environment,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return str(error)
    if result.returncode == 0:
        return "it was installed, but `quarto --version` fails."
    output = f"{result.stdout}\n{result.stderr}"
    if "CERTIFICATE_VERIFY_FAILED" in output:
        return CERTIFICATES
    said = [line.strip() for line in output.splitlines() if line.strip()]
    # pip ends with boilerplate. The build prints a failed download, and then raises another error.
    download = [line for line in said if line.startswith("Error downloading")]
    raised = [line for line in said if re.match(r"[\w.]+Error: ", line)]
    return " ".join(download or raised[-2:] or said[-4:]) or f"exit status {result.returncode}."


def _conda_prefix() -> Path:
    return cache_folder().resolve() / f"quarto-{VERSION}"
