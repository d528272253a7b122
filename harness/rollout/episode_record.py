"""An episode that has ended, as its line of episodes.jsonl."""

import statistics
from typing import Any

from harness.metrics.episodes import EpisodeRecord
from harness.metrics.social import social_measures
from harness.rollout.episode import AgentStats, Episode


def episode_record(episode: Episode) -> EpisodeRecord:
    has_sides = episode.plan.has_late_spaces or episode.matchup is not None
    agent_stats = episode.agent_stats
    own = [stats.reward for stats in agent_stats.values() if not stats.assignment.is_guest]
    match = _match(episode)
    return {
        "length": episode.length,
        "return_per_capita": statistics.fmean(own) if own else None,
        "truncated": episode.truncated,
        "seed": episode.seed,
        **({"lesson": episode.lesson} if episode.lesson is not None else {}),
        **({"parameters": episode.parameters} if episode.parameters else {}),
        **({"match": match} if match else {}),
        "social": social_measures(list(agent_stats.values()), episode.length),
        "agents": {str(agent): _agent(stats, has_sides) for agent, stats in agent_stats.items()},
    }


def _agent(stats: AgentStats, has_sides: bool) -> dict[str, Any]:
    return {
        "policy": stats.assignment.player,
        **({"guest": True} if stats.assignment.is_guest else {}),
        **({"team": stats.slot.team} if has_sides else {}),
        "return": stats.reward,
        "shaped_return": float(stats.shaped_reward),
        "agent_steps": stats.agent_steps,
        "behaviour": {name: _plain(stats.behaviour[name]) for name in sorted(stats.behaviour)},
    }


def _match(episode: Episode) -> dict[str, Any] | None:
    """Its result is the share of the other teams that the learners beat in return per capita.

    In Unity the other side has episodes of its own. Then, as in ML-Agents, the sign of the last
    reward decides, and an episode that was cut short has no result.
    """
    if (matchup := episode.matchup) is None:
        return None
    returns: dict[str, list[float]] = {}
    for stats in episode.agent_stats.values():
        if episode.plan.spec.plays_itself(stats.slot.policy):
            returns.setdefault(stats.slot.team, []).append(stats.reward)
    if (ours := returns.pop(matchup.learning_team, None)) is None:
        return None
    leads = [statistics.fmean(ours) - statistics.fmean(theirs) for theirs in returns.values()]
    if not leads and not episode.truncated:
        leads = [episode.final_reward]
    scores = [0.5 if lead == 0 else float(lead > 0) for lead in leads]
    result = statistics.fmean(scores) if scores else None
    return {"team": matchup.learning_team, "opponents": matchup.opponents, "result": result}


def _plain(count: float) -> float:
    return int(count) if float(count).is_integer() else float(count)
