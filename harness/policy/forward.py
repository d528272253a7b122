"""The forward pass for acting. On a handful of rows, onnxruntime is several times torch's speed."""

import importlib
import os
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.onnx.actor import RNN_STATE, ActorGraph, declare_inputs
from harness.policy.onnx.builder import Graph
from harness.store.formats import Arrays

_CRITIC = "critic_trunk."


class TorchForward:
    """The forward pass in torch. It serves a user's encoder, which may not be traceable."""

    def __init__(self, network: PolicyNetwork) -> None:
        self._network = network

    @torch.inference_mode()
    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        """Return the logits [rows, logit_count], and with an LSTM also its next state."""
        tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
        logits, _, rnn_state = self._network.forward(tensors, tensors.get(RNN_STATE), critic=False)
        return [logits.numpy()] if rnn_state is None else [logits.numpy(), rnn_state.numpy()]


class WeightWatch:
    """Notices writes to the tensors of these state dicts, by torch's count of them."""

    def __init__(self, states: Iterable[Mapping[str, torch.Tensor]]) -> None:
        self._tensors = [tensor for state in states for tensor in state.values()]
        self._versions: list[int] | None = None

    def has_changed(self) -> bool:
        """Return whether any tensor was written since the last call. At first, return True."""
        before = self._versions
        self._versions = [each._version for each in self._tensors]  # noqa: SLF001
        return before != self._versions


class CompiledForward:
    """`TorchForward` in onnxruntime. It compiles again whenever the weights have changed."""

    def __init__(self, description: PolicyDescription, network: PolicyNetwork) -> None:
        self._description = description
        self._rnn_state_size = network.rnn_state_size
        self._tensors = network.state_dict()
        self._watch = WeightWatch([self._tensors])

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        if self._watch.has_changed():
            self._session = _session(self._model())
        outputs: list[np.ndarray] = self._session.run(None, inputs)
        return outputs

    def _model(self) -> bytes:
        """Return the actor with its present weights as a serialised ONNX model."""
        graph = Graph()
        description = self._description
        size = self._rnn_state_size
        actor_size = 2 * description.network.lstm
        weights = {name: tensor.numpy() for name, tensor in self._tensors.items()}
        tensors = declare_inputs(graph, description)
        if size:
            tensors[RNN_STATE] = graph.columns(graph.input(RNN_STATE, [size]), 0, actor_size)
        actor = ActorGraph(graph, description, weights, tensors)
        graph.output("logits", actor.logits(), [description.codec().logit_count])
        rnn_states = [actor.rnn_state]
        if size > actor_size:  # A critic with a separate LSTM needs its state too, for learning.
            weights = weights | {
                name.replace(_CRITIC, "trunk."): array
                for name, array in weights.items()
                if name.startswith(_CRITIC)
            }
            tensors = tensors | {RNN_STATE: graph.columns(RNN_STATE, actor_size, actor_size)}
            rnn_states.append(ActorGraph(graph, description, weights, tensors).rnn_state)
        if size:
            graph.output(f"next_{RNN_STATE}", graph.join(list(filter(None, rnn_states))), [size])
        return graph.model().SerializeToString()


def import_onnxruntime() -> ModuleType:
    """Import and return onnxruntime, with its reports to Microsoft turned off."""
    # It reads this variable when it is first imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def _session(model: bytes) -> Any:
    """Return an onnxruntime session for `model` that uses one thread."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
