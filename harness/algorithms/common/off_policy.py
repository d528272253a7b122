"""What DQN and SAC share: learning from a replay buffer, with a target network."""

import copy
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from harness.algorithms.base import Algorithm, MinibatchT
from harness.algorithms.common.replay import ReplayBuffer, Ring, WindowReplay
from harness.algorithms.common.returns import n_step_returns, n_step_sums
from harness.algorithms.learner_info import LearnerInfo
from harness.data.trajectories import Fragment, TrainBatch, signal_column, take
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import OffPolicySpec
from harness.store.formats import Arrays

ModuleT = TypeVar("ModuleT", bound=nn.Module)
RingT = TypeVar("RingT", bound=Ring)
SpecT = TypeVar("SpecT", bound=OffPolicySpec)


@dataclass(frozen=True)
class Windows:
    """The runs of steps that a minibatch's transitions lie in, for a network with a memory."""

    # [windows × length, ...], one window after another.
    inputs: dict[str, Tensor]
    # [windows, state size]: the memory that the agent had before each.
    rnn_state: Tensor
    # [transitions]: the rows of their observations, and of their next observations.
    now: Tensor
    later: Tensor


@dataclass(slots=True)
class Transitions:
    """A minibatch of n-step transitions. Tensors are [rows, ...]."""

    observations: dict[str, Tensor]
    actions: Tensor
    # The discounted sum of the n rewards, times `reward_scale`.
    rewards: Tensor
    # The factor for the value of `next_observations`: γ^n, or 0 after a termination.
    discounts: Tensor
    next_observations: dict[str, Tensor]
    # The rewards and discounts of each of the spec's `signals`.
    signals: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    windows: Windows | None = None

    def run(
        self, network: PolicyNetwork, later: bool = False, critic: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and with `critic` the values, for the observations or the next ones."""
        if (windows := self.windows) is None:
            inputs = self.next_observations if later else self.observations
            outputs = network.outputs(inputs, critic=critic)
            return outputs.logits, outputs.values
        outputs = network.outputs(windows.inputs, windows.rnn_state, critic)
        rows = windows.later if later else windows.now
        values = outputs.values.index_select(0, rows) if critic else outputs.values
        return outputs.logits.index_select(0, rows), values


class TargetAlgorithm(Algorithm[SpecT, RingT, MinibatchT]):
    """Adds each batch to a replay buffer, samples that, and lets target networks follow.

    Each worker keeps the rows that it has played, in its share of `replay_size`.
    """

    def __init__(
        self, spec: SpecT, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self._online_and_target: list[tuple[nn.Module, nn.Module]] = []
        self._weight_pairs: list[tuple[Tensor, Tensor]] = []
        self._capacity = max(2, spec.replay_size // learner.count)
        self.buffer = self.make_buffer(self._capacity)
        # The decisions in this worker's buffer and in all of them.
        self._held = self._held_by_all = 1

    @abstractmethod
    def make_buffer(self, agent_steps: int) -> RingT:
        """Return an empty buffer with room for so many decisions."""

    @abstractmethod
    def store(self, batch: TrainBatch, buffer: RingT) -> None:
        """Add a batch to a buffer."""

    def make_target(self, online_network: ModuleT) -> ModuleT:
        """Return a frozen copy that moves towards `online_network` by `tau` after each step."""
        target = copy.deepcopy(online_network).requires_grad_(False)
        self._online_and_target.append((online_network, target))
        self._weight_pairs += zip(online_network.parameters(), target.parameters(), strict=True)
        return target

    def count_minibatches(self, agent_steps: int, units: int, agent_steps_before: int) -> int:
        """Return the gradient steps due, counted from the warm-up so that fractions add up."""
        spec = self.spec

        def steps_by(total: int) -> int:
            return math.floor(max(0, total - spec.warmup) / spec.agent_steps_per_gradient)

        return steps_by(agent_steps_before + agent_steps) - steps_by(agent_steps_before)

    def prepare_batch(self, batch: TrainBatch) -> RingT:
        buffer = self.buffer
        if self.learner.share(*self.networks):
            self.store(batch, buffer)
        elif not len(buffer):  # Borrowed rows are not kept, but there must be some to sample.
            buffer = self.make_buffer(self._capacity)
            self.store(batch, buffer)
        self._held = len(self.buffer)
        self._held_by_all = int(self.learner.total(self._held))
        for online, target in self._online_and_target:  # These are the normalisers.
            for source, copied in zip(online.buffers(), target.buffers(), strict=True):
                copied.copy_(source)
        return buffer

    def gradient_share(self, minibatch: MinibatchT) -> float:
        """Workers draw equally many rows, so each row counts as its buffer's size."""
        return self.learner.count * self._held / self._held_by_all

    @torch.no_grad()
    def after_step(self) -> None:
        """Move each target towards its online network."""
        for online, target in self._weight_pairs:
            target.lerp_(online, self.spec.tau)

    def batch_statistics(self, data: RingT) -> dict[str, float | None]:
        return {"replay_size": self._held_by_all}


class OffPolicyAlgorithm(TargetAlgorithm[SpecT, ReplayBuffer | WindowReplay, Transitions]):
    """Learns from single agents' transitions."""

    def __init__(
        self, spec: SpecT, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        # For a loss that samples. It is seeded again at each update.
        self.generator = torch.Generator(learner.device)

    def make_buffer(self, agent_steps: int) -> ReplayBuffer | WindowReplay:
        if not (self.network.rnn_state_size or self.spec.signals):
            return ReplayBuffer(agent_steps)
        window = max(self.network.description.network.sequence_length, self.spec.n_step)
        return WindowReplay(max(agent_steps, window + 1))

    def store(self, batch: TrainBatch, buffer: ReplayBuffer | WindowReplay) -> None:
        source = self.source(batch, self.policy)
        fragment = dataclasses.replace(source.fragment, inputs=source.inputs)
        buffer.add(fragment, self.spec.gamma, self.spec.n_step)

    def minibatches(
        self, data: ReplayBuffer | WindowReplay, count: int, seed: int
    ) -> Iterator[Transitions]:
        rng = self.learner.rng(seed)
        self.generator.manual_seed(int(rng.integers(2**31)))
        size = math.ceil(self.spec.minibatch_size / self.learner.count)
        for _ in range(count):
            if isinstance(data, WindowReplay):
                yield self._transitions(data.sample(size, rng))
                continue
            observations, steps, next_observations = map(self._tensors, data.sample(size, rng))
            rewards = steps["reward"] * self.spec.reward_scale
            yield Transitions(
                observations, steps["action"], rewards, steps["discount"], next_observations
            )

    def _transitions(self, fragment: Fragment) -> Transitions:
        """Return each window's first transition, or with a memory all of them."""
        spec, tensor = self.spec, self.learner.tensor
        if spec.signals:
            fragment = self.learner.rewards_anew[self.policy](fragment)
        now = fragment.row_counts.cumsum() - fragment.row_counts
        if fragment.memories is not None:
            now = np.flatnonzero(fragment.is_decision())
        own = take(n_step_returns(fragment, spec.gamma, spec.n_step), now)
        later = now + own["ahead"]
        seen = [self._tensors(take(fragment.inputs, rows)) for rows in (now, later)]
        rewards = tensor(own["reward"]) * spec.reward_scale
        actions = tensor(fragment.steps["action"][now])
        transitions = Transitions(seen[0], actions, rewards, tensor(own["discount"]), seen[1])
        is_terminal = fragment.by_row("terminated") & ~fragment.is_decision()
        for label, signal in spec.signals.items():
            ends = is_terminal & signal.is_episodic
            column = fragment.steps[signal_column(label)]
            sums = n_step_sums(column, fragment.row_counts, ends, signal.gamma or 0, spec.n_step)
            transitions.signals.append((tensor(sums["reward"][now]), tensor(sums["discount"][now])))
        if fragment.memories is not None:
            rows, is_real = fragment.chunk_rows()
            places = np.flatnonzero(is_real)
            inputs = self._tensors(take(fragment.inputs, rows.ravel()))
            transitions.windows = Windows(
                inputs, tensor(fragment.memories), tensor(places[now]), tensor(places[later])
            )
        return transitions

    def _tensors(self, table: Arrays) -> dict[str, Tensor]:
        return {name: self.learner.tensor(column) for name, column in table.items()}
