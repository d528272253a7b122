"""The kernels that Python calls."""

import numpy as np

from envs.compiling import Kernel
from harness.kernels import activations, mlp, ppo

gradients = Kernel(ppo.gradients, "the learner")
adam_step = Kernel(ppo.adam_step)
predict = Kernel(mlp.predict)
sum_inputs = Kernel(mlp.sum_inputs)


def compile_missing() -> None:
    """Fill the cache by running a network of one weight, so that the trainer need not compile."""
    if all(each.is_cached for each in (gradients, adam_step, predict, sum_inputs)):
        return

    def floats(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.float32)

    layers = np.array([(1, 2, 0, 1, 0, mlp.NONE, mlp.NONE, 0, True)], mlp.LAYER)
    network = mlp.Mlp(layers, floats(4), activations.RELU, np.ones(1, np.int64), 0, *floats(2, 0))
    rows = np.zeros(1, np.int64)
    empty = floats(1, 0)
    seen = mlp.Observations(np.zeros((1, 1), np.uint8), empty, 0, rows, empty > 0, empty, empty)
    units = ppo.Units(np.zeros((1, 1), np.int64), np.ones((1, 1), bool))
    targets = ppo.Targets(floats(1, 1), *floats(3, 1))
    statistics = np.zeros((1, len(ppo.STATISTICS)))
    loss = ppo.LossWeights(0.2, 0.0, 0.0)
    scratch = rows, floats(2, 3), floats(1, 4), statistics
    gradients(network, seen, targets, loss, units, rows, rows, *scratch)
    adam_step(floats(4), floats(1, 4), floats(2, 4), 1, ppo.AdamSettings(0.0, 0.0, 0.0, 1.0, 0.0))
    predict(network, seen, rows, floats(3), floats(1, 1), floats(1), empty)
    sum_inputs(seen, rows, floats(1), np.zeros((2, 1)))
