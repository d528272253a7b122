"""An on-policy batch on the learner's device: its advantages, and minibatches of it."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.common.returns import gae
from harness.algorithms.steps import Steps, StepSource
from harness.data.trajectories import Fragment, labels, signal_column
from harness.policy.description import TEAM
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import PolicyGradientSpec

# A whole batch is evaluated in passes of this size, which bounds the memory that it takes.
ROWS_PER_PASS = 2048

# Takes row numbers in the fragment [rows] and the network's critic features [rows, features].
# Returns values [rows], or [rows, heads]: that of the game's reward, those of the spec's `signals`,
# and optionally a baseline for each of these, from which the advantages are then measured.
Critic = Callable[[Tensor, Tensor], Tensor]


@dataclass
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
    source: StepSource
    # [rows, signals]: the targets of the signals' value heads. None if there are none.
    signal_targets: Tensor | None = None

    @functools.cached_property
    def steps(self) -> Steps:
        """Everything else that is known of its rows."""
        return Steps(self.source, self.rows.cpu().numpy())


def unit_count(fragment: Fragment) -> int:
    """Return the number of units that minibatches are made of: decisions, or an LSTM's chunks."""
    if fragment.memories is None:
        return fragment.agent_steps
    return int((-(-fragment.sequences["length"] // fragment.chunk_length)).sum())


class OnPolicyData:
    """One policy's fragment, with the `advantages` and `value_targets` of its rows."""

    def __init__(
        self,
        source: StepSource,
        network: PolicyNetwork,
        spec: PolicyGradientSpec,
        critic: Critic | None = None,
    ) -> None:
        """Find the rows' values, unless the runner has. The default critic is the network's."""
        fragment = self.fragment = source.fragment
        self._source = source
        self.critic: Critic = critic or (lambda rows, features: network.values(features))
        self._spec = spec
        self._tensor = source.learner.tensor
        self._inputs = {name: self._tensor(column) for name, column in source.inputs.items()}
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
        self.unit_rows, self.unit_is_trained = rows, is_trained
        self._rows = self._tensor(rows)
        self._is_real = self._tensor(is_real)
        # [units]: a number for those that must be computed together, as they exchange messages.
        self._parties = _parties(source.inputs[TEAM][rows]) if TEAM in source.inputs else None
        self._is_trained = self._tensor(is_trained)
        # The units that hold a decision, and the first row of each.
        self.trained_units = np.flatnonzero(is_trained.any(1))
        self.first_rows = rows[self.trained_units, 0]

        # [rows]: under the policy that the probability ratio is measured from.
        self.log_probs = fragment.steps["log_prob"]
        self._ratios = None
        if "value" in fragment.steps:
            self._values, self._other_values = fragment.steps["value"], []
        else:
            self._values, *self._other_values, log_probs = self._evaluate(network)[:, is_real]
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
        rewards = fragment.steps["reward"] * spec.reward_scale
        self._errors, self.value_targets = self._gae(rewards, values, terminated, spec.gamma)
        self.advantages, self._signal_targets = self._errors, []
        for (label, signal), own in zip(spec.signals.items(), self._other_values, strict=False):
            ends = fragment.sequences["terminated"] & signal.is_episodic
            rewards = fragment.steps[signal_column(label)]
            advantages, targets = self._gae(rewards, own, ends, signal.gamma or 0)
            self.advantages = self.advantages + advantages
            self._signal_targets.append(targets)
        if baselines := self._other_values[len(spec.signals) :]:
            self.advantages = sum(self._signal_targets, self.value_targets) - sum(baselines)

    def _gae(
        self, rewards: np.ndarray, values: np.ndarray, terminated: np.ndarray, gamma: float
    ) -> tuple[np.ndarray, np.ndarray]:
        spec, lengths = self._spec, self.fragment.sequences["length"]
        return gae(
            rewards, values, lengths, terminated, gamma, spec.gae_lambda, spec.horizon, self._ratios
        )

    @property
    def explained_variance(self) -> float | None:
        """The share of the value targets' variance that the critic explained. None without any."""
        variance = self.value_targets[self._is_decision].var()
        if variance > 1e-12:
            return float(1 - self._errors[self._is_decision].var() / variance)
        return None

    def standardised_advantages(self) -> np.ndarray:
        """Return the advantages [rows], scaled to mean 0 and deviation 1 over the decisions."""
        trained = self.advantages[self._is_decision]
        return (self.advantages - trained.mean()) / max(1e-4, trained.std())

    def shuffled_parts(
        self, count: int, epochs: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Yield `count` parts for `minibatches` for each epoch. An epoch has every unit once."""
        for _ in range(epochs):
            if self._parties is None:
                yield from np.array_split(rng.permutation(len(self.trained_units)), count)
            else:
                parties = labels(self._parties[self.trained_units])
                yield from _whole_parties(rng.permutation(parties.max() + 1)[parties], count)

    def minibatches(self, parts: Iterable[np.ndarray]) -> Iterator[Minibatch]:
        """Yield a minibatch for each part. A part lists units, by their index in `first_rows`."""
        advantages = self._tensor(self.standardised_advantages())
        log_probs = self._tensor(self.log_probs)
        value_targets = self._tensor(self.value_targets)
        signals = self._tensor(np.stack(self._signal_targets, 1)) if self._signal_targets else None
        for part in parts:
            units = self._tensor(self.trained_units[part])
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
                source=self._source,
                signal_targets=None if signals is None else signals.index_select(0, rows),
            )

    @torch.no_grad()
    def _evaluate(self, network: PolicyNetwork) -> np.ndarray:
        """Return [heads + 1, units, rows in each]: values, and the actions' log-probabilities."""
        count, length = self._rows.shape
        units_per_pass = max(1, ROWS_PER_PASS // length)
        if self._parties is None:
            passes = np.split(np.arange(count), range(units_per_pass, count, units_per_pass))
        else:
            passes = _whole_parties(self._parties, math.ceil(count / units_per_pass))
        results = []
        for units in passes:
            rows, observations, rnn_state = self._select(self._tensor(units))
            logits, features, _ = network(observations, rnn_state)
            actions = self._actions.index_select(0, rows)
            log_probs = HybridDistribution(logits, network.codec).logp(actions)
            columns = torch.column_stack([self.critic(rows, features), log_probs])
            results.append(columns.T.reshape(-1, len(units), length).cpu().numpy())
        in_order = np.empty((len(results[0]), count, length), np.float32)
        in_order[:, np.concatenate(passes)] = np.concatenate(results, axis=1)
        return in_order

    def _select(self, units: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
        """Return these units' row numbers, observations and initial LSTM states."""
        rows = self._rows[units].flatten()
        observations = {name: column.index_select(0, rows) for name, column in self._inputs.items()}
        if self._parties is not None:  # Padding is nobody's teammate.
            alone = -1 - torch.arange(len(rows), device=rows.device)
            observations[TEAM] = observations[TEAM].where(self._is_real[units].flatten(), alone)
        return rows, observations, None if self._rnn_states is None else self._rnn_states[units]


def _parties(team_steps: np.ndarray) -> np.ndarray:
    """Number the sets of units that are linked by any of their `team_steps` [units, rows]."""
    from scipy.sparse import coo_array, csgraph  # They are slow to import, and few runs need them.

    count, length = team_steps.shape
    size = count + team_steps.max() + 1
    ends = np.arange(count).repeat(length), count + team_steps.ravel()
    links = coo_array((np.ones(team_steps.size, bool), ends), (size, size))
    return labels(csgraph.connected_components(links, directed=False)[1][:count])


def _whole_parties(parties: np.ndarray, count: int) -> list[np.ndarray]:
    """Cut the units into `count` parts, in the order of their `parties` and without parting any.

    With too few parties, some are in several parts.
    """
    order = parties.argsort(kind="stable")
    total = parties.max() + 1
    firsts = np.arange(count) * total // count
    lasts = np.maximum(firsts + 1, np.append(firsts[1:], total))
    bounds = np.searchsorted(parties[order], [firsts, lasts])
    return [order[start:end] for start, end in bounds.T]
