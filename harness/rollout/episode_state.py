"""An episode in progress as plain data, from which a resumed run goes on with it."""

import dataclasses
from typing import Any

from harness.data.context import Contexts
from harness.data.plan import Plan
from harness.policy.actor import AgentState
from harness.rollout.buffer import AgentTrajectory
from harness.rollout.episode import AgentStats, Episode
from harness.rollout.matchmaking import Matchmaker, Matchup, Slot

_IDENTITY = ("id", "seed", "lesson", "parameters")
_STATS = [each.name for each in dataclasses.fields(AgentStats)]
_COUNTS = [name for name in _STATS if name not in ("slot", "assignment")]
_ROWS = ("group", "number", "rows", "rewards", "global_states", "rnn_states", "last_rnn_state")
_MEMORY = [each.name for each in dataclasses.fields(AgentState) if each.name != "script"]


def save_episode(episode: Episode, matchmaker: Matchmaker) -> dict[str, Any]:
    """Return what an episode is, and who plays in it."""
    return {
        **_values(episode, _IDENTITY),
        "matchup": episode.matchup and dataclasses.astuple(episode.matchup),
        "players": {
            agent: (dataclasses.astuple(stats.slot), matchmaker.describe(stats.assignment))
            for agent, stats in episode.agent_stats.items()
        },
    }


def save_trajectories(episode: Episode) -> dict[str, Any]:
    """Return what has happened in an episode that was just cut. This shares its arrays."""
    return {
        "progress": _values(episode, ("length", "deciding", "sides", "joined")),
        "global_state": episode.global_state.value,
        "traces": episode.shaper.traces,
        "counts": {agent: _values(each, _COUNTS) for agent, each in episode.agent_stats.items()},
        "trajectories": {
            agent: (_values(each, _ROWS), _values(each.state, _MEMORY))
            for agent, each in episode.trajectories.items()
        },
    }


def restore_episode(
    saved: dict[str, Any], plan: Plan, matchmaker: Matchmaker, contexts: Contexts
) -> Episode:
    """Return the episode of `save_episode`, with any result of `save_trajectories` in `saved`."""
    matchup = saved["matchup"] and Matchup(*saved["matchup"])
    episode_id, seed, lesson, parameters = (saved[name] for name in _IDENTITY)
    episode = Episode(plan, matchmaker, matchup, episode_id, seed, lesson, parameters, contexts)
    for agent, (slot, assignment) in saved["players"].items():
        counts = saved.get("counts", {}).get(agent, {})
        episode.agent_stats[agent] = AgentStats(
            slot=Slot(*slot), assignment=matchmaker.assignment_of(assignment), **counts
        )
    if "progress" not in saved:
        return episode
    for name, value in saved["progress"].items():
        setattr(episode, name, value)
    episode.global_state.value = saved["global_state"]
    episode.shaper.traces = saved["traces"]
    for agent, (rows, memory) in saved["trajectories"].items():
        episode.trajectories[agent] = AgentTrajectory(
            episode.agent_stats[agent].assignment.buffer,
            dataclasses.replace(episode.initial_state(agent), **memory),
            episode_id,
            seed,
            global_state=episode.global_state,
            **rows,
        )
    return episode


def _values(holder: object, names: list[str] | tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(holder, name) for name in names}
