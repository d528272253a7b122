"""One episode in progress: who is playing, who must decide next, and what each has earned."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from envs.description import STEPS_OUT_OF_PLAY, AgentId
from harness.data.plan import Plan
from harness.metrics.env_settings import Conditions
from harness.metrics.social import Outcome
from harness.rollout.buffer import Track
from harness.rollout.matchmaking import Matchup, Seat, Seating, Slot
from harness.rollout.shaping import Shaper

AgentDict = Mapping[AgentId, Any]


@dataclass(slots=True, kw_only=True)
class Tally(Outcome):
    slot: Slot
    seat: Seat
    shaped_reward: float = 0.0
    agent_steps: int = 0
    behaviour: dict[str, float] = field(default_factory=dict)


class Episode:
    """Follows RLlib's contract: whoever gets an observation and is not done acts next."""

    def __init__(
        self,
        plan: Plan,
        seating: Seating,
        matchup: Matchup | None,
        seed: int,
        lesson: str | dict[str, str] | None,
        parameters: dict[str, Any],
    ) -> None:
        self.plan = plan
        self.matchup = matchup
        self.seed = seed
        self.lesson = lesson
        self.parameters = parameters
        self.length = 0
        self.is_over = False
        self.truncated = False
        # The sum of the rewards of its last step.
        self.final_reward = 0.0
        self.tallies: dict[AgentId, Tally] = {}
        self.tracks: dict[AgentId, Track] = {}
        # The observation of each agent that acts next.
        self.deciding: dict[AgentId, Any] = {}
        # What was chosen since the last step, by agent, and what RLlib's episode keeps beside it.
        self.actions: dict[AgentId, Any] = {}
        self.outputs: dict[AgentId, Any] = {}
        self._seating = seating
        self._shaper = Shaper(plan.teams)
        self._sides: dict[str, int] = {}
        self._joined = itertools.count()

    def enrol(self, slots: Mapping[Any, Slot], min_learners: int = 0) -> None:
        """Draws who plays these agents."""
        seats = self._seating.seat(list(slots.values()), self.matchup, min_learners)
        for (agent, slot), seat in zip(slots.items(), seats, strict=True):
            self.tallies[agent] = Tally(slot=slot, seat=seat)

    def begin(self, observations: AgentDict) -> None:
        if not self.tallies:
            slots = {agent: self._seating.slot_of(agent) for agent in observations}
            self.enrol(slots, self.plan.min_learners)
        for agent in observations:
            self._join(agent)
        self.deciding = dict(observations)

    def advance(self, step: tuple[AgentDict, ...], conditions: Conditions) -> None:
        observations, rewards, terminated, truncated, infos = step
        self.length += 1
        ended = bool(terminated["__all__"])
        self.truncated = not ended and bool(truncated.get("__all__"))
        self.is_over = ended or self.truncated
        leaving = set()
        if any(terminated.values()) or any(truncated.values()):
            leaving = {
                agent for flags in (terminated, truncated) for agent in flags if flags[agent]
            }
        if self.is_over:
            self.final_reward, self.deciding = float(sum(rewards.values())), {}
        elif leaving:
            self.deciding = {a: seen for a, seen in observations.items() if a not in leaving}
        else:
            self.deciding = dict(observations)
        for agent in self.deciding:
            if agent not in self.tracks:
                self._join(agent)
        self.pay(observations, rewards, infos, conditions)
        if leaving:
            for agent, info in infos.items():
                if isinstance(info, dict) and STEPS_OUT_OF_PLAY in info and agent in self.tallies:
                    self.tallies[agent].steps_out_of_play = float(info[STEPS_OUT_OF_PLAY])
            for agent in [agent for agent in self.tracks if self.is_over or agent in leaving]:
                # An agent's own flags go before the episode's.
                is_final = bool(terminated.get(agent) or not truncated.get(agent)) and (
                    agent in leaving or ended
                )
                track = self.tracks.pop(agent)
                track.recorder.close(track, observations.get(agent), self.length, is_final)

    def cut(self) -> Collection[Track]:
        """Closes the sequences that can be closed now, and gives the other tracks."""
        for agent, observation in self.deciding.items():
            track = self.tracks[agent]
            track.recorder.close(track, observation, self.length, terminated=False, is_open=True)
        return [track for agent, track in self.tracks.items() if agent not in self.deciding]

    def pay(
        self, observations: AgentDict, rewards: AgentDict, infos: AgentDict, conditions: Conditions
    ) -> None:
        earned = {agent: float(reward) for agent, reward in rewards.items() if reward}
        events = {
            agent: info["events"]
            for agent, info in infos.items()
            if info and isinstance(info, dict) and "events" in info and agent in self.tallies
        }
        if not earned and not events and not conditions.shapes_every_step:
            return
        for agent, reward in earned.items():
            if not math.isfinite(reward):
                raise ValueError(f"the environment gave {agent!r} a reward of {reward}")
            tally = self._tally(agent)
            tally.reward += reward
            if reward > 0:
                tally.gains, tally.gain_times = tally.gains + 1, tally.gain_times + self.length
            if agent not in self.tracks:  # It has left, or is yet to join.
                tally.shaped_reward += reward
        for agent, counts in events.items():
            behaviour = self.tallies[agent].behaviour
            for name, count in counts.items():
                behaviour[name] = behaviour.get(name, 0) + count
        # Unless agents care about each other, those with no reward and no event get nothing.
        affected = self.tracks if conditions.is_social else {**earned, **events}
        in_play = {agent: earned.get(agent, 0.0) for agent in affected if agent in self.tracks}
        preferences = {a: conditions.preferences_of(self.tallies[a].slot.policy) for a in in_play}
        shaped = self._shaper.shape(in_play, events, preferences)
        if conditions.shapes_every_step:
            shaped = self._shaper.apply_functions(shaped, preferences, observations, infos)
        for agent, reward in shaped.items():
            self.tallies[agent].shaped_reward += reward
            # It goes to the agent's latest decision. Before the first, nothing has earned it.
            if decisions := self.tracks[agent].rewards:
                decisions[-1] += reward

    def _tally(self, agent: AgentId) -> Tally:
        if agent not in self.tallies:
            self.enrol({agent: self._seating.slot_of(agent)})
        return self.tallies[agent]

    def _join(self, agent: AgentId) -> None:
        tally, team = self._tally(agent), self.plan.teams.get(agent)
        group, recorder = self.plan.team_indices[team], tally.seat.recorder
        if team is None and self.matchup is not None:
            # In self-play, agents without a team are each other's rivals, and no group.
            group += self._sides.setdefault(tally.slot.team, len(self._sides))
        mind = recorder.actor.new_mind(tally.seat.plays_as or agent)
        self.tracks[agent] = Track(recorder, mind, self.seed, group, next(self._joined))
