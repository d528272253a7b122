"""The trial's side of self-play: the snapshots' weights, and when they and the turns change."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from harness.data.messages import OpponentPool, Rollout
from harness.metrics.league import League
from harness.metrics.run_state import RunState
from harness.spec.model import Spec
from harness.spec.partners import past_of
from harness.store.checkpoints import PolicyState
from harness.store.formats import Arrays


class SelfPlay:
    def __init__(self, spec: Spec, progress: RunState, saved: Mapping[str, PolicyState]) -> None:
        assert progress.league is not None
        self._spec = spec
        self._progress = progress
        self._league: League = progress.league
        self.pools: dict[str, dict[int, Arrays]] = {name: own.pool for name, own in saved.items()}
        self._has_warned = False

    def take_snapshots(self, states: Mapping[str, PolicyState]) -> None:
        """Those that are due. A policy's first is of its first weights."""
        steps = self._progress.counters.policy_agent_steps
        for name in filter(self._spec.plays_itself, states):
            # Its budget holds the run open, even while it waits for its team's first turn.
            taken_at, pool = steps.setdefault(name, 0), self.pools.get(name, {})
            if self._league.enter(name, taken_at):
                pool = {**pool, taken_at: states[name].weights}
            self.pools[name] = {
                e.taken_at: pool[e.taken_at] for e in self._league.standings[name].pool
            }

    def opponent_pool(self) -> OpponentPool:
        chances = {name: self._league.chances(name) for name in self._league.standings}
        return OpponentPool(self._league.turn, chances, dict(self.pools))

    def count(self, rollouts: Sequence[Rollout], is_frozen: Callable[[str], bool]) -> list[str]:
        """Gives what to tell the user."""
        league, played = self._league, Counter[str]()
        teams: dict[str, set[str]] = {}
        for rollout in rollouts:
            played.update(rollout.agent_steps)
            for team, policies in rollout.teams.items():
                teams.setdefault(team, set()).update(policies)
        league.teams = sorted(teams)
        if len(teams) < 2:
            has_warned, self._has_warned = self._has_warned, True
            warning = "Self-play has had only one team so far. Give the other side another Team Id."
            return [] if has_warned else [warning]
        # The opponents' steps end the turn of a team that is not in the game.
        learners, opponents = (
            sum(played[name(policy)] for policy in league.standings) for name in (str, past_of)
        )
        able = {
            p for p in league.standings if not (self._progress.budget_exhausted(p) or is_frozen(p))
        }
        if league.count(learners or opponents, [team for team in teams if teams[team] & able]):
            return [f"Team {league.learning_team} learns now."]
        return []
