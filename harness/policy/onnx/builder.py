"""Writes an ONNX graph, one operator at a time. A tensor is known by its name.

torch's default exporter writes only opsets that are too high for Unity.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

# What Unity's own trainer writes.
OPSET, IR_VERSION = 9, 4
BATCH = "batch"


class Graph:
    """A graph under construction. A method that adds an operator returns its output's name."""

    def __init__(self) -> None:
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

    def constant(self, values: ArrayLike, dtype: str = "float32") -> str:
        """Add an initializer."""
        name = f"constant_{len(self._constants)}"
        array = np.ascontiguousarray(values, dtype)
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
        return self.op("Slice", tensor, axes=[axis], starts=[start], ends=[start + count])

    def join(self, tensors: Sequence[str], axis: int = 1) -> str:
        """Concatenate one or more tensors."""
        return tensors[0] if len(tensors) == 1 else self.op("Concat", *tensors, axis=axis)

    def include(self, model: bytes, tensor: str) -> str:
        """Apply a serialised model that has one input and one output."""
        inner = onnx.compose.add_prefix(onnx.load_from_string(model), "encoder/").graph
        self._constants += inner.initializer
        self._nodes.append(helper.make_node("Identity", [tensor], [inner.input[0].name]))
        self._nodes += inner.node
        return str(inner.output[0].name)

    def model(self) -> onnx.ModelProto:
        """Return the finished graph as a model of opset `OPSET`."""
        graph = helper.make_graph(
            self._nodes, "policy", self._inputs, self._outputs, self._constants
        )
        return helper.make_model(
            graph,
            producer_name="marl-harness",
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )


def _declared(name: str, shape: Sequence[int | str], dtype: str) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, list(shape))
