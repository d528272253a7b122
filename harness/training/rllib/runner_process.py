"""Runners in processes of their own, which feed a worker whose simulator is slow."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from harness.cluster.driver_link import step_timeout
from harness.cluster.nodes import node_for
from harness.cluster.worker_pool import START_SECONDS, RayWorkerPool, WorkerFailure
from harness.data.experience import RETRIES_OF_SAVED_GAMES
from harness.errors import HarnessError, RunError, StopRequestedError
from harness.training.faults import Loss
from harness.training.rllib.config import PlanConfig
from harness.training.rllib.env_runner import ArrayEnvRunner
from harness.training.runners import Handout, Origin, Progress

T = TypeVar("T")

# A long rollout is played in calls of this length, so that a silent runner is known to hang.
_CALL_SECONDS = 1.0


class SharedByRunners:
    """What one worker's runner processes have in common."""

    def __init__(self, config: PlanConfig) -> None:
        self.plan, self.cpus = config.plan, config.runner_cpus
        self.config = ray.put(config)
        self.group = ray.util.get_current_placement_group()
        # On a cluster, by runner.
        self.nodes: dict[int, str] = {}
        self._handout: tuple[Handout, ray.ObjectRef] | None = None
        self._lock = threading.Lock()

    def reference_to(self, handout: Handout) -> ray.ObjectRef:
        """Return a handout in Ray's store, from which each node fetches it only once."""
        with self._lock:
            if self._handout is None or self._handout[0] is not handout:
                self._handout = handout, ray.put(handout)
            return self._handout[1]


class RunnerProcess(RayWorkerPool[Any]):
    """A `Runner` that is a Ray actor. One that dies or hangs is replaced, from its last rollout."""

    def __init__(self, shared: SharedByRunners, worker_index: int) -> None:
        super().__init__(ArrayEnvRunner, 1, cpus=1)
        self.worker_index = worker_index
        self.must_stop: Callable[[], bool] = lambda: False
        self._shared = shared
        self._plan = shared.plan
        self._is_started = self._has_played = False
        self._has_been_lost = False
        # How often it has been started from the same saved games.
        self._starts = 0
        # When it was told to build ahead, and that call.
        self._building: tuple[float, ray.ObjectRef] | None = None
        # The seconds that this rollout has spent in transit, and waiting for a reset.
        self._transit = self._overrun = 0.0
        self._actors[0] = self._start_actor(0)  # It imports while the worker builds its networks.

    def start(self, handout: Handout, origin: Origin) -> Progress:
        """Do `Runner.start`. If the process is lost meanwhile, `play` tries again."""
        self._origin = origin
        if self._starts >= RETRIES_OF_SAVED_GAMES:
            origin = self._origin = replace(origin, saved=None)
        elif not handout.orders.version:  # Nothing is kept of the first episodes, so they recur.
            origin = replace(origin, restarts=0)
        self._starts += 1
        reply = self._call(START_SECONDS, "start", handout, origin)
        if isinstance(reply, Loss):
            return Progress(faults=[reply])
        self._is_started, self._has_played = True, handout.orders.version > 0
        if reply.node:
            self._shared.nodes[self.worker_index] = reply.node
        return cast(Progress, reply)

    def play(self, handout: Handout, env_steps: int | None, seconds: float) -> Progress:
        """Do `Runner.play`."""
        if not self._is_started:
            return self.start(handout, self._origin)
        began, seconds = time.monotonic(), min(seconds, _CALL_SECONDS)
        timeout = seconds + step_timeout(self._plan)
        reply = self._call(timeout, "play_and_save", handout, env_steps, seconds)
        return (
            Progress(faults=[reply]) if isinstance(reply, Loss) else self._received(began, *reply)
        )

    def save(self) -> dict[str, Any] | None:
        """Do `Runner.save`."""
        return self._origin.saved

    def apply(self, func: Callable[[Any], T]) -> T:
        """Do `Runner.apply`."""
        if (actor := self._actors.get(0)) is None:
            raise RunError(f"A callback has called runner {self.worker_index}, which has died.")
        result: T = ray.get(actor.apply.remote(func))
        return result

    def _call(self, timeout: float, method: str, handout: Handout, *arguments: object) -> Any:
        """Return the result of one of the actor's methods, or the `Loss` of the actor."""
        self.call(0, timeout, method, self._shared.reference_to(handout), *arguments)
        results: list[tuple[int, Any]] = []
        while not results:
            results = self.poll()
            if self.must_stop():  # Then a dead runner may only have had the same signal.
                raise StopRequestedError
        if not isinstance(result := results[0][1], WorkerFailure):
            return result
        if isinstance(result.exception, HarnessError):
            raise result.exception
        if result.exception is not None:
            raise RunError(f"A runner could not start: {result.exception!r}.")
        keeps_games = self._origin.saved is not None and self._starts < RETRIES_OF_SAVED_GAMES
        dropped = self._plan.spec.resources.envs_per_runner * (self._has_played and not keeps_games)
        cause = f"Runner {self.worker_index} {result.cause}"
        self._is_started = self._has_played = False
        self._has_been_lost, self._building = True, None
        self._origin = replace(self._origin, restarts=self._origin.restarts + 1)
        return Loss(cause, dropped, node=result.node, runner=self.worker_index)

    def _received(
        self, called_at: float, progress: Progress, saved: dict[str, Any] | None, seconds: float
    ) -> Progress:
        """Keep what a replacement would need, and add the time in transit to the rollout's."""
        overrun = 0.0
        if self._building is not None:  # An actor takes its calls in order, so this one has ended.
            (began, building), self._building = self._building, None
            overrun = max(0.0, began + ray.get(building) - called_at)
        self._overrun += overrun
        self._transit += max(0.0, time.monotonic() - called_at - seconds - overrun)
        if rollout := progress.rollout:
            rollout.seconds["transfer"] += self._transit
            rollout.seconds["reset"] = rollout.seconds.get("reset", 0.0) + self._overrun
            self._transit = self._overrun = 0.0
            user_state = rollout.user_state[str(self.worker_index)]
            self._origin = Origin(self._origin.restarts, user_state, saved)
            self._starts, self._has_played = 0, True
            if self._plan.path.build_ahead and not self._plan.spec.algorithm.max_lag:
                self._building = time.monotonic(), self._actors[0].build_ahead.remote()
        return progress

    def _start_actor(self, worker: int) -> ray.actor.ActorHandle:
        shared = self._shared
        options: dict[str, object] = {"num_cpus": shared.cpus}
        if self._plan.on_cluster and self._has_been_lost:
            # Its bundle may have gone with its node. Asking for no core, it fits on any other.
            # If it asked for nothing, Ray would route it through any node, even the dead one.
            node = shared.nodes[self.worker_index] = node_for(self.worker_index, dict(shared.nodes))
            strategy = NodeAffinitySchedulingStrategy(node, soft=True)
            options = {"num_cpus": 0, "memory": 1, "scheduling_strategy": strategy}
        elif shared.group:
            # RLlib may have put a worker on any bundle's cores, so a runner takes any that is left.
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
                shared.group, -1, True
            )
        actor_class = self._actor_class.options(**options)
        return actor_class.remote(config=shared.config, worker_index=self.worker_index)

    def _death_of(self, worker: int) -> WorkerFailure:
        if not self._plan.on_cluster:
            return super()._death_of(worker)
        cause = "died (a lost node, a crash in native code, a signal, or too little memory)"
        return WorkerFailure(cause, self._shared.nodes.get(self.worker_index))
