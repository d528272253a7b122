"""MAPPO (Yu et al., 2022): PPO whose critic also attends to the observations of the whole team.

A critic sees the agents of other policies through those policies' encoders, and passes no gradient
to them.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from harness.algorithms.common.minibatches import ROWS_PER_PASS, Critic, ValueFunction, padded
from harness.algorithms.common.teams import TeamIndex
from harness.algorithms.frames import NOBODY
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.team_ppo import TeamPpo
from harness.data.trajectories import Fragment
from harness.policy.description import GLOBAL_STATE
from harness.policy.inputs import SelectedRows, as_floats
from harness.policy.layers import ACTIVATIONS, SetAttention, initialised
from harness.policy.network import NetworkOutputs, PolicyNetwork, Trunk
from harness.spec.blocks.algorithms import MappoSpec

# The size of a teammate's embedding. It is the same for all policies, so that they can mix.
EMBEDDING_SIZE = 64
# The most teammates that one agent's critic attends to. All pairs would cost a team's size squared.
_MOST_SEEN = 16


class CentralCritic(nn.Module):
    """The layers that compute what the team adds to the value from an agent's own network."""

    def __init__(self, network: PolicyNetwork, global_state_shape: Sequence[int] | None) -> None:
        super().__init__()
        activation = ACTIVATIONS[network.description.network.activation]
        self.encoder = Trunk(network.description.feed_forward(), network.vector_size, 0)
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

    # As in `TeamIndex`.
    teammate_rows: np.ndarray
    # [n, EMBEDDING_SIZE], from the weights before the update: of each row, of any large teams'
    # means, and last of `NOBODY`.
    embeddings: Tensor


class TeamCritic:
    """One policy's `Critic` during one update."""

    def __init__(self, mappo: "Mappo", joint: JointBatch, start: int, fragment: Fragment) -> None:
        """`start` is the number of the fragment's first row in `joint`."""
        self._mappo = mappo
        self._joint = joint
        self._start = start
        self._stop = start + int(fragment.row_counts.sum())
        self._inputs = {key: mappo.learner.tensor(each) for key, each in fragment.inputs.items()}
        if mappo.central_critic.state_encoder is not None:
            self._states = mappo.learner.tensor(fragment.steps[GLOBAL_STATE])

    def __call__(self, rows: np.ndarray) -> list[ValueFunction]:
        teammates = self._joint.teammate_rows[rows + self._start]
        flags = np.stack([teammates != NOBODY, teammates == rows[..., None] + self._start], axis=3)
        is_own = (teammates >= self._start) & (teammates < self._stop)
        # Each minibatch takes the embeddings of these rows of the fragment, and then the others'.
        own: list[np.ndarray] = []
        others: list[np.ndarray] = []
        places = np.empty(teammates.shape, np.int64)
        for line, chosen, out in zip(teammates, is_own, places, strict=True):
            for needed, where in [(own, chosen), (others, ~chosen)]:
                distinct, out[where] = np.unique(line[where], return_inverse=True)
                needed.append(distinct)
        own_rows = padded([each - self._start for each in own])[0]
        places += ~is_own * own_rows.shape[1]
        tables = map(self._mappo.learner.tensor, (rows, own_rows, padded(others)[0], places, flags))
        return [functools.partial(self._values, *line) for line in zip(*tables, strict=True)]

    def _values(
        self,
        rows: Tensor,
        own: Tensor,
        others: Tensor,
        places: Tensor,
        flags: Tensor,
        outputs: NetworkOutputs,
    ) -> Tensor:
        """Return values [rows], from the agent's own `outputs` and its teammates' embeddings."""
        if torch.is_grad_enabled():  # This policy's rows are encoded again, so its encoder learns.
            embeddings = self._mappo.embed(SelectedRows(self._inputs, own))
        else:
            embeddings = self._joint.embeddings[own + self._start]
        embeddings = torch.cat([embeddings, self._joint.embeddings[others]])
        # Plain indexing would add up its gradients in an order that depends on threads' timing.
        members = torch.cat([nn.functional.embedding(places, embeddings), flags], dim=2)
        layers = self._mappo.central_critic
        summary = layers.attention(members, outputs.critic_features)
        if layers.state_encoder is not None:
            states = as_floats(self._states[rows]).reshape(len(rows), -1)
            summary = summary + layers.state_encoder(states)
        return outputs.values + layers.head(summary)[:, 0]


class Mappo(TeamPpo):
    """PPO with a `TeamCritic` in place of the network's own value."""

    Settings = MappoSpec

    def __init__(
        self, spec: MappoSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        state_shape = learner.global_state_shape if spec.global_state else None
        self.aux_modules = self.central_critic = CentralCritic(self.network, state_shape)

    @classmethod
    def critics(
        cls, fragments: Sequence[tuple[Self, Fragment]], teams: TeamIndex, starts: Sequence[int]
    ) -> list[Critic]:
        joint = _join(fragments, teams)
        return [
            own.with_signals(TeamCritic(own, joint, start, fragment))
            for (own, fragment), start in zip(fragments, starts, strict=False)
        ]

    def embed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the embeddings [rows, EMBEDDING_SIZE] of this policy's observations."""
        prepared = self.network.prepare(inputs)._replace(prev_action=None)
        return self.central_critic.project(self.central_critic.encoder(prepared, None)[0])


@torch.no_grad()
def _join(fragments: Sequence[tuple[Mappo, Fragment]], teams: TeamIndex) -> JointBatch:
    """Embed each fragment with its own policy's encoder."""
    learner = fragments[0][0].learner
    parts = []
    for own, fragment in fragments:
        seen = {part.name: fragment.inputs[part.name] for part in own.network.description.parts}
        for start in range(0, fragment.row_counts.sum(), ROWS_PER_PASS):
            rows = slice(start, start + ROWS_PER_PASS)
            parts.append(own.embed({key: learner.tensor(each[rows]) for key, each in seen.items()}))
    nobody = parts[0].new_zeros(1, EMBEDDING_SIZE)
    embeddings, table = torch.cat([*parts, nobody]), teams.teammate_rows
    if table.shape[1] > _MOST_SEEN:
        _, firsts, timesteps = np.unique(teams.timestep_ids, return_index=True, return_inverse=True)
        whole = learner.tensor(table[firsts] % len(embeddings))
        means = nn.functional.embedding_bag(whole, embeddings, padding_idx=len(embeddings) - 1)
        table = _with_mean_of_team(table, len(table) + timesteps)
        embeddings = torch.cat([*parts, means, nobody])
    return JointBatch(table, embeddings)


def _with_mean_of_team(table: np.ndarray, mean_rows: np.ndarray) -> np.ndarray:
    """Return [rows, _MOST_SEEN]: in a larger team, the agent, the next ones and the mean."""
    rows = np.arange(len(table))[:, None]
    sizes = (table != NOBODY).sum(1, keepdims=True)
    columns = ((table == rows).argmax(1, keepdims=True) + np.arange(_MOST_SEEN - 1)) % sizes
    some = np.column_stack([table[rows, columns], mean_rows])
    return np.where(sizes > _MOST_SEEN, some, table[:, :_MOST_SEEN])
