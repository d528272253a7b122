"""A fragment on a learner, with what its rows need to be read as `Steps`."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from harness.algorithms.frames import NOBODY, Frames
from harness.algorithms.learner_info import Estimates, LearnerInfo
from harness.data.trajectories import Fragment, take
from harness.errors import RunError
from harness.policy import inputs as encoding
from harness.policy.description import GLOBAL_STATE, TEAM, PolicyDescription
from harness.policy.tiles import TiledImages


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
