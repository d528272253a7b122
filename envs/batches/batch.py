"""The interface of a user's games that step together and start themselves anew."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from envs.batches.arrays import Leaves, checked_array, is_tensor, nested
from envs.description import EnvDescription
from envs.step_checks import LARGEST_REWARD, BreachError


class BatchStep(NamedTuple):
    """What one step of all games gives. The arrays last until the next step."""

    # By player: what the games show after the step, which in one that has ended is its last view.
    final_observations: list[Leaves]
    # [games, players].
    rewards: np.ndarray
    # bool [games]. If both are set, the game has terminated.
    terminated: np.ndarray
    truncated: np.ndarray
    # bool [games]: a new episode begins. That is in the step in which the last ended, or later.
    starting: np.ndarray
    # Like `final_observations`, but a game that is starting shows its first ones.
    observations: list[Leaves]
    # [games, players, events], if the game has any.
    events: np.ndarray | None = None


class Batch(ABC):
    """Games in which all players act at every step. All that it takes and gives is NumPy's.

    Its methods raise `BreachError` if the simulator returns something that does not fit.
    """

    # The space of a game's global state. If it has one, it also has `states`.
    state_space: gym.Space | None = None
    # The actions that are allowed [games, ...], if the simulator keeps them in its infos.
    masks: Any = None
    # The `torch.device` of its tensors, which is known after `reset`. None if it gives no tensors.
    device: Any = None

    def __init__(self, inner: Any, games: int, description: EnvDescription) -> None:
        self.inner = inner
        self.games = games
        self.description = description
        # By player.
        self.observation_spaces = list(description.observation_spaces.values())
        self.action_spaces = list(description.action_spaces.values())

    @abstractmethod
    def reset(self, seed: int) -> list[Leaves]:
        """Start every game, and return the players' observations."""

    @abstractmethod
    def step(self, actions: list[Leaves]) -> BatchStep:
        """Play one step with each player's actions."""

    @abstractmethod
    def render(self, game: int) -> Any:
        """Return the simulator's picture of one game."""

    def states(self, are_final: bool) -> np.ndarray:
        """Return the global states [games, ...] that go with the observations, or the final."""
        raise NotImplementedError

    @property
    def can_save(self) -> bool:
        """Whether the simulator's `save_game` and `restore_game` cover all of its state."""
        return False

    def close(self) -> None:
        """Close the simulator, if it can be closed."""
        if hasattr(self.inner, "close"):
            self.inner.close()

    def _note_device(self, first: Any) -> None:
        """Set `device` from the observations that the simulator's `reset` has returned."""
        while isinstance(first, Mapping | tuple | list) and first:
            first = next(iter(first.values() if isinstance(first, Mapping) else first))
        self.device = first.device if is_tensor(first) else None

    def _given(self, array: np.ndarray) -> Any:
        """Return an array as the simulator takes it: as a tensor on its device, if it has one."""
        return (
            array if self.device is None else sys.modules["torch"].tensor(array, device=self.device)
        )

    def _in_games_form(self, space: gym.Space, leaves: Leaves) -> Any:
        return nested(space, {path: self._given(array) for path, array in leaves.items()})

    def _rewards(self, rewards: Any) -> np.ndarray:
        """Return checked rewards [games, players]."""
        checked = checked_array(rewards, (self.games, len(self.action_spaces)), "rewards")
        if checked.dtype.kind == "f" and float(abs(checked).max()) > LARGEST_REWARD:
            raise BreachError(f"it has a reward of {abs(checked).max():g}, which is above 1e18")
        return checked

    def _flags(self, flags: Any, name: str) -> np.ndarray:
        """Return checked flags [games]."""
        return checked_array(flags, (self.games,), name).astype(bool)
