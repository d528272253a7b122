"""The actor and critic. A saved policy's weights are this module's `state_dict`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.policy.description import (
    AGENT_INDEX,
    LOG_STD_RANGE,
    MASK_PENALTY,
    PREVIOUS_ACTION,
    PolicyDescription,
)
from harness.policy.layers import ACTIVATIONS, Normalizer, SetAttention, convolutions, initialised
from harness.policy.own_encoder import OwnEncoder
from harness.policy.spaces import ActionCodec, Part
from harness.store.formats import Arrays

Inputs = Mapping[str, Tensor]

_VALUES_PER_PASS = 2_000_000


class TrunkInputs(NamedTuple):
    vector: Tensor | None
    # As they were observed.
    images: list[Tensor]
    tables: list[Tensor]
    agent_index: Tensor | None
    prev_action: Tensor | None


class PolicyNetwork(nn.Module):
    """Inputs are [rows, ...]. With an LSTM, the rows are sequences of equal length, one after
    another, and `memory` [sequences, memory_size] is the state before each one's first row.
    """

    def __init__(self, description: PolicyDescription) -> None:
        super().__init__()
        spec = description.network
        self.description = description
        codec = self.codec = ActionCodec(description.actions)
        self._images, self._tables = description.images, description.tables
        self._flat, self._choices = description.flat, description.choices
        self._mask = description.mask
        self._branches = codec.branches if spec.previous_action else None
        flat_size = sum(part.size for part in self._flat)
        self.normalizer = Normalizer(flat_size) if spec.normalize and flat_size else None
        vector_size = self.vector_size = flat_size + sum(sum(part.sizes) for part in self._choices)
        action_size = sum(codec.branches) + codec.continuous
        recalled = self.prev_action_size = action_size if spec.previous_action else 0
        self.trunk = Trunk(description, vector_size, recalled)
        self.critic_trunk = None if spec.shared_trunk else Trunk(description, vector_size, recalled)
        # A small gain makes the first policy nearly uniform.
        self._deviations = codec.continuous if description.style == "squashed" else 0
        outputs = action_size + self._deviations
        self.action_head = initialised(nn.Linear(self.trunk.size, outputs), gain=0.01)
        self.value_head = initialised(nn.Linear(self.trunk.size, 1), gain=1)
        has_fixed_deviations = codec.continuous and not self._deviations
        self.log_std = nn.Parameter(torch.zeros(codec.continuous)) if has_fixed_deviations else None
        self.memory_size = 2 * spec.lstm * (1 if spec.shared_trunk else 2)

    def forward(
        self, inputs: Inputs, memory: Tensor | None = None, critic: bool = True
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The action distribution's inputs, the critic's features and the memory afterwards.

        Without `critic`, the features are not to be used.
        """
        prepared = self.prepare(inputs)
        if self.critic_trunk is None or (not critic and memory is None):
            features, memory = self.trunk(prepared, memory)
            critic_features = features
        else:
            own, critics = (None, None) if memory is None else memory.chunk(2, dim=1)
            features, own = self.trunk(prepared, own)
            critic_features, critics = self.critic_trunk(prepared, critics)
            memory = None if memory is None else torch.cat([own, critics], dim=1)
        logits = self.action_head(features)
        if self._mask is not None:
            penalty = MASK_PENALTY * (inputs[self._mask.name] == 0)
            logits = logits - functional.pad(penalty, (0, logits.shape[1] - self._mask.size))
        if self._deviations:
            others, log_std = logits.tensor_split([-self._deviations], dim=1)
            logits = torch.cat([others, log_std.clamp(*LOG_STD_RANGE)], dim=1)
        if self.log_std is not None:
            logits = torch.cat(
                [logits, self.log_std.clamp(*LOG_STD_RANGE).expand(len(logits), -1)], dim=1
            )
        return logits, critic_features, memory

    def values(self, critic_features: Tensor) -> Tensor:
        return self.value_head(critic_features)[:, 0]

    def flat_inputs(self, inputs: Inputs) -> Tensor:
        """What the normaliser scales."""
        return _join([_scaled(part, inputs).flatten(1) for part in self._flat])

    def prepare(self, inputs: Inputs) -> TrunkInputs:
        vectors = []
        if self._flat:
            flat = self.flat_inputs(inputs)
            vectors.append(flat if self.normalizer is None else self.normalizer(flat))
        for part in self._choices:
            chosen = inputs[part.name].reshape(-1, part.size).long()
            vectors += _one_hots(chosen - chosen.new_tensor(part.starts), part.sizes)
        previous = None
        if self._branches is not None and PREVIOUS_ACTION in inputs:
            action, count = inputs[PREVIOUS_ACTION], len(self._branches)
            previous = _join([*_one_hots(action[:, :count], self._branches), action[:, count:]])
        images = [inputs[part.name] for part in self._images]
        tables = [inputs[part.name] for part in self._tables]
        vector = _join(vectors) if vectors else None
        return TrunkInputs(vector, images, tables, inputs.get(AGENT_INDEX), previous)


