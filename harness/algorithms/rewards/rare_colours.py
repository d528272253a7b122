"""A count-based reward for seeing rare things, for games in which each thing has a colour."""

import itertools

import numpy as np
import torch
from torch import Tensor

from harness.algorithms.rewards.base import RewardModel
from harness.algorithms.steps import Steps
from harness.kernels import colours
from harness.policy.inputs import Spaces
from harness.policy.network import tensor_of
from harness.spec.blocks.rewards import RareColoursSpec

# A device searches about so many pixels at a time, which bounds the memory that it takes.
_PIXELS_PER_PART = 2**24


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
            images = source.inputs[name]
            find = first_sightings if isinstance(images, Tensor) else colours.first_sightings
            rows, buckets = map(learner.tensor, find(images, source.sequence_of))
            counts = buckets.bincount(minlength=colours.BUCKETS).cpu().numpy()
            sightings += learner.tensor(learner.total(is_own * counts)).float()
            surprisals = (self.sequences / sightings[buckets]).log().clamp(min=0)
            # On each device, only one of these adds in a fixed order.
            if rewards.is_cpu:
                rewards.index_add_(0, rows, surprisals)
            else:
                rewards.index_put_((rows,), surprisals, accumulate=True)
        return rewards[learner.tensor(steps.next.rows)]


def first_sightings(images: Tensor, sequences: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return `colours.first_sightings`, in another order, for images on a device."""
    pixels, device = images.flatten(1, -2), images.device
    size = max(1, _PIXELS_PER_PART // pixels.shape[1])
    starts = np.unique(sequences.searchsorted(sequences[::size])).tolist()
    found = []
    for start, stop in itertools.pairwise([*starts, len(images)]):
        colour, *others = pixels[start:stop].long().unbind(2)
        for channel in others:
            colour = channel.add(colour, alpha=256) % 2**31
        buckets = (colour * colours.SCATTER >> colours.DROPPED_BITS) % colours.BUCKETS
        is_seen = buckets.new_zeros(colours.BUCKETS).index_fill_(0, buckets.flatten(), 1)
        seen, own = is_seen.nonzero()[:, 0], sequences[start:stop] - sequences[start]
        # A table [sequences, the buckets seen] gets the first row that shows each.
        cells = tensor_of(own * len(seen), device)[:, None] + (is_seen.cumsum(0) - 1)[buckets]
        rows = torch.arange(start, stop, device=device)[:, None].expand_as(cells)
        firsts = cells.new_full([(own.item(-1) + 1) * len(seen)], stop)
        firsts.scatter_reduce_(0, cells.flatten(), rows.flatten(), "amin")
        filled = (firsts < stop).nonzero()[:, 0]
        found.append(torch.stack([firsts[filled], seen[filled % len(seen)]]))
    rows, buckets = torch.cat(found, dim=1)
    return rows, buckets
