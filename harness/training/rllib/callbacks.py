"""The RLlib callback through which a run reports its state, and the metrics of users' callbacks."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

_NOT_THE_USERS = {
    *("timers", "num_training_step_calls_per_iteration"),
    *("episode_return_mean", "episode_len_mean"),
}


class CheckpointReporter(RLlibCallback):
    """Reports each policy's weights, optimiser and score after every update.

    It runs before users' callbacks. The run's writer so holds a checkpoint that outlives any of
    Ray's processes.
    """

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        algorithm.take_snapshot()

    def on_train_result(self, *, algorithm: Any, **kwargs: Any) -> None:
        algorithm.take_snapshot()


def users_metrics(logged: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the finite numbers that users' callbacks logged, in the runners or in the trainer."""
    found: dict[str, Any] = {}
    for name, value in logged.items():
        if name == "env_runners":
            found |= users_metrics(value)
        elif name in _NOT_THE_USERS:
            continue
        elif isinstance(value, Mapping) and (inner := users_metrics(value)):
            found[str(name)] = inner
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            found[str(name)] = float(value)
    return found
