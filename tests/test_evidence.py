"""Notebooks and reports from stored measurements, and runs side by side."""

import socket

import pytest

from jouleroute import JouleRouteError, Run, run_study
from jouleroute.backbones import sources
from jouleroute.cli import main
from jouleroute.files import BUNDLED
from jouleroute.report import findings
from jouleroute.study import inputs
from jouleroute.tables import UpToDateRun
from jouleroute.tables.verify import verify
from notebooks import composed, execute
from stored import FIRST

PUBLISHED = BUNDLED / "data" / "published"


@pytest.fixture
def nothing_to_measure(monkeypatch):
    monkeypatch.delattr(sources, "inspect")
    monkeypatch.delattr(inputs, "_own_task")
    monkeypatch.delenv("JOULEROUTE_DATA", raising=False)
    monkeypatch.delattr(socket, "getaddrinfo")


def tables_in(folder):
    return {
        path.name: path.read_bytes()
        for path in folder.glob("results/*.csv")
        if path.stem != "live_costs"
    }


def test_the_first_published_run_renders_with_the_same_tables_and_says_whose_they_are(
    tmp_path, needs_quarto, nothing_to_measure, no_kernels
):
    run = run_study(evidence=FIRST / "published", out=tmp_path / "run")
    first = tables_in(FIRST / "published")
    del first["frontier_winner.csv"], first["frontier_points.csv"], first["intervals.csv"]
    assert first.items() <= tables_in(run.folder).items()
    # What those two held of the winner and of the live timings is now in `rivals`.
    then = Run(FIRST / "published").table("frontier_points").query("cost_from == 'live'")
    for column in ("accuracy", "seconds"):
        assert sorted(run.table("rivals")[column]) == pytest.approx(sorted(then[column]))
    page = " ".join((run.folder / "index.html").read_text().split())
    assert "The measurements are those of the run" in page and "Xeon" in page
    found = findings.of(run)
    # The first report called both of these a finding; its evidence bears neither.
    assert found["winner_loses"].verdict == "cannot tell"
    assert str(found["fastest_beats_usual"].figure) == "1.08× [0.87,\xa01.35]"
    assert found["best_more_accurate_than_rival"].verdict == "cannot tell"
    assert (found["guard_passes"].verdict, found["saves_energy"]) == ("no", None)


def test_the_command_hands_its_evidence_to_real_kernels(tmp_path, monkeypatch):
    monkeypatch.delenv("JOULEROUTE_DATA", raising=False)
    out = tmp_path / "run"
    command = ["run", "--evidence", str(PUBLISHED), "--out", str(out), "--only", "01,02"]
    assert main([*command, "--no-report"]) == 0
    assert "certified.csv" in tables_in(out)
    assert tables_in(out).items() <= tables_in(PUBLISHED).items()


@pytest.mark.parametrize("stages", ["", "04", "03 06"])
def test_a_report_is_composed_of_whichever_notebooks_have_run(stages, tmp_path, nothing_to_measure):
    for stage in ("01", "02", *stages.split()):
        execute(stage, evidence=FIRST / "published", run_dir=tmp_path)
    page = " ".join(composed(Run(tmp_path)).split())
    assert "a text runs 7.3 of the 12 layers" in page
    # Notebook 04 reads the timings of 03, and so brings them from the evidence.
    assert ("A skipped layer is not a saving" in page) == bool(stages)


def test_under_lab_any_notebook_opens_on_the_evidence(
    heads_run, tmp_path, monkeypatch, nothing_to_measure
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JOULEROUTE_EVIDENCE", str(FIRST / "published"))
    variables = execute("04")
    assert (
        variables["run"]
        .table("intervals")
        .equals(UpToDateRun(FIRST / "published").table("intervals"))
    )


def test_a_tolerance_can_change_and_compare_shows_what_followed(
    heads_run, tmp_path, capsys, nothing_to_measure
):
    execute("02", evidence=heads_run, run_dir=tmp_path / "strict", tolerance=0.03)
    runs = Run(heads_run), Run(tmp_path / "strict")
    loose, strict = (run.table("certified").layers.mean() for run in runs)
    assert strict > loose and not (tmp_path / "strict/router").exists()
    verify(tmp_path / "strict")
    capsys.readouterr()
    assert main(["compare", *(str(run.folder) for run in runs)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [["tolerance", "0.2", "0.03"], []]
    assert ["Mean", "layers", f"{loose:.2f}", f"{strict:.2f}"] in lines


@pytest.mark.parametrize(
    "change", [{"seeds": [9]}, {"captures": 9}, {"pooling": "mean"}, {"train": True}]
)
def test_a_setting_that_needs_a_measurement_is_refused_by_name(change, tmp_path):
    with pytest.raises(JouleRouteError, match=f"Changing {next(iter(change))} needs a new"):
        run_study(evidence=FIRST / "published", out=tmp_path / "run", **change)
    assert not (tmp_path / "run").exists()
