"""The interface through which a loop tells others what happens in its games."""

from collections.abc import Sequence
from typing import Any

from harness.rollout.episode import Episode
from harness.rollout.seats import Group


class Listener:
    """Hears of every step. It reads the loop's `seats`, whose totals are always current."""

    def on_env_created(self, game: int, env: Any, env_args: dict[str, Any]) -> None:
        """Receive a game that has just been made from `env_args`. `Games` are not announced."""

    def on_start(self, episode: Episode) -> None:
        """Receive an episode whose first agents have their seats and observations."""

    def before_step(self, groups: Sequence[Group]) -> None:
        """Receive the seats that have just decided. A change to their `action` is played."""

    def after_step(self) -> None:
        """Hear that the seats have been paid for a step, or in Unity for a reset."""

    def on_leave(self, seats: Sequence[int], terminated: Sequence[bool]) -> None:
        """Receive the seats whose agents have ended, each with its last observation."""

    def on_end(self, episode: Episode) -> None:
        """Receive an episode that has ended. Its seats are freed afterwards."""

    def on_drop(self, episode: Episode) -> None:
        """Receive an episode that was abandoned, or whose game has crashed."""
