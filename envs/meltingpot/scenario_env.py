"""A scenario on our engine: bots fill the background slots, and the caller plays the rest."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dm_env
import numpy as np

from envs.meltingpot.env import AgentDict, MeltingPotEnv
from envs.meltingpot.scenarios import NO_OP_BOT, Scenario, load_bot


class ScenarioEnv(MeltingPotEnv):
    """A scenario, in which only the focal players get observations and give actions.

    Rewards and infos are given for all players, bots included.
    """

    def __init__(self, scenario: Scenario, models: Path, **settings: Any) -> None:
        super().__init__(substrate=scenario.substrate, roles=scenario.roles, **settings)
        self._scenario = scenario
        names = {bot for bots in scenario.bots_by_role.values() for bot in bots}
        self._policies = {name: load_bot(name, models) for name in sorted(names)}
        # For this episode, by player: its bot, and that bot's state and next action.
        self.bots: dict[str, str] = {}
        self._states: dict[str, Any] = {}
        self._bot_actions: dict[str, int] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Start an episode, and draw a bot for each background slot."""
        observations, infos = super().reset(seed=seed)
        scenario = self._scenario
        callers_state = random.getstate()
        slots = zip(self.agents, scenario.roles, scenario.is_focal, strict=True)
        rng = random.Random(self.episode_seed)
        self.bots = {a: rng.choice(scenario.bots_by_role[r]) for a, r, focal in slots if not focal}
        random.seed(rng.random())  # Saved models take their seeds from there.
        self._states = {a: self._policies[bot].initial_state() for a, bot in self.bots.items()}
        random.setstate(callers_state)
        self._bot_actions = dict.fromkeys(self.bots, 0)
        self._ask_bots(dm_env.StepType.FIRST, discount=0.0)
        return self._focal(observations), infos

    def step(
        self, action_dict: Mapping[str, Any]
    ) -> tuple[AgentDict, AgentDict, AgentDict, AgentDict, AgentDict]:
        """Play one step with the focal players' actions and the bots'."""
        observations, *rest = super().step({**action_dict, **self._bot_actions})
        rewards, terminated, truncated, infos = rest
        if self._is_running:
            self._ask_bots(dm_env.StepType.MID, discount=1.0)
        return self._focal(observations), rewards, terminated, truncated, infos

    def _ask_bots(self, step_type: dm_env.StepType, discount: float) -> None:
        """Compute the bots' next actions. Nothing is rendered for the no-op bot."""
        active = [i for i, a in enumerate(self.agents) if self.bots.get(a, NO_OP_BOT) != NO_OP_BOT]
        if not active:
            return
        games = self._started_games()
        rewards = games.rewards[0]
        for player, seen in zip(active, games.official_observations(0, active), strict=True):
            agent = self.agents[player]
            timestep = dm_env.TimeStep(step_type, np.array(rewards[player]), discount, seen)
            action, state = self._policies[self.bots[agent]].step(timestep, self._states[agent])
            self._bot_actions[agent], self._states[agent] = action, state

    def _focal(self, observations: AgentDict) -> AgentDict:
        return {agent: seen for agent, seen in observations.items() if agent not in self.bots}
