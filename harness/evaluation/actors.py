"""Puts an evaluation's workers into a `WorkerPool`, as Ray actors or in this process."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from harness.cluster.worker_pool import LocalWorkerPool, RayWorkerPool, WorkerPool
from harness.evaluation.tasks import EpisodeJob, EvalReply, PolicySet


def eval_pool(actors: int, cpus: int, stop_requested: Callable[[], bool]) -> WorkerPool[EvalReply]:
    """Return a pool of `actors` Ray actors that reserve `cpus` cores each.

    With no actors, the pool has one worker in this process.
    """
    if actors:
        return RayWorkerPool(EvalActor, actors, cpus)
    return LocalWorkerPool([InProcessEvalActor(stop_requested)])


class EvalActor:
    """Wraps an `EvalWorker`, so that only the actor's process has to import torch."""

    def __init__(self, number: int, stop_requested: Callable[[], bool] = lambda: False) -> None:
        from harness.evaluation.worker import EvalWorker

        self._worker = EvalWorker(number, stop_requested)

    def begin(self, job: EpisodeJob, *policy_sets: PolicySet) -> EvalReply:
        """Begin a job, and play for a moment."""
        return self._worker.begin(job, *policy_sets)

    def play_on(self) -> EvalReply:
        """Play the job for another moment."""
        return self._worker.play_on()

    def stop(self) -> None:
        """Close the game."""
        self._worker.close()


class InProcessEvalActor(EvalActor):
    """Plays with global generators of its own, so that evaluating does not change training."""

    def __init__(self, stop_requested: Callable[[], bool]) -> None:
        super().__init__(1, stop_requested)
        self._random_state = random.getstate(), np.random.get_state()

    def begin(self, job: EpisodeJob, *policy_sets: PolicySet) -> EvalReply:
        with self._isolated():
            return super().begin(job, *policy_sets)

    def play_on(self) -> EvalReply:
        with self._isolated():
            return super().play_on()

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        import torch

        callers_state = _swap_random_state(self._random_state)
        callers_threads = torch.get_num_threads()
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            self._random_state = _swap_random_state(callers_state)
            torch.set_num_threads(callers_threads)


def _swap_random_state(state: tuple[Any, Any]) -> tuple[Any, Any]:
    """Set the states of Python's and NumPy's global generators, and return their old states."""
    before = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before
