"""Sampling that runs ahead of learning, through a queue whose length bounds the policy lag."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass

from harness.data.messages import Reply, Rollout
from harness.metrics.counters import Counters
from harness.policy.description import PolicyDescription
from harness.spec.model import Spec
from harness.training.sampler import RequestFactory, Sampler

_CLOSE_SECONDS = 2.0


@dataclass
class PendingRollout:
    """A place in the queue, for a rollout that a runner is playing or has played."""

    env_steps: int
    # Of the weights with which it began. A runner moves on to newer ones as they come.
    version: int
    rollout: Rollout | None = None


class AsyncSampler:
    """Keeps the runners busy, from a second thread, while the trainer learns.

    An update takes the oldest rollouts in the queue, as many as there are runners. A rollout is
    begun only if at most `max_lag` updates will come before the one that takes it. Any free runner
    begins the next one, so none waits for a slower runner, and all wait for a slow learner. Nothing
    is counted until an update takes it, and nothing that an update takes is dropped or used twice.
    """

    def __init__(self, sampler: Sampler, spec: Spec, counters: Counters) -> None:
        self._sampler = sampler
        self._runners = spec.resources.runner_count
        self._max_lag = spec.algorithm.max_lag
        # The part of the budget that is neither used nor reserved for a pending rollout.
        self._env_steps_left = (spec.stop.env_steps or math.inf) - counters.env_steps
        self._changed = threading.Condition()
        self._queue: deque[PendingRollout] = deque()
        # 1 from when an update takes its rollouts until its weights are published.
        self._updates_under_way = 0
        # By runner.
        self._playing: dict[int, PendingRollout] = {}
        self._called: set[int] = set()
        self._idle_since: dict[int, float] = {}
        self._idle_seconds = 0.0
        self._missing_policies: dict[str, PolicyDescription] = {}
        self._error: BaseException | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="harness-sampler", daemon=True)
        # The lag and the idle shares of the last update, as `pipeline` in metrics.jsonl.
        self.statistics: dict[str, float] = {}

    def collect(
        self, make_request: RequestFactory, env_steps: int, deadline: float
    ) -> list[Rollout]:
        """Publish the newest weights, and return the oldest rollouts, one for each runner.

        `env_steps` is the size of a full update. The run's budget is kept to here.
        """
        start = time.monotonic()
        with self._changed:
            self._rollout_size = math.ceil(env_steps / self._runners)
            self._deadline = deadline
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
        """End the second thread."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_SECONDS)

    def _publish(self, make_request: RequestFactory) -> None:
        """Make the request that the runners get from now on, with any policies that they lack."""
        if self._error is not None:
            raise self._error
        request = make_request(self._missing_policies)
        self._missing_policies = {}
        self._version = request.version
        self._request = self._sampler.share(request)
        self._changed.notify_all()

    def _has_an_update(self) -> bool:
        oldest = list(self._queue)[: self._runners]
        is_whole = len(oldest) == self._runners or self._env_steps_left <= 0
        return is_whole and all(pending.rollout is not None for pending in oldest)

    def _measure(self, taken: list[PendingRollout], depth: int, start: float) -> None:
        """Set `statistics`. The learner has waited for `taken` since `start`."""
        now = time.monotonic()
        idle = self._idle_seconds + sum(now - since for since in self._idle_since.values())
        period = max(now - self._taken_at, 1e-9)
        self._idle_seconds = 0.0
        self._idle_since = dict.fromkeys(self._idle_since, now)
        self._taken_at = now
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
                    while not (self._is_closed or (calls := self._plan_calls()) or self._called):
                        self._changed.wait()
                    if self._is_closed:
                        return
                    request = self._request
                for runner, quota in calls:
                    self._sampler.call(runner, "sample", request, quota)
                replies = self._sampler.poll()
                with self._changed:
                    for runner, reply in replies:
                        self._receive(runner, reply)
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _plan_calls(self) -> list[tuple[int, int]]:
        """Return the runners to call now, with their quotas of env steps, and mark them called."""
        if self._missing_policies:
            return []  # The runners wait until the trainer has created those.
        calls = []
        now = time.monotonic()
        room = (self._max_lag + 1 - self._updates_under_way) * self._runners
        for runner in sorted(set(range(self._runners)) - self._called):
            if runner in self._playing:
                quota = 0 if now >= self._deadline else self._playing[runner].env_steps
            elif len(self._queue) < room and self._env_steps_left > 0:
                quota = int(min(self._rollout_size, self._env_steps_left))
                self._playing[runner] = PendingRollout(quota, self._version)
                self._queue.append(self._playing[runner])
                self._env_steps_left -= quota
                self._idle_seconds += now - self._idle_since.pop(runner, now)
            else:
                continue
            self._called.add(runner)
            calls.append((runner, quota))
        return calls

    def _receive(self, runner: int, reply: Reply) -> None:
        self._called.discard(runner)
        self._missing_policies |= reply.missing_policies
        if reply.rollout is not None:
            pending = self._playing.pop(runner)
            pending.rollout = reply.rollout
            self._env_steps_left += pending.env_steps - reply.rollout.env_steps
            self._idle_since[runner] = time.monotonic()
        self._changed.notify_all()
