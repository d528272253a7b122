"""The built-in shaping of `harness.rollout.shaping`, for many steps at once."""

import math
from collections.abc import Sequence

import numpy as np

from harness.metrics.env_settings import ShapingWeights


class StepsShaper:
    """Shapes one episode's rewards, some steps at a time."""

    def __init__(self, teams: Sequence[object], event_names: Sequence[str]) -> None:
        """`teams` are by player. Those with None form one team together."""
        self._event_names = event_names
        # [players, players]: 1 for two players of one team, and on the diagonal.
        self._together = np.array([[ours == theirs for theirs in teams] for ours in teams], float)
        self._sizes = self._together.sum(axis=1)
        # For each `memory` in use: every player's fading sum of rewards.
        self.traces: dict[float, np.ndarray] = {}

    def shape(
        self, rewards: np.ndarray, events: np.ndarray, shaping: Sequence[ShapingWeights]
    ) -> np.ndarray:
        """Return `Shaper.shape` of `rewards` [steps, players] and `events` [steps, players, E].

        `shaping` is by player.
        """
        memories = {each.memory for each in shaping if each.envy or each.guilt}
        traces = {memory: self._fading_sums(rewards, memory) for memory in memories}
        shaped = rewards.copy()
        for weights in {id(each): each for each in shaping}.values():
            players = [player for player, each in enumerate(shaping) if each is weights]
            if weights.is_social:
                shaped[:, players] = self._social(rewards, weights, traces)[:, players]
            if weights.bonuses:
                bonuses = np.array([weights.bonuses.get(name, 0.0) for name in self._event_names])
                shaped[:, players] += (events @ bonuses)[:, players]
        return shaped

    def _fading_sums(self, rewards: np.ndarray, memory: float) -> np.ndarray:
        from scipy.signal import lfilter  # It is slow to import, and few runs need it.

        before = self.traces.get(memory, np.zeros(rewards.shape[1]))
        traces, _ = lfilter([1], [1, -memory], rewards, axis=0, zi=memory * before[None])
        self.traces[memory] = traces[-1]
        return traces

    def _social(
        self, rewards: np.ndarray, weights: ShapingWeights, traces: dict[float, np.ndarray]
    ) -> np.ndarray:
        """Return every player's reward [steps, players] under these weights, without bonuses."""
        totals = rewards @ self._together
        others = np.maximum(self._sizes - 1, 1)
        angle = math.radians(weights.svo)
        values = math.cos(angle) * rewards + math.sin(angle) * (totals - rewards) / others
        values += weights.sharing * (totals / self._sizes - rewards)
        if weights.adds_teammates:
            values += totals - rewards
        if weights.envy or weights.guilt:
            sums = traces[weights.memory]
            # [steps, players, others]
            gaps = (sums[:, None] - sums[:, :, None]) * self._together
            values -= np.where(gaps > 0, weights.envy * gaps, -weights.guilt * gaps).sum(2) / others
        return np.where(self._sizes > 1, values, rewards)
