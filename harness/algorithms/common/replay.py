"""The replay buffer of single agents' n-step transitions."""

import numpy as np

from harness.algorithms.common.returns import n_step_returns
from harness.data.trajectories import Fragment
from harness.store.formats import Arrays


class ReplayBuffer:
    """A ring that holds the last `capacity` rows of fragments, bootstrap rows included.

    Each observation is stored once. A transition's next observation is a later row, which is
    newer and so is overwritten later.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inputs: Arrays = {}
        self._steps: Arrays = {}
        self._added = 0
        self._decisions = np.empty(0, int)

    def __len__(self) -> int:
        """Return the number of transitions that can be sampled."""
        return len(self._decisions)

    def add(self, fragment: Fragment, gamma: float, n_step: int) -> None:
        """Store a fragment's decisions, with their `n_step_returns`."""
        steps = {"action": fragment.steps["action"], **n_step_returns(fragment, gamma, n_step)}
        count = min(self._capacity, len(steps["action"]))
        places = (self._added + np.arange(count)) % self._capacity
        for ring, table in [(self._inputs, fragment.inputs), (self._steps, steps)]:
            for name, column in table.items():
                if name not in ring:
                    ring[name] = np.zeros((self._capacity, *column.shape[1:]), column.dtype)
                ring[name][places] = column[-count:]
        self._added += count
        self._decisions = np.flatnonzero(self._steps["ahead"])

    def sample(self, size: int, rng: np.random.Generator) -> tuple[Arrays, Arrays, Arrays]:
        """Return the inputs, steps and next inputs of `size` transitions, drawn with replacement.

        Each array is [size, ...]. The steps have `action` and the keys of `n_step_returns`.
        """
        rows = self._decisions[rng.integers(len(self), size=size)]
        steps = {name: column[rows] for name, column in self._steps.items()}
        inputs, next_inputs = (
            {name: column[places] for name, column in self._inputs.items()}
            for places in (rows, (rows + steps["ahead"]) % self._capacity)
        )
        return inputs, steps, next_inputs
