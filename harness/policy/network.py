"""The actor and critic. A saved policy's weights are this module's `state_dict`."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.policy.description import AGENT_INDEX, PREVIOUS_ACTION, PolicyDescription
from harness.policy.spaces import ActionCodec, Part

Inputs = Mapping[str, Tensor]

LOG_STD_RANGE = (-5, 2)
NORMALIZED_RANGE = (-5, 5)
VARIANCE_FLOOR = 1e-6

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


class PolicyNetwork(nn.Module):
    """Inputs are [rows, ...]. With an LSTM, the rows are sequences of equal length, one after
    another, and `memory` [sequences, memory_size] is the state before each one's first row.
    """

    def __init__(self, description: PolicyDescription) -> None:
        super().__init__()
        spec = description.network
        codec = ActionCodec(description.actions)
        self._images = description.images
        others = [part for part in description.observations if part not in self._images]
        self._flat = [part for part in others if part.kind != "choices"]
        self._choices = [part for part in others if part.kind == "choices"]
        self._branches = codec.branches if spec.previous_action else None
        flat_size = sum(part.size for part in self._flat)
        self.normalizer = Normalizer(flat_size) if spec.normalize and flat_size else None
        vector_size = flat_size + sum(sum(part.sizes) for part in self._choices)
        action_size = sum(codec.branches) + codec.numbers
        recalled = action_size if spec.previous_action else 0
        self.trunk = Trunk(description, vector_size, recalled)
        self.critic_trunk = None if spec.shared_trunk else Trunk(description, vector_size, recalled)
        # A small gain makes the first policy nearly uniform.
        self.action_head = _initialised(nn.Linear(self.trunk.size, action_size), gain=0.01)
        self.value_head = _initialised(nn.Linear(self.trunk.size, 1), gain=1)
        self.log_std = nn.Parameter(torch.zeros(codec.numbers)) if codec.numbers else None
        self.memory_size = 2 * spec.lstm * (1 if spec.shared_trunk else 2)

    def forward(
        self, inputs: Inputs, memory: Tensor | None = None, critic: bool = True
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The action distribution's inputs, the critic's features and the memory afterwards.

        Without `critic`, the features are not to be used.
        """
        prepared = self._prepare(inputs)
        if self.critic_trunk is None or (not critic and memory is None):
            features, memory = self.trunk(*prepared, memory)
            critic_features = features
        else:
            own, critics = (None, None) if memory is None else memory.chunk(2, dim=1)
            features, own = self.trunk(*prepared, own)
            critic_features, critics = self.critic_trunk(*prepared, critics)
            memory = None if memory is None else torch.cat([own, critics], dim=1)
        logits = self.action_head(features)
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

    def _prepare(
        self, inputs: Inputs
    ) -> tuple[list[Tensor], list[Tensor], Tensor | None, Tensor | None]:
        vectors = []
        if self._flat:
            flat = self.flat_inputs(inputs)
            vectors.append(flat if self.normalizer is None else self.normalizer(flat))
        for part in self._choices:
            chosen = inputs[part.name].reshape(-1, part.size).long()
            vectors += _one_hots(chosen - chosen.new_tensor(part.starts), part.sizes)
        previous = None
        if self._branches is not None:
            action, count = inputs[PREVIOUS_ACTION], len(self._branches)
            previous = _join([*_one_hots(action[:, :count], self._branches), action[:, count:]])
        images = [_scaled(part, inputs).permute(0, 3, 1, 2) for part in self._images]
        return vectors, images, inputs.get(AGENT_INDEX), previous


class Trunk(nn.Module):
    """Convolutions, then hidden layers, then the LSTM. The previous action joins the last."""

    def __init__(self, description: PolicyDescription, vector_size: int, recalled: int) -> None:
        super().__init__()
        spec = description.network
        activation = _ACTIVATIONS[spec.activation]
        self.activation = activation()
        self.conv = nn.ModuleList()
        size = vector_size + (0 if spec.lstm else recalled)
        for image in description.images:
            channels, layers = image.shape[2], nn.Sequential()
            for layer in spec.conv:
                convolution = nn.Conv2d(channels, layer.filters, layer.kernel, layer.stride)
                layers.extend([_initialised(convolution), activation()])
                channels = layer.filters
            self.conv.append(layers)
            size += channels * math.prod(description.convolved_size(image))
        self.hidden = nn.ModuleList()
        for width in spec.hidden:
            self.hidden.append(_initialised(nn.Linear(size, width)))
            size = width
        self.agent_embedding = None
        if spec.agent_id:
            self.agent_embedding = nn.Embedding(len(description.agents) + 1, spec.hidden[0])
            nn.init.normal_(self.agent_embedding.weight, std=0.5)
        self.lstm = nn.LSTM(size + recalled, spec.lstm, batch_first=True) if spec.lstm else None
        self.size = spec.lstm or size

    def forward(
        self,
        vectors: list[Tensor],
        images: list[Tensor],
        agent_index: Tensor | None,
        previous_action: Tensor | None,
        memory: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        seen = [layers(image).flatten(1) for layers, image in zip(self.conv, images, strict=True)]
        recalled = [] if previous_action is None else [previous_action]
        features = _join([*vectors, *seen, *(recalled if self.lstm is None else [])])
        for depth, layer in enumerate(self.hidden):
            features = layer(features)
            if depth == 0 and self.agent_embedding is not None:
                features = features + self.agent_embedding(agent_index)
            features = self.activation(features)
        if self.lstm is None or memory is None:
            return features, None
        sequences = _join([features, *recalled]).unflatten(0, (len(memory), -1))
        state = tuple(half.contiguous() for half in memory[None].chunk(2, dim=2))
        outputs, state = self.lstm(sequences, state)
        return outputs.flatten(0, 1), torch.cat(state, dim=2)[0]


class Normalizer(nn.Module):
    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * (self.variance + VARIANCE_FLOOR).rsqrt()).clamp(
            *NORMALIZED_RANGE
        )

    def add(self, count: int, mean: Tensor, variance: Tensor) -> None:
        """Takes in a batch's moments, as if all values so far had come at once."""
        self.count += count
        share, shift = count / self.count.item(), mean - self.mean
        self.variance += share * (variance - self.variance) + share * (1 - share) * shift**2
        self.mean += share * shift


def _scaled(part: Part, inputs: Inputs) -> Tensor:
    values = inputs[part.name]
    if part.kind == "pixels":
        values = values.float().mul_(1 / 255)
    return values if part.shape else values[:, None]


def _one_hots(indices: Tensor, sizes: list[int] | tuple[int, ...]) -> list[Tensor]:
    """The index -1, for no choice yet, gives all zeros."""
    return [
        functional.one_hot(indices[:, column].long() + 1, size + 1)[:, 1:].float()
        for column, size in enumerate(sizes)
    ]


def _join(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)


def _initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
