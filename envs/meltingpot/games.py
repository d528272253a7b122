"""A batch of games of one substrate, whichever engine plays them."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from envs.description import EnvDescription
from envs.games import Games
from envs.meltingpot.events import Event
from envs.meltingpot.pixels import downsample
from envs.meltingpot.substrate import Substrate
from envs.seeding import derive_seed


def env_seed(seed: int) -> int:
    """Return Melting Pot's `env_seed` for an episode. RLlib's consecutive seeds need the hash."""
    return derive_seed(int(seed))


class SubstrateGames(Games):
    """Adds what only Melting Pot has: its own form of events, and privileged observations."""

    # The value of `env.engine` that stands for it.
    engine: ClassVar[str]

    def __init__(self, substrate: Substrate) -> None:
        self.substrate = substrate
        self.max_steps = substrate.max_steps
        # In games without a zapper, players leave the map for peaceful reasons.
        self._reports_absence = "zap" in substrate.event_names

    @functools.cached_property
    def description(self) -> EnvDescription:
        return self.substrate.describe()

    def observations(self, games: slice) -> dict[str, np.ndarray]:
        return {name: self._observation(name, games) for name in self.substrate.observation_space}

    def global_states(self, games: slice) -> np.ndarray:
        """Return the whole worlds with one pixel for each cell, as uint8 [games, ...].

        They have the substrate's `state_shape`. A map that is smaller is padded with black.
        """
        worlds = [self._small_world(game) for game in range(len(self.steps))[games]]
        states = np.zeros((len(worlds), *self.substrate.state_shape), np.uint8)
        for state, world in zip(states, worlds, strict=True):
            state[: world.shape[0], : world.shape[1]] = world
        return states

    @abstractmethod
    def events(self, game: int) -> list[Event]:
        """Return the events of a game's last step, as the official substrate gives them."""

    @abstractmethod
    def official_values(self, name: str, games: np.ndarray, players: np.ndarray) -> np.ndarray:
        """Return an individual observation [pairs, ...] for these pairs of a game and a player.

        It has the official substrate's shape and type, so a view has its full size.
        """

    def view_tiles(self, games: np.ndarray, players: np.ndarray) -> np.ndarray | None:
        """Return those pairs' views as numbers of `tiles` [pairs, rows, columns], if it has any."""
        return None

    @abstractmethod
    def official_observations(
        self, game: int, players: Sequence[int]
    ) -> list[dict[str, np.ndarray]]:
        """Return all that the official substrate shows these players, in its shapes and types."""

    @abstractmethod
    def _observe(self, name: str, games: slice) -> np.ndarray:
        """Return one of the engine's observations as a new array [games, players, ...]."""

    def _check_actions(self, actions: np.ndarray) -> None:
        """Refuse an array that NumPy would silently broadcast or round into the games' actions."""
        games, players = self.rewards.shape
        if (
            actions.shape[1:] != (players,)
            or len(actions) > games
            or actions.dtype.kind not in "iu"
        ):
            raise ValueError(
                f"Actions must be whole numbers for up to {games} games of {players} players, "
                f"not {actions.dtype} of the shape {actions.shape}."
            )

    def _small_world(self, game: int) -> np.ndarray:
        return downsample(self.world_view(game)[None], self.substrate.sprite_size)[0]

    def _observation(self, name: str, games: slice) -> np.ndarray:
        if name != "COLLECTIVE_REWARD":
            return self._observe(name, games)
        rewards = self.rewards[games]
        totals = rewards.sum(axis=1).astype(np.float32)
        return totals.repeat(rewards.shape[1]).reshape(*rewards.shape, 1)
