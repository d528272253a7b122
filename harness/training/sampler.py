"""Collects one update's experience from all runners, and replaces those that break."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.data.messages import Reply, Rollout, SampleRequest
from harness.errors import RunError, StopRequestedError
from harness.metrics.counters import Counters
from harness.metrics.records import EpisodeRecord
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.model import Spec
from harness.spec.quantities import format_duration
from harness.training.rllib.runner_group import RunnerPool, WorkerFailure

# For a new process to import torch and RLlib, on a slow shared disk.
_START_SECONDS = 600.0
# Runners that die on one node within this time have had one fault between them.
_SAME_FAULT_SECONDS = 30.0

# Makes the policies that a runner wants, and gives a briefing that has them.
RequestFactory = Callable[[Mapping[str, PolicyDescription]], SampleRequest]


class Sampler:
    def __init__(
        self, pool: RunnerPool, spec: Spec, counters: Counters, stop_requested: Callable[[], bool]
    ) -> None:
        self._pool = pool
        self._faults = spec.faults
        self._counters = counters
        self._stop_requested = stop_requested
        self._size = spec.resources.runner_count
        self._envs_per_runner = spec.resources.envs_per_runner
        # A Unity player has a limit of its own for each wait, and a better account of a hang.
        waits = 3 * spec.resources.envs_per_runner * kind_of(spec.env).timeout
        self._call_seconds = max(spec.faults.hang_timeout, waits) + 1
        self._started: set[int] = set()
        self._heard: set[str] = set()
        self._restart_times: list[float] = []
        self._node_lost_at: dict[str, float] = {}
        self._nodes: dict[int, str] = {}
        # What the user should hear about.
        self.notes: list[str] = []
        for runner in range(self._size):
            self._start(runner)

    def wait_until_started(self) -> None:
        while len(self._started) < self._size:
            self.replies()

    def connect(self, make_request: RequestFactory) -> None:
        """Returns when every game has reached its first decisions."""
        self._until_done(make_request, lambda runner: ("connect",))

    def collect(
        self, make_request: RequestFactory, env_steps: int, deadline: float, then_build_ahead: bool
    ) -> list[Rollout]:
        """At most `env_steps` in all, or what has been played by `deadline` on the monotonic clock.

        Each runner has a fixed quota, so that the same seed gives the same batch.
        """
        share, extra = divmod(env_steps, self._size)
        asked: set[int] = set()

        def call_for(runner: int) -> tuple[str, int]:
            is_late = runner in asked and time.monotonic() >= deadline
            asked.add(runner)
            return "sample", 0 if is_late else share + (runner < extra)

        replies = self._until_done(make_request, call_for, then_build_ahead)
        return [reply.rollout for reply in replies if reply.rollout]

    def share(self, request: SampleRequest) -> Any:
        """Puts it in Ray's object store, once for all the calls that will take it."""
        return self._pool.share(request)

    def ask(self, runner: int, method: str, *arguments: Any) -> None:
        self._pool.call(runner, self._call_seconds, method, *arguments)

    def take_notes(self) -> list[str]:
        """Another thread may be adding to them."""
        return [self.notes.pop(0) for _ in range(len(self.notes))]

    def _until_done(
        self,
        make_request: RequestFactory,
        call_for: Callable[[int], tuple],
        then_build_ahead: bool = False,
    ) -> list[Reply]:
        shared = self.share(make_request({}))
        done: dict[int, Reply] = {}

        def ask(runner: int) -> None:
            method, *arguments = call_for(runner)
            self.ask(runner, method, shared, *arguments)

        for runner in range(self._size):
            ask(runner)
        while len(done) < self._size:
            for runner, reply in self.replies():
                if reply.missing_policies:
                    shared = self.share(make_request(reply.missing_policies))
                if reply.is_done:
                    done[runner] = reply
                    if then_build_ahead:
                        self._pool.build_ahead(runner)
                else:
                    ask(runner)
        return [done[runner] for runner in range(self._size)]

    def _start(self, runner: int) -> None:
        moment = (self._counters.iterations, self._counters.restarts)
        self._pool.call(runner, _START_SECONDS, "start", moment)

    def replies(self) -> list[tuple[int, Reply]]:
        answers = self._pool.answers()
        if self._stop_requested():  # Then a lost runner may only have had the same signal.
            raise StopRequestedError
        replies = []
        for runner, answer in answers:
            if isinstance(answer, WorkerFailure):
                self._replace(runner, answer)
                continue
            if answer.node:
                self._note_node(runner, answer.node)
            self.notes += [note for note in dict.fromkeys(answer.notes) if note not in self._heard]
            self._heard.update(answer.notes)
            if answer.failure:
                raise RunError(answer.failure)
            for fault in answer.faults:
                cause, _, log = fault.cause.partition("\n")
                where = "" if log else f" in runner {runner + 1}"  # A log says which game it was.
                self._count_restart(cause.removesuffix(".") + where, fault.dropped_episodes, log)
            self._started.add(runner)
            replies.append((runner, answer))
        return replies

    def _replace(self, runner: int, loss: WorkerFailure) -> None:
        now, in_play = time.monotonic(), self._envs_per_runner * (runner in self._started)
        if loss.node and now - self._node_lost_at.get(loss.node, -math.inf) < _SAME_FAULT_SECONDS:
            self._counters.dropped_episodes += in_play
        else:
            self._count_restart(f"Runner {runner + 1} {loss.cause}", in_play)
            self._node_lost_at[loss.node or ""] = now
        self._started.discard(runner)
        self._nodes.pop(runner, None)
        self._pool.replace(runner)
        self._start(runner)

    def _note_node(self, runner: int, node: str) -> None:
        self._nodes[runner] = node
        if len(self._nodes) == self._size:
            count = len(set(self._nodes.values()))
            self.notes.append(f"The runners are on {count} node{'s' * (count != 1)}.")

    def _count_restart(self, cause: str, dropped_episodes: int, log: str = "") -> None:
        now, budget = time.monotonic(), self._faults
        self._restart_times = [then for then in self._restart_times if now - then < budget.within]
        allowance = f"{budget.max_restarts} allowed in {format_duration(budget.within)}"
        if len(self._restart_times) >= budget.max_restarts:
            last = f"No restart is left of the {allowance} (faults.max_restarts)."
            raise RunError(f"{cause}. {last}\n{log}".rstrip())
        self._restart_times.append(now)
        self._counters.restarts += 1
        self._counters.dropped_episodes += dropped_episodes
        count = f"Restart {len(self._restart_times)} of the {allowance}."
        self.notes.append(f"{cause}. {count}\n{log}".rstrip())


def episodes_in_order(rollouts: Sequence[Rollout], env_steps_before: int) -> list[EpisodeRecord]:
    """Gives each episode the run's env step at its end, as if the runners had stepped in turn."""
    records: list[EpisodeRecord] = []
    for runner, rollout in enumerate(rollouts):
        for record in rollout.episodes:
            taken = sum(
                min(other.env_steps, record["env_steps"] - (index > runner))
                for index, other in enumerate(rollouts)
            )
            records.append({**record, "env_steps": env_steps_before + taken})
    return sorted(records, key=lambda record: record["env_steps"])
