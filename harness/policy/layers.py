"""The parts that a network is built from."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.policy.description import (
    ATTENTION_ROUNDS,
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
