"""Where runners live: in Ray actors, or in this process. Both are called in the same way."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray
import torch
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from harness.cluster.nodes import node_for
from harness.data.messages import Reply
from harness.training.rllib.env_runner import ArrayEnvRunner

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 2.0
# With more calls than this, taking one answer at a time would be quadratic work.
_FEW = 2


@dataclass(frozen=True)
class WorkerFailure:
    """Why a runner will never reply."""

    cause: str
    # On a cluster, the node that it was on.
    node: str | None = None


Answer = Reply | WorkerFailure


@dataclass
class _Call:
    runner: int
    timeout: float
    made_at: float = field(default_factory=time.perf_counter)
    waited: float = 0.0


class RunnerPool(Protocol):
    """Runners are numbered from 0. Each has at most one call in flight."""

    def share(self, value: Any) -> Any:
        """A stand-in for an argument that many calls will take."""

    def call(self, runner: int, timeout: float, method: str, *arguments: Any) -> None: ...

    def build_ahead(self, runner: int) -> None:
        """Gives it something to do until its next call, which waits for that. It has no answer."""

    def answers(self) -> list[tuple[int, Answer]]:
        """Returns within a moment, maybe with none."""

    def replace(self, runner: int) -> None: ...

    def stop(self) -> None: ...


class RayRunners(EnvRunnerGroup):
    def __init__(self, config: Any) -> None:
        self._calls: dict[Any, _Call] = {}
        # For each runner, since its last rollout: how long weights and replies were in transit.
        self._transit: dict[int, float] = defaultdict(float)
        # By runner: when it was told to build ahead, and the call. And how long it then overran.
        self._building: dict[int, tuple[float, Any]] = {}
        self._overrun: dict[int, float] = defaultdict(float)
        self._nodes: dict[int, str] = {}
        self._on_cluster: bool = config.plan.on_cluster
        super().__init__(config=config, local_env_runner=False)
        self._actor_ids: list[int] = sorted(self._worker_manager.actor_ids())

    def share(self, value: Any) -> Any:
        start = time.perf_counter()
        reference = ray.put(value)
        spent = time.perf_counter() - start
        for runner in range(len(self._actor_ids)):
            self._transit[runner] += spent
        return reference

    def call(self, runner: int, timeout: float, method: str, *arguments: Any) -> None:
        call = _Call(runner, timeout)
        self._calls[getattr(self._actor(runner), method).remote(*arguments)] = call

    def build_ahead(self, runner: int) -> None:
        self._building[runner] = time.perf_counter(), self._actor(runner).build_ahead.remote()

    def answers(self) -> list[tuple[int, Answer]]:
        start = time.monotonic()
        pending = list(self._calls)
        ready = ray.wait(pending, timeout=_POLL_SECONDS)[0]
        if ready and len(pending) > _FEW:
            ready = set(ray.wait(pending, num_returns=len(pending), timeout=0)[0])
        # A longer pause is ours, as after Ctrl-Z or a closed lid, and no runner's fault.
        pause = min(time.monotonic() - start, 10 * _POLL_SECONDS)
        answers: list[tuple[int, Answer]] = []
        for reference, call in list(self._calls.items()):
            call.waited += pause
            if reference in ready:
                answers.append((call.runner, self._fetch(reference, call)))
            elif call.waited > call.timeout:
                answers.append(
                    (call.runner, WorkerFailure("hung for longer than faults.hang_timeout"))
                )
            else:
                continue
            del self._calls[reference]
        return answers

    def replace(self, runner: int) -> None:
        self._building.pop(runner, None)
        ray.kill(self._worker_manager.remove_actor(self._actor_ids[runner]))
        arguments = {"worker_index": runner + 1, "config": self._remote_config_obj_ref}
        if self._on_cluster:
            # Its bundle may have gone with its node. Asking for no core, it fits on any other.
            node = self._nodes[runner] = node_for(runner, self._nodes)
            strategy = NodeAffinitySchedulingStrategy(node, soft=True)
            # If it asked for nothing, Ray would route it through any node, even the dead one.
            kind = ray.remote(num_cpus=0, memory=1, scheduling_strategy=strategy)(ArrayEnvRunner)
            actor = kind.remote(**arguments)
        else:
            count = len(self._actor_ids)
            actor = self._make_worker(
                env_creator=None, validate_env=None, num_workers=count, **arguments
            )
        self._worker_manager.add_actors([actor])
        self._actor_ids[runner] = max(self._worker_manager.actor_ids())

    def stop(self) -> None:
        """Lets the environments close, but does not wait for one that hangs."""
        closing = [actor.stop.remote() for actor in self._worker_manager.actors().values()]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        self._worker_manager.clear()

    def _actor(self, runner: int) -> Any:
        return self._worker_manager.actors()[self._actor_ids[runner]]

    def _fetch(self, reference: Any, call: _Call) -> Answer:
        try:
            reply: Reply = ray.get(reference)
            self._count_overrun(call)
        except ray.exceptions.OutOfMemoryError:
            return WorkerFailure("was killed because the machine ran out of memory")
        except ray.exceptions.RayTaskError as error:
            return Reply(failure=f"A runner could not start: {error.cause!r}.")
        except ray.exceptions.RayError as error:
            print(error)
            node = self._nodes.get(call.runner) if self._on_cluster else None
            causes = "a lost node, " * self._on_cluster + "a crash in native code, a signal"
            return WorkerFailure(f"died ({causes}, or too little memory)", node)
        if reply.node:
            self._nodes[call.runner] = reply.node
        if reply.seconds:
            self._transit[call.runner] += time.perf_counter() - call.made_at - reply.seconds
        if reply.rollout:
            seconds = reply.rollout.seconds
            seconds["transfer"] += max(0.0, self._transit.pop(call.runner))
            seconds["reset"] = seconds.get("reset", 0.0) + self._overrun.pop(call.runner, 0.0)
        return reply

    def _count_overrun(self, answered: _Call) -> None:
        """A runner takes its calls in order, so what it was building before this one is built."""
        if building := self._building.pop(answered.runner, None):
            began, seconds = building[0], ray.get(building[1])
            overrun = max(0.0, began + seconds - answered.made_at)
            self._overrun[answered.runner] += overrun
            self._transit[answered.runner] -= overrun


class LocalRunners:
    """They take turns, and play just what they would play in processes of their own."""

    def __init__(self, config: Any, count: int, stop_requested: Callable[[], bool]) -> None:
        self._runners = [ArrayEnvRunner(config=config, worker_index=i + 1) for i in range(count)]
        for runner in self._runners:
            runner.stop_requested = stop_requested
        self._calls: list[tuple[int, str, tuple[Any, ...]]] = []
        self._callers_threads = torch.get_num_threads()
        self.local_env_runner = self._runners[0]

    def share(self, value: Any) -> Any:
        return value

    def call(self, runner: int, timeout: float, method: str, *arguments: Any) -> None:
        self._calls.append((runner, method, arguments))

    def build_ahead(self, runner: int) -> None:
        """In one process, no time is idle."""

    def answers(self) -> list[tuple[int, Answer]]:
        runner, method, arguments = self._calls.pop(0)
        return [(runner, getattr(self._runners[runner], method)(*arguments))]

    def replace(self, runner: int) -> None:
        raise AssertionError("A runner in this process cannot be lost.")

    def stop(self) -> None:
        torch.set_num_threads(self._callers_threads)
        for runner in self._runners:
            runner.stop()

    def foreach_env_runner(self, func: Callable[[ArrayEnvRunner], Any], **kwargs: Any) -> list[Any]:
        """As in RLlib's `EnvRunnerGroup`, for users' callbacks."""
        return [func(runner) for runner in self._runners]
