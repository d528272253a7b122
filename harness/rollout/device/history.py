"""The actions of the episodes in progress on a device, which a resumed run plays again."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness.rollout.columns import resized
from harness.rollout.device.cutting import Stretches
from harness.rollout.device.play import TOTALS, Play


class History:
    """As on a CPU, no engine's memory is stored. An action takes one byte."""

    def __init__(self, play: Play) -> None:
        self._play = play
        # By game: the steps that its episode has had, and their actions [steps + 1, players].
        self.lengths = np.zeros(play.games.count, np.int64)
        shape = play.games.count, 1, play.players
        self._actions = torch.zeros(shape, dtype=torch.uint8, device=play.device)

    def add(self, stretches: Stretches, steps: np.ndarray) -> None:
        """Take in a rollout in which each game has taken so many `steps`."""
        play, count = self._play, len(steps)
        own = np.flatnonzero(stretches.endings == 0)
        games = stretches.games[own]
        self.lengths[steps > 0] = 0
        self.lengths[games] = stretches.ticks[own] + stretches.lengths[own]
        self._reserve()
        taken = play.rows["action"].view(-1)[: 2 * play.steps * play.seats]
        actions = taken.view(-1, 2, count, play.players)[:, 0].to(torch.uint8)
        lengths, ends = play.tensor(np.stack([self.lengths, steps]))
        ticks = lengths - ends + torch.arange(play.steps, device=play.device)[:, None]
        # Those of earlier episodes, and of steps that a game has left out, go to the last place.
        ticks = ticks.where((ticks >= 0) & (ticks < lengths), -1)
        self._actions[torch.arange(count, device=play.device), ticks] = actions

    def save(self) -> dict[str, Any]:
        """Return the actions, and all that the seats have had and remember."""
        play, kept = self._play, self._play.memories
        return {
            "lengths": self.lengths.copy(),
            "actions": self._actions[self._is_taken()].cpu().numpy(),
            "totals": _on_host(play.totals),
            "memories": {name: _on_host(each) for name, each in kept.items()},
            "traces": {memory: _on_host(each) for memory, each in play.tally.traces.items()},
        }

    def restore(self, saved: dict[str, Any], poll: Callable[[], object]) -> bool:
        """Play the saved steps in games that have just started, and return whether all went alike.

        `poll` is called at each step.
        """
        play, lengths, games = self._play, saved["lengths"], self._play.games
        actions, starts = play.tensor(saved["actions"]), play.tensor(lengths.cumsum() - lengths)
        remaining, expected = play.tensor(lengths), play.tensor(saved["totals"])
        returns, events = torch.zeros_like(expected[0]), torch.zeros_like(expected[len(TOTALS) :])
        has_ended = torch.zeros_like(remaining, dtype=torch.bool)
        for step in range(lengths.max()):
            poll()
            own = actions[(starts + step).clamp(max=len(actions) - 1)]
            outcome = games.step(own, remaining > step)
            returns += outcome.rewards.flatten()
            events += outcome.events.flatten(0, 1).T
            has_ended |= outcome.terminated | outcome.truncated
        games.check()
        is_alike = torch.allclose(returns, expected[TOTALS.index("returns")])
        if has_ended.any() or not (is_alike and torch.equal(events, expected[len(TOTALS) :])):
            return False
        games.make_room()
        play.look()
        play.totals.copy_(expected)
        for name, values in saved["memories"].items():
            play.memories[name].copy_(play.tensor(values))
        play.tally.traces = {memory: play.tensor(each) for memory, each in saved["traces"].items()}
        self.lengths[:] = lengths
        self._reserve()
        self._actions[self._is_taken()] = actions
        return True

    def _is_taken(self) -> torch.Tensor:
        ticks = torch.arange(self._actions.shape[1], device=self._play.device)
        return ticks < self._play.tensor(self.lengths)[:, None]

    def _reserve(self) -> None:
        games, room, players = self._actions.shape
        if (longest := int(self.lengths.max())) >= room:
            self._actions = resized(self._actions, (games, 2 * longest, players))


def _on_host(values: Any) -> np.ndarray:
    return np.array(values.cpu().numpy())
