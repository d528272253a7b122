"""A policy as the model that a Unity agent's Behavior Parameters take."""

import onnx

from envs.unity.behaviours import sensor_key
from harness.exporting import contract
from harness.policy.description import RNN_STATE, PolicyDescription
from harness.policy.distributions.onnx_form import sample_and_mode
from harness.policy.onnx.actor import ActorGraph
from harness.policy.onnx.builder import Graph
from harness.store.formats import Arrays


def unity_model(description: PolicyDescription, weights: Arrays) -> onnx.ModelProto:
    """Return a model that meets `contract`.

    Unity applies its outputs as they are, so masking, sampling and clipping are in the graph.
    """
    graph = Graph()
    codec = description.codec()
    memory_size = description.actor_state_size
    tensors = {}
    for part in description.observations:
        if part.kind == "mask":
            tensors[part.name] = graph.input(contract.MASKS, part.shape)
        else:
            shape = (part.shape[2], *part.shape[:2]) if part.is_image else part.shape
            name = str(part.path[0]) if part.path else sensor_key(0)
            tensors[part.name] = graph.input(name, shape)
    if memory_size:
        given = graph.input(contract.MEMORY_IN, [1, memory_size])
        tensors[RNN_STATE] = graph.reshape(given, [memory_size])
    actor = ActorGraph(graph, description, weights, tensors)

    graph.constant_output(contract.VERSION_OUTPUT, [contract.VERSION])
    graph.constant_output(contract.MEMORY_SIZE, [memory_size])
    if codec.continuous:
        graph.constant_output(contract.CONTINUOUS_SIZE, [codec.continuous])
    if codec.branches:
        graph.constant_output(contract.BRANCH_SIZES, [codec.branches])
    for prefix, actions in zip(
        ["", contract.DETERMINISTIC],
        sample_and_mode(graph, description, actor.logits()),
        strict=True,
    ):
        if actions.continuous:
            scaled = graph.op("Mul", actions.continuous, description.network.action_scale)
            clipped = graph.clip(scaled, -1, 1)
            graph.output(prefix + contract.CONTINUOUS, clipped, [codec.continuous])
        if actions.discrete:
            graph.output(
                prefix + contract.DISCRETE, actions.discrete, [len(codec.branches)], "int64"
            )
    if actor.rnn_state:
        after = graph.reshape(actor.rnn_state, [1, memory_size])
        graph.output(contract.MEMORY_OUT, after, [1, memory_size])
    return graph.model()
