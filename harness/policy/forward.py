"""The forward pass for acting. On a handful of rows, onnxruntime is several times torch's speed."""

import importlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.onnx.actor import MEMORY, ActorGraph, declare_inputs
from harness.policy.onnx.builder import Graph
from harness.store.formats import Arrays

_CRITIC = "critic_trunk."


class TorchForward:
    """For a user's own encoder, which may not be traceable."""

    def __init__(self, network: PolicyNetwork) -> None:
        self._network = network

    @torch.inference_mode()
    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        """The logits, and if the inputs hold a memory, the next one."""
        tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
        logits, _, memory = self._network.forward(tensors, tensors.get(MEMORY), critic=False)
        return [logits.numpy()] if memory is None else [logits.numpy(), memory.numpy()]


class WeightWatch:
    def __init__(self, states: Iterable[Mapping[str, torch.Tensor]]) -> None:
        self._tensors = [tensor for state in states for tensor in state.values()]
        self._versions: list[int] | None = None

    def has_changed(self) -> bool:
        """Since it was last asked. torch counts the writes to each tensor."""
        before = self._versions
        self._versions = [each._version for each in self._tensors]  # noqa: SLF001
        return before != self._versions


class CompiledForward:
    """The same as `TorchForward`. It compiles again whenever the network's weights have changed."""

    def __init__(self, description: PolicyDescription, network: PolicyNetwork) -> None:
        self._description = description
        self._memory_size = network.memory_size
        self._tensors = network.state_dict()
        self._watch = WeightWatch([self._tensors])

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        if self._watch.has_changed():
            self._session = _session(self._model())
        outputs: list[np.ndarray] = self._session.run(None, inputs)
        return outputs

    def _model(self) -> bytes:
        graph, description, size = Graph(), self._description, self._memory_size
        weights = {name: tensor.numpy() for name, tensor in self._tensors.items()}
        tensors, own_size = declare_inputs(graph, description), 2 * description.network.lstm
        if size:
            tensors[MEMORY] = graph.columns(graph.input(MEMORY, [size]), 0, own_size)
        actor, codec = ActorGraph(graph, description, weights, tensors), description.codec()
        graph.output("logits", actor.logits(), [codec.logit_count])
        memories = [actor.memory]
        if size > own_size:  # A critic with its own LSTM learns from where its memory stood.
            weights = weights | {
                name.replace(_CRITIC, "trunk."): array
                for name, array in weights.items()
                if name.startswith(_CRITIC)
            }
            tensors = tensors | {MEMORY: graph.columns(MEMORY, own_size, own_size)}
            memories.append(ActorGraph(graph, description, weights, tensors).memory)
        if size:
            graph.output(f"next_{MEMORY}", graph.join(list(filter(None, memories))), [size])
        return graph.model().SerializeToString()


def import_onnxruntime() -> Any:
    # Or it would report to Microsoft. It reads this when it is first imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def _session(model: bytes) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
