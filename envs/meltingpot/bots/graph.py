"""Reads the step function of a bot's SavedModel as a graph of operations, without TensorFlow."""

import graphlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf import empty_pb2, unknown_fields
from tensorboard.compat.proto import meta_graph_pb2, types_pb2

CONSTANT, INPUT = "Const", "Input"
_META_GRAPH_FIELD = 2
# For each type: its dtype, and the field that holds a tensor's values if they are not raw bytes.
_TYPES = {
    types_pb2.DT_FLOAT: ("<f4", "float_val"),
    types_pb2.DT_INT32: ("<i4", "int_val"),
    types_pb2.DT_INT64: ("<i8", "int64_val"),
    types_pb2.DT_UINT32: ("<u4", "uint32_val"),
    types_pb2.DT_BOOL: ("?", "bool_val"),
}
_IDENTITIES = {"Identity", "IdentityN", "PreventGradient", "StopGradient"}
# The converter from JAX computes shapes and indices with these, from constants.
_FOLDED: dict[str, Callable[..., Any]] = {
    "Pack": lambda *parts: np.stack(parts),
    "Range": np.arange,
    "Reshape": np.reshape,
    "BroadcastTo": np.broadcast_to,
    "Less": np.less,
    "AddV2": np.add,
    "SelectV2": np.where,
}


class UnknownModelError(Exception):
    """A SavedModel is well formed, but is not a network that we can play. The text says why."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One output of an operation, a constant, or one of the step function's inputs."""

    op: str
    inputs: tuple["Node", ...] = ()
    # A constant's array, an input's name, or else the number of the operation's output.
    value: Any = 0
    attributes: Mapping[str, Any] = field(default_factory=dict)
    # The names of the inputs that it depends on.
    sources: frozenset[str] = frozenset()


def read_step(content: bytes) -> tuple[list[Node], list[Node]]:
    """Return the inputs and the outputs of `step` in the bytes of a saved_model.pb.

    Calls are inlined, identities are dropped, and arithmetic on constants is done. A damaged file
    raises protobuf's `DecodeError`.
    """
    meta_graph = meta_graph_pb2.MetaGraphDef.FromString(
        wire_fields(content).get(_META_GRAPH_FIELD, b"")
    )
    functions = {each.signature.name: each for each in meta_graph.graph_def.library.function}
    steps = [
        function
        for function in functions.values()
        if any("_observation_" in argument.name for argument in function.signature.input_arg)
    ]
    if len(steps) != 1:
        raise UnknownModelError(f"{len(steps)} of its functions take observations by name")
    names = [argument.name for argument in steps[0].signature.input_arg]
    inputs = [Node(INPUT, value=name, sources=frozenset([name])) for name in names]
    return inputs, _call(steps[0], inputs, functions)


def wire_fields(message: bytes) -> dict[int, Any]:
    """Return the fields of a protobuf message whose schema we lack, by number."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return {each.field_number: each.data for each in fields}


def _call(function: Any, arguments: Sequence[Node], functions: Mapping[str, Any]) -> list[Node]:
    """Return the outputs of a `FunctionDef` for these arguments."""
    names = [argument.name for argument in function.signature.input_arg]
    outputs = {name: [argument] for name, argument in zip(names, arguments, strict=True)}
    operations = {each.name: each for each in function.node_def}
    # A reference is `argument` or `operation:output:number`. With `^` it only orders the two.
    references = {
        name: [each for each in operation.input if not each.startswith("^")]
        for name, operation in operations.items()
    }

    def look_up(reference: str) -> Node:
        name, *output = reference.split(":")
        return outputs[name][int(output[-1]) if output else 0]

    needs = {name: [each.partition(":")[0] for each in own] for name, own in references.items()}
    for name in graphlib.TopologicalSorter(needs).static_order():
        if name in operations:
            inputs = [look_up(reference) for reference in references[name]]
            outputs[name] = _apply(operations[name], inputs, functions)
    return [look_up(function.ret[each.name]) for each in function.signature.output_arg]


def _apply(operation: Any, inputs: list[Node], functions: Mapping[str, Any]) -> list[Node]:
    """Return the outputs of a `NodeDef`."""
    op, attributes = operation.op, operation.attr
    if op in _IDENTITIES:
        return inputs
    if op in ("PartitionedCall", "StatefulPartitionedCall"):
        return _call(functions[attributes["f"].func.name], inputs, functions)
    if op == CONSTANT and attributes["value"].tensor.dtype in _TYPES:
        return [Node(CONSTANT, value=_array(attributes["value"].tensor))]
    if inputs and all(each.op == CONSTANT for each in inputs):
        if op in _FOLDED:
            return [Node(CONSTANT, value=np.asarray(_FOLDED[op](*(each.value for each in inputs))))]
        if op == "Cast" and attributes["DstT"].type in _TYPES:
            dtype, _ = _TYPES[attributes["DstT"].type]
            return [Node(CONSTANT, value=inputs[0].value.astype(dtype))]
    sources = frozenset[str]().union(*(each.sources for each in inputs))
    count = len(attributes["T"].list.type) if op == "XlaVariadicReduceV2" else 1
    op = "OtherConst" if op == CONSTANT else op
    return [Node(op, tuple(inputs), number, attributes, sources) for number in range(count)]


def _array(tensor: Any) -> np.ndarray:
    dtype, field_name = _TYPES[tensor.dtype]
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, dtype).reshape(shape)
    # The last value that is listed fills the rest, and none stands for zeros.
    values = np.array(getattr(tensor, field_name) or [0], dtype)
    size = int(np.prod(shape))
    return np.pad(values, (0, max(0, size - len(values))), "edge")[:size].reshape(shape)
