"""The commands in the README and in the published report run as they are copied."""

from pathlib import Path

import pytest

import tiny
import typed
from jouleroute import Run
from jouleroute.files import BUNDLED
from jouleroute.report import commands
from jouleroute.report.commands import Commands
from jouleroute.study.tidy import difference
from jouleroute.tables import UpToDateRun
from jouleroute.tables.verify import hashed_only
from notebooks import composed

REPORT = BUNDLED / "report/published"
QUICK = "-p seeds [0] -p captures 1 -p window_seconds 0.01 -p meter none"


@pytest.fixture
def checkout(tmp_path, monkeypatch, no_kernels):
    (tmp_path / "data").symlink_to(BUNDLED / "data")
    (tmp_path / "run").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "BUNDLED", tmp_path)
    return tmp_path


def test_the_readme_and_the_report_take_a_file_from_a_run_to_its_answers(checkout, capsys):
    """Only the model is swapped for a tiny one. The run's own report then says what to type."""
    model, seen = tiny.save(checkout / "model", "bert", depth=2), []

    def shorter(arguments):
        if arguments == ["run"] or arguments in seen:
            return None
        seen.append(arguments)
        quick = ["--model", model, "--no-report", *QUICK.split()]
        return arguments + quick * (arguments[0] == "run")

    trying = typed.printed_in(REPORT / "index.html")[:4]
    assert "--data" in trying[-1] and typed.run_all(trying, shorter) == 2
    assert typed.run_all(typed.printed_in(BUNDLED / "README.md"), shorter) == 1
    assert Path("answers.csv").exists() and Path("runs/intents/deploy/model.onnx").exists()

    run = Run("runs/intents")
    Path("own.md").write_text(composed(run))
    lines = typed.printed_in(Path("own.md"))
    assert "jouleroute verify runs/intents" in lines
    only = {"run": ["--only", "01,02", "--no-report"]}
    lines = [line for line in lines if "split_seed" not in line and "compare" not in line]
    assert typed.run_all(lines, lambda words: words + only.get(words[0], [])) >= 2


def test_the_published_report_recomputes_its_own_tables(checkout, tiny_study, monkeypatch):
    """The study that takes an hour is swapped for a tiny one's first notebooks."""
    monkeypatch.delenv("JOULEROUTE_DATA", raising=False)

    def shorter(arguments):
        if arguments[0] == "bench" or arguments == ["run", "suite"]:
            return None  # test_bench.py and test_suite.py run these
        if arguments[:2] == ["run", "portable"]:
            arguments = ["run", tiny_study, *arguments[2:], "--only", "01,02"]
        return arguments + ["--no-report"] * (arguments[0] == "run")

    assert typed.run_all(typed.printed_in(REPORT / "index.html")[4:], shorter) == 5
    beside_cells = sorted(set(typed.printed_in(REPORT / "notebooks.html")))
    assert len(beside_cells) == 9
    assert (
        typed.run_all(beside_cells, lambda words: words * ("04" in words or "suite" in words)) == 2
    )
    for stored, again in (("published", "published-again"), ("suite", "suite-evidence")):
        tables = {path.stem for path in Path("data", stored).glob("results/*.csv")}
        for name in tables - set(hashed_only(Run(f"data/{stored}"))):
            first, second = Path("data", stored), Path("runs", again)
            if name in ("duels", "rivals"):  # an old rule's marks are dropped as these are read
                assert not difference(UpToDateRun(first).table(name), Run(second).table(name))
            else:
                file = f"results/{name}.csv"
                assert (first / file).read_bytes() == (second / file).read_bytes(), name


def test_a_run_outside_the_checkout_is_reached_from_its_own_folder(tmp_path):
    typed_there = Commands.of(tmp_path / "my run" / ".draft")
    assert typed_there.recompute() == "jouleroute run --evidence . --out '../my run-again'"
    assert not typed_there.setup
