"""int8 that is calibrated on training texts."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import routers
import tiny
from jouleroute import Gate, Router
from jouleroute.backbones.loading import load_model
from jouleroute.backbones.rounding import calibrated, gptq
from jouleroute.backbones.sources import ModelSpec
from jouleroute.backbones.tracing import LARGEST_WEIGHT, quantised
from jouleroute.fitting.readable import DEFAULT
from jouleroute.models.heads import Heads
from jouleroute.routing import exports
from routers import TEXTS

GATE = Gate("entropy", 0.5)


def test_gptq_keeps_the_product_closer_than_rounding_each_weight_alone():
    torch.manual_seed(0)
    x = torch.randn(500, 12) @ torch.randn(12, 100) + 0.1 * torch.randn(500, 100)
    weight = torch.randn(30, 100)
    integers, scales = gptq(weight, x.T @ x)
    nearest, nearest_scales = quantised(weight)
    ours = (x @ (integers * scales - weight.T)).norm()
    theirs = (x @ (nearest.T * nearest_scales - weight.T)).norm()
    assert ours < theirs / 2
    assert integers.abs().max() <= LARGEST_WEIGHT


@pytest.fixture(scope="module", params=["bert", "modernbert"])
def built(request, tmp_path_factory):
    router = routers.taught(tmp_path_factory.mktemp("model"), request.param, GATE)
    int8 = calibrated(router.model, TEXTS[:100], router.depth)
    return exports.build(router, GATE, int8, False)


@pytest.mark.real
def test_on_a_real_model_it_has_under_two_thirds_of_plain_int8s_error():
    """Tiny models lack the few very large channels that make a real one hard to round."""
    model = load_model(ModelSpec(DEFAULT), "cpu")
    texts = tiny.sentences(300)
    weight = np.random.default_rng(0).normal(0, 0.05, (1, 50, 384)).astype("f4")
    heads = Heads("mean", (3,), weight, np.zeros((1, 50), "f4"))
    router = Router.from_model(model, heads, [*map(str, range(50))])
    exact = router.answers(texts[200:]).probabilities

    def error(int8):
        served = exports.build(router, router.gate, int8, False).router
        return np.abs(served.answers(texts[200:]).probabilities - exact).mean()

    assert error(calibrated(model, texts[:200], 3)) < error(True) * 2 / 3


def test_an_answer_does_not_depend_on_its_batch(built):
    texts = [*TEXTS[100:130], "hotel " * 60]
    together = built.router.run(texts, GATE)
    alone = [built.router.run([text], GATE) for text in texts]
    assert len(set(together.layer)) > 1
    assert [one.layer[0] for one in alone] == list(together.layer)
    assert np.allclose([one.probabilities[0] for one in alone], together.probabilities, atol=1e-5)


def matrices(graph):
    yield from (one for one in graph.initializer if len(one.dims) == 2)
    for node in graph.node:
        for attribute in node.attribute:
            yield from matrices(attribute.g)


def test_no_sum_of_two_products_can_saturate_without_vnni(built):
    integers = [
        one for one in matrices(built.graph.graph) if one.data_type == onnx.TensorProto.INT8
    ]
    assert len(integers) == 16
    assert (
        2 * 255 * max(np.abs(numpy_helper.to_array(one)).max().item() for one in integers) < 2**15
    )
