"""Turn the forward pass into an ONNX graph by running it on values that only record operators.

So each architecture is described once, and the graph cannot drift from the model. PyTorch's own
exporter cannot do this: it has no per-token int8 product, and no branch that drops rows.

onnx is slow to import, so routing in float32 must not import this module.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import Tensor

from jouleroute.errors import JouleRouteError

# Without VNNI, x86 adds each two products of a uint8 and a weight in 16 bits, and saturates.
# 2 * 255 * 63 fits, so 7-bit weights give the same integers on every CPU.
LARGEST_WEIGHT = 63
_LEAST_GELU = -0.17
_RUNTIMES_OWN = ("FastGelu", "FusedMatMul", "Gelu", "MatMulIntegerToFloat")  # not in the standard
_DOMAINS = dict.fromkeys(_RUNTIMES_OWN, "com.microsoft") | {"LabelEncoder": "ai.onnx.ml"}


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
        return self.graph("Less", self, _as_float(other))

    def __ge__(self, other: Any) -> "Value":
        return self.graph("GreaterOrEqual", self, _as_float(other))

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
        return self.graph("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def chunk(self, parts: int, dim: int) -> list["Value"]:
        return self.graph.several(parts, "Split", self, axis=dim)

    def block_product(self, weight: Tensor, bias: Tensor) -> "Value":
        """A linear layer of a block, in the graph's precision. Heads stay in float32."""
        if self.graph.int8:
            return int8_product(self, **int8_weights(weight, bias))
        return _linear(self, weight, bias)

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


def _as_float(value: Any) -> Any:
    return value if isinstance(value, Value) else float(value)


def quantised(matrix: Tensor, largest: int = LARGEST_WEIGHT) -> tuple[Tensor, Tensor]:
    """Integers, and a scale for each row."""
    scales = matrix.abs().amax(1).clamp_min(1e-12) / largest
    return (matrix / scales[:, None]).round().to(torch.int8), scales


def int8_weights(weight: Tensor, bias: Tensor) -> dict[str, np.ndarray]:
    """A linear layer as the arguments of `int8_product`."""
    integers, scales = quantised(weight)
    fixed = {"integers": integers.T.contiguous(), "scales": scales, "bias": bias.detach()}
    return {name: tensor.numpy() for name, tensor in fixed.items()}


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


class Graph:
    """A model being written. With `int8`, a block's products are in integers."""

    def __init__(self, int8: bool = False, int8_tables: bool = False):
        self.int8, self.int8_tables = int8, int8_tables
        self.model = onnx.ModelProto(ir_version=8, producer_name="jouleroute")
        self.model.opset_import.add(domain="", version=17)
        self.model.opset_import.add(domain="com.microsoft", version=1)
        self.model.opset_import.add(domain="ai.onnx.ml", version=2)
        self.model.graph.name = "router"
        self._scope = self.model.graph  # where nodes go
        self._matrices = self.model.graph
        self._names = map(str, count())

    def keep_weights_here(self) -> None:
        """Store later matrices in the present branch, which is next to the products that use them.

        ONNX Runtime holds a branch twice, so the large table of words should come before this.
        """
        self._matrices = self._scope

    def input(self, name: str, kind: Any, shape: Sequence[str | int]) -> Value:
        self.model.graph.input.append(_declared(name, kind, shape))
        return Value(self, name)

    def output(self, value: Value, name: str, kind: Any, shape: Sequence[str | int]) -> None:
        self._scope.node.append(helper.make_node("Identity", [value.name], [name]))
        self._scope.output.append(_declared(name, kind, shape))

    def constant(self, content: Any, name: str | None = None) -> Value:
        array = np.asarray(content.detach().cpu() if isinstance(content, Tensor) else content)
        array, name = array.astype("f4") if array.dtype == "f8" else array, name or self._name()
        scope = self._matrices if array.ndim > 1 else self._scope
        scope.initializer.append(numpy_helper.from_array(array, name))
        return Value(self, name)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node. Inputs that are not values become constants."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[Value]:
        given = [(x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        names = [self._name() for _ in range(outputs)]
        node = helper.make_node(operator, given, names, domain=_DOMAINS.get(operator), **attributes)
        self._scope.node.append(node)
        return [Value(self, name) for name in names]

    def choose(
        self, condition: Value, kinds: Sequence[Any], *branches: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """An `If`: only the first of two branches runs when `condition` holds, else the second."""
        results = self.several(len(kinds), "If", condition)
        outer, matrices = self._scope, self._matrices
        node = outer.node[-1]
        for name, branch in zip(("then_branch", "else_branch"), branches, strict=True):
            self._scope = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            self._scope.name = self._name()
            for value, kind in zip(branch(), kinds, strict=True):
                copy = self("Identity", value)  # a branch may not return its parent's value
                self._scope.output.append(_declared(copy.name, kind, None))
        self._scope, self._matrices = outer, matrices
        return results

    def _name(self) -> str:
        return next(self._names)


def _declared(name: str, kind: Any, shape: Sequence[str | int] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape
    )
