"""Collects one update's experience from all runners, and restarts the runners that fail."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from harness.cluster.restarts import RestartBudget
from harness.cluster.worker_pool import START_SECONDS, WorkerFailure, WorkerPool, call_timeout
from harness.data.messages import Reply, Rollout, SampleRequest
from harness.errors import RunError, StopRequestedError
from harness.metrics.counters import Counters
from harness.metrics.records import EpisodeRecord
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.model import Spec
from harness.text import counted

# Runners that die on one node within this time count as one fault.
_SAME_FAULT_SECONDS = 30.0
_TRIES = 2

# Creates the given policies, which a runner has asked for, and returns a request that has them.
RequestFactory = Callable[[Mapping[str, PolicyDescription]], SampleRequest]


class RunnerPool(WorkerPool[Reply], Protocol):
    """A pool of env runners, whose methods are `start`, `connect` and `sample`."""

    # Whether only one runner works at a time, so that their times add up.
    takes_turns: bool

    def build_ahead(self, runner: int) -> None:
        """Let an idle runner prepare its next reset. This call has no reply."""


class Sampler:
    """Starts the runners, and samples from all of them in step.

    It counts restarts and dropped episodes in `counters`. It raises `RunError` when a runner cannot
    go on, and `StopRequestedError` as soon as `stop_requested` is true.
    """

    def __init__(
        self,
        pool: RunnerPool,
        spec: Spec,
        counters: Counters,
        stop_requested: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
        user_state: Mapping[str, dict[str, str]] | None = None,
        saved: Sequence[dict[str, Any] | None] = (),
    ) -> None:
        """`user_state` is the run's, by process. A runner is given its part whenever it starts.

        `saved` has each runner's `Rollout.runner_state` to go on from.
        """
        # By runner: its state after the last round, and how often it has been started from that.
        self._saved = dict(enumerate(saved))
        self._starts_from_saved: Counter[int] = Counter()
        self._user_state = {} if user_state is None else user_state
        self._pool = pool
        self._counters = counters
        self._stop_requested = stop_requested
        self._clock = clock
        self._envs_per_runner = spec.resources.envs_per_runner
        self._call_timeout = call_timeout(spec, self._envs_per_runner * kind_of(spec.env).timeout)
        self._restarts = RestartBudget(spec.faults.max_restarts, spec.faults.within, clock)
        self._started: set[int] = set()
        self._notes_seen: set[str] = set()
        self._node_lost_at: dict[str, float] = {}
        self._nodes: dict[int, str] = {}
        # Lines for the user, which `take_notes` hands on.
        self.notes: list[str] = []
        for runner in range(pool.count):
            self._start(runner)

    def wait_until_started(self) -> None:
        """Return when every runner has created its games."""
        while len(self._started) < self._pool.count:
            self.poll()

    def connect(self, make_request: RequestFactory) -> None:
        """Return when every game has reached its first decisions."""
        self._call_until_done(make_request, "connect")

    def collect(
        self, make_request: RequestFactory, env_steps: int, deadline: float, then_build_ahead: bool
    ) -> list[Rollout]:
        """Return a rollout from each runner, in the runners' order, with `env_steps` in all.

        There are fewer steps if the request's agent quotas are met first, or the clock passes
        `deadline`. Each runner has a fixed quota, so that the same seed gives the same batch.
        """
        share, extra = divmod(env_steps, self._pool.count)
        asked: set[int] = set()

        def quota(runner: int) -> tuple[int]:
            is_late = runner in asked and self._clock() >= deadline
            asked.add(runner)
            return (0 if is_late else share + (runner < extra),)

        replies = self._call_until_done(make_request, "sample", quota, then_build_ahead)
        rollouts = [reply.rollout for reply in replies if reply.rollout]
        self._saved = {runner: each.runner_state for runner, each in enumerate(rollouts)}
        self._starts_from_saved.clear()
        return rollouts

    def share(self, request: SampleRequest) -> object:
        """Return a stand-in for the request, which any number of calls can take."""
        return self._pool.share(request)

    def call(self, runner: int, method: str, *arguments: object) -> None:
        """Begin a call of one runner's method. `poll` gives its reply."""
        self._pool.call(runner, self._call_timeout, method, *arguments)

    def poll(self) -> list[tuple[int, Reply]]:
        """Return the runners that have replied, with their replies. It waits only a moment.

        A runner that has failed is started again. Its next reply is then the one to `start`.
        """
        results = self._pool.poll()
        if self._stop_requested():  # Then a dead runner may only have had the same signal.
            raise StopRequestedError
        replies = []
        for runner, result in results:
            if isinstance(result, WorkerFailure):
                self._restart(runner, result)
            else:
                self._check_reply(runner, result)
                self._started.add(runner)
                replies.append((runner, result))
        return replies

    def take_notes(self) -> list[str]:
        """Remove and return the notes so far. Another thread may be adding to them."""
        return [self.notes.pop(0) for _ in range(len(self.notes))]

    def _call_until_done(
        self,
        make_request: RequestFactory,
        method: str,
        arguments_for: Callable[[int], tuple[object, ...]] = lambda runner: (),
        then_build_ahead: bool = False,
    ) -> list[Reply]:
        """Call `method` of each runner until its reply is done, and return those replies."""
        runners = range(self._pool.count)
        request = self.share(make_request({}))
        done: dict[int, Reply] = {}
        for runner in runners:
            self.call(runner, method, request, *arguments_for(runner))
        while len(done) < len(runners):
            for runner, reply in self.poll():
                if reply.missing_policies:
                    request = self.share(make_request(reply.missing_policies))
                if not reply.is_done:
                    self.call(runner, method, request, *arguments_for(runner))
                    continue
                done[runner] = reply
                if then_build_ahead:
                    self._pool.build_ahead(runner)
        return [done[runner] for runner in runners]

    def _start(self, runner: int) -> None:
        counters = self._counters
        # Nothing has been kept of the first episodes yet, so they can be played again.
        is_first = not counters.iterations and self._starts_from_saved[runner] < _TRIES
        restart_key = (counters.iterations, 0 if is_first else counters.restarts)
        kept = self._user_state.get(str(runner + 1)), self._state_for(runner)
        self._starts_from_saved[runner] += 1
        self._pool.call(runner, START_SECONDS, "start", restart_key, *kept if any(kept) else ())

    def _state_for(self, runner: int) -> dict[str, Any] | None:
        """Return the state to start a runner from. One that keeps failing is given up."""
        return self._saved.get(runner) if self._starts_from_saved[runner] < _TRIES else None

    def _check_reply(self, runner: int, reply: Reply) -> None:
        """Take a reply's notes, count the games that it has restarted, and raise its failure."""
        if reply.node:
            self._note_node(runner, reply.node)
        self.notes += [note for note in dict.fromkeys(reply.notes) if note not in self._notes_seen]
        self._notes_seen.update(reply.notes)
        if reply.failure:
            raise RunError(reply.failure)
        for fault in reply.faults:
            cause, _, log = fault.cause.partition("\n")
            where = "" if log else f" in runner {runner + 1}"  # A log says which game it was.
            self._count_restart(cause.removesuffix(".") + where, fault.dropped_episodes, log)

    def _restart(self, runner: int, failure: WorkerFailure) -> None:
        if failure.exception is not None:
            raise RunError(f"A runner could not start: {failure.exception!r}.")
        now = self._clock()
        has_played = runner in self._started and self._counters.iterations > 0
        loses_episodes = has_played and self._state_for(runner) is None
        episodes_in_play = self._envs_per_runner if loses_episodes else 0
        node_lost_at = self._node_lost_at.get(failure.node or "", -math.inf)
        if now - node_lost_at < _SAME_FAULT_SECONDS:
            self._counters.dropped_episodes += episodes_in_play
        else:
            self._count_restart(f"Runner {runner + 1} {failure.cause}", episodes_in_play)
            if failure.node:
                self._node_lost_at[failure.node] = now
        self._started.discard(runner)
        self._nodes.pop(runner, None)
        self._start(runner)

    def _note_node(self, runner: int, node: str) -> None:
        self._nodes[runner] = node
        if len(self._nodes) == self._pool.count:
            nodes = counted(len(set(self._nodes.values())), "node")
            self.notes.append(f"The runners are on {nodes}.")

    def _count_restart(self, cause: str, dropped_episodes: int, log: str = "") -> None:
        used = self._restarts.take_or_raise(cause, log)
        self._counters.restarts += 1
        self._counters.dropped_episodes += dropped_episodes
        self.notes.append(f"{cause}. {used}\n{log}".rstrip())


def episodes_in_order(rollouts: Sequence[Rollout], env_steps_before: int) -> list[EpisodeRecord]:
    """Return the rollouts' episodes in the order of their ends, with the run's `env_steps` then.

    The steps are counted as if the runners had taken one step each in turn.
    """
    records: list[EpisodeRecord] = []
    for runner, rollout in enumerate(rollouts):
        for record in rollout.episodes:
            taken = sum(
                min(other.env_steps, record["env_steps"] - (index > runner))
                for index, other in enumerate(rollouts)
            )
            records.append({**record, "env_steps": env_steps_before + taken})
    return sorted(records, key=lambda record: record["env_steps"])
