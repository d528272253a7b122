"""One worker's runners: they play their shares of each round side by side."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from harness.data.messages import Orders, Rollout
from harness.data.plan import Plan
from harness.metrics.counters import Counters
from harness.metrics.run_state import RunState
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.store.formats import Arrays
from harness.training.faults import FaultCounter, Loss

T = TypeVar("T")

# A rollout is not cut for `stop.time` before this, so that the shortest run has an update.
_LEAST_SECONDS = 0.25
_CLOSE_SECONDS = 2.0


@dataclass(frozen=True)
class Handout:
    """All that a runner needs to play. It comes with every call, so a new runner has it."""

    orders: Orders
    descriptions: dict[str, PolicyDescription]
    # Empty where the runners act with the learner's own networks.
    weights: dict[str, Arrays]


@dataclass(frozen=True)
class Origin:
    """What a runner starts from."""

    # The seeds of new games depend on this and on the run's updates, so that no episode recurs.
    restarts: int
    # Its last `Contexts.states`, and a result of its `save`.
    user_state: dict[str, str] | None
    saved: dict[str, Any] | None


@dataclass(frozen=True)
class Progress:
    """How far a runner has come in one call. Unless it `is_done`, it is called again."""

    is_done: bool = False
    rollout: Rollout | None = None
    faults: Sequence[Loss] = ()
    notes: Sequence[str] = ()
    # Behaviours that its game has reported, and that the handout lacks.
    missing_policies: dict[str, PolicyDescription] = field(default_factory=dict)
    # On a cluster, the id of its node.
    node: str | None = None


class Runner(Protocol):
    """Plays some of a worker's games, in the worker's process or in one of its own."""

    # Counted from 1 over the whole run.
    worker_index: int
    # Polled while it plays or waits. It raises `StopRequestedError` once this is true.
    must_stop: Callable[[], bool]

    def start(self, handout: Handout, origin: Origin) -> Progress:
        """Start the games, without waiting for those that connect later."""

    def play(self, handout: Handout, env_steps: int | None, seconds: float) -> Progress:
        """Play on for at most `seconds`, until the rollout has `env_steps`.

        With None, only bring the games to their first decisions.
        """

    def save(self) -> dict[str, Any] | None:
        """Return the games as they were after the last rollout, if they can be saved."""

    def apply(self, func: Callable[[Any], T]) -> T:
        """Return `func` of RLlib's env runner, in that runner's process."""

    def stop(self) -> None:
        """End the games."""


class Runners:
    """Collects a worker's share of each round, and notes what went wrong on the way.

    Each runner has a fixed quota, so that a seed gives the same batch however the runners are
    spread over workers, threads and processes.
    """

    # The timer for the worker's time in `collect`.
    timer = "sampling"

    def __init__(
        self,
        plan: Plan,
        members: Sequence[Runner],
        add_policies: Callable[[Mapping[str, PolicyDescription]], Handout],
        must_stop: Callable[[], bool],
    ) -> None:
        """`add_policies` may be called from any runner's thread."""
        self.members = members
        # If they play ahead: the last update's lag and idle shares, as metrics.jsonl has them.
        self.pipeline: dict[str, float] = {}
        # On a cluster: the id of each runner's node.
        self.nodes: dict[int, str] = {}
        self._resources = plan.spec.resources
        self._add_policies = add_policies
        self._is_closed = False
        # The ledger counts the whole run's. This ends a rollout that would fail for ever.
        self._fault_counter = FaultCounter(plan.spec.faults)
        self._faults: deque[Loss] = deque()
        self._notes: deque[str] = deque()
        self._lock = threading.Lock()
        self._deadline = math.inf
        # A runner process is waited for by a thread too.
        at_once = len(members) if plan.path.runner_processes else plan.path.playing_threads
        self._takes_turns = at_once == 1
        self._threads = futures.ThreadPoolExecutor(at_once, "runner")
        self._under_way: set[futures.Future[Any]] = set()
        for runner in members:
            runner.must_stop = lambda: must_stop() or self._is_closed

    def start(self, handout: Handout, run_state: RunState, saved: Sequence[Any]) -> None:
        """Start every runner, from its place in `saved` if that has one."""
        self._handout, counters = handout, run_state.counters
        # Nothing has been kept of the first episodes yet, so they can be played again.
        restarts = counters.restarts if counters.iterations else 0
        games = dict(zip((runner.worker_index for runner in self.members), saved, strict=False))

        def start(runner: Runner) -> None:
            user_state = run_state.user_state.get(str(runner.worker_index))
            origin = Origin(restarts, user_state, games.get(runner.worker_index))
            self._take_in(runner, runner.start(handout, origin))

        self._on_each(start)

    def connect(self) -> None:
        """Return when every game has reached its first decisions."""
        self._on_each(lambda runner: self._play(runner, None))

    def collect(
        self, handout: Handout, env_steps: int, env_steps_left: float, seconds_left: float
    ) -> list[Rollout]:
        """Return a rollout for each runner, with their shares of a round of `env_steps`.

        There are fewer steps if the orders' agent quotas are met first, or a budget ends.
        """
        self._take_newer(handout)
        self._deadline = time.monotonic() + seconds_left
        return self._collect(env_steps, env_steps_left)

    def add_times(self, rollouts: Sequence[Rollout], stopwatch: Stopwatch) -> None:
        """Add the runners' timers as parts of `sampling`."""
        stopwatch.add_workers("sampling", [each.seconds for each in rollouts], self._takes_turns)

    def save(self) -> list[dict[str, Any] | None]:
        """Return each runner's games, as `start` takes them back."""
        return [runner.save() for runner in self.members]

    def take_faults(self) -> list[Loss]:
        """Remove and return the faults so far. Another thread may be adding to them."""
        return [self._faults.popleft() for _ in range(len(self._faults))]

    def take_notes(self) -> list[str]:
        """Remove and return the lines for the user so far."""
        return [self._notes.popleft() for _ in range(len(self._notes))]

    def close(self) -> None:
        """Drop the rollouts under way, and end the games."""
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        futures.wait([each for each in self._under_way if not each.cancelled()], _CLOSE_SECONDS)
        if self._takes_turns:
            for runner in self.members:
                runner.stop()
        else:
            with futures.ThreadPoolExecutor(len(self.members)) as threads:
                list(threads.map(lambda runner: runner.stop(), self.members))

    def _collect(self, env_steps: int, env_steps_left: float) -> list[Rollout]:
        total = int(min(env_steps, env_steps_left))
        return self._on_each(lambda runner: self._rollout(runner, self._share(runner, total)))

    def _share(self, runner: Runner, total: int) -> int:
        return self._resources.share_of(range(runner.worker_index - 1, runner.worker_index), total)

    def _on_each(self, work: Callable[[Runner], T]) -> list[T]:
        if self._takes_turns:  # In this thread, where a debugger and the watchdog work.
            return [work(runner) for runner in self.members]
        return self._results([self._submit(work, runner) for runner in self.members])

    def _submit(self, work: Callable[..., T], argument: object) -> futures.Future[T]:
        future = self._threads.submit(work, argument)
        self._under_way.add(future)
        return future

    def _results(self, awaited: Sequence[futures.Future[T]]) -> list[T]:
        """Return these futures' results, or raise the first error of any that is under way."""
        while not self._under_way.isdisjoint(awaited):
            for future in futures.wait(self._under_way, return_when=futures.FIRST_COMPLETED).done:
                self._under_way.remove(future)
                future.result()
        return [future.result() for future in awaited]

    def _rollout(self, runner: Runner, env_steps: int) -> Rollout:
        rollout = self._play(runner, env_steps)
        assert rollout is not None
        return rollout

    def _play(self, runner: Runner, env_steps: int | None) -> Rollout | None:
        """Call a runner until it is done, each time with the newest handout."""
        earliest_cut = time.monotonic() + _LEAST_SECONDS
        while True:
            seconds = max(self._deadline, earliest_cut) - time.monotonic()
            if seconds <= 0:
                env_steps, seconds = 0, math.inf
            progress = runner.play(self._handout, env_steps, seconds)
            self._take_in(runner, progress)
            if progress.is_done:
                return progress.rollout

    def _take_in(self, runner: Runner, progress: Progress) -> None:
        if progress.node:
            self.nodes[runner.worker_index] = progress.node
        self._notes += progress.notes
        self._faults += progress.faults
        for fault in progress.faults:
            with self._lock:
                self._fault_counter.count(fault, Counters())
        if progress.missing_policies:
            self._take_newer(self._add_policies(progress.missing_policies))

    def _take_newer(self, handout: Handout) -> None:
        """Hand this out from now on, unless another thread has left a newer one."""
        with self._lock:
            both = handout, self._handout
            self._handout = max(both, key=lambda h: (len(h.descriptions), h.orders.version))
