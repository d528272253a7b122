"""Gives every agent that waits its action, with as few forward passes as it can."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from harness.policy.actor import Actor, PolicyOutput, log_probs
from harness.policy.ensemble import Ensemble, is_plain
from harness.policy.spaces import ActionCodec
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.episode import Episode

# An agent that waits: its episode, id and track, what it sees, and the episode's step.
WaitingAgent = tuple[Episode, Any, AgentTrajectory, Any, int]

_MIN_GROUP_SIZE = 3


class PolicyGroup:
    """Policies that decide together whenever each has as many agents waiting as the others."""

    def __init__(self, actors: dict[RolloutBuffer, Actor]) -> None:
        self.buffers = list(actors)
        self._first = actors[self.buffers[0]]
        self._ensemble = Ensemble(list(actors.values()))

    def compute_actions(
        self, waiting: dict[RolloutBuffer, list[WaitingAgent]], keep_outputs: bool
    ) -> None:
        """Takes those that it has served out of `waiting`."""
        count, *others = {len(waiting.get(buffer, ())) for buffer in self.buffers}
        if others or not 0 < count <= self._ensemble.most_rows:
            return
        entries = [entry for buffer in self.buffers for entry in waiting.pop(buffer)]
        episodes, agents, trajectories, observations, ticks = zip(*entries, strict=True)
        inputs = self._first.inputs(observations, [trajectory.state for trajectory in trajectories])
        decisions = self._first.choose(self._ensemble.logits(inputs), self.buffers[0].is_greedy)
        for index, buffer in enumerate(self.buffers):
            rows = slice(index * count, (index + 1) * count)
            buffer.record(
                trajectories[rows],
                {name: column[rows] for name, column in inputs.items()},
                PolicyOutput(decisions.actions[rows], decisions.logits[rows]),
                ticks[rows],
            )
        _hand_out(decisions, self._first.codec, episodes, agents, keep_outputs)


def policy_groups(buffers: Iterable[RolloutBuffer]) -> list[PolicyGroup]:
    alike: dict[str, dict[RolloutBuffer, Actor]] = defaultdict(dict)
    for buffer in buffers:
        if isinstance(actor := buffer.actor, Actor) and is_plain(actor.description):
            alike[actor.description.model_dump_json()][buffer] = actor
    return [PolicyGroup(actors) for actors in alike.values() if len(actors) >= _MIN_GROUP_SIZE]


def compute_actions(
    games: Sequence[Iterable[Episode]], keep_outputs: bool, groups: Sequence[PolicyGroup] = ()
) -> list[dict[str, int]]:
    """Counts each simulator's decisions, by player. Only users' hooks need the outputs."""
    waiting: dict[RolloutBuffer, list[WaitingAgent]] = defaultdict(list)
    counts: list[dict[str, int]] = [defaultdict(int) for _ in games]
    for game, count in zip(games, counts, strict=True):
        for episode in game:
            agent_stats, trajectories, tick = (
                episode.agent_stats,
                episode.trajectories,
                episode.length,
            )
            for agent, observation in episode.deciding.items():
                stats, trajectory = agent_stats[agent], trajectories[agent]
                stats.agent_steps += 1
                count[stats.assignment.player] += 1
                waiting[trajectory.buffer].append((episode, agent, trajectory, observation, tick))
            episode.deciding = {}
    for group in groups:
        group.compute_actions(waiting, keep_outputs)
    for buffer, entries in waiting.items():
        episodes, agents, their_trajectories, observations, ticks = zip(*entries, strict=True)
        decisions = buffer.compute_actions(their_trajectories, observations, ticks)
        _hand_out(decisions, buffer.actor.codec, episodes, agents, keep_outputs)
    return counts


def _hand_out(
    decisions: PolicyOutput,
    codec: ActionCodec,
    episodes: Sequence[Episode],
    agents: Sequence[Any],
    keep_outputs: bool,
) -> None:
    for episode, agent, action in zip(
        episodes, agents, codec.decode(decisions.actions), strict=True
    ):
        episode.actions[agent] = action
    if keep_outputs:
        for row, log_prob in enumerate(log_probs(decisions, codec)):
            episodes[row].outputs[agents[row]] = log_prob, decisions.logits[row]
