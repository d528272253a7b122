"""Writes an ONNX graph, one operator at a time. A tensor is known by its name.

torch's default exporter writes only opsets that are too high for Unity.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

# What Unity's own trainer writes, and what a user's layers may need elsewhere.
OPSET, CURRENT_OPSET = 9, 18
_IR_VERSIONS = {OPSET: 4, CURRENT_OPSET: 8}
BATCH = "batch"
_INCLUDED = "encoder/"


class Graph:
    """A graph under construction. A method that adds an operator returns its output's name."""

    def __init__(self, opset: int = OPSET) -> None:
        self.opset = opset
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> str:
        """Declare an input [batch, *shape]."""
        self._inputs.append(_declared(name, [BATCH, *shape], dtype))
        return name

    def output(self, name: str, tensor: str, shape: Sequence[int], dtype: str = "float32") -> None:
        """Declare `tensor` as the output `name`, which is [batch, *shape]."""
        self._nodes.append(helper.make_node("Identity", [tensor], [name]))
        self._outputs.append(_declared(name, [BATCH, *shape], dtype))

    def constant_output(self, name: str, values: ArrayLike) -> None:
        """Declare an initializer that is itself an output, where Unity looks for its constants."""
        array = np.asarray(values, np.float32)
        self._constants.append(numpy_helper.from_array(array, name))
        self._outputs.append(_declared(name, array.shape, "float32"))

    def constant(self, values: ArrayLike, dtype: str = "float32", least_axes: int = 1) -> str:
        """Add an initializer."""
        name = f"constant_{len(self._constants)}"
        array = np.array(values, dtype, order="C", ndmin=least_axes)
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def op(self, kind: str, *inputs: str | ArrayLike, **attributes: Any) -> str:
        """Add an operator. An input that is not a tensor's name becomes a float constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        result = f"{kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [result], **attributes))
        return result

    def cast(self, tensor: str, dtype: str) -> str:
        """Convert a tensor to a NumPy dtype."""
        return self.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, tensor: str, shape: Sequence[int]) -> str:
        """Reshape a tensor to [batch, *shape]."""
        return self.op("Reshape", tensor, self.constant([-1, *shape], "int64"))

    def columns(self, tensor: str, start: int, count: int, axis: int = 1) -> str:
        """Slice `count` entries along `axis`, from `start` on."""
        settings = {"starts": [start], "ends": [start + count], "axes": [axis]}
        return self._with_settings("Slice", tensor, settings, "int64")

    def clip(self, tensor: str, low: float, high: float) -> str:
        """Limit a tensor's values."""
        return self._with_settings("Clip", tensor, {"min": float(low), "max": float(high)})

    def row_means(self, tensor: str) -> str:
        """Return the mean [rows, 1] of each row."""
        return self._with_settings("ReduceMean", tensor, {"axes": [1]}, "int64")

    def join(self, tensors: Sequence[str], axis: int = 1) -> str:
        """Concatenate one or more tensors."""
        return tensors[0] if len(tensors) == 1 else self.op("Concat", *tensors, axis=axis)

    def include(self, model: bytes, tensors: Mapping[str, str]) -> list[str]:
        """Apply a serialised model to the `tensors` that its inputs name. Return its outputs."""
        inner = onnx.compose.add_prefix(onnx.load_from_string(model), _INCLUDED).graph
        self._constants += inner.initializer
        for each in inner.input:
            given = tensors[each.name.removeprefix(_INCLUDED)]
            self._nodes.append(helper.make_node("Identity", [given], [each.name]))
        self._nodes += inner.node
        return [str(each.name) for each in inner.output]

    def model(self) -> onnx.ModelProto:
        """Return the finished graph as a model."""
        graph = helper.make_graph(
            self._nodes, "policy", self._inputs, self._outputs, self._constants
        )
        return helper.make_model(
            graph,
            producer_name="marl-harness",
            ir_version=_IR_VERSIONS[self.opset],
            opset_imports=[helper.make_opsetid("", self.opset)],
        )

    def _with_settings(
        self, kind: str, tensor: str, settings: Mapping[str, Any], dtype: str = "float32"
    ) -> str:
        """Add an operator whose settings are attributes in the old opset, and else inputs."""
        if self.opset == OPSET:
            return self.op(kind, tensor, **settings)
        inputs = [self.constant(each, dtype, np.ndim(each)) for each in settings.values()]
        return self.op(kind, tensor, *inputs)


def _declared(name: str, shape: Sequence[int | str], dtype: str) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, list(shape))
