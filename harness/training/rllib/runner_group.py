"""The worker pools of env runners. Users' callbacks receive one as `algorithm.env_runner_group`."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import ray
import torch
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from harness.cluster.nodes import node_for
from harness.cluster.worker_pool import (
    LocalWorkerPool,
    RayWorkerPool,
    ThreadWorkerPool,
    WorkerFailure,
    WorkerPool,
)
from harness.data.messages import Reply
from harness.training.rllib.config import PlanConfig
from harness.training.rllib.env_runner import ArrayEnvRunner

T = TypeVar("T")


class RayRunners(RayWorkerPool[Reply]):
    """Env runners as Ray actors. It adds the time that data spent in transit to each rollout."""

    local_env_runner = None
    takes_turns = False

    def __init__(self, config: PlanConfig) -> None:
        super().__init__(ArrayEnvRunner, config.num_env_runners, cpus=1)
        self._config = ray.put(config)
        self._on_cluster = config.plan.on_cluster
        # All of these are by runner.
        self._has_started: set[int] = set()
        self._nodes: dict[int, str] = {}
        self._called_at: dict[int, float] = {}
        # When the runner was told to build ahead, and that call.
        self._building: dict[int, tuple[float, ray.ObjectRef]] = {}
        # Seconds since the runner's last rollout.
        self._transit: dict[int, float] = defaultdict(float)
        self._overrun: dict[int, float] = defaultdict(float)

    def share(self, value: object) -> object:
        start = time.perf_counter()
        reference = super().share(value)
        seconds = time.perf_counter() - start
        for runner in range(self.count):
            self._transit[runner] += seconds
        return reference

    def call(self, worker: int, timeout: float, method: str, *arguments: object) -> None:
        self._called_at[worker] = time.perf_counter()
        super().call(worker, timeout, method, *arguments)

    def build_ahead(self, runner: int) -> None:
        """Let an idle runner prepare its next reset. Its next call waits until that is done."""
        self._building[runner] = time.perf_counter(), self._actors[runner].build_ahead.remote()

    def foreach_env_runner(
        self, func: Callable[[ArrayEnvRunner], T], *, local_env_runner: bool = True
    ) -> list[T]:
        """Return `func` of each runner. The trainer has no runner of its own to leave out."""
        calls = [actor.apply.remote(func) for _, actor in sorted(self._actors.items())]
        return list(ray.get(calls))

    def _start_actor(self, worker: int) -> ray.actor.ActorHandle:
        self._building.pop(worker, None)
        options: dict[str, object] = {}
        if self._on_cluster and worker in self._has_started:
            # Its bundle may have gone with its node. Asking for no core, it fits on any other.
            # If it asked for nothing, Ray would route it through any node, even the dead one.
            self._nodes[worker] = node_for(worker, self._nodes)
            strategy = NodeAffinitySchedulingStrategy(self._nodes[worker], soft=True)
            options = {"num_cpus": 0, "memory": 1, "scheduling_strategy": strategy}
        elif group := ray.util.get_current_placement_group():
            # Bundle 0 is the trainer's.
            strategy = PlacementGroupSchedulingStrategy(group, worker + 1, True)
            options = {"scheduling_strategy": strategy}
        self._has_started.add(worker)
        actor_class = self._actor_class.options(**options)
        return actor_class.remote(config=self._config, worker_index=worker + 1)

    def _fetch(self, worker: int, reference: ray.ObjectRef) -> Reply | WorkerFailure:
        reply = super()._fetch(worker, reference)
        if isinstance(reply, WorkerFailure):
            return reply
        self._count_overrun(worker)
        if reply.node:
            self._nodes[worker] = reply.node
        if reply.seconds:
            self._transit[worker] += time.perf_counter() - self._called_at[worker] - reply.seconds
        if reply.rollout:
            seconds = reply.rollout.seconds
            seconds["transfer"] += max(0.0, self._transit.pop(worker))
            seconds["reset"] = seconds.get("reset", 0.0) + self._overrun.pop(worker, 0.0)
        return reply

    def _death_of(self, worker: int) -> WorkerFailure:
        if not self._on_cluster:
            return super()._death_of(worker)
        cause = "died (a lost node, a crash in native code, a signal, or too little memory)"
        return WorkerFailure(cause, self._nodes.get(worker))

    def _count_overrun(self, runner: int) -> None:
        """Count as reset time, not transit, how long the last call waited behind `build_ahead`."""
        if runner not in self._building:
            return
        began, building = self._building.pop(runner)
        # An actor takes its calls in order, so this one has ended.
        seconds = super()._fetch(runner, building)
        if isinstance(seconds, float):
            overrun = max(0.0, began + seconds - self._called_at[runner])
            self._overrun[runner] += overrun
            self._transit[runner] -= overrun


class LocalRunners:
    """Env runners in the trainer's process. They play what they would play as Ray actors."""

    def __init__(self, config: PlanConfig, stop_requested: Callable[[], bool]) -> None:
        resources = config.plan.spec.resources
        self.count = resources.runner_count
        self._runners = [
            ArrayEnvRunner(config=config, worker_index=n + 1) for n in range(self.count)
        ]
        for runner in self._runners:
            runner.stop_requested = stop_requested
        self.local_env_runner = self._runners[0]
        self.takes_turns = not resources.runner_threads
        pool = LocalWorkerPool if self.takes_turns else ThreadWorkerPool
        self._pool: WorkerPool[Reply] = pool(self._runners)
        self._callers_threads = torch.get_num_threads()

    def share(self, value: object) -> object:
        return value

    def call(self, worker: int, timeout: float, method: str, *arguments: object) -> None:
        self._pool.call(worker, timeout, method, *arguments)

    def poll(self) -> list[tuple[int, Reply | WorkerFailure]]:
        return self._pool.poll()

    def build_ahead(self, runner: int) -> None:
        """Do nothing, since a single process has no idle time to fill."""

    def stop(self) -> None:
        self._pool.stop()
        torch.set_num_threads(self._callers_threads)

    def foreach_env_runner(
        self, func: Callable[[ArrayEnvRunner], T], *, local_env_runner: bool = True
    ) -> list[T]:
        """Return `func` of each runner, as `RayRunners` does."""
        return [func(runner) for runner in self._runners]
