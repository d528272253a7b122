"""The experience of all agents at the same env steps, as tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from harness.algorithms.frames import NOBODY
from harness.algorithms.step_source import StepSource


class JointSteps:
    """All agents at the times of some steps. Every tensor is [rows, agents, ...].

    An agent that has no observation at that time has zeros. Where agents' spaces differ, their
    tensors are padded with zeros to the largest shape.
    """

    def __init__(
        self,
        source: StepSource,
        table: np.ndarray,
        steps_of: Callable[[StepSource, np.ndarray], Any],
    ) -> None:
        """`table` [rows, agents] has rows of the update's frames, and `steps_of` is `Steps`."""
        self._steps_of = steps_of
        self._source = source
        self._table = table
        self._tensor = source.learner.tensor

    @cached_property
    def present(self) -> Tensor:
        """True for the agents that have an observation."""
        return self._tensor(self._table != NOBODY)

    @cached_property
    def acted(self) -> Tensor:
        """True for those whose action is known. It is not after an episode's or a rollout's end."""
        return self._tensor((self._table != NOBODY) & self._source.frames.is_decision[self._table])

    @cached_property
    def observations(self) -> dict[str, Tensor]:
        """As `Steps.observations`."""
        return self._gather(lambda steps: steps.observations)

    flat = cached_property(lambda self: self._field("flat"))
    teams = cached_property(lambda self: self._field("teams"))
    actions = cached_property(lambda self: self._outcome("actions"))
    one_hot_actions = cached_property(lambda self: self._outcome("one_hot_actions"))
    logits = cached_property(lambda self: self._outcome("logits"))
    rewards = cached_property(lambda self: self._outcome("rewards"))
    values = cached_property(lambda self: self._field("values"))
    advantages = cached_property(lambda self: self._outcome("advantages"))
    value_targets = cached_property(lambda self: self._outcome("value_targets"))
    ratios = property(lambda self: self._field("ratios").where(self.acted, 1))

    def _field(self, name: str) -> Tensor:
        return self._gather(lambda steps: {name: getattr(steps, name)})[name]

    def _outcome(self, name: str) -> Tensor:
        """Return a field that only decisions have."""
        values = self._field(name)
        return values * self.acted.view(*self.acted.shape, *[1] * (values.ndim - 2))

    def _gather(self, read: Callable[[Any], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        starts = self._source.frames.starts
        parts: dict[str, list[tuple[tuple[Tensor, ...], Tensor]]] = {}
        for source, start, end in zip(self._source.others, starts, starts[1:], strict=False):
            where = np.nonzero((self._table >= start) & (self._table < end))
            # One row is always read, so that the shapes do not depend on who is present.
            rows = np.append(self._table[where] - start, 0)
            for name, values in read(self._steps_of(source, rows)).items():
                parts.setdefault(name, []).append((tuple(map(self._tensor, where)), values[:-1]))
        return {name: self._padded(each) for name, each in parts.items()}

    def _padded(self, parts: Sequence[tuple[tuple[Tensor, ...], Tensor]]) -> Tensor:
        if len({values.ndim for _, values in parts}) > 1:
            parts = [(where, values[..., None].flatten(1)) for where, values in parts]
        shape = map(max, zip(*(values.shape[1:] for _, values in parts), strict=True))
        joint = parts[0][1].new_zeros(*self._table.shape, *shape)
        for where, values in parts:
            place: tuple[Any, ...] = (*where, *map(slice, values.shape[1:]))
            joint[place] = values
        return joint
