"""Carries out `harness evaluate`, on this machine's cores or on a cluster."""

import contextlib
import dataclasses
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.cluster import connection
from harness.cluster.local_ray import LocalRay, confined_to_loopback
from harness.console import redirect
from harness.console.display import Display, EvaluationLogger
from harness.console.signals import Interrupted, Interrupts
from harness.errors import HarnessError, InputError, StopRequestedError
from harness.evaluation import scheduler
from harness.evaluation.actors import eval_pool
from harness.evaluation.jobs import EvalJob, plan_jobs
from harness.evaluation.request import EvalRequest
from harness.evaluation.results import ResultWriter
from harness.evaluation.tasks import episode_jobs
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.reporting import WandbSpec
from harness.spec.machine import available_cores
from harness.store import remote, uploads
from harness.store.baselines import find_baselines
from harness.store.evaluations import EVALUATIONS
from harness.store.run_folder import LOGS, RunFolder
from harness.tracking.tracker import Tracker

# Less work than this is done before Ray's workers would have made up for their start.
_WORTH_RAY_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class EvalOutcome:
    """What an evaluation has played and stored, with one of `records` for each job."""

    records: list[ResultWriter]
    has_baselines: bool
    # What ended it early, other than a signal.
    error: HarnessError | None


def evaluate(request: EvalRequest, display: Display, interrupts: Interrupts) -> EvalOutcome:
    """Play what the request asks for. However it ends, each completed scenario is stored."""
    if request.workers != 0:
        request = dataclasses.replace(request, address=connection.job_address(request.address))
    jobs = plan_jobs(request)
    has_scenarios = any(job.scenarios for job in jobs)
    if not has_scenarios and (request.baselines or (request.bots and not _has_bots(jobs))):
        raise InputError("--baselines and --bots are for scenarios. Add --scenario, or drop them.")
    first = jobs[0].targets[0]
    is_final = jobs[0].kind == "scenarios" and first.checkpoint is None
    if request.wandb and not (is_final and first.policy_set.policies):
        raise InputError("--wandb adds a trained run's final scores to it. Leave it out here.")
    baselines = find_baselines(request.baselines) if has_scenarios else None
    jobs = _with_writable_folders(request, jobs, display)
    writers = [ResultWriter(request, job, baselines or {}) for job in jobs]
    error = None
    if playable := [writer for writer in writers if writer.job.tasks]:
        for output_dir in {folder for writer in playable for folder in writer.job.output_dirs}:
            connection.check_lasts(output_dir)
        try:
            _play(request, playable, display, interrupts)
        except StopRequestedError:
            pass
        except Interrupted as interrupt:
            interrupts.number = interrupt.number
        except InputError:
            raise
        except HarnessError as failure:
            error = failure
    if request.wandb and not interrupts.number:
        _send_to_wandb(playable, display)
    return EvalOutcome(writers, baselines is not None, error)


def _with_writable_folders(
    request: EvalRequest, jobs: Sequence[EvalJob], display: Display
) -> list[EvalJob]:
    """Return the jobs, with another place for the results of each run that is read-only."""
    spare = remote.locate(request.results_dir or "results")
    if jobs[0].targets[0].policy_set.policies is None:
        remote.check_writable(jobs[0].output_dirs[0])
        return list(jobs)
    folders = dict.fromkeys(folder for job in jobs for folder in job.output_dirs)
    closed = [folder for folder in folders if not _is_writable(folder / EVALUATIONS)]
    if not closed:
        if request.results_dir:
            raise InputError("--results-dir is for `random` and for read-only runs. Leave it out.")
        return list(jobs)
    if request.wandb:
        raise InputError(f"--wandb writes to {closed[0]}, which is read-only. Leave it out.")
    if not _is_writable(spare):
        if request.results_dir:
            raise InputError(f"--results-dir: {spare} cannot be written to. Name another folder.")
        spare = Path(tempfile.mkdtemp(prefix="marl-harness-"))
    moved = {old: spare.joinpath("read-only", *old.parts[1:][-3:]) for old in closed}
    for old, new in moved.items():
        display.warn(f"{old} is read-only, so its results are stored in {new}.")
    return [
        dataclasses.replace(job, output_dirs=[moved.get(each, each) for each in job.output_dirs])
        for job in jobs
    ]


