"""Sampling that runs ahead of learning, through a queue whose length bounds the lag."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from harness.data.messages import Reply, Rollout
from harness.metrics.counters import Counters
from harness.policy.description import PolicyDescription
from harness.spec.model import Spec
from harness.training.sampler import RequestFactory, Sampler

_CLOSE_SECONDS = 2.0


@dataclass
class PendingRollout:
    """The right to play one rollout."""

    env_steps: int
    # Of the weights with which it began. A runner moves on to newer ones as they come.
    version: int
    rollout: Rollout | None = None


class AsyncSampler:
    """A thread keeps the runners busy while the trial learns.

    An update takes the oldest tickets, one for each runner, and a ticket is issued only if at most
    `max_lag` updates will come before the one that takes it. Any free runner gets the next ticket,
    so none waits for a slower one, and all wait for a slow learner. Nothing is counted until an
    update takes it, and nothing that an update takes is dropped or used twice.
    """

    def __init__(self, sampler: Sampler, spec: Spec, counters: Counters) -> None:
        self._sampler = sampler
        self._runners = spec.resources.runner_count
        self._max_lag = spec.algorithm.max_lag
        # What has been neither taken nor promised to a ticket.
        self._env_steps_left = (spec.stop.env_steps or math.inf) - counters.env_steps
        self._changed = threading.Condition()
        self._queue: deque[PendingRollout] = deque()
        # 1 from when an update takes its tickets until its weights are out.
        self._updates_under_way = 0
        self._held: dict[int, PendingRollout] = {}
        self._called: set[int] = set()
        self._missing_policies: dict[str, PolicyDescription] = {}
        self._error: BaseException | None = None
        self._is_closed = False
        self._idle_since: dict[int, float] = {}
        self._idle_seconds = 0.0
        self._thread = threading.Thread(target=self._run, name="harness-pipeline", daemon=True)
        # How the last update's samples came.
        self.statistics: dict[str, float] = {}

    def collect(
        self, make_request: RequestFactory, env_steps: int, deadline: float
    ) -> list[Rollout]:
        """As `Sampler.collect`. `env_steps` is a full update's, whatever is left of the budget."""
        start = time.monotonic()
        with self._changed:
            self._size, self._deadline = -(-env_steps // self._runners), deadline
            self._updates_under_way = 0
            self._publish(make_request)
            depth = sum(pending.rollout is not None for pending in self._queue)
            if self._thread.ident is None:
                self._taken_at = start
                self._thread.start()
            while not self._has_an_update():
                self._changed.wait()
                if self._error is not None:
                    raise self._error
                if self._missing_policies:
                    self._publish(make_request)
            taken = [self._queue.popleft() for _ in range(min(self._runners, len(self._queue)))]
            self._updates_under_way = 1
            self._measure(taken, depth, start)
        return [pending.rollout for pending in taken if pending.rollout]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)

    def _publish(self, make_request: RequestFactory) -> None:
        if self._error is not None:
            raise self._error
        request, self._missing_policies = make_request(self._missing_policies), {}
        self._version, self._shared = request.version, self._sampler.share(request)
        self._changed.notify_all()

    def _has_an_update(self) -> bool:
        oldest = list(self._queue)[: self._runners]
        is_whole = len(oldest) == self._runners or self._env_steps_left <= 0
        return is_whole and all(pending.rollout is not None for pending in oldest)

    def _measure(self, taken: list[PendingRollout], depth: int, start: float) -> None:
        now = time.monotonic()
        idle = self._idle_seconds + sum(now - since for since in self._idle_since.values())
        self._idle_seconds, self._idle_since = 0.0, dict.fromkeys(self._idle_since, now)
        period, self._taken_at = max(now - self._taken_at, 1e-9), now
        lags = [self._version - pending.version for pending in taken] or [0]
        self.statistics = {
            "policy_lag": sum(lags) / len(lags),
            "max_policy_lag": max(lags),
            "queue_depth": depth,
            "learner_idle": (now - start) / period,
            "runner_idle": idle / self._runners / period,
        }

    def _run(self) -> None:
        try:
            while True:
                with self._changed:
                    while not (self._is_closed or (calls := self._calls()) or self._called):
                        self._changed.wait()
                    if self._is_closed:
                        return
                for runner, shared, quota in calls:
                    self._sampler.ask(runner, "sample", shared, quota)
                replies = self._sampler.replies()
                with self._changed:
                    for runner, reply in replies:
                        self._take_in(runner, reply)
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _calls(self) -> list[tuple[int, Any, int]]:
        """While a new policy is being made, the runners wait for it."""
        calls, now = [], time.monotonic()
        room = (self._max_lag + 1 - self._updates_under_way) * self._runners
        for runner in (
            [] if self._missing_policies else sorted(set(range(self._runners)) - self._called)
        ):
            is_new = runner not in self._held
            if is_new and (len(self._queue) >= room or self._env_steps_left <= 0):
                continue
            if is_new:
                self._held[runner] = PendingRollout(
                    int(min(self._size, self._env_steps_left)), self._version
                )
                self._queue.append(self._held[runner])
                self._env_steps_left -= self._held[runner].env_steps
                self._idle_seconds += now - self._idle_since.pop(runner, now)
            self._called.add(runner)
            is_late = not is_new and now >= self._deadline
            calls.append((runner, self._shared, 0 if is_late else self._held[runner].env_steps))
        return calls

    def _take_in(self, runner: int, reply: Reply) -> None:
        self._called.discard(runner)
        self._missing_policies |= reply.missing_policies
        if reply.rollout is not None:
            pending = self._held.pop(runner)
            pending.rollout = reply.rollout
            self._env_steps_left += pending.env_steps - reply.rollout.env_steps
            self._idle_since[runner] = time.monotonic()
        self._changed.notify_all()
