"""An episode that has ended, as its line of episodes.jsonl."""

import statistics
from typing import Any

from harness.metrics.episodes import EpisodeRecord
from harness.metrics.social import social_measures
from harness.rollout.episode import Episode, Tally


def episode_record(episode: Episode) -> EpisodeRecord:
    has_sides = episode.plan.discovers_policies or episode.matchup is not None
    tallies = episode.tallies
    own = [tally.reward for tally in tallies.values() if not tally.seat.is_guest]
    match = _match(episode)
    return {
        "length": episode.length,
        "return_per_capita": statistics.fmean(own) if own else None,
        "truncated": episode.truncated,
        "seed": episode.seed,
        **({"lesson": episode.lesson} if episode.lesson is not None else {}),
        **({"parameters": episode.parameters} if episode.parameters else {}),
        **({"match": match} if match else {}),
        "social": social_measures(list(tallies.values()), episode.length),
        "agents": {str(agent): _agent(tally, has_sides) for agent, tally in tallies.items()},
    }


def _agent(tally: Tally, has_sides: bool) -> dict[str, Any]:
    return {
        "policy": tally.seat.player,
        **({"guest": True} if tally.seat.is_guest else {}),
        **({"team": tally.slot.team} if has_sides else {}),
        "return": tally.reward,
        "shaped_return": float(tally.shaped_reward),
        "agent_steps": tally.agent_steps,
        "behaviour": {name: _plain(tally.behaviour[name]) for name in sorted(tally.behaviour)},
    }


def _match(episode: Episode) -> dict[str, Any] | None:
    """Its result is the share of the other teams that the learners beat in return per capita.

    In Unity the other side has episodes of its own. Then, as in ML-Agents, the sign of the last
    reward decides, and an episode that was cut short has no result.
    """
    if (matchup := episode.matchup) is None:
        return None
    returns: dict[str, list[float]] = {}
    for tally in episode.tallies.values():
        if episode.plan.spec.plays_itself(tally.slot.policy):
            returns.setdefault(tally.slot.team, []).append(tally.reward)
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
