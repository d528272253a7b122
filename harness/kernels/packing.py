"""Lays a torch `PolicyNetwork` and its inputs out as the arrays that the kernels take."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.kernels import activations, lstm
from harness.kernels.mlp import LAYER, NONE, Mlp, Observations
from harness.policy.description import AGENT_INDEX, PREVIOUS_ACTION, VARIANCE_FLOOR
from harness.policy.network import PolicyNetwork, Trunk

_NO_NUMBERS = np.zeros(0, np.float32)
_NO_AGENTS = np.zeros(0, np.int64)


class PackedNetwork:
    """The layout of a network that `has_kernels`. `parameters` are in the order of its weights."""

    def __init__(self, network: PolicyNetwork) -> None:
        self._network = network
        self._activation = activations.CODES[network.description.network.activation]
        self.parameters: list[Tensor] = []
        self._layers: list[tuple[int, ...]] = []
        # Of all activations of one row, with the input and any slopes.
        has_lstm = network.trunk.lstm is not None
        self.columns = network.vector_size + (0 if has_lstm else network.prev_action_size)
        self._state_size = 0
        if network.critic_trunk is None:
            self._add_trunk(network.trunk, [network.action_head, network.value_head])
            self._actor_layers = len(self._layers)
        else:
            self._add_trunk(network.trunk, [network.action_head])
            self._actor_layers = len(self._layers)
            self._add_trunk(network.critic_trunk, [network.value_head])
        if network.log_std is not None:
            self.parameters.append(network.log_std)
        self._mask = network.description.mask
        parts = network.description.flat
        self._pixels = next((part.name for part in parts if part.kind == "pixels"), None)
        self._numbers = [part.name for part in parts if part.kind != "pixels"]
        earlier = itertools.takewhile(lambda part: part.kind != "pixels", parts)
        self._pixel_start = sum(part.size for part in earlier)
        # The numbers in one row of each input.
        self._widths = {part.name: part.size for part in [*parts, *filter(None, [self._mask])]}
        if network.description.network.agent_id:
            self._widths[AGENT_INDEX] = 1
        if network.prev_action_size:
            self._widths[PREVIOUS_ACTION] = len(network.codec.branches) + network.codec.continuous

    def mlp(self, with_critic: bool = True) -> Mlp:
        """Return a copy of the network as it is now. Without the critic, its values are void."""
        layers = np.array(
            self._layers if with_critic else self._layers[: self._actor_layers], LAYER
        )
        mean = scale = _NO_NUMBERS
        if (normalizer := self._network.normalizer) is not None:
            mean = normalizer.mean.numpy().copy()
            scale = (normalizer.variance + VARIANCE_FLOOR).rsqrt().numpy()
        weights, codec = flatten(self.parameters), self._network.codec
        branches = np.array(codec.branches, np.int64)
        return Mlp(layers, weights, self._activation, branches, codec.continuous, mean, scale)

    def observations(
        self, inputs: Mapping[str, np.ndarray], memories: np.ndarray | None = None
    ) -> Observations:
        """Return inputs [rows, ...] and any `memories` [sequences, ...] in the kernels' form."""
        rows = len(next(iter(inputs.values())))
        self._check_widths(inputs, rows, memories)
        pixels = (
            inputs[self._pixels].reshape(rows, -1)
            if self._pixels
            else np.zeros((rows, 0), np.uint8)
        )
        numbers = [inputs[name].reshape(rows, -1) for name in self._numbers]
        joined = np.concatenate([np.zeros((rows, 0), np.float32), *numbers], axis=1)
        agents = inputs.get(AGENT_INDEX, _NO_AGENTS)
        # Arrays from Ray's object store are read-only, which is another type to Numba.
        return Observations(
            np.require(pixels, None, ["C", "W"]),
            joined,
            self._pixel_start,
            np.require(agents, None, ["C", "W"]),
            np.equal(inputs[self._mask.name] if self._mask else joined[:, :0], 0, order="C"),
            self._previous_actions(inputs, rows),
            np.require(joined[:, :0] if memories is None else memories, np.float32, ["C", "W"]),
        )

    def _check_widths(
        self, inputs: Mapping[str, np.ndarray], rows: int, memories: np.ndarray | None
    ) -> None:
        """Raise `ValueError` for an array that would lead the kernels outside their arrays."""
        for name, width in self._widths.items():
            if (values := inputs[name]).size != rows * width:
                raise ValueError(
                    f"The network takes {width} numbers of {name} in each of {rows} rows, but was "
                    f"given an array of the shape {values.shape}."
                )
        if memories is not None and memories.shape[1:] != (self._state_size,):
            raise ValueError(
                f"The network has a memory of {self._state_size} numbers, but was given an array "
                f"of the shape {memories.shape}."
            )

    def _previous_actions(self, inputs: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        """Return [rows, prev_action_size], with one-hot branches. The index −1 gives zeros."""
        if not self._network.prev_action_size:
            return np.zeros((rows, 0), np.float32)
        actions, branches = inputs[PREVIOUS_ACTION], self._network.codec.branches
        chosen = [actions[:, at, None] == np.arange(size) for at, size in enumerate(branches)]
        return np.concatenate([*chosen, actions[:, len(branches) :]], axis=1, dtype=np.float32)

    def _add_trunk(self, trunk: Trunk, heads: list[Any]) -> None:
        source = 0
        for depth, layer in enumerate(trunk.hidden):
            embedding = None if depth or trunk.agent_embedding is None else trunk.agent_embedding
            source = self._add_layer([layer], source, embedding, is_head=False)
        if trunk.lstm is not None:
            source = self._add_lstm(trunk.lstm, source)
        self._add_layer(heads, source, None, is_head=True)

    def _add_lstm(self, layer: nn.LSTM, source: int) -> int:
        """Add an LSTM, and return where it writes."""
        width, previous, target = layer.hidden_size, self._network.prev_action_size, self.columns
        places = layer.input_size - previous, width, source, target, self._size()
        self._layers.append((*places, NONE, self._state_size, previous, False))
        self.parameters += layer.parameters()
        self.columns += lstm.scratch_columns(layer.input_size, width)
        self._state_size += 2 * width
        return target

    def _add_layer(
        self, linears: list[Any], source: int, embedding: nn.Embedding | None, is_head: bool
    ) -> int:
        """Add linear layers that have the same input as one, and return where it writes."""
        embeddings = NONE
        if embedding is not None:
            embeddings = self._size()
            self.parameters.append(embedding.weight)
        outputs = sum(each.out_features for each in linears)
        target = self.columns
        places = linears[0].in_features, outputs, source, target, self._size()
        self._layers.append((*places, embeddings, NONE, 0, is_head))
        self.parameters += [each.weight for each in linears] + [each.bias for each in linears]
        has_slopes = not is_head and self._activation != activations.RELU
        self.columns += 2 * outputs if has_slopes else outputs
        return target

    def _size(self) -> int:
        return sum(each.numel() for each in self.parameters)


def flatten(tensors: Iterable[Tensor]) -> np.ndarray:
    """Return a copy of these tensors' values, one after another."""
    return np.concatenate([each.detach().numpy().ravel() for each in tensors])


def unflatten(values: np.ndarray, tensors: Iterable[Tensor]) -> None:
    """Undo `flatten`, by writing into the tensors."""
    start = 0
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(torch.from_numpy(values[start : start + tensor.numel()]).view_as(tensor))
            start += tensor.numel()
