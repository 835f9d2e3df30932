"""Turn the forward pass into an ONNX graph by running it on values that only record operators.

So each architecture is described once, and the graph cannot drift from the model. PyTorch's own
exporter cannot do this: it has no per-token int8 product, and no branch that drops rows.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jouleroute.errors import JouleRouteError

if TYPE_CHECKING:
    from jouleroute.backbones.onnx_graph import Graph

# Without VNNI, x86 adds each two products of a uint8 and a weight in 16 bits, and saturates.
# 2 * 255 * 63 fits, so 7-bit weights give the same integers on every CPU.
LARGEST_WEIGHT = 63
_LEAST_GELU = -0.17


class Value:
    """A tensor in a graph. It takes the few PyTorch calls that the encoders make."""

    def __init__(self, graph: "Graph", name: str):
        self.graph, self.name = graph, name
        self.floor: float | None = None  # no element is below it, where that is known

    def __add__(self, other: Any) -> "Value":
        return self.graph("Add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.graph("Sub", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.graph("Mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.graph("Div", self, other)

    def __lt__(self, other: Any) -> "Value":
        return self.graph("Less", self, other if isinstance(other, Value) else float(other))

    def __ge__(self, other: Any) -> "Value":
        return self.graph(
            "GreaterOrEqual", self, other if isinstance(other, Value) else float(other)
        )

    def __and__(self, other: "Value") -> "Value":
        return self.graph("And", self, other)

    def __or__(self, other: "Value") -> "Value":
        return self.graph("Or", self, other)

    add_ = __radd__ = __add__
    __rmul__ = __mul__

    def take(self, index: Any, axis: int = 0) -> "Value":
        return self.graph("Gather", self, index, axis=axis)

    def reshape(self, *shape: int) -> "Value":
        """A 0 keeps that axis as it is."""
        return self.graph("Reshape", self, shape)

    def cast(self, kind: Any) -> "Value":
        return self.graph.cast(self, kind)

    def chunk(self, parts: int, dim: int) -> list["Value"]:
        return self.graph.several(parts, "Split", self, axis=dim)

    def to(self, *_: Any) -> "Value":
        return self  # the graph is in float32 throughout

    float = to

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any, kwargs: Any = None
    ) -> "Value":
        if function not in _FUNCTIONS:
            raise JouleRouteError(
                f"This model uses {function.__name__}, which cannot be exported or run in int8. "
                "Serve its router in float32, with `jouleroute route` or `Router.load`."
            )
        return _FUNCTIONS[function](*args, **kwargs or {})


def quantised(matrix: Tensor, largest: int = LARGEST_WEIGHT) -> tuple[Tensor, Tensor]:
    """Integers, and a scale for each row."""
    scales = matrix.abs().amax(1).clamp_min(1e-12) / largest
    return (matrix / scales[:, None]).round().to(torch.int8), scales


def int8_product(x: Value, integers: Any, scales: Any, bias: Any) -> Value:
    """x @ (integers * scales) + bias. Each token has its own scale, so none affects another."""
    graph = x.graph
    if x.floor is None:
        largest = graph("ReduceMax", graph("Abs", x), axes=[1])
    else:  # saves a pass over the widest matrix
        largest = graph("Max", graph("ReduceMax", x, axes=[1]), -x.floor)
    levels = graph("QuantizeLinear", x / largest, 1 / 127, np.uint8(128))
    # The operator's schema allows no scale for each row, so those are applied after it.
    product = graph("MatMulIntegerToFloat", levels, integers, 1.0, scales / 127.0, np.uint8(128))
    return product * largest + bias


def _linear(x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    return x.graph("Gemm", x, weight, *([] if bias is None else [bias]), transB=1)


def _embedding(ids: Value, weight: Tensor, *_: Any, **__: Any) -> Value:
    graph = ids.graph
    if not graph.int8_tables or len(weight) < 10_000:  # only the words' table is worth it
        return graph.constant(weight).take(ids)
    integers, scales = quantised(weight, 127)
    return graph.constant(integers).take(ids).cast("f4") * graph.constant(scales[:, None]).take(ids)


def _layer_norm(x: Value, shape: Any, weight: Tensor, bias: Tensor | None, eps: float) -> Value:
    # Left apart from the sum before it: the fused SkipLayerNormalization is several times slower.
    bias = torch.zeros_like(weight) if bias is None else bias
    return x.graph("LayerNormalization", x, weight, bias, epsilon=eps)


def _gelu(x: Value, approximate: str = "none") -> Value:
    result = x.graph("Gelu" if approximate == "none" else "FastGelu", x)
    result.floor = _LEAST_GELU
    return result


_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.gelu: _gelu,
    F.relu: lambda x, inplace=False: x.graph("Relu", x),
    F.silu: lambda x, inplace=False: x * x.graph("Sigmoid", x),
    torch.sigmoid: lambda x: x.graph("Sigmoid", x),
    torch.tanh: lambda x: x.graph("Tanh", x),
    torch.erf: lambda x: x.graph("Erf", x),
    torch.pow: lambda x, power: x.graph("Pow", x, float(power)),
}
