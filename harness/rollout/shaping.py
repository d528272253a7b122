"""The reward that agents learn from. Returns are always reported in the game's own reward."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from envs.description import AgentId
from envs.errors import describe_exception
from envs.references import resolve
from harness.errors import RunError
from harness.metrics.env_settings import ShapingWeights

Rewards = dict[AgentId, float]


class Shaper:
    """Shapes one episode's rewards, step by step."""

    def __init__(self, teams: Mapping[AgentId, str]) -> None:
        self._teams = teams
        # For each `memory` in use: every agent's fading sum of rewards.
        self._traces: dict[float, Rewards] = {}
        self._functions: dict[str, Callable[..., Any]] = {}

    def shape(
        self,
        rewards: Rewards,
        events: Mapping[AgentId, Mapping[str, float]],
        shaping: Mapping[AgentId, ShapingWeights],
    ) -> Rewards:
        """For each agent in play, all of whom are in `rewards`. With r its reward:

            cos(svo) r + sin(svo) × the others' mean reward
            + sharing × (the team's mean reward − r)
            − envy × mean(max(e_other − e, 0)) − guilt × mean(max(e − e_other, 0))
            + Σ bonus × its events

        The others are its teammates, and agents without a team form one together. Each step makes
        an agent's e into memory × e + r. An agent with no teammate has only r and its bonuses.
        """
        for memory in {own.memory for own in shaping.values() if own.envy or own.guilt}:
            before = self._traces.get(memory, {})
            self._traces[memory] = {a: memory * before.get(a, 0) + r for a, r in rewards.items()}
        members: dict[str | None, list[AgentId]] = {}
        if any(own.sharing or own.svo or own.envy or own.guilt for own in shaping.values()):
            for agent in rewards:
                members.setdefault(self._teams.get(agent), []).append(agent)
        shaped = dict(rewards)
        for team in (team for team in members.values() if len(team) > 1):
            total = sum(rewards[agent] for agent in team)
            for agent in team:
                shaped[agent] = self._social(agent, rewards[agent], total, team, shaping[agent])
        for agent in events.keys() & shaped.keys():
            bonuses = shaping[agent].bonuses
            shaped[agent] += sum(bonuses.get(name, 0) * n for name, n in events[agent].items())
        return shaped

    def apply_functions(
        self, shaped: Rewards, shaping: Mapping[AgentId, ShapingWeights], *step: Any
    ) -> Rewards:
        """Each sees every agent's reward, and changes those of the agents whose function it is."""
        result = dict(shaped)
        for reference in dict.fromkeys(own.function for own in shaping.values() if own.function):
            for agent, reward in self._call(reference, dict(shaped), *step).items():
                if agent in shaped and shaping[agent].function == reference:
                    result[agent] = reward
        return result

    def _social(
        self, agent: AgentId, reward: float, total: float, team: list[AgentId], own: ShapingWeights
    ) -> float:
        others, value = len(team) - 1, reward
        if own.svo:
            angle = math.radians(own.svo)
            value = math.cos(angle) * reward + math.sin(angle) * (total - reward) / others
        value += own.sharing * (total / len(team) - reward)
        if own.envy or own.guilt:
            traces = self._traces[own.memory]
            gaps = [traces[other] - traces[agent] for other in team]
            value -= sum(own.envy * gap if gap > 0 else own.guilt * -gap for gap in gaps) / others
        return value

    def _call(self, reference: str, *arguments: Any) -> Rewards:
        try:
            if reference not in self._functions:
                found = resolve(reference)
                self._functions[reference] = found() if isinstance(found, type) else found
            given = self._functions[reference](*arguments)
        except Exception as error:
            raise RunError(f"'{reference}' raised {describe_exception(error)}.") from error
        try:
            rewards = {agent: float(reward) for agent, reward in given.items()}
            if all(map(math.isfinite, rewards.values())):
                return rewards
        except (AttributeError, TypeError, ValueError):
            pass
        raise RunError(f"'{reference}' must return a dict from agents to finite numbers.")
