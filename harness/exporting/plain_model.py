"""A policy as plain ONNX, which takes and gives the environment's own arrays."""

import onnx

from harness.exporting.actor_graph import MEMORY, ActorGraph, Choice
from harness.exporting.graph import Graph
from harness.policy.description import AGENT_INDEX, PREVIOUS_ACTION, PolicyDescription
from harness.store.formats import Arrays


def plain_model(description: PolicyDescription, weights: Arrays) -> onnx.ModelProto:
    graph, spec, codec = Graph(), description.network, description.codec()
    tensors = {}
    for part in description.observations:
        tensor = graph.input(part.name, part.shape, part.dtype)
        if part.dtype != "float32":
            tensor = graph.cast(tensor, "float32")
        if part.kind == "pixels":
            tensor = graph.op("Mul", tensor, 1 / 255)
        if part.is_image:
            tensor = graph.op("Transpose", tensor, perm=[0, 3, 1, 2])
        tensors[part.name] = tensor
    if spec.agent_id:
        tensors[AGENT_INDEX] = graph.input(AGENT_INDEX, [], "int64")
    if spec.previous_action:
        tensors[PREVIOUS_ACTION] = graph.input(PREVIOUS_ACTION, [codec.width])
    if spec.lstm:
        tensors[MEMORY] = graph.input(MEMORY, [2 * spec.lstm])
    actor = ActorGraph(graph, description, weights, tensors)
    _add_actions(graph, description, "", actor.sampled)
    _add_actions(graph, description, "greedy_", actor.greedy)
    if actor.memory:
        graph.output(f"next_{MEMORY}", actor.memory, [2 * spec.lstm])
    return graph.model()


def _add_actions(graph: Graph, description: PolicyDescription, prefix: str, choice: Choice) -> None:
    """As `ActionCodec.decode` does."""
    codec = description.codec()
    branches = [graph.cast(choice.branches, "float32")] if choice.branches else []
    row = graph.join([*branches, *filter(None, [choice.numbers])])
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
