"""A fragment on the learner's device, with its advantages, dealt out as minibatches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from harness.algorithms.common import returns
from harness.data.trajectories import Fragment
from harness.spec.algorithm import AlgorithmSpec
from harness.training.rllib.rl_module import PolicyModule

ROWS_PER_PASS = 2048
# A minibatch's key for its rows in the fragment.
ROWS = "rows"

# (a batch, the critic's features) -> values
Critic = Callable[[Any, Tensor], Tensor]


def unit_count(fragment: Fragment) -> int:
    """What minibatches are made of: decisions, or with an LSTM, chunks that hold any."""
    if fragment.memories is None:
        return fragment.agent_steps
    return int((-(-fragment.sequences["length"] // fragment.chunk_length)).sum())


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    # Arrays from Ray's object store are read-only, which torch cannot express.
    return torch.from_numpy(np.require(array, requirements="W")).to(device)


class TrainingSet:
    def __init__(
        self,
        fragment: Fragment,
        module: PolicyModule,
        spec: AlgorithmSpec,
        device: torch.device,
        critic: Critic | None = None,
    ) -> None:
        self._fragment = fragment
        self._spec = spec
        self._device = device
        self._inputs = {name: self._tensor(column) for name, column in fragment.inputs.items()}
        self._memories = None if fragment.memories is None else self._tensor(fragment.memories)
        self._is_decision = is_decision = fragment.is_decision()
        if fragment.memories is None:
            rows, real = np.arange(len(is_decision))[:, None], np.ones((len(is_decision), 1), bool)
        else:
            rows, real = fragment.chunk_rows()
        # [units, rows in each]
        self._rows = self._tensor(rows)
        self._trained = self._tensor(real & is_decision[rows])
        self._units = np.flatnonzero((real & is_decision[rows]).any(1))
        self.first_rows = rows[self._units, 0]

        self._actions = self._tensor(fragment.steps["action"])
        self._values, now = self._evaluate(module, critic or module.compute_values)[:, real.ravel()]
        # Samples that lag are corrected towards the present policy, which then anchors the clip.
        then = fragment.steps["log_prob"]
        self._log_probs = now if spec.max_lag else then
        self._ratios = np.exp((now - then).clip(max=0)) if spec.max_lag else None
        self.estimate()

    def estimate(self, afterlives: dict[int, float] | None = None) -> None:
        """`afterlives` are values for the ends of terminated sequences, by sequence."""
        fragment, spec = self._fragment, self._spec
        values, terminated = self._values.copy(), fragment.sequences["terminated"].copy()
        if afterlives:
            values[(fragment.row_counts.cumsum() - 1)[list(afterlives)]] = list(afterlives.values())
            terminated[list(afterlives)] = False
        self.advantages, self.value_targets = returns.gae(
            fragment.steps["reward"] * spec.reward_scale,
            values,
            fragment.sequences["length"],
            terminated,
            spec.gamma,
            spec.gae_lambda,
            spec.horizon,
            self._ratios,
        )

    @property
    def explained_variance(self) -> float | None:
        spread = self.value_targets[self._is_decision].var()
        return (
            float(1 - self.advantages[self._is_decision].var() / spread) if spread > 1e-12 else None
        )

    def minibatches(self, count: int, epochs: int, rng: np.random.Generator) -> Iterator[dict]:
        """In each epoch, every decision once."""
        orders = (rng.permutation(len(self._units)) for _ in range(epochs))
        return self.batches(part for order in orders for part in np.array_split(order, count))

    def batches(self, parts: Iterator[np.ndarray]) -> Iterator[dict]:
        """Each part lists units, by their place in `first_rows`."""
        gains = self.advantages[self._is_decision]
        arrays = {
            Columns.ACTION_LOGP: self._log_probs,
            Columns.ADVANTAGES: (self.advantages - gains.mean()) / max(1e-4, gains.std()),
            Columns.VALUE_TARGETS: self.value_targets,
        }
        columns = {name: self._tensor(column) for name, column in arrays.items()}
        for part in parts:
            units = self._tensor(self._units[part])
            batch = self._observed(units)
            batch |= {name: column.index_select(0, batch[ROWS]) for name, column in columns.items()}
            if self._memories is not None:
                batch[Columns.LOSS_MASK] = self._trained[units].flatten()
            yield batch

    @torch.no_grad()
    def _evaluate(self, module: PolicyModule, critic: Critic) -> np.ndarray:
        """[2, rows with their padding]: values, and the log-probabilities of the actions."""
        passes, all_units = [], torch.arange(len(self._rows), device=self._device)
        for units in all_units.split(max(1, ROWS_PER_PASS // self._rows.shape[1])):
            batch = self._observed(units)
            outputs = module.forward_train(batch)
            distribution = module.action_dist_cls(outputs[Columns.ACTION_DIST_INPUTS])
            values = critic(batch, outputs[Columns.EMBEDDINGS])
            passes.append(torch.stack([values, distribution.logp(batch[Columns.ACTIONS])]))
        return torch.cat(passes, dim=1).cpu().numpy()

    def _observed(self, units: Tensor) -> dict[str, Any]:
        rows = self._rows[units].flatten()
        inputs = {name: column.index_select(0, rows) for name, column in self._inputs.items()}
        batch = {
            Columns.OBS: inputs,
            Columns.ACTIONS: self._actions.index_select(0, rows),
            ROWS: rows,
        }
        return (
            batch if self._memories is None else {**batch, Columns.STATE_IN: self._memories[units]}
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        return on_device(array, self._device)
