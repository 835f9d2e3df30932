"""The benchmark: everyone answers the same texts, and the comparisons are fair."""

import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from html import unescape

import numpy as np
import pytest

import known_power
import tiny
from benchmarks import save_benchmark
from editing import edit
from hoarder import hoard
from jouleroute import JouleRouteError, Run
from jouleroute.energy import clock
from jouleroute.measure import bench, probes, runtimes
from jouleroute.report.comparisons import as_text, benchmarked, timings
from jouleroute.tables import comparisons
from jouleroute.tables.comparisons import REFERENCE
from jouleroute.tables.verify import verify
from notebooks import composed, execute
from stored import STORED

EDITS = {
    'GATES = ["entropy", "agreement", "patience"]': 'GATES = ["confidence"]',
    "in cut_depths(work.model.backbone.depth)": "in [3]",
    '{"embeddings": Fixed("frozen embeddings", plain.model, head)}': "{}",
}


def test_the_notebooks_own_contenders_answer_as_they_did_there_and_get_their_joules(
    heads_run, tmp_path, monkeypatch
):
    rival = tiny.save(tmp_path / "distilbert", "distilbert", ["positive", "negative"], depth=2)
    execute("03", run_dir=heads_run, meter="none", depths=[4], captures=1)
    with pytest.raises(JouleRouteError, match="Run 06_frontier.ipynb first"):
        bench.benchmark(heads_run, 2)
    for old, new in EDITS.items():
        edit(monkeypatch, old, new)
    execute("06a", run_dir=heads_run)
    execute("06", run_dir=heads_run, rival=rival)
    rivals = Run(heads_run).table("rivals").set_index("key")
    in_float32 = ["router", "full", "best", "cascade", "cut-3", "rival", "tfidf"]
    assert list(rivals.query("arithmetic == 'float32'").index) == in_float32
    assert Run(heads_run).table("frontier_tolerances").kind[0] == "confidence"

    # A process for each contender would take minutes. The last tests here measure real ones.
    monkeypatch.setattr(runtimes, "footprint", lambda *_: {"load_seconds": 1, "peak_memory_gb": 1})
    monkeypatch.setattr("jouleroute.measure.turns.REST_SECONDS", 0)
    monkeypatch.setattr(probes, "TRIES", 1)
    find, time_all = bench.meters.find_meter, bench.time_all
    monkeypatch.setattr(bench.meters, "find_meter", lambda _, device: find("auto", device))

    def draw_power(watts, texts):
        world.work(len(texts) / 100, watts)
        return texts

    def time_then_draw_power(groups, *rest):
        with monkeypatch.context() as patch:  # the peers do not move the stand-in's clock
            patch.setattr(clock, "monotonic", time.perf_counter)
            results = time_all(groups, *rest)
        groups.unload()
        groups.contenders = [
            replace(one, load=partial(partial, draw_power, watts))
            for watts, one in enumerate(groups.contenders, 1)
        ]
        return results

    monkeypatch.setattr(bench, "time_all", time_then_draw_power)
    peak = probes.matrix_peak("cpu")  # on the real clock
    monkeypatch.setattr(probes, "matrix_peak", lambda _: peak)
    with known_power.install(tmp_path / "world", "rapl", monkeypatch.setattr) as world:
        run = bench.benchmark(heads_run, 2)
    table, tokens = run.table("speed").set_index("key"), run.outputs("report").tokens.sum()
    exact = ["full transformers unsorted", REFERENCE, "full onnxruntime float32", "full"]
    assert set(table.accuracy[exact]) == {run.table("baseline").accuracy[0]}
    assert table.accuracy["full openvino"] == pytest.approx(table.accuracy[REFERENCE], abs=0.03)
    assert table.accuracy["router"] == run.table("certified").accuracy[0]
    for key in ("best", "tfidf", "rival", "rival int8", "cut-3 int8"):
        assert table.accuracy[key] == rivals.accuracy[key]
    assert table.accuracy["rival onnxruntime float32"] == rivals.accuracy["rival"]
    assert table.token_layers["cut-3 int8"] == 3 * tokens
    assert table.token_layers["router"] < table.token_layers[REFERENCE] == 4 * tokens
    # This tiny model gives every certifying row one class, so an export may not risk the other.
    assert table.token_layers["router int8"] == 4 * tokens
    np.testing.assert_allclose(table.gross_joules, (np.arange(len(table)) + 3) / 100, atol=0.003)
    printed, names = as_text(run), {row["Contender"] for row in timings(run)}
    assert len(names) == len(table) and all(unescape(name) in printed for name in names)
    assert "gross_joules" in benchmarked(run, "best") and "not compared" not in composed(run)
    verify(heads_run)


def test_the_best_rival_is_the_cheapest_not_shown_to_be_less_accurate(heads_run):
    run = Run.begin("bench", None, heads_run)
    seconds = {REFERENCE: 8, "router": 4, "router int8": 2, "rival onnxruntime int8": 3}
    seconds |= {"cut-2 int8": 1.5, "cut-1 int8": 1}
    save_benchmark(run, {key: [s, 2 * s] for key, s in seconds.items()}, wrong=["cut-1 int8"])
    pairs = comparisons.speed_comparisons(run).query("measure == 'seconds'")
    assert pairs[["ours", "against", "theirs", "speed", "speed_low"]].values.tolist() == [
        ["router int8", "usual", "rival onnxruntime int8", pytest.approx(1.5), pytest.approx(1.5)],
        ["router int8", "best", "cut-2 int8", pytest.approx(0.75), pytest.approx(0.75)],
    ]


def test_memory_is_the_peak_of_a_process_that_holds_one_contender():
    ballast = np.ones(500_000_000, "u1")  # this process's own memory must not count
    small, large = (
        runtimes.footprint(partial(hoard, size), ["a text"])["peak_memory_gb"]
        for size in (100_000_000, 300_000_000)
    )
    assert large - small == pytest.approx(0.2, abs=0.01)
    assert 0.1 < small < ballast.nbytes / 1e9


def test_an_export_is_loaded_without_pytorch():
    files = [str(STORED / "v2/export" / name) for name in ("model.onnx", "tokenizer.json")]
    code = "import sys; from jouleroute.measure import runtimes; "
    code += f"assert runtimes.in_onnx_runtime(*{files}, {tiny.DEPTH}, 1)(['a refund']); "
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
