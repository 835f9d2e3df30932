"""The ONNX model that a trace writes into. Importing onnx is slow, and float32 never needs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from jouleroute.backbones.tracing import Value

_RUNTIMES_OWN = ("FastGelu", "FusedMatMul", "Gelu", "MatMulIntegerToFloat")


class Graph:
    """A model being written. With `int8`, a block's products are in integers."""

    def __init__(self, int8: bool = False, int8_tables: bool = False):
        self.int8, self.int8_tables = int8, int8_tables
        self.model = onnx.ModelProto(ir_version=8, producer_name="jouleroute")
        self.model.opset_import.add(domain="", version=17)
        self.model.opset_import.add(domain="com.microsoft", version=1)
        self.model.graph.name = "router"
        self._scope, self._names = self.model.graph, map(str, count())

    def input(self, name: str, kind: Any, shape: Sequence[str | int]) -> Value:
        self.model.graph.input.append(_declared(name, kind, shape))
        return Value(self, name)

    def output(self, value: Value, name: str, kind: Any, shape: Sequence[str | int]) -> None:
        self._scope.node.append(helper.make_node("Identity", [value.name], [name]))
        self._scope.output.append(_declared(name, kind, shape))

    def constant(self, content: Any, name: str | None = None) -> Value:
        array = np.asarray(content.detach().cpu() if isinstance(content, Tensor) else content)
        array, name = array.astype("f4") if array.dtype == "f8" else array, name or self._name()
        # ONNX Runtime copies a branch for each `If` around it, so matrices stay outside them all.
        scope = self.model.graph if array.ndim > 1 else self._scope
        scope.initializer.append(numpy_helper.from_array(array, name))
        return Value(self, name)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node. Inputs that are not values become constants."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[Value]:
        given = [(x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        names = [self._name() for _ in range(outputs)]
        domain = "com.microsoft" if operator in _RUNTIMES_OWN else None
        self._scope.node.append(
            helper.make_node(operator, given, names, domain=domain, **attributes)
        )
        return [Value(self, name) for name in names]

    def cast(self, value: Value, kind: Any) -> Value:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def choose(
        self, condition: Value, kinds: Sequence[Any], *branches: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """An `If`: only the first of two branches runs when `condition` holds, else the second."""
        results = self.several(len(kinds), "If", condition)
        node = self._scope.node[-1]
        for name, branch in zip(("then_branch", "else_branch"), branches, strict=True):
            with self._inside(node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g):
                for value, kind in zip(branch(), kinds, strict=True):
                    copy = self("Identity", value)  # a branch may not return its parent's value
                    self._scope.output.append(_declared(copy.name, kind, None))
        return results

    @contextmanager
    def _inside(self, branch: onnx.GraphProto) -> Iterator[None]:
        outer, self._scope, branch.name = self._scope, branch, self._name()
        yield
        self._scope = outer

    def _name(self) -> str:
        return next(self._names)


def _declared(name: str, kind: Any, shape: Sequence[str | int] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape
    )
