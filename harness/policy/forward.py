"""The forward pass for acting. On a handful of rows, onnxruntime is several times torch's speed."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.policy.description import RNN_STATE
from harness.policy.network import PolicyNetwork, arrays_of, tensor_of
from harness.policy.onnx.actor import ActorGraph, declare_inputs
from harness.policy.onnx.builder import Graph
from harness.policy.onnx.runtime import session_for
from harness.policy.tiles import TiledImages
from harness.store.formats import Arrays

_CRITIC = "critic_trunk."


class NetworkOutput(NamedTuple):
    """What a forward pass gives for some rows."""

    logits: np.ndarray  # [rows, logit_count]
    rnn_state: np.ndarray | None  # [rows, rnn_state_size], with an LSTM
    values: np.ndarray | None  # [rows], if they were asked for


class Forward(ABC):
    """Runs a network on one step of some agents."""

    def __init__(self, network: PolicyNetwork, with_values: bool = False) -> None:
        self._network = network
        self.with_values = with_values

    @abstractmethod
    def __call__(self, inputs: Arrays) -> NetworkOutput:
        """Return the output for `inputs` by name, each [rows, ...], with any LSTM's state."""

    def refresh(self) -> None:
        """Take note that the network's weights have changed."""


class TorchForward(Forward):
    """The network's own forward pass, on its device and with its present weights."""

    def __init__(self, network: PolicyNetwork, with_values: bool = False) -> None:
        super().__init__(network, with_values)
        self._device = next(network.parameters()).device

    @torch.inference_mode()
    def __call__(self, inputs: Arrays) -> NetworkOutput:
        # One step shows a few hundred of the thousands of tiles that a game has had.
        tensors = {
            name: tensor_of(
                each.compacted() if isinstance(each, TiledImages) else each, self._device
            )
            for name, each in inputs.items()
        }
        outputs = self._network.outputs(tensors, tensors.get(RNN_STATE), self.with_values)
        return NetworkOutput(
            outputs.logits.cpu().numpy(),
            None if outputs.rnn_state is None else outputs.rnn_state.cpu().numpy(),
            outputs.values.cpu().numpy() if self.with_values else None,
        )


class OnnxForward(Forward):
    """The forward pass in onnxruntime, with the weights of its first call after each `refresh`."""

    _session: Any = None

    def __call__(self, inputs: Arrays) -> NetworkOutput:
        self._session = self._session or session_for(self._model())
        logits, *others = self._session.run(None, inputs)
        rnn_state = others[0] if self._network.rnn_state_size else None
        return NetworkOutput(logits, rnn_state, others[-1][:, 0] if self.with_values else None)

    def refresh(self) -> None:
        self._session = None

    def _model(self) -> bytes:
        """Return the actor with its present weights as a serialised ONNX model."""
        graph = Graph()
        description = self._network.description
        size = self._network.rnn_state_size
        actor_size = description.actor_state_size
        weights = arrays_of(self._network)
        tensors = declare_inputs(graph, description)
        if size:
            tensors[RNN_STATE] = graph.columns(graph.input(RNN_STATE, [size]), 0, actor_size)
        actor = ActorGraph(graph, description, weights, tensors)
        graph.output("logits", actor.logits(), [description.codec().logit_count])
        critic = actor
        # A critic with a separate memory needs its state in any case, for learning.
        if not description.network.shared_trunk and (size or self.with_values):
            weights = weights | {
                name.replace(_CRITIC, "trunk."): array
                for name, array in weights.items()
                if name.startswith(_CRITIC)
            }
            if size:
                tensors = tensors | {RNN_STATE: graph.columns(RNN_STATE, actor_size, actor_size)}
            critic = ActorGraph(graph, description, weights, tensors)
        if size:
            states = dict.fromkeys(filter(None, [actor.rnn_state, critic.rnn_state]))
            graph.output(f"next_{RNN_STATE}", graph.join(list(states)), [size])
        if self.with_values:
            graph.output("values", critic.values(), [1])
        return graph.model().SerializeToString()
