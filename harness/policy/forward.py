"""The forward pass for acting. On a handful of rows, onnxruntime is several times torch's speed."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch

from harness.policy.description import RNN_STATE
from harness.policy.network import PolicyNetwork, tensor_of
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


class Forward(Protocol):
    """Runs a network, with its present weights, on one step of some agents."""

    with_values: bool

    def __call__(self, inputs: Arrays) -> NetworkOutput:
        """Return the output for `inputs` by name, each [rows, ...], with any LSTM's state."""


def default_forward(network: PolicyNetwork, with_values: bool = False) -> Forward:
    """Return the forward pass in onnxruntime, or in torch for a user's layers."""
    has_user_code = network.description.network.users_class is not None
    return (TorchForward if has_user_code else OnnxForward)(network, with_values)


class TorchForward:
    """The forward pass in torch, on the network's device."""

    def __init__(self, network: PolicyNetwork, with_values: bool = False) -> None:
        self._network = network
        self._device = next(network.parameters()).device
        self.with_values = with_values

    @torch.inference_mode()
    def __call__(self, inputs: Arrays) -> NetworkOutput:
        network = self._network
        # One step shows a few hundred of the thousands of tiles that a game has had.
        tensors = {
            name: tensor_of(
                each.compacted() if isinstance(each, TiledImages) else each, self._device
            )
            for name, each in inputs.items()
        }
        logits, features, state = network.forward(tensors, tensors.get(RNN_STATE), self.with_values)
        return NetworkOutput(
            logits.cpu().numpy(),
            None if state is None else state.cpu().numpy(),
            network.values(features).cpu().numpy() if self.with_values else None,
        )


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


class OnnxForward:
    """`TorchForward` in onnxruntime. It compiles again whenever the weights have changed."""

    def __init__(self, network: PolicyNetwork, with_values: bool = False) -> None:
        self._description = network.description
        self.with_values = with_values
        self._rnn_state_size = network.rnn_state_size
        self._tensors = network.state_dict()
        self._watch = WeightWatch([self._tensors])

    def __call__(self, inputs: Arrays) -> NetworkOutput:
        if self._watch.has_changed():
            self._session = session_for(self._model())
        logits, *others = self._session.run(None, inputs)
        rnn_state = others[0] if self._rnn_state_size else None
        return NetworkOutput(logits, rnn_state, others[-1][:, 0] if self.with_values else None)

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
        critic = actor
        # A critic with a separate LSTM needs its state in any case, for learning.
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
