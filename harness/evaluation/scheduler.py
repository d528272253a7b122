"""Deals the batches of matches out to workers, and gathers each match's result."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cluster.restarts import RestartBudget
from harness.cluster.worker_pool import START_SECONDS, WorkerFailure, WorkerPool, call_timeout
from harness.errors import RunError, StopRequestedError
from harness.evaluation.records import Match, Reply, Result, Side
from harness.metrics.records import EpisodeRecord
from harness.rollout.adapters.kind import kind_of

if TYPE_CHECKING:
    from harness.store.trajectories import TrajectoryFile


class Scheduler:
    """Knows which batches wait, which are being played, and what the others gave.

    A batch whose game or worker crashes is played again, `faults.max_restarts` times for each run.
    """

    def __init__(
        self,
        matches: Sequence[Match],
        workers: int,
        note: Callable[[str], None],
        folder: Path = Path(),
    ) -> None:
        """`note` tells the user something. Recorded decisions wait on the disk in `folder`."""
        self._note = note
        self._note_once = functools.cache(note)
        self._folder = folder
        self._waiting = deque((m, batch) for m in matches for batch in m.batches(max(1, workers)))
        # By worker: its batch, and how far that has come.
        self._playing: dict[int, tuple[Match, range]] = {}
        self._progress: dict[int, float] = {}
        # The last reply of each finished batch, by its first episode.
        self._finished: dict[Match, dict[int, Reply]] = defaultdict(dict)
        self._episodes_left = {match: match.rules.episodes for match in matches}
        self._episodes_done = 0
        self._decisions: dict[Match, TrajectoryFile] = {}
        # Restarts never expire. A batch has a fixed seed, so a slow crash would recur for ever.
        self._restarts: dict[Side, RestartBudget] = {
            match.sides[0]: RestartBudget(match.plan.spec.faults.max_restarts) for match in matches
        }

    @property
    def batches_left(self) -> int:
        """The number of batches that are not finished."""
        return len(self._waiting) + len(self._playing)

    @property
    def progress(self) -> float:
        """The number of episodes so far, with a share of each that is in progress."""
        return self._episodes_done + sum(self._progress.values())

    def play(
        self, pool: WorkerPool[Reply], stop_requested: Callable[[], bool]
    ) -> Iterator[Result | None]:
        """Yield each match's result as it is completed, and None several times a second.

        It may be left and called with another pool, which starts the batches in progress again.
        """
        for worker in list(self._playing):
            self._put_back(worker)
        known: dict[int, Match] = {}  # A worker is sent a match's weights only once.
        while self.batches_left:
            idle = [worker for worker in range(pool.count) if worker not in self._playing]
            for worker in idle[: len(self._waiting)]:
                match, batch = self._playing[worker] = self._waiting.popleft()
                new = None if known.get(worker) is match else match
                known[worker] = match
                pool.call(worker, START_SECONDS, "begin", new, batch)
            replies = pool.poll()
            if stop_requested():
                raise StopRequestedError
            for worker, reply in replies:
                if isinstance(reply, WorkerFailure):
                    reply = Reply(fault=f"A worker {reply.cause}")
                if reply.fault:
                    del known[worker]
                yield from self._receive(pool, worker, reply)
            yield None

    def close(self) -> None:
        """Delete the decisions of the matches that were not completed."""
        for file in self._decisions.values():
            file.close()

    def _receive(self, pool: WorkerPool[Reply], worker: int, reply: Reply) -> Iterator[Result]:
        match, batch = self._playing[worker]
        for note in reply.notes:
            self._note_once(note)
        if reply.failure:
            raise RunError(reply.failure)
        for piece in reply.decisions:
            self._decisions_of(match).add(batch.start, piece)
        if reply.fault:
            cause, _, log = reply.fault.partition("\n")
            cause = cause.removesuffix(".")
            self._restarts[match.sides[0]].take_or_raise(cause, log)
            self._note(f"{cause}. What it was playing is played again.")
            self._put_back(worker)
        elif reply.records is None:
            self._progress[worker] = min(reply.progress, len(batch))
            spec = match.plan.spec
            pool.call(worker, call_timeout(spec, kind_of(spec.env).timeout), "play_on")
        else:
            del self._playing[worker]
            self._progress.pop(worker, None)
            self._finished[match][batch.start] = reply
            self._episodes_done += len(batch)
            self._episodes_left[match] -= len(batch)
            if not self._episodes_left[match]:
                yield self._result_of(match)
                if file := self._decisions.pop(match, None):
                    file.close()

    def _put_back(self, worker: int) -> None:
        """Forget what a worker has played of its batch, and let that batch be the next."""
        match, batch = self._playing.pop(worker)
        self._progress.pop(worker, None)
        self._waiting.appendleft((match, batch))
        if file := self._decisions.get(match):
            file.forget(batch.start)

    def _decisions_of(self, match: Match) -> "TrajectoryFile":
        from harness.store.trajectories import TrajectoryFile  # It imports pyarrow.

        if match not in self._decisions:
            self._decisions[match] = TrajectoryFile(self._folder)
        return self._decisions[match]

    def _result_of(self, match: Match) -> Result:
        replies, file = self._finished.pop(match), self._decisions.get(match)
        records: list[EpisodeRecord] = []
        for first in sorted(replies):
            if file:
                file.first_episodes[first] = len(records)
            records += replies[first].records or []
        return Result(match, records, replies[0].video, None if not file or file.is_empty else file)
