"""Runners that play on while their worker learns, at most `max_lag` updates ahead."""

import queue
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from harness.data.messages import Rollout
from harness.data.plan import Plan
from harness.metrics.timers import Stopwatch
from harness.training.runners import Runner, Runners


class RunnersAhead(Runners):
    """Queues the rounds of the next `max_lag` updates too, and gives each update the oldest.

    Any free runner begins the next rollout in the queue, so none waits for a slower runner, and all
    wait for a slow learner. Nothing is counted until an update takes it.
    """

    timer = "waiting"

    def __init__(self, plan: Plan, *arguments: Any) -> None:
        super().__init__(plan, *arguments)
        self._max_lag = plan.spec.algorithm.max_lag
        # Each round's env steps on all workers, and its results of `_play_ahead`.
        self._rounds: deque[tuple[int, list[Future[tuple[int, Rollout]]]]] = deque()
        self._free: queue.SimpleQueue[Runner] = queue.SimpleQueue()
        for runner in self.members:
            self._free.put(runner)
        # By runner: since when it has been playing, as far as that is not counted yet.
        self._busy_since: dict[int, float] = {}
        self._busy_seconds = 0.0
        self._taken_at: float | None = None

    def add_times(self, rollouts: Sequence[Rollout], stopwatch: Stopwatch) -> None:
        super().add_times(rollouts, stopwatch)
        parts = [s for name, s in stopwatch.seconds.items() if name.startswith("sampling/")]
        stopwatch.seconds["sampling"] = sum(parts)

    def _collect(self, env_steps: int, env_steps_left: float) -> list[Rollout]:
        asked_at = time.monotonic()
        depth = sum(future.done() for _, futures in self._rounds for future in futures)
        while len(self._rounds) <= self._max_lag:
            unclaimed = env_steps_left - sum(total for total, _ in self._rounds)
            if (total := int(min(env_steps, unclaimed))) <= 0:
                break
            shares = [self._share(runner, total) for runner in self.members]
            self._rounds.append((total, [self._submit(self._play_ahead, n) for n in shares]))
        versions, rollouts = zip(*self._results(self._rounds.popleft()[1]), strict=True)
        self._measure([self._handout.orders.version - each for each in versions], depth, asked_at)
        return list(rollouts)

    def _play_ahead(self, env_steps: int) -> tuple[int, Rollout]:
        """Return the version of the weights with which a free runner began, and its rollout."""
        runner = self._free.get()
        with self._lock:
            self._busy_since[runner.worker_index] = time.monotonic()
        try:
            return self._handout.orders.version, self._rollout(runner, env_steps)
        finally:
            with self._lock:
                self._busy_seconds += time.monotonic() - self._busy_since.pop(runner.worker_index)
            self._free.put(runner)

    def _measure(self, lags: list[int], depth: int, asked_at: float) -> None:
        """Set `pipeline`, for an update whose learner has waited since `asked_at`."""
        with self._lock:
            now = time.monotonic()
            busy = self._busy_seconds + sum(now - since for since in self._busy_since.values())
            self._busy_seconds, self._busy_since = 0.0, dict.fromkeys(self._busy_since, now)
        period = max(now - (self._taken_at or asked_at), 1e-9)
        self._taken_at = now
        self.pipeline = {
            "policy_lag": sum(lags) / len(lags),
            "max_policy_lag": max(lags),
            "queue_depth": depth,
            "learner_idle": (now - asked_at) / period,
            "runner_idle": max(0.0, 1 - busy / period / (1 if self._takes_turns else len(lags))),
        }
