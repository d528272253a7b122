"""Training's side of self-play: the snapshots' weights, and when they and the turns change."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from harness.data.messages import OpponentPool, Rollout
from harness.data.plan import Plan
from harness.metrics.run_state import RunState
from harness.spec.blocks.partners import past_of
from harness.store.checkpoints import PolicyState
from harness.store.formats import Arrays


class SelfPlay:
    """Keeps the snapshots' weights in step with the `League`, and moves the teams' turns on.

    All workers have the same weights and the same league, so each takes its own snapshots. In a run
    without self-play it only takes any snapshots that a population draws.
    """

    def __init__(
        self, plan: Plan, run_state: RunState, weights_of: Callable[[str], Arrays]
    ) -> None:
        self._plan = plan
        self._rule = plan.spec.league
        self._run_state = run_state
        self._weights_of = weights_of
        # By policy, then by the policy's agent steps when the snapshot was taken.
        self._pools: dict[str, dict[int, Arrays]] = {}
        self._has_warned = False

    def restore(self, states: Mapping[str, PolicyState]) -> None:
        """Take in the saved snapshots. A policy's first snapshot is of its initial weights."""
        if self._run_state.league:
            self._pools = {name: state.pool for name, state in states.items()}
        self.take_snapshots()

    def take_snapshots(self) -> None:
        """Take the snapshots that are due, and drop those that have left the league."""
        if not (self._rule and (league := self._run_state.league)):
            return
        steps = self._run_state.counters.policy_agent_steps
        for name in filter(self._rule.includes, self._run_state.policies):
            # With a count, the policy's budget holds the run open even before its team's turn.
            taken_at = steps.setdefault(name, 0)
            is_new = league.enter(name, taken_at)
            kept = [entry.taken_at for entry in league.standings[name].pool]
            pool = self._pools.get(name, {})
            if is_new or kept[-1] not in pool:  # The first worker may have made the entry.
                pool = {**pool, kept[-1]: self._weights_of(name)}
            self._pools[name] = {each: pool[each] for each in kept}

    def pool(self) -> OpponentPool | None:
        """Return what the runners need to draw opponents: the turn, probabilities and weights."""
        if not (league := self._run_state.league):
            return None
        chances = {name: league.chances(name) for name in league.standings}
        return OpponentPool(league.turn, chances, dict(self._pools))

    def added_to(self, states: Mapping[str, PolicyState]) -> dict[str, PolicyState]:
        """Return the policies' states with their snapshots."""
        pools = self._pools
        return {n: dataclasses.replace(each, pool=pools.get(n, {})) for n, each in states.items()}

    def count(self, rollouts: Sequence[Rollout], agent_steps: Counter[str]) -> list[str]:
        """Count all runners' agent steps towards the turn, and return lines for the user."""
        if not (self._plan.spec.self_play and (league := self._run_state.league)):
            return []
        teams: dict[str, set[str]] = {}
        for rollout in rollouts:
            for team, policies in rollout.teams.items():
                teams.setdefault(team, set()).update(policies)
        league.teams = sorted(teams)
        if len(teams) < 2:
            if self._has_warned:
                return []
            self._has_warned = True
            return ["Self-play has had only one team so far. Give the other side another Team Id."]
        learner_steps = sum(agent_steps[policy] for policy in league.standings)
        opponent_steps = sum(agent_steps[past_of(policy)] for policy in league.standings)
        can_learn = {
            policy
            for policy in league.standings
            if not (self._run_state.budget_exhausted(policy) or self._plan.is_frozen(policy))
        }
        able_teams = [team for team, policies in teams.items() if policies & can_learn]
        # The opponents' steps end the turn of a team that is not in the game.
        if league.advance_turn(learner_steps or opponent_steps, able_teams):
            return [f"Team {league.learning_team} learns now."]
        return []
