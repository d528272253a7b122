"""A policy as plain ONNX, which takes and gives the environment's own arrays."""

import onnx

from harness.policy.description import PREVIOUS_ACTION, PolicyDescription
from harness.policy.distributions.onnx_form import ActionTensors, sample_and_mode
from harness.policy.onnx.actor import MEMORY, ActorGraph, declare_inputs
from harness.policy.onnx.builder import Graph
from harness.store.formats import Arrays


def plain_model(description: PolicyDescription, weights: Arrays) -> onnx.ModelProto:
    graph, spec = Graph(), description.network
    tensors = declare_inputs(graph, description)
    if spec.lstm:
        tensors[MEMORY] = graph.input(MEMORY, [2 * spec.lstm])
    actor = ActorGraph(graph, description, weights, tensors)
    for prefix, choice in zip(
        ["", "greedy_"], sample_and_mode(graph, description, actor.logits()), strict=True
    ):
        _add_actions(graph, description, prefix, choice)
    if actor.memory:
        graph.output(f"next_{MEMORY}", actor.memory, [2 * spec.lstm])
    return graph.model()


def _add_actions(
    graph: Graph, description: PolicyDescription, prefix: str, choice: ActionTensors
) -> None:
    """As `ActionCodec.decode` does."""
    codec = description.codec()
    branches = [graph.cast(choice.discrete, "float32")] if choice.discrete else []
    row = graph.join([*branches, *filter(None, [choice.continuous])])
    starts = {"choices": 0, "numbers": len(codec.branches)}
    for part in filter(lambda part: part.size, description.actions):
        values = graph.columns(row, starts[part.kind], part.size)
        starts[part.kind] += part.size
        if part.kind == "choices":
            values, dtype = graph.cast(graph.op("Add", values, part.starts), "int64"), "int64"
        else:
            centre, factor, low, high = codec.bounds[part.path]
            values = graph.op("Add", graph.op("Mul", values, factor), centre)
            values, dtype = graph.op("Min", graph.op("Max", values, low), high), "float32"
        name = "/".join([f"{prefix}action", *map(str, part.path)])
        graph.output(name, graph.reshape(values, part.shape), part.shape, dtype)
    if description.network.previous_action:
        graph.output(f"{prefix}next_{PREVIOUS_ACTION}", row, [codec.width])
