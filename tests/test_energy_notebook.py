"""Notebook 03, whole, on a controlled clock with a known power."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

import known_power
from jouleroute import Gate, JouleRouteError, Run, replay
from jouleroute.files import file_hash
from jouleroute.measure import experiments
from jouleroute.report.advice import closing_words
from jouleroute.study.stages import identity
from jouleroute.tables import costs, timings, uncertainty
from jouleroute.tables.verify import verify
from notebooks import composed, execute


@pytest.fixture
def measure(heads_run, tmp_path, monkeypatch):
    with ExitStack() as stack:

        def measure(kind, parameters=(), **options):
            stack.push(
                known_power.install(tmp_path / "world", kind, monkeypatch.setattr, **options)
            )
            execute("03", run_dir=heads_run, **{"meter": "auto", "captures": 2} | dict(parameters))
            return Run(heads_run)

        yield measure


QUICK = {"curve_only": True}


def raised(run):
    return set(run.table("flags").query("raised == True").check)


@pytest.mark.parametrize("meter", ["powermetrics", "rapl", "nvml"])
def test_the_known_joules_are_recovered(measure, meter):
    run = measure(meter, QUICK if meter == "nvml" else {})
    outputs = run.outputs("report")
    measured = np.isin(outputs.ids, run.measurement("depths")["ids"])
    tokens, depths = outputs.tokens[measured], run.table("depth_costs")
    np.testing.assert_allclose(
        depths.net_joules, known_power.joules(tokens.mean(), depths.depth), 0.03
    )
    np.testing.assert_allclose(depths.gross_joules, depths.net_joules + 2 * depths.seconds, 0.03)
    savings = run.table("live_savings")
    live = costs.by_capture(run.table("windows"), "live", "net_joules").mean()
    for row in savings.itertuples():
        ran = timings.rows_run(run, "live", row.point, outputs)
        layers = replay(outputs, Gate("entropy", row.threshold)).layer[0, ran]
        known = known_power.joules(outputs.tokens[ran], layers).mean()
        assert live[row.point] == pytest.approx(known, rel=0.03)
    np.testing.assert_allclose(savings.net_joules_saved, savings.seconds_saved, atol=0.02)
    assert set(savings.pairs) == {2} and savings.net_joules_saved.max() > (
        0.1 if meter == "nvml" else 0.3
    )
    assert run.table("rounds").busy.min() > 0.95
    point = run.table("cost_curve").query("point == '0.50'").iloc[0]
    assert point.net_joules == pytest.approx(
        known_power.joules(tokens.mean(), point.layers), rel=0.03
    )
    assert set(run.table("battery").unit) == {"net_joules"} and not raised(run)
    verify(run.folder)


def test_with_no_meter_there_is_time_and_not_one_joule(measure):
    run = measure(None, {"depths": [2], "captures": 3})
    assert not [
        c
        for name in ("windows", "cost_curve", "live_savings")
        for c in run.table(name)
        if "joule" in c
    ]
    assert "Joules need" in run.measurement("live")["about_meter"]
    # Depths 1 and 3 were not measured, so they cost what 2 and 4 did.
    first, second, third, fourth = costs.head_costs(run, "seconds")[0]
    assert first == second < third == fourth
    orders = {
        tuple(w["workload"] for w in c["windows"]) for c in run.measurement("live")["captures"]
    }
    assert len(orders) == 3
    # Embedding costs half a layer here, and nothing else takes any time.
    savings = run.table("live_savings")
    np.testing.assert_allclose(
        savings.seconds_saved, savings.token_layers_saved * 8 / 9, atol=0.005
    )
    assert savings.pairs.min() > 3 and savings.texts.min() > len(run.measurement("depths")["ids"])
    full, certified, adaptive, matched = run.table("battery").query("seed == 0").answered
    assert full == 2000 <= certified <= adaptive == pytest.approx(matched, rel=0.05)


def test_the_discarded_methods_measure_the_cost_of_a_call(measure):
    call = 0.005
    run = measure(None, {"window_seconds": 0.3}, call=call)
    sizes, tokens = run.table("batch_costs"), run.outputs("report").tokens.mean()
    known = known_power.joules(tokens, 4) / known_power.WATTS + 4 * call / sizes.batch
    np.testing.assert_allclose(sizes.seconds, known, rtol=0.05)
    np.testing.assert_allclose(sizes.seconds_ratio, known / known.iloc[-1], rtol=0.05)
    one, shrinking, full = run.table("discarded_methods").itertuples()
    assert one.seconds - full.seconds == pytest.approx(4 * call * (1 - 1 / full.batch), rel=0.1)
    assert shrinking.seconds == pytest.approx(full.seconds, rel=0.03)
    assert shrinking.layers_saved == full.layers_saved > 0
    assert full.seconds_saved == pytest.approx(full.layers_saved * 8 / 9, rel=0.03)


@pytest.mark.parametrize("meter", [None, "nvml"])
def test_a_device_that_waits_is_flagged(measure, meter):
    run = measure(meter, QUICK | {"captures": 1, "depths": [4]}, busy=0.5)
    assert "Device not kept busy" in raised(run) and run.table("rounds").underused.all()
    assert run.table("live_savings").point.tolist() == ["full depth", "certified"]
    assert not run.holds("logs/discarded-*")
    assert "OMP_NUM_THREADS" in closing_words(run) and "OMP_NUM_THREADS" in composed(run)


def test_a_machine_that_is_lightly_shared_gives_no_warning_about_seconds(measure):
    run = measure(None, QUICK | {"captures": 1, "depths": [4]}, busy=0.75)
    assert raised(run) == {"Device not kept busy"}
    assert "Warning" not in closing_words(run) and "failed a check" not in composed(run)


def test_a_counter_that_disagrees_with_the_power_trace_is_flagged(measure):
    def lossy(world, index):
        world.gpu.lost_per_read = 0.2
        return known_power.WATTS

    run = measure("nvml", QUICK | {"captures": 1, "depths": [4]}, watts=lossy)
    assert "Counter against power" in raised(run)
    assert "two sensors disagree" in composed(run)


def test_evidence_gives_the_same_tables_and_credits_no_untimed_threshold(
    measure, tmp_path, monkeypatch
):
    run = measure("rapl")
    monkeypatch.delattr(experiments, "reopen")
    execute("03", evidence=run.folder, run_dir=tmp_path / "same")
    written = [Run(f).manifest["stages"]["03"]["files"] for f in (run.folder, tmp_path / "same")]
    assert written[0] == written[1]

    def live_rows(name, **changes):
        execute("02", evidence=run.folder, run_dir=tmp_path / name, **changes)
        execute("03", evidence=run.folder, run_dir=tmp_path / name)
        verify(tmp_path / name)
        return Run(tmp_path / name).table("live_savings").set_index("point")

    timed = run.table("live_savings").set_index("point")
    changed = live_rows("changed", tolerance=0.03, thresholds=[0.123])
    now = Run(tmp_path / "changed").table("certified").threshold[0]
    assert now not in set(timed.threshold) and "certified" not in changed.index
    assert set(changed.threshold) == set(timed.threshold)
    # Too strict to certify anything: what is certified is full depth, which was timed.
    strict = live_rows("strict", tolerance=0.0001).loc["certified"]
    assert (strict.threshold, strict.seconds_saved) == (0, 0)


def test_a_meter_asked_for_by_name_must_be_there(measure):
    with pytest.raises(JouleRouteError, match="rapl meter cannot be used"):
        measure(None, {"meter": "rapl"})


def test_heat_and_drift_are_flagged(measure):
    def heating(world, index):
        world.idle_watts += 0.002
        world.thermal_pressure = "Heavy"
        return known_power.WATTS

    assert {"Idle drift", "Thermal pressure"} <= raised(
        measure("powermetrics", QUICK, watts=heating)
    )


def test_a_saving_above_the_layer_saving_is_flagged(measure):
    run = measure("rapl", QUICK | {"captures": 1}, watts=lambda world, index: 1 + 10 * index)
    assert raised(run) == {"Saving above the layer saving"}


def test_work_that_draws_less_than_idle_is_flagged_and_not_used(measure):
    run = measure("rapl", QUICK, watts=lambda world, index: -0.5)
    assert "Net energy at or below zero" in raised(run)
    assert costs.cost_unit(run) == "gross_joules"


def test_new_seeds_reuse_the_depth_captures_and_delete_no_log(measure):
    before = measure("rapl", QUICK)
    depths, live = before.measurement("depths"), before.measurement("live")
    logs = set((before.folder / "logs").iterdir())
    execute("02", run_dir=before.folder, seeds="[7, 8]")
    assert (
        not Run(before.folder).done("03") and not (before.folder / "results/windows.csv").exists()
    )
    execute("03", run_dir=before.folder)
    after = Run(before.folder)
    assert after.measurement("depths") == depths and after.measurement("live") != live
    assert logs < set((after.folder / "logs").iterdir())


def test_the_captures_spread_widens_the_interval(measure):
    run = measure("rapl", QUICK)

    def width():
        row = uncertainty.intervals(run).query("point == '0.69'").iloc[0]
        return row.cost_saved_high - row.cost_saved_low

    steady, windows = width(), run.table("windows")
    windows.loc[(windows.capture == 1) & (windows.workload == "1"), "net_joules"] *= 2
    windows.to_csv(run.folder / "results/windows.csv", index=False)
    assert width() > 2 * steady


def test_verify_names_a_log_that_is_altered_or_missing(measure):
    run = measure("powermetrics", QUICK)
    name = run.measurement("depths")["captures"][0]["log"]
    log, manifest = run.folder / name, run.folder / "manifest.json"
    digest = file_hash(log)
    log.write_text(log.read_text().replace("ANE): ", "ANE): 1"))
    with pytest.raises(JouleRouteError, match=f"{name} was altered"):
        verify(run.folder)
    content = json.loads(manifest.read_text().replace(digest, file_hash(log)))
    assert content["stages"]["03"]["files"][name] == file_hash(log)
    content["stages"]["03"]["identity"] = identity(content["stages"]["03"])
    manifest.write_text(json.dumps(content))
    with pytest.raises(JouleRouteError, match=f"{name} was altered"):
        verify(run.folder)
    log.unlink()
    with pytest.raises(JouleRouteError, match=f"{name} is missing"):
        verify(run.folder)
