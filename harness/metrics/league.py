"""Self-play's books: each policy's snapshots, the Elo ratings, and whose turn it is to learn."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.metrics.records import EpisodeRecord, SelfPlayStatistics
from harness.spec.partners import SelfPlaySpec

# How much of a snapshot's running score one match replaces.
_SCORE_STEP = 0.05
# Under `priority`, a snapshot that always loses is still met now and then.
_LEAST_PRIORITY = 0.01


def expected_score(rating: float, opponent: float) -> float:
    return float(1 / (1 + 10 ** max(-20.0, min(20.0, (opponent - rating) / 400))))


@dataclass
class PoolEntry:
    # The policy's agent steps when it was taken, which also names it.
    taken_at: int
    elo: float
    # The learners' recent score against it, from 0 to 1.
    beaten: float = 0.5


@dataclass
class PolicyRating:
    elo: float
    pool: list[PoolEntry] = field(default_factory=list)


class League:
    def __init__(self, spec: SelfPlaySpec, saved: Mapping[str, Any]) -> None:
        self._spec = spec
        self.standings = {
            name: PolicyRating(
                own["elo"], [PoolEntry(**each) for each in own["pool"]][-spec.window :]
            )
            for name, own in saved.get("standings", {}).items()
        }
        # The learning team is the one at this place among the teams, going round.
        self.turn: int = saved.get("turn", 0)
        self.teams: list[str] = list(saved.get("teams", ()))
        self._steps_in_turn: int = saved.get("steps_in_turn", 0)

    def rate(self, record: EpisodeRecord) -> None:
        """Takes in an episode's match, and notes each learner's rating in the record."""
        learners = [
            agent
            for agent in record["agents"].values()
            if not agent.get("guest") and agent["policy"] in self.standings
        ]
        match = record.get("match")
        if learners and match and match["result"] is not None:
            ours = [self.standings[name] for name in {agent["policy"] for agent in learners}]
            theirs = [self._find(name, taken_at) for name, taken_at in match["opponents"].items()]
            self._play(ours, [each for each in theirs if each is not None], match["result"])
        for agent in learners:
            agent["elo"] = self.standings[agent["policy"]].elo

    def enter(self, policy: str, agent_steps: int) -> bool:
        """Adds the policy as it is now to its pool, if a snapshot is due."""
        standing = self.standings.setdefault(policy, PolicyRating(self._spec.initial_elo))
        if standing.pool and agent_steps - standing.pool[-1].taken_at < self._spec.save_every:
            return False
        standing.pool = [*standing.pool, PoolEntry(agent_steps, standing.elo)][-self._spec.window :]
        return True

    def count(self, agent_steps: int, able_teams: Collection[str]) -> bool:
        """True if another team's turn begins. A team that can learn no more is passed over."""
        before = self.learning_team
        self._steps_in_turn += agent_steps
        if self._steps_in_turn >= self._spec.team_change:
            self.turn, self._steps_in_turn = self.turn + 1, 0
        while able_teams and self.learning_team not in able_teams:
            self.turn, self._steps_in_turn = self.turn + 1, 0
        return self.learning_team != before

    def chances(self, policy: str) -> dict[int | None, float]:
        """Of each of its snapshots to be an opponent. None is the current weights."""
        pool, latest = self.standings[policy].pool, self._spec.latest
        weights = [1.0] * len(pool)
        if self._spec.sampling == "priority":
            weights = [max(_LEAST_PRIORITY, (1 - each.beaten) ** 2) for each in pool]
        shares = [(1 - latest) * weight / sum(weights) for weight in weights]
        return {None: latest, **{e.taken_at: s for e, s in zip(pool, shares, strict=True)}}

    @property
    def learning_team(self) -> str | None:
        return self.teams[self.turn % len(self.teams)] if self.teams else None

    def statistics(self) -> SelfPlayStatistics:
        return {
            "learning_team": self.learning_team,
            "turn": self.turn,
            "elo": {name: standing.elo for name, standing in self.standings.items()},
            "snapshots": {name: len(standing.pool) for name, standing in self.standings.items()},
        }

    def to_data(self) -> dict[str, Any]:
        return {
            "standings": {name: dataclasses.asdict(own) for name, own in self.standings.items()},
            "turn": self.turn,
            "teams": list(self.teams),
            "steps_in_turn": self._steps_in_turn,
        }

    def _find(self, policy: str, taken_at: int | None) -> PolicyRating | PoolEntry | None:
        """None for a snapshot that left the pool while the match went on."""
        standing = self.standings[policy]
        if taken_at is None:
            return standing
        return next((each for each in standing.pool if each.taken_at == taken_at), None)

    def _play(
        self,
        ours: Sequence[PolicyRating],
        theirs: Sequence[PolicyRating | PoolEntry],
        result: float,
    ) -> None:
        if not theirs:
            return
        ratings = [sum(each.elo for each in side) / len(side) for side in (ours, theirs)]
        change = self._spec.elo_k * (result - expected_score(*ratings))
        for learner in ours:
            learner.elo += change
        for opponent in theirs:
            opponent.elo -= change
            if isinstance(opponent, PoolEntry):
                opponent.beaten += _SCORE_STEP * (result - opponent.beaten)
