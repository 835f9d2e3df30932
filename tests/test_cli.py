"""The command's exit statuses when its output cannot be written."""

import os
import subprocess
import sys

import pytest

# `audit` with a router that refutes its certificate, or that fails in a way that nobody foresaw.
AUDIT = """
import dataclasses, sys, types
from jouleroute import cli

Result = dataclasses.make_dataclass("Result", ["holds"])
router = types.SimpleNamespace(pairs=None, columns=None, audit=lambda *_, **__: {result})
cli._load_router = lambda arguments: router
sys.modules["jouleroute.routing.router"] = types.SimpleNamespace(Router=None)
sys.exit(cli.main(["audit", "router", "-"]))
"""


def audit(result="Result(False)", **streams):
    command = [sys.executable, "-c", AUDIT.format(result=result)]
    buffered = {**os.environ, "PYTHONUNBUFFERED": ""}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(command, input="a text\n", text=True, env=buffered, **streams)


def test_only_a_refuted_certificate_makes_audit_exit_with_1():
    refuted, crashed = audit(), audit("1 / 0")
    assert (refuted.returncode, refuted.stdout) == (1, '{"holds": false}\n')
    assert crashed.returncode == 2 and "ZeroDivisionError" in crashed.stderr


@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
def test_an_audit_that_cannot_write_its_verdict_exits_with_2(tmp_path, streams):
    (tmp_path / "out").touch()
    with (tmp_path / "out").open() as unwritable:  # as a full disk is, and a Mac has no /dev/full
        assert audit(**dict.fromkeys(streams, unwritable)).returncode == 2


def test_an_audit_whose_reader_has_gone_does_not_pass():
    out, into = os.pipe()
    os.close(out)
    with open(into, "w") as pipe:
        result = audit(stdout=pipe)
    assert result.returncode == 2 and "Broken pipe" in result.stderr
