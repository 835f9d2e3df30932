"""Threads take turns on MPS. The stand-in is a model on the CPU that says it is on MPS."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, BrokenBarrierError

import pytest

from jouleroute import Gate, Router
from routers import CLASSES, TEXTS, taught


# The wait only gives the second thread time to get in. No speed of machine can fail the test.
@pytest.mark.parametrize(("device", "wait", "together"), [("mps", 1, False), ("cpu", 120, True)])
def test_two_routers_never_use_mps_at_once(tmp_path, monkeypatch, device, wait, together):
    plain = taught(tmp_path, "bert", Gate("entropy", 0.6))
    expected, backbone = plain(TEXTS[:5]), plain.model.backbone
    both_inside, met, embed = Barrier(2), [], backbone.embed

    def meeting(*arguments):
        try:
            both_inside.wait(wait)
            met.append(True)
        except BrokenBarrierError:
            met.append(False)
        return embed(*arguments)

    monkeypatch.setattr(backbone, "embed", meeting)
    model = replace(plain.model, device=device)
    routers = [Router.from_model(model, plain.heads, CLASSES, plain.gate) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda router: router(TEXTS[:5]), routers)) == [expected] * 2
    assert met == [together] * 2
