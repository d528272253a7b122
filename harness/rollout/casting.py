"""The interface through which a loop asks which episodes to play, and who plays in them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from envs.seeding import episode_id, episode_seed
from harness.policy.description import PolicyDescription
from harness.rollout.episode import Episode, Player, Slot


class Casting(ABC):
    """Each episode's seed depends only on its game's seed, and on its number in that game."""

    def __init__(self, seeds: Sequence[int]) -> None:
        # By game: its seed, and the number of its episodes so far.
        self.seeds = list(seeds)
        self.counts = [0] * len(seeds)

    @property
    def has_policies(self) -> bool:
        """Whether any policy is known, which it may not be until a game reports its behaviour."""
        return True

    def next_seed(self, game: int) -> int:
        """Return the seed that a game's next episode will have."""
        return episode_seed(self.seeds[game], self.counts[game])

    def new_episode(self, game: int) -> Episode | None:
        """Return a game's next episode. With None the game rests, which Unity cannot."""
        episode = Episode(
            game, episode_id(self.seeds[game], self.counts[game]), self.next_seed(game)
        )
        self.counts[game] += 1
        return episode

    @abstractmethod
    def cast(self, episode: Episode, slots: Sequence[Slot], is_start: bool) -> list[Player]:
        """Return who fills these slots. With `is_start`, a game or a group begins with them."""

    @abstractmethod
    def meet(self, slot: Slot, description: PolicyDescription) -> PolicyDescription | None:
        """Take note of a behaviour that the game has just reported, and that has these spaces.

        Return the description of its policy. With None the game pauses, and asks again.
        """
