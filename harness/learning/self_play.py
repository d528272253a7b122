"""The trial's side of self-play: the snapshots' weights, and when they and the turns change."""

from collections.abc import Mapping, Sequence

from harness.learning.messages import Rivals, Rollout
from harness.metrics.league import League
from harness.metrics.progress import Progress
from harness.spec.model import Spec
from harness.store.checkpoints import PolicyState
from harness.store.formats import Arrays


class SelfPlay:
    def __init__(self, spec: Spec, progress: Progress, saved: Mapping[str, PolicyState]) -> None:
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

    def rivals(self) -> Rivals:
        chances = {name: self._league.chances(name) for name in self._league.standings}
        return Rivals(self._league.turn, chances, dict(self.pools))

    def count(self, rollouts: Sequence[Rollout], unspent: Sequence[str]) -> list[str]:
        """`unspent` are the policies that could learn from these. Gives what to tell the user."""
        league = self._league
        league.teams = sorted({team for rollout in rollouts for team in rollout.teams})
        played = [
            (n, count)
            for each in rollouts
            for n, count in each.agent_steps.items()
            if n in league.standings
        ]
        if len(league.teams) < 2:
            has_warned, self._has_warned = self._has_warned, True
            warning = "Self-play has had only one team so far. Give the other side another Team Id."
            return [] if has_warned else [warning]
        if league.count(sum(count for _, count in played), any(n in unspent for n, _ in played)):
            return [f"Team {league.learning_team} learns now."]
        return []
