"""The layers with which ML-Agents reads images, buffers and goals, for its checkpoints."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

# Filters, kernel and stride of each layer, by `vis_encode_type`.
_CONVOLUTIONS = {
    "simple": [(16, 8, 4), (32, 4, 2)],
    "nature_cnn": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "match3": [(35, 3, 1), (144, 3, 1)],
    "fully_connected": [],
}
_RESNET_FILTERS = (16, 32, 32)
_ENTITY_WIDTH, _HEADS = 128, 4
_LIMIT = 5


class Encoder(nn.Module):
    """Gives what ML-Agents feeds into its hidden layers. With goals, it has those layers too.

    `width` is that of an image's features, and `images` is the `vis_encode_type`. With `layers`
    above 0, the last one's weights are computed from the `goals`, which are observations' names. By
    default those are the only ones whose features number `goal_size`.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        width: int,
        images: str = "simple",
        normalize: bool = False,
        layers: int = 0,
        goal_size: int = 0,
        goals: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.sensors = nn.ModuleDict()
        sizes = {}
        for name, shape in shapes.items():
            if len(shape) == 3:
                self.sensors[name], sizes[name] = _image_layers(shape, images, width), width
            elif len(shape) == 1:
                self.sensors[name] = _Standardiser(shape[0]) if normalize else nn.Identity()
                sizes[name] = shape[0]
        size = sum(sizes.values())
        buffers = {name: shape[1] for name, shape in shapes.items() if len(shape) == 2}
        self.attention = _BufferAttention(buffers, size) if buffers else None
        size += _ENTITY_WIDTH * bool(buffers)
        self.body = nn.Sequential()
        for _ in range(layers - 1):
            self.body.extend([nn.Linear(size, width), nn.SiLU()])
            size = width
        self._goals = list(goals or _only_subset(sizes, goal_size)) if layers else []
        self.conditioned = _Hypernetwork(size, width, goal_size) if layers else None

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        """Return features [batch, size]. Images are [batch, height, width, channels]."""
        encoded = {}
        for name, layers in self.sensors.items():
            seen = observations[name]
            encoded[name] = layers(seen.permute(0, 3, 1, 2) if seen.ndim == 4 else seen)
        features = [torch.cat(list(encoded.values()), dim=1)] if encoded else []
        if self.attention is not None:
            features.append(self.attention(observations, *features))
        hidden = self.body(torch.cat(features, dim=1))
        if self.conditioned is None:
            return hidden
        return self.conditioned(hidden, torch.cat([encoded[name] for name in self._goals], dim=1))


class _Standardiser(nn.Module):
    """Scales by statistics that no longer change."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("deviation", torch.ones(size))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.deviation).clamp(-_LIMIT, _LIMIT)


class _LayerNorm(nn.Module):
    """Layer normalisation without parameters, in the operators that Unity has."""

    def forward(self, values: Tensor) -> Tensor:
        centred = values - values.mean(-1, keepdim=True)
        return centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt()


class _Residual(nn.Sequential):
    def forward(self, values: Tensor) -> Tensor:
        return values + super().forward(values)


class _BufferAttention(nn.Module):
    """Self-attention over the entities of all buffer sensors, and then their mean."""

    def __init__(self, features: Mapping[str, int], own_size: int) -> None:
        super().__init__()
        self.own = None
        if own_size:
            self.own = nn.Sequential(nn.Linear(own_size, _ENTITY_WIDTH), nn.SiLU())
        further = _ENTITY_WIDTH if own_size else 0
        self.embed = nn.ModuleDict(
            {
                name: nn.Sequential(nn.Linear(further + size, _ENTITY_WIDTH), nn.SiLU())
                for name, size in features.items()
            }
        )
        self.projections = nn.ModuleList(nn.Linear(_ENTITY_WIDTH, _ENTITY_WIDTH) for _ in range(4))
        self.norm = _LayerNorm()

    def forward(self, observations: Mapping[str, Tensor], own: Tensor | None = None) -> Tensor:
        embedded, present = [], []
        context = None if self.own is None else self.own(own)[:, None]
        for name, layer in self.embed.items():
            rows = observations[name]
            present.append(((rows * rows).sum(2, keepdim=True) >= 0.01).float())
            if context is not None:
                rows = torch.cat([context + 0 * present[-1], rows], dim=2)
            embedded.append(layer(rows))
        entities, weights = self.norm(torch.cat(embedded, dim=1)), torch.cat(present, dim=1)
        count = int(entities.shape[1])
        *projections, merge = self.projections
        query, key, value = (
            each(entities).reshape(-1, count, _HEADS, _ENTITY_WIDTH // _HEADS).transpose(1, 2)
            for each in projections
        )
        is_key = weights.reshape(-1, 1, 1, count)
        scores = query @ key.transpose(2, 3) / _ENTITY_WIDTH**0.5 * is_key + (is_key - 1) * 1e6
        attended = (scores.softmax(3) @ value).transpose(1, 2).reshape(-1, count, _ENTITY_WIDTH)
        return (self.norm(merge(attended) + entities) * weights).sum(1) / (weights.sum(1) + 1e-7)


class _Hypernetwork(nn.Module):
    """A layer whose weights are computed from a goal."""

    def __init__(self, size: int, width: int, goal_size: int) -> None:
        super().__init__()
        self._shape = size, width
        self.bias = nn.Parameter(torch.zeros(width))
        self.weights = nn.Sequential(
            *(nn.Linear(goal_size, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()),
            *(_LayerNorm(), nn.Linear(width, size * width)),
        )

    def forward(self, values: Tensor, goal: Tensor) -> Tensor:
        product = values[:, None] @ self.weights(goal).reshape(-1, *self._shape)
        return nn.functional.silu(product[:, 0] + self.bias)


def _image_layers(shape: Sequence[int], kind: str, width: int) -> nn.Sequential:
    layers, channels = nn.Sequential(), shape[2]
    if kind == "resnet":
        for filters in _RESNET_FILTERS:
            layers.extend([nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2)])
            layers.extend([_residual_block(filters), _residual_block(filters)])
            channels = filters
        layers.append(nn.SiLU())
    else:
        for filters, kernel, stride in _CONVOLUTIONS[kind]:
            layers.extend([nn.Conv2d(channels, filters, kernel, stride), nn.LeakyReLU()])
            channels = filters
    size = layers.append(nn.Flatten())(torch.zeros(1, shape[2], *shape[:2])).shape[1]
    return layers.extend(
        [nn.Linear(size, width), nn.ReLU() if kind == "resnet" else nn.LeakyReLU()]
    )


def _residual_block(channels: int) -> nn.Module:
    first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
    return _Residual(nn.SiLU(), first, nn.SiLU(), second)


def _only_subset(sizes: Mapping[str, int], total: int) -> Sequence[str]:
    """Return the fewest sensors whose features number `total`, if only one choice does."""
    for count in range(1, 4):
        subsets = itertools.combinations(sizes, count)
        if len(fitting := [s for s in subsets if sum(sizes[name] for name in s) == total]) == 1:
            return fitting[0]
        if fitting:
            break
    raise ValueError(
        f"a checkpoint does not say which of {', '.join(sizes)} are goals. Name them in "
        "network.encoder_args.goals"
    )
