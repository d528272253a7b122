"""The shaping that territory_rooms.yaml names."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

# A room has 20 walls.
PAID_CLAIMS = 35
BONUS, FINE = 0.6, -0.2


class FirstClaims:
    """A shaping function that rewards each player's first claims of an episode, and fines the rest.

    A wall itself pays only much later, so learning needs a bonus. But a wall also stops paying for
    a while whenever it changes hands, so a bonus for every claim would cost everyone.
    """

    def __init__(self) -> None:
        self._claims: Counter[str] = Counter()

    def __call__(
        self, rewards: dict[str, float], observations: Mapping[str, Any], infos: Mapping[str, Any]
    ) -> dict[str, float]:
        for player in rewards:
            if claims := infos[player].get("events", {}).get("claimed_resource"):
                self._claims[player] += claims
                rewards[player] += claims * (BONUS if self._claims[player] <= PAID_CLAIMS else FINE)
        return rewards
