"""PPO's own loss without autograd, for the small minibatches that Unity's games are trained with.

On 64 rows, torch's cost for each operation is twice that of the whole network. A test holds the
result equal to that of `Ppo.loss`, which every other case uses.
"""

import math

import numpy as np

from harness.algorithms.base import Schedules
from harness.algorithms.common.minibatches import Minibatch
from harness.algorithms.ppo import Ppo
from harness.kernels import calls
from harness.kernels.compiled.ppo import TERMS
from harness.kernels.passes import Passes

MOST_ROWS = 256


def backpropagate(
    ppo: Ppo, minibatch: Minibatch, schedules: Schedules
) -> tuple[float, dict[str, float]] | None:
    """Return the loss and fill the `GRADIENT_ROOM`, or return None if the minibatch is large."""
    network = ppo.network
    passes = network.passes
    if len(minibatch.rows) > MOST_ROWS or not isinstance(passes, Passes):
        return None
    if (call := passes.prepare(minibatch.observations, minibatch.rnn_state, critic=True)) is None:
        return None
    outputs = passes.forward(call)
    factors = ppo.loss_weights(schedules)
    ppo.last_clip = float(schedules.get("clip", math.inf))
    columns = minibatch.log_probs, minibatch.advantages, minibatch.value_targets, minibatch.weights
    means = np.zeros(len(TERMS))
    calls.ppo_loss(
        outputs,
        np.array(network.codec.branches, np.int64),
        minibatch.actions.numpy(),
        tuple(each.numpy() for each in (*columns, minibatch.new_log_probs)),
        (ppo.last_clip, float(factors["value_loss"]), float(factors["entropy"])),
        np.empty(outputs.logits.shape[1]),
        means,
    )
    passes.backward(call, outputs.logits, outputs.values)
    terms = dict(zip(TERMS, means.tolist(), strict=True))
    return sum(factors.get(name, 1) * mean for name, mean in terms.items()), terms
