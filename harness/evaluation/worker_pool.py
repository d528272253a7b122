"""Where an evaluation's workers live: in Ray actors, or one in this process."""

import random
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import ray

from harness.evaluation.tasks import EvalReply

_POLL_SECONDS = 0.1
_CLOSE_SECONDS = 3.0


class EvalWorkers(Protocol):
    """Numbered from 0. Each has at most one call in flight."""

    count: int

    def share(self, value: Any) -> Any: ...

    def call(self, worker: int, timeout: float, method: str, *arguments: Any) -> None: ...

    def answers(self) -> list[tuple[int, EvalReply]]: ...

    def close(self) -> None: ...


class _Remote:
    """Spares the process that starts referees the import of torch and RLlib."""

    def __init__(self, number: int) -> None:
        from harness.evaluation.worker import EvalWorker

        self._worker = EvalWorker(number)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)


class RayEvalWorkers:
    def __init__(self, count: int, cpus: int) -> None:
        """In a trial they ask for no `cpus`, and use those of its runners, which wait meanwhile."""
        self.count = count
        self._kind = ray.remote(num_cpus=cpus)(_Remote)
        self._actors: dict[int, Any] = {}
        # By reference: the referee, and the seconds that it has left.
        self._calls: dict[Any, tuple[int, float]] = {}

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def call(self, worker: int, timeout: float, method: str, *arguments: Any) -> None:
        if worker not in self._actors:
            self._actors[worker] = self._kind.remote(worker + 1)
        self._calls[self._actors[worker].call.remote(method, *arguments)] = worker, timeout

    def answers(self) -> list[tuple[int, EvalReply]]:
        start = time.monotonic()
        ready, _ = ray.wait(list(self._calls), timeout=_POLL_SECONDS)
        pause, answers = min(time.monotonic() - start, 10 * _POLL_SECONDS), []
        for reference, (worker, left) in list(self._calls.items()):
            del self._calls[reference]
            if reference in ready:
                answers.append((worker, self._fetch(worker, reference)))
            elif left < pause:
                answers.append((worker, self._lose(worker, "hung for faults.hang_timeout")))
            else:
                self._calls[reference] = worker, left - pause
        return answers

    def close(self) -> None:
        if closing := [actor.call.remote("close") for actor in self._actors.values()]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        self._calls.clear()

    def _fetch(self, worker: int, reference: Any) -> EvalReply:
        try:
            reply: EvalReply = ray.get(reference)
        except ray.exceptions.RayError as error:
            print(error)
            return self._lose(worker, "died")
        return reply

    def _lose(self, worker: int, how: str) -> EvalReply:
        ray.kill(self._actors.pop(worker))
        return EvalReply(fault=f"A worker {how}")


class LocalEvalWorker:
    count = 1

    def __init__(self, stop_requested: Callable[[], bool]) -> None:
        from harness.evaluation.worker import EvalWorker

        self._worker = EvalWorker(1, stop_requested)
        self._call: tuple[str, tuple[Any, ...]] | None = None
        self._random_state = random.getstate(), np.random.get_state()

    def share(self, value: Any) -> Any:
        return value

    def call(self, worker: int, timeout: float, method: str, *arguments: Any) -> None:
        self._call = method, arguments

    def answers(self) -> list[tuple[int, EvalReply]]:
        """Leaves the global generators as they were, or evaluating would change what is learned."""
        import torch

        assert self._call is not None
        method, arguments = self._call
        callers, threads = _swap_random_state(self._random_state), torch.get_num_threads()
        try:
            with torch.random.fork_rng(devices=[]):
                return [(0, getattr(self._worker, method)(*arguments))]
        finally:
            self._random_state = _swap_random_state(callers)
            torch.set_num_threads(threads)

    def close(self) -> None:
        self._worker.close()


def _swap_random_state(state: Any) -> Any:
    before = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before
