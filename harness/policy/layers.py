"""The parts that a network is built from."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.policy.description import (
    ATTENTION_ROUNDS,
    CELL_WAVES,
    CELL_WIDTH,
    MASK_PENALTY,
    NORMALIZED_RANGE,
    VARIANCE_FLOOR,
)
from harness.spec.blocks.network import ATTENTION_HEADS, POOL_SIDE, NetworkSpec

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "swish": nn.SiLU}


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    """Return `layer` with orthogonal weights of this gain, and a bias of zeros."""
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def convolutions(spec: NetworkSpec, channels: int) -> nn.Sequential:
    """Return the spec's conv layers, each followed by a module for its activation."""
    activation, layers = ACTIVATIONS[spec.activation], nn.Sequential()
    for layer in spec.conv:
        if layer.residual_blocks:
            stack = nn.Sequential(
                initialised(nn.Conv2d(channels, layer.filters, layer.kernel, padding="same")),
                nn.MaxPool2d(POOL_SIDE, layer.stride),
            )
            for _ in range(layer.residual_blocks):
                stack.append(ResidualBlock(layer.filters, layer.kernel, activation()))
            layers.append(stack)
        else:
            convolution = nn.Conv2d(channels, layer.filters, layer.kernel, layer.stride)
            layers.append(initialised(convolution))
        layers.append(activation())
        channels = layer.filters
    return layers


class ResidualBlock(nn.Module):
    """Two convolutions whose output is added to their input, as in IMPALA's network."""

    def __init__(self, channels: int, kernel: int, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation
        self.first = initialised(nn.Conv2d(channels, channels, kernel, padding="same"))
        # A small gain makes a deep stack start out as a shallow one.
        self.second = initialised(nn.Conv2d(channels, channels, kernel, padding="same"), gain=0.1)

    def forward(self, image: Tensor) -> Tensor:
        """Return an image of the same shape, [batch, channels, height, width]."""
        return image + self.second(self.activation(self.first(self.activation(image))))


class CellEncoder(nn.Module):
    """Gives each cell of a view a few features, from its colour and that of the agent's own cell.

    All cells share its weights. So what it learns of a colour, such as that it matches one's own,
    holds at every place.
    """

    waves: Tensor

    def __init__(self, features: int, own_cell: int, activation: nn.Module) -> None:
        super().__init__()
        self._own_cell = own_cell
        self.activation = activation
        self.hidden = nn.Linear(6 * len(CELL_WAVES), CELL_WIDTH)
        initialised(self.hidden)
        # A small gain makes a network start out much like one on pixels alone.
        self.out = initialised(nn.Linear(CELL_WIDTH, features), gain=0.3)
        speeds, phases = torch.tensor(CELL_WAVES, dtype=torch.float64).T
        waves = (torch.arange(256)[:, None] * speeds + phases).sin()
        self.register_buffer("waves", waves.float(), persistent=False)

    def forward(self, view: Tensor) -> Tensor:
        """Return [rows, cells × features] for `view`, uint8 [rows, height, width, 3]."""
        waves = functional.embedding(view.flatten(1, 2).int(), self.waves).flatten(2)
        of_cell, of_own = self.hidden.weight.chunk(2, dim=1)
        own = functional.linear(waves[:, self._own_cell, None], of_own, self.hidden.bias)
        return self.out(self.activation(functional.linear(waves, of_cell) + own)).flatten(1)


class MinGru(nn.Module):
    """A minGRU (Feng et al., 2024) beside a skip connection.

    From the input x alone come a candidate c and two sigmoid gates z and g:

        h[t] = h[t−1] + z × (c − h[t−1]),  and the output is x + g × h[t].

    g begins small, so a network learns at first as it would without a memory.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gates = nn.Linear(width, 3 * width)
        initialised(self.gates, gain=1)
        _, writing, reading = self.gates.bias.data.chunk(3)
        # The units begin by remembering for 2 to 150 steps.
        writing.copy_(torch.linspace(0, -5, width))
        reading.fill_(-2)

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs for `inputs` [sequences × steps, width], and the last `state`."""
        gates = self.gates(inputs).float().unflatten(0, (len(state), -1))
        candidates, writing, reading = gates.chunk(3, dim=2)
        sums, kept = writing.sigmoid() * candidates, (-writing).sigmoid()
        # No gate depends on the state, so each round can double the steps that are summed.
        for reach in (1 << power for power in range((gates.shape[1] - 1).bit_length())):
            sums = sums + kept * functional.pad(sums[:, :-reach], (0, 0, reach, 0))
            kept = kept * functional.pad(kept[:, :-reach], (0, 0, reach, 0), value=1)
        states = sums + kept * state[:, None]
        return inputs + (reading.sigmoid() * states).flatten(0, 1), states[:, -1]


class SetAttention(nn.Module):
    """Sums up a set of entities, whatever their order. A row of zeros is padding.

    In each round every entity is embedded together with a context, and each head takes a weighted
    mean of them. The first context is the agent's features, and the next is that round's summary,
    which lets entities be compared at a cost that is linear in their number. A head can also
    attend to nothing, so the summary says how many there are, and an empty set gives no NaN.
    """

    def __init__(self, features: int, context: int, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation
        self.rounds = nn.ModuleList()
        for _ in range(ATTENTION_ROUNDS):
            layers = {
                "embed": initialised(nn.Linear(features, width)),
                "score": initialised(nn.Linear(width, ATTENTION_HEADS), gain=1),
                "merge": initialised(nn.Linear(ATTENTION_HEADS * width, width), gain=1),
            }
            if context:
                layers["inform"] = initialised(nn.Linear(context, width), gain=1)
            self.rounds.append(nn.ModuleDict(layers))
            features = context = width

    def forward(self, entities: Tensor, context: Tensor | None) -> Tensor:
        """Return [batch, width] for `entities` [batch, n, features] and `context` [batch, m]."""
        penalty = MASK_PENALTY * (entities == 0).all(2)[:, None]
        summaries = []
        for layers in self.rounds:
            assert isinstance(layers, nn.ModuleDict)
            entities = layers["embed"](entities)
            if context is not None:
                entities = entities + layers["inform"](context)[:, None]
            entities = self.activation(entities)
            scores = layers["score"](entities).transpose(1, 2) - penalty
            weights = functional.pad(scores, (0, 1)).softmax(2)[:, :, :-1]
            context = layers["merge"]((weights @ entities).flatten(1))
            summaries.append(context)
        return torch.stack(summaries).sum(0)


class Normalizer(nn.Module):
    """Standardises each input by the running mean and variance of all that it has been given."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, values: Tensor) -> Tensor:
        """Return `values` [batch, size], standardised and clipped."""
        return ((values - self.mean) * (self.variance + VARIANCE_FLOOR).rsqrt()).clamp(
            *NORMALIZED_RANGE
        )

    def add(self, count: int, mean: Tensor, variance: Tensor) -> None:
        """Merge in a batch's mean and variance [size], as if all values had come at once."""
        self.count += count
        share, shift = count / self.count.item(), mean - self.mean
        self.variance += share * (variance - self.variance) + share * (1 - share) * shift**2
        self.mean += share * shift
