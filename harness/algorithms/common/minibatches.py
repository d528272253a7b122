"""An on-policy batch on the learner's device: its advantages, and minibatches of it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.common.returns import gae
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import LEAST_DEVIATION, Steps
from harness.data.trajectories import Fragment, joined, labels, positions, signal_column, to_numpy
from harness.errors import RunError
from harness.policy.description import AGENT_INDEX, PREVIOUS_ACTION, TEAM, PolicyDescription
from harness.policy.distributions.torch_form import HybridDistribution
from harness.policy.inputs import SelectedRows
from harness.policy.network import NetworkOutputs, PolicyNetwork, tensor_of
from harness.spec.blocks.algorithms import PolicyGradientSpec

# A whole batch is evaluated in passes of this size, which bounds the memory that it takes.
ROWS_PER_PASS = 2048

# Takes the network's outputs for one minibatch. Returns values [rows], or [rows, heads]: that of
# the game's reward, those of the spec's `signals`, and optionally a baseline for each of these,
# from which the advantages are then measured.
ValueFunction = Callable[[NetworkOutputs], Tensor]
# Takes row numbers in the fragment [minibatches, rows], and returns each minibatch's function. It
# looks up whatever depends on the rows, so that no gradient step need wait for the host.
Critic = Callable[[np.ndarray], Sequence[ValueFunction]]


def own_critic(rows: np.ndarray) -> Sequence[ValueFunction]:
    """The `Critic` that is the network's own value head."""
    return [lambda outputs: outputs.values] * len(rows)


@dataclass
class Minibatch:
    """The input of one gradient step. Tensors are [rows, ...] unless noted.

    All of an update's minibatches have one shape. With an LSTM, the rows are chunks of
    `sequence_length` steps, one after another.
    """

    # Each row's number in the fragment, as an array or on the device.
    rows: Any
    observations: SelectedRows
    # [chunks, state size]: the LSTM's state before each chunk. None without an LSTM.
    rnn_state: Tensor | None
    # The value function that `value_targets` are for.
    critic: ValueFunction
    actions: Tensor
    # Of the actions, under the policy that the probability ratio is measured from.
    log_probs: Tensor
    # Standardised over all workers' batches, or as `Ppo.adjust_advantages` has made them.
    advantages: Tensor
    value_targets: Tensor
    # [rows, signals]: the targets of the signals' value heads. None if there are none.
    signal_targets: Tensor | None
    # False for padding and bootstrap rows. None if there are none.
    mask: Tensor | None
    # What each row counts for in a mean, which is nothing outside `mask`.
    weights: Tensor
    # For the loss to fill with the actions' present log-probabilities, for the statistics.
    new_log_probs: Tensor
    # The rows that it trains on, as a multiple of their mean over the workers.
    share: float
    source: StepSource

    @functools.cached_property
    def steps(self) -> Steps:
        """Everything else that is known of its rows."""
        return Steps(self.source, to_numpy(self.rows))

    @property
    def policy(self) -> str:
        """The name of the policy whose rows these are."""
        return self.source.key[0]


def as_played_by(fragment: Fragment, description: PolicyDescription) -> Fragment:
    """Return a guest's fragment as a policy's network takes it. Each sequence has a new memory."""
    codec = description.codec()
    previous = np.roll(fragment.steps["action"], 1, axis=0)
    previous[positions(fragment.row_counts) == 0] = codec.no_action
    agents = fragment.by_row("agent")
    inputs = {AGENT_INDEX: agents, PREVIOUS_ACTION: previous, TEAM: agents} | fragment.inputs
    shape = len(fragment.row_counts), description.rnn_state_size
    return dataclasses.replace(
        fragment,
        inputs={name: inputs[name] for name in description.input_names},
        memories=np.zeros(shape, np.float32) if description.rnn_state_size else None,
        chunk_length=int(fragment.row_counts.max()),
    )


