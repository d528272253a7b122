"""Random network distillation (Burda et al., 2019)."""

import torch
from torch import Tensor

from harness.algorithms.rewards.base import ROWS_PER_PASS, ObservationEncoder, RewardModel
from harness.algorithms.steps import Steps
from harness.policy.inputs import Spaces
from harness.spec.blocks.rewards import RndSpec


class Rnd(RewardModel):
    """Pays the error with which a predictor copies a random network, on the next observation."""

    Settings = RndSpec

    def __init__(self, spec: RndSpec, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        self.inputs = ObservationEncoder(spaces.description, spec.hidden)
        self.target = self.inputs.make_trunk().requires_grad_(False)
        self.predictor = self.inputs.make_trunk()

    def reward(self, steps: Steps) -> Tensor:
        self.inputs.observe(steps)
        return torch.cat([self.loss(part) for part in steps.split(ROWS_PER_PASS)])

    def replayed_reward(self, steps: Steps) -> Tensor:
        return self.loss(steps)

    def loss(self, steps: Steps) -> Tensor:
        """Return the summed squared difference [rows] between the two networks' outputs."""
        seen = self.inputs.prepare(steps.next.inputs)
        return (self.predictor(seen, None)[0] - self.target(seen, None)[0]).square().sum(1)
