"""The intrinsic curiosity module (Pathak et al., 2017)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.algorithms.rewards.base import ROWS_PER_PASS, ObservationEncoder, RewardModel
from harness.algorithms.steps import Steps
from harness.policy.inputs import Spaces
from harness.spec.blocks.rewards import CuriositySpec

_MODEL_WIDTH = 256


class Curiosity(RewardModel):
    """Pays the error in predicting the next observation's features from these and the action.

    An inverse model tells the action from both features. That keeps out of them what the agent has
    no effect on.
    """

    Settings = CuriositySpec

    def __init__(self, spec: CuriositySpec, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        self.inputs = ObservationEncoder(spaces.description, spec.hidden)
        self.encoder = self.inputs.make_trunk()
        width = self.encoder.size
        self.forward_model = _two_layers(width + spaces.action_size, width)
        self.inverse_model = _two_layers(2 * width, spaces.action_size)

    def reward(self, steps: Steps) -> Tensor:
        self.inputs.observe(steps)
        return torch.cat([self.replayed_reward(part) for part in steps.split(ROWS_PER_PASS)])

    def replayed_reward(self, steps: Steps) -> Tensor:
        return self._forward_error(steps, *self._features(steps))

    def loss(self, steps: Steps) -> Tensor:
        """Return the forward error and the inverse model's loss [rows], in their shares."""
        now, later = self._features(steps)
        forward = self._forward_error(steps, now, later)
        predicted = self.inverse_model(torch.cat([now, later], dim=1))
        branches = self.spaces.branches
        *scores, continuous = predicted.split([*branches, self.spaces.continuous], dim=1)
        inverse = (continuous - steps.actions[:, len(branches) :]).square().sum(1)
        for branch, logits in enumerate(scores):
            chosen = steps.actions[:, branch].long()
            inverse = inverse + functional.cross_entropy(logits, chosen, reduction="none")
        self.log("forward_loss", forward)
        self.log("inverse_loss", inverse)
        return self.spec.forward_share * forward + (1 - self.spec.forward_share) * inverse

    def _features(self, steps: Steps) -> tuple[Tensor, Tensor]:
        now, later = (self.inputs.prepare(each.inputs) for each in (steps, steps.next))
        return self.encoder(now, None)[0], self.encoder(later, None)[0]

    def _forward_error(self, steps: Steps, now: Tensor, later: Tensor) -> Tensor:
        """Return ½ ‖prediction − the next features‖², as [rows]."""
        predicted = self.forward_model(torch.cat([now, steps.one_hot_actions], dim=1))
        return 0.5 * (predicted - later).square().sum(1)


def _two_layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, _MODEL_WIDTH), nn.SiLU(), nn.Linear(_MODEL_WIDTH, outputs)
    )