def _is_writable(folder: Path) -> bool:
    """Return whether files can be made in a folder, which need not exist yet."""
    try:
        remote.check_writable(folder)
        tempfile.TemporaryFile(dir=next(filter(os.path.exists, [folder, *folder.parents]))).close()
    except (InputError, OSError):
        return False
    return True


def _has_bots(jobs: Sequence[EvalJob]) -> bool:
    """Return whether a bot is a side of any job, or part of its game."""
    policy_sets = [target.policy_set for job in jobs for target in job.targets]
    return any(each.bot or each.plan.bot_slots for each in policy_sets)


def _play(
    request: EvalRequest, writers: Sequence[ResultWriter], display: Display, interrupts: Interrupts
) -> None:
    def stop_requested() -> bool:
        return interrupts.number is not None

    jobs = [writer.job for writer in writers]
    logs = writers[0].files.storages[0].root / LOGS
    with contextlib.ExitStack() as stack:
        workers = _count_workers(request, jobs)
        if not request.address:
            stack.enter_context(confined_to_loopback())
        else:
            phases = [target.phase for job in jobs for target in job.targets]
            stack.enter_context(connection.connected(request.address, phases, interrupts))
            connection.check_nodes(phases, None, display)
            if (free := connection.free_cpus()) < workers and request.workers:
                display.warn(f"The cluster has room for only {free} of the {workers} workers.")
            workers = min(workers, free)
        stack.enter_context(interrupts.deferred())
        stack.callback(writers[0].upload)
        stack.enter_context(redirect.output_to(logs / "driver.log", None))
        total = sum(task.episodes for job in jobs for task in job.tasks)
        stack.enter_context(display.showing(live=True))
        logger = EvaluationLogger(display, total)
        if workers and not request.address:
            ray = LocalRay()
            stack.enter_context(ray.running(workers, logs / "ray", "INFO", interrupts))
            stack.enter_context(_exiting_if_lost(ray, display, interrupts))
        pool = eval_pool(workers, 1, stop_requested)
        stack.callback(pool.stop)
        for writer in writers:
            policy_sets = [target.policy_set for target in writer.job.targets]
            callbacks = scheduler.EvalCallbacks(stop_requested, display.say, logger.next_job())
            folder = writer.files.storages[0].root
            for result in scheduler.play(writer.job.tasks, policy_sets, pool, callbacks, folder):
                writer.add(result)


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


def _count_workers(request: EvalRequest, jobs: Sequence[EvalJob]) -> int:
    """Return the number of Ray actors to play in. 0 is one worker in this process."""
    plans = [job.targets[0].policy_set.plan for job in jobs]
    most = max(
        sum(len(episode_jobs(task, plan, task.episodes)) for task in job.tasks)
        for job, plan in zip(jobs, plans, strict=True)
    )
    if any(kind_of(plan.spec.env).is_single_instance for plan in plans):
        if request.workers or request.address:
            raise InputError("The Editor is a single player. For more, name a build with --env.")
        return 0
    if request.workers is not None or request.address:
        return min(most if request.workers is None else request.workers, most)
    seconds = sum(job.targets[0].seconds * task.episodes for job in jobs for task in job.tasks)
    count = min(most, available_cores())
    return count if seconds >= _WORTH_RAY_SECONDS and count > 1 else 0


def _send_to_wandb(writers: Sequence[ResultWriter], display: Display) -> None:
    """Add the new scores to each run in W&B. A run that was never tracked is sent whole."""
    for target in (writer.job.targets[0] for writer in writers):
        settings = target.phase.spec.wandb or WandbSpec()
        top = target.output_dir
        while RunFolder(top.parent).exists():
            top = top.parent
        remote.fetch(target.output_dir / "wandb", without=("*run-*", "artifacts"))
        tracker = Tracker(top, display.say, display.warn)
        tracker.follow(target.output_dir, settings.model_copy(update={"enabled": True}))
        tracker.close()
        uploads.upload(target.output_dir)
