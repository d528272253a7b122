"""The kernels that Python calls."""

import numpy as np

from envs.compiling import Kernel
from harness.kernels.compiled import mlp, ppo

forward = Kernel(mlp.forward, "the networks' forward pass")
backward = Kernel(mlp.backward, "the networks' backward pass")
ppo_forward, ppo_backward = Kernel(ppo.forward), Kernel(ppo.backward)


def compile_missing() -> None:
    """Fill the cache by running a network without layers, so that no worker need compile."""
    if all(each.is_cached for each in (forward, backward, ppo_forward, ppo_backward)):
        return
    flat, empty = np.zeros(0, np.float32), np.zeros((1, 0), np.float32)
    indices = np.zeros(1, np.int64)
    network = mlp.Mlp(np.zeros(0, mlp.LAYER), indices, 0, 0, 0, flat, flat)
    seen = mlp.Observations(
        empty.astype(np.uint8), indices, 0, empty, indices, empty > 0, empty, empty
    )
    shared = network, seen, (0, 0, 1), flat, flat, mlp.Outputs(empty, empty, empty)
    forward(*shared)
    backward(*shared, empty, 0, indices)
    terms = ppo.Terms(empty, empty, empty)
    ppo_forward(shared[-1], (0, 0), indices, empty, (flat,) * 5, 0.0, terms)
    ppo_backward(terms, (0, 0), empty, shared[-1])
