"""Self-play's records: each policy's snapshots, the Elo ratings, and whose turn it is to learn."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import cast

from harness.metrics.records import EpisodeRecord, LeagueData, PolicyRatingData, SelfPlayStatistics
from harness.spec.blocks.partners import SelfPlaySpec

# How much of a snapshot's running score one match replaces.
_SCORE_STEP = 0.05
# Under `priority`, a snapshot that always loses is still met now and then.
_LEAST_PRIORITY = 0.01


def expected_score(rating: float, opponent: float) -> float:
    """Return the result that Elo's model expects against an opponent, from 0 to 1."""
    return float(1 / (1 + 10 ** max(-20.0, min(20.0, (opponent - rating) / 400))))


@dataclass
class PoolEntry:
    """The rating of one snapshot. The field names are stored keys."""

    # The policy's agent steps when it was taken, which also names it.
    taken_at: int
    elo: float
    # The learners' recent score against it, from 0 to 1.
    beaten: float = 0.5


@dataclass
class PolicyRating:
    """The rating of a policy's current weights, and its snapshots, oldest first."""

    elo: float
    pool: list[PoolEntry] = field(default_factory=list)


class League:
    """The ratings and turns of self-play. The snapshots' weights are kept by `SelfPlay`."""

    def __init__(self, spec: SelfPlaySpec, saved: LeagueData) -> None:
        self._spec = spec
        self.standings = {
            name: PolicyRating(
                rating["elo"], [PoolEntry(**each) for each in rating["pool"]][-spec.window :]
            )
            for name, rating in saved.get("standings", {}).items()
        }
        # The teams take turns in order, so the learning team is `teams[turn % len(teams)]`.
        self.turn: int = saved.get("turn", 0)
        self.teams: list[str] = list(saved.get("teams", ()))
        self._steps_in_turn: int = saved.get("steps_in_turn", 0)

    def rate(self, record: EpisodeRecord) -> None:
        """Update the ratings from an episode's match, and write each learner's into the record."""
        learners = [
            agent
            for agent in record["agents"].values()
            if not agent.get("guest") and agent["policy"] in self.standings
        ]
        match = record.get("match")
        if learners and match and match["result"] is not None:
            learning = [self.standings[name] for name in {agent["policy"] for agent in learners}]
            opposing = [self._find(name, taken_at) for name, taken_at in match["opponents"].items()]
            self._update_ratings(
                learning, [each for each in opposing if each is not None], match["result"]
            )
        for agent in learners:
            agent["elo"] = self.standings[agent["policy"]].elo

    def enter(self, policy: str, agent_steps: int) -> bool:
        """Add an entry to the policy's pool if a snapshot is due, and return whether it was."""
        rating = self.standings.setdefault(policy, PolicyRating(self._spec.initial_elo))
        if rating.pool and agent_steps - rating.pool[-1].taken_at < self._spec.save_every:
            return False
        rating.pool = [*rating.pool, PoolEntry(agent_steps, rating.elo)][-self._spec.window :]
        return True

    def advance_turn(self, agent_steps: int, able_teams: Collection[str]) -> bool:
        """Count agent steps towards the turn, and return whether another team now learns.

        A team that is not among `able_teams`, because it can learn no more, is passed over.
        """
        before = self.learning_team
        self._steps_in_turn += agent_steps
        if self._steps_in_turn >= self._spec.team_change:
            self._next_turn()
        while able_teams and self.learning_team not in able_teams:
            self._next_turn()
        return self.learning_team != before

    def chances(self, policy: str) -> dict[int | None, float]:
        """Return each snapshot's probability of being the opponent, by its `taken_at`.

        The key None stands for the current weights.
        """
        pool = self.standings[policy].pool
        latest = self._spec.latest
        weights = [1.0] * len(pool)
        if self._spec.sampling == "priority":
            weights = [max(_LEAST_PRIORITY, (1 - each.beaten) ** 2) for each in pool]
        shares = [(1 - latest) * weight / sum(weights) for weight in weights]
        return {None: latest, **{e.taken_at: s for e, s in zip(pool, shares, strict=True)}}

    @property
    def learning_team(self) -> str | None:
        """The team whose turn it is to learn, or None before any has played."""
        return self.teams[self.turn % len(self.teams)] if self.teams else None

    def statistics(self) -> SelfPlayStatistics:
        """Return the turn and the ratings, for the summary and for a metrics line."""
        return {
            "learning_team": self.learning_team,
            "turn": self.turn,
            "elo": {name: rating.elo for name, rating in self.standings.items()},
            "snapshots": {name: len(rating.pool) for name, rating in self.standings.items()},
        }

    def to_data(self) -> LeagueData:
        """Return the league as a checkpoint stores it, and as the constructor takes it back."""
        return {
            "standings": {
                name: cast(PolicyRatingData, dataclasses.asdict(rating))
                for name, rating in self.standings.items()
            },
            "turn": self.turn,
            "teams": list(self.teams),
            "steps_in_turn": self._steps_in_turn,
        }

    def _next_turn(self) -> None:
        self.turn += 1
        self._steps_in_turn = 0

    def _find(self, policy: str, taken_at: int | None) -> PolicyRating | PoolEntry | None:
        """Return an opponent's rating, or None for a snapshot that left the pool meanwhile."""
        rating = self.standings[policy]
        if taken_at is None:
            return rating
        return next((each for each in rating.pool if each.taken_at == taken_at), None)

    def _update_ratings(
        self,
        learning: Sequence[PolicyRating],
        opposing: Sequence[PolicyRating | PoolEntry],
        result: float,
    ) -> None:
        if not opposing:
            return
        ratings = [sum(each.elo for each in side) / len(side) for side in (learning, opposing)]
        change = self._spec.elo_k * (result - expected_score(*ratings))
        for learner in learning:
            learner.elo += change
        for opponent in opposing:
            opponent.elo -= change
            if isinstance(opponent, PoolEntry):
                opponent.beaten += _SCORE_STEP * (result - opponent.beaten)
