"""A worker, which plays batches of episodes in calls that each return within moments."""

from collections.abc import Callable, Generator
from time import perf_counter
from typing import TYPE_CHECKING

from envs.errors import EnvSetupError
from harness.cluster.worker_pool import LocalWorkerPool, RayWorkerPool, WorkerPool
from harness.errors import StopRequestedError
from harness.evaluation.records import Match, Reply
from harness.rollout.failures import report_failure

if TYPE_CHECKING:  # Only a process that plays has to import torch.
    from harness.evaluation.on_device import DeviceMatchPlay
    from harness.evaluation.playing import MatchPlay

# A worker replies so often, so that a stop or a hang is noticed.
_REPLY_SECONDS = 0.25


def make_pool(actors: int, cpus: int, stop_requested: Callable[[], bool]) -> WorkerPool[Reply]:
    """Return so many Ray actors that reserve `cpus` cores each, or a worker in this process."""
    if actors:
        return RayWorkerPool(EvalActor, actors, cpus)
    return LocalWorkerPool(EvalActor(1, stop_requested))


class EvalActor:
    """Keeps a match between its batches, as a Ray actor or in the process of its caller."""

    def __init__(self, number: int, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self._number = number
        self._stop_requested = stop_requested
        self._match: Match
        self._play: MatchPlay | DeviceMatchPlay | None = None
        self._steps: Generator[None] | None = None

    def begin(self, match: Match | None, batch: range) -> Reply:
        """Begin a batch of this match, or else of the last one, and play for a moment."""
        if match:
            self.stop()
            self._match = match
        self._steps = self._play_batch(batch)
        return self.play_on()

    def play_on(self) -> Reply:
        """Play for a moment. A batch's last reply has `records`, a `fault` or a `failure`."""
        deadline = perf_counter() + _REPLY_SECONDS
        try:
            for _ in self._steps or ():
                if perf_counter() >= deadline or (self._play and self._play.notes):
                    break
            assert self._play is not None
            return self._play.reply()
        except StopRequestedError:
            raise
        except Exception as error:
            return Reply(failure=report_failure(error, "Playing", (EnvSetupError,)))

    def stop(self) -> None:
        """Give up the batch in progress, and close the game."""
        for each in filter(None, [self._steps, self._play]):
            each.close()
        self._steps = self._play = None

    def _play_batch(self, batch: range) -> Generator[None]:
        if self._match.why_on_cpu:
            from harness.evaluation.playing import MatchPlay

            self._play = self._play or MatchPlay(self._match, self._number, self._stop_requested)
        else:
            from harness.evaluation.on_device import DeviceMatchPlay

            self._play = self._play or DeviceMatchPlay(self._match)
        self._play.begin(batch)
        yield from self._play.steps()
