"""An on-policy batch on the learner's device: its advantages, and minibatches of it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.base import LearnerInfo
from harness.algorithms.common.returns import gae
from harness.data.trajectories import Fragment
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import PolicyGradientSpec

# A whole batch is evaluated in passes of this size, which bounds the memory that it takes.
ROWS_PER_PASS = 2048

# Takes row numbers in the fragment [rows] and the network's critic features [rows, features].
# Returns values [rows].
Critic = Callable[[Tensor, Tensor], Tensor]


@dataclass(slots=True)
class Minibatch:
    """The input of one gradient step. Tensors are [rows, ...] unless noted.

    With an LSTM, the rows are chunks of `sequence_length` steps, one after another.
    """

    # Each row's number in the fragment.
    rows: Tensor
    observations: dict[str, Tensor]
    # [chunks, state size]: the LSTM's state before each chunk. None without an LSTM.
    rnn_state: Tensor | None
    actions: Tensor
    # Of the actions, under the policy that the probability ratio is measured from.
    log_probs: Tensor
    # Standardised over the whole batch.
    advantages: Tensor
    value_targets: Tensor
    # False for padding and bootstrap rows. None if there are none.
    mask: Tensor | None
    # The value function that `value_targets` are for.
    critic: Critic


def unit_count(fragment: Fragment) -> int:
    """Return the number of units that minibatches are made of: decisions, or an LSTM's chunks."""
    if fragment.memories is None:
        return fragment.agent_steps
    return int((-(-fragment.sequences["length"] // fragment.chunk_length)).sum())


class OnPolicyData:
    """One policy's fragment, with the `advantages` and `value_targets` of its rows."""

    def __init__(
        self,
        fragment: Fragment,
        network: PolicyNetwork,
        spec: PolicyGradientSpec,
        learner: LearnerInfo,
        critic: Critic | None = None,
    ) -> None:
        """Find the rows' values, unless the runner has. The default critic is the network's."""
        self.fragment = fragment
        self.critic: Critic = critic or (lambda rows, features: network.values(features))
        self._spec = spec
        self._tensor = learner.tensor
        self._inputs = {name: self._tensor(column) for name, column in fragment.inputs.items()}
        self._actions = self._tensor(fragment.steps["action"])
        self._rnn_states = None if fragment.memories is None else self._tensor(fragment.memories)

        # These tables are [units, rows in each]. Without an LSTM, a unit is one row.
        self._is_decision = fragment.is_decision()
        if fragment.memories is None:
            rows = np.arange(len(self._is_decision))[:, None]
            is_real = np.ones(rows.shape, bool)
        else:
            rows, is_real = fragment.chunk_rows()
        is_trained = is_real & self._is_decision[rows]
        self._rows = self._tensor(rows)
        self._is_trained = self._tensor(is_trained)
        self._trained_units = np.flatnonzero(is_trained.any(1))
        # The first row of each unit that holds a decision.
        self.first_rows = rows[self._trained_units, 0]

        # [rows]: under the policy that the probability ratio is measured from.
        self.log_probs = fragment.steps["log_prob"]
        self._ratios = None
        if "value" in fragment.steps:
            self._values = fragment.steps["value"]
        else:
            self._values, log_probs = self._evaluate(network)[:, is_real.ravel()]
            if spec.max_lag:
                # V-trace corrects towards the present policy, which then also anchors the clip.
                self._ratios = np.exp((log_probs - self.log_probs).clip(max=0))
                self.log_probs = log_probs
        self.compute_advantages()

    def compute_advantages(self, final_values: dict[int, float] | None = None) -> None:
        """Set `advantages` and `value_targets`, both [rows of the fragment].

        `final_values` are by sequence. They replace the value 0 at the end of terminated ones.
        """
        fragment = self.fragment
        spec = self._spec
        values = self._values.copy()
        terminated = fragment.sequences["terminated"].copy()
        if final_values:
            last_rows = fragment.row_counts.cumsum() - 1
            values[last_rows[list(final_values)]] = list(final_values.values())
            terminated[list(final_values)] = False
        self.advantages, self.value_targets = gae(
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
        """The share of the value targets' variance that the critic explained. None without any."""
        variance = self.value_targets[self._is_decision].var()
        if variance > 1e-12:
            return float(1 - self.advantages[self._is_decision].var() / variance)
        return None

    def standardised_advantages(self) -> np.ndarray:
        """Return the advantages [rows], scaled to mean 0 and deviation 1 over the decisions."""
        trained = self.advantages[self._is_decision]
        return (self.advantages - trained.mean()) / max(1e-4, trained.std())

    def shuffled_parts(
        self, count: int, epochs: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Yield `count` parts for `minibatches` for each epoch. An epoch has every unit once."""
        orders = (rng.permutation(len(self._trained_units)) for _ in range(epochs))
        return (part for order in orders for part in np.array_split(order, count))

    def minibatches(self, parts: Iterable[np.ndarray]) -> Iterator[Minibatch]:
        """Yield a minibatch for each part. A part lists units, by their index in `first_rows`."""
        advantages = self._tensor(self.standardised_advantages())
        log_probs = self._tensor(self.log_probs)
        value_targets = self._tensor(self.value_targets)
        for part in parts:
            units = self._tensor(self._trained_units[part])
            rows, observations, rnn_state = self._select(units)
            yield Minibatch(
                rows=rows,
                observations=observations,
                rnn_state=rnn_state,
                actions=self._actions.index_select(0, rows),
                log_probs=log_probs.index_select(0, rows),
                advantages=advantages.index_select(0, rows),
                value_targets=value_targets.index_select(0, rows),
                mask=None if rnn_state is None else self._is_trained[units].flatten(),
                critic=self.critic,
            )

    @torch.no_grad()
    def _evaluate(self, network: PolicyNetwork) -> np.ndarray:
        """Return [2, rows with their padding]: values, and the actions' log-probabilities."""
        passes = []
        all_units = torch.arange(len(self._rows), device=self._rows.device)
        for units in all_units.split(max(1, ROWS_PER_PASS // self._rows.shape[1])):
            rows, observations, rnn_state = self._select(units)
            logits, features, _ = network(observations, rnn_state)
            actions = self._actions.index_select(0, rows)
            log_probs = HybridDistribution(logits, network.codec).logp(actions)
            passes.append(torch.stack([self.critic(rows, features), log_probs]))
        return torch.cat(passes, dim=1).cpu().numpy()

    def _select(self, units: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
        """Return these units' row numbers, observations and initial LSTM states."""
        rows = self._rows[units].flatten()
        observations = {name: column.index_select(0, rows) for name, column in self._inputs.items()}
        return rows, observations, None if self._rnn_states is None else self._rnn_states[units]
