"""A count-based reward for seeing rare things, for games in which each thing has a colour."""

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.rewards.base import RewardModel
from harness.algorithms.steps import Steps
from harness.kernels import colours
from harness.policy.inputs import Spaces
from harness.spec.blocks.rewards import RareColoursSpec


class RareColours(RewardModel):
    """Pays −log p when a colour first comes into an agent's view in a rollout.

    p is the share of recent sequences that have shown the colour. What is always seen pays nothing,
    so the reward fades by itself as the agents master the game.
    """

    Settings = RareColoursSpec

    sightings: Tensor
    sequences: Tensor

    def __init__(self, spec: RareColoursSpec, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        self._images = [part.name for part in spaces.description.pixel_images]
        # Fading counts: of the sequences that showed each colour of each image, and of all.
        shape = len(self._images), colours.BUCKETS
        self.register_buffer("sightings", torch.zeros(shape))
        self.register_buffer("sequences", torch.zeros(1))

    def reward(self, steps: Steps) -> Tensor:
        source = steps.source
        learner, is_own = source.learner, bool(source.share)
        count = learner.total(is_own * len(source.fragment.row_counts))
        self.sequences.mul_(self.spec.memory).add_(float(count))
        self.sightings.mul_(self.spec.memory)
        rewards = self.sequences.new_zeros(len(source.sequence_of))
        for name, sightings in zip(self._images, self.sightings, strict=True):
            rows, buckets = colours.first_sightings(source.inputs[name], source.sequence_of)
            counts = learner.total(is_own * np.bincount(buckets, minlength=colours.BUCKETS))
            sightings += learner.tensor(counts).float()
            surprisals = (self.sequences / sightings[learner.tensor(buckets)]).log()
            rewards.index_add_(0, learner.tensor(rows), surprisals.clamp(min=0))
        return rewards[learner.tensor(steps.next.rows)]
