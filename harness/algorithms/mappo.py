"""MAPPO (Yu et al., 2022): PPO whose critic also attends to the observations of the whole team.

Each policy has its own critic, loss and optimiser. A critic sees the agents of other policies
through those policies' encoders, and passes no gradient to them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from harness.algorithms.common.minibatches import ROWS_PER_PASS, Minibatch, OnPolicyData
from harness.algorithms.common.returns import gae
from harness.algorithms.common.teams import TeamIndex
from harness.algorithms.frames import NOBODY
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.ppo import Ppo
from harness.data.trajectories import Fragment, TrainBatch
from harness.policy.description import GLOBAL_STATE
from harness.policy.inputs import as_floats
from harness.policy.layers import ACTIVATIONS, SetAttention, initialised
from harness.policy.network import PolicyNetwork, Trunk
from harness.spec.blocks.algorithms import MappoSpec, PolicyGradientSpec

# The size of a teammate's embedding. It is the same for all policies, so that they can mix.
EMBEDDING_SIZE = 64
# Through how many successive terminations a reward is passed back. Beyond that the critic does it.
_CREDIT_ROUNDS = 3


class CentralCritic(nn.Module):
    """The layers that compute what the team adds to the value from an agent's own network."""

    def __init__(self, network: PolicyNetwork, global_state_shape: Sequence[int] | None) -> None:
        super().__init__()
        activation = ACTIVATIONS[network.description.network.activation]
        feed_forward = network.description.with_network(lstm=0, agent_id=False)
        self.encoder = Trunk(feed_forward, network.vector_size, 0)
        self.project = initialised(nn.Linear(self.encoder.size, EMBEDDING_SIZE), gain=1)
        # Each teammate also has a flag for being present, and one for being the agent itself.
        self.attention = SetAttention(
            EMBEDDING_SIZE + 2, network.trunk.size, EMBEDDING_SIZE, activation()
        )
        self.head = nn.Sequential(activation(), initialised(nn.Linear(EMBEDDING_SIZE, 1), gain=0.1))
        self.state_encoder = None
        if global_state_shape is not None:
            self.state_encoder = nn.Sequential(
                initialised(nn.Linear(math.prod(global_state_shape), EMBEDDING_SIZE)),
                activation(),
                initialised(nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE), gain=1),
            )


@dataclass(frozen=True)
class JointBatch:
    """All the rows of an update, from every policy, numbered one fragment after another."""

    teams: TeamIndex
    # `teams.teammate_rows`, on the device.
    teammate_rows: Tensor
    # [rows + 1, EMBEDDING_SIZE], from the weights before the update. The last row is for `NOBODY`.
    embeddings: Tensor


