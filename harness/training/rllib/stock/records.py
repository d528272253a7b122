"""What a game has been through since it was last asked, as our runners would report it."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from envs.description import STEPS_OUT_OF_PLAY, AgentId
from envs.seeding import episode_id, episode_seed
from envs.unity.statistics import GameStatistics
from harness.data.messages import Rollout
from harness.metrics.records import AgentRecord, EpisodeRecord
from harness.metrics.social import PlayerOutcome, social_measures
from harness.rollout.episode import Step


class EpisodeLog:
    """Adds up one episode's steps, which are in the form of a `MultiAgentEnv`'s."""

    def __init__(self, series: int, number: int) -> None:
        self.id, self.seed = episode_id(series, number), episode_seed(series, number)
        self.length = 0
        self.parameters: dict[str, Any] = {}
        # By agent. Only Unity's records have teams.
        self.policies: dict[AgentId, str] = {}
        self.teams: dict[AgentId, str] = {}
        self.decisions = Counter[AgentId]()
        self._outcomes: dict[AgentId, PlayerOutcome] = defaultdict(PlayerOutcome)
        self._events: dict[AgentId, Counter[str]] = defaultdict(Counter)

    def add(self, step: Step) -> None:
        """Take in what a step has returned."""
        _, rewards, _, _, infos = step
        self.length += 1
        for agent, reward in rewards.items():
            outcome = self._outcomes[agent]
            outcome.reward += float(reward)
            if reward > 0:
                outcome.gains += 1
                outcome.gain_times += self.length
        for agent, info in infos.items():
            if isinstance(info, Mapping):
                self._events[agent].update(info.get("events", {}))
                if STEPS_OUT_OF_PLAY in info:
                    self._outcomes[agent].steps_out_of_play = float(info[STEPS_OUT_OF_PLAY])

    def record(self, truncated: bool) -> EpisodeRecord:
        """Return its line of episodes.jsonl."""
        outcomes = [self._outcomes[agent] for agent in self.policies]
        record: EpisodeRecord = {
            "length": self.length,
            "return_per_capita": statistics.fmean(each.reward for each in outcomes),
            "truncated": truncated,
            "id": self.id,
            "seed": self.seed,
            "social": social_measures(outcomes, self.length),
            "agents": {str(agent): self._agent_record(agent) for agent in self.policies},
        }
        if self.parameters:
            record["parameters"] = self.parameters
        return record

    def _agent_record(self, agent: AgentId) -> AgentRecord:
        record: AgentRecord = {
            "policy": self.policies[agent],
            "return": self._outcomes[agent].reward,
            "shaped_return": self._outcomes[agent].reward,
            "agent_steps": self.decisions[agent],
            "behaviour": {name: float(n) for name, n in sorted(self._events[agent].items())},
        }
        if agent in self.teams:
            record["team"] = self.teams[agent]
        return record


class GameLog:
    """One game's steps and finished episodes, until the trainer takes them."""

    def __init__(self) -> None:
        self._clear()

    def count_step(self, policies: Iterable[str]) -> None:
        """Count an env step, with the policy of each agent that has acted in it."""
        self._env_steps += 1
        self._agent_steps.update(policies)

    def end(self, episode: EpisodeLog, step: Step) -> None:
        """Keep the record of an episode whose last step this was."""
        record = episode.record(truncated=not step[2]["__all__"])
        self._episodes.append({**record, "env_steps": self._env_steps})

    def take(self) -> Rollout:
        """Return all since the last call, without any experience."""
        steps = dict(self._agent_steps)
        rollout = Rollout(self._env_steps, steps, {}, self._episodes, game=self.statistics)
        self._clear()
        return rollout

    def _clear(self) -> None:
        self._env_steps = 0
        self._agent_steps = Counter[str]()
        self._episodes: list[EpisodeRecord] = []
        self.statistics = GameStatistics()
