"""The benchmark: everyone answers the same texts, and the duels are fair."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import known_power
import tiny
from jouleroute import Run
from jouleroute.measure import probes, runner
from jouleroute.measure.footprint import footprint
from jouleroute.measure.runtimes import in_onnx_runtime
from jouleroute.report import rendering
from jouleroute.tables import speed
from jouleroute.tables.verify import verify
from notebooks import execute
from stored import STORED


def test_every_contender_answers_as_the_study_did_and_gets_its_joules(
    heads_run, tmp_path, monkeypatch
):
    rival = tiny.save(tmp_path / "distilbert", "distilbert", ["positive", "negative"], depth=2)
    execute("03", run_dir=heads_run, meter="none", depths=[4], captures=1)
    execute("06", run_dir=heads_run, rival=rival)
    monkeypatch.setattr(runner, "footprint", lambda *_: {"load_seconds": 1, "peak_memory_gb": 1})
    monkeypatch.setattr(runner, "REST_SECONDS", 0)
    monkeypatch.setattr(probes, "TRIES", 1)
    find = runner.meters.find_meter
    monkeypatch.setattr(runner.meters, "find_meter", lambda _, device: find("auto", device))
    race = runner._race

    def draw_power(watts, texts):
        world.work(len(texts) / 100, watts)
        return texts

    def race_then_draw_power(heats, *rest):
        results = race(heats, *rest)
        heats.unload()
        for watts, (name, one) in enumerate(heats.entrants.items(), 1):
            heats.entrants[name] = replace(one, build=partial(partial, draw_power, watts))
        return results

    monkeypatch.setattr(runner, "_race", race_then_draw_power)
    with known_power.install(tmp_path / "world", "rapl", monkeypatch.setattr) as world:
        printed = runner.benchmark(heads_run, 2)
    run = Run(heads_run)
    table, rivals = (
        run.table("speed_field").set_index("contender"),
        run.table("rivals").set_index("key"),
    )
    exact = [
        "transformers, file order",
        speed.REFERENCE,
        "ONNX Runtime, float32",
        "Router, full depth",
    ]
    assert set(table.accuracy[exact]) == {run.table("baseline").accuracy[0]}
    assert table.accuracy["OpenVINO"] == pytest.approx(table.accuracy[speed.REFERENCE], abs=0.03)
    assert table.accuracy["Router, certified τ"] == run.table("certified").accuracy[0]
    assert table.accuracy["Best router, float32"] == rivals.accuracy["best"]
    assert table.accuracy["DistilBERT, ONNX, float32"] == rivals.accuracy["rival"]
    assert (
        table.token_layers["Frozen model cut to 2 layers, exported, int8"]
        == 2 * run.outputs("report").tokens.sum()
    )
    assert table.token_layers["Router, certified τ"] < table.token_layers[speed.REFERENCE]
    # This tiny model gives every certifying row one class, so an export may not risk the other.
    assert table.token_layers["Router, exported, int8"] == table.token_layers[speed.REFERENCE]
    np.testing.assert_allclose(table.gross_joules, (np.arange(len(table)) + 3) / 100, atol=0.003)
    assert all(name in printed for name in table.index)
    assert "- Energy: **" in rendering.compose(run)
    verify(heads_run)


def test_an_export_is_weighed_in_a_process_without_pytorch():
    files = (STORED / "v2/export" / name for name in ("model.onnx", "tokenizer.json"))
    found = footprint(partial(in_onnx_runtime, *files, tiny.DEPTH, 1), ["a refund"])
    assert set(found) == {"load_seconds", "peak_memory_gb"}
    code = "import sys; from jouleroute.measure import footprint, runtimes; "
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_best_rival_is_the_cheapest_not_shown_to_be_less_accurate(heads_run):
    run = Run.begin("bench", None, heads_run)
    labels = run.outputs("report").labels
    field = {
        speed.REFERENCE: (8, labels),
        "Router, certified τ": (4, labels),
        "Router, exported, int8": (2, labels),
        "Router, τ = 0.20": (1, labels),
        "Small, ONNX, int8": (3, labels),
        "Model cut to 2 layers, exported, int8": (1.5, labels),
        "Model cut to 1 layer, exported, int8": (1, 1 - labels),
    }
    contenders = {
        name: {"seconds": [cost, 2 * cost], "latencies": [cost] * 4, "predictions": said}
        for name, (cost, said) in field.items()
    }
    run.save_measurement("bench", {"repeats": 2, "contenders": contenders})
    duels = speed.speed_duels(run).query("measure == 'throughput'")
    assert json.loads(
        duels[["ours", "against", "theirs", "value", "value_low"]].to_json(orient="values")
    ) == [
        ["Router, exported, int8", "usual", "Small, ONNX, int8", 1.5, 1.5],
        ["Router, exported, int8", "best", "Model cut to 2 layers, exported, int8", 0.75, 0.75],
    ]
