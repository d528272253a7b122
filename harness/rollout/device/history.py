"""The actions of the episodes in progress on a device, which a resumed run plays again."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness.data.trajectories import positions
from harness.policy.description import PREVIOUS_ACTION, RNN_STATE
from harness.rollout.columns import resized
from harness.rollout.device.cutting import Stretches
from harness.rollout.device.play import TOTALS, Play


class History:
    """As on a CPU, no engine's memory is stored. An action takes one byte."""

    def __init__(self, games: int, players: int) -> None:
        # By game: the steps that its episode has had, and their actions [steps, players].
        self.lengths = np.zeros(games, np.int64)
        self._actions = np.zeros((games, 0, players), np.uint8)

    def add(self, play: Play, stretches: Stretches, steps: np.ndarray) -> None:
        """Take in a rollout in which each game has taken so many `steps`."""
        count, _, players = self._actions.shape
        taken = play.rows["action"].view(-1)[: 2 * play.steps * play.seats]
        actions = taken.view(-1, 2, count, players)[:, 0].to(torch.uint8).cpu().numpy()
        own = np.flatnonzero(stretches.endings == 0)
        games, counts = stretches.games[own], stretches.lengths[own]
        self.lengths[steps > 0] = 0
        self.lengths[games] = stretches.ticks[own] + counts
        self._reserve()
        games, times = games.repeat(counts), positions(counts)
        firsts, ticks = stretches.firsts[own].repeat(counts), stretches.ticks[own].repeat(counts)
        self._actions[games, ticks + times] = actions[firsts + times, games]

    def save(self, play: Play) -> dict[str, Any]:
        """Return the actions, and all that the seats have had and remember."""
        games = zip(self._actions, self.lengths.tolist(), strict=True)
        kept = {n: play.inputs[n] for n in (PREVIOUS_ACTION, RNN_STATE) if n in play.inputs}
        return {
            "lengths": self.lengths.copy(),
            "actions": np.concatenate([actions[:length] for actions, length in games]),
            "totals": _on_host(play.totals),
            "memories": {name: _on_host(each) for name, each in kept.items()},
            "traces": {memory: _on_host(each) for memory, each in play.tally.traces.items()},
        }

    def restore(self, play: Play, saved: dict[str, Any], poll: Callable[[], object]) -> bool:
        """Play the saved steps in games that have just started, and return whether all went alike.

        `poll` is called at each step.
        """
        lengths, games = saved["lengths"], play.games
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
        play.look(torch.zeros_like(returns, dtype=torch.bool))
        play.totals.copy_(expected)
        for name, values in saved["memories"].items():
            play.inputs[name].copy_(play.tensor(values))
        play.tally.traces = {memory: play.tensor(each) for memory, each in saved["traces"].items()}
        self.lengths[:] = lengths
        self._reserve()
        self._actions[np.arange(len(lengths)).repeat(lengths), positions(lengths)] = saved[
            "actions"
        ]
        return True

    def _reserve(self) -> None:
        games, room, players = self._actions.shape
        if (longest := self.lengths.max()) > room:
            self._actions = resized(self._actions, (games, 2 * longest, players))


def _on_host(values: Any) -> np.ndarray:
    return np.array(values.cpu().numpy())
