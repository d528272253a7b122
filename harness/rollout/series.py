"""Makes the episodes that one game plays one after another, with their seeds and matchups."""

import dataclasses
from typing import Any

from envs.seeding import episode_id, episode_seed
from harness.data.context import Contexts
from harness.data.plan import Plan
from harness.metrics.env_settings import EnvSettings
from harness.rollout.episode import Episode
from harness.rollout.matchmaking import Matchmaker, Matchup


class EpisodeSeries:
    """One game's episodes. Each seed depends only on the game's seed and the episode's number."""

    def __init__(
        self, plan: Plan, matchmaker: Matchmaker, seed: int, contexts: Contexts | None = None
    ) -> None:
        self._contexts = contexts
        self._plan = plan
        self._matchmaker = matchmaker
        self._seed = seed
        # The number of episodes so far.
        self.count = 0
        self._matchup: Matchup | None = None
        # The learners' agent steps since the matchup was drawn.
        self.steps_in_matchup = 0

    @property
    def next_seed(self) -> int:
        """The seed that the next episode will have."""
        return episode_seed(self._seed, self.count)

    def new_episode(self, env_settings: EnvSettings, parameters: dict[str, Any]) -> Episode:
        """Return the next episode, which in self-play has a current matchup."""
        self_play = self._plan.spec.self_play
        if self_play and not self._keeps_matchup(self_play.swap_every):
            self._matchup = self._matchmaker.draw_matchup()
            self.steps_in_matchup = 0
        episode = Episode(
            self._plan,
            self._matchmaker,
            self._matchup,
            episode_id(self._seed, self.count),
            self.next_seed,
            env_settings.lesson,
            parameters,
            self._contexts,
        )
        self.count += 1
        return episode

    def save(self) -> tuple[Any, ...]:
        """Return how far the series has come, as plain data."""
        matchup = self._matchup and dataclasses.astuple(self._matchup)
        return self.count, self.steps_in_matchup, matchup

    def restore(self, saved: tuple[Any, ...]) -> None:
        """Go on from a result of `save`."""
        self.count, self.steps_in_matchup, matchup = saved
        self._matchup = matchup and Matchup(*matchup)

    def _keeps_matchup(self, swap_every: int) -> bool:
        # Episodes that begin together share a draw, as they may be the two sides of a match.
        return (
            self._matchup is not None
            and self.steps_in_matchup < max(1, swap_every)
            and self._matchmaker.is_current(self._matchup)
        )
