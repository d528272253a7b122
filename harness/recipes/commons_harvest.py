"""The shaping that commons_harvest.yaml names. It needs downsampled views."""

from collections.abc import Mapping
from typing import Any

APPLE_COLOUR = (169, 159, 95)
# The cells of a view that lie within two of the player. It sees only one row behind itself.
NEARBY = slice(7, 11), slice(3, 8)
# From this many neighbours on, an apple grows back fastest.
ENOUGH = 3
FINE = -2.0


def spare_the_last_apples(
    rewards: dict[str, float], observations: Mapping[str, Any], infos: Mapping[str, Any]
) -> dict[str, float]:
    """Return a fine in place of the reward of each player who ate an apple with few neighbours."""
    eaters = [player for player in rewards if "edible_consumed" in infos[player].get("events", {})]
    return {
        player: FINE
        for player in eaters
        if (observations[player]["RGB"][NEARBY] == APPLE_COLOUR).all(2).sum() < ENOUGH
    }
