"""Experience as tensors, for reward models and users' losses. Each is computed when first read."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.carried import Cell
from harness.algorithms.joint_steps import JointSteps
from harness.algorithms.step_source import StepSource
from harness.errors import RunError
from harness.policy import inputs as encoding
from harness.policy.description import GLOBAL_STATE

# Values that are nearly equal are not blown up when they are standardised.
LEAST_DEVIATION = 1e-4


def discounted_sums(terms: Tensor, factors: Tensor, longest: int) -> Tensor:
    """Return S [rows], where S[t] = terms[t] + factors[t] × S[t+1].

    Among any `longest` successive factors one must be 0. Each round doubles the terms summed.
    """
    sums, factors = terms.clone(), factors.clone()
    for reach in (1 << power for power in range(int(longest - 1).bit_length())):
        sums[:-reach] += factors[:-reach] * sums[reach:]
        factors[:-reach] = factors[:-reach] * factors[reach:]
    return sums


class Steps:
    """Some of one policy's decisions. Every tensor is [rows, ...]."""

    def __init__(self, source: StepSource, rows: np.ndarray | None = None) -> None:
        """Without `rows`, take all the source's decisions, one sequence after another."""
        self.source = source
        self.rows = np.flatnonzero(source.is_decision) if rows is None else rows
        self._tensor = source.learner.tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray | Tensor) -> "Steps":
        """Return the steps that a slice, a mask or indices choose."""
        chosen = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return Steps(self.source, self.rows[chosen])

    def split(self, size: int) -> Iterator["Steps"]:
        """Yield consecutive parts of at most `size` rows."""
        return (self[start : start + size] for start in range(0, len(self), size))

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        """What the policy's network takes."""
        own = {name: self._tensor(each) for name, each in self.source.inputs_of(self.rows).items()}
        return encoding.InputsWithHistory(own, partial(self.source.history, self.rows))

    @cached_property
    def observations(self) -> dict[str, Tensor]:
        """The observation's parts by name: pixels from 0 to 1, and discrete values one-hot."""
        parts = encoding.seen_parts(self.source.description)
        return {encoding.short_name(part): encoding.encoded(part, self.inputs) for part in parts}

    @cached_property
    def flat(self) -> Tensor:
        """[rows, observation_size]: those parts flattened, side by side."""
        return encoding.join([each.reshape(len(self), -1) for each in self.observations.values()])

    @cached_property
    def next(self) -> "Steps":
        """The same agents at their next observations. Only what is observed is valid there."""
        return Steps(self.source, self.rows + self.source.is_decision[self.rows])

    @cached_property
    def actions(self) -> Tensor:
        """[rows, width]: the index chosen in each branch, and then the continuous actions."""
        return self._column("action")

    @cached_property
    def one_hot_actions(self) -> Tensor:
        """[rows, action_size]: the actions with their branches as one-hots."""
        return encoding.one_hot_actions(self.actions, self.source.description.codec().branches)

    @cached_property
    def logits(self) -> Tensor:
        """[rows, logit_count]: what the actions were drawn from."""
        return self._column("logits")

    @cached_property
    def log_probs(self) -> Tensor:
        """[rows]: the actions' log-probabilities when they were drawn."""
        return self._column("log_prob")

    @cached_property
    def rewards(self) -> Tensor:
        """[rows]: the shaped reward that followed each decision."""
        return self._column("reward")

    @cached_property
    def values(self) -> Tensor:
        """[rows]: the critic's values before this update."""
        return self.source.estimates.values[self.rows]

    @cached_property
    def advantages(self) -> Tensor:
        """[rows]: the advantages in units of reward, neither standardised nor adjusted."""
        return self.source.estimates.advantages[self.rows]

    @cached_property
    def value_targets(self) -> Tensor:
        """[rows]: what the critic learns."""
        return self.source.estimates.value_targets[self.rows]

    @property
    def ratios(self) -> Tensor:
        """[rows]: how much likelier each action is since its policy's turn in this update, or 1."""
        estimates = self.source.learner.estimates.get(self.source.key)
        return estimates.ratios()[self.rows] if estimates else torch.ones_like(self.rewards)

    @cached_property
    def ticks(self) -> Tensor:
        """[rows]: the env step within the episode."""
        return self._column("tick").long()

    @cached_property
    def terminated(self) -> Tensor:
        """[rows]: true for an agent's last decision, unless it was only cut short."""
        is_last = ~self.source.is_decision[self.next.rows]
        return self._of_sequences("terminated") & self._tensor(is_last)

    @cached_property
    def episodes(self) -> Tensor:
        """[rows]: the episode's id."""
        return self._of_sequences("episode_id")

    @cached_property
    def teams(self) -> Tensor:
        """[rows]: the index of the agent's team."""
        return self._of_sequences("group")

    @cached_property
    def agents(self) -> Tensor:
        """[rows]: the agent's index, which is its column in `all`."""
        return self._tensor(self.source.column_of[self.rows]).long()

    @cached_property
    def global_state(self) -> Tensor:
        """[rows, ...]: the game's global state, with pixels from 0 to 1."""
        if GLOBAL_STATE not in self.source.fragment.steps:
            raise RunError(
                "To read `global_state`, set `sees_global_state = True` in the class's Settings."
            )
        return encoding.as_floats(self._column(GLOBAL_STATE))

    @cached_property
    def all(self) -> JointSteps:
        """Every agent of the episode at the same env step."""
        source = self.source
        return JointSteps(source, source.frames.rows[source.frame_of[self.rows]], Steps)

    @cached_property
    def all_next(self) -> JointSteps:
        """Every agent at the next env step at which any has an observation."""
        source = self.source
        return JointSteps(source, source.frames.rows_after(source.frame_of[self.rows]), Steps)

    def discounted_sums(self, values: Tensor, factor: float) -> Tensor:
        """Return Σ factor^k × `values` [rows], over each agent's decisions from this one on.

        The sums end with the agent's last decision in this update. They pass on no gradient.
        """
        is_decision, rows = self._tensor(self.source.is_decision), self._tensor(self.rows)
        spread = torch.zeros_like(is_decision, dtype=torch.float64)
        spread[rows] = values.detach().to(spread)
        longest = self.source.fragment.row_counts.max()
        return discounted_sums(spread, factor * is_decision.double(), longest)[rows].float()

    def standardised(self, values: Tensor, where: Tensor | None = None, floor: float = 0) -> Tensor:
        """Return `values` [rows, ...] with mean 0 and deviation 1 over all workers.

        All must call this together. Values outside the mask `where` do not count, and become 0.
        Values whose deviation is below `floor` are divided by that instead.
        """
        is_counted = self._tensor(self.source.is_counted[self.rows])
        where = torch.ones_like(values, dtype=torch.bool) if where is None else where
        counted = where & is_counted.view(-1, *[1] * (values.ndim - 1))
        mean, variance = self.source.learner.moments(values.detach().flatten(), counted.flatten())
        deviation = variance.sqrt().clamp(min=max(LEAST_DEVIATION, floor))
        return ((values - mean) / deviation).where(where, 0)

    def unroll(self, name: str, cell: Cell, inputs: Tensor, size: int) -> Tensor:
        """Return each agent's state [rows, size] after each decision, from `inputs` [rows, ...].

        A state is zeros when the agent's episode begins, and each decision makes it
        `cell(input, state)`. It goes on under this `name` in the next update, without its gradient.
        """
        source = self.source
        is_whole = np.array_equal(self.rows, np.flatnonzero(source.is_decision))
        if not is_whole or len(inputs) != len(self):
            raise RunError(
                f"To unroll `{name}`, take all of a policy's steps, and an input for each. "
                "Choose rows from the result."
            )
        series, sequences = (source.key[0], name, size), source.fragment.sequences
        return source.learner.carried.unroll(series, sequences, cell, inputs, bool(source.share))

    def _column(self, name: str) -> Tensor:
        return self._tensor(self.source.fragment.steps[name][self.rows])

    def _of_sequences(self, name: str) -> Tensor:
        source = self.source
        return self._tensor(source.fragment.sequences[name][source.sequence_of[self.rows]])
