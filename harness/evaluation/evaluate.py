"""Plays an order's events, on this machine's cores or on a cluster."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.cluster import connection
from harness.cluster.local_ray import LocalRay, confined_to_loopback
from harness.console import redirect
from harness.console.display import Display
from harness.console.episode_progress import showing_progress
from harness.console.signals import Interrupted, Interrupts
from harness.errors import HarnessError, InputError, StopRequestedError
from harness.evaluation import scheduler
from harness.evaluation.jobs import EvalJob, plan_jobs
from harness.evaluation.request import EvalRequest
from harness.evaluation.results import ResultWriter
from harness.evaluation.worker_pool import EvalWorkers, LocalEvalWorker, RayEvalWorkers
from harness.rollout.adapters.kind import kind_of
from harness.spec.machine import available_cores
from harness.spec.reporting import WandbSpec
from harness.store import remote, uploads
from harness.store.baselines import find_baselines
from harness.store.run_folder import LOGS, RunFolder
from harness.tracking.tracker import Tracker

# Less work than this is done before Ray's workers would have made up for their start.
_WORTH_RAY_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class EvalOutcome:
    records: list[ResultWriter]
    has_baselines: bool
    # What ended it early, other than a signal.
    error: HarnessError | None


def evaluate(request: EvalRequest, display: Display, interrupts: Interrupts) -> EvalOutcome:
    """However it ends, each scenario that was completed is stored."""
    if request.workers != 0:
        request = dataclasses.replace(request, address=connection.job_address(request.address))
    jobs = plan_jobs(request)
    has_scenarios = any(job.scenarios for job in jobs)
    if not has_scenarios and (request.baselines or request.bots):
        raise InputError("--baselines and --bots are for scenarios. Add --scenario, or drop them.")
    if request.wandb and (request.cross_play or not jobs[0].targets[0].policy_set.policies):
        raise InputError("--wandb adds scenario scores to a trained run. Leave it out here.")
    baselines = find_baselines(request.baselines) if has_scenarios else None
    records, error = [ResultWriter(request, job, baselines or {}) for job in jobs], None
    if playable := [record for record in records if record.job.tasks]:
        for output_dir in {
            output_dir for record in playable for output_dir in record.job.output_dirs
        }:
            connection.check_lasts(output_dir)
            remote.check_writable(output_dir)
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
        _send(playable, display)
    return EvalOutcome(records, baselines is not None, error)


def _play(
    request: EvalRequest, records: Sequence[ResultWriter], display: Display, interrupts: Interrupts
) -> None:
    def stop_requested() -> bool:
        return interrupts.number is not None

    jobs, logs = [record.job for record in records], records[0].files.storages[0].root / LOGS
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
        stack.callback(records[0].upload)
        stack.enter_context(redirect.output_to(logs / "driver.log", None))
        total = sum(task.episodes for job in jobs for task in job.tasks)
        progress = stack.enter_context(showing_progress(display, total))
        if workers and not request.address:
            stack.enter_context(_private_ray(workers, logs / "ray", interrupts))
        pool: EvalWorkers = (
            RayEvalWorkers(workers, cpus=1) if workers else LocalEvalWorker(stop_requested)
        )
        stack.callback(pool.close)
        for record in records:
            policy_sets = [target.policy_set for target in record.job.targets]
            callbacks = scheduler.EvalCallbacks(stop_requested, progress.note, progress.next_job())
            for result in scheduler.play(record.job.tasks, policy_sets, pool, callbacks):
                record.add(result)


def _count_workers(request: EvalRequest, jobs: Sequence[EvalJob]) -> int:
    plans = [job.targets[0].policy_set.plan for job in jobs]
    most = max(sum(task.episodes for task in job.tasks) for job in jobs)
    if any(kind_of(plan.spec.env).is_single_instance for plan in plans):
        if request.workers or request.address:
            raise InputError("The Editor is a single player. For more, name a build with --env.")
        return 0
    if request.workers is not None or request.address:
        return min(most if request.workers is None else request.workers, most)
    seconds = sum(e.targets[0].seconds * f.episodes for e in jobs for f in e.tasks)
    count = min(most, available_cores())
    return count if seconds >= _WORTH_RAY_SECONDS and count > 1 else 0


@contextlib.contextmanager
def _private_ray(cpus: int, logs: Path, interrupts: Interrupts) -> Iterator[None]:
    ray = LocalRay()
    try:
        with interrupts.around_ray():
            ray.start(cpus, logs, "INFO")
        yield
    finally:
        with interrupts.around_ray():
            ray.stop()


def _send(records: Sequence[ResultWriter], display: Display) -> None:
    """A run that was never tracked is sent whole."""
    for target in (record.job.targets[0] for record in records):
        top, own = target.output_dir, target.phase.spec.wandb or WandbSpec()
        while RunFolder(top.parent).exists():
            top = top.parent
        remote.fetch(target.output_dir / "wandb", without=("*run-*", "artifacts"))
        tracker = Tracker(top, display.say, display.warn)
        tracker.follow(target.output_dir, own.model_copy(update={"enabled": True}))
        tracker.close()
        uploads.upload(target.output_dir)
