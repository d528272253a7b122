"""The code that own_parts.yaml names. A spec finds modules that lie beside it."""

from typing import Any

import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from torch import Tensor, nn


class Pooled(nn.Module):
    """An encoder with one convolution and a max-pool.

    It is built with each observation's shape, and called with batches whose pixels lie in [0, 1].
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]], filters: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(shapes["RGB"][2], filters, 3)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        """Return features as [batch, features], from `RGB` as [batch, height, width, 3]."""
        features = self.conv(observations["RGB"].permute(0, 3, 1, 2)).relu()
        return torch.max_pool2d(features, 3).flatten(1)


def capped(rewards: dict[str, float], observations: Any, infos: Any) -> dict[str, float]:
    """Return each agent's reward clipped to [-1, 1]. This is a shaping function."""
    return {agent: max(-1.0, min(1.0, reward)) for agent, reward in rewards.items()}


class BestPlayer(RLlibCallback):
    """A callback that logs the highest return of any agent in each episode."""

    def on_episode_end(self, *, episode: Any, metrics_logger: Any, **kwargs: Any) -> None:
        best = max(agent.get_return() for agent in episode.agent_episodes.values())
        metrics_logger.log_value("best_return", best, reduce="mean")
