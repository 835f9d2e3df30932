"""A router that was exported outlasts the run that made it."""

import pytest

import tiny
from jouleroute import Router
from jouleroute.cli import main
from routers import TEXTS


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_an_export_is_audited_after_its_run_is_repeated_on_a_changed_file(tmp_path, no_kernels):
    run, served = tmp_path / "run", tmp_path / "served"
    data, model = tmp_path / "tickets.csv", tiny.save(tmp_path / "model", "bert")

    def study(*more):
        assert main(["run", "--only", "01,02", "--no-report", *map(str, more)]) == 0

    tiny.write_csv(data, tiny.tickets(300))
    study("--out", run, "--data", data, "--model", model, "--tolerance", 0.2)
    before = contents(run / "router")
    for _ in range(2):
        assert main(["export", str(run / "router"), str(served), "--precision", "int8"]) == 0
    expected = Router.load(served).audit(TEXTS)
    assert expected.against == "full depth in float32"
    assert main(["verify", str(run)]) == 0
    study("--from", run, "--out", tmp_path / "branch", "--tolerance", 0.3)

    tiny.write_csv(data, tiny.tickets(400, (*tiny.TOPICS, "other")))
    study("--out", run)
    assert len(Router.load(run / "router").classes) == 4
    assert main(["verify", str(run)]) == 0
    (kept,) = (run / "exported").iterdir()
    assert contents(kept) == before
    assert Router.load(served).audit(TEXTS) == expected


@pytest.mark.parametrize("fault", [None, "unwritable", "no run"])
def test_the_whole_folder_is_copied_where_it_can_be(heads_run, tmp_path, fault):
    source = heads_run / "router"
    (source / "notes").mkdir()
    (source / "notes" / "why.txt").write_text("a subfolder")
    if fault == "unwritable":
        (heads_run / "exported").touch()  # permissions would not stop root
    elif fault == "no run":
        (heads_run / "manifest.json").write_text('{"name": "a web app"}')
    exported = Router.load(source).export(tmp_path / "served")
    back = (tmp_path / "served" / exported.engine.export.router).resolve()
    assert contents(back) == contents(source)
    assert back.parent == (heads_run if fault else heads_run / "exported")