def unit_count(fragment: Fragment) -> int:
    """Return the number of units that minibatches are made of: decisions, or an LSTM's chunks."""
    if fragment.memories is None:
        return fragment.agent_steps
    return int((-(-fragment.sequences["length"] // fragment.chunk_length)).sum())


def padded(parts: Sequence[Any]) -> tuple[Any, Any]:
    """Return lists of indices as one table, filled up with 0, and a mask that is false for that.

    The lists are arrays or tensors, and so is the result.
    """
    sizes, listed = np.array(list(map(len, parts))), joined(list(parts))
    width = max(1, sizes.max())
    if isinstance(listed, Tensor):
        mask = torch.arange(width, device=listed.device) < tensor_of(sizes[:, None], listed.device)
        return listed.new_zeros(mask.shape).masked_scatter_(mask, listed), mask
    is_given = np.arange(width) < sizes[:, None]
    table = np.zeros(is_given.shape, np.int64)
    table[is_given] = listed
    return table, is_given


class OnPolicyData:
    """One policy's fragment, with the `advantages` and `value_targets` of its rows.

    If the samples are on a device, so are its tables of rows, and the host orders no minibatch.
    """

    # Whether its critic and its order need those tables on the host.
    looks_up_rows = False

    def __init__(
        self,
        source: StepSource,
        network: PolicyNetwork,
        spec: PolicyGradientSpec,
        critic: Critic = own_critic,
    ) -> None:
        """Find the rows' values, unless acting has."""
        fragment = self.fragment = source.fragment
        self._source, self._network, self._spec, self._critic = source, network, spec, critic
        self._learner = source.learner
        self._learner.estimates[source.key] = self
        # [rows]: what minibatches have in place of the standardised advantages, if anything.
        self._adjusted: Tensor | None = None
        self._has_learned = False
        tensor = self._tensor = source.learner.tensor
        self._actions = tensor(fragment.steps["action"])
        self._is_counted = tensor(source.is_counted)

        self._is_on_device = isinstance(fragment.steps["action"], Tensor) and not (
            self.looks_up_rows or TEAM in source.inputs
        )
        placed: Any = tensor if self._is_on_device else np.asarray
        is_counted, count = placed(source.is_counted), len(source.is_counted)

        # These tables are [units, rows in each]. Without an LSTM, a unit is one row.
        self._rows: Any
        if fragment.memories is not None:
            self._rows, self._is_real = map(placed, fragment.chunk_rows())
        else:
            device = self._learner.device
            rows = torch.arange(count, device=device) if self._is_on_device else np.arange(count)
            self._rows, self._is_real = rows[:, None], rows[:, None] >= 0
        self._is_trained = self._is_real & is_counted[self._rows]
        # [units]: a number for those that must be computed together, as they exchange messages.
        self._parties = _parties(source.inputs[TEAM][self._rows]) if TEAM in source.inputs else None
        # The units that hold a decision.
        has_decision = self._is_trained[:, 0]
        self.trained_units = has_decision.nonzero()[(..., 0) if self._is_on_device else 0]

        # [rows]: under the policy that the probability ratio is measured from.
        self.log_probs = tensor(fragment.steps["log_prob"])
        self._ratios = None
        if "value" in fragment.steps:
            self._values, self._other_values = tensor(fragment.steps["value"]), []
        else:
            self._values, *self._other_values, log_probs = self._evaluate(critic).unbind(1)
            if spec.max_lag:
                # V-trace corrects towards the present policy, which then also anchors the clip.
                self._ratios = (log_probs - self.log_probs).clamp(max=0).exp()
                self.log_probs = log_probs
        self.compute_advantages()

    def compute_advantages(self, final_values: dict[int, float] | None = None) -> None:
        """Set `advantages` and `value_targets`, both [rows of the fragment].

        `final_values` are by sequence. They replace the value 0 at the end of terminated ones.
        """
        fragment, spec, tensor = self.fragment, self._spec, self._tensor
        values, terminated = self._values, fragment.sequences["terminated"].copy()
        if final_values:
            last_rows = tensor(fragment.row_counts.cumsum()[list(final_values)] - 1)
            values = values.index_put((last_rows,), values.new_tensor(list(final_values.values())))
            terminated[list(final_values)] = False
        rewards = tensor(fragment.steps["reward"]) * spec.reward_scale
        self._errors, self.value_targets = self._gae(rewards, values, terminated, spec.gamma)
        self.advantages, self._signal_targets = self._errors, []
        for (label, signal), own in zip(spec.signals.items(), self._other_values, strict=False):
            ends = fragment.sequences["terminated"] & signal.is_episodic
            rewards = tensor(fragment.steps[signal_column(label)])
            advantages, targets = self._gae(rewards, own, ends, signal.gamma or 0)
            self.advantages = self.advantages + advantages
            self._signal_targets.append(targets)
        if baselines := self._other_values[len(spec.signals) :]:
            self.advantages = sum(self._signal_targets, self.value_targets) - sum(baselines)

    def _gae(
        self, rewards: Tensor, values: Tensor, terminated: np.ndarray, gamma: float
    ) -> tuple[Tensor, Tensor]:
        spec, lengths = self._spec, self.fragment.sequences["length"]
        return gae(
            rewards, values, lengths, terminated, gamma, spec.gae_lambda, spec.horizon, self._ratios
        )

    @property
    def values(self) -> Tensor:
        """[rows]: the critic's values, which are 0 after a termination."""
        return self.value_targets - self._errors

    def ratios(self) -> Tensor:
        """Return how much likelier each action has become [rows], or 1 before the last step."""
        return self._final_ratios if self._has_learned else torch.ones_like(self.log_probs)

    @functools.cached_property
    def _final_ratios(self) -> Tensor:
        return (self._evaluate(own_critic)[:, -1] - self.log_probs).exp()

    @torch.no_grad()
    def adjust(self, advantages_of: Callable[[Steps], Tensor]) -> None:
        """Train on the advantages that a function gives for all of the decisions."""
        steps = Steps(self._source)
        given = advantages_of(steps)
        if not isinstance(given, Tensor) or given.shape != (len(steps),):
            found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
            raise RunError(
                f"`adjust_advantages` must return a tensor with a value for each of the "
                f"{len(steps)} steps, not {found}."
            )
        self._adjusted = torch.zeros_like(self.advantages)
        self._adjusted[steps.rows] = given.to(self._adjusted)

    def explained_variance(self) -> float | None:
        """Return the share of all workers' targets' variance that the critic explained, if any."""
        both = torch.stack([self._errors, self.value_targets])
        left, variance = self._learner.moments(both, self._is_counted)[1].flatten().tolist()
        return 1 - left / variance if variance > 1e-12 else None

    def standardised_advantages(self) -> Tensor:
        """Return the advantages [rows], centred and scaled over all workers' decisions."""
        mean, variance = self._learner.moments(self.advantages, self._is_counted)
        least = max(LEAST_DEVIATION, self._spec.advantage_floor)
        return (self.advantages - mean) / variance.sqrt().clamp(min=least)

    @functools.cached_property
    def first_rows(self) -> Any:
        """The first row of each of `trained_units`."""
        return self._rows[self.trained_units, 0]

    def shuffled(self, rng: np.random.Generator) -> Any:
        """Return a random order of the units, by their index in `trained_units`."""
        if not self._is_on_device:
            return rng.permutation(len(self.trained_units))
        device = self._learner.device
        generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
        return torch.randperm(len(self.trained_units), generator=generator, device=device)

    def shuffled_parts(self, count: int, epochs: int, rng: np.random.Generator) -> list[Any]:
        """Return `count` parts for `minibatches` for each epoch. An epoch has every unit once."""
        # The parts with one more unit follow the lower ranks', so the minibatches are even in all.
        is_later = np.arange(self._learner.count) > self._learner.rank
        before = int(self._learner.total(is_later * len(self.trained_units))[self._learner.rank])
        parts = []
        for _ in range(epochs):
            if self._parties is None or not len(self.trained_units):
                split: Any = torch.tensor_split if self._is_on_device else np.array_split
                own = split(self.shuffled(rng), count)
            else:
                parties = labels(self._parties[self.trained_units])
                own = _whole_parties(rng.permutation(parties.max() + 1)[parties], count)
            parts += [own[(index - before) % count] for index in range(count)]
        return parts

    def minibatches(self, parts: Sequence[Any]) -> Iterator[Minibatch]:
        """Yield a minibatch for each part, which lists units by their index in `trained_units`.

        All workers call this together, with equally many parts.
        """
        units, is_given = padded([self.trained_units[part] for part in parts])
        is_trained = (self._is_trained[units] & is_given[..., None]).reshape(len(parts), -1)
        sizes = to_numpy(is_trained.sum(1))
        shares = self._learner.count * sizes / self._learner.total(sizes).clip(min=1)
        masks = self._tensor(is_trained)
        weights = masks / masks.sum(1, keepdim=True).clamp(min=1)
        # These are [minibatches, rows, ...].
        rows = self._tensor(self._rows[units].reshape(len(parts), -1))
        used = self.standardised_advantages() if self._adjusted is None else self._adjusted
        columns = self._actions, self.log_probs, used, self.value_targets
        actions, log_probs, advantages, targets = (column[rows] for column in columns)
        signals = torch.stack(self._signal_targets, 1)[rows] if self._signal_targets else None
        new_log_probs = log_probs.clone()
        self._kept = new_log_probs, log_probs, weights * weights.new_tensor(shares)[:, None]
        is_whole = sizes.min() == is_trained.shape[1]
        for index, (numbers, observations, state, critic) in enumerate(
            self._select(units, is_given, self._critic)
        ):
            yield Minibatch(
                rows=numbers,
                observations=observations,
                rnn_state=state,
                critic=critic,
                actions=actions[index],
                log_probs=log_probs[index],
                advantages=advantages[index],
                value_targets=targets[index],
                signal_targets=None if signals is None else signals[index],
                mask=None if is_whole else masks[index],
                weights=weights[index],
                new_log_probs=new_log_probs[index],
                share=float(shares[index]),
                source=self._source,
            )
        self._has_learned = True

    def log_ratios(self) -> tuple[Tensor, Tensor]:
        """Return the log-ratios that the last `minibatches` had, and their weights in a mean."""
        new_log_probs, log_probs, weights = self._kept
        return (new_log_probs - log_probs).where(weights > 0, 0), weights / weights.sum()

    @torch.no_grad()
    def _evaluate(self, critic: Critic) -> Tensor:
        """Return [rows, heads + 1]: the critic's values, and the actions' log-probabilities."""
        # A GPU takes longer to be given a small pass than to compute it.
        size = max(ROWS_PER_PASS, self._spec.minibatch_size * self._is_on_device)
        count = math.ceil(len(self._rows) / max(1, size // self._rows.shape[1]))
        parties = np.arange(len(self._rows)) if self._parties is None else self._parties
        units, is_given = padded(_whole_parties(parties, count))
        network, results = self._network, []
        for _, observations, rnn_state, values in self._select(units, is_given, critic):
            outputs = network.outputs(observations, rnn_state)
            actions = self._actions.index_select(0, observations.rows)
            log_probs = HybridDistribution(outputs.logits, network.codec).logp(actions)
            results.append(torch.column_stack([values(outputs), log_probs]))
        is_real = to_numpy(self._is_real)[units] & is_given[..., None]
        places = np.empty(len(self._actions), np.int64)
        places[to_numpy(self._rows)[units][is_real]] = np.flatnonzero(is_real)
        return torch.cat(results)[self._tensor(places)]

    def _select(
        self, units: Any, is_given: Any, critic: Critic
    ) -> Iterator[tuple[Any, SelectedRows, Tensor | None, ValueFunction]]:
        """Yield the rows, inputs, first states and critic of each line of a `padded` table."""
        source, memories = self._source, self.fragment.memories
        rows = self._rows[units].reshape(len(units), -1)
        states = None if memories is None else self._tensor(memories[units])
        teams = None
        if self._parties is not None:  # Padding is nobody's teammate.
            is_real = (self._is_real[units] & is_given[..., None]).reshape(rows.shape)
            alone = -1 - np.arange(rows.shape[1])
            teams = self._tensor(np.where(is_real, source.inputs[TEAM][rows], alone))
        for index, (own, values) in enumerate(zip(self._tensor(rows), critic(rows), strict=True)):
            observations = SelectedRows(source.input_tensors, own)
            if teams is not None:
                observations[TEAM] = teams[index]
            yield rows[index], observations, None if states is None else states[index], values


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
