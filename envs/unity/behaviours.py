"""A behaviour: the agents of one name and team, which all have the same sensors and actions."""

import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from envs.description import ACTION_MASK
from envs.unity import schema
from envs.unity.errors import MalformedError, UnityError
from envs.unity.sensors import Sensor

_FULL_NAME = re.compile(r"(.*)\?team=(-?\d{1,10})", re.DOTALL)
_MAX_ACTIONS = 1_000_000


def sensor_key(index: int) -> str:
    """Return a sensor's key in an observation, which is also its input's name in Unity's models."""
    return f"obs_{index}"


def action_space(continuous: int, branches: list[int]) -> gym.Space:
    """Return the space of so many continuous actions and these discrete branches."""
    box = gym.spaces.Box(-1, 1, (continuous,))
    if not branches:
        return box
    discrete = gym.spaces.MultiDiscrete(branches)
    return gym.spaces.Dict(continuous=box, discrete=discrete) if continuous else discrete


class Behaviour:
    """A behaviour's spaces, with the decoding of its observations and encoding of its actions.

    With one sensor and no branches, an observation is that sensor's array. Otherwise it is a dict
    of `obs_0`, `obs_1`, ... and, with branches, `action_mask`, in which 1 means allowed.

    An action is a continuous array, a discrete array, or a dict of `continuous` and `discrete`.
    """

    def __init__(self, announcement: Any, first: Any, package: str) -> None:
        self.full_name: str = announcement.name
        match = _FULL_NAME.fullmatch(self.full_name)
        self.name: str = match[1] if match else self.full_name
        self.team = int(match[2]) if match else 0
        self.continuous, self.branches = _action_sizes(announcement)
        self.sensors: list[Sensor] = []
        for index, observation in enumerate(first.observations):
            try:
                self.sensors.append(Sensor(observation, index, package))
            except MalformedError as error:
                raise self._in_sensor(error, observation.name or f"number {index}") from None
        # Whether a mask of the wrong length has come. Unity's trainer ignores those too.
        self.has_misfit_masks = False
        self._keys = [sensor_key(index) for index in range(len(self.sensors))]
        self._is_bare = len(self.sensors) == 1 and not self.branches
        self.observation_space = self._observation_space()
        self.action_space = action_space(self.continuous, self.branches)

    def describe(self) -> str:
        """Return the observations' shapes and the actions' sizes, for messages."""
        shapes = ", ".join("×".join(map(str, sensor.shape)) for sensor in self.sensors)
        actions = [f"{self.continuous} continuous"] if self.continuous else []
        if self.branches:
            actions.append(f"branches of {', '.join(map(str, self.branches))}")
        return f"observations {shapes or 'none'}; actions {' and '.join(actions) or 'none'}"

    def decode(self, reports: Sequence[Any]) -> list[np.ndarray]:
        """Return each sensor's observations in these agents' reports, as [agents, *shape]."""
        observations = [report.observations for report in reports]
        for each in observations:
            if len(each) != len(self.sensors):
                raise MalformedError(
                    f"{len(each)} observations for an agent of {self.name}, whose first agent had "
                    f"{len(self.sensors)}"
                )
        columns = []
        for index, sensor in enumerate(self.sensors):
            try:
                columns.append(sensor.decode([each[index] for each in observations]))
            except MalformedError as error:
                raise self._in_sensor(error, sensor.name) from None
        return columns

    def observations(self, columns: list[np.ndarray], reports: Sequence[Any]) -> list[Any]:
        """Return each agent's observation, from what `decode` gave for the same reports."""
        if self._is_bare:
            return list(columns[0])
        keys = self._keys
        if self.branches:
            keys = [*keys, ACTION_MASK]
            columns = [*columns, self._masks(reports)]
        rows = zip(*columns, strict=True) if columns else [()] * len(reports)
        return [dict(zip(keys, row, strict=True)) for row in rows]

    def encode(self, actions: Sequence[Any], into: Any, legacy: bool) -> None:
        """Append the actions to `into`, a message's list of `AgentAction`. None is all zeros.

        With `legacy`, also fill the field that players before protocol 1.3 read.
        """
        continuous = self._column(actions, "continuous", self.continuous, "<f4")
        discrete = self._column(actions, "discrete", len(self.branches), "<f8")
        is_choice = (discrete >= 0) & (discrete < self.branches) & (discrete == discrete.round())
        if not (np.isfinite(continuous).all() and is_choice.all()):
            raise self._invalid_action()
        for row, chosen in zip(continuous, discrete.astype(int).tolist(), strict=True):
            action = into.add(continuous=row.tobytes(), discrete=chosen)
            if legacy:
                action.legacy = row.tobytes() + np.array(chosen, "<f4").tobytes()

    def _column(self, actions: Sequence[Any], key: str, size: int, dtype: str) -> np.ndarray:
        """Return the continuous or the discrete part of the actions, as [agents, size]."""
        if not size:
            return np.empty((len(actions), 0), dtype)
        is_hybrid = bool(self.continuous and self.branches)
        zeros = np.zeros(size, dtype)
        try:
            rows = [zeros if a is None else a[key] if is_hybrid else a for a in actions]
            return np.array(rows, dtype).reshape(len(actions), size)
        except (LookupError, TypeError, ValueError):
            raise self._invalid_action() from None

    def _masks(self, reports: Sequence[Any]) -> np.ndarray:
        """Return the masks as [agents, sum of branches], in which 1 means allowed.

        On the wire true means forbidden, empty allows all, and a terminal step's mask is stale.
        """
        nothing = bytes(sum(self.branches))
        rows = [nothing if report.done else report.forbidden or nothing for report in reports]
        if any(len(row) != len(nothing) for row in rows):
            self.has_misfit_masks = True
            rows = [row if len(row) == len(nothing) else nothing for row in rows]
        forbidden = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        return (forbidden == 0).astype(np.float32)

    def _observation_space(self) -> gym.Space:
        if self._is_bare:
            return self.sensors[0].space
        spaces = list(zip(self._keys, (sensor.space for sensor in self.sensors), strict=True))
        masks = [(ACTION_MASK, gym.spaces.Box(0, 1, (sum(self.branches),)))]
        return gym.spaces.Dict([*spaces, *(masks if self.branches else [])])

    def _in_sensor(self, error: MalformedError, sensor: str) -> MalformedError:
        return MalformedError(f"{error} in the sensor {sensor} of {self.name}")

    def _invalid_action(self) -> UnityError:
        return UnityError(f"An action for {self.name} is not in its space, {self.action_space}.")


def _action_sizes(announcement: Any) -> tuple[int, list[int]]:
    """Return the number of continuous actions, and each discrete branch's size."""
    sizes = announcement.actions
    legacy = list(announcement.legacy_sizes)
    continuous, branches = sizes.continuous, list(sizes.branches)
    if not continuous and not sizes.branch_count and not branches:
        is_continuous = announcement.legacy_kind == schema.LEGACY_CONTINUOUS
        continuous, branches = (sum(legacy[:1]), []) if is_continuous else (0, legacy)
    if continuous < 0 or min(branches, default=1) < 1 or continuous + sum(branches) > _MAX_ACTIONS:
        raise MalformedError(
            f"{continuous} continuous actions and branches of {branches} for {announcement.name}"
        )
    return continuous, branches
