"""Rounds, captures and ratios, on a controlled clock and with no model."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import ttest_rel

from jouleroute.data.task import Rows
from jouleroute.energy import windows
from jouleroute.energy.meters import find_meter
from jouleroute.errors import JouleRouteError
from jouleroute.exits.stats import paired_ratio
from jouleroute.measure import timing, workloads
from jouleroute.measure.turns import Pace, Turns
from jouleroute.study import upgrade
from jouleroute.study.settings import Settings
from jouleroute.tables import timings
from standins import World
from standins.nvml import NVMLError


def stored(folder, *captures, device="cpu", threads=1, **facts):
    """As much of a run as the timing tables read."""
    record = {"hardware": {"device": device, "threads": threads}, "captures": captures, **facts}
    return SimpleNamespace(
        folder=folder, measurement=lambda n: upgrade.measurement(None, n, record)
    )


def task(world, seconds, watts=10.0, busy=1.0):
    def work():
        world.work(seconds, watts, busy)
        return [None] * 10

    return work


def metered(world, device, **work):
    meter, _ = find_meter("auto", device)
    taken = Turns(work, "cpu").metered(meter, world.folder / "log", 2.0)
    run = stored(world.folder, {"log": "log", "windows": taken}, device=device)
    return timings.read_rounds(run, "any").set_index("workload")


def test_the_interval_is_scipys_paired_one_on_logarithms():
    costs, reference = [3.1, 9.0, 2.2, 4.8], [5.0, 16.5, 3.1, 9.9]
    expected = np.exp(ttest_rel(np.log(costs), np.log(reference)).confidence_interval())
    assert paired_ratio(costs, reference)[1:] == pytest.approx(expected)
    assert paired_ratio([1, 8], [2, 1])[0] == pytest.approx(2)
    assert paired_ratio([3], [4]) == pytest.approx((0.75, np.nan, np.nan), nan_ok=True)
    assert np.isnan(paired_ratio([3, -1], [4, 4])).all()


@pytest.mark.parametrize("pairs", [3, 15])
def test_the_interval_covers_on_a_machine_that_drifts_and_stalls(pairs):
    random, covered, draws = np.random.default_rng(pairs), 0, 1500
    for _ in range(draws):
        # Eight workloads a round, on a machine that heats, wanders, and now and then stalls.
        turns = 8 * pairs
        slowness = np.exp(np.arange(turns) / turns + random.normal(0, 0.05, turns).cumsum())
        slowness *= 1 + (random.random(turns) < 0.1) * random.exponential(0.5, turns)
        shuffled = random.permuted(slowness.reshape(pairs, 8), axis=1)
        _, low, high = paired_ratio(0.6 * shuffled[:, 0], shuffled[:, 1])
        covered += low <= 0.6 <= high
    assert 0.935 <= covered / draws <= 0.98


def test_rounds_find_a_ratio_that_one_long_window_each_misses(tmp_path):
    def ratio(shortest):
        with World(tmp_path, None) as world:

            def work(seconds):  # The machine halves its speed every ten seconds.
                return task(world, seconds * 2 ** (world.seconds / 10))()

            turns = Turns({"slow": partial(work, 0.02), "fast": partial(work, 0.01)}, "cpu")
            run = stored(
                tmp_path, {"log": None, "windows": turns.take(Pace(window=shortest, seconds=8))}
            )
            assert world.seconds == pytest.approx(8, rel=0.05)
        return timings.ratios(run, "any", "slow").set_index("workload").loc["fast"]

    short, long = ratio(0.1), ratio(4)
    assert short.pairs > 30 and 0.495 < short.seconds_ratio_low < 0.5 < short.seconds_ratio_high
    assert long.pairs == 1 and abs(long.seconds_ratio - 0.5) > 0.1


def test_timing_logs_of_both_formats_are_read(tmp_path):
    names = ("workload", "examples", "start", "end", "seconds", "cpu_seconds", "round", "first")
    rows = [
        ("a", 2, 0, 1, 1.0, 2.0, 1, 3),
        ("b", 1, 1, 3, 2.0, 1.0, 1, 1),
        ("b", 1, 3, 11, 8.0, 16.0, 2, 2),
        ("a", 1, 11, 13, 2.0, 4.0, 2, 5),
    ]
    outputs, facts = SimpleNamespace(ids=np.array([10, 11, 12, 13, 14])), {"ids": [14, 10, 13, 11]}
    first = [[dict(zip(names[:5], row)) for row in part] for part in (rows[:2], rows[2:])]
    old = stored(tmp_path, *({"log": None, "windows": part} for part in first), **facts)
    second = {"log": None, "windows": [dict(zip(names, row)) for row in rows]}
    new = stored(tmp_path, second, threads=2, **facts)
    for run in (old, new):
        compared = timings.ratios(run, "any", "b")
        assert compared[["pairs", "seconds", "seconds_ratio_high"]].values.tolist() == [
            [2, 1, 0.25],
            [2, 5, 1],
        ]
    assert timings.read_windows(old, "any").seconds.tolist() == [0.5, 2, 8, 2]
    assert timings.read_windows(new, "any").seconds.tolist() == [1, 5]
    whole = {"log": None, "windows": [first[0][0] | {"examples": 8}]}  # format 1 made whole passes
    timed = timings.rows_run(stored(tmp_path, whole, **facts), "any", "a", outputs)
    assert sorted(timed) == [0, 0, 1, 1, 3, 3, 4, 4]
    assert timings.rows_run(new, "any", "a", outputs).tolist() == [1, 4, 0]
    assert timings.read_rounds(new, "any").busy.tolist() == [1, 0.25, 1, 1]
    assert timings.read_rounds(old, "any").busy.isna().all()


def test_waiting_uses_none_of_the_real_cpu_clock():
    window = windows.timed("idle", None, 0.2, "cpu")
    assert window["cpu_seconds"] < window["seconds"] / 2


def test_any_stretch_of_mixed_rows_is_of_about_the_mean_length():
    tokens = np.random.default_rng(0).integers(3, 60, 900)
    order = workloads.mixed(Rows.numbered(map(str, tokens)), tokens).ids
    assert sorted(order) == list(range(900))
    means = np.convolve(tokens[order], np.ones(80) / 80, "valid")
    assert np.abs(means / tokens.mean() - 1).max() < 0.04  # In random order it is 0.15.


@pytest.mark.parametrize(("device", "batches"), [("cpu", 2), ("cuda", 8)])
def test_a_comparison_gives_all_the_same_texts_and_none_a_batch_twice(
    tmp_path, monkeypatch, device, batches
):
    monkeypatch.setattr(windows, "synchronise", lambda device: None)
    monkeypatch.setattr(timing, "hardware", lambda device: {})
    rows, seen, saved = Rows.numbered(map(str, range(190))), {"a": [], "b": []}, {}
    run = stored(tmp_path)
    run.settings = Settings("", task="sst2", measure_rows=190)
    run.new_log, run.save_measurement = str, saved.__setitem__
    with World(tmp_path, None) as world:

        def classify(name, texts):
            world.work(1, 0)
            seen[name].append(tuple(texts))
            return texts

        both = {name: partial(classify, name) for name in seen}
        timing.Timer(run, device, None, "").compare("any", both, rows, np.full(190, 10), 100)
    assert seen["a"] == seen["b"] and len(set(map(frozenset, seen["a"]))) == len(seen["a"])
    assert 0.8 * batches < len(seen["a"][0]) / 10 <= batches
    assert len(set(sum(seen["a"], ())[:190])) == 190
    run.measurement = saved.get
    timed = timings.rows_run(run, "any", "a", rows)
    assert tuple(rows.texts[row] for row in timed) == sum(seen["a"][1:], ())


def test_a_gpu_gets_long_windows_and_cools_before_idle(tmp_path):
    with World(tmp_path, "nvml", idle_watts=70) as world:
        world.lingering = (60, 8)
        table = metered(
            world, "cuda", full=task(world, 0.1, 300), waiting=task(world, 0.1, 90, 0.3)
        )
    assert (table.end - table.start).min() >= 5
    assert table.idle_watts_after.tolist() == pytest.approx([70, 70], rel=0.02)
    assert table.net_joules[["full", "waiting"]].tolist() == pytest.approx([3, 0.9], rel=0.05)
    assert table.busy[["full", "waiting"]].tolist() == pytest.approx([1, 0.3], abs=0.02)


def test_a_gpu_that_does_not_say_how_busy_it_is_is_still_metered(tmp_path):
    with World(tmp_path, "nvml") as world:
        world.gpu.offers.remove("utilisation")
        row = metered(world, "cuda", work=task(world, 0.1)).iloc[0]
    assert np.isnan(row.busy) and row.net_joules == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize("lasting", [1.0, 3])
def test_failed_reads_end_no_capture_and_a_long_failure_is_a_gap(tmp_path, lasting):
    with World(tmp_path, "nvml") as world:
        read, failed = world.gpu.nvmlDeviceGetTotalEnergyConsumption, []

        def flaky(gpu):
            if 26 < world.seconds < 26 + lasting:
                failed.append(world.seconds)
                raise NVMLError("Unknown Error")
            return read(gpu)

        world.gpu.nvmlDeviceGetTotalEnergyConsumption = flaky
        if lasting > 2:
            with pytest.raises(JouleRouteError, match="log does not cover .* gap"):
                metered(world, "cuda", work=task(world, 0.1))
        else:
            row = metered(world, "cuda", work=task(world, 0.1)).iloc[0]
            assert row.net_joules == pytest.approx(0.1, rel=0.03)
    assert len(failed) > 3


@pytest.mark.parametrize(
    ("name", "device", "step"), [("powermetrics", "mps", 2.1), ("nvml", "cuda", 2.1)]
)
def test_a_slow_meters_step_sizes_the_windows(tmp_path, name, device, step):
    with World(tmp_path, name, step=step) as world:
        assert find_meter("auto", device)[0].interval == pytest.approx(step, rel=0.1)
        row = metered(world, device, work=task(world, 0.5)).iloc[0]
    assert row.end - row.start == pytest.approx(20 * step, rel=0.12)
    assert row.net_joules == pytest.approx(0.5, rel=0.06)


@pytest.mark.parametrize("phase", [0.8, 0.87, 0.92, 0.99])
def test_the_two_parts_of_a_batch_do_not_pass_for_a_fast_meter(tmp_path, phase):
    with World(tmp_path, "powermetrics", step=2.1, phase=phase):
        assert find_meter("auto", "mps")[0].interval == pytest.approx(2.1, rel=0.1)


def test_a_meter_too_slow_for_its_trial_is_refused(tmp_path):
    with World(tmp_path, "powermetrics", step=6):
        meter, why = find_meter("auto", "mps")
    assert meter is None and "one reading in 8 seconds" in why
