"""A fragment on the learner's device, with its advantages, dealt out as minibatches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from harness.learning import advantages
from harness.learning.fragment import Fragment
from harness.learning.module import PolicyModule
from harness.spec.algorithm import AlgorithmSpec

_ROWS_PER_PASS = 2048


def unit_count(fragment: Fragment) -> int:
    """What minibatches are made of: decisions, or with an LSTM, chunks that hold any."""
    if fragment.memories is None:
        return fragment.agent_steps
    return int((-(-fragment.sequences["length"] // fragment.chunk_length)).sum())


class TrainingSet:
    def __init__(
        self, fragment: Fragment, module: PolicyModule, spec: AlgorithmSpec, device: torch.device
    ) -> None:
        self._device = device
        self._inputs = {name: self._tensor(column) for name, column in fragment.inputs.items()}
        self._memories = None if fragment.memories is None else self._tensor(fragment.memories)
        is_decision = fragment.is_decision()
        if fragment.memories is None:
            rows, real = np.arange(len(is_decision))[:, None], np.ones((len(is_decision), 1), bool)
        else:
            rows, real = fragment.chunk_rows()
        # [units, rows in each]
        self._rows = self._tensor(rows)
        self._trained = self._tensor(real & is_decision[rows])
        self._units = np.flatnonzero((real & is_decision[rows]).any(1))

        with torch.no_grad():
            passes = [module.compute_values(self._observed(units)) for units in self._all_units()]
        values = torch.cat(passes).cpu().numpy()[real.ravel()]
        self.advantages, self.value_targets = advantages.estimate(
            fragment.steps["reward"] * spec.reward_scale,
            values,
            fragment.sequences["length"],
            fragment.sequences["terminated"],
            spec.gamma,
            spec.gae_lambda,
            spec.horizon,
        )
        gains, spread = self.advantages[is_decision], self.value_targets[is_decision].var()
        self.explained_variance = float(1 - gains.var() / spread) if spread > 1e-12 else None
        columns = {
            Columns.ACTIONS: fragment.steps["action"],
            Columns.ACTION_LOGP: fragment.steps["log_prob"],
            Columns.ACTION_DIST_INPUTS: fragment.steps["logits"],
            Columns.ADVANTAGES: (self.advantages - gains.mean()) / max(1e-4, gains.std()),
            Columns.VALUE_TARGETS: self.value_targets,
        }
        self._columns = {name: self._tensor(column) for name, column in columns.items()}

    def minibatches(self, count: int, epochs: int, rng: np.random.Generator) -> Iterator[dict]:
        """In each epoch, every decision once."""
        for _ in range(epochs):
            for units in self._tensor(rng.permutation(self._units)).tensor_split(count):
                rows = self._rows[units].flatten()
                batch = self._observed(units)
                batch |= {
                    name: column.index_select(0, rows) for name, column in self._columns.items()
                }
                if self._memories is not None:
                    batch[Columns.LOSS_MASK] = self._trained[units].flatten()
                yield batch

    def _all_units(self) -> tuple[Tensor, ...]:
        units = torch.arange(len(self._rows), device=self._device)
        return units.split(max(1, _ROWS_PER_PASS // self._rows.shape[1]))

    def _observed(self, units: Tensor) -> dict[str, Any]:
        rows = self._rows[units].flatten()
        inputs = {name: column.index_select(0, rows) for name, column in self._inputs.items()}
        if self._memories is None:
            return {Columns.OBS: inputs}
        return {Columns.OBS: inputs, Columns.STATE_IN: self._memories[units]}

    def _tensor(self, array: np.ndarray) -> Tensor:
        # Arrays from Ray's object store are read-only, which torch cannot express.
        return torch.from_numpy(np.require(array, requirements="W")).to(self._device)
