"""MA-POCA (Cohen et al., 2022): a team's value, and a counterfactual baseline for each member.

The value sees every member's observation. A member's baseline also sees the others' actions. Both
learn the team's λ-return, and the advantage is that return minus the baseline.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.algorithms.base import Schedules
from harness.algorithms.common.minibatches import Critic, Minibatch, ValueFunction, padded
from harness.algorithms.common.teams import TeamIndex
from harness.algorithms.frames import NOBODY
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.ppo import Outputs
from harness.algorithms.team_ppo import TeamPpo
from harness.data.trajectories import Fragment, joined, labels
from harness.policy.inputs import one_hot_actions
from harness.policy.layers import ACTIVATIONS, initialised
from harness.policy.network import NetworkOutputs, PolicyNetwork, Trunk
from harness.spec.blocks.algorithms import PocaSpec
from harness.spec.blocks.network import ATTENTION_HEADS

# Small first weights let the attention start as a plain mean.
_ATTENTION_GAIN = math.sqrt(0.125)


class TeamNetwork(nn.Module):
    """Embeds members with or without their actions, and gives values for sets of embeddings."""

    # The size of the largest team so far.
    most_members: Tensor

    def __init__(self, network: PolicyNetwork, heads: int) -> None:
        super().__init__()
        spec = network.description.network
        self.continuous = network.codec.continuous
        widths = spec.hidden or [network.trunk.size]
        width = math.ceil(widths[0] / ATTENTION_HEADS) * ATTENTION_HEADS
        one_layer = network.description.feed_forward(hidden=[width])
        self.observed = Trunk(one_layer, network.vector_size, 0)
        self.acted = Trunk(one_layer, network.vector_size, network.action_size)
        self.attention = initialised(nn.Linear(width, 3 * width), math.sqrt(3) * _ATTENTION_GAIN)
        self.merge = initialised(nn.Linear(width, width), _ATTENTION_GAIN)
        self.hidden = nn.Sequential()
        for size, after in zip([width, *widths], widths, strict=False):
            self.hidden.extend(
                [initialised(nn.Linear(size, after), 1), ACTIVATIONS[spec.activation]()]
            )
        self.head = initialised(nn.Linear(widths[-1] + 1, heads), gain=0.1)
        self.memory_head = None
        if spec.has_memory:
            self.memory_head = initialised(nn.Linear(network.trunk.size, heads), gain=0.1)
        self.register_buffer("most_members", torch.ones(1))

    def forward(self, embeddings: Tensor, sets: Tensor) -> Tensor:
        """Return [sets, heads] for `embeddings` [n, width] and their numbers [sets, members].

        `NOBODY` pads a set. What depends on one member alone is computed only once.
        """
        width = embeddings.shape[1]
        is_present = sets != NOBODY
        sets = sets.clamp(min=0)
        embeddings = functional.layer_norm(embeddings, [width])
        # Plain indexing would add up its gradients in an order that depends on threads' timing.
        projected = functional.embedding(sets, self.attention(embeddings))
        query, key, value = projected.unflatten(2, (3, ATTENTION_HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            query, key, value, is_present[:, None, None], scale=width**-0.5
        )
        members = self.merge(attended.transpose(1, 2).flatten(2))
        members = functional.layer_norm(members + functional.embedding(sets, embeddings), [width])
        counts = is_present.sum(1, keepdim=True)
        features = self.hidden((members * is_present[..., None]).sum(1) / counts)
        return self.head(torch.cat([features, 2 * counts / self.most_members - 1], dim=1))


class CounterfactualCritic:
    """One policy's values and baselines during one update."""

    def __init__(
        self,
        poca: "Poca",
        fragments: Sequence[tuple["Poca", Fragment]],
        teams: TeamIndex,
        start: int,
    ) -> None:
        """Teammates with other observations or actions are left out, as are those that ended."""
        self._poca = poca
        tensor, description = poca.learner.tensor, poca.network.description
        alike = [own.network.description.plays_like(description) for own, _ in fragments]
        seen = [each for (_, each), is_alike in zip(fragments, alike, strict=True) if is_alike]
        is_seen = np.repeat(alike, [each.row_counts.sum() for _, each in fragments])
        # [all rows + 1]: each row's number among those that it sees.
        places = np.append(np.where(is_seen, is_seen.cumsum() - 1, NOBODY), NOBODY)
        count = next(each.row_counts.sum() for own, each in fragments if own is poca)
        own = np.arange(start, start + count)
        members = teams.teammate_rows[own]
        members = np.where(teams.is_over[members] & (members != own[:, None]), NOBODY, members)
        self._own, self._members = places[own], places[members]
        self._set_ids = labels(*self._members.T)
        self._has_action = np.concatenate([each.is_decision() for each in seen])
        names = [part.name for part in description.parts]
        seen = [each.with_shown(description) for each in seen]
        self._inputs = {n: tensor(joined([each.inputs[n] for each in seen])) for n in names}
        actions = tensor(joined([each.steps["action"] for each in seen]))
        self._actions = one_hot_actions(actions, poca.network.codec.branches)
        largest = poca.learner.peers.all_gather(int((self._members != NOBODY).sum(1).max()))
        poca.team_network.most_members.clamp_(min=max(largest))

    def __call__(self, rows: np.ndarray) -> list[ValueFunction]:
        members = self._members[rows]
        is_present = members != NOBODY
        is_other = is_present & (members != self._own[rows, None]) & self._has_action[members]
        # For each minibatch: the rows that it embeds, and its sets as places among those.
        needed = [np.unique(line[line != NOBODY]) for line in members]
        observed = np.where(is_present, list(map(np.searchsorted, needed, members)), NOBODY)
        embedded, _ = padded(needed)
        # Teammates have the same value, so it is computed once for each time step.
        distinct = [
            np.unique(ids, return_index=True, return_inverse=True) for ids in self._set_ids[rows]
        ]
        firsts, _ = padded([each[1] for each in distinct])
        teams = np.take_along_axis(observed, firsts[..., None], axis=1)
        sets = np.concatenate([teams, observed + is_other * embedded.shape[1]], axis=1)
        shared = np.array([each[2] for each in distinct])
        tables = map(self._poca.learner.tensor, (embedded, sets, shared))
        return [functools.partial(self._values, *line) for line in zip(*tables, strict=True)]

    def _values(
        self, embedded: Tensor, sets: Tensor, shared: Tensor, outputs: NetworkOutputs
    ) -> Tensor:
        """Return [rows, 2 × heads]: the team's values, and then the agent's baselines."""
        layers = self._poca.team_network
        values, baselines = layers(self._embeddings(embedded), sets).tensor_split([-len(shared)])
        both = torch.cat([functional.embedding(shared, values), baselines], dim=1)
        if layers.memory_head is None:
            return both
        return both + layers.memory_head(outputs.critic_features).repeat(1, 2)

    def _embeddings(self, rows: Tensor) -> Tensor:
        """Return [2 × rows, width]: those of their observations, then those with their actions."""
        layers = self._poca.team_network
        seen = self._poca.network.prepare({n: each[rows] for n, each in self._inputs.items()})
        acted = layers.acted(seen._replace(prev_action=self._actions[rows]), None)[0]
        return torch.cat([layers.observed(seen, None)[0], acted])


