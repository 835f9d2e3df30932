"""Finding a meter and recording with it, against stand-ins that draw a known power."""

import os
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from jouleroute.energy import clock, nvml, rapl_sampler, sampler
from jouleroute.energy.meter import Meter, PowerLog
from jouleroute.energy.meters import METERS, find_meter, permission, read_log
from jouleroute.energy.windows import timed
from jouleroute.errors import JouleRouteError
from jouleroute.study.settings import Settings
from standins import World
from standins.nvml import UUID

DEVICE = {"powermetrics": "mps", "rapl": "cpu", "nvml": "cuda:1"}


def capture(world, path, loads):
    """Record 4 s at each load. Return the log, and each window's start, end and true joules."""
    meter, _ = find_meter("auto", DEVICE[world.meter])
    assert meter.name == world.meter
    windows = []
    with meter.record(path) as at_edge:
        for watts in loads:
            window = timed("any", lambda w=watts: [world.work(0.04, w)], 3.99, "cpu", at_edge)
            windows.append((window["start"], window["end"], 4 * (world.idle_watts + watts)))
    return read_log(path), windows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DEVICE)
def test_known_joules_are_recovered(tmp_path, name):
    with World(tmp_path, name, idle_watts=20) as world:
        log, windows = capture(world, tmp_path / "logs" / "1", [0, 10, 25, 15, 30, 5, 0] * 3)
    assert (log.meter, log.path.stat().st_uid) == (name, os.getuid())
    # NVML's counter is up to a step late at each edge, and loses a little to each read.
    doubt, error = (0.1, 0.045) if name == "nvml" else (0.02, 0.015)
    assert log.doubt <= doubt
    for start, end, joules in windows:
        assert log.joules_between(start, end) == pytest.approx(joules, rel=error)


def test_reading_a_gpus_counter_loses_little_of_its_energy(tmp_path):
    with World(tmp_path, "nvml", idle_watts=100) as world:
        meter, _ = find_meter("auto", "cuda")
        began, world.gpu.counter_reads = world.seconds, 0
        with meter.record(tmp_path / "1"):
            clock.sleep(60)
        assert world.gpu.counter_reads <= world.seconds - began + 2  # the probe, and the first
    log = read_log(tmp_path / "1")
    assert log.joules / log.seconds == pytest.approx(100, rel=0.015)
    assert log.trace.joules / log.trace.seconds == pytest.approx(100, rel=0.001)


def test_a_gpu_with_only_the_counter_is_metered_by_it(tmp_path):
    with World(tmp_path, "nvml") as world:
        world.gpu.offers = {"driver", "counter"}
        log, [(start, end, joules)] = capture(world, tmp_path / "1", [200])
    assert not log.trace and log.joules_between(start, end) == pytest.approx(joules, rel=0.04)


@pytest.mark.parametrize("name", DEVICE)
def test_the_log_covers_even_a_very_short_block(tmp_path, name):
    with World(tmp_path, name) as world, find_meter(name, DEVICE[name])[0].record(tmp_path / "1"):
        start = clock.now()
        world.work(0.01, 0)
    joules = read_log(tmp_path / "1").joules_between(start, start + 0.01)
    assert joules == pytest.approx(0.02, rel=0.3)


def test_changes_of_idle_power_and_pressure_reach_the_log(tmp_path):
    with World(tmp_path) as world, find_meter("auto", "cpu")[0].record(tmp_path / "1"):
        start = clock.now()
        clock.sleep(5)
        world.idle_watts, world.thermal_pressure = 3.0, "Heavy"
        clock.sleep(5)
    log = read_log(tmp_path / "1")
    windows = [(start + 1, start + 4), (start + 6, start + 9)]
    assert [log.joules_between(*window) for window in windows] == pytest.approx([6, 9], rel=1e-3)
    assert [log.pressure_between(*window) for window in windows] == ["Nominal", "Heavy"]


@pytest.mark.parametrize(
    ("zones", "field"),
    [
        ([("package-0", 0.7), ("package-1", 0.3)], "package-0 + package-1"),
        ([("package-0-die-0", 1), ("package-0-die-1", 1)], "package-0-die-0"),
        ([("package-0-die-0", 0.6), ("package-0-die-1", 0.4)], "package-0-die-0 + package-0-die-1"),
        ([("psys", 1)], "psys"),
    ],
)
def test_rapl_counts_each_joule_once(tmp_path, zones, field):
    tree = {f"intel-rapl/intel-rapl:{number}": zone for number, zone in enumerate(zones)}
    with World(tmp_path, "rapl", zones=tree) as world:
        log, [(start, end, joules)] = capture(world, tmp_path / "1", [40])
    assert log.field == field
    assert log.joules_between(start, end) == pytest.approx(joules, rel=0.02)


@pytest.mark.parametrize(
    ("lacking", "field"), [({"counter"}, "instant power"), ({"counter", "instant"}, "power usage")]
)
def test_a_gpu_without_the_counter_is_metered_by_its_power(tmp_path, lacking, field):
    with World(tmp_path, "nvml") as world:
        world.gpu.offers -= lacking
        log, [(start, end, joules)] = capture(world, tmp_path / "1", [200])
    assert (log.field, world.gpu.sessions) == (field, 0)
    assert log.joules_between(start, end) == pytest.approx(joules, rel=0.01)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mig": True}, "MIG"),
        ({"gpus": {f"MIG-{UUID}": "slice"}}, "MIG"),
        ({"gpus": {}}, "Not Found"),
        ({"offers": {"driver"}}, "neither energy nor power"),
        ({"offers": set()}, "Driver Not Loaded"),
    ],
)
def test_gpus_that_cannot_be_metered(tmp_path, change, cause):
    with World(tmp_path, "nvml") as world:
        vars(world.gpu).update(change)
        meter, why = find_meter("auto", "cuda")
    assert meter is None and cause in why and world.gpu.sessions == 0


