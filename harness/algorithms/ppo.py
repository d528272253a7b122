"""PPO, and for samples that lag, APPO and IMPALA."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray.rllib.core.columns import Columns
from torch import Tensor

from harness.algorithms.base import Algorithm
from harness.algorithms.common.minibatches import TrainingSet, unit_count
from harness.algorithms.common.ppo_loss import STATISTICS, ppo_loss
from harness.data.messages import Shard
from harness.data.trajectories import Fragment
from harness.spec.algorithm import AlgorithmSpec


class Ppo(Algorithm):
    statistics = STATISTICS
    data: TrainingSet

    @staticmethod
    def count_minibatches(
        spec: AlgorithmSpec, whole: Fragment, parts: Sequence[Fragment], before: int
    ) -> int:
        return min(math.ceil(whole.agent_steps / spec.minibatch_size), *map(unit_count, parts))

    @classmethod
    def take_in(cls, methods: Mapping[str, Any], shard: Shard) -> None:
        for name in methods.keys() & shard.fragments.keys():
            own = methods[name]
            own.data = TrainingSet(shard.fragments[name], own.module, own.spec, own.device)

    def minibatches(self, count: int, seed: int) -> Iterator[dict[str, Any]]:
        return self.data.minibatches(count, self.spec.epochs, self.own_rng(seed))

    def values(self, batch: Any, features: Tensor) -> Tensor:
        return self.module.compute_values(batch, features)

    def loss(
        self, batch: Any, outputs: Any, schedules: Mapping[str, float]
    ) -> tuple[Tensor, Tensor]:
        distribution = self.module.action_dist_cls(outputs[Columns.ACTION_DIST_INPUTS])
        return ppo_loss(
            distribution.logp(batch[Columns.ACTIONS]),
            distribution.entropy(),
            self.values(batch, outputs[Columns.EMBEDDINGS]),
            batch,
            schedules.get("clip"),
            self.spec.value_weight,
            schedules["entropy"],
        )

    def finish(self) -> dict[str, float | None]:
        explained = self.data.explained_variance
        del self.data
        return {"explained_variance": explained}
