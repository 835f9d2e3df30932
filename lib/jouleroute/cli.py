"""The `jouleroute` command."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

from jouleroute.errors import JouleRouteError

# Each is a module of `commands` with `add_arguments`, and a function of the command's name.
COMMANDS = (
    *("run", "preview", "report", "verify", "compare"),
    *("route", "export", "audit", "bench", "joules", "doctor"),
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    # Ending by exception lets a run stop its kernel and its sampler.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning_once, set())
            return arguments.action(arguments) or 0
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (JouleRouteError, OSError) as error:
        print(f"jouleroute: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jouleroute: interrupted", file=sys.stderr)
        return 130
    return 0


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="jouleroute", description="Measure what early exit saves a transformer classifier."
    )
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"jouleroute.commands.{name}")
        action = getattr(module, name)
        command = commands.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(action=action)
        module.add_arguments(command.add_argument)
    return top


def _show_warning_once(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    # The "once" filter forgets what it has shown whenever a library changes the filters.
    if str(message) not in shown:
        shown.add(str(message))
        print(f"jouleroute: warning: {message}", file=sys.stderr)
