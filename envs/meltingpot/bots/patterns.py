"""Matches single layers in a bot's graph. A mismatch raises `UnknownModelError`."""

import numpy as np
from tensorboard.compat.proto import types_pb2

from envs.meltingpot.bots.graph import CONSTANT, INPUT, Node, UnknownModelError, wire_fields
from envs.meltingpot.bots.network import Layer

# XLA's dimension numbers by field, for rows × a matrix, for a weighted sum of each row's vectors,
# and for a convolution of images with their channels last.
MATRIX_PRODUCT = {1: b"\1", 2: b"\0"}
WEIGHTED_SUM = {1: b"\1", 2: b"\1", 3: b"\0", 4: b"\0"}
_CHANNELS_LAST = {3: 2, 4: 3, 6: b"\0\1", 8: 3, 10: 3, 11: b"\1\2", 12: b"\1\2"}


def require(condition: object, expected: str) -> None:
    """Raise `UnknownModelError` unless the condition holds."""
    if not condition:
        raise UnknownModelError(f"it lacks {expected}")


def bare(node: Node) -> Node:
    """Return the node from which this one has its values, in the same order."""
    while _only_rearranges(node):
        node = node.inputs[0]
    return node


def operands(node: Node, op: str) -> list[Node]:
    """Return the inputs of a node that must be this operation."""
    node = bare(node)
    if node.op != op:
        raise UnknownModelError(f"it has {node.op} where the known networks have {op}")
    return list(node.inputs)


def constant(node: Node) -> np.ndarray:
    """Return a constant's values."""
    operands(node, CONSTANT)
    return np.asarray(bare(node).value)


def equals(node: Node, value: object) -> bool:
    """Return whether a node is a constant with this value, or with this value everywhere."""
    return bare(node).op == CONSTANT and bool(np.all(bare(node).value.ravel() == value))


def input_name(node: Node) -> str:
    """Return the name of one of the step function's inputs."""
    operands(node, INPUT)
    return str(bare(node).value)


def with_constant(node: Node, op: str, value: object) -> Node:
    """Match `op(x, value)`, and return x."""
    operand, other = operands(node, op)
    require(equals(other, value), f"the constant {value} in {op}")
    return operand


def relu(node: Node) -> Node:
    """Match `max(x, 0)`, and return x."""
    return with_constant(node, "Maximum", 0)


def sigmoid(node: Node) -> Node:
    """Match `1 / (1 + exp(-x))`, and return x."""
    one, denominator = operands(node, "RealDiv")
    other_one, power = operands(denominator, "AddV2")
    require(equals(one, 1) and equals(other_one, 1), "a sigmoid")
    return chain(power, "Exp", "Neg")


def softmax(node: Node, axis: int = 1) -> Node:
    """Match a softmax over this axis, which is the last, and return its input."""
    powers, total = operands(node, "RealDiv")
    scores, highest = operands(chain(powers, "Exp"), "Sub")
    require(bare(with_constant(total, "Sum", axis)) is bare(powers), "a softmax")
    require(bare(with_constant(highest, "Max", axis)) is bare(scores), "a softmax")
    return scores


def log_softmax(node: Node, axis: int) -> Node:
    """Match the logarithm of such a softmax, and return its input."""
    shifted, log_total = operands(node, "Sub")
    scores, highest = operands(shifted, "Sub")
    summed = chain(with_constant(chain(log_total, "Log"), "Sum", axis), "Exp")
    require(bare(summed) is bare(shifted), "a softmax")
    require(bare(with_constant(highest, "Max", axis)) is bare(scores), "a softmax")
    return scores


def chain(node: Node, *ops: str) -> Node:
    """Match operations with one input each, from the outermost in, and return the last's input."""
    for op in ops:
        (node,) = operands(node, op)
    return node


def product(node: Node, dimensions: dict[int, bytes]) -> list[Node]:
    """Match a product of two arrays over these dimensions, and return the two."""
    factors = operands(node, "XlaDotV2")
    found = wire_fields(bare(node).attributes["dimension_numbers"].s)
    require(found == dimensions, "a known kind of product")
    return factors


def dense(node: Node) -> tuple[Node, Layer]:
    """Match `x @ kernel + bias`, and return x and the layer."""
    unbiased, bias = operands(node, "AddV2")
    rows, kernel = product(unbiased, MATRIX_PRODUCT)
    return rows, Layer(constant(kernel), _bias(bias))


def convolution(node: Node) -> tuple[Node, Layer]:
    """Match a convolution without padding or dilation, and return its input and the layer."""
    unbiased, bias = operands(node, "AddV2")
    images, kernel, strides, padding, *ones = operands(unbiased, "XlaConvV2")
    stride = int(constant(strides)[0])
    dimensions = wire_fields(bare(unbiased).attributes["dimension_numbers"].s)
    is_plain = equals(strides, stride) and equals(padding, 0) and all(equals(n, 1) for n in ones)
    require(is_plain and dimensions == _CHANNELS_LAST, "a plain convolution")
    return images, Layer(constant(kernel), _bias(bias), stride)


def _bias(node: Node) -> np.ndarray:
    values = constant(node)
    rows = values.reshape(-1, values.shape[-1])
    require((rows == rows[0]).all(), "one bias for each channel")
    return rows[0]


def _only_rearranges(node: Node) -> bool:
    """Return whether a node passes on its first input's values, or repeats its single value."""
    if node.op == "Reshape":
        return True
    if node.op == "Cast":
        from_bool = node.attributes["SrcT"].type == types_pb2.DT_BOOL
        return from_bool or node.attributes["DstT"].type == types_pb2.DT_FLOAT
    if node.op == "Transpose":
        order = constant(node.inputs[1])
        return bool((order == np.arange(len(order))).all())
    if node.op == "BroadcastTo":
        return _size(node.inputs[0]) in (1, _size(node))
    if node.op == "XlaGather":  # Some networks take the only step out of a sequence of one.
        whole, start, sizes = node.inputs
        return equals(start, 0) and _size(whole) == constant(sizes).prod()
    return False


def _size(node: Node) -> int | None:
    """Return the number of a node's values, if the graph states its shape."""
    if node.op in ("Reshape", "BroadcastTo"):
        return int(constant(node.inputs[1]).prod())
    if node.op in ("Cast", "Equal"):
        return _size(node.inputs[0])
    return None
