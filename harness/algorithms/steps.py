"""Experience as tensors, for reward models and users' losses. Each is computed when first read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.carried import Cell
from harness.algorithms.frames import NOBODY, Frames
from harness.algorithms.learner_info import Estimates, LearnerInfo
from harness.data.trajectories import Fragment, take
from harness.errors import RunError
from harness.policy import inputs as encoding
from harness.policy.description import GLOBAL_STATE, TEAM, PolicyDescription
from harness.policy.tiles import TiledImages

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


class StepSource:
    """One policy's fragment on a learner, and what `Steps` of it have in common."""

    def __init__(
        self,
        fragment: Fragment,
        description: PolicyDescription,
        learner: LearnerInfo,
        everyone: Mapping[str, Sequence[Fragment]] | None = None,
        policy: str = "",
        index: int = 0,
    ) -> None:
        """`index` is the fragment's place in `everyone[policy]`."""
        self.key = policy, index
        self.fragment = fragment
        self.description = description
        self.learner = learner
        self._everyone = everyone
        # What these rows count for among all workers'. It is 0 for borrowed ones.
        self.share = learner.share(policy)

    def decisions(self) -> "Steps":
        """Return all its decisions, one sequence after another."""
        return Steps(self, np.flatnonzero(self.is_decision))

    @cached_property
    def is_decision(self) -> np.ndarray:
        """[rows]: false for the bootstrap rows."""
        return self.fragment.is_decision()

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        """All that the policy's network takes on a learner, by name."""
        fragment, inputs = self.fragment, dict(self.fragment.inputs)
        if TEAM in inputs:
            inputs[TEAM] = fragment.team_steps()
        if self.description.traits.global_state_shape:
            inputs[GLOBAL_STATE] = fragment.steps[GLOBAL_STATE]
        return inputs

    @cached_property
    def is_counted(self) -> np.ndarray:
        """[rows]: true for the decisions, unless they are borrowed."""
        return self.is_decision & bool(self.share)

    @cached_property
    def input_tensors(self) -> dict[str, Tensor]:
        """`inputs` on the learner's device."""
        return {name: self.learner.tensor(column) for name, column in self.inputs.items()}

    def inputs_of(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the `inputs` of some rows, with all images as pixels."""
        chosen = take(self.inputs, rows).items()
        return {n: each.pixels() if isinstance(each, TiledImages) else each for n, each in chosen}

    def history(self, rows: np.ndarray) -> encoding.History:
        """Return the chunks that these rows lie in, with the memories that they began with."""
        fragment, tensor = self.fragment, self.learner.tensor
        if fragment.memories is None:
            raise RunError("These steps are of a policy without a memory, so none can be unrolled.")
        all_rows, is_real = fragment.chunk_rows()
        chunks, offsets = np.divmod(np.flatnonzero(is_real)[rows], fragment.chunk_length)
        needed, order = np.unique(chunks, return_inverse=True)
        inputs = self.inputs_of(all_rows[needed].ravel())
        if TEAM in inputs:  # Padding is nobody's teammate.
            alone = -1 - np.arange(len(inputs[TEAM]))
            inputs[TEAM] = np.where(is_real[needed].ravel(), inputs[TEAM], alone)
        return encoding.History(
            {name: tensor(each) for name, each in inputs.items()},
            tensor(fragment.memories[needed]),
            tensor(order * fragment.chunk_length + offsets),
        )

    @property
    def estimates(self) -> Estimates:
        """Its values and advantages in this update."""
        if self.key not in self.learner.estimates:
            raise RunError(
                f"There are no values or advantages for all who play as {self.key[0]}. Only Ppo "
                "and its subclasses have them, after the reward models have run. For guests and "
                "frozen policies they also need a critic that is not central."
            )
        return self.learner.estimates[self.key]

    @cached_property
    def sequence_of(self) -> np.ndarray:
        """[rows]: the index of each row's sequence."""
        counts = self.fragment.row_counts
        return np.repeat(np.arange(len(counts)), counts)

    @cached_property
    def others(self) -> list["StepSource"]:
        """A source for each fragment of the whole update."""
        if self._everyone is None:
            raise RunError(
                "To read `all` or `all_next`, set `sees_all_agents = True` in the class's Settings."
            )
        return [
            StepSource(each, self.learner.descriptions[policy], self.learner, None, policy, index)
            for policy, fragments in self._everyone.items()
            for index, each in enumerate(fragments)
        ]

    @cached_property
    def frames(self) -> Frames:
        """The frames of the whole update."""
        return Frames([each.fragment for each in self.others], len(self.description.agents))

    @cached_property
    def frame_of(self) -> np.ndarray:
        """[rows]: each row's place in `frames`."""
        return self.frames.find(self.fragment.by_row("episode_id"), self.fragment.steps["tick"])

    @cached_property
    def column_of(self) -> np.ndarray:
        """[rows]: the column of each row's agent in `frames`."""
        if self._everyone is None:
            return self.fragment.by_row("agent")
        tracks = np.concatenate([each.fragment.by_row("track") for each in self.others])
        rows = self.frames.rows[self.frame_of]
        is_own = (rows != NOBODY) & (tracks[rows] == self.fragment.by_row("track")[:, None])
        return is_own.argmax(1)


class Steps:
    """Some of one policy's decisions. Every tensor is [rows, ...]."""

    def __init__(self, source: StepSource, rows: np.ndarray) -> None:
        self.source = source
        self.rows = rows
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
    def all(self) -> "JointSteps":
        """Every agent of the episode at the same env step."""
        source = self.source
        return JointSteps(source, source.frames.rows[source.frame_of[self.rows]])

    @cached_property
    def all_next(self) -> "JointSteps":
        """Every agent at the next env step at which any has an observation."""
        source = self.source
        return JointSteps(source, source.frames.rows_after(source.frame_of[self.rows]))

    def discounted_sums(self, values: Tensor, factor: float) -> Tensor:
        """Return Σ factor^k × `values` [rows], over each agent's decisions from this one on.

        The sums end with the agent's last decision in this update. They pass on no gradient.
        """
        is_decision, rows = self._tensor(self.source.is_decision), self._tensor(self.rows)
        spread = torch.zeros_like(is_decision, dtype=torch.float64)
        spread[rows] = values.detach().to(spread)
        longest = self.source.fragment.row_counts.max()
        return discounted_sums(spread, factor * is_decision.double(), longest)[rows].float()

    def standardised(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Return `values` [rows, ...] with mean 0 and deviation 1 over all workers.

        All must call this together. Values outside the mask `where` do not count, and become 0.
        """
        is_counted = self._tensor(self.source.is_counted[self.rows])
        where = torch.ones_like(values, dtype=torch.bool) if where is None else where
        counted = where & is_counted.view(-1, *[1] * (values.ndim - 1))
        mean, variance = self.source.learner.moments(values.detach().flatten(), counted.flatten())
        return ((values - mean) / variance.sqrt().clamp(min=LEAST_DEVIATION)).where(where, 0)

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


class JointSteps:
    """All agents at the times of some steps. Every tensor is [rows, agents, ...].

    An agent that has no observation at that time has zeros. Where agents' spaces differ, their
    tensors are padded with zeros to the largest shape.
    """

    def __init__(self, source: StepSource, table: np.ndarray) -> None:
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

    def _gather(self, read: Callable[[Steps], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        starts = self._source.frames.starts
        parts: dict[str, list[tuple[tuple[Tensor, ...], Tensor]]] = {}
        for source, start, end in zip(self._source.others, starts, starts[1:], strict=False):
            where = np.nonzero((self._table >= start) & (self._table < end))
            # One row is always read, so that the shapes do not depend on who is present.
            rows = np.append(self._table[where] - start, 0)
            for name, values in read(Steps(source, rows)).items():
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
