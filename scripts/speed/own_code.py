"""A user's code that does next to nothing, so that only the harness's part of its cost is timed."""

from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

from harness.methods import Ppo

_ZAP = 7


class Peaceful(Ppo):
    """PPO with one more term: a penalty on the probability of zapping."""

    def loss_terms(self, minibatch: Any, outputs: Any, schedules: Any) -> Any:
        terms = super().loss_terms(minibatch, outputs, schedules)
        terms["zap_loss"] = 0.1 * outputs.logits.softmax(1)[:, _ZAP]
        return terms


class ReadResults(RLlibCallback):
    """A callback for each update."""

    def on_train_result(self, **_: Any) -> None:
        """Do nothing."""


class WatchSteps(RLlibCallback):
    """A callback for each step of each game."""

    def on_episode_step(self, **_: Any) -> None:
        """Do nothing."""


class HearEnds(RLlibCallback):
    """A callback that reads the return of each episode that ends."""

    def on_episode_end(self, *, episode: Any, metrics_logger: Any, **_: Any) -> None:
        metrics_logger.log_value("total", episode.get_return())


def change_nothing(rewards: object, observations: object, infos: object) -> dict[str, float]:
    """Return no change to any reward."""
    return {}