def test_the_gpu_is_the_one_that_torch_uses(monkeypatch):
    gpus = {"cuda:1": SimpleNamespace(uuid=UUID)}
    torch = SimpleNamespace(cuda=SimpleNamespace(get_device_properties=gpus.get))
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert nvml.cuda_uuid("cuda:1") == UUID


@pytest.mark.parametrize(
    ("machine", "name", "device", "why_none", "why_error"),
    [
        ({"meter": None}, "powermetrics", "cpu", "Joules need", "comes with macOS"),
        ({"meter": None}, "rapl", "cpu", "Joules need", "no RAPL"),
        ({"meter": "rapl"}, "rapl", "cuda", "NVML did not start", "does not cover work on cuda"),
        ({"meter": "nvml"}, "nvml", "cpu", "Joules need", "does not cover work on cpu"),
        ({"meter": "rapl", "idle_watts": 0}, "rapl", "cpu", "all zero", "all zero"),
        ({"password": "x"}, "powermetrics", "mps", "in a terminal", "NOPASSWD"),
        ({"chip": "virtual"}, "powermetrics", "cpu", "virtual machine", "virtual machine"),
        ({"chip": "cpu-stuck"}, "powermetrics", "cpu", "stuck at 0", "stuck at 0"),
        ({"chip": "intel"}, "powermetrics", "mps", "Intel Mac", "Intel Mac"),
    ],
)
def test_no_meter_is_explained_and_by_name_is_an_error(
    tmp_path, machine, name, device, why_none, why_error
):
    with World(tmp_path, **machine) as world:
        meter, why = find_meter("auto", device)
        with pytest.raises(JouleRouteError, match=why_error):
            find_meter(name, device)
    assert meter is None and why_none in why
    assert "/tmp" not in why and str(tmp_path) not in why
    assert all(call[0] == "-n" for call in world.sudo_calls())


def test_none_touches_nothing_and_a_misspelt_name_is_an_error(tmp_path):
    with World(tmp_path) as world, permission("none", "cpu"):
        assert find_meter("none", "cpu")[0] is None
        with pytest.raises(JouleRouteError, match="No meter is named 'rapel'"):
            find_meter("rapel", "cpu")
    assert not world.sudo_calls()


def test_a_new_meter_is_one_file_and_one_row(monkeypatch):
    @contextmanager
    def sample_into(path):
        path.write_text("plug")
        yield

    def read(text, path):
        ones = np.ones(3)
        return PowerLog(path, "plug", "wall", np.arange(4.0), ones, ones, ones < 0, 0)

    plug = SimpleNamespace(TITLE="Plug", NEEDS="a smart plug", DEVICES=("xpu",), read=read)
    plug.find = lambda device: Meter("plug", 0.1, ".log", "The wall socket.", sample_into)
    monkeypatch.setitem(METERS, "plug", plug)
    meter, about = find_meter("auto", "xpu")
    assert (meter.name, meter.interval, about) == ("plug", 1, "The wall socket.")
    assert "or a smart plug (Plug)" in find_meter("auto", "tpu")[1]
    assert Settings("").changed({"meter": "plug"}).meter == "plug"


def test_the_root_sampler_outlives_a_failed_read(monkeypatch, capsys):
    read = mock.Mock(side_effect=[[1], [2], OSError(), [4], KeyboardInterrupt()])
    monkeypatch.setattr(rapl_sampler, "read", read)
    monkeypatch.setattr(rapl_sampler, "signal", mock.Mock())
    with pytest.raises(KeyboardInterrupt):
        rapl_sampler.main("0", "header", "counter")
    assert [line.split(",")[1] for line in capsys.readouterr().out.split()[1:]] == ["2", "4"]


def test_a_log_is_never_overwritten(tmp_path):
    (tmp_path / "1").write_text("evidence")
    with World(tmp_path, "rapl"):
        meter, _ = find_meter("rapl", "cpu")
        with (
            pytest.raises(JouleRouteError, match="never overwritten"),
            meter.record(tmp_path / "1"),
        ):
            pass
    assert (tmp_path / "1").read_text() == "evidence"


@pytest.mark.parametrize(
    ("script", "patience", "cause"),
    [
        ("echo no such sampler >&2; echo Second underflow occured. >&2", 60, "no such sampler"),
        ("exec sleep 600", 1, "no new sample"),
    ],
)
def test_a_broken_sampler_is_reported_and_leaves_no_log(
    tmp_path, monkeypatch, script, patience, cause
):
    with World(tmp_path), monkeypatch.context() as patch:
        meter, _ = find_meter("auto", "cpu")
        (tmp_path / "bin" / "powermetrics").write_text(f"#!/bin/sh\n{script}\n")
        patch.setattr(sampler, "PATIENCE", patience)
        with pytest.raises(JouleRouteError, match=cause), meter.record(tmp_path / "1"):
            pass
    assert not (tmp_path / "1").exists()


def test_the_real_clock_polls_and_reports_a_failed_poll():
    polled = threading.Event()

    def fail():
        polled.set()
        raise OSError("counter gone")

    with pytest.raises(OSError, match="counter gone"), clock.every(0.001, fail):
        assert polled.wait(60)