class Trunk(nn.Module):
    """Convolutions and attention, hidden layers, the LSTM. The previous action joins the last."""

    def __init__(self, description: PolicyDescription, vector_size: int, recalled: int) -> None:
        super().__init__()
        spec = description.network
        activation = ACTIVATIONS[spec.activation]
        self.activation = activation()
        self.conv = nn.ModuleList()
        self.encoder = OwnEncoder(description) if spec.encoder else None
        size = (self.encoder.size if self.encoder else vector_size) + (0 if spec.lstm else recalled)
        for image in description.images:
            self.conv.append(convolutions(spec, image.shape[2]))
            size += spec.conv[-1].filters * math.prod(description.convolved_size(image))
        self.attention = nn.ModuleList(
            SetAttention(table.shape[1], vector_size, spec.attention, activation())
            for table in description.tables
        )
        size += spec.attention * len(self.attention)
        self.hidden = nn.ModuleList()
        for width in spec.hidden:
            self.hidden.append(initialised(nn.Linear(size, width)))
            size = width
        self.agent_embedding = None
        if spec.agent_id:
            self.agent_embedding = nn.Embedding(len(description.agents) + 1, spec.hidden[0])
            nn.init.normal_(self.agent_embedding.weight, std=0.5)
        self.lstm = nn.LSTM(size + recalled, spec.lstm, batch_first=True) if spec.lstm else None
        self.size = spec.lstm or size

    def forward(self, inputs: TrunkInputs, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        seen = [] if inputs.vector is None else [inputs.vector]
        if self.encoder is not None:
            seen = [self.encoder(inputs.vector)]
        for layers, image in zip(self.conv, inputs.images, strict=True):
            seen.append(_convolved(layers, image))
        for attention, table in zip(self.attention, inputs.tables, strict=True):
            seen.append(attention(table, inputs.vector))
        recalled = [] if inputs.prev_action is None else [inputs.prev_action]
        features = _join([*seen, *(recalled if self.lstm is None else [])])
        for depth, layer in enumerate(self.hidden):
            features = layer(features)
            if depth == 0 and self.agent_embedding is not None:
                features = features + self.agent_embedding(inputs.agent_index)
            features = self.activation(features)
        if self.lstm is None or memory is None:
            return features, None
        sequences = _join([features, *recalled]).unflatten(0, (len(memory), -1))
        state = tuple(half.contiguous() for half in memory[None].chunk(2, dim=2))
        outputs, state = self.lstm(sequences, state)
        return outputs.flatten(0, 1), torch.cat(state, dim=2)[0]


def arrays_of(module: nn.Module) -> Arrays:
    """Return a copy of a module's parameters and buffers, by name."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def load_arrays(module: nn.Module, arrays: Arrays) -> None:
    """Load `arrays` into a module. Layers that are not given stay as they are."""
    given = {name: torch.tensor(array) for name, array in arrays.items()}
    module.load_state_dict({**module.state_dict(), **given})


def _convolved(layers: nn.Module, images: Tensor) -> Tensor:
    """On a CPU in parts, as getting the memory for a whole batch costs more than the work."""
    rows = max(1, _VALUES_PER_PASS // math.prod(images.shape[1:])) if images.is_cpu else len(images)
    parts = [layers(_as_numbers(part).permute(0, 3, 1, 2)) for part in images.split(rows)]
    return _join([part.flatten(1) for part in parts], dim=0)


def _as_numbers(values: Tensor) -> Tensor:
    return values.float().mul_(1 / 255) if values.dtype == torch.uint8 else values


def _scaled(part: Part, inputs: Inputs) -> Tensor:
    values = _as_numbers(inputs[part.name])
    return values if part.shape else values[:, None]


def _one_hots(indices: Tensor, sizes: list[int] | tuple[int, ...]) -> list[Tensor]:
    """The index -1, for no choice yet, gives all zeros."""
    return [
        functional.one_hot(indices[:, column].long() + 1, size + 1)[:, 1:].float()
        for column, size in enumerate(sizes)
    ]


def _join(parts: list[Tensor], dim: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
