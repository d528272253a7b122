"""Deals matches out to workers, and gathers each fixture's episodes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.errors import RunError, StopRequestedError
from harness.evaluation.tasks import EpisodeJob, EvalReply, EvalTask, PolicySet, episode_jobs
from harness.evaluation.worker_pool import EvalWorkers
from harness.metrics.records import EpisodeRecord
from harness.rollout.adapters.kind import kind_of

# For a new process to import torch, RLlib and TensorFlow, and to load the bots.
_START_SECONDS = 600.0


@dataclass(frozen=True)
class TaskResult:
    task: EvalTask
    records: list[EpisodeRecord]
    video: bytes | None


@dataclass(frozen=True)
class EvalCallbacks:
    stop_requested: Callable[[], bool]
    note: Callable[[str], None]
    # Episodes so far.
    progress: Callable[[int], None] = lambda episodes: None


def play(
    tasks: Sequence[EvalTask],
    policy_sets: Sequence[PolicySet],
    pool: EvalWorkers,
    callbacks: EvalCallbacks,
) -> Iterator[TaskResult]:
    """Gives each fixture as it is completed. A match that crashes is played again."""
    plan = policy_sets[0].plan
    faults = plan.spec.faults
    call_seconds = max(faults.hang_timeout, 3 * kind_of(plan.spec.env).timeout) + 1
    shared = [pool.share(policy_set) for policy_set in policy_sets]
    matches = {task.name: episode_jobs(task, plan, pool.count) for task in tasks}
    queue = deque(match for own in matches.values() for match in own)
    ended: dict[str, dict[int, EvalReply]] = {name: {} for name in matches}
    playing: dict[int, EpisodeJob] = {}
    partial: dict[int, int] = {}
    episodes, restarts, heard = 0, 0, set[str]()
    while queue or playing:
        for worker in [n for n in range(pool.count) if n not in playing][: len(queue)]:
            match = playing[worker] = queue.popleft()
            sides = [shared[index] for index in match.task.sides]
            pool.call(worker, _START_SECONDS, "begin", match, *sides)
        answers = pool.answers()
        if callbacks.stop_requested():
            raise StopRequestedError
        for worker, reply in answers:
            for note in [note for note in reply.notes if note not in heard]:
                heard.add(note)
                callbacks.note(note)
            if reply.failure:
                raise RunError(reply.failure)
            partial[worker] = 0
            if reply.fault:
                restarts += 1
                cause, _, log = reply.fault.partition("\n")
                cause = cause.removesuffix(".")
                if restarts > faults.max_restarts:
                    last = "No restart is left (faults.max_restarts)."
                    raise RunError(f"{cause}. {last}\n{log}".rstrip())
                callbacks.note(f"{cause}. What it was playing is played again.")
                queue.appendleft(playing.pop(worker))
            elif reply.records is None:
                partial[worker] = min(reply.episodes, playing[worker].episodes)
                pool.call(worker, call_seconds, "play_on")
            else:
                match = playing.pop(worker)
                episodes += match.episodes
                (own := ended[match.task.name])[match.number] = reply
                if len(own) == len(matches[match.task.name]):
                    records = [r for number in sorted(own) for r in own[number].records or ()]
                    yield TaskResult(match.task, records, own[0].video)
                    own.clear()
        callbacks.progress(episodes + sum(partial.values()))
