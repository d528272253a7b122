"""A Unity game for a stock `Algorithm`, with the same episodes in its log as in our own runs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from envs.unity.behaviours import Behaviour
from envs.unity.env import UnityEnv
from envs.unity.scene import Entry, Scene
from envs.unity.settings import Settings
from harness.data.plan import Plan
from harness.errors import RunError
from harness.rollout.adapters.unity.adapter import player_settings
from harness.rollout.adapters.unity.episodes import EpisodeTracker, as_step
from harness.rollout.adapters.unity.names import policy_for_behaviour
from harness.rollout.episode import Episode
from harness.spec.blocks.environment import UnitySpec
from harness.training.rllib.stock.records import EpisodeLog, GameLog


class _WatchedScene(Scene):
    """Shows `watch` each exchange's entries, and whether they follow a reset."""

    watch: Callable[[list[Entry], bool], None]

    def reset(self) -> list[Entry]:
        self.watch(entries := super().reset(), True)
        return entries

    def step(self, actions: Mapping[str, Any]) -> list[Entry]:
        self.watch(entries := super().step(actions), False)
        return entries


class LoggedUnityEnv(UnityEnv):
    """Has only the behaviours that the spec trains, and logs each agent's or group's life."""

    def __init__(self, plan: Plan, number: int, seed: int, log: GameLog) -> None:
        """`number` is the player's among all of the run's, from 0."""
        spec = plan.spec.env
        assert isinstance(spec, UnitySpec)
        if spec.path is None:
            raise RunError(
                "RLlib starts a game more than once, which the Editor cannot do. Name a build."
            )
        self._policy_of = functools.cache(
            functools.partial(policy_for_behaviour, spec, plan.spec.policies)
        )
        self._seed, self._log = seed, log
        self._numbers = itertools.count()
        # The behaviours of the first step. Later ones have no spaces, and stay idle.
        self._shown: set[str] = set()
        given = {name: each.model_dump(exclude_none=True) for name, each in spec.parameters.items()}
        self._constants = {name: each for name, each in given.items() if not isinstance(each, dict)}
        settings = dataclasses.asdict(player_settings(spec, number, seed, plan.log_folder))
        super().__init__(settings, parameters=given, side_channels=spec.side_channels)
        # By the name that RLlib knows an agent by.
        self.policies: dict[Any, str] = {
            agent: str(self._policy_of(behaviour.name, behaviour.team))
            for agent in self.possible_agents
            for behaviour in [self._behaviours[agent.rpartition("/")[0]]]
        }
        if not self.policies:
            self.close()
            raise RunError(
                f"The game begins with {', '.join(self._scene.behaviours)}, and with nothing that "
                "the spec trains. RLlib needs all its behaviours in the first step."
            )

    def _open(self, settings: Settings) -> Scene:
        scene = _WatchedScene(settings, self.side_channels)
        scene.watch = self._watch
        return scene

    def _includes(self, behaviour: Behaviour) -> bool:
        return self._policy_of(behaviour.name, behaviour.team) is not None

    def _watch(self, entries: list[Entry], is_reset: bool) -> None:
        if is_reset:
            self._tracker = EpisodeTracker()
            self._episodes: dict[Episode, EpisodeLog] = {}
            self._shown = self._shown or set(self._scene.behaviours)
        self._log.statistics.take_from(self._scene.channels.statistics)
        trained = [
            entry
            for entry in entries
            if entry.behaviour.full_name in self._shown and self._includes(entry.behaviour)
        ]
        for episode, own in self._tracker.by_episode(trained, self._new_episode).items():
            log = self._episodes[episode]
            for entry in own:
                behaviour = entry.behaviour
                log.policies[entry.agent] = str(self._policy_of(behaviour.name, behaviour.team))
                log.teams[entry.agent] = str(behaviour.team)
                log.decisions[entry.agent] += not entry.done
                episode.tracks[entry.agent] = 0
                if entry.done:
                    del episode.tracks[entry.agent]
            is_over = episode not in self._tracker.episodes
            log.add(step := as_step(own, is_over))
            if is_over:
                self._log.end(self._episodes.pop(episode), step)

    def _new_episode(self) -> Episode:
        log = EpisodeLog(self._seed, next(self._numbers))
        # Its first entries have rewards, so they count as the step that makes its length 0.
        log.length, log.parameters = -1, self._constants
        episode = Episode(0, log.id, log.seed)
        self._episodes[episode] = log
        return episode
