"""What DQN and SAC share: a buffer of past transitions, and target networks."""

import numpy as np

from harness.algorithms.common.returns import n_step_returns
from harness.data.trajectories import Fragment
from harness.store.formats import Arrays


class ReplayBuffer:
    """A ring of a fragment's rows. A row's successors are newer, so they outlast it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inputs: Arrays = {}
        self._steps: Arrays = {}
        self._added = 0
        self._decisions = np.empty(0, int)

    def __len__(self) -> int:
        return len(self._decisions)

    def add(self, fragment: Fragment, gamma: float, n_step: int) -> None:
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
        """The inputs, the steps, and the inputs that came next."""
        rows = self._decisions[rng.integers(len(self), size=size)]
        steps = {name: column[rows] for name, column in self._steps.items()}
        now, later = (
            {name: column[places] for name, column in self._inputs.items()}
            for places in (rows, (rows + steps["ahead"]) % self._capacity)
        )
        return now, steps, later