class TeamCritic:
    """One policy's value function during one update."""

    def __init__(self, mappo: "Mappo", joint: JointBatch, start: int, fragment: Fragment) -> None:
        """`start` is the number of the fragment's first row in `joint`."""
        self._mappo = mappo
        self._joint = joint
        self._start = start
        self._stop = start + int(fragment.row_counts.sum())
        self._inputs = {key: mappo.learner.tensor(each) for key, each in fragment.inputs.items()}
        if mappo.central_critic.state_encoder is not None:
            self._states = mappo.learner.tensor(fragment.steps[GLOBAL_STATE])

    def __call__(self, rows: Tensor, features: Tensor) -> Tensor:
        """Return values [rows], from the agent's own `features` and its teammates' embeddings."""
        rows = rows + self._start
        teammates = self._joint.teammate_rows[rows]
        needed, places = teammates.unique(return_inverse=True)
        embeddings = self._joint.embeddings[needed]
        if torch.is_grad_enabled():
            # This policy's rows are encoded again, so that its encoder learns.
            own = ((needed >= self._start) & (needed < self._stop)).nonzero()[:, 0]
            inputs = {key: each[needed[own] - self._start] for key, each in self._inputs.items()}
            embeddings = embeddings.index_put((own,), self._mappo.embed(inputs))
        flags = torch.stack([teammates != NOBODY, teammates == rows[:, None]], dim=2)
        # Plain indexing would add up its gradients in an order that depends on threads' timing.
        members = torch.cat([nn.functional.embedding(places, embeddings), flags], dim=2)
        layers = self._mappo.central_critic
        own_value = self._mappo.network.values(features)
        summary = layers.attention(members, features)
        if layers.state_encoder is not None:
            states = as_floats(self._states[rows - self._start]).reshape(len(rows), -1)
            summary = summary + layers.state_encoder(states)
        return own_value + layers.head(summary)[:, 0]

    def shuffle_by_timestep(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random order of `rows` in which those of one team and time step are adjacent."""
        timestep_ids = self._joint.teams.timestep_ids
        keys = rng.random(len(timestep_ids))
        return keys[timestep_ids[rows + self._start]].argsort(kind="stable")


class Mappo(Ppo):
    """PPO with a `TeamCritic` in place of the network's own value."""

    Settings = MappoSpec

    def __init__(
        self, spec: MappoSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        state_shape = learner.global_state_shape if spec.global_state else None
        self.aux_modules = self.central_critic = CentralCritic(self.network, state_shape)

    @classmethod
    def prepare_batches(cls, batches: Mapping[Self, TrainBatch]) -> dict[Self, OnPolicyData]:
        """Embed every agent's rows, then compute each policy's advantages with its critic."""
        trained = [(own, each) for own in batches for each in batches[own].fragments.values()]
        critic_only = [
            (own, each) for own in batches for each in batches[own].critic_only.get(own.policy, ())
        ]
        joint = _join(trained + critic_only)
        prepared = {}
        start = 0
        for own, fragment in trained:
            critic = TeamCritic(own, joint, start, fragment)
            prepared[own] = OnPolicyData(
                own.source(batches[own], own.policy), own.network, own.spec, critic
            )
            start += int(fragment.row_counts.sum())
        if len(joint.teams.early_terminated):
            returns = [_truncated_returns(each, own.spec) for own, each in critic_only]
            _assign_posthumous_credit(joint.teams, list(prepared.values()), returns)
        return prepared

    def prepare_batch(self, batch: TrainBatch) -> OnPolicyData:
        return self.prepare_batches({self: batch})[self]

    def minibatches(self, data: OnPolicyData, count: int, seed: int) -> Iterator[Minibatch]:
        """Keep a team's rows together, so that each observation is encoded about once an epoch.

        Every learner has the whole batch, and takes its own slice of each minibatch.
        """
        critic = data.critic
        learner = self.learner
        rng = np.random.default_rng(seed)
        assert isinstance(critic, TeamCritic)

        def parts() -> Iterator[np.ndarray]:
            for _ in range(self.spec.epochs):
                for part in np.array_split(critic.shuffle_by_timestep(data.first_rows, rng), count):
                    can_split = len(part) >= learner.count
                    yield np.array_split(part, learner.count)[learner.rank] if can_split else part

        return data.minibatches(parts())

    def embed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the embeddings [rows, EMBEDDING_SIZE] of this policy's observations."""
        prepared = self.network.prepare(inputs)._replace(prev_action=None)
        return self.central_critic.project(self.central_critic.encoder(prepared, None)[0])


@torch.no_grad()
def _join(fragments: Sequence[tuple[Mappo, Fragment]]) -> JointBatch:
    """Find the teams among these fragments, and embed each with its own policy's encoder."""
    teams = TeamIndex([fragment for _, fragment in fragments])
    learner = fragments[0][0].learner
    parts = []
    for own, fragment in fragments:
        seen = {key: each for key, each in fragment.inputs.items() if key.startswith("observation")}
        for start in range(0, fragment.row_counts.sum(), ROWS_PER_PASS):
            rows = slice(start, start + ROWS_PER_PASS)
            parts.append(own.embed({key: learner.tensor(each[rows]) for key, each in seen.items()}))
    embeddings = torch.cat([*parts, parts[0].new_zeros(1, EMBEDDING_SIZE)])
    return JointBatch(teams, learner.tensor(teams.teammate_rows), embeddings)


def _assign_posthumous_credit(
    teams: TeamIndex, trained: Sequence[OnPolicyData], critic_only_returns: Sequence[np.ndarray]
) -> None:
    """Credit an agent that terminates early with the mean of what its teammates go on to earn."""
    for _ in range(_CREDIT_ROUNDS):
        targets = np.concatenate([*(data.value_targets for data in trained), *critic_only_returns])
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
    rewards = fragment.steps["reward"] * spec.reward_scale
    sequences = fragment.sequences
    values = np.zeros(len(rewards))
    _, returns = gae(rewards, values, sequences["length"], sequences["terminated"], spec.gamma, 1)
    return returns
