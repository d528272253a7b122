"""The RLlib callbacks through which a run reports. They run before the user's own."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

from harness.rollout.episode import Episode
from harness.rollout.episode_record import episode_record

_NOT_THE_USERS = {
    *("timers", "num_training_step_calls_per_iteration"),
    *("episode_return_mean", "episode_len_mean"),
}


class EpisodeReporter(RLlibCallback):
    """Reports each episode's statistics: to the run's log, and under RLlib's usual names."""

    def on_episode_end(
        self, *, episode: Episode, env_runner: Any, metrics_logger: Any, **kwargs: Any
    ) -> None:
        if episode.agent_stats:
            env_runner.report_episode(episode_record(episode))

    def on_sample_end(self, *, samples: Any, metrics_logger: Any, **kwargs: Any) -> None:
        for record in samples.episodes:
            total = sum(agent["return"] for agent in record["agents"].values())
            metrics_logger.log_value("episode_return_mean", total, reduce="mean")
            metrics_logger.log_value("episode_len_mean", record["length"], reduce="mean")


class CheckpointReporter(RLlibCallback):
    """Reports each policy's weights, optimiser and score after every update.

    The run's writer so holds a checkpoint that outlives any of Ray's processes.
    """

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        algorithm.take_snapshot()

    def on_train_result(self, *, algorithm: Any, **kwargs: Any) -> None:
        algorithm.take_snapshot()


def users_metrics(logged: Mapping[Any, Any]) -> dict[str, Any]:
    """The finite numbers that users' callbacks logged, in the runners or in the trial."""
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
