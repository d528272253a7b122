"""Several workers as threads of one process. They get the same bits as processes of one machine."""

import functools
import pickle
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from harness.peers.base import PeerLostError, Peers, out_of_step

T = TypeVar("T")


class ThreadGroup:
    """`count` workers, each with a thread of its own and its entry in `peers`.

    If they `take_turns`, only one runs at a time, until its next exchange. Each then has its own
    state of the global random generators, as a process would.
    """

    def __init__(self, count: int, take_turns: bool) -> None:
        self.peers: list[Peers] = [_ThreadPeers(self, rank, count) for rank in range(count)]
        self._take_turns = take_turns
        self._threads = [ThreadPoolExecutor(1, f"worker-{rank}") for rank in range(1, count)]
        self._changed = threading.Condition()
        self._restore_generators = [_saved_generators()] * count
        self._closed: set[int] = set()
        self._returned: set[int] = set()
        self._posted: dict[int, tuple[str, Any]] = {}
        self._result: Any = None
        self._turn = self._round = 0

    def run(self, work: Callable[[int], T]) -> list[T]:
        """Call `work(rank)` for all workers, with rank 0 in this thread, and return the results.

        A worker's own error is raised in preference to the `PeerLostError` that it causes.
        """
        self._returned, self._posted, self._turn = set(), {}, 0
        self._restore_generators[0] = _saved_generators()
        others = [
            thread.submit(self._work, work, rank) for rank, thread in enumerate(self._threads, 1)
        ]
        try:
            first = self._work(work, 0)
            return [first, *(future.result() for future in others)]
        except PeerLostError as loss:
            errors = filter(None, (future.exception() for future in others))
            cause = next((each for each in errors if not isinstance(each, PeerLostError)), loss)
        finally:
            wait(others)
            if self._take_turns:
                self._restore_generators[0]()
        raise cause

    def exchange(self, rank: int, call: str, value: Any, combine: Callable[[list[Any]], T]) -> T:
        """Wait until all workers have given a value, and return what `combine` makes of those."""
        with self._changed:
            if self._closed:
                raise self._lost()
            this_round, everyone = self._round, range(len(self.peers))
            self._posted[rank] = call, value
            if len(self._posted) == len(everyone):
                calls, values = zip(*map(self._posted.pop, everyone), strict=True)
                if len(set(calls)) > 1:
                    raise out_of_step()
                self._result = combine(list(values))
                self._round += 1
            self._end_turn(rank)
            self._begin_turn(
                rank, lambda: self._round > this_round or self._returned or self._closed
            )
            if self._round == this_round:
                raise self._lost()
            return self._result

    def close(self, rank: int) -> None:
        """Take a worker out of the group for good."""
        with self._changed:
            self._closed.add(rank)
            self._changed.notify_all()

    def _work(self, work: Callable[[int], T], rank: int) -> T:
        try:
            with self._changed:
                self._begin_turn(rank, lambda: True)
            return work(rank)
        finally:
            with self._changed:
                self._returned.add(rank)
                self._end_turn(rank)

    def _begin_turn(self, rank: int, can_go_on: Callable[[], object]) -> None:
        self._changed.wait_for(lambda: can_go_on() and (self._turn == rank or not self._take_turns))
        if self._take_turns:
            self._restore_generators[rank]()

    def _end_turn(self, rank: int) -> None:
        if self._take_turns and self._turn == rank:
            self._restore_generators[rank] = _saved_generators()
            following = (*range(rank + 1, len(self.peers)), *range(rank + 1))
            self._turn = next((each for each in following if each not in self._returned), 0)
        self._changed.notify_all()

    def _lost(self) -> PeerLostError:
        return PeerLostError(f"Worker {min(self._closed or self._returned)} has left the others.")


class _ThreadPeers(Peers):
    def __init__(self, group: ThreadGroup, rank: int, count: int) -> None:
        self._group, self.rank, self.count = group, rank, count

    def sum(self, tensor: Tensor) -> None:
        call, own = f"sum {tensor.dtype} {tensor.numel()}", tensor.detach()
        add_up = functools.partial(functools.reduce, torch.add)
        own.copy_(self._group.exchange(self.rank, call, own, add_up))

    def gather(self, value: T) -> list[T]:
        return self._copies("gather", value, slice(0 if self.rank else None))

    def all_gather(self, value: T) -> list[T]:
        return self._copies("all_gather", value, slice(None))

    def broadcast(self, value: T) -> T:
        return self._copies("broadcast", None if self.rank else value, slice(1))[0]

    def close(self) -> None:
        self._group.close(self.rank)

    def _copies(self, call: str, value: object, wanted: slice) -> list[Any]:
        """Return copies of some workers' values, so that no two share an object."""
        pickles = self._group.exchange(self.rank, call, pickle.dumps(value), list)
        return [pickle.loads(each) for each in pickles[wanted]]


def _saved_generators() -> Callable[[], None]:
    """Return a function that gives the global random generators their present states again."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus)

    return restore
