"""A Melting Pot substrate as an RLlib `MultiAgentEnv`."""

import contextlib
import dataclasses
import secrets
from collections.abc import Mapping
from time import perf_counter
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.description import STEPS_OUT_OF_PLAY
from envs.errors import EnvSetupError, suggest
from envs.games import event_infos
from envs.meltingpot.engines import make_games
from envs.meltingpot.events import Event
from envs.meltingpot.games import SubstrateGames, env_seed
from envs.meltingpot.names import SUBSTRATES
from envs.meltingpot.substrate import Substrate
from envs.meltingpot.variant import Variant
from envs.seeding import episode_seed

_VARIANT_KEYS = [each.name for each in dataclasses.fields(Variant)]
_DEFAULTS: dict[str, Any] = {
    "substrate": None,
    "roles": None,
    "observations": None,
    "downsample": True,
    "deterministic": True,
    "engine": "auto",
    **dict.fromkeys(_VARIANT_KEYS),
}

AgentDict = dict[str, Any]


class MeltingPotEnv(MultiAgentEnv):
    """Players are `player_0`, `player_1`, ... and all act on every step.

    Settings come as RLlib's `env_config`, as keywords, or both:

    substrate: its name.
    roles: one for each player. By default the substrate's standard ones.
    observations: the names to observe. By default all that the game gives a player.
    downsample: one pixel for each cell. On by default.
    deterministic: the same seed and actions repeat an episode frame for frame. On by default.
    engine: "compiled", "lua", or by default "auto", which is compiled where that is the same game.
    players, map, max_length, components, disabled_actions, config: changes to the game.
    fork: the folder that holds a fork's `meltingpot` package.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 8}
    render_mode = "rgb_array"

    def __init__(self, config: Mapping[str, Any] | str | None = None, **settings: Any) -> None:
        if isinstance(config, str):  # RLlib's argument has the same name as the setting `config`.
            config = {"substrate" if config in SUBSTRATES else "config": config}
        settings = {**_DEFAULTS, **(config or {}), **settings}
        for key in settings.keys() - _DEFAULTS.keys():
            raise EnvSetupError(f"MeltingPotEnv has no setting '{key}'. {suggest(key, _DEFAULTS)}")
        self._deterministic = bool(settings.pop("deterministic"))
        engine = settings.pop("engine")
        variant = Variant(**{key: settings.pop(key) for key in _VARIANT_KEYS})
        self._substrate = Substrate(settings.pop("substrate"), **settings, variant=variant)
        self._games: SubstrateGames | None = make_games(
            self._substrate, 1, engine, self._deterministic
        )
        # "compiled" or "lua".
        self.engine = self._games.engine
        description = self._substrate.describe()
        self.possible_agents = list(self._substrate.agents)
        self.agents = list(self.possible_agents)
        self.observation_spaces = description.observation_spaces
        self.action_spaces = description.action_spaces
        self.state_space = gym.spaces.Box(0, 255, self._substrate.state_shape, np.uint8)
        self.agent_roles = description.roles
        self.agent_teams = description.teams
        self.event_names = description.event_names
        self.episode_length = description.episode_length
        self.episode_seed = secrets.randbits(31)
        # The last seed that `reset` was given, and the number of resets since.
        self._series = self.episode_seed, 0
        # Spent on rendering and downsampling views. A trainer may take it and set it back.
        self.decoding_seconds = 0.0
        self._action_count = len(self._substrate.action_set)
        self._has_begun = False
        super().__init__()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Start an episode. Without a seed, one is derived from the last that was given."""
        super().reset(seed=seed)
        if seed is None:
            self._series = self._series[0], self._series[1] + 1
            seed = episode_seed(*self._series)
        else:
            self._series = int(seed), 0
        self.episode_seed = env_seed(seed)
        try:
            self.games.start([0], [seed])
        except ValueError as error:
            raise self._substrate.start_error(error) from error
        self._has_begun = True
        return self._observe(), self._infos()

    def build_ahead(self, seed: int) -> bool:
        """Do the slow part of the next `reset(seed=seed)` now. Return whether there was any."""
        return self.games.build_ahead(0, seed)

    def step(
        self, action_dict: Mapping[str, Any]
    ) -> tuple[AgentDict, AgentDict, AgentDict, AgentDict, AgentDict]:
        """Play one step. Every player needs an action."""
        if not self._is_running:
            raise RuntimeError("The episode has ended or has not begun. Call reset() first.")
        games = self._started_games()
        games.advance(np.array([self._checked_actions(action_dict)]))
        has_ended = not self._is_running
        truncated = has_ended and bool(games.truncated[0])
        everyone = [*self.agents, "__all__"]
        return (
            self._observe(),
            dict(zip(self.agents, games.rewards[0].tolist(), strict=True)),
            dict.fromkeys(everyone, has_ended and not truncated),
            dict.fromkeys(everyone, truncated),
            self._infos(),
        )

    def render(self) -> np.ndarray:
        """Return the whole world at full resolution, as uint8 [height, width, 3]."""
        return self._started_games().world_view(0)

    def state(self) -> np.ndarray:
        """Return the global state: the whole world, with one pixel for each cell."""
        state: np.ndarray = self._started_games().global_states(slice(1))[0]
        return state

    def events(self) -> list[Event]:
        """Return the last step's events, as the official substrate gives them."""
        return self._started_games().events(0)

    def close(self) -> None:
        """Free the engine. `reset` starts a new one."""
        self._games = None
        self._has_begun = False

    @property
    def _is_running(self) -> bool:
        return self._has_begun and bool(self.games.is_running[0])

    @property
    def games(self) -> SubstrateGames:
        """The engine's batch of one game."""
        if self._games is None:
            self._games = make_games(self._substrate, 1, self.engine, self._deterministic)
        return self._games

    def _started_games(self) -> SubstrateGames:
        if not self._has_begun:
            raise RuntimeError("No episode has begun. Call reset() first.")
        return self.games

    def _checked_actions(self, action_dict: Mapping[str, Any]) -> list[int]:
        try:
            given = [action_dict[agent] for agent in self.agents]
        except KeyError as missing:
            raise ValueError(f"Every player acts on every step, but {missing} did not.") from None
        with contextlib.suppress(OverflowError, TypeError, ValueError):
            actions = list(map(int, given))
            if actions == given and min(actions) >= 0 and max(actions) < self._action_count:
                return actions
        raise ValueError(
            f"Actions run from 0 to {self._action_count - 1}, in whole numbers, not {given}."
        )

    def _observe(self) -> AgentDict:
        start = perf_counter()
        arrays = self._started_games().observations(slice(1)).items()
        observations = {
            agent: {name: values[0, player] for name, values in arrays}
            for player, agent in enumerate(self.agents)
        }
        self.decoding_seconds += perf_counter() - start
        return observations

    def _infos(self) -> AgentDict:
        games = self._started_games()
        infos = event_infos(self.agents, self.event_names, games.event_counts[0])
        if games.steps_out_of_play is not None and not self._is_running:
            for agent, steps in zip(self.agents, games.steps_out_of_play[0].tolist(), strict=True):
                infos[agent][STEPS_OUT_OF_PLAY] = steps
        return infos
