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
from harness.data.job import StopRequestedError
from harness.errors import HarnessError, InputError
from harness.evaluation import jobs, scheduler
from harness.evaluation.jobs import Event
from harness.evaluation.request import Order
from harness.evaluation.results import Record
from harness.evaluation.worker_pool import LocalReferee, RayReferees, Referees
from harness.spec.machine import available_cores
from harness.spec.reporting import WandbSpec
from harness.store import remote, uploads
from harness.store.baselines import find_baselines
from harness.store.run_folder import LOGS, RunFolder
from harness.tracking.tracker import Tracker

# Less work than this is done before Ray's workers would have made up for their start.
_WORTH_RAY_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class Outcome:
    records: list[Record]
    has_baselines: bool
    # What ended it early, other than a signal.
    error: HarnessError | None


def evaluate(order: Order, display: Display, interrupts: Interrupts) -> Outcome:
    """However it ends, each scenario that was completed is stored."""
    if order.workers != 0:
        order = dataclasses.replace(order, address=connection.job_address(order.address))
    events = jobs.plan_events(order)
    has_scenarios = any(event.scenarios for event in events)
    if not has_scenarios and (order.baselines or order.bots):
        raise InputError("--baselines and --bots are for scenarios. Add --scenario, or drop them.")
    if order.wandb and (order.cross_play or not events[0].subjects[0].entrant.policies):
        raise InputError("--wandb adds scenario scores to a trained run. Leave it out here.")
    baselines = find_baselines(order.baselines) if has_scenarios else None
    records, error = [Record(order, event, baselines or {}) for event in events], None
    if playable := [record for record in records if record.event.fixtures]:
        for home in {home for record in playable for home in record.event.homes}:
            connection.check_lasts(home)
            remote.check_writable(home)
        try:
            _play(order, playable, display, interrupts)
        except StopRequestedError:
            pass
        except Interrupted as interrupt:
            interrupts.number = interrupt.number
        except InputError:
            raise
        except HarnessError as failure:
            error = failure
    if order.wandb and not interrupts.number:
        _send(playable, display)
    return Outcome(records, baselines is not None, error)


def _play(
    order: Order, records: Sequence[Record], display: Display, interrupts: Interrupts
) -> None:
    def stop_requested() -> bool:
        return interrupts.number is not None

    events, logs = [record.event for record in records], records[0].files.storages[0].root / LOGS
    with contextlib.ExitStack() as stack:
        workers = _count_workers(order, events)
        if not order.address:
            stack.enter_context(confined_to_loopback())
        else:
            phases = [subject.phase for event in events for subject in event.subjects]
            stack.enter_context(connection.connected(order.address, phases, interrupts))
            connection.check_nodes(phases, None, display)
            if (free := connection.free_cpus()) < workers and order.workers:
                display.warn(f"The cluster has room for only {free} of the {workers} workers.")
            workers = min(workers, free)
        stack.enter_context(interrupts.deferred())
        stack.callback(records[0].upload)
        stack.enter_context(redirect.diverted_to(logs / "driver.log", None))
        total = sum(fixture.episodes for event in events for fixture in event.fixtures)
        progress = stack.enter_context(showing_progress(display, total))
        if workers and not order.address:
            stack.enter_context(_private_ray(workers, logs / "ray", interrupts))
        referees: Referees = (
            RayReferees(workers, cpus=1) if workers else LocalReferee(stop_requested)
        )
        stack.callback(referees.close)
        for record in records:
            entrants = [subject.entrant for subject in record.event.subjects]
            audience = scheduler.Audience(stop_requested, progress.note, progress.next_event())
            for result in scheduler.play(record.event.fixtures, entrants, referees, audience):
                record.add(result)


def _count_workers(order: Order, events: Sequence[Event]) -> int:
    plans = [event.subjects[0].entrant.plan for event in events]
    most = max(sum(fixture.episodes for fixture in event.fixtures) for event in events)
    if any(plan.discovers_policies and not getattr(plan.spec.env, "path", "") for plan in plans):
        if order.workers or order.address:
            raise InputError("The Editor is a single player. For more, name a build with --env.")
        return 0
    if order.workers is not None or order.address:
        return min(most if order.workers is None else order.workers, most)
    seconds = sum(e.subjects[0].seconds * f.episodes for e in events for f in e.fixtures)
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


def _send(records: Sequence[Record], display: Display) -> None:
    """A run that was never tracked is sent whole."""
    for subject in (record.event.subjects[0] for record in records):
        top, own = subject.home, subject.phase.spec.wandb or WandbSpec()
        while RunFolder(top.parent).exists():
            top = top.parent
        remote.fetch(subject.home / "wandb", without=("*run-*", "artifacts"))
        tracker = Tracker(top, display.say, display.warn)
        tracker.follow(subject.home, own.model_copy(update={"enabled": True}))
        tracker.close()
        uploads.upload(subject.home)
