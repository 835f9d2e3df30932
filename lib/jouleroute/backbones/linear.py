"""The linear layers, where nearly all the time goes, in each precision.

Each also takes a `tracing.Value` in place of a tensor, and then adds nodes to its graph.
"""

import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jouleroute.backbones.sessions import open_session
from jouleroute.errors import JouleRouteError

Layer = Callable[[Tensor], Tensor]
PRECISIONS = ("float32", "int8", "float16")
INT8 = "int8-7bit"  # a certificate for plain "int8" is for the 8-bit weights of an earlier release


@cache
def has_onednn() -> bool:
    """Whether oneDNN's prepacked product is here and right. PyTorch does not promise to keep it."""
    if not (torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"):
        return False
    weight, x = torch.arange(6.0).reshape(2, 3), torch.eye(3)
    try:
        return torch.equal(_prepacked(weight, torch.ones(2))(x), weight.T + 1)
    except (AttributeError, RuntimeError, TypeError):
        return False


def fast_precision(device: str) -> str | None:
    """The cheaper precision that this device offers."""
    return "int8" if device == "cpu" else "float16"


def arithmetic(precision: str, device: str) -> str:
    """Name the arithmetic that `precision` means here. Certificates and caches are keyed by it."""
    if precision not in PRECISIONS:
        raise JouleRouteError(f"No precision {precision!r}. Choose {', '.join(PRECISIONS)}.")
    if precision == "float16" and device == "cpu":
        raise JouleRouteError("float16 is for a GPU. On a CPU, use float32 or int8.")
    if precision == "int8" and device != "cpu":
        raise JouleRouteError("int8 needs the CPU as the device. On a GPU, use float16.")
    return INT8 if precision == "int8" else precision


def kernel(weight: Tensor, bias: Tensor, arithmetic: str) -> Layer:
    """x @ weight.T + bias, as fast as this device does it."""
    if arithmetic.startswith("int8"):
        return _int8(weight, bias)
    if weight.device.type == "cpu" and has_onednn():
        # PyTorch's default, MKL, leaves half of an AMD processor unused and repacks every call.
        return _prepacked(weight, bias)

    def multiply(x: Any) -> Any:
        return F.linear(x, weight, bias) if isinstance(x, Tensor) else x.block_product(weight, bias)

    return multiply


def joiner(arithmetic: str) -> Callable[..., Layer]:
    """A function that fuses linear modules with one input into one matrix product."""

    def join(*modules: torch.nn.Linear) -> Layer:
        weight = torch.cat([module.weight.detach() for module in modules])
        bias = torch.cat(
            [weight.new_zeros(m.out_features) if m.bias is None else m.bias for m in modules]
        )
        return kernel(weight, bias, arithmetic)

    return join


def integer_product(integers: Tensor, scales: Tensor) -> Layer:
    """(x - 128) @ (integers * scales).T in float32, for x in uint8."""
    from jouleroute.backbones.tracing import Graph

    graph = Graph()
    x = graph.input("x", "u1", ["tokens", integers.shape[1]])
    product = graph("MatMulIntegerToFloat", x, integers.T, 1.0, scales, np.uint8(128))
    graph.output(product, "y", "f4", ["tokens", len(scales)])
    session = open_session(graph.model.SerializeToString(), torch.get_num_threads())
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _prepacked(weight: Tensor, bias: Tensor) -> Layer:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 1024)

    def multiply(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x.block_product(packed.to_dense(), bias)
        return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")

    return multiply


def _int8(weight: Tensor, bias: Tensor) -> Callable[[Any], Any]:
    from jouleroute.backbones.tracing import int8_product, int8_weights

    arrays = int8_weights(weight, bias)

    def multiply(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return int8_product(x, **arrays)
        session = _int8_session(torch.get_num_threads())
        return torch.from_numpy(session.run(None, {"x": x.numpy(), **arrays})[0])

    return multiply


@cache
def _int8_session(threads: int) -> Any:
    """The graph's own product, for one layer at a time: for features, and for decoders."""
    from jouleroute.backbones.tracing import Graph, int8_product

    graph = Graph()
    x, integers = graph.input("x", "f4", ["n", "in"]), graph.input("integers", "i1", ["in", "out"])
    scales, bias = (graph.input(name, "f4", ["out"]) for name in ("scales", "bias"))
    graph.output(int8_product(x, integers, scales, bias), "y", "f4", ["n", "out"])
    # Its threads sleep between products, since PyTorch's need the cores then.
    return open_session(graph.model.SerializeToString(), threads, spin=False)
