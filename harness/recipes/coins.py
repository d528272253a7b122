"""The encoder that coins.yaml names. It needs downsampled views."""

import torch
from torch import Tensor, nn

# The cell of a view in which a player sees itself.
ROW, COLUMN = 9, 5


class OwnColour(nn.Module):
    """An encoder that gives each cell's brightness, and its hue's distance from the player's.

    Colours are drawn anew for each episode, so a colour alone does not tell whose a coin is.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        """Return two features for each cell of `RGB` [batch, height, width, 3], and preferences."""
        view = observations["RGB"]
        brightness = view.sum(3, keepdim=True)
        hues = view / (brightness + 1e-6)
        player_hue = hues[:, ROW : ROW + 1, COLUMN : COLUMN + 1]
        distance = (hues - player_hue).abs().sum(3, keepdim=True)
        # Coins are dim, so both are scaled up to about 1 for a coin.
        features = 3 * torch.cat([brightness, brightness * distance * 3], 3).flatten(1)
        shown = [each for name, each in observations.items() if name.startswith("preferences/")]
        return torch.cat([features, *shown], 1) if shown else features
