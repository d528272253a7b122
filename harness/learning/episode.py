"""One episode in progress: who is playing, who must decide next, and what each has earned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from envs.description import AgentId
from harness.learning import shaping
from harness.learning.plan import Plan
from harness.learning.recorder import Recorder, Track
from harness.metrics.conditions import Conditions

AgentDict = Mapping[AgentId, Any]


@dataclass(slots=True)
class Tally:
    policy: str
    # Its side in a Unity game.
    team: int | None = None
    reward: float = 0.0
    shaped_reward: float = 0.0
    agent_steps: int = 0
    behaviour: dict[str, float] = field(default_factory=dict)


class Episode:
    """Follows RLlib's contract: whoever gets an observation and is not done acts next."""

    def __init__(
        self,
        plan: Plan,
        recorders: Mapping[str, Recorder],
        seed: int,
        lesson: str | dict[str, str] | None,
        parameters: dict[str, Any],
    ) -> None:
        self.seed = seed
        self.lesson = lesson
        self.parameters = parameters
        self.length = 0
        self.is_over = False
        self.truncated = False
        self.tallies: dict[AgentId, Tally] = {}
        self.tracks: dict[AgentId, Track] = {}
        # The observation of each agent that acts next.
        self.deciding: dict[AgentId, Any] = {}
        # What was chosen since the last step, by agent, and what RLlib's episode keeps beside it.
        self.actions: dict[AgentId, Any] = {}
        self.outputs: dict[AgentId, Any] = {}
        self._plan = plan
        self._recorders = recorders

    def enrol(self, agent: AgentId, policy: str, team: int) -> None:
        """For an agent whose policy the plan cannot tell from its id."""
        self.tallies[agent] = Tally(policy, team)

    def begin(self, observations: AgentDict) -> None:
        for agent in observations:
            self._join(agent)
        self.deciding = dict(observations)

    def advance(self, step: tuple[AgentDict, ...], conditions: Conditions) -> None:
        observations, rewards, terminated, truncated, infos = step
        self.length += 1
        ended = bool(terminated["__all__"])
        self.truncated = not ended and bool(truncated.get("__all__"))
        self.is_over = ended or self.truncated
        leaving = {agent for flags in (terminated, truncated) for agent in flags if flags[agent]}
        self.deciding = {}
        if not self.is_over:
            self.deciding = {a: seen for a, seen in observations.items() if a not in leaving}
        for agent in self.deciding:
            if agent not in self.tracks:
                self._join(agent)
        self.pay(rewards, infos, conditions)
        if leaving:
            for agent in [agent for agent in self.tracks if self.is_over or agent in leaving]:
                # An agent's own flags go before the episode's.
                is_final = bool(terminated.get(agent) or not truncated.get(agent)) and (
                    agent in leaving or ended
                )
                recorder = self._recorders[self.tallies[agent].policy]
                recorder.close(
                    self.tracks.pop(agent), observations.get(agent), self.length, is_final
                )

    def cut(self) -> dict[str, list[Track]]:
        """Closes the sequences that can be closed now, and gives the other tracks by policy."""
        undecided: dict[str, list[Track]] = {}
        for agent, track in self.tracks.items():
            policy = self.tallies[agent].policy
            if agent in self.deciding:
                self._recorders[policy].close(track, self.deciding[agent], self.length)
            else:
                undecided.setdefault(policy, []).append(track)
        return undecided

    def _tally(self, agent: AgentId) -> Tally:
        if agent not in self.tallies:
            self.tallies[agent] = Tally(self._plan.policy_for(agent))
        return self.tallies[agent]

    def _join(self, agent: AgentId) -> None:
        mind = self._recorders[self._tally(agent).policy].actor.new_mind(agent)
        team = self._plan.team_indices[self._plan.teams.get(agent)]
        self.tracks[agent] = Track(mind, self.seed, team)

    def pay(self, rewards: AgentDict, infos: AgentDict, conditions: Conditions) -> None:
        earned = {agent: float(reward) for agent, reward in rewards.items() if reward}
        events = {
            agent: info["events"]
            for agent, info in infos.items()
            if info and isinstance(info, dict) and "events" in info and agent in self.tallies
        }
        if not earned and not events:
            return
        for agent, reward in earned.items():
            if not math.isfinite(reward):
                raise ValueError(f"the environment gave {agent!r} a reward of {reward}")
            self._tally(agent).reward += reward
            if agent not in self.tracks:  # It has left, or is yet to join.
                self.tallies[agent].shaped_reward += reward
        for agent, counts in events.items():
            behaviour = self.tallies[agent].behaviour
            for name, count in counts.items():
                behaviour[name] = behaviour.get(name, 0) + count
        in_play = {agent: earned.get(agent, 0.0) for agent in self.tracks}
        teams, sharing, bonuses = self._plan.teams, conditions.sharing, conditions.bonuses
        for agent, reward in shaping.shape(in_play, events, teams, sharing, bonuses).items():
            self.tallies[agent].shaped_reward += reward
            # It goes to the agent's latest decision. Before the first, nothing has earned it.
            if decisions := self.tracks[agent].rewards:
                decisions[-1] += reward
