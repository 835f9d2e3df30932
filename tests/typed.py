"""Type the commands that a page prints, as its reader would, but in this process."""

import html
import io
import re
import shlex
from unittest import mock

from jouleroute.cli import main, parser
from jouleroute.files import BUNDLED


def printed_in(page):
    """The lines of every shell block in a Markdown or HTML page."""
    text = page.read_text()
    blocks = re.findall(r"(?s)```sh\n(.*?)```", text) if page.suffix == ".md" else []
    marked_up = re.findall(r'(?s)<pre\s+class="sourceCode sh[^"]*">(.*?)</pre>', text)
    blocks += [html.unescape(re.sub("<[^>]*>", "", block)) for block in marked_up]
    joined = "\n".join(blocks).replace("\\\n", " ")
    return [line for line in joined.splitlines() if line.strip()]


def run_all(lines, shorter=lambda arguments: arguments, active=False):
    """Run each line, after `shorter` has had its say. If that gives None, the line is only parsed.

    Returns how many ran. `jouleroute` exists only once the environment is installed and `active`.
    """
    installed, ran = active, 0
    for line in lines:
        words, typed = shlex.split(line, comments=True), ""
        if words[0] == "echo":
            _, typed, pipe, *words = words
            assert pipe == "|"
        if words == [".", ".venv/bin/activate"]:
            assert installed, f"{line} comes before anything has made .venv"
            active = True
            continue
        if words[0] == "./run":
            installed = True
            if words[1:] and f"\n  {words[1]})" in (BUNDLED / "run").read_text():
                continue  # the script's own cases are run in test_setup.py
            words = ["jouleroute", "run", *words[1:]]
        else:
            assert active and words[0] == "jouleroute", f"{line} would not be found"
        parser().parse_args(words[1:])
        if arguments := shorter(words[1:]):
            with mock.patch(
                "sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed.encode())))
            ):
                assert main(arguments) == 0, line
            ran += 1
    return ran
