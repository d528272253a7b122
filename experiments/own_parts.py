"""The code that own_parts.yaml names. A spec finds modules that lie beside it."""

from typing import Any

import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from torch import Tensor, nn


class Pooled(nn.Module):
    """Gets each observation's shape, and then batches of them, with pixels from 0 to 1."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], filters: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(shapes["RGB"][2], filters, 3)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        features = self.conv(observations["RGB"].permute(0, 3, 1, 2)).relu()
        return torch.max_pool2d(features, 3).flatten(1)


def capped(rewards: dict[str, float], observations: Any, infos: Any) -> dict[str, float]:
    return {agent: max(-1.0, min(1.0, reward)) for agent, reward in rewards.items()}


class BestPlayer(RLlibCallback):
    def on_episode_end(self, *, episode: Any, metrics_logger: Any, **kwargs: Any) -> None:
        best = max(own.get_return() for own in episode.agent_episodes.values())
        metrics_logger.log_value("best_return", best, reduce="mean")