class Poca(TeamPpo):
    """PPO with a `CounterfactualCritic`."""

    Settings = PocaSpec

    def __init__(
        self, spec: PocaSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        self.aux_modules = self.team_network = TeamNetwork(self.network, 1 + len(spec.signals))

    def _make_signal_head(self) -> None:
        """Return none, as the team's network has a head for each signal."""

    @classmethod
    def critics(
        cls, fragments: Sequence[tuple[Self, Fragment]], teams: TeamIndex, starts: Sequence[int]
    ) -> list[Critic]:
        pairs = zip(fragments, starts, strict=False)
        return [CounterfactualCritic(own, fragments, teams, start) for (own, _), start in pairs]

    def loss_terms(
        self, minibatch: Minibatch, outputs: Outputs, schedules: Schedules
    ) -> dict[str, Tensor]:
        """Return PPO's terms, and `baseline_loss`: (baseline − the value's target)²."""
        signals = [] if minibatch.signal_targets is None else [minibatch.signal_targets]
        targets = torch.column_stack([minibatch.value_targets, *signals])
        errors = (outputs.other_values[:, -targets.shape[1] :] - targets).square().mean(1)
        return super().loss_terms(minibatch, outputs, schedules) | {"baseline_loss": errors}

    def loss_weights(self, schedules: Schedules) -> dict[str, float]:
        return super().loss_weights(schedules) | {"baseline_loss": self.spec.value_weight / 2}
