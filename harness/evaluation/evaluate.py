"""Carries out `harness evaluate`: in this process, on this machine's cores or on a cluster."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from harness.cluster import connection
from harness.cluster.local_ray import LocalRay, confined_to_loopback
from harness.console import redirect
from harness.console.display import Display, EvaluationLogger
from harness.console.signals import Interrupts
from harness.errors import InputError
from harness.evaluation.records import Match
from harness.evaluation.results import Evaluation
from harness.evaluation.scheduler import Scheduler
from harness.evaluation.worker import make_pool
from harness.planning.planner import missing_program
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.reporting import WandbSpec
from harness.spec.machine import available_cores
from harness.store import remote, uploads
from harness.store.run_folder import LOGS, RunFolder
from harness.tracking.tracker import Tracker

# About how long Ray and its workers take to start. They are started if they save more than this.
_START_SECONDS = 8.0
# Training's time for an episode includes learning, so it settles only this much work or more.
_CERTAINLY_LONG_SECONDS = 30.0


def evaluate(
    evaluations: Sequence[Evaluation],
    workers: int | None,
    address: str | None,
    display: Display,
    interrupts: Interrupts,
) -> None:
    """Play the evaluations' matches, and store each as it is completed.

    With 0 `workers`, this process plays. With None it may begin to, and hands over to a worker
    for each core as soon as its pace shows that they would be quicker. It plays all that
    is on a GPU itself.
    """
    owners = {match: evaluation for evaluation in evaluations for match in evaluation.matches}
    if any(match.rules.num_gpus for match in owners):
        from envs.cuda.cards import problem_for_torch

        if problem := problem_for_torch():
            raise InputError(f"{problem} For the CPU, leave out --num-gpus.")
        for match in filter(lambda match: match.why_on_cpu, owners):
            display.say(f"{match.name} plays on the CPU, because {match.why_on_cpu}.")
        on_gpu = {match: owners.pop(match) for match in list(owners) if not match.why_on_cpu}
        _play(evaluations, on_gpu, 0, None, display, interrupts)
    _play(evaluations, owners, workers, address, display, interrupts)


def _play(
    evaluations: Sequence[Evaluation],
    owners: Mapping[Match, Evaluation],
    workers: int | None,
    address: str | None,
    display: Display,
    interrupts: Interrupts,
) -> None:
    phases = [side.phase for each in evaluations for side in each.sides if side.phase]
    address = connection.job_address(address) if workers != 0 else None
    if not address and (problem := next(filter(None, map(missing_program, phases)), None)):
        raise InputError(f"{problem} --env names another.")
    if not owners:
        return
    if workers is None and not address and os.environ.get("HARNESS_EVALUATE_LOCAL") == "1":
        workers = 0
    for root in {
        each.root.parents[1] for owner in owners.values() for each in owner.files.storages
    }:
        connection.check_lasts(root)
    count = _count_workers(list(owners), workers, address)
    first = next(iter(owners.values()))
    folder = first.files.storages[0].root
    with contextlib.ExitStack() as stack:
        if not address:
            stack.enter_context(confined_to_loopback())
        else:
            stack.enter_context(connection.connected(address, phases, interrupts))
            connection.check_nodes(phases, None, display)
            if (free := connection.free_cpus()) < count and workers:
                display.warn(f"The cluster has room for only {free} of the {count} workers.")
            count = min(count, free)
        stack.enter_context(interrupts.deferred())
        stack.callback(first.upload)
        stack.enter_context(redirect.output_to(folder / LOGS / "driver.log", None))
        stack.enter_context(display.showing(live=True))
        scheduler = Scheduler(list(owners), count, display.say, folder)
        stack.callback(scheduler.close)
        total = sum(match.rules.episodes for match in owners)
        logger = EvaluationLogger(display, total)

        def play(actors: int, pace: _Pace | None = None) -> None:
            pool = make_pool(actors, 1, lambda: interrupts.number is not None)
            try:
                for result in scheduler.play(pool, lambda: interrupts.number is not None):
                    if result:
                        owners[result.match].add(result)
                    logger.update(int(scheduler.progress))
                    if pace and not result and pace.workers_would_gain():
                        return
            finally:
                pool.stop()

        if not count:
            # With late spaces the episodes depend on the number of workers, so no clock sets it.
            is_free = workers is None and not any(m.plan.has_late_spaces for m in owners)
            play(0, _Pace(scheduler, total) if is_free else None)
            count = min(available_cores(), scheduler.batches_left)
        if count and not address:
            ray = LocalRay()
            logs = folder / LOGS / "ray"
            stack.enter_context(ray.running(count, count, logs, "INFO", interrupts))
            stack.enter_context(_exiting_if_lost(ray, display, interrupts))
        if count:
            play(count)


def _count_workers(matches: Sequence[Match], asked: int | None, address: str | None) -> int:
    """Return the number of Ray actors to begin with. 0 is one worker in this process."""
    if any(kind_of(match.plan.spec.env).is_single_instance for match in matches):
        if asked or address:
            raise InputError("The Editor is a single player. For more, name a build with --env.")
        return 0
    most = sum(len(match.batches(match.rules.episodes)) for match in matches)
    if asked is not None or address:
        return most if asked is None else min(asked, most)
    seconds = sum(match.sides[0].seconds * match.rules.episodes for match in matches)
    count = min(most, available_cores())
    return count if seconds >= _CERTAINLY_LONG_SECONDS and count > 1 else 0


class _Pace:
    """Times this process's play, to tell whether workers would make up for their start."""

    def __init__(self, scheduler: Scheduler, episodes: int) -> None:
        self._scheduler = scheduler
        self._episodes = episodes
        self._cores = available_cores()
        self._time, self._progress = time.monotonic(), 0.0
        # The seconds for an episode, in the last few stretches. Only the least counts, as the
        # others may include the loading of a game or of bots.
        self._paces = deque([0.0] * 3, maxlen=3)

    def workers_would_gain(self) -> bool:
        """Return whether they would finish the rest sooner. Call this after each reply."""
        now, progress = time.monotonic(), self._scheduler.progress
        if progress > self._progress and now - self._time > 0.2:
            self._paces.append((now - self._time) / (progress - self._progress))
            self._time, self._progress = now, progress
        workers = max(1, min(self._cores, self._scheduler.batches_left))
        alone = min(self._paces) * (self._episodes - progress)
        return alone - alone / workers > _START_SECONDS


@contextlib.contextmanager
def _exiting_if_lost(ray: LocalRay, display: Display, interrupts: Interrupts) -> Iterator[None]:
    """Watch Ray within the block. Its death would block this process, or end it silently."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(0.02):
            if (lost := ray.lost_service()) and not interrupts.number:
                display.stop_live_view()
                display.warn(
                    f"Ray's {lost} process died, perhaps for lack of memory. The scenarios that "
                    "were complete are stored. Try fewer workers, or --local."
                )
                ray.kill()
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    if interrupts.owns_process:
        watcher.start()
    try:
        yield
    finally:
        is_over.set()


def send_to_wandb(evaluations: Sequence[Evaluation], display: Display) -> None:
    """Add the new scores to each run in W&B. A run that was never tracked is sent whole."""
    for side in (each.sides[0] for each in evaluations if each.has_played):
        settings = side.plan.spec.wandb or WandbSpec()
        top = side.folder
        while RunFolder(top.parent).exists():
            top = top.parent
        remote.fetch(side.folder / "wandb", without=("*run-*", "artifacts"))
        tracker = Tracker(top, display.say, display.warn)
        tracker.follow(side.folder, settings.model_copy(update={"enabled": True}))
        tracker.close()
        uploads.upload(side.folder)
