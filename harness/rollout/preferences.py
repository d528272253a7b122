"""Draws each seat's social preferences in training, and shows them to its network."""

import dataclasses

import numpy as np

from harness.metrics.env_settings import EnvSettings, ShapingWeights
from harness.policy.description import preference_inputs
from harness.rollout.seats import Seats
from harness.spec.blocks.preferences import PREFERENCES, draw_preferences


class SeatPreferences:
    """A seat's values follow from its seed and the settings, so a resumed run finds them again."""

    def __init__(self, seats: Seats) -> None:
        self._seats = seats
        # The settings and the seating that the values are for, and those settings with the values.
        self._given = self._result = EnvSettings()
        self._version = -1
        self._identities = seats.identities.copy()
        self._values: dict[str, np.ndarray] = {}

    def drawn(self, settings: EnvSettings) -> EnvSettings:
        """Bring every seat's preferences up to date, and return the settings that have them."""
        seats = self._seats
        if not settings.has_preferences:
            return settings
        if settings is not self._given or len(self._identities) != len(seats.identities):
            self._given, self._version = settings, -1
            self._identities = np.full_like(seats.identities, -1)
            self._values = {name: np.zeros(len(seats.identities)) for name in PREFERENCES}
            by_policy = {key: self._with_values(w) for key, w in settings.policy_shaping.items()}
            shaping = self._with_values(settings.shaping)
            self._result = dataclasses.replace(settings, shaping=shaping, policy_shaping=by_policy)
        if seats.version != self._version:
            is_new = seats.in_play & (seats.identities != self._identities).any(1)
            for seat in np.flatnonzero(is_new).tolist():
                self._draw(seat)
            self._version, self._identities = seats.version, seats.identities.copy()
        return self._result

    def _with_values(self, weights: ShapingWeights) -> ShapingWeights:
        return dataclasses.replace(weights, by_seat={n: self._values[n] for n in weights.drawn})

    def _draw(self, seat: int) -> None:
        seats = self._seats
        player, episode, agent = seats.players[seat], seats.episodes[seat], seats.agents[seat]
        weights, shown = self._given.shaping_for(player.slot.policy), player.actor.preferences
        values = draw_preferences(weights.drawn, episode.seed_of(agent))
        for name, value in values.items():
            self._values[name][seat] = value
        if not player.is_guest:  # A guest keeps those that it was trained with.
            seen = {name: values.get(name, getattr(weights, name)) for name in shown}
            episode.preferences[agent] = values | seen
            for name, row in preference_inputs(seen).items():
                seats.behaviours[seat].columns[name][seat] = row[0]
