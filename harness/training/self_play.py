"""The trainer's side of self-play: the snapshots' weights, and when they and the turns change."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from harness.data.messages import OpponentPool, Rollout
from harness.metrics.league import League
from harness.metrics.run_state import RunState
from harness.spec.blocks.partners import past_of
from harness.spec.model import Spec
from harness.store.checkpoints import PolicyState
from harness.store.formats import Arrays


class SelfPlay:
    """Keeps the snapshots' weights in step with the `League`, and moves the teams' turns on."""

    def __init__(self, spec: Spec, run_state: RunState, saved: Mapping[str, PolicyState]) -> None:
        assert run_state.league is not None
        self._spec = spec
        self._run_state = run_state
        self._league: League = run_state.league
        # By policy, then by the policy's agent steps when the snapshot was taken.
        self.pools: dict[str, dict[int, Arrays]] = {
            name: state.pool for name, state in saved.items()
        }
        self._has_warned = False

    def take_snapshots(self, states: Mapping[str, PolicyState]) -> None:
        """Take the snapshots that are due. A policy's first snapshot is of its initial weights."""
        steps = self._run_state.counters.policy_agent_steps
        for name in filter(self._spec.plays_itself, states):
            # With a count, the policy's budget holds the run open even before its team's turn.
            taken_at = steps.setdefault(name, 0)
            pool = self.pools.get(name, {})
            if self._league.enter(name, taken_at):
                pool = {**pool, taken_at: states[name].weights}
            kept = self._league.standings[name].pool
            self.pools[name] = {entry.taken_at: pool[entry.taken_at] for entry in kept}

    def opponent_pool(self) -> OpponentPool:
        """Return what the runners need to draw opponents: the turn, probabilities and weights."""
        chances = {name: self._league.chances(name) for name in self._league.standings}
        return OpponentPool(self._league.turn, chances, dict(self.pools))

    def count(self, rollouts: Sequence[Rollout], is_frozen: Callable[[str], bool]) -> list[str]:
        """Count the rollouts' agent steps towards the turn, and return lines for the user."""
        league = self._league
        agent_steps = Counter[str]()
        teams: dict[str, set[str]] = {}
        for rollout in rollouts:
            agent_steps.update(rollout.agent_steps)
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
            if not (self._run_state.budget_exhausted(policy) or is_frozen(policy))
        }
        able_teams = [team for team, policies in teams.items() if policies & can_learn]
        # The opponents' steps end the turn of a team that is not in the game.
        if league.advance_turn(learner_steps or opponent_steps, able_teams):
            return [f"Team {league.learning_team} learns now."]
        return []
