"""Many games of one substrate as arrays, for a training loop of the user's own."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from envs.errors import EnvSetupError
from envs.meltingpot.engines import choose_engine, make_games
from envs.meltingpot.games import SubstrateGames
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from envs.seeding import episode_seed

MAX_GAMES = 4096
MAX_GAMES_ON_A_GPU = 65536
_ALL = slice(None)

# A NumPy array, or on a GPU a tensor of torch's.
Array: TypeAlias = Any
Observations = dict[str, Array]


class VectorStep(NamedTuple):
    """What one step of all games gives. The arrays are new, so they can be kept."""

    # [games, players, ...] by name. A game that has just ended shows its next episode's first.
    observations: Observations
    # float64 [games, players].
    rewards: Array
    # bool [games]: the episode ended by the game's rules, or at its time limit.
    terminated: Array
    truncated: Array
    # [games, players, events]: counts, in the order of `event_names`.
    events: Array
    # Like `observations`, but a game that has just ended shows its last ones.
    final_observations: Observations


class MeltingPotVectorEnv:
    """Steps `games` games of a substrate together, and starts each anew when its episode ends.

    With the `device` "cuda" or "cuda:N" it plays on that GPU, and takes and gives torch's tensors.
    A step then never waits for the GPU, so a CUDA graph can capture it. With "cpu" or "auto" it
    gives NumPy's arrays, and needs neither Ray nor torch.

    The other arguments are `MeltingPotEnv`'s.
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
        device: object = "auto",
        **changes: Any,
    ) -> None:
        self.device = "cpu" if device == "auto" else str(device)
        most = MAX_GAMES if self.device == "cpu" else MAX_GAMES_ON_A_GPU
        if not isinstance(games, int | np.integer) or not 1 <= games <= most:
            raise EnvSetupError(f"games must be a whole number from 1 to {most}, not {games!r}.")
        described = Substrate(substrate, roles, observations, downsample, Variant(**changes))
        self._batch: Any
        if self.device == "cpu":
            on_the_cpu = make_games(described, games, engine, deterministic)
            self.engine, self._batch = on_the_cpu.engine, _ArrayBatch(on_the_cpu)
        else:
            self.engine, note = choose_engine(described, engine, deterministic)
            if self.engine != "compiled":
                cause = note or "The engine lua is asked for."
                raise EnvSetupError(f"{cause} That cannot play on a GPU. Set the device to cpu.")
            from envs.meltingpot.device.batch import TensorBatch

            self._batch = TensorBatch(described, int(games), self.device)
        self.games = int(games)
        self.players = len(described.agents)
        self.roles = described.roles
        self.event_names = described.event_names
        # These are one player's.
        self.observation_space = described.observation_space
        self.action_space: gym.spaces.Discrete = gym.spaces.Discrete(len(described.action_set))
        self._has_begun = False

    @property
    def episode_seeds(self) -> list[int]:
        """With one of these, `MeltingPotEnv.reset` starts the episode that a game is playing."""
        return self._batch.episode_seeds if self._has_begun else []

    def reset(self, seed: int | None = None) -> Observations:
        """Start every game, and return the observations. A seed fixes all episodes from here on."""
        observations = self._batch.reset(secrets.randbits(63) if seed is None else int(seed))
        self._has_begun = True
        return observations

    def step(self, actions: ArrayLike) -> VectorStep:
        """Play one step of every game, with whole numbers [games, players] as actions."""
        return VectorStep(*self._started().step(actions))

    def check(self) -> None:
        """Wait for the GPU, and raise any error of the steps so far. Their rewards were NaN then.

        `step` raises it too, a little later, but the replay of a CUDA graph cannot.
        """
        self._started().check()

    def render(self, game: int = 0) -> np.ndarray:
        """Return one game's whole world at full resolution, as uint8 [height, width, 3]."""
        return self._started().world_view(range(self.games)[game])

    def _started(self) -> Any:
        if not self._has_begun:
            raise RuntimeError("No episode has begun. Call reset() first.")
        return self._batch


class _ArrayBatch:
    """What `MeltingPotVectorEnv` steps on the CPU. Episodes are numbered as they start."""

    def __init__(self, games: SubstrateGames) -> None:
        self._games = games
        self._actions = len(games.substrate.action_set)
        self.world_view = games.world_view

    def reset(self, seed: int) -> Observations:
        self._seed, self._episodes = seed, 0
        self.episode_seeds = [0] * len(self._games.steps)
        self._start(range(len(self.episode_seeds)))
        return self._games.observations(_ALL)

    def step(self, actions: ArrayLike) -> tuple[Any, ...]:
        games = self._games
        games.advance(self._checked(np.asarray(actions)))
        has_ended = games.is_running == 0
        truncated = games.truncated
        rewards, events = games.rewards.copy(), games.event_counts.copy()
        observations = final = games.observations(_ALL)
        if has_ended.any():
            self._start(np.flatnonzero(has_ended).tolist())
            observations = games.observations(_ALL)
        return observations, rewards, has_ended & ~truncated, truncated, events, final

    def check(self) -> None:
        """On the CPU, a step raises its own errors."""

    def _start(self, games: Sequence[int]) -> None:
        for game in games:
            self.episode_seeds[game] = episode_seed(self._seed, self._episodes)
            self._episodes += 1
        self._games.start(games, [self.episode_seeds[game] for game in games])

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        shape = self._games.rewards.shape
        if actions.shape != shape or actions.dtype.kind not in "iu":
            raise ValueError(
                f"Actions must be whole numbers of the shape {shape}, for games and players. "
                f"These are {actions.dtype} of the shape {actions.shape}."
            )
        if actions.min() < 0 or actions.max() >= self._actions:
            raise ValueError(
                f"Actions run from 0 to {self._actions - 1}, but these run from "
                f"{actions.min()} to {actions.max()}."
            )
        return actions
