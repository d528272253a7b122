"""A Melting Pot substrate as an RLlib `MultiAgentEnv`."""

import secrets
from collections.abc import Mapping
from time import perf_counter
from typing import Any, ClassVar

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.description import STEPS_OUT_OF_PLAY
from envs.errors import EnvSetupError, suggest
from envs.meltingpot.engine import Engine
from envs.meltingpot.events import Event, count_events
from envs.meltingpot.substrate import Substrate
from envs.seeding import derive_seed

_DEFAULTS: dict[str, Any] = {
    "substrate": None,
    "roles": None,
    "observations": None,
    "downsample": True,
    "deterministic": True,
}

AgentDict = dict[str, Any]


class MeltingPotEnv(MultiAgentEnv):
    """Players are `player_0`, `player_1`, ... and all act on every step.

    Settings come as RLlib's `env_config`, as keywords, or both:

    substrate: its name.
    roles: one for each player. By default the substrate's standard ones.
    observations: the names to observe. By default all that scenarios permit.
    downsample: one pixel for each 8×8 sprite. On by default.
    deterministic: the same seed and actions repeat an episode frame for frame. On by default.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 8}
    render_mode = "rgb_array"

    def __init__(self, config: Mapping[str, Any] | None = None, **settings: Any) -> None:
        settings = {**_DEFAULTS, **(config or {}), **settings}
        for key in settings.keys() - _DEFAULTS.keys():
            raise EnvSetupError(f"MeltingPotEnv has no setting '{key}'. {suggest(key, _DEFAULTS)}")
        self._deterministic = bool(settings.pop("deterministic"))
        self._substrate = Substrate(settings.pop("substrate"), **settings)
        description = self._substrate.describe()
        self.possible_agents = list(self._substrate.agents)
        self.agents = list(self.possible_agents)
        self.observation_spaces = description.observation_spaces
        self.action_spaces = description.action_spaces
        self.agent_roles = description.roles
        self.agent_teams = description.teams
        self.event_names = description.event_names
        self.episode_length = description.episode_length
        self.episode_seed = secrets.randbits(31)
        # Spent on rendering and downsampling views. A trainer may take it and set it back.
        self.decoding_seconds = 0.0
        self._action_count = len(self._substrate.action_set)
        self._engine: Engine | None = None
        self._built_ahead: dict[int, Engine] = {}
        self._steps = 0
        self._running = False
        super().__init__()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Start an episode. Without a seed, one is derived from the previous episode's."""
        super().reset(seed=seed)
        # Hashed both ways, because RLlib gives its workers consecutive seeds.
        if seed is None:
            self.episode_seed = derive_seed("after", self.episode_seed)
        else:
            self.episode_seed = derive_seed(int(seed))
        ahead = self._built_ahead.get(self.episode_seed)
        self.close()
        self._engine = ahead or Engine(self._substrate, self.episode_seed, self._deterministic)
        self._steps = 0
        self._running = True
        return self._observe(self._engine.rewards()), self._infos()

    def build_ahead(self, seed: int) -> bool:
        """Do the slow part of the next `reset(seed=seed)` now. Return False if it was done."""
        if (episode_seed := derive_seed(seed)) in self._built_ahead:
            return False
        engine = Engine(self._substrate, episode_seed, self._deterministic)
        self._built_ahead = {episode_seed: engine}
        return True

    def step(
        self, action_dict: Mapping[str, Any]
    ) -> tuple[AgentDict, AgentDict, AgentDict, AgentDict, AgentDict]:
        """Play one step. Every player needs an action."""
        if not self._running:
            raise RuntimeError("The episode has ended or has not begun. Call reset() first.")
        engine = self._started_engine()
        self._running = engine.advance(self._checked_actions(action_dict))
        self._steps += 1
        rewards = engine.rewards()
        # The engine reports both endings alike; only the step count tells the time limit apart.
        truncated = not self._running and self._steps >= self._substrate.max_steps
        terminated = not self._running and not truncated
        everyone = [*self.agents, "__all__"]
        return (
            self._observe(rewards),
            dict(zip(self.agents, rewards, strict=True)),
            dict.fromkeys(everyone, terminated),
            dict.fromkeys(everyone, truncated),
            self._infos(),
        )

    def render(self) -> np.ndarray:
        """Return the whole world at full resolution, as uint8 [height, width, 3]."""
        return self._started_engine().world_view()

    def events(self) -> list[Event]:
        """Return the last step's events, as the official substrate gives them."""
        return self._started_engine().events()

    def close(self) -> None:
        """Free the engine. `reset` starts a new one."""
        self._engine = None
        self._built_ahead = {}
        self._running = False

    def _started_engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("No episode has begun. Call reset() first.")
        return self._engine

    def _checked_actions(self, action_dict: Mapping[str, Any]) -> list[int]:
        try:
            actions = [int(action_dict[agent]) for agent in self.agents]
        except KeyError as missing:
            raise ValueError(f"Every player acts on every step, but {missing} did not.") from None
        if min(actions) < 0 or max(actions) >= self._action_count:
            raise ValueError(f"Actions run from 0 to {self._action_count - 1}, not {actions}.")
        return actions

    def _observe(self, rewards: list[float]) -> AgentDict:
        start = perf_counter()
        arrays = self._started_engine().observations(rewards).items()
        observations = {
            agent: {name: values[player] for name, values in arrays}
            for player, agent in enumerate(self.agents)
        }
        self.decoding_seconds += perf_counter() - start
        return observations

    def _infos(self) -> AgentDict:
        infos: AgentDict = {agent: {} for agent in self.agents}
        for player, counts in count_events(self.events()).items():
            if 0 <= player < len(self.agents):
                infos[self.agents[player]]["events"] = counts
        # In games without a zapper, players leave the map for peaceful reasons.
        if not self._running and "zap" in self.event_names:
            absences = self._started_engine().steps_out_of_play()
            for agent, steps in zip(self.agents, absences, strict=True):
                infos[agent][STEPS_OUT_OF_PLAY] = steps
        return infos
