"""The encoder that coins.yaml names. It needs downsampled views."""

import torch
from torch import Tensor, nn

# Where a player sees itself.
ROW, COLUMN = 9, 5


class OwnColour(nn.Module):
    """For each cell: how bright it is, and how far its hue is from the player's own.

    Colours are dealt anew for each episode, so no colour says by itself whose a coin is.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        view = observations["RGB"]
        brightness = view.sum(3, keepdim=True)
        hues = view / (brightness + 1e-6)
        own = hues[:, ROW : ROW + 1, COLUMN : COLUMN + 1]
        distance = (hues - own).abs().sum(3, keepdim=True)
        # Coins are dim, so both are scaled up to about 1 for a coin.
        return 3 * torch.cat([brightness, brightness * distance * 3], 3).flatten(1)
