"""Many games of one substrate as arrays, for a training loop of the user's own."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from envs.errors import EnvSetupError
from envs.meltingpot.engines import make_games
from envs.meltingpot.games import SubstrateGames
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from envs.seeding import episode_seed

MAX_GAMES = 4096
_ALL = slice(None)

Observations = dict[str, np.ndarray]


class VectorStep(NamedTuple):
    """What one step of all games gives. The arrays are new, so they can be kept."""

    # [games, players, ...] by name. A game that has just ended shows its next episode's first.
    observations: Observations
    # float64 [games, players].
    rewards: np.ndarray
    # bool [games]: the episode ended by the game's rules, or at its time limit.
    terminated: np.ndarray
    truncated: np.ndarray
    # [games, players, events]: counts, in the order of `event_names`.
    events: np.ndarray
    # Like `observations`, but a game that has just ended shows its last ones.
    final_observations: Observations


class MeltingPotVectorEnv:
    """Steps `games` games of a substrate together, and starts each anew when its episode ends.

    The other arguments are `MeltingPotEnv`'s. This needs neither Ray nor torch.
    """

    def __init__(
        self,
        substrate: str | None,
        games: int,
        *,
        roles: Sequence[str] | None = None,
        observations: Sequence[str] | None = None,
        downsample: bool = True,
        deterministic: bool = True,
        engine: str = "auto",
        **changes: Any,
    ) -> None:
        if not isinstance(games, int | np.integer) or not 1 <= games <= MAX_GAMES:
            raise EnvSetupError(
                f"games must be a whole number from 1 to {MAX_GAMES}, not {games!r}."
            )
        described = Substrate(substrate, roles, observations, downsample, Variant(**changes))
        self._games = make_games(described, games, engine, deterministic)
        self.engine = self._games.engine
        self.games = int(games)
        self.players = len(described.agents)
        self.roles = described.roles
        self.event_names = described.event_names
        # These are one player's.
        self.observation_space = described.observation_space
        self._actions = len(described.action_set)
        self.action_space: gym.spaces.Discrete = gym.spaces.Discrete(self._actions)
        # With one of these, `MeltingPotEnv.reset` starts the episode that a game is now playing.
        self.episode_seeds: list[int] = []
        self._seed = 0
        self._episodes = 0

    def reset(self, seed: int | None = None) -> Observations:
        """Start every game, and return the observations. A seed fixes all episodes from here on."""
        self._seed = secrets.randbits(63) if seed is None else int(seed)
        self._episodes = 0
        self.episode_seeds = [0] * self.games
        self._start(range(self.games))
        return self._games.observations(_ALL)

    def step(self, actions: ArrayLike) -> VectorStep:
        """Play one step of every game, with whole numbers [games, players] as actions."""
        games = self._started()
        games.advance(self._checked(np.asarray(actions)))
        has_ended = games.is_running == 0
        truncated = has_ended & (games.steps >= games.max_steps)
        rewards, events = games.rewards.copy(), games.event_counts.copy()
        observations = final = games.observations(_ALL)
        if has_ended.any():
            self._start(np.flatnonzero(has_ended).tolist())
            observations = games.observations(_ALL)
        return VectorStep(observations, rewards, has_ended & ~truncated, truncated, events, final)

    def render(self, game: int = 0) -> np.ndarray:
        """Return one game's whole world at full resolution, as uint8 [height, width, 3]."""
        return self._started().world_view(range(self.games)[game])

    def _start(self, games: Sequence[int]) -> None:
        for game in games:
            self.episode_seeds[game] = episode_seed(self._seed, self._episodes)
            self._episodes += 1
        self._games.start(games, [self.episode_seeds[game] for game in games])

    def _started(self) -> SubstrateGames:
        if not self.episode_seeds:
            raise RuntimeError("No episode has begun. Call reset() first.")
        return self._games

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        if actions.shape != (self.games, self.players) or actions.dtype.kind not in "iu":
            raise ValueError(
                f"Actions must be whole numbers of the shape ({self.games}, {self.players}), for "
                f"games and players. These are {actions.dtype} of the shape {actions.shape}."
            )
        if actions.min() < 0 or actions.max() >= self._actions:
            raise ValueError(
                f"Actions run from 0 to {self._actions - 1}, but these run from "
                f"{actions.min()} to {actions.max()}."
            )
        return actions
