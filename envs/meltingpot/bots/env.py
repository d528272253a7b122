"""A single game in which bots fill some slots."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envs.meltingpot.bots.players import BotPlayers
from envs.meltingpot.env import MeltingPotEnv


class EnvWithBots(MeltingPotEnv):
    """A `MeltingPotEnv` that can say what its bots would do. The caller passes that to `step`."""

    def __init__(self, models: Path, **settings: Any) -> None:
        super().__init__(**settings)
        self._bots = BotPlayers(self._open_games(), models)
        self._bot_slots: list[int] = []

    def seat_bots(self, bots: Mapping[int, str], seed: int) -> None:
        """Name the bot of each of these players, after a `reset`."""
        self._bots.seat(0, bots, seed)
        self._bot_slots = list(bots)

    def bot_actions(self) -> dict[str, int]:
        """Return the bots' actions by agent. Call this once before each step."""
        actions = np.zeros((1, len(self.agents)), np.int64)
        self._bots.act(actions)
        return {self.agents[slot]: int(actions[0, slot]) for slot in self._bot_slots}
