"""Computes the reward that agents learn from. Returns are reported in the unshaped reward."""

import math
from collections.abc import Callable, Mapping

from envs.description import GROUP_REWARD, AgentId
from envs.errors import describe_exception
from envs.references import resolve
from harness.data.context import Contexts
from harness.errors import RunError
from harness.metrics.env_settings import ShapingWeights

Rewards = dict[AgentId, float]


class Shaper:
    """Shapes one episode's rewards, step by step."""

    def __init__(self, teams: Mapping[AgentId, str], contexts: Contexts | None = None) -> None:
        self._teams = teams
        self._contexts = contexts or Contexts()
        # For each `memory` in use: every agent's fading sum of rewards.
        self.traces: dict[float, Rewards] = {}
        # By `_use_of`.
        self._functions: dict[str, Callable[..., Mapping[AgentId, float]]] = {}

    def shape(
        self,
        rewards: Rewards,
        events: Mapping[AgentId, Mapping[str, float]],
        shaping: Mapping[AgentId, ShapingWeights],
    ) -> Rewards:
        """Return the shaped reward of each agent in `rewards`, which are those in play.

        With r as the agent's reward, that is:

            cos(svo) r + sin(svo) × the others' mean reward
            + sharing × (the team's mean reward − r)
            − envy × mean(max(e_other − e, 0)) − guilt × mean(max(e − e_other, 0))
            + with `adds_teammates`, the sum of the others' rewards without their group's part
            + Σ bonus × its events

        The others are its teammates, and agents without a team form one together. Each step makes
        an agent's e into memory × e + r. An agent with no teammate has only r and its bonuses.
        """
        for memory in {
            weights.memory for weights in shaping.values() if weights.envy or weights.guilt
        }:
            before = self.traces.get(memory, {})
            self.traces[memory] = {a: memory * before.get(a, 0) + r for a, r in rewards.items()}
        teams: dict[str | None, list[AgentId]] = {}
        if any(weights.is_social for weights in shaping.values()):
            for agent in rewards:
                teams.setdefault(self._teams.get(agent), []).append(agent)
        shaped = dict(rewards)
        for team in (team for team in teams.values() if len(team) > 1):
            total = sum(rewards[agent] for agent in team)
            for agent in team:
                shaped[agent] = self._social_reward(
                    agent, rewards[agent], total, team, shaping[agent]
                )
            if adding := [agent for agent in team if shaping[agent].adds_teammates]:
                own = {a: rewards[a] - events.get(a, {}).get(GROUP_REWARD, 0) for a in team}
                total = sum(own.values())
                for agent in adding:
                    shaped[agent] += total - own[agent]
        for agent in events.keys() & shaped.keys():
            bonuses = shaping[agent].bonuses
            shaped[agent] += sum(bonuses.get(name, 0) * n for name, n in events[agent].items())
        return shaped

    def apply_functions(
        self, shaped: Rewards, shaping: Mapping[AgentId, ShapingWeights], *step: object
    ) -> Rewards:
        """Return `shaped` after the users' shaping functions. `step` is (observations, infos).

        Each function sees every agent's reward, but changes only those of the agents that use it.
        """
        result = dict(shaped)
        distinct = {id(weights): weights for weights in shaping.values() if weights.function}
        uses = {key: _use_of(weights) for key, weights in distinct.items()}
        for use, weights in dict(zip(uses.values(), distinct.values(), strict=True)).items():
            for agent, reward in self._call(use, weights, dict(shaped), *step).items():
                if agent in shaped and uses.get(id(shaping[agent])) == use:
                    result[agent] = reward
        return result

    def _social_reward(
        self,
        agent: AgentId,
        reward: float,
        total: float,
        team: list[AgentId],
        weights: ShapingWeights,
    ) -> float:
        """Return the formula of `shape` without its bonuses. `total` is the team's reward."""
        others = len(team) - 1
        value = reward
        if weights.svo:
            angle = math.radians(weights.svo)
            value = math.cos(angle) * reward + math.sin(angle) * (total - reward) / others
        value += weights.sharing * (total / len(team) - reward)
        if weights.envy or weights.guilt:
            traces = self.traces[weights.memory]
            gaps = [traces[other] - traces[agent] for other in team]
            value -= (
                sum(weights.envy * gap if gap > 0 else weights.guilt * -gap for gap in gaps)
                / others
            )
        return value

    def _call(self, use: str, weights: ShapingWeights, *arguments: object) -> Rewards:
        """Return a shaping function's checked result. A class has an instance for each episode."""
        reference = str(weights.function)
        try:
            if use not in self._functions:
                bound = self._contexts.bind(reference, weights.function_args)
                self._functions[use] = bound() if isinstance(resolve(reference), type) else bound
            given = self._functions[use](*arguments)
        except Exception as error:
            raise RunError(f"'{reference}' raised {describe_exception(error)}.") from error
        try:
            rewards = {agent: float(reward) for agent, reward in given.items()}
            if all(map(math.isfinite, rewards.values())):
                return rewards
        except (AttributeError, TypeError, ValueError):
            pass
        raise RunError(f"'{reference}' must return a dict from agents to finite numbers.")


def _use_of(weights: ShapingWeights) -> str:
    """Return text that is the same wherever one function is used with the same arguments."""
    return f"{weights.function} {weights.function_args or ''}"
