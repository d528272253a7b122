"""Summarises an episode as its line of episodes.jsonl."""

import statistics

from harness.metrics.records import AgentRecord, EpisodeRecord, MatchRecord
from harness.metrics.social import social_measures
from harness.rollout.episode import AgentStats, Episode


def episode_record(episode: Episode) -> EpisodeRecord:
    """Return an episode's record. Guests do not count towards its `return_per_capita`."""
    has_teams = episode.plan.has_late_spaces or episode.matchup is not None
    agent_stats = episode.agent_stats
    learner_returns = [
        stats.reward for stats in agent_stats.values() if not stats.assignment.is_guest
    ]
    record: EpisodeRecord = {
        "length": episode.length,
        "return_per_capita": statistics.fmean(learner_returns) if learner_returns else None,
        "truncated": episode.truncated,
        "id": episode.id,
        "seed": episode.seed,
        "social": social_measures(list(agent_stats.values()), episode.length),
        "agents": {
            str(agent): _agent_record(stats, has_teams) for agent, stats in agent_stats.items()
        },
    }
    if episode.lesson is not None:
        record["lesson"] = episode.lesson
    if episode.parameters:
        record["parameters"] = episode.parameters
    if match := _match_record(episode):
        record["match"] = match
    return record


def _agent_record(stats: AgentStats, has_teams: bool) -> AgentRecord:
    record: AgentRecord = {
        "policy": stats.assignment.player,
        "return": stats.reward,
        "shaped_return": float(stats.shaped_reward),
        "agent_steps": stats.agent_steps,
        "behaviour": {
            name: _int_if_whole(stats.behaviour[name]) for name in sorted(stats.behaviour)
        },
    }
    if stats.assignment.is_guest:
        record["guest"] = True
    if has_teams:
        record["team"] = stats.slot.team
    return record


def _match_record(episode: Episode) -> MatchRecord | None:
    """Return the result of an episode in self-play, or None if the learning team was not in it.

    The result is the share of the other teams that the learners beat in return per capita. In Unity
    the other team has separate episodes. Then, as in ML-Agents, the sign of the last reward
    decides, and an episode that was cut short has no result.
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


def _int_if_whole(count: float) -> float:
    return int(count) if float(count).is_integer() else float(count)
