"""A run destroys nothing of a user's, goes on after a stop, and notices what was altered."""

import errno
import json
import shutil

import numpy as np
import pytest

import tiny
from jouleroute import JouleRouteError, Router, Run, pipeline, run_study
from jouleroute.cli import main
from jouleroute.files import file_hash
from jouleroute.report import rendering
from jouleroute.study.opening import settle
from jouleroute.study.run import REPORT_FILES
from jouleroute.tables.verify import verify
from stored import STORED


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def pages(folder, text):
    folder.mkdir()
    for name in REPORT_FILES:
        (folder / name).write_text(text)
    return folder


def test_a_folder_with_its_own_notebooks_is_refused_and_left_alone(tiny_study, tmp_path):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/01_features.ipynb").write_text('{"metadata": {}, "cells": []}')
    before = contents(tmp_path)
    with pytest.raises(JouleRouteError, match="would overwrite its notebooks"):
        run_study(tiny_study, out=tmp_path, report=False)
    assert contents(tmp_path) == before


def test_braces_in_a_name_run_and_a_second_file_of_that_name_gets_its_own_folder(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    first, second = (
        tiny.write_csv(tmp_path / d / "export{1}.csv", tiny.tickets(60)) for d in (".", "other")
    )
    run = run_study(data=first, model=STORED / "model", only=["01"], report=False)
    assert (
        str(run.folder) == "runs/export{1}"
        and (run.folder / "notebooks/01_features.ipynb").exists()
    )
    read = "Read 60 rows: text from column 'text', label from column 'label'."
    read += " They count as 60 independent rows."
    assert read in capfd.readouterr().err and run.manifest["data"]["task"]["read"] == read
    folders = [str(settle(None, None, {"data": data}, False)[0]) for data in (first, second)]
    assert folders == ["runs/export{1}", "runs/export{1}-2"]


def test_a_setting_that_a_notebook_refuses_leaves_the_run_as_it_was(heads_run, capsys):
    before = contents(heads_run)
    assert (
        main(
            ["run", "--out", str(heads_run), "--only", "02", "-p", "pooling", "last", "--no-report"]
        )
        == 1
    )
    assert (
        "02_heads.ipynb failed: This model's pooling is first or mean." in capsys.readouterr().err
    )
    assert contents(heads_run) == before


def test_an_interrupted_branch_resumes(heads_run, tmp_path, monkeypatch, no_kernels):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    asked = {"from_run": heads_run, "out": tmp_path / "again", "only": ["02"], "report": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "_execute", interrupt)
        run_study(**asked, seeds=[7])
    with pytest.raises(JouleRouteError, match="not empty"):
        run_study(**asked, seeds=[8])
    assert Router.load(run_study(**asked, seeds=[7]).folder / "router").heads.seed == 7


def test_a_full_disk_leaves_the_whole_of_the_last_report(heads_run, tmp_path, monkeypatch):
    Run(heads_run).save_report(pages(tmp_path / "old", "good"))
    before, copy = contents(heads_run), shutil.copyfile

    def filling(source, target):
        copy(source, target)
        if source.suffix == ".pdf":
            target.write_text("cut")
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", filling)
    with pytest.raises(OSError, match="No space.*index.pdf"):
        Run(heads_run).save_report(pages(tmp_path / "new", "newer"))
    assert contents(heads_run) == before


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def more_rows(folder):
    digest = file_hash(path := folder / "results/task.json")
    edit(path, lambda task: task["rows"].update(certify=99_999))
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(digest, file_hash(path)))


def other_seeds(manifest):
    manifest["settings"]["seeds"] = manifest["stages"]["02"]["settings"]["seeds"] = [7, 8, 9]


ALTERATIONS = {
    "threshold": (
        "router.json",
        lambda f: edit(f / "router/router.json", lambda r: r["gate"].update(threshold=5)),
    ),
    "classes": (
        "router.json",
        lambda f: edit(f / "router/router.json", lambda r: r["classes"].reverse()),
    ),
    "weights": ("heads.safetensors", lambda f: (f / "router/heads.safetensors").write_bytes(b"0")),
    "seeds": ("seeds|02_heads", lambda f: edit(f / "manifest.json", other_seeds)),
    "facts": ("task.json|01_features", more_rows),
    "no files": (
        "manifest.json",
        lambda f: edit(f / "manifest.json", lambda m: m["stages"]["01"].pop("files")),
    ),
    "unknown setting": (
        "manifest.json",
        lambda f: edit(f / "manifest.json", lambda m: m["settings"].update(sedes=1)),
    ),
    "cut outputs": ("report.npz", lambda f: (f / "outputs/report.npz").write_bytes(b"PK\x03\x04")),
}


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("name", ALTERATIONS)
def test_verify_names_what_was_altered_and_report_refuses_it(name, version, tmp_path):
    folder = shutil.copytree(STORED / version / "run", tmp_path / "run")
    cause, alter = ALTERATIONS[name]
    alter(folder)
    with pytest.raises(JouleRouteError, match=cause):
        verify(folder)
    with pytest.raises(JouleRouteError):
        rendering.render(folder)
    assert not (folder / "index.html").exists()


def test_verify_covers_the_rendered_report(heads_run, tmp_path):
    Run(heads_run).save_report(pages(tmp_path / "pages", "saves a third"))
    verify(heads_run)
    (heads_run / "index.html").write_text("saves half")
    with pytest.raises(JouleRouteError, match="index.html was altered"):
        verify(heads_run)


def test_cut_outputs_are_named_when_they_are_read(heads_run):
    path = heads_run / "outputs/report.npz"
    assert np.isfinite(Run(heads_run).outputs("report").entropy).all()
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(JouleRouteError, match="outputs/report.npz is damaged"):
        Run(heads_run).outputs("report")
