"""The replay buffer of whole teams' steps, for networks with a memory and without."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.common.replay import Ring
from harness.algorithms.common.returns import n_step_sums
from harness.algorithms.frames import NOBODY, Frames
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.step_source import StepSource
from harness.data.trajectories import labels, positions
from harness.errors import RunError
from harness.policy.description import GLOBAL_STATE, TEAM
from harness.policy.network import PolicyNetwork
from harness.store.checkpoints import with_prefix
from harness.store.formats import Arrays


@dataclass(frozen=True)
class Members:
    """The agents that one policy played in some windows, as sequences for its network."""

    # [members × frames, ...]. Each member's rows come first, and padding follows them.
    inputs: dict[str, Tensor]
    # [members, state size]: the memory before each one's first row. None without a memory.
    rnn_state: Tensor | None
    # [members × frames, branches]
    actions: Tensor
    # [members × frames]: each row's place in a flat [windows, frames, agents], and whether it is
    # no padding.
    places: Tensor
    is_real: Tensor


@dataclass(frozen=True)
class TeamWindows:
    """A minibatch of windows, each of which is some frames of one team.

    The first `steps` frames of a window are trained on. Without a memory that is one, and the only
    other frame is the one that its target bootstraps from.
    """

    members: dict[str, Members]
    # [windows, frames, agents]: who made a decision, and who had an observation and was not over.
    acted: Tensor
    alive: Tensor
    # [windows, frames, ...], if the buffer keeps it.
    global_state: Tensor | None
    # These are [windows, steps]. The rewards and discounts are those of an n-step target, and
    # `targets` is the frame of the window that it bootstraps from.
    is_trained: Tensor
    rewards: Tensor
    discounts: Tensor
    targets: Tensor


class JointReplay(Ring):
    """A ring of frames. A frame is one team at one tick, with a column for each agent of the game.

    The team's reward is the sum of its members' rewards, divided by the size of the team.
    """

    def __init__(
        self,
        networks: Mapping[str, PolicyNetwork],
        learner: LearnerInfo,
        agent_steps: int,
        keeps_global_state: bool,
        n_step: int,
    ) -> None:
        self._networks = networks
        self._learner = learner
        self._keeps_global_state = keeps_global_state
        teams = np.array(learner.teams)
        self._team_sizes = np.bincount(teams)[teams]
        recurrent = [each.description for each in networks.values() if each.rnn_state_size]
        self._has_memory = bool(recurrent)
        # The frames of a window that are trained on.
        self.steps = min((each.network.sequence_length for each in recurrent), default=1)
        super().__init__(max(2, int(agent_steps / self._team_sizes.mean())))
        # Policies with the same spaces share their rings, so these are by name, shape and type.
        self._shared: dict[str, np.ndarray] = {}
        self._by_policy: dict[str, dict[str, np.ndarray]] = {name: {} for name in networks}
        self._by_frame: dict[str, np.ndarray] = {}
        self._starts = np.empty(0, int)
        self._n_step = n_step

    def __len__(self) -> int:
        """Return the number of decisions that it holds."""
        return int(self._by_frame["acted"].sum()) if self._by_frame else 0

    def add(self, sources: Mapping[str, StepSource], gamma: float) -> None:
        """Store an update's rows, which are by policy."""
        fragments = [source.fragment for source in sources.values()]
        frames = Frames(fragments, len(self._team_sizes), by_team=True)
        if frames.rows.shape[1] > len(self._team_sizes):
            raise RunError("A team's value needs all agents to be listed in `possible_agents`.")
        table = self._frame_table(frames, sources, gamma)
        count = len(frames.series)
        first = max(0, count - self._capacity)
        places = (self._added + np.arange(count) - first) % self._capacity
        for name, column in table.items():
            if name not in self._by_frame:
                self._by_frame[name] = np.zeros((self._capacity, *column.shape[1:]), column.dtype)
            self._by_frame[name][places[first:]] = column[first:]
        for (policy, source), start in zip(sources.items(), frames.starts, strict=False):
            rows = start + np.arange(len(source.is_decision))
            at, agents = frames.frame_of[rows], frames.column_of[rows]
            own = np.flatnonzero((frames.rows[at, agents] == rows) & (at >= first))
            for name, column in {
                **source.inputs,
                "action": source.fragment.steps["action"],
            }.items():
                self._ring(policy, name, column)[places[at[own]], agents[own]] = column[own]
            if source.fragment.memories is not None:
                # A window needs each member's memory only before that member's first row in it.
                windows = table["start"].cumsum()[at[own]]
                own = own[np.unique(labels(windows, agents[own]), return_index=True)[1]]
                memories = _memories_before(self._networks[policy], source, own)
                self._ring(policy, "memory", memories)[places[at[own]], agents[own]] = memories
        self._added += count - first
        self._starts = np.flatnonzero(self._by_frame["start"] & (self._by_frame["left"] > 0))

    def sample(self, agent_steps: int, rng: np.random.Generator) -> TeamWindows:
        """Return windows that hold about so many decisions, drawn with replacement."""
        count = max(1, round(agent_steps / (self.steps * self._team_sizes.mean())))
        starts = self._starts[rng.integers(len(self._starts), size=count)]
        by_frame = self._by_frame
        left = by_frame["left"][starts, None]
        if self._has_memory:
            offsets = np.arange(self.steps + self._n_step)[None]
        else:
            offsets = by_frame["ahead"][starts, None] * np.arange(2)
        exists = (offsets <= left)[..., None]
        frames = (starts[:, None] + np.minimum(offsets, left)) % self._capacity
        trained = frames[:, : self.steps]
        targets = np.ones(trained.shape, np.int64)
        if self._has_memory:
            targets = np.arange(self.steps) + by_frame["ahead"][trained]
        players = np.where(exists, by_frame["policy"][frames], NOBODY)
        acted = by_frame["acted"][frames] & exists
        tensor = self._learner.tensor
        return TeamWindows(
            members={
                name: self._members(name, frames, is_own)
                for index, name in enumerate(self._networks)
                if (is_own := players == index).any()
            },
            acted=tensor(acted),
            alive=tensor(by_frame["alive"][frames] & exists),
            global_state=tensor(by_frame["state"][frames]) if self._keeps_global_state else None,
            is_trained=tensor(acted[:, : self.steps].any(2) & (offsets[:, : self.steps] < left)),
            rewards=tensor(by_frame["reward"][trained]),
            discounts=tensor(by_frame["discount"][trained]),
            targets=tensor(targets),
        )

    def _frame_table(
        self, frames: Frames, sources: Mapping[str, StepSource], gamma: float
    ) -> dict[str, np.ndarray]:
        """Return all that is kept by frame, each [frames, ...]."""
        fragments = [source.fragment for source in sources.values()]
        rows = frames.rows
        is_there = rows != NOBODY
        acted = is_there & frames.is_decision[rows]
        alive = is_there & ~frames.is_terminal[rows]
        rewards = np.concatenate([fragment.steps["reward"] for fragment in fragments])
        team_rewards = (rewards[rows] * acted / self._team_sizes).sum(1)
        counts = np.bincount(frames.series)
        indices = [list(self._networks).index(name) for name in sources]
        policies = np.repeat(np.array(indices, np.int16), np.diff(frames.starts))
        table = {
            **n_step_sums(team_rewards, counts, ~alive.any(1), gamma, self._n_step),
            "acted": acted,
            "alive": alive,
            "policy": np.where(is_there, policies[rows], NOBODY),
            "start": positions(counts) % self.steps == 0,
            "left": np.repeat(counts, counts) - 1 - positions(counts),
        }
        if self._keeps_global_state:
            states = np.concatenate([fragment.steps[GLOBAL_STATE] for fragment in fragments])
            table["state"] = states[rows.max(1)]
        return table

    def _ring(self, policy: str, name: str, column: np.ndarray) -> np.ndarray:
        key = f"{column.shape[1:]} {column.dtype}:{name}"
        if key not in self._shared:
            shape = self._capacity, len(self._team_sizes), *column.shape[1:]
            self._shared[key] = np.zeros(shape, column.dtype)
        return self._by_policy[policy].setdefault(name, self._shared[key])

    def _rings(self) -> Arrays:
        rings = {f"frames/{name}": ring for name, ring in self._by_frame.items()}
        # These empty columns say which policy uses which of the shared ones.
        for policy, own in self._by_policy.items():
            keys = [
                key for key, ring in self._shared.items() if own.get(key.partition(":")[2]) is ring
            ]
            rings |= {f"uses/{policy}/{key}": np.zeros((self._capacity, 0)) for key in keys}
        return rings | {f"shared/{key}": ring for key, ring in self._shared.items()}

    def _adopt(self, rings: Arrays) -> None:
        self._by_frame, self._shared = with_prefix("frames/", rings), with_prefix("shared/", rings)
        for key in with_prefix("uses/", rings):
            policy, shared = key.split("/", 1)
            self._by_policy[policy][shared.partition(":")[2]] = self._shared[shared]
        self._starts = np.flatnonzero(self._by_frame["start"] & (self._by_frame["left"] > 0))

    def _members(self, policy: str, frames: np.ndarray, is_own: np.ndarray) -> Members:
        """Return a policy's sequences. `is_own` [windows, frames, agents] says where it played."""
        windows, agents = np.nonzero(is_own.any(1))
        present = is_own[windows, :, agents]
        # An agent need not decide in every frame, and its memory moves on only when it does.
        times = np.argsort(~present, axis=1, kind="stable")
        is_real = np.take_along_axis(present, times, axis=1)
        times = np.where(is_real, times, times[:, :1])
        at = frames[windows[:, None], times].ravel(), agents.repeat(times.shape[1])
        rings = dict(self._by_policy[policy])
        actions, memories = rings.pop("action"), rings.pop("memory", None)
        inputs = {name: ring[at] for name, ring in rings.items()}
        frame_numbers = (windows[:, None] * times.shape[1] + times).ravel()
        if TEAM in inputs:
            inputs[TEAM] = np.where(is_real.ravel(), frame_numbers, -1 - np.arange(times.size))
        tensor = self._learner.tensor
        first = frames[windows, times[:, 0]], agents
        return Members(
            {name: tensor(column) for name, column in inputs.items()},
            None if memories is None else tensor(memories[first]),
            tensor(actions[at]).long(),
            tensor(frame_numbers * is_own.shape[2] + at[1]),
            tensor(is_real.ravel()),
        )


@torch.no_grad()
def _memories_before(network: PolicyNetwork, source: StepSource, rows: np.ndarray) -> np.ndarray:
    """Return the memory [rows, state size] before these rows, from that of each one's chunk."""
    fragment = source.fragment
    assert fragment.memories is not None
    chunks, offsets = np.divmod(positions(fragment.row_counts)[rows], fragment.chunk_length)
    first_chunks = fragment.chunk_counts.cumsum() - fragment.chunk_counts
    memories = fragment.memories[first_chunks[source.sequence_of[rows]] + chunks]
    tensor = source.learner.tensor
    for offset in np.unique(offsets[offsets > 0]).tolist():
        late = offsets == offset
        earlier = (rows[late, None] + np.arange(-offset, 0)).ravel()
        inputs = {name: tensor(column[earlier]) for name, column in source.inputs.items()}
        _, _, state = network(inputs, tensor(memories[late]), critic=False)
        memories[late] = state.cpu().numpy()
    return memories
