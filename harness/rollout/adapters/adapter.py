"""The interface through which a loop plays its games, whichever kind they are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from harness.rollout.episode import AgentDict, Episode
from harness.rollout.seats import Group


class Adapter(ABC):
    """Plays a stage's games. It fills the seats with what they return, and reports in the news.

    `ArrayAdapter` plays `Games`. `OneByOne` plays all others, with an `EnvAdapter` for each.
    """

    @property
    @abstractmethod
    def episodes(self) -> list[Episode]:
        """The episodes in progress, by game and then in the order in which they began."""

    @abstractmethod
    def open(self) -> None:
        """Start what is slow to start, without waiting for it."""

    @abstractmethod
    def prepare(self) -> bool:
        """Return true if every game is ready or rests. Otherwise bring one to its decisions."""

    @abstractmethod
    def deciding(self, games: int) -> Sequence[int]:
        """Return the seats that act next in so many of the first games, as a tuple or a range."""

    @abstractmethod
    def act_for_bots(self, games: int) -> None:
        """Write the bots' actions in those games into their seats."""

    @abstractmethod
    def advance(self, games: int, groups: Sequence[Group]) -> Sequence[int]:
        """Play the actions of the seats that have decided. Return the games that took the step."""

    @abstractmethod
    def last_step(self, episode: Episode) -> tuple[AgentDict, AgentDict]:
        """Return the observations and infos of an episode's last step, by agent."""

    @abstractmethod
    def described(self, game: int) -> Any:
        """Return what has a game's `observation_spaces` and `action_spaces`, if it states them."""

    @abstractmethod
    def global_states(self, games: np.ndarray) -> np.ndarray:
        """Return the present global state [games, ...] of these games, which are in order."""

    @abstractmethod
    def picture(self, game: int) -> Any:
        """Return a picture of a game's whole world. A user's game may return anything."""

    def boxes(self, game: int) -> dict[int, tuple[int, int, int]]:
        """Return `Games.player_boxes` for that picture."""
        return {}

    @abstractmethod
    def build_ahead(self, game: int, seed: int) -> bool:
        """Do the slow part of a game's next start. Return whether there was any left to do."""

    @abstractmethod
    def save(self) -> Any:
        """Return the games as plain data, just after a step, or None if they cannot be saved."""

    @abstractmethod
    def restore(self, saved: Any, episodes: Mapping[int, Episode]) -> Iterator[np.ndarray | None]:
        """Go on from a result of `save` with these episodes by game, which have only `players`.

        Yield often: either None, or the actions [seats, width] of a step that the loop is to take.
        """

    @abstractmethod
    def abandon(self) -> None:
        """Drop the episodes in progress."""

    def close(self) -> None:
        """End all games."""
