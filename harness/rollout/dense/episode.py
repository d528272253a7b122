"""One episode of the dense collector: who fills its slots, and its running totals as arrays."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from envs.description import STEPS_OUT_OF_PLAY
from envs.games import event_infos
from harness.metrics.env_settings import EnvSettings, ShapingWeights
from harness.rollout.buffer import RolloutBuffer
from harness.rollout.dense.shaping import StepsShaper
from harness.rollout.episode import Episode
from harness.rollout.episode_state import save_episode
from harness.rollout.matchmaking import Matchmaker
from harness.store.formats import Arrays


def actions_of(saved: dict[str, Any]) -> np.ndarray:
    """Return the actions [steps, players] in a result of `DenseEpisode.save`."""
    return np.frombuffer(saved["history"], np.uint16).reshape(-1, len(saved["players"]))


class DenseEpisode:
    """Stands in for an `Episode`'s step-by-step bookkeeping, and fills in its statistics last."""

    def __init__(self, episode: Episode, cut_at: int | None) -> None:
        """`episode` has had its slots assigned. With `cut_at`, it is only played to that length."""
        self.episode = episode
        self.cut_at = cut_at
        plan = episode.plan
        self._agents = list(episode.agent_stats)
        self._stats = list(episode.agent_stats.values())
        slots = defaultdict(list)
        for slot, stats in enumerate(self._stats):
            slots[stats.assignment.buffer].append(slot)
        self.slots: dict[RolloutBuffer, np.ndarray] = {b: np.array(s) for b, s in slots.items()}
        # The decisions in one step, by player.
        self.decisions = Counter(stats.assignment.player for stats in self._stats)
        self.learner_count = sum(not stats.assignment.is_guest for stats in self._stats)
        # By slot, as in a `Fragment`'s sequences.
        self.states = [episode.initial_state(agent) for agent in self._agents]
        self.agent_indices = np.array([state.index for state in self.states])
        self.groups = np.array([episode.group_of(agent) for agent in self._agents])
        self.steps_out_of_play: list[int] | None = None
        self._shaper = StepsShaper([plan.teams.get(a) for a in self._agents], plan.event_names)
        # The fields of `AgentStats` that are sums over steps.
        self._totals = {
            name: np.zeros(len(self._agents))
            for name in ("reward", "shaped_reward", "gains", "gain_times")
        }
        self._event_totals = np.zeros((len(self._agents), len(plan.event_names)), np.int64)
        # The actions up to the last cut, uint16 [steps, players]. The game follows from these.
        self.history = b""
        self._description: dict[str, Any] | None = None

    @property
    def has_own_memories(self) -> bool:
        """Whether bots or users' scripts play in it, whose memories cannot be saved."""
        return bool(self.episode.bots) or any(state.script is not None for state in self.states)

    def has_functions(self, env_settings: EnvSettings) -> bool:
        """Return whether a user's function shapes any of its rewards."""
        return any(env_settings.shaping_for(stats.slot.policy).function for stats in self._stats)

    def save(self, matchmaker: Matchmaker) -> dict[str, Any]:
        """Return the episode up to the last cut, as plain data."""
        self._description = self._description or save_episode(self.episode, matchmaker)
        return {
            **self._description,
            "cut_at": self.cut_at,
            "history": self.history,
            "totals": np.array(list(self._totals.values())),
            "events": self._event_totals.copy(),
            "fading_sums": dict(self._shaper.traces),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Take the totals from a result of `save`."""
        self.history = saved["history"]
        self._totals = dict(zip(self._totals, saved["totals"], strict=True))
        self._event_totals = saved["events"]
        self._shaper.traces = saved["fading_sums"]
        self.episode.length = len(actions_of(saved))

    def add_steps(
        self,
        rewards: np.ndarray,
        events: np.ndarray,
        env_settings: EnvSettings,
        observations: Callable[[], Arrays],
        is_last: bool,
    ) -> np.ndarray:
        """Count `rewards` [steps, players] and `events`, and return the shaped rewards.

        `observations` returns those that followed the steps, each [steps, players, ...].
        """
        shaping = [env_settings.shaping_for(stats.slot.policy) for stats in self._stats]
        shaped = self._shaper.shape(rewards, events, shaping)
        if any(weights.function for weights in shaping):
            self._apply_functions(shaped, shaping, observations(), events, is_last)
        has_gained = rewards > 0
        ticks = np.arange(1, len(rewards) + 1) + self.episode.length
        self._totals["reward"] += rewards.sum(axis=0)
        self._totals["shaped_reward"] += shaped.sum(axis=0)
        self._totals["gains"] += has_gained.sum(axis=0)
        self._totals["gain_times"] += ticks @ has_gained
        self._event_totals += events.sum(axis=0)
        self.episode.length += len(rewards)
        self.episode.final_reward = float(rewards[-1].sum())
        return shaped

    def finish(self, truncated: bool) -> Episode:
        """Return the `Episode`, as if it had been told of every step."""
        episode = self.episode
        episode.is_over = True
        episode.truncated = truncated
        for slot, stats in enumerate(self._stats):
            for name, totals in self._totals.items():
                setattr(stats, name, totals[slot].item())
            stats.agent_steps = episode.length
            counts = zip(episode.plan.event_names, self._event_totals[slot].tolist(), strict=True)
            stats.behaviour = {name: count for name, count in counts if count}
            if self.steps_out_of_play is not None:
                stats.steps_out_of_play = self.steps_out_of_play[slot]
        return episode

    def _apply_functions(
        self,
        shaped: np.ndarray,
        shaping: list[ShapingWeights],
        observations: Arrays,
        events: np.ndarray,
        is_last: bool,
    ) -> None:
        """Pass each step of `shaped` through the users' functions, which take dicts."""
        agents = self._agents
        by_agent = dict(zip(agents, shaping, strict=True))
        for step, rewards in enumerate(shaped.tolist()):
            columns = [list(values[step]) for values in observations.values()]
            seen = {
                a: dict(zip(observations, own, strict=True))
                for a, *own in zip(agents, *columns, strict=True)
            }
            infos = event_infos(agents, self.episode.plan.event_names, events[step])
            if is_last and step == len(shaped) - 1 and self.steps_out_of_play is not None:
                for agent, steps in zip(agents, self.steps_out_of_play, strict=True):
                    infos[agent][STEPS_OUT_OF_PLAY] = steps
            given = dict(zip(agents, rewards, strict=True))
            result = self.episode.shaper.apply_functions(given, by_agent, seen, infos)
            shaped[step] = list(result.values())
