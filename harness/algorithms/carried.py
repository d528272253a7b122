"""Runs a recurrence over each agent's decisions, and carries its state from update to update."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from harness.data.trajectories import labels, positions
from harness.errors import RunError
from harness.store.formats import Arrays

# Takes some agents' inputs [agents, ...] and states [agents, size], and returns their next states.
Cell = Callable[[Tensor, Tensor], Tensor]
# A policy, the name of a state, and its size.
Series = tuple[str, str, int]
# By an agent's episode and track: for how many updates it has been absent, and its state.
States = dict[tuple[int, int], tuple[int, bytes]]

# Nothing reports an episode that was abandoned, so its states are dropped after so many updates.
_LONGEST_ABSENCE = 100


class CarriedStates:
    """The states that a worker's agents had when the last update's experience ended."""

    def __init__(self) -> None:
        self._kept: dict[Series, States] = {}
        self._next: dict[Series, States] = {}

    def unroll(
        self, series: Series, sequences: Arrays, cell: Cell, inputs: Tensor, is_own: bool
    ) -> Tensor:
        """Return the state after each decision of these `sequences`, as [decisions, size].

        Until `end_update`, every call begins with the same states. Those of borrowed sequences,
        which are not `is_own`, are not carried on.
        """
        # An agent may have several sequences. The agents with the most decisions come first.
        agents = labels(sequences["episode_id"], sequences["track"])
        lengths = np.bincount(agents, sequences["length"]).astype(np.int64)
        agents = np.argsort(np.argsort(-lengths, kind="stable"))[agents]
        lengths = -np.sort(-lengths)
        by_agent = np.argsort(agents.repeat(sequences["length"]), kind="stable")
        times = positions(lengths)
        by_time = torch.from_numpy(by_agent[np.argsort(times, kind="stable")]).to(inputs.device)
        latest = np.zeros(len(lengths), np.int64)
        np.maximum.at(latest, agents, np.arange(len(agents)))
        episodes, tracks = (sequences[key][latest].tolist() for key in ("episode_id", "track"))
        keys = list(zip(episodes, tracks, strict=True))

        kept, size = self._kept.get(series, {}), series[2]
        stored = b"".join(kept[key][1] if key in kept else bytes(4 * size) for key in keys)
        ends = np.frombuffer(stored, np.float32).reshape(-1, size).copy()
        state, states = torch.tensor(ends, device=inputs.device), []
        for step in inputs[by_time].split(np.bincount(times).tolist()):
            states.append(state := cell(step, state[: len(step)]))
            if getattr(state, "shape", None) != (len(step), size):
                raise RunError(f"The cell of `{series[1]}` must return a state [agents, {size}].")
        result = torch.cat(states)[by_time.argsort()]

        lasts = by_agent[lengths.cumsum()[lengths > 0] - 1]
        ends[: len(lasts)] = result.detach()[lasts].float().cpu().numpy()
        later = {k: (age + 1, own) for k, (age, own) in kept.items() if age < _LONGEST_ABSENCE}
        for key, end, is_open in zip(keys, ends, sequences["is_open"][latest], strict=True):
            if is_open and is_own:
                later[key] = 0, end.tobytes()
            elif is_own:
                later.pop(key, None)
        self._next[series] = later
        return result

    def end_update(self) -> None:
        """Let the next update begin with the states that this one has reached."""
        self._kept |= self._next
        self._next = {}

    def save(self) -> list[tuple[Series, States]]:
        """Return the states as plain data, which is never changed later."""
        return list(self._kept.items())

    def restore(self, saved: Iterable[tuple[Series, States]]) -> None:
        """Take in what all workers have saved, since an agent's game may have another worker."""
        for series, states in saved:
            own = self._kept.setdefault(series, {})
            own |= {key: min(each, own.get(key, each)) for key, each in states.items()}
