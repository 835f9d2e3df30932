"""A Mac's path, on a pretend MPS device and the powermetrics stand-in."""

import multiprocessing
import pickle
import warnings

import numpy as np
import pytest
import torch

import known_power
import tiny
from jouleroute import EarlyExitClassifier, JouleRouteError, Router, run_study
from jouleroute.devices import choose_device
from jouleroute.tables.verify import verify
from notebooks import composed
from standins.mps import pretend_mps
from stored import STORED

TEXTS = (STORED / "texts.txt").read_text().splitlines()
INHERITED = []  # what a fork finds in its memory, and is not sent


def test_the_pretend_device_refuses_what_mps_does():
    with pretend_mps():
        there = torch.ones(2).to("mps") * 2
        assert there.device.type == "mps" and there.cpu().double().numpy().tolist() == [2, 2]
        for refused, cause in [
            (there.double, "float64"),
            (lambda: torch.from_numpy(np.ones(2)).to("mps"), "float64"),
            (lambda: torch.tensor(np.ones(2), device="mps"), "float64"),
            (there.numpy, "numpy"),
            (lambda: there + torch.ones(2), "same device"),
        ]:
            with pytest.raises((TypeError, RuntimeError), match=cause):
                refused()


def test_the_study_runs_on_mps_and_reports_its_joules(
    tiny_study, tmp_path, monkeypatch, no_kernels
):
    quick = {"seeds": [0], "captures": 1, "depths": [4], "thresholds": [0.2], "measure_rows": 60}
    with (
        pretend_mps() as device,
        known_power.install(tmp_path / "world", "powermetrics", monkeypatch.setattr),
    ):
        run = run_study(
            tiny_study, out=tmp_path / "run", report=False, device="auto", meter="auto", **quick
        )
    assert device.operations > 1000 and run.measurement("live")["hardware"]["device"] == "mps"
    outputs, depths = run.outputs("report"), run.table("depth_costs")
    tokens = outputs.tokens[np.isin(outputs.ids, run.measurement("depths")["ids"])].mean()
    np.testing.assert_allclose(depths.net_joules, known_power.joules(tokens, depths.depth), 0.03)
    rivals = run.table("rivals")
    assert "float16" in set(rivals.arithmetic) and (rivals.net_joules > 0).all()  # TF-IDF too
    source = composed(run)
    assert "GPU and Neural Engine" in source and "whole chip" not in source
    verify(run.folder)


def route(pickled):
    with warnings.catch_warnings(record=True, action="always") as warned:
        router = pickle.loads(pickled)
        return router(TEXTS), router.threshold, [str(warning.message) for warning in warned]


def in_a_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(300)  # only a failure takes so long


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_forked_worker_routes_on_the_cpu_under_the_certificate(heads_run, precision):
    on_cpu = Router.load(heads_run / "router", device="cpu")
    with pretend_mps():
        router = Router.load(heads_run / "router", precision=precision)
        if precision == "float16":  # as if it had been certified with a looser threshold
            router.threshold = router.guarantee.thresholds["float16"] = 0.69
        decisions, threshold, warned = in_a_fork(route, pickle.dumps(router))
    assert [one[:2] for one in decisions] == [one[:2] for one in on_cpu(TEXTS)]
    assert threshold == on_cpu.threshold < 0.69
    (warning,) = warned  # and none that it is uncertified
    assert "forked" in warning and "Using the CPU" in warning


def test_int8_takes_the_cpu_when_the_device_is_left_to_choose(heads_run):
    with pretend_mps():
        assert Router.load(heads_run / "router", precision="int8").model.device == "cpu"
        with pytest.raises(JouleRouteError, match="int8 needs the CPU"):
            Router.load(heads_run / "router", device="mps", precision="int8")


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_router_pickled_on_a_mac_opens_on_a_machine_with_no_gpu(heads_run, precision):
    with pretend_mps(), warnings.catch_warnings(action="ignore"):
        router = Router.load(heads_run / "router", precision=precision)
        assert router.model.device == "mps"
        pickled = pickle.dumps(router)
    decisions, _, warned = route(pickled)
    assert decisions == Router.load(heads_run / "router")(TEXTS) and not warned


def test_a_classifier_pickled_on_a_mac_opens_on_a_machine_with_no_gpu(tmp_path):
    texts, labels = TEXTS[:30], ["a", "b"] * 15
    with pretend_mps(), warnings.catch_warnings(action="ignore"):
        fitted = EarlyExitClassifier(tiny.save(tmp_path, "bert")).fit(texts, labels)
        assert fitted.router_.model.device == "mps"
        pickled, expected = pickle.dumps(fitted), fitted.predict_proba(texts)
    np.testing.assert_allclose(pickle.loads(pickled).predict_proba(texts), expected, atol=1e-3)


def route_inherited():
    return INHERITED[0](TEXTS)


def test_a_forked_process_is_told_how_to_get_a_gpu(heads_run):
    with pretend_mps():
        assert choose_device() == "mps" and in_a_fork(choose_device) == "cpu"
        with pytest.raises(JouleRouteError, match="forked.*spawn"):
            in_a_fork(choose_device, "mps")
        INHERITED[:] = [Router.load(heads_run / "router")]
        with pytest.raises(JouleRouteError, match="forked.*spawn"):
            in_a_fork(route_inherited)
