"""Gives every waiting agent its action, with as few forward passes as possible."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from envs.description import AgentId
from harness.policy.actor import Actor, PolicyOutput, log_probs
from harness.policy.ensemble import Ensemble, is_plain
from harness.policy.spaces import ActionCodec, Observation
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.episode import Episode

# An agent that is to act: its episode, id, trajectory and observation, and the episode's tick.
WaitingAgent = tuple[Episode, AgentId, AgentTrajectory, Observation, int]

_MIN_GROUP_SIZE = 3


class PolicyGroup:
    """Policies that act in one `Ensemble` pass whenever each has equally many agents waiting."""

    def __init__(self, actors: dict[RolloutBuffer, Actor]) -> None:
        self.buffers = list(actors)
        self._first = actors[self.buffers[0]]
        self._ensemble = Ensemble(list(actors.values()))

    def compute_actions(
        self, waiting: dict[RolloutBuffer, list[WaitingAgent]], keep_outputs: bool
    ) -> None:
        """Act for the group's agents and remove them from `waiting`, if one pass can serve them."""
        count, *others = {len(waiting.get(buffer, ())) for buffer in self.buffers}
        if others or not 0 < count <= self._ensemble.max_rows:
            return
        entries = [entry for buffer in self.buffers for entry in waiting.pop(buffer)]
        episodes, agents, trajectories, observations, ticks = zip(*entries, strict=True)
        inputs = self._first.inputs(observations, [trajectory.state for trajectory in trajectories])
        output = self._first.choose(self._ensemble.logits(inputs), self.buffers[0].is_greedy)
        for index, buffer in enumerate(self.buffers):
            rows = slice(index * count, (index + 1) * count)
            buffer.record(
                trajectories[rows],
                {name: column[rows] for name, column in inputs.items()},
                output.of_rows(rows),
                ticks[rows],
            )
        _set_actions(output, self._first.codec, episodes, agents, keep_outputs)


def policy_groups(buffers: Iterable[RolloutBuffer]) -> list[PolicyGroup]:
    """Return a group for each set of policies that is large and alike enough for an `Ensemble`."""
    alike: dict[str, dict[RolloutBuffer, Actor]] = defaultdict(dict)
    for buffer in buffers:
        if isinstance(actor := buffer.actor, Actor) and is_plain(actor.description):
            alike[actor.description.model_dump_json()][buffer] = actor
    return [PolicyGroup(actors) for actors in alike.values() if len(actors) >= _MIN_GROUP_SIZE]


def compute_actions(
    games: Sequence[Iterable[Episode]], keep_outputs: bool, groups: Sequence[PolicyGroup] = ()
) -> list[dict[str, int]]:
    """Fill each episode's `actions`, and return each game's number of decisions by player.

    With `keep_outputs`, also fill `Episode.outputs`, which only users' hooks need.
    """
    waiting: dict[RolloutBuffer, list[WaitingAgent]] = defaultdict(list)
    counts: list[dict[str, int]] = [defaultdict(int) for _ in games]
    for game, count in zip(games, counts, strict=True):
        for episode in game:
            tick = episode.length
            for agent, observation in episode.deciding.items():
                stats = episode.agent_stats[agent]
                trajectory = episode.trajectories[agent]
                stats.agent_steps += 1
                count[stats.assignment.player] += 1
                waiting[trajectory.buffer].append((episode, agent, trajectory, observation, tick))
            episode.deciding = {}
    for group in groups:
        group.compute_actions(waiting, keep_outputs)
    for buffer, entries in waiting.items():
        episodes, agents, trajectories, observations, ticks = zip(*entries, strict=True)
        output = buffer.compute_actions(trajectories, observations, ticks)
        _set_actions(output, buffer.actor.codec, episodes, agents, keep_outputs)
    return counts


def _set_actions(
    output: PolicyOutput,
    codec: ActionCodec,
    episodes: Sequence[Episode],
    agents: Sequence[AgentId],
    keep_outputs: bool,
) -> None:
    """Give each row's action, in the game's form, to that row's episode and agent."""
    for episode, agent, action in zip(episodes, agents, codec.decode(output.actions), strict=True):
        episode.actions[agent] = action
    if keep_outputs:
        for row, log_prob in enumerate(log_probs(output, codec)):
            episodes[row].outputs[agents[row]] = log_prob, output.logits[row]
