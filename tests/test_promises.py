"""What a release stored still opens."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from jouleroute import JouleRouteError, Router, Run, tables
from jouleroute.cli import main
from jouleroute.report import advice, rendering
from jouleroute.study import upgrade
from jouleroute.tables.verify import hashed_only, verify
from notebooks import composed, traced
from stored import STORED

TEXTS = (STORED / "texts.txt").read_text().splitlines()


@pytest.mark.parametrize(("version", "checked"), [("v1", (62, 22)), ("v2", (115, 32))])
def test_a_published_run_verifies(version, checked):
    assert verify(STORED / version / "published") == checked


def test_a_stored_rival_is_no_longer_advised_nor_audited_against_itself(tmp_path):
    folder = shutil.copytree(STORED / "v2/trained-run", tmp_path / "run")
    assert Run(folder).table("rivals").query("recommended").key.item() == "tfidf"
    page = " ".join(composed(Run(folder)).split())
    assert "This run made no deploy folder, so it describes" in page
    assert "router-recommended" not in advice.closing_words(Run(folder))
    verify(folder)
    stored = json.loads((folder / "router/router.json").read_text())
    stored["model"]["name"] = str(STORED / "model")  # the backbone has moved
    (folder / "router/router.json").write_text(json.dumps(stored))
    rival, router = (Router.load(folder / name) for name in ("router-recommended", "router"))
    texts = [*TEXTS, "hotel refund", "actor flight fee", "plot room", "beach invoice scene"]
    differed = sum(a.label != b.label for a, b in zip(rival(texts), router(texts, 0)))
    assert rival.audit(texts).differed == differed > 0


@pytest.mark.parametrize(("version", "manifest"), [("v1", 1), ("v2", 2), ("v3", 2), ("v4", 2)])
def test_a_stored_run_verifies_renders_and_routes_as_it_did(
    version, manifest, tmp_path, needs_quarto, capsys, no_kernels
):
    folder = shutil.copytree(STORED / version / "run", tmp_path / "run")
    assert Run(folder).manifest["format"] == manifest
    verify(folder)
    # Quarto is slow, and sees only what is composed, so it gets the oldest run alone.
    oldest = version == "v1"
    page = rendering.render(folder).read_text() if oldest else traced(Run(folder), tmp_path)[0]
    described = Run(folder).table("deploy" if version == "v4" else "certified")
    assert f"{described.accuracy[0]:.1%}" in page
    verify(folder)
    capsys.readouterr()
    main(
        [
            "route",
            str(folder / "router"),
            str(STORED / "texts.txt"),
            "--model",
            str(STORED / "model"),
        ]
    )
    now = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert now == decisions_of(version)


@pytest.mark.parametrize(
    ("version", "folder", "name"),
    [("v2", "export", "decisions"), ("v4", "run/deploy", "deployed")],
)
def test_a_stored_export_routes_as_it_did(version, folder, name):
    now = [decision._asdict() for decision in Router.load(STORED / version / folder)(TEXTS)]
    assert now == decisions_of(version, name)


def test_a_stored_export_in_calibrated_int8_keeps_its_answers_and_its_promise():
    served = Router.load(STORED / "v4/export")
    then = [(line["label"], line["layer"]) for line in decisions_of("v4", "exported")]
    assert [one[:2] for one in served(TEXTS)] == then
    assert served.guarantee.summary(served.gate, "int8-calibrated")["max_loss"] == 0.03


def test_a_stored_export_still_abstains():
    *now, unknown = Router.load(STORED / "v3/export")([*TEXTS, ""])
    assert [one.label for one in now] == [
        line["label"] for line in decisions_of("v3", "abstaining")
    ]
    assert unknown.label is None


def test_a_stored_rival_keeps_its_certificate_and_its_reference():
    rival = Router.load(STORED / "v3/run/router-recommended", model=str(STORED / "model"))
    assert {decision.layer for decision in rival(TEXTS)} == {0}
    assert rival.audit(TEXTS).verdict == "holds"


def decisions_of(version, name="decisions"):
    lines = map(json.loads, (STORED / version / f"{name}.jsonl").read_text().splitlines())
    return [line | {"confidence": pytest.approx(line["confidence"], abs=1e-4)} for line in lines]


@pytest.mark.parametrize(("version", "joules"), [("v1", 40), ("v2", 400)])
def test_a_stored_counter_log_gives_its_joules(version, joules, capsys):
    main(["joules", str(STORED / version / "counters.log")])
    assert np.isclose(json.loads(capsys.readouterr().out)["joules"], joules)


def test_a_table_that_is_no_longer_made_is_read_and_checked_by_its_hash(tmp_path, monkeypatch):
    folder, made = shutil.copytree(STORED / "v1/run", tmp_path / "run"), tables.by_name()
    files, recomputed = verify(folder)
    del made["curve"]
    monkeypatch.setattr(tables, "by_name", lambda: made)
    assert verify(folder) == (files, recomputed - 1) and "curve" in hashed_only(Run(folder))
    assert len(tables.UpToDateRun(folder).table("curve"))
    (folder / "results/curve.csv").write_text("seed\n0\n")
    with pytest.raises(JouleRouteError, match="curve.csv was altered"):
        verify(folder)


def test_a_table_that_a_run_lacks_or_holds_in_an_older_form_is_computed(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / "v1/run", tmp_path / "run")
    run = tables.UpToDateRun(folder)
    expected = {name: run.table(name) for name in ("curve", "exit_shares")}
    del run.manifest["stages"]["02"]["files"]["results/exit_shares.csv"]
    (folder / "results/exit_shares.csv").unlink()
    (folder / "results/curve.csv").write_text("older\n0\n")
    monkeypatch.setattr(upgrade, "superseded", lambda run: {"curve"})
    for name, table in expected.items():
        pd.testing.assert_frame_equal(run.table(name), table)
    assert list(Run(folder).table("curve")) == ["older"]
