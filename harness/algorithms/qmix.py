"""QMIX (Rashid et al., 2018): a team's value is a mix of its members' that rises with each."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.algorithms.common.joint_replay import TeamWindows
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.vdn import Vdn
from harness.policy.inputs import as_floats, encoded, seen_parts
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import QmixSpec


class Mixer(nn.Module):
    """Two layers whose weights are computed from the state, and are never negative."""

    def __init__(self, agents: int, state_size: int, width: int) -> None:
        super().__init__()
        self.first_weights = nn.Linear(state_size, agents * width)
        self.first_bias = nn.Linear(state_size, width)
        self.second_weights = nn.Linear(state_size, width)
        self.value = nn.Sequential(nn.Linear(state_size, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        """Return ELU(q |W₁| + b₁) |w₂| + v, for `values` [..., agents] and `state` [..., size]."""
        weights = self.first_weights(state).abs().unflatten(-1, (values.shape[-1], -1))
        hidden = functional.elu((values[..., None] * weights).sum(-2) + self.first_bias(state))
        return (hidden * self.second_weights(state).abs()).sum(-1) + self.value(state)[..., 0]


class Qmix(Vdn):
    """The mixer sees who is in play, and the global state or else those members' observations."""

    Settings = QmixSpec

    def __init__(
        self, spec: QmixSpec, networks: Mapping[str, PolicyNetwork], learner: LearnerInfo
    ) -> None:
        super().__init__(spec, networks, learner)
        agents = len(learner.teams)
        self._observation_size = max(self.spaces(name).observation_size for name in networks)
        size = agents * self._observation_size
        if spec.takes_global_state and learner.global_state_shape is not None:
            size = math.prod(learner.global_state_shape)
        self.mixer = Mixer(agents, size + agents, spec.mixer_width)
        self.target_mixer = self.make_target(self.mixer)
        self.aux_modules.add_module("mixer", self.mixer)
        self.aux_modules.add_module("target_mixer", self.target_mixer)

    def mix(self, values: Tensor, minibatch: TeamWindows, is_target: bool) -> Tensor:
        if minibatch.global_state is None:
            state = self._observations(minibatch)
        else:
            state = as_floats(minibatch.global_state)
        state = torch.cat([state.reshape(*values.shape[:2], -1), minibatch.alive], dim=2)
        return (self.target_mixer if is_target else self.mixer)(values, state)

    def _observations(self, minibatch: TeamWindows) -> Tensor:
        """Return [windows × frames × agents, size]: what each member saw, padded with zeros."""
        seen = minibatch.rewards.new_zeros(minibatch.alive.numel(), self._observation_size)
        for name, members in minibatch.members.items():
            parts = seen_parts(self.networks[name].description)
            rows = len(members.places)
            flat = torch.cat([encoded(p, members.inputs).reshape(rows, -1) for p in parts], dim=1)
            seen[:, : flat.shape[1]].index_add_(0, members.places, flat * members.is_real[:, None])
        return seen
