"""What MAPPO and MA-POCA share: PPO whose critic sees a whole team."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch

from harness.algorithms.common.minibatches import Critic, OnPolicyData
from harness.algorithms.common.returns import gae
from harness.algorithms.common.teams import TeamIndex
from harness.algorithms.ppo import Ppo
from harness.data.trajectories import Fragment, TrainBatch
from harness.errors import RunError
from harness.spec.blocks.algorithms import PolicyGradientSpec

# Through how many successive terminations a reward is passed back. Beyond that the critic does it.
_CREDIT_ROUNDS = 3


class TeamData(OnPolicyData):
    """A policy's data, whose rows are those of `teams` from `start` on."""

    looks_up_rows = True
    teams: TeamIndex
    start: int

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Keep a team's units of one time step adjacent, so that each is encoded about once."""
        timestep_ids = self.teams.timestep_ids
        keys = rng.random(len(timestep_ids))
        return keys[timestep_ids[self.first_rows + self.start]].argsort(kind="stable")


class TeamPpo(Ppo):
    """Each policy has its own critic, loss and optimiser, but they are updated together."""

    @classmethod
    @abstractmethod
    def critics(
        cls, fragments: Sequence[tuple[Self, Fragment]], teams: TeamIndex, starts: Sequence[int]
    ) -> list[Critic]:
        """Return the critics of the first fragments, whose rows in `teams` have these starts."""

    @classmethod
    def prepare_batches(cls, batches: Mapping[Self, TrainBatch]) -> dict[Self, OnPolicyData]:
        """Find the teams among all agents' rows, then compute each policy's advantages."""
        if any(own.spec.needs.joint_loss for own in batches):
            raise RunError("A central critic cannot have joint_loss. Extend Ppo for that.")
        trained = [(own, each) for own in batches for each in batches[own].fragments.values()]
        critic_only = [
            (own, each) for own in batches for each in batches[own].critic_only.get(own.policy, ())
        ]
        teams = TeamIndex([fragment for _, fragment in trained + critic_only])
        starts = np.cumsum([0, *(each.row_counts.sum() for _, each in trained)])[:-1].tolist()
        critics = cls.critics(trained + critic_only, teams, starts)
        prepared: dict[Self, TeamData] = {}
        for (own, _), critic, start in zip(trained, critics, starts, strict=True):
            source = own.source(batches[own], own.policy)
            prepared[own] = TeamData(source, own.network, own.spec, critic)
            prepared[own].teams, prepared[own].start = teams, start
        if len(teams.early_terminated):
            returns = [_truncated_returns(each, own.spec) for own, each in critic_only]
            _assign_posthumous_credit(teams, list(prepared.values()), returns)
        return dict(prepared)

    def prepare_batch(self, batch: TrainBatch) -> OnPolicyData:
        return self.prepare_batches({self: batch})[self]


def _assign_posthumous_credit(
    teams: TeamIndex, trained: Sequence[OnPolicyData], critic_only_returns: Sequence[np.ndarray]
) -> None:
    """Credit an agent that terminates early with the mean of what its teammates go on to earn."""
    for _ in range(_CREDIT_ROUNDS):
        targets = torch.cat([data.value_targets for data in trained]).cpu().numpy()
        targets = np.concatenate([targets, *critic_only_returns])
        values = teams.posthumous_values(targets)
        first = 0
        for data in trained:
            count = len(data.fragment.sequences["length"])
            own = (teams.early_terminated >= first) & (teams.early_terminated < first + count)
            sequences = teams.early_terminated[own] - first
            data.compute_advantages(dict(zip(sequences, values[own], strict=True)))
            first += count


def _truncated_returns(fragment: Fragment, spec: PolicyGradientSpec) -> np.ndarray:
    """Return discounted returns [rows] up to the fragment's end, for agents that have no critic."""
    rewards = torch.from_numpy(fragment.steps["reward"] * spec.reward_scale)
    lengths, terminated = fragment.sequences["length"], fragment.sequences["terminated"]
    return gae(rewards, torch.zeros_like(rewards), lengths, terminated, spec.gamma, 1)[1].numpy()
