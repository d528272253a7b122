"""Pools of workers: Ray actors, or an object in this process. Runners and evaluation use them."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import ray

from harness.spec.model import Spec

ReplyT = TypeVar("ReplyT")

# For a new process to import torch, RLlib and perhaps TensorFlow, from a slow shared disk.
START_SECONDS = 600.0
_POLL_SECONDS = 0.1
# A longer poll was a pause of this process, as after Ctrl-Z or a closed lid, and no worker's fault.
_LONGEST_POLL_SECONDS = 1.0
_STOP_SECONDS = 3.0
# With more calls in flight than this, taking one reply at a time would be quadratic work.
_FEW_CALLS = 2


@dataclass(frozen=True)
class WorkerFailure:
    """Why a worker did not reply. The pool starts a new worker at its next call."""

    # It completes a sentence whose subject is the worker, as in "died".
    cause: str
    # On a cluster, the id of the node that the worker was on, if that is known.
    node: str | None = None
    # The worker's method raised this, so a new worker is likely to fail in the same way.
    exception: BaseException | None = None


class WorkerPool(Protocol[ReplyT]):
    """Calls methods of `count` workers, numbered from 0. Each has at most one call in flight."""

    count: int

    def call(self, worker: int, timeout: float, method: str, *arguments: object) -> None:
        """Begin a call. The worker counts as hung if it has not replied in `timeout` seconds."""

    def poll(self) -> list[tuple[int, ReplyT | WorkerFailure]]:
        """Return the workers whose calls have ended, with the results. It waits only a moment."""

    def stop(self) -> None:
        """Call each worker's `stop`, and drop the calls in flight."""


def call_timeout(spec: Spec, game_timeout: float) -> float:
    """Return the seconds that a started worker may take to reply.

    `game_timeout` is the longest that its games may wait in one step before they report a hang by
    themselves. They give a better account of it, so they get the time to do so.
    """
    return max(spec.faults.hang_timeout, 3 * game_timeout) + 1


@dataclass
class _Call:
    worker: int
    seconds_left: float


class RayWorkerPool(Generic[ReplyT]):
    """A `WorkerPool` of Ray actors. Each actor starts at its first call."""

    def __init__(self, actor_class: type, count: int, cpus: int) -> None:
        """Worker `n` is `actor_class(n + 1)`, and reserves `cpus` cores."""
        self.count = count
        self._actor_class = ray.remote(num_cpus=cpus)(actor_class)
        self._actors: dict[int, ray.actor.ActorHandle] = {}
        self._calls: dict[ray.ObjectRef, _Call] = {}

    def call(self, worker: int, timeout: float, method: str, *arguments: object) -> None:
        if worker not in self._actors:
            self._actors[worker] = self._start_actor(worker)
        reference = getattr(self._actors[worker], method).remote(*arguments)
        self._calls[reference] = _Call(worker, timeout)

    def poll(self) -> list[tuple[int, ReplyT | WorkerFailure]]:
        start = time.monotonic()
        pending = list(self._calls)
        ready = ray.wait(pending, timeout=_POLL_SECONDS)[0]
        if ready and len(pending) > _FEW_CALLS:
            ready = set(ray.wait(pending, num_returns=len(pending), timeout=0)[0])
        waited = min(time.monotonic() - start, _LONGEST_POLL_SECONDS)
        results: list[tuple[int, ReplyT | WorkerFailure]] = []
        for reference, call in list(self._calls.items()):
            call.seconds_left -= waited
            if reference in ready:
                result = self._fetch(call.worker, reference)
            elif call.seconds_left < 0:
                result = WorkerFailure("hung for longer than faults.hang_timeout")
            else:
                continue
            del self._calls[reference]
            if isinstance(result, WorkerFailure):
                ray.kill(self._actors.pop(call.worker))
            results.append((call.worker, result))
        return results

    def stop(self) -> None:
        """Let the workers close their games, but do not wait for one that hangs."""
        if stopping := [actor.stop.remote() for actor in self._actors.values()]:
            ray.wait(stopping, num_returns=len(stopping), timeout=_STOP_SECONDS)
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        self._calls.clear()

    def _start_actor(self, worker: int) -> ray.actor.ActorHandle:
        return self._actor_class.remote(worker + 1)

    def _fetch(self, worker: int, reference: ray.ObjectRef) -> ReplyT | WorkerFailure:
        """Return the result of a call that has ended."""
        try:
            reply: ReplyT = ray.get(reference)
        except ray.exceptions.OutOfMemoryError:
            return WorkerFailure("was killed because the machine ran out of memory")
        except ray.exceptions.RayTaskError as error:
            print(error)
            return WorkerFailure(f"raised {error.cause!r}", exception=error.cause)
        except ray.exceptions.RayError as error:
            print(error)
            return self._death_of(worker)
        return reply

    def _death_of(self, worker: int) -> WorkerFailure:
        return WorkerFailure("died (a crash in native code, a signal, or too little memory)")


class LocalWorkerPool(Generic[ReplyT]):
    """A `WorkerPool` of one object in this process. `poll` runs its call, however long it takes."""

    count = 1

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._call: Callable[[], ReplyT]

    def call(self, worker: int, timeout: float, method: str, *arguments: object) -> None:
        self._call = functools.partial(getattr(self._worker, method), *arguments)

    def poll(self) -> list[tuple[int, ReplyT | WorkerFailure]]:
        return [(0, self._call())]

    def stop(self) -> None:
        self._worker.stop()
