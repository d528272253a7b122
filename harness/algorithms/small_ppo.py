"""PPO's own loss without autograd, for small minibatches.

torch's cost for each operation is then a third to four fifths of a step, and threads cannot share
it. A test holds the result equal to that of `Ppo.loss`, which every other case uses.
"""

import math

import numpy as np

from harness.algorithms.base import Schedules
from harness.algorithms.common.minibatches import Minibatch
from harness.algorithms.ppo import Ppo
from harness.kernels import calls
from harness.kernels.compiled.ppo import TERMS
from harness.kernels.passes import Passes

MOST_ROWS = 2048
# It serves a subclass of `Ppo` that has none of these methods of its own.
REPLACED: tuple[str, ...] = (
    "prepare_batch",
    "minibatches",
    "outputs",
    "loss",
    "loss_terms",
    "loss_weights",
)
# These may give the weights hooks, which only autograd calls.
REPLACED += ("__init__", "build_optimizer", "before_steps", "after_step")


def backpropagate(
    ppo: Ppo, minibatch: Minibatch, schedules: Schedules
) -> tuple[float, dict[str, float]] | None:
    """Set each `grad` and return the loss with its terms, or None if the minibatch is large."""
    network = ppo.network
    passes = network.passes
    if len(minibatch.rows) > MOST_ROWS or not isinstance(passes, Passes):
        return None
    if (call := passes.prepare(minibatch.observations, minibatch.rnn_state, critic=True)) is None:
        return None
    outputs, length = call.outputs, len(minibatch.rows) // len(call.seen.memories)
    factors = ppo.loss_weights(schedules)
    ppo.last_clip = float(schedules.get("clip", math.inf))
    columns = minibatch.log_probs, minibatch.advantages, minibatch.value_targets, minibatch.weights
    shared = (
        np.array(network.codec.branches, np.int64),
        minibatch.actions.numpy(),
        tuple(each.numpy() for each in (*columns, minibatch.new_log_probs)),
        (ppo.last_clip, float(factors["value_loss"]), float(factors["entropy"])),
    )
    # By a part's first sequence.
    means: dict[int, np.ndarray] = {}

    def forward_and_loss(start: int, stop: int) -> None:
        passes.forward_part(call, start, stop)
        means[start], scratch = np.zeros(len(TERMS)), np.empty(outputs.logits.shape[1])
        calls.ppo_loss(outputs, (start * length, stop * length), *shared, scratch, means[start])

    found = passes.backward(call, outputs.logits, outputs.values, before=forward_and_loss)
    for parameter, gradient in zip(call.parameters, found, strict=True):
        if gradient is not None:
            parameter.grad = gradient
    first, *others = (means[start] for start in sorted(means))
    terms = dict(zip(TERMS, sum(others, first).tolist(), strict=True))
    return sum(factors.get(name, 1) * mean for name, mean in terms.items()), terms
