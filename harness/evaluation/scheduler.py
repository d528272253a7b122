"""Deals an evaluation's episodes out to a pool of workers, and gathers each task's results."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.cluster.restarts import RestartBudget
from harness.cluster.worker_pool import START_SECONDS, WorkerFailure, WorkerPool, call_timeout
from harness.errors import RunError, StopRequestedError
from harness.evaluation.tasks import EpisodeJob, EvalReply, EvalTask, PolicySet, episode_jobs
from harness.metrics.records import EpisodeRecord
from harness.rollout.adapters.kind import kind_of

if TYPE_CHECKING:
    from harness.store.trajectories import TrajectoryFile


@dataclass(frozen=True)
class TaskResult:
    """A task's episodes in the order of their numbers, and the video of the first."""

    task: EvalTask
    records: list[EpisodeRecord]
    video: bytes | None
    # With `EvalTask.trajectories`: its decisions. They last until the next result is asked for.
    decisions: "TrajectoryFile | None"


@dataclass(frozen=True)
class EvalCallbacks:
    """How `play` hears of a stop, and tells the user what is happening."""

    stop_requested: Callable[[], bool]
    note: Callable[[str], None]
    # Takes the number of episodes so far.
    progress: Callable[[int], None] = lambda episodes: None


def play(
    tasks: Sequence[EvalTask],
    policy_sets: Sequence[PolicySet],
    pool: WorkerPool[EvalReply],
    callbacks: EvalCallbacks,
    folder: Path | None = None,
) -> Iterator[TaskResult]:
    """Play the tasks, and yield each one's result as it is completed.

    A job whose game or worker crashes is played again, `faults.max_restarts` times in all.
    Recorded decisions wait on the disk in `folder`.
    """
    with contextlib.ExitStack() as stack:
        files = {}
        for task in tasks:
            if task.trajectories and folder:
                from harness.store.trajectories import TrajectoryFile  # It imports pyarrow.

                files[task.name] = stack.enter_context(contextlib.closing(TrajectoryFile(folder)))
        yield from _play(tasks, policy_sets, pool, callbacks, files)


def _play(
    tasks: Sequence[EvalTask],
    policy_sets: Sequence[PolicySet],
    pool: WorkerPool[EvalReply],
    callbacks: EvalCallbacks,
    files: Mapping[str, "TrajectoryFile"],
) -> Iterator[TaskResult]:
    plan = policy_sets[0].plan
    timeout = call_timeout(plan.spec, kind_of(plan.spec.env).timeout)
    # Restarts never expire here. A job has a fixed seed, so a slow crash would recur for ever.
    restarts = RestartBudget(plan.spec.faults.max_restarts)
    shared = [pool.share(policy_set) for policy_set in policy_sets]
    jobs = {task.name: episode_jobs(task, plan, pool.count) for task in tasks}
    queue = deque(job for of_task in jobs.values() for job in of_task)
    # By task, and then by the job's number.
    finished: dict[str, dict[int, EvalReply]] = {name: {} for name in jobs}
    finished_episodes = 0
    # By worker: its job, and how many of that job's episodes have ended.
    playing: dict[int, EpisodeJob] = {}
    partial_episodes: dict[int, int] = {}
    notes_seen: set[str] = set()
    while queue or playing:
        idle = [worker for worker in range(pool.count) if worker not in playing]
        for worker in idle[: len(queue)]:
            job = playing[worker] = queue.popleft()
            sides = [shared[index] for index in job.task.sides]
            pool.call(worker, START_SECONDS, "begin", job, *sides)
        results = pool.poll()
        if callbacks.stop_requested():
            raise StopRequestedError
        for worker, reply in results:
            if isinstance(reply, WorkerFailure):
                reply = EvalReply(fault=f"A worker {reply.cause}")
            for note in reply.notes:
                if note not in notes_seen:
                    notes_seen.add(note)
                    callbacks.note(note)
            if reply.failure:
                raise RunError(reply.failure)
            partial_episodes[worker] = 0
            job = playing[worker]
            file = files.get(job.task.name)
            if file:
                for piece in reply.decisions:
                    file.add(job.number, piece)
            if reply.fault:
                cause, _, log = reply.fault.partition("\n")
                cause = cause.removesuffix(".")
                restarts.take_or_raise(cause, log)
                callbacks.note(f"{cause}. What it was playing is played again.")
                queue.appendleft(playing.pop(worker))
                if file:
                    file.forget(job.number)
            elif reply.records is None:
                partial_episodes[worker] = min(reply.episodes, job.episodes)
                pool.call(worker, timeout, "play_on")
            else:
                del playing[worker]
                finished_episodes += job.episodes
                finished[job.task.name][job.number] = reply
                if len(finished[job.task.name]) == len(jobs[job.task.name]):
                    yield _task_result(job.task, finished.pop(job.task.name), file)
                    if file:
                        file.close()
        callbacks.progress(finished_episodes + sum(partial_episodes.values()))


def _task_result(
    task: EvalTask, replies: dict[int, EvalReply], file: "TrajectoryFile | None"
) -> TaskResult:
    records: list[EpisodeRecord] = []
    for job, reply in sorted(replies.items()):
        if file:
            file.first_episodes[job] = len(records)
        records += reply.records or ()
    return TaskResult(task, records, replies[0].video, None if not file or file.is_empty else file)
