"""What Unity's ML-Agents package asks of a model (model version 3), and a check of it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

VERSION = 3
# The range that Sentis 1.x supports.
OPSETS = range(7, 16)

MASKS, MEMORY_IN, MEMORY_OUT = "action_masks", "recurrent_in", "recurrent_out"
VERSION_OUTPUT, MEMORY_SIZE = "version_number", "memory_size"
CONTINUOUS, CONTINUOUS_SIZE = "continuous_actions", "continuous_action_output_shape"
DISCRETE, BRANCH_SIZES = "discrete_actions", "discrete_action_output_shape"
DETERMINISTIC = "deterministic_"

_SENSOR = re.compile(r"obs_\d+")
_TOLERATED_INPUTS = ("prev_action", "epsilon", "sequence_length")


@dataclass(frozen=True)
class Agent:
    """The sensor shapes and action sizes that a model must fit. Images have channels first."""

    sensors: Sequence[Sequence[int]]
    continuous: int
    branches: Sequence[int]


def breaches(model: onnx.ModelProto, agent: Agent | None = None) -> list[str]:
    """Return each reason why Unity would refuse the model, for this agent if one is given."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return [f"it is not valid ONNX: {str(error).strip().splitlines()[0]}"]
    return list(_Check(model).breaches(agent))


class _Check:
    """A model's inputs, outputs and constants, and the checks on them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
        self._constants = {each.name: each for each in model.graph.initializer}
        self._inputs = {e.name: e for e in model.graph.input if e.name not in self._constants}
        self._outputs = {each.name: each for each in model.graph.output}
        for node in model.graph.node:
            if node.op_type == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]

    def breaches(self, agent: Agent | None) -> Iterator[str]:
        """Yield each reason why Unity would refuse the model."""
        if list(self._opsets) != ["ai.onnx"] or self._opsets["ai.onnx"] not in OPSETS:
            yield f"its opsets are {self._opsets}, not one from {OPSETS[0]} to {OPSETS[-1]}"
        ranks = {VERSION_OUTPUT: 1, MEMORY_SIZE: 1}
        if {CONTINUOUS, CONTINUOUS_SIZE} & set(self._outputs):
            ranks[CONTINUOUS_SIZE] = 1
        if {DISCRETE, BRANCH_SIZES} & set(self._outputs):
            ranks[BRANCH_SIZES] = 2
        values = {name: self._constant(name, rank) for name, rank in ranks.items()}
        if missing := [name for name, value in values.items() if value is None]:
            yield from (f"{name} is not a float constant among its outputs" for name in missing)
            return
        known = {name: value for name, value in values.items() if value is not None}
        if known[VERSION_OUTPUT] != [VERSION]:
            yield f"its version is {known[VERSION_OUTPUT]}, not {VERSION}"
        continuous = sum(known.get(CONTINUOUS_SIZE, []))
        branches = known.get(BRANCH_SIZES, [])
        if not continuous and not branches:
            yield "it has no actions"
        if agent and (continuous, branches) != (agent.continuous, list(agent.branches)):
            yield f"its actions are {continuous} continuous and branches of {branches}"
        memory = sum(known[MEMORY_SIZE])
        yield from self._input_breaches(agent, sum(branches), memory)
        yield from self._output_breaches(continuous, len(branches), memory)

    def _constant(self, name: str, rank: int) -> list[int] | None:
        """Return a constant output's values, or None unless it is one float32 row of this rank."""
        if name not in self._outputs or name not in self._constants:
            return None
        array = numpy_helper.to_array(self._constants[name])
        is_right = array.dtype == np.float32 and array.ndim == rank and len(array) == 1
        return array.astype(int).ravel().tolist() if is_right else None

    def _input_breaches(self, agent: Agent | None, mask_size: int, memory: int) -> Iterator[str]:
        count = len(agent.sensors) if agent else len(list(filter(_SENSOR.fullmatch, self._inputs)))
        shapes = {f"obs_{i}": agent.sensors[i] if agent else None for i in range(max(1, count))}
        if mask_size:
            shapes[MASKS] = [mask_size]
        if memory:
            shapes[MEMORY_IN] = [1, memory]
        for name in self._inputs.keys() - {*shapes, *_TOLERATED_INPUTS}:
            yield f"the input {name} is unexpected"
        for name, shape in shapes.items():
            yield from _tensor_breaches("input", name, self._inputs, TensorProto.FLOAT, shape)
            axes = self._inputs[name].type.tensor_type.shape.dim if name in self._inputs else ()
            if axes and axes[0].HasField("dim_value"):
                yield f"the input {name} has a batch of fixed size"

    def _output_breaches(self, continuous: int, branches: int, memory: int) -> Iterator[str]:
        for name, kind, shape in [
            (CONTINUOUS, TensorProto.FLOAT, [continuous]),
            (DISCRETE, TensorProto.INT64, [branches]),
            (MEMORY_OUT, TensorProto.FLOAT, [1, memory]),
        ]:
            if not shape[-1]:
                continue
            yield from _tensor_breaches("output", name, self._outputs, kind, shape)
            if (optional := DETERMINISTIC + name) in self._outputs:
                yield from _tensor_breaches("output", optional, self._outputs, kind, shape)


def _tensor_breaches(
    role: str,
    name: str,
    declared: dict[str, onnx.ValueInfoProto],
    kind: int,
    shape: Sequence[int] | None,
) -> Iterator[str]:
    if name not in declared:
        yield f"the {role} {name} is missing"
        return
    tensor = declared[name].type.tensor_type
    if tensor.elem_type != kind:
        yield f"the {role} {name} is not {TensorProto.DataType.Name(kind).lower()}"
    sizes = [axis.dim_value for axis in tensor.shape.dim[1:]]
    if shape is not None and sizes != list(shape):
        yield f"the {role} {name} has the shape {sizes} for each agent, not {list(shape)}"
