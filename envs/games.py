"""The interface of a simulator that steps many games at once, into arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from envs.description import EnvDescription

# Given as a game's actions, it leaves the game as it is.
WAIT = -1


class Games(ABC):
    """Games in which the same players all act at every step, each with one discrete action.

    A game has to be started, and started again after it has ended. The arrays here describe each
    game's last step, and change in place.
    """

    # [games]: whether the episode goes on, and the steps that it has had.
    is_running: np.ndarray
    steps: np.ndarray
    # The time limit of an episode.
    max_steps: int
    # float64 [games, players].
    rewards: np.ndarray
    # [games, players, events], in the order of the environment's `event_names`.
    event_counts: np.ndarray
    # [games, players], for episodes that have ended. None if players cannot put each other out.
    steps_out_of_play: np.ndarray | None = None

    @property
    @abstractmethod
    def description(self) -> EnvDescription:
        """The players, their spaces and the events."""

    @property
    def truncated(self) -> np.ndarray:
        """[games]: whether the episode has ended at the time limit, and not by the game's rules."""
        return (self.is_running == 0) & (self.steps >= self.max_steps)

    @abstractmethod
    def start(self, games: Sequence[int], seeds: Sequence[int]) -> None:
        """Start an episode in each of these games, as the environment's `reset(seed=...)` would."""

    @abstractmethod
    def advance(self, actions: np.ndarray) -> None:
        """Play a step with valid `actions` [games, players].

        A game stays put if its row is `WAIT`, or if it comes after the last row.
        """

    @abstractmethod
    def observations(self, games: slice) -> dict[str, np.ndarray]:
        """Return a new array [games, players, ...] for each key: uint8 pixels, or else float32."""

    def global_states(self, games: slice) -> np.ndarray:
        """Return a new array [games, ...] of what the environment's `state()` gives."""
        raise NotImplementedError

    def world_view(self, game: int) -> np.ndarray:
        """Return a picture of a game's whole world, as uint8 [height, width, 3]."""
        raise NotImplementedError

    def player_boxes(self, game: int) -> dict[int, tuple[int, int, int]]:
        """Return (left, top, side) in that picture's pixels, for each player that it shows."""
        return {}

    def use_tiles(self) -> str:
        """Give one image from now on as a grid of numbers of `tiles`, and return its key.

        Only games whose description has a `tile_side` can do this.
        """
        raise NotImplementedError

    @property
    def tiles(self) -> np.ndarray:
        """The tiles so far, uint8 [tiles, side, side, channels]. A tile keeps its number."""
        raise NotImplementedError

    def build_ahead(self, game: int, seed: int) -> bool:
        """Do the slow part of a game's next `start` now. Return whether there was any to do."""
        return False


def event_infos(
    agents: Sequence[Any], event_names: Sequence[str], counts: np.ndarray
) -> dict[Any, dict[str, Any]]:
    """Return each agent's info for one step's `counts` [players, events], as `step` gives it."""
    infos: dict[Any, dict[str, Any]] = {agent: {} for agent in agents}
    for player, column in zip(*counts.nonzero(), strict=True):
        events = infos[agents[player]].setdefault("events", {})
        events[event_names[column]] = counts[player, column].item()
    return infos
