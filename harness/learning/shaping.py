"""The reward that agents learn from. Returns are always reported in the game's own reward."""

from collections.abc import Mapping

from envs.description import AgentId


def shape(
    rewards: Mapping[AgentId, float],
    events: Mapping[AgentId, Mapping[str, float]],
    teams: Mapping[AgentId, str],
    sharing: float,
    bonuses: Mapping[str, float],
) -> dict[AgentId, float]:
    """For each agent in play, all of whom are in `rewards`:

        (1 − sharing) × its reward + sharing × its team's mean reward + Σ bonus × its events

    Agents without a team form one together. Bonuses are not shared.
    """
    shaped = dict(rewards)
    if sharing and any(rewards.values()):
        members: dict[str | None, list[AgentId]] = {}
        for agent in rewards:
            members.setdefault(teams.get(agent), []).append(agent)
        for team in members.values():
            mean = sum(rewards[agent] for agent in team) / len(team)
            for agent in team:
                shaped[agent] += sharing * (mean - rewards[agent])
    if bonuses:
        for agent, counts in events.items():
            if agent in shaped:
                shaped[agent] += sum(bonuses.get(name, 0) * count for name, count in counts.items())
    return shaped
