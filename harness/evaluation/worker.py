"""A worker, which plays batches of episodes in calls that each return within moments."""

import contextlib
import random
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from envs.errors import EnvSetupError
from harness.cluster.worker_pool import LocalWorkerPool, RayWorkerPool, WorkerPool
from harness.errors import StopRequestedError
from harness.evaluation.records import Match, Reply
from harness.rollout.failures import report_failure

if TYPE_CHECKING:  # Only a process that plays has to import torch.
    from harness.evaluation.playing import MatchPlay

# A worker replies so often, so that a stop or a hang is noticed.
_REPLY_SECONDS = 0.25


def make_pool(actors: int, cpus: int, stop_requested: Callable[[], bool]) -> WorkerPool[Reply]:
    """Return so many Ray actors that reserve `cpus` cores each, or a worker in this process."""
    if actors:
        return RayWorkerPool(EvalActor, actors, cpus)
    return LocalWorkerPool([EvalActor(1, stop_requested)])


class EvalActor:
    """Plays on one core, and with global generators of its own, so that it disturbs no training."""

    def __init__(self, number: int, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self._number = number
        self._stop_requested = stop_requested
        self._match: Match
        self._play: MatchPlay | None = None
        self._steps: Iterator[None]
        self._generators: tuple[Any, ...] | None = None
        self._libraries: Any = None

    def begin(self, match: Match | None, batch: range) -> Reply:
        """Begin a batch of this match, or else of the last one, and play for a moment."""
        if match:
            self.stop()
            self._match = match
        self._steps = self._play_batch(batch)
        return self.play_on()

    def play_on(self) -> Reply:
        """Play for a moment. A batch's last reply has `records`, a `fault` or a `failure`."""
        try:
            with self._isolated():
                deadline = perf_counter() + _REPLY_SECONDS
                for _ in self._steps:
                    if perf_counter() >= deadline or (self._play and self._play.notes):
                        break
                assert self._play is not None
                return self._play.reply()
        except StopRequestedError:
            raise
        except Exception as error:
            return Reply(failure=report_failure(error, "Playing", (EnvSetupError,)))

    def stop(self) -> None:
        """Close the game."""
        play, self._play = self._play, None
        if play:
            play.close()

    def _play_batch(self, batch: range) -> Iterator[None]:
        import torch

        from harness.evaluation.playing import MatchPlay

        self._play = self._play or MatchPlay(self._match, self._number, self._stop_requested)
        seed = self._match.seed_of(batch.start)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        self._play.begin(batch)
        yield from self._play.steps()

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        import torch
        from threadpoolctl import ThreadpoolController

        self._libraries = self._libraries or ThreadpoolController()
        threads, callers = torch.get_num_threads(), _swap_generators(self._generators)
        torch.set_num_threads(1)
        try:
            with self._libraries.limit(limits=1, user_api="blas"):  # For the bots' products.
                yield
        finally:
            self._generators = _swap_generators(callers)
            torch.set_num_threads(threads)


def _swap_generators(states: tuple[Any, ...] | None) -> tuple[Any, ...]:
    """Give the global generators these states, if there are any, and return their old ones."""
    import torch

    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    if states:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
    return before
