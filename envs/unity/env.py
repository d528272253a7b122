"""A Unity game as an RLlib `MultiAgentEnv`."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.adapters import AgentDict, Step
from envs.errors import suggest
from envs.references import resolve
from envs.seeding import derive_seed
from envs.unity.behaviours import Behaviour
from envs.unity.errors import UnityError
from envs.unity.scene import Entry, Scene
from envs.unity.settings import Settings
from envs.unity.statistics import GameStatistics

_WRAPPER_OPTIONS = {"parameters": {}, "side_channels": (), "episode_steps": 1000, "max_agents": 256}

logger = logging.getLogger(__name__)


class UnityEnv(MultiAgentEnv):
    """A Unity game. It connects at once, to learn the spaces. Options are keywords or `env_config`.

    RLlib needs episodes that end and a fixed set of agents, and a scene has neither. So an episode
    is a stretch of play in which each life gets the next free name, such as `Striker?team=0/3`.
    It ends after `episode_steps`, when the names run out, or when every agent in it has ended.
    The `reset` that follows leaves the game as it is, and names its living agents afresh.
    """

    def __init__(self, config: Mapping[str, Any] | None = None, **options: Any) -> None:
        options = {**_WRAPPER_OPTIONS, **(config or {}), **options}
        known = [*_WRAPPER_OPTIONS, *(field.name for field in dataclasses.fields(Settings))]
        for name in options.keys() - set(known):
            raise UnityError(f"UnityEnv has no option '{name}'. {suggest(name, known)}")
        settings = Settings(**{k: v for k, v in options.items() if k not in _WRAPPER_OPTIONS})
        place = (getattr(config, "worker_index", 0), getattr(config, "vector_index", 0))
        if any(place):
            settings = dataclasses.replace(settings, seed=derive_seed(settings.seed, *place))
        self._timeout = settings.timeout
        self._episode_steps = options["episode_steps"]
        self._max_agents = options["max_agents"]
        channels = [resolve(c) if isinstance(c, str) else c for c in options["side_channels"]]
        self.side_channels = [c() if isinstance(c, type) else c for c in channels]
        self._scene = self._open(settings)
        try:
            self.set_parameters(options["parameters"])
            # The decisions with which the next episode begins.
            self._held = self._scene.reset()
        except BaseException:
            self._scene.close()
            raise
        shown = self._scene.behaviours
        self._behaviours = {name: each for name, each in shown.items() if self._includes(each)}
        self._held = [e for e in self._held if e.behaviour.full_name in self._behaviours]
        self._reported = set(shown)
        names = {
            f"{name}/{number}": behaviour
            for name, behaviour in self._behaviours.items()
            for number in range(self._max_agents)
        }
        self.possible_agents = list(names)
        self.observation_spaces = {name: kind.observation_space for name, kind in names.items()}
        self.action_spaces = {name: kind.action_space for name, kind in names.items()}
        self.agent_roles = {name: kind.name for name, kind in names.items()}
        self.agent_teams = {name: f"team{kind.team}" for name, kind in names.items()}
        # By life: its name in this episode, and its latest entry.
        self._living: dict[str, tuple[str, Entry]] = {}
        self._named: Counter[str] = Counter()
        self._steps = 0
        super().__init__()

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Send environment parameters to the game with the next exchange."""
        self._scene.channels.set_parameters(parameters)

    def take_statistics(self) -> dict[str, float | None]:
        """Return the statistics that the game has reported since the last call."""
        taken = GameStatistics()
        taken.take_from(self._scene.channels.statistics)
        return taken.values()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[AgentDict, AgentDict]:
        """Start an episode. In the middle of one, this restarts every agent.

        `seed` is ignored, because Unity takes a seed only as it connects.
        """
        entries = self._held or self._until_a_decision(self._scene.reset())
        self._held = []
        self._living = {}
        self._named = Counter()
        self._steps = 0
        if not self._has_names_for(entries):
            raise UnityError(f"A behaviour has over {self._max_agents} agents. Raise max_agents.")
        self._assign_names(entries)
        self.agents = [name for name, _ in self._living.values()]
        return (
            {name: entry.observation for name, entry in self._living.values()},
            {name: _info(entry) for name, entry in self._living.values()},
        )

    def step(self, action_dict: Mapping[Any, Any]) -> Step:
        """Send the actions, and play on until some agent asks for a decision."""
        actions = {life: action_dict.get(name) for life, (name, _) in self._living.items()}
        entries = self._until_a_decision(self._scene.step(actions))
        self._steps += 1
        newcomers = [e for e in entries if not e.done and e.agent not in self._living]
        endings = [entry for entry in entries if entry.done and entry.agent in self._living]
        is_over = (
            self._steps >= self._episode_steps
            or len(endings) == len(self._living)
            or not self._has_names_for(newcomers)
        )
        reported: dict[str, Entry] = {}
        if is_over:
            self._held = [entry for entry in entries if not entry.done]
            # RLlib wants a last observation also of those who are between two decisions.
            for name, entry in self._living.values():
                reported[name] = dataclasses.replace(entry, reward=0.0, group_reward=0.0)
        else:
            self._assign_names(newcomers)
        for entry in entries:
            if entry.agent in self._living:
                name = self._living[entry.agent][0]
                reported[name] = entry
                self._living[entry.agent] = name, entry
        self.agents = [name for name, _ in self._living.values()]
        for entry in endings:
            del self._living[entry.agent]
        terminated = {name: e.done and not e.truncated for name, e in reported.items()}
        truncated = {name: e.truncated or (is_over and not e.done) for name, e in reported.items()}
        all_terminated = is_over and all(terminated.values())
        return (
            {name: entry.observation for name, entry in reported.items()},
            {name: entry.reward + entry.group_reward for name, entry in reported.items()},
            {**terminated, "__all__": all_terminated},
            {**truncated, "__all__": is_over and not all_terminated},
            {name: _info(entry) for name, entry in reported.items()},
        )

    def close(self) -> None:
        """End the player."""
        self._scene.close()

    def _open(self, settings: Settings) -> Scene:
        return Scene(settings, self.side_channels)

    def _includes(self, behaviour: Behaviour) -> bool:
        """Return whether a behaviour's agents are among ours. The others' actions are zeros."""
        return True

    def _until_a_decision(self, entries: list[Entry]) -> list[Entry]:
        """Step on until a behaviour that has spaces asks for a decision, and return all entries."""
        gathered: list[Entry] = []
        deadline = time.monotonic() + self._timeout
        while True:
            gathered += [e for e in entries if e.behaviour.full_name in self._behaviours]
            self._log_notes()
            if not all(entry.done for entry in gathered):
                return gathered
            if time.monotonic() > deadline:
                raise self._scene.connection.no_decision()
            entries = self._scene.step({})

    def _log_notes(self) -> None:
        for name in self._scene.behaviours.keys() - self._reported:
            self._reported.add(name)
            logger.warning("%s appeared too late to have spaces. Its actions are zeros.", name)
        while self._scene.notes:
            logger.warning("%s", self._scene.notes.pop(0))

    def _has_names_for(self, newcomers: Iterable[Entry]) -> bool:
        wanted = self._named + Counter(entry.behaviour.full_name for entry in newcomers)
        return all(count <= self._max_agents for count in wanted.values())

    def _assign_names(self, newcomers: Iterable[Entry]) -> None:
        for entry in newcomers:
            behaviour = entry.behaviour.full_name
            self._living[entry.agent] = f"{behaviour}/{self._named[behaviour]}", entry
            self._named[behaviour] += 1


def _info(entry: Entry) -> dict[str, Any]:
    return {"unity_id": entry.unity_id, "group": entry.group, "group_reward": entry.group_reward}
