"""Contenders are compared in joules only where the meter covers both."""

import shutil
from math import nan

import pytest

import known_power
from benchmarks import save_benchmark
from editing import edit
from jouleroute import JouleRouteError, Run
from jouleroute.energy.meters import find_meter
from jouleroute.measure.timing import Timer
from jouleroute.report import comparisons as shown
from jouleroute.report import rendering
from jouleroute.study.stages import NOTEBOOKS
from jouleroute.tables import comparisons, timings
from jouleroute.tables.comparisons import REFERENCE
from jouleroute.tables.verify import verify
from notebooks import execute
from standins import World

# Give names to the figure and the table that two cells show.
KEEP = {"ax = scatter(": "ax = against_cost = scatter("}
TABLE = 'show.table(\n    {\n        "Contender": names[row.key],'
KEEP[TABLE] = f"costs = {TABLE}"


def dearer_deeper(world, index):
    """Power that grows with depth, so that a ratio of joules is not the ratio of times."""
    return 5 + 10 * index


@pytest.fixture(scope="module")
def on_gpu(_heads_run, tmp_path_factory):
    folder = shutil.copytree(_heads_run, tmp_path_factory.mktemp("nvml") / "run")
    with (
        pytest.MonkeyPatch.context() as patch,
        known_power.install(folder.parent / "world", "nvml", patch.setattr, dearer_deeper),
    ):
        execute("03", run_dir=folder, meter="nvml", captures=1, depths=[4], curve_only=True)
        for old, new in KEEP.items():
            edit(patch, old, new)
        variables = execute("06", run_dir=folder)
    run = Run(folder)
    run.shown = variables
    return run


def test_work_on_the_cpu_is_ranked_by_time_under_a_gpus_meter(on_gpu):
    costs = timings.read_windows(on_gpu, "rivals").set_index("workload")
    on_cpu = [key for key in costs.index if key in ("tfidf", "cascade") or key.endswith("int8")]
    assert set(costs.index[costs.gross_joules.isna()]) == set(on_cpu) > {"tfidf"}
    results, tokens = comparisons.of_notebook(on_gpu), on_gpu.outputs("report").tokens.mean()
    gain = {key: results.compare(key, "full")["speed"] for key in ("tfidf", "cut-1")}
    full_seconds = known_power.joules(tokens, 4) / known_power.WATTS
    assert gain["tfidf"] == pytest.approx(
        full_seconds / known_power.SECONDS_PER_WORD_COUNT, rel=0.05
    )
    # Embedding takes half a layer's time. The ratio of times would be 4.5 / 1.5. The counter is up
    # to a step late, so the cut's window may take in a tenth of a second of a dearer one.
    assert gain["cut-1"] == pytest.approx((2.5 + 5 + 15 + 25 + 35) / (2.5 + 5), rel=0.1)
    against_tfidf = {key: results.compare(key, "tfidf")["speed"] for key in ("full", "cut-1")}
    assert against_tfidf["full"] / against_tfidf["cut-1"] == pytest.approx(1 / 3, rel=0.05)
    verify(on_gpu.folder)


@pytest.mark.parametrize("older", [False, True], ids=["by key", "by name, as older runs did"])
def test_the_benchmark_gives_no_joules_to_graphs_under_a_gpus_meter(heads_run, tmp_path, older):
    run = Run.begin("bench", None, heads_run)
    names = {"router int8": "Router, exported, int8", "rival onnxruntime int8": "Small, ONNX, int8"}
    names |= {REFERENCE: "transformers, sorted", "best pytorch float16": "Best router, float16"}
    keys, watts = list(names), dict(zip(names, [0.05, 0.05, 50, 25]))
    with World(tmp_path / "world", "nvml") as world:
        timer = Timer(run, "cpu", *find_meter("nvml", "cuda"))
        for group, own, on_cpu in (("graphs", keys[:2], keys[:2]), ("modules", keys[2:], [])):
            work = {names[k] if older else k: lambda k=k: [world.work(0.1, watts[k])] for k in own}
            timer.measure(group, work, **({} if older else {"on_cpu": on_cpu}))
    save_benchmark(run, dict.fromkeys(keys, [1]))
    joules = run.tabulate(comparisons.speed).gross_joules.tolist()
    assert joules == pytest.approx([nan, nan, 5.2, 2.7], rel=0.04, nan_ok=True)
    assert "gross_joules" not in set(comparisons.speed_comparisons(run).measure)
    assert sum("unmetered" in row["Energy, mJ"] for row in shown.timings(run)) == 2


def test_each_ratio_in_time_says_so(on_gpu):
    assert shown.router_against(on_gpu, "tfidf").unit == "seconds"
    assert shown.router_against(on_gpu, "full").unit == "net_joules"
    cells = [row["Texts per joule"] for row in shown.shortlist(on_gpu)]
    assert sum("in time, on the unmetered CPU" in cell for cell in cells) == 2
    lines = on_gpu.shown["costs"].data.splitlines()
    assert all(
        ("unmetered" in line) == any(word in line for word in ("int8", "IDF", "cascade"))
        for line in lines
    )
    ax = on_gpu.shown["against_cost"]
    assert ax.get_xlabel() == "Net energy per text (mJ)"
    assert "TF-IDF, not metered" in " ".join(ax.get_legend_handles_labels()[1])


def test_a_run_stored_with_an_idle_gpus_joules_verifies_and_is_not_rendered(
    on_gpu, tmp_path, monkeypatch
):
    with monkeypatch.context() as released:
        released.setattr(timings, "covers", lambda meter, device: True)
        execute("06", evidence=on_gpu.folder, run_dir=tmp_path / "old")
    old = Run(tmp_path / "old")
    assert old.table("rivals").speed.max() > 10 * on_gpu.table("rivals").speed.max()
    assert verify(old.folder)[1] == verify(on_gpu.folder)[1] - 2
    (old.folder / "notebooks").mkdir(exist_ok=True)
    for name in NOTEBOOKS.values():
        (old.folder / "notebooks" / name).touch()
    with pytest.raises(JouleRouteError, match="joules of a GPU.*--evidence"):
        rendering.render(old.folder)
