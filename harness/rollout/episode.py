"""One episode in progress: who is playing, who must decide next, and what each has earned."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from envs.description import STEPS_OUT_OF_PLAY, AgentId
from envs.seeding import derive_seed
from harness.data.context import Contexts
from harness.data.plan import Plan
from harness.metrics.env_settings import EnvSettings
from harness.metrics.social import PlayerOutcome
from harness.policy.actor import AgentState
from harness.policy.scripted import UserScriptActor
from harness.policy.spaces import Action, Observation
from harness.rollout.buffer import AgentTrajectory, GlobalState
from harness.rollout.matchmaking import Matchmaker, Matchup, Slot, SlotAssignment
from harness.rollout.shaping import Shaper

AgentDict = Mapping[AgentId, Any]
# What a game returns from a step: observations, rewards, terminated, truncated and infos. The two
# dicts of flags also have the key "__all__", for the whole episode.
Step = tuple[AgentDict, ...]


@dataclass(slots=True, kw_only=True)
class AgentStats(PlayerOutcome):
    """Who plays one agent of an episode, and what that agent has done so far."""

    slot: Slot
    assignment: SlotAssignment
    shaped_reward: float = 0.0
    agent_steps: int = 0
    # How often each event has happened to it.
    behaviour: dict[str, float] = field(default_factory=dict)


class Episode:
    """Turns a game's steps into its agents' statistics and trajectories.

    It follows RLlib's contract: an agent that gets an observation and is not done acts next.
    """

    def __init__(
        self,
        plan: Plan,
        matchmaker: Matchmaker,
        matchup: Matchup | None,
        episode_id: int,
        seed: int,
        lesson: str | dict[str, str] | None,
        parameters: dict[str, Any],
        contexts: Contexts | None = None,
    ) -> None:
        self.plan = plan
        self.matchup = matchup
        self.id = episode_id
        self.seed = seed
        self.lesson = lesson
        self.parameters = parameters
        # In env steps.
        self.length = 0
        self.is_over = False
        self.truncated = False
        # The sum of the rewards of its last step.
        self.final_reward = 0.0
        self.agent_stats: dict[AgentId, AgentStats] = {}
        self.trajectories: dict[AgentId, AgentTrajectory] = {}
        # The observation of each agent that acts next.
        self.deciding: dict[AgentId, Observation] = {}
        # The actions for the next step, in the game's form.
        self.actions: dict[AgentId, Action] = {}
        # Each action's log-probability and logits, if a listener watches episodes.
        self.outputs: dict[AgentId, tuple[float, np.ndarray]] = {}
        self.global_state = GlobalState()
        self._matchmaker = matchmaker
        self.shaper = Shaper(plan.teams, contexts)
        # In self-play: an index for each agent that has no team, by its `Slot.team`.
        self.sides: dict[str, int] = {}
        # The number of trajectories so far.
        self.joined = 0

    def assign_slots(self, slots: Mapping[AgentId, Slot], min_learners: int = 0) -> None:
        """Draw who plays each of these agents, with at least `min_learners` learners among them."""
        assignments = self._matchmaker.assign(list(slots.values()), self.matchup, min_learners)
        for (agent, slot), assignment in zip(slots.items(), assignments, strict=True):
            self.agent_stats[agent] = AgentStats(slot=slot, assignment=assignment)

    def assign_all_slots(self, agents: Iterable[AgentId]) -> None:
        """Draw who plays each of the agents with which the episode begins."""
        self.assign_slots(self._matchmaker.draw_slots(agents), self.plan.min_learners)

    @property
    def bots(self) -> dict[int, str]:
        """The bot of each slot that one fills, by the slot's index."""
        assignments = (stats.assignment for stats in self.agent_stats.values())
        return {slot: each.bot for slot, each in enumerate(assignments) if each.bot}

    def initial_state(self, agent: AgentId) -> AgentState:
        """Return the state with which an agent's player begins."""
        assignment = self.agent_stats[agent].assignment
        if isinstance(assignment.buffer.actor, UserScriptActor):
            assignment.buffer.actor.next_seed = derive_seed(self.seed, "script", str(agent))
        state = assignment.buffer.actor.initial_state(assignment.plays_as or agent)
        state.team = self.id + self.group_of(agent)  # Ids are hashes, so these do not collide.
        return state

    def group_of(self, agent: AgentId) -> int:
        """Return the index of the team that a central critic sees an agent in."""
        team = self.plan.teams.get(agent)
        group = self.plan.team_indices[team]
        if team is None and self.matchup is not None:
            # In self-play, agents without a team are opponents, so each is a group of one.
            group += self.sides.setdefault(self.agent_stats[agent].slot.team, len(self.sides))
        return group

    def set_global_state(self, state: ArrayLike) -> None:
        """Keep a copy of the game's global state, for the rows of the next `begin` or `advance`.

        An adapter calls this before each of them, unless `Plan.global_state_shape` is None.
        """
        is_pixels = getattr(state, "dtype", None) == np.uint8 and np.ndim(state) == 3
        array = np.array(state, np.uint8 if is_pixels else np.float32)
        shape = self.plan.global_state_shape
        if array.shape != shape:
            raise ValueError(f"the global state has shape {array.shape}, but must have {shape}")
        if not np.isfinite(array).all():
            raise ValueError("the global state holds NaN or infinity")
        self.global_state.value = array

    def begin(self, observations: AgentDict) -> None:
        """Start a trajectory for each agent in the game's first observations."""
        if not self.agent_stats:
            self.assign_all_slots(observations)
        for agent in observations:
            self._join(agent)
        self.deciding = dict(observations)

    def advance(self, step: Step, env_settings: EnvSettings) -> None:
        """Record one step: start newcomers' trajectories, add rewards, and close those that end."""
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
            self.final_reward = float(sum(rewards.values()))
            self.deciding = {}
        elif leaving:
            self.deciding = {a: seen for a, seen in observations.items() if a not in leaving}
        else:
            self.deciding = dict(observations)
        for agent in self.deciding:
            if agent not in self.trajectories:
                self._join(agent)
        self.add_rewards(observations, rewards, infos, env_settings)
        if leaving:
            for agent, info in infos.items():
                if (
                    isinstance(info, dict)
                    and STEPS_OUT_OF_PLAY in info
                    and agent in self.agent_stats
                ):
                    self.agent_stats[agent].steps_out_of_play = float(info[STEPS_OUT_OF_PLAY])
            for agent in [agent for agent in self.trajectories if self.is_over or agent in leaving]:
                # The agent's flags take precedence over the episode's.
                is_terminal = bool(terminated.get(agent) or not truncated.get(agent)) and (
                    agent in leaving or ended
                )
                trajectory = self.trajectories.pop(agent)
                trajectory.buffer.close(
                    trajectory, observations.get(agent), self.length, is_terminal
                )

    def cut(self) -> Collection[AgentTrajectory]:
        """Close the sequences of agents that have a new observation, at the end of a rollout.

        Return the other agents' trajectories, for `RolloutBuffer.take`.
        """
        for agent, observation in self.deciding.items():
            trajectory = self.trajectories[agent]
            trajectory.buffer.close(
                trajectory, observation, self.length, terminated=False, is_open=True
            )
        return [
            trajectory
            for agent, trajectory in self.trajectories.items()
            if agent not in self.deciding
        ]

    def add_rewards(
        self,
        observations: AgentDict,
        rewards: AgentDict,
        infos: AgentDict,
        env_settings: EnvSettings,
    ) -> None:
        """Add one step's rewards and events to the statistics, and its shaped rewards to rows."""
        earned = {agent: float(reward) for agent, reward in rewards.items() if reward}
        events = {
            agent: info["events"]
            for agent, info in infos.items()
            if info and isinstance(info, dict) and "events" in info and agent in self.agent_stats
        }
        if not earned and not events and not env_settings.shapes_every_step:
            return
        for agent, reward in earned.items():
            if not math.isfinite(reward):
                raise ValueError(f"the environment gave {agent!r} a reward of {reward}")
            stats = self._stats_of(agent)
            stats.reward += reward
            if reward > 0:
                stats.gains += 1
                stats.gain_times += self.length
            if agent not in self.trajectories:  # It has left, or is yet to join.
                stats.shaped_reward += reward
        for agent, counts in events.items():
            behaviour = self.agent_stats[agent].behaviour
            for name, count in counts.items():
                behaviour[name] = behaviour.get(name, 0) + count
        # Unless agents care about each other, those with no reward and no event get nothing.
        affected = self.trajectories if env_settings.is_social else {**earned, **events}
        in_play = {
            agent: earned.get(agent, 0.0) for agent in affected if agent in self.trajectories
        }
        shaping = {a: env_settings.shaping_for(self.agent_stats[a].slot.policy) for a in in_play}
        shaped = self.shaper.shape(in_play, events, shaping)
        if env_settings.shapes_every_step:
            shaped = self.shaper.apply_functions(shaped, shaping, observations, infos)
        for agent, reward in shaped.items():
            self.agent_stats[agent].shaped_reward += reward
            # The latest decision earned the reward. One that precedes any is not learned from.
            if by_decision := self.trajectories[agent].rewards:
                by_decision[-1] += reward

    def _stats_of(self, agent: AgentId) -> AgentStats:
        """Return an agent's statistics. A new agent is first assigned a player."""
        if agent not in self.agent_stats:
            self.assign_slots(self._matchmaker.draw_slots([agent]))
        return self.agent_stats[agent]

    def _join(self, agent: AgentId) -> None:
        """Start an agent's trajectory."""
        self.trajectories[agent] = AgentTrajectory(
            self._stats_of(agent).assignment.buffer,
            self.initial_state(agent),
            self.id,
            self.seed,
            self.group_of(agent),
            self.joined,
            self.global_state,
        )
        self.joined += 1
