"""RLlib's env runner, as a shell around a `Collector`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import ray
from ray.rllib.env.env_runner import EnvRunner

from envs.references import extend_search_path
from harness.data.context import Contexts
from harness.data.messages import Reply, SampleRequest
from harness.data.plan import Plan
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.rollout.collector import Collector, seed_runner
from harness.rollout.ragged_collector import RaggedCollector
from harness.training.rllib.rl_module import module_spec, policy_spec
from harness.training.rllib.user_callbacks import UserHooks


class ArrayEnvRunner(EnvRunner):
    """What the trainer calls, and what users' callbacks receive as `env_runner`.

    It adds RLlib's `module`, `metrics` and callbacks to a `Collector`, which does the sampling.
    """

    def __init__(self, *, config: Any, worker_index: int, **kwargs: Any) -> None:
        super().__init__(config=config, worker_index=worker_index, **kwargs)
        self._plan: Plan = config.plan
        extend_search_path(self._plan.search_path)
        self.module = module_spec(self._plan.policies).build()
        # Only a runner in the trainer's process can hear of a stop while it waits for its game.
        self.stop_requested: Callable[[], bool] = lambda: False
        self._collector: Collector | None = None

    def start(
        self,
        restart_key: object,
        user_state: dict[str, str] | None = None,
        saved: dict[str, Any] | None = None,
    ) -> Reply:
        """Seed the runner and start its games.

        `seed_runner` explains `restart_key`. `user_state` is this runner's last `Contexts.states`,
        and `saved` is a `Rollout.runner_state` to go on from.
        """
        plan = self._plan
        seed = seed_runner(plan, self.worker_index, restart_key, saved)
        contexts = Contexts(user_state, seed)
        hooks = UserHooks(contexts, plan, self)
        collector: type[Collector] = RaggedCollector
        if plan.is_dense:  # It loads Numba, which other games do without.
            from harness.rollout.dense.collector import DenseCollector

            collector = DenseCollector
        self._collector = collector(
            plan, self.worker_index, seed, self._network_for, hooks, self.stop_requested, contexts
        )
        self._collector.saved = saved
        reply = self._collector.open()
        if plan.on_cluster and reply.failure is None:
            return dataclasses.replace(reply, node=ray.get_runtime_context().get_node_id())
        return reply

    def connect(self, request: SampleRequest) -> Reply:
        """Return `Collector.connect`."""
        return self._started().connect(request)

    def sample(self, request: SampleRequest, quota: int) -> Reply:
        """Return `Collector.sample`."""
        return self._started().sample(request, quota)

    def build_ahead(self) -> float:
        """Return `Collector.build_ahead`."""
        return self._started().build_ahead()

    def stop(self) -> None:
        """End the games, if the runner has been started."""
        if self._collector is not None:
            self._collector.close()

    def get_spaces(self) -> dict[str, Any]:
        """Return no spaces: each policy's description has them."""
        return {}

    def assert_healthy(self) -> None:
        """Raise unless the runner has been started."""
        self._started()

    def _started(self) -> Collector:
        assert self._collector is not None, "The runner has not been started."
        return self._collector

    def _network_for(self, name: str, description: PolicyDescription) -> PolicyNetwork:
        if name not in self._plan.policies:
            self.module.add_module(name, policy_spec(description).build())
        network: PolicyNetwork = self.module[name].network
        return network
