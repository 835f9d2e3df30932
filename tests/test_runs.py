"""Settings, run folders and staleness, with the notebooks run in this process."""

import json
import subprocess
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import tiny
from jouleroute import JouleRouteError, Router, Run, network, run_study
from jouleroute.cli import main
from jouleroute.files import BUNDLED, file_hash
from jouleroute.study import inputs, settings
from jouleroute.study.run import REPORT_FILES
from jouleroute.study.stages import NOTEBOOKS, identity
from jouleroute.tables.verify import verify
from notebooks import code_cells, execute


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "sample", "-p", "seed", "1"], "Did you mean seeds"),
        (["run", "sample", "-p", "seeds", "7"], "seeds cannot be 7: it should be a valid list"),
        (["run", "sample", "-p", "seeds", "[1, 1]"], "repeats a seed"),
        (["run", "sample", "-p", "seeds", "[1,"], "not valid YAML"),
        (["run", "sample", "--tolerance", "2"], "share below 1"),
        (["run", "sample", "-p", "captures", "0"], "cannot be 0"),
        (["run", "sample", "--only", "09"], "not 09"),
        (["run", "sample", "--only", "04"], "Run 01_features.ipynb first"),
        (["run", "sample", "--data", "x.csv"], "has its own data"),
        (["run", "smaple"], "no study"),
        (["verify", "."], "not a run folder"),
        (["compare", "."], "at least two"),
        (["run", "sample", "-p", "train_minutes", "5"], "Add --train"),
        (["route", "."], "not a router"),
        (["joules", "absent.log"], "absent.log"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(
    arguments, cause, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", sys.__stdin__)
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert cause in output.err and not output.out and not list(tmp_path.iterdir())


def test_each_command_in_one_process_shows_a_repeated_warning_once(monkeypatch, capsys):
    def verify(_):
        warnings.warn("a doubt", stacklevel=1)
        warnings.warn("a doubt", stacklevel=1)

    monkeypatch.setattr("jouleroute.cli.verify", verify)
    for _ in range(2):
        assert main(["verify", "."]) == 0
        assert capsys.readouterr().err == "jouleroute: warning: a doubt\n"


def test_values_are_yaml_except_where_they_are_text():
    assert settings.parse("tolerance", "1e-2") == 0.01
    assert settings.parse("text_column", "007") == "007"
    assert settings.parse("adapter", "null") is None
    assert settings.parse("label_map", "LABEL_0=no, thanks,LABEL_1=1") == {
        "LABEL_0": "no, thanks",
        "LABEL_1": "1",
    }


def test_original_differs_from_portable_only_in_its_backbones():
    original, portable = (asdict(settings.load(name)) for name in ("original", "portable"))
    assert {name for name in original if original[name] != portable[name]} == {
        "study",
        "model",
        "adapter",
        "decoder",
    }


def test_with_no_study_named_the_first_available_is_taken_and_explained(monkeypatch):
    def obtain(study):
        if study.study == "original":
            raise JouleRouteError("The model X is out of reach. Download it.")

    monkeypatch.setattr(inputs, "obtain", obtain)
    chosen, reason = inputs.first_available()
    assert chosen.study == "portable" and reason.endswith(
        "For original: The model X is out of reach."
    )


def test_a_named_study_says_all_that_is_missing(monkeypatch, tmp_path):
    monkeypatch.setattr(network, "outage", lambda url: "it is down")
    monkeypatch.setattr("jouleroute.backbones.sources._cached", lambda *_: None)
    monkeypatch.delenv("JOULEROUTE_DATA", raising=False)
    with pytest.raises(JouleRouteError, match=r"(?s)textattack.*Qwen.*JOULEROUTE_DATA/banking77"):
        run_study("original", out=tmp_path / "run")


@pytest.mark.parametrize("stage", sorted(NOTEBOOKS.keys() - {"07"}))
def test_a_notebook_offers_its_settings_as_parameters_and_passes_each_one_on(stage):
    parameters, opening, *_ = ("".join(cell["source"]) for cell in code_cells(stage))
    exec(parameters, {}, offered := {})
    own = set(settings.Settings("").of(stage)) - {"task", "train"}
    assert set(offered) == {"study", "run_dir", "evidence", *own}
    assert [name for name in (*own, "evidence") if f"{name}={name}" not in opening] == []


def test_notebooks_are_committed_without_outputs():
    notebooks = [
        path for path in (BUNDLED / "notebooks").rglob("*.ipynb") if "checkpoint" not in path.name
    ]
    assert len(notebooks) == 16
    assert not [path for path in notebooks if '"output_type"' in path.read_text()]


def test_a_notebook_opened_early_names_the_first_one_to_run(tiny_study, tmp_path, heads_run):
    with pytest.raises(JouleRouteError, match="Run 01_features.ipynb first"):
        execute("04", study=tiny_study, run_dir=tmp_path / "new")
    with pytest.raises(JouleRouteError, match="Run 03_energy.ipynb first"):
        execute("06", run_dir=heads_run)


def test_tau_zero_is_the_baseline_and_the_saved_router_is_the_certified_one(heads_run):
    run = Run(heads_run)
    assert set(run.table("curve").query("threshold == 0").accuracy) == {
        run.table("baseline").accuracy[0]
    }
    router, certified = Router.load(heads_run / "router"), run.table("certified").iloc[0]
    decisions = router(inputs.load_task(run.settings).splits["report"].texts)
    assert router.classes == ["negative", "positive"] and router.threshold == certified.threshold
    assert np.mean([d.layer for d in decisions]) == pytest.approx(certified.layers) != tiny.DEPTH


def test_the_same_seeds_give_the_same_numbers_and_new_ones_clear_what_is_stale(heads_run, tmp_path):
    execute("04", run_dir=heads_run)
    before = Run(heads_run).table("curve")
    for name in REPORT_FILES:
        (tmp_path / name).write_text("old")
    Run(heads_run).save_report(tmp_path)
    execute("02", run_dir=heads_run)
    assert Run(heads_run).done("04") and (heads_run / "index.html").exists()
    execute("02", run_dir=heads_run, seeds=[1, 9])
    run = Run(heads_run)
    assert run.done("01") and not run.done("04")
    assert (
        not (heads_run / "results/intervals.csv").exists()
        and not (heads_run / "index.html").exists()
    )
    np.testing.assert_array_equal(run.table("curve").query("seed == 1"), before.query("seed == 1"))
    verify(heads_run)


def test_too_few_rows_give_full_depth_and_say_how_many_it_takes(heads_run, capsys):
    execute("02", run_dir=heads_run, tolerance=0.001)
    assert "takes 2,995 independent rows" in capsys.readouterr().out
    assert set(Run(heads_run).table("certified").layers) == {tiny.DEPTH}


def test_verify_finds_a_table_that_does_not_follow_even_with_its_hash_mended(heads_run):
    path, manifest = heads_run / "results/certified.csv", heads_run / "manifest.json"
    digest, table = file_hash(path), Run(heads_run).table("certified")
    table.assign(accuracy=table.accuracy + 0.001).to_csv(path, index=False)
    with pytest.raises(JouleRouteError, match="certified.csv was altered"):
        verify(heads_run)
    content = json.loads(manifest.read_text().replace(digest, file_hash(path)))
    content["stages"]["02"]["identity"] = identity(content["stages"]["02"])
    manifest.write_text(json.dumps(content))
    with pytest.raises(JouleRouteError, match="certified.csv does not follow: line 2 has accuracy"):
        verify(heads_run)


def test_verify_and_help_need_no_torch(heads_run):
    code = "import sys, jouleroute.cli as c; c.main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code, "verify", heads_run], capture_output=True, text=True
    )
    assert result.returncode == 0 and "verifies" in result.stdout


def test_a_newer_run_folder_is_refused(heads_run):
    path = heads_run / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(JouleRouteError, match="format 3"):
        Run(heads_run)


def test_a_folder_of_other_things_is_not_overwritten(tiny_study, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(JouleRouteError, match="would overwrite its index.html"):
        execute("01", study=tiny_study, run_dir=tmp_path)


def test_data_that_changed_under_a_run_is_noticed(tmp_path):
    data, model = tmp_path / "tickets.csv", tiny.save(tmp_path / "model", "bert")
    execute(
        "01", run_dir=tmp_path / "run", data=tiny.write_csv(data, tiny.tickets(60)), model=model
    )
    tiny.write_csv(data, tiny.tickets(61))
    with pytest.raises(JouleRouteError, match="has changed"):
        execute("02", run_dir=tmp_path / "run")


@pytest.mark.parametrize("kind", ["distilbert", "llama"])
def test_unlabelled_text_is_enough_for_a_fine_tuned_model(kind, tmp_path):
    lines, folder = tmp_path / "lines.txt", tmp_path / "run"
    lines.write_text("\n".join(tiny.sentences(120)))
    model = tiny.save(tmp_path / "model", kind, ["LABEL_0", "LABEL_1"])
    execute("01", run_dir=folder, data=lines, model=model, label_map="LABEL_1=spam")
    assert execute("02", run_dir=folder, seeds=[0])["metric"] == "Agreement"
    assert Run(folder).table("curve").accuracy[0] == 1
    assert Router.load(folder / "router").classes == ["LABEL_0", "spam"]


def test_imports_point_down_the_layers():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=BUNDLED, capture_output=True, text=True)
    assert "2 kept, 0 broken" in result.stdout, result.stdout
