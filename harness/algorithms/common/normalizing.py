"""Updates a network's running statistics of its inputs, with all workers' observations."""

import numpy as np
import torch

from harness.algorithms.step_source import StepSource
from harness.policy.inputs import InputLayer, SelectedRows

# The inputs are summed in parts of this size, which stay in a CPU's cache.
_VALUES_PER_PART = 2**17


@torch.no_grad()
def observe(layer: InputLayer, source: StepSource, rows: np.ndarray) -> None:
    """Add these rows of every worker to the layer's normaliser. All must call this together."""
    if (normalizer := layer.normalizer) is None:
        return
    # For each input: the number of its values, their sum, and the sum of their squares.
    sums = normalizer.mean.new_zeros(3, len(normalizer.mean), dtype=torch.float64)
    chosen = source.learner.tensor(rows)
    size = max(1, _VALUES_PER_PART // len(normalizer.mean)) if chosen.is_cpu else len(rows)
    for part in chosen.split(size) if source.share else ():
        values = layer.flat_inputs(SelectedRows(source.input_tensors, part))
        # Measured from one of the rows, the squares lose little in float32.
        origin = values[0].double()
        total = values.sub_(origin.float()).sum(0)
        sums[0] += len(part)
        sums[1] += total + len(part) * origin
        sums[2] += values.square_().sum(0) + origin * (2 * total + len(part) * origin)
    source.learner.peers.sum(sums)
    mean, square = sums[1:] / sums[0]
    normalizer.add(int(sums[0, 0]), mean.float(), (square - mean**2).clamp(min=0).float())
