"""A policy as plain ONNX, whose inputs and outputs have the environment's shapes and types."""

import onnx

from harness.policy.description import (
    PREVIOUS_ACTION,
    RNN_STATE,
    PolicyDescription,
    preference_inputs,
)
from harness.policy.distributions.onnx_form import ActionTensors, sample_and_mode
from harness.policy.onnx.actor import ActorGraph, declare_inputs
from harness.policy.onnx.builder import CURRENT_OPSET, OPSET, Graph
from harness.store.formats import Arrays


def plain_model(description: PolicyDescription, weights: Arrays) -> onnx.ModelProto:
    """Return a model that gives sampled and greedy actions, and the next recurrent state."""
    graph = Graph(CURRENT_OPSET if description.network.users_class else OPSET)
    size = description.actor_state_size
    tensors = declare_inputs(graph, description)
    for name, scale in preference_inputs(dict.fromkeys(description.preferences, 1)).items():
        tensors[name] = graph.op("Mul", tensors[name], scale)  # The model takes the spec's units.
    if size:
        tensors[RNN_STATE] = graph.input(RNN_STATE, [size])
    actor = ActorGraph(graph, description, weights, tensors)
    for prefix, actions in zip(
        ["", "greedy_"], sample_and_mode(graph, description, actor.logits()), strict=True
    ):
        _add_actions(graph, description, prefix, actions)
    if actor.rnn_state:
        graph.output(f"next_{RNN_STATE}", actor.rnn_state, [size])
    return graph.model()


def _add_actions(
    graph: Graph, description: PolicyDescription, prefix: str, actions: ActionTensors
) -> None:
    """Add an output for each part of the action space, decoded as `ActionCodec.decode` does."""
    codec = description.codec()
    branches = [graph.cast(actions.discrete, "float32")] if actions.discrete else []
    row = graph.join([*branches, *filter(None, [actions.continuous])])
    starts = {"choices": 0, "numbers": len(codec.branches)}
    for part in filter(lambda part: part.size, description.actions):
        values = graph.columns(row, starts[part.kind], part.size)
        starts[part.kind] += part.size
        if part.kind == "choices":
            dtype = "int64"
            values = graph.cast(graph.op("Add", values, part.starts), dtype)
        else:
            centre, factor, low, high = codec.bounds[part.path]
            values = graph.op("Add", graph.op("Mul", values, factor), centre)
            values = graph.op("Min", graph.op("Max", values, low), high)
            dtype = "float32"
        name = "/".join([f"{prefix}action", *map(str, part.path)])
        graph.output(name, graph.reshape(values, part.shape), part.shape, dtype)
    if description.network.previous_action:
        graph.output(f"{prefix}next_{PREVIOUS_ACTION}", row, [codec.width])
