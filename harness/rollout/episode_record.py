"""Summarises an episode as its line of episodes.jsonl."""

import statistics

from envs.description import AgentId
from harness.metrics.records import AgentRecord, EpisodeRecord, MatchRecord
from harness.metrics.social import PlayerOutcome, social_measures
from harness.rollout.episode import Episode
from harness.rollout.game import Game
from harness.rollout.seats import Seats
from harness.spec.blocks.criteria import REWARD_DENSITY
from harness.spec.blocks.preferences import draw_preferences


def episode_record(episode: Episode, seats: Seats, game: Game) -> EpisodeRecord:
    """Return an episode's record. Guests do not count towards its `return_per_capita`."""
    has_teams = game.env.has_late_spaces or episode.matchup is not None
    agents = {str(a): _agent_record(episode, a, seats, has_teams) for a in episode.seats}
    if any(each.metric == REWARD_DENSITY for each in game.spec.statistics().values()):
        for agent, seat in episode.seats.items():
            agents[str(agent)]["rewarded_steps"] = int(seats.gains[seat])
    learner_returns = [each["return"] for each in agents.values() if "guest" not in each]
    outcomes = [
        PlayerOutcome(
            seats.returns.item(seat),
            int(seats.gains[seat]),
            int(seats.gain_times[seat]),
            seats.steps_out_of_play.get(seat),
        )
        for seat in episode.seats.values()
    ]
    record: EpisodeRecord = {
        "length": episode.length,
        "return_per_capita": statistics.fmean(learner_returns) if learner_returns else None,
        "truncated": episode.truncated,
        "id": episode.id,
        "seed": episode.seed,
        "social": social_measures(outcomes, episode.length),
        "agents": agents,
    }
    if episode.lesson is not None:
        record["lesson"] = episode.lesson
    if episode.parameters:
        record["parameters"] = episode.parameters
    if match := _match_record(episode, seats, game):
        record["match"] = match
    return record


def _agent_record(episode: Episode, agent: AgentId, seats: Seats, has_teams: bool) -> AgentRecord:
    seat = episode.seats[agent]
    player = seats.players[seat]
    totals, are_named = seats.event_totals[seat].tolist(), seats.has_event[seat].tolist()
    events = sorted(zip(seats.event_names, totals, are_named, strict=True))
    record: AgentRecord = {
        "policy": player.name,
        "return": seats.returns.item(seat),
        "shaped_return": seats.shaped_returns.item(seat),
        "agent_steps": seats.decisions.item(seat),
        "behaviour": {name: _int_if_whole(n) for name, n, is_named in events if n or is_named},
    }
    if drawn := episode.preferences.get(agent):
        record["preferences"] = drawn
    elif shown := player.actor.preferences:
        record["preferences"] = draw_preferences(shown, episode.seed_of(agent))
    if player.is_guest:
        record["guest"] = True
    if player.member:
        record["member"] = player.member
    if has_teams:
        record["team"] = player.slot.team
    return record


def _match_record(episode: Episode, seats: Seats, game: Game) -> MatchRecord | None:
    """Return the result of an episode in self-play, or None if the learning team was not in it.

    The result is the share of the other teams that the learners beat in return per capita. In Unity
    the other team has separate episodes. Then, as in ML-Agents, the sign of the last reward
    decides, and an episode that was cut short has no result.
    """
    if (matchup := episode.matchup) is None:
        return None
    returns: dict[str, list[float]] = {}
    for seat in episode.seats.values():
        if game.spec.plays_itself((slot := seats.players[seat].slot).policy):
            returns.setdefault(slot.team, []).append(seats.returns.item(seat))
    if (ours := returns.pop(matchup.learning_team, None)) is None:
        return None
    leads = [statistics.fmean(ours) - statistics.fmean(theirs) for theirs in returns.values()]
    if not leads and not episode.truncated:
        leads = [episode.final_reward]
    scores = [0.5 if lead == 0 else float(lead > 0) for lead in leads]
    result = statistics.fmean(scores) if scores else None
    return {"team": matchup.learning_team, "opponents": matchup.opponents, "result": result}


def _int_if_whole(count: float) -> float:
    return int(count) if count.is_integer() else count
