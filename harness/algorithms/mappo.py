"""MAPPO (Yu et al., 2022): PPO whose critic also attends to the observations of the whole group."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.algorithms.common import returns
from harness.algorithms.common.minibatches import ROWS, ROWS_PER_PASS, TrainingSet, on_device
from harness.algorithms.common.teams import NOBODY, TeamIndex
from harness.algorithms.ppo import Ppo
from harness.data.messages import Shard
from harness.data.trajectories import Fragment
from harness.policy.description import PolicyDescription
from harness.policy.layers import ACTIVATIONS, SetAttention, initialised
from harness.policy.network import PolicyNetwork, Trunk
from harness.spec.algorithm import AlgorithmSpec
from harness.store.formats import Arrays

# Of a member's embedding. All policies have the same, so that their agents can share a group.
WIDTH = 64
# Through how many successive leavers a reward is passed back. Beyond that the critic carries it.
_CREDIT_ROUNDS = 3


class CentralCritic(nn.Module):
    """What the group adds to the value that an agent's own network gives."""

    def __init__(self, network: PolicyNetwork, description: PolicyDescription) -> None:
        super().__init__()
        activation = ACTIVATIONS[description.network.activation]
        self.encoder = Trunk(
            description.with_network(lstm=0, agent_id=False), network.vector_size, 0
        )
        self.project = initialised(nn.Linear(self.encoder.size, WIDTH), gain=1)
        # Each member also has a flag for being there, and one for being the agent itself.
        self.attention = SetAttention(WIDTH + 2, network.trunk.size, WIDTH, activation())
        self.head = nn.Sequential(activation(), initialised(nn.Linear(WIDTH, 1), gain=0.1))


@dataclass(frozen=True)
class JointBatch:
    """All the rows of an update, whichever policy they are of."""

    groups: TeamIndex
    mates: Tensor
    # Each by its own policy's encoder, as the update began. The last row is nobody's.
    embeddings: Tensor


class Mappo(Ppo):
    @staticmethod
    def make_helpers(
        spec: AlgorithmSpec, network: PolicyNetwork, description: PolicyDescription
    ) -> nn.Module:
        return CentralCritic(network, description)

    @staticmethod
    def deal(whole: Fragment, learners: int) -> list[Fragment]:
        """A group must stay together, so each learner gets all, and takes part of each batch."""
        return [whole] * learners

    @classmethod
    def take_in(cls, methods: Mapping[str, Any], shard: Shard) -> None:
        trained = [
            (methods[name], shard.fragments[name]) for name in methods if name in shard.fragments
        ]
        watched = [
            (methods[name], each) for name in methods for each in shard.bystanders.get(name, ())
        ]
        groups = TeamIndex([fragment for _, fragment in trained + watched])
        with torch.no_grad():
            parts = [part for own, each in trained + watched for part in own.embed_all(each.inputs)]
        embeddings = torch.cat([*parts, parts[0].new_zeros(1, WIDTH)])
        scene, start = JointBatch(groups, on_device(groups.mates, embeddings.device), embeddings), 0
        for own, fragment in trained:
            own.begin(scene, start, fragment)
            start += int(fragment.row_counts.sum())
        if len(groups.leavers):
            _credit_leavers(groups, trained, [_returns(each, own.spec) for own, each in watched])

    def begin(self, scene: JointBatch, start: int, fragment: Fragment) -> None:
        """`start` is the fragment's first row in the scene."""
        self._scene, self._start, self._size = scene, start, int(fragment.row_counts.sum())
        self._inputs = {key: on_device(each, self.device) for key, each in fragment.inputs.items()}
        self.data = TrainingSet(fragment, self.module, self.spec, self.device, self.values)

    def embed_all(self, inputs: Arrays) -> Iterator[Tensor]:
        seen = {key: each for key, each in inputs.items() if key.startswith("observation")}
        for start in range(0, len(next(iter(seen.values()))), ROWS_PER_PASS):
            rows = slice(start, start + ROWS_PER_PASS)
            yield self._embed(
                {key: on_device(each[rows], self.device) for key, each in seen.items()}
            )

    def values(self, batch: Any, features: Tensor) -> Tensor:
        rows = batch[ROWS] + self._start
        mates = self._scene.mates[rows]
        needed, places = mates.unique(return_inverse=True)
        embeddings = self._scene.embeddings[needed]
        if torch.is_grad_enabled():
            # Rows of this policy are encoded anew, so that its encoder learns.
            own = ((needed >= self._start) & (needed < self._start + self._size)).nonzero()[:, 0]
            inputs = {key: each[needed[own] - self._start] for key, each in self._inputs.items()}
            embeddings = embeddings.index_put((own,), self._embed(inputs))
        flags = torch.stack([mates != NOBODY, mates == rows[:, None]], dim=2)
        # Plain indexing would add up its gradients in an order that depends on threads' timing.
        members = torch.cat([nn.functional.embedding(places, embeddings), flags], dim=2)
        critic = self.module.helpers
        return (
            super().values(batch, features) + critic.head(critic.attention(members, features))[:, 0]
        )

    def minibatches(self, count: int, seed: int) -> Iterator[dict[str, Any]]:
        """Rows of one moment stay together, so that each observation is encoded about once."""
        rng, moments = np.random.default_rng(seed), self._scene.groups.moments
        own_moments = moments[self.data.first_rows + self._start]

        def parts() -> Iterator[np.ndarray]:
            for _ in range(self.spec.epochs):
                order = rng.random(len(moments))[own_moments].argsort(kind="stable")
                for part in np.array_split(order, count):
                    can_split = len(part) >= self.learners
                    yield np.array_split(part, self.learners)[self.rank] if can_split else part

        return self.data.batches(parts())

    def finish(self) -> dict[str, float | None]:
        del self._scene, self._inputs
        return super().finish()

    def _embed(self, inputs: Mapping[str, Tensor]) -> Tensor:
        prepared = self.module.network.prepare(inputs)._replace(previous_action=None)
        critic = self.module.helpers
        return critic.project(critic.encoder(prepared, None)[0])


def _credit_leavers(
    groups: TeamIndex, trained: list[tuple[Mappo, Fragment]], bystanders: list[np.ndarray]
) -> None:
    """An agent that leaves is credited with what those who remain go on to earn, on average."""
    for _ in range(_CREDIT_ROUNDS):
        targets = np.concatenate([*(own.data.value_targets for own, _ in trained), *bystanders])
        afterlives, first = groups.afterlives(targets), 0
        for own, fragment in trained:
            count = len(fragment.sequences["length"])
            mine = (groups.leavers >= first) & (groups.leavers < first + count)
            own.data.estimate(
                dict(zip(groups.leavers[mine] - first, afterlives[mine], strict=True))
            )
            first += count


def _returns(fragment: Fragment, spec: AlgorithmSpec) -> np.ndarray:
    """A guest has no critic, so its rewards count only as far as the fragment goes."""
    rewards, sequences = fragment.steps["reward"] * spec.reward_scale, fragment.sequences
    lengths, terminated = sequences["length"], sequences["terminated"]
    return returns.gae(rewards, np.zeros(len(rewards)), lengths, terminated, spec.gamma, 1)[1]
