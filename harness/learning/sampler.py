"""Collects one update's experience from all runners, and replaces those that break."""

import time
from collections.abc import Callable, Sequence

from harness.errors import RunError
from harness.learning.job import StopRequestedError
from harness.learning.messages import Briefing, Reply, Rollout
from harness.learning.runner_pools import RunnerPool
from harness.metrics.episodes import EpisodeRecord
from harness.metrics.progress import Counters
from harness.spec.model import Spec
from harness.spec.quantities import format_duration

# For a new process to import torch and RLlib, on a slow shared disk.
_START_SECONDS = 600.0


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
        self._started: set[int] = set()
        self._restart_times: list[float] = []
        # What the user should hear about.
        self.notes: list[str] = []
        for runner in range(self._size):
            self._start(runner)

    def wait_until_started(self) -> None:
        while len(self._started) < self._size:
            self._replies()

    def collect(self, briefing: Briefing, env_steps: int, deadline: float) -> list[Rollout]:
        """`env_steps` in all, or what has been played by `deadline` on the monotonic clock.

        Each runner has a fixed quota, so that the same seed gives the same batch.
        """
        shared = self._pool.share(briefing)
        share, extra = divmod(env_steps, self._size)
        rollouts: dict[int, Rollout] = {}

        def ask(runner: int, is_late: bool) -> None:
            quota = 0 if is_late else share + (runner < extra)
            self._pool.call(runner, self._faults.hang_timeout + 1, "sample", shared, quota)

        for runner in range(self._size):
            ask(runner, is_late=False)
        while len(rollouts) < self._size:
            for runner, reply in self._replies():
                if reply.rollout is None:
                    ask(runner, is_late=time.monotonic() >= deadline)
                else:
                    rollouts[runner] = reply.rollout
        return [rollouts[runner] for runner in range(self._size)]

    def _start(self, runner: int) -> None:
        moment = (self._counters.iterations, self._counters.restarts)
        self._pool.call(runner, _START_SECONDS, "start", moment)

    def _replies(self) -> list[tuple[int, Reply]]:
        answers = self._pool.answers()
        if self._stop_requested():  # Then a lost runner may only have had the same signal.
            raise StopRequestedError
        replies = []
        for runner, answer in answers:
            if isinstance(answer, str):
                in_play = self._envs_per_runner * (runner in self._started)
                self._count_restart(f"Runner {runner + 1} {answer}", in_play)
                self._started.discard(runner)
                self._pool.replace(runner)
                self._start(runner)
                continue
            if answer.failure:
                raise RunError(answer.failure)
            for fault in answer.faults:
                self._count_restart(f"{fault} in runner {runner + 1}", dropped_episodes=1)
            self._started.add(runner)
            replies.append((runner, answer))
        return replies

    def _count_restart(self, cause: str, dropped_episodes: int) -> None:
        now, budget = time.monotonic(), self._faults
        self._restart_times = [then for then in self._restart_times if now - then < budget.within]
        allowance = f"{budget.max_restarts} allowed in {format_duration(budget.within)}"
        if len(self._restart_times) >= budget.max_restarts:
            raise RunError(f"{cause}. No restart is left of the {allowance} (faults.max_restarts).")
        self._restart_times.append(now)
        self._counters.restarts += 1
        self._counters.dropped_episodes += dropped_episodes
        self.notes.append(f"{cause}. Restart {len(self._restart_times)} of the {allowance}.")


def episodes_in_order(rollouts: Sequence[Rollout], env_steps_before: int) -> list[EpisodeRecord]:
    """Gives each episode the run's env step at its end, as if the runners had stepped in turn."""
    records = []
    for runner, rollout in enumerate(rollouts):
        for record in rollout.episodes:
            taken = sum(
                min(other.env_steps, record["env_steps"] - (index > runner))
                for index, other in enumerate(rollouts)
            )
            records.append({**record, "env_steps": env_steps_before + taken})
    return sorted(records, key=lambda record: record["env_steps"])
