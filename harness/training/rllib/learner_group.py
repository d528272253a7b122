"""A run's workers in RLlib's learner group: in this process, or as Ray actors."""

import contextlib
import functools
import os
import pickle
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.utils.actor_manager import RemoteCallResults, ResultOrError

from harness.cluster import ray_private, reaper
from harness.data.job import DriverLink, Job, LearnerLostError
from harness.data.trial_result import TrialResult
from harness.errors import HarnessError
from harness.peers import Peers, ThreadGroup, join
from harness.peers.turns import take_long_turns
from harness.training.rllib.config import PlanConfig
from harness.training.rllib.learner import Failure, WorkerLearner
from harness.training.rllib.rl_module import no_policies
from harness.training.worker import Worker

T = TypeVar("T")

# A slow rollout may keep the other workers waiting for any time. The driver notices a hang.
_PATIENCE_SECONDS = 14 * 24 * 3600.0
# So long may it take for the cause of a failure to arrive after its effects.
_CAUSE_SECONDS = 10.0
_CLOSE_SECONDS = 5.0


class WorkerFailedError(Exception):
    """A worker has failed or was stopped within an update. `result` says how."""

    def __init__(self, result: TrialResult) -> None:
        super().__init__(result)  # Tune copies an error, from its arguments.
        self.result = result

    def __str__(self) -> str:
        return str(self.result.outcome)


class LocalWorkers(LearnerGroup):
    """Workers in this process: a lone one, or with `--local` several threads."""

    def __init__(self, config: PlanConfig) -> None:
        super().__init__(config=config, module_spec=no_policies())
        plan = config.plan
        count = plan.spec.resources.learner_count
        self._members: list[WorkerLearner] = [self._learner]
        for _ in range(1, count):
            self._members.append(WorkerLearner(config=config, module_spec=no_policies()))
            self._members[-1].build()
        # Users' code may draw from the global generators, or be stepped through in a debugger.
        take_turns = bool(plan.spec.references()) or not plan.spec.resources.runner_threads
        self._threads = ThreadGroup(count, take_turns) if count > 1 else None

    def create(self, job: Job, link: DriverLink) -> None:
        """Give each learner its worker."""
        everyone = self._threads.peers if self._threads else [Peers()]
        for learner, peers in zip(self._members, everyone, strict=True):
            learner.create_worker(job.part_of(peers.rank), peers, link)

    def call(self, work: Callable[[Worker], T]) -> list[T]:
        """Return `work` of each worker, or raise `WorkerFailedError`."""

        def attempt(rank: int) -> T | Failure:
            return self._members[rank].attempt(functools.partial(_on_worker, work))

        return _checked(self._threads.run(attempt) if self._threads else [attempt(0)])

    def train(self, judged_at: float) -> list[TrialResult]:
        """Return `Worker.train` of each worker."""
        return self.call(lambda worker: worker.train(judged_at))

    def foreach_learner(self, func: Callable[..., Any], **options: Any) -> RemoteCallResults:
        """Return `func` of each learner. RLlib's group knows only of the first."""
        results = RemoteCallResults()
        for rank, learner in enumerate(self._members):
            self._learner = learner
            try:
                (result,) = super().foreach_learner(func, **options)
            finally:
                self._learner = self._members[0]
            results.add_result(rank, ResultOrError(result=result.get()), None)
        return results

    def shutdown(self) -> None:
        for learner in getattr(self, "_members", ()):
            learner.shutdown()
        super().shutdown()


class RemoteWorkers(LearnerGroup):
    """Several workers, each a Ray actor. If one is lost, this raises `LearnerLostError`."""

    def __init__(self, config: PlanConfig) -> None:
        self._actors: Sequence[ray.actor.ActorHandle] = ()
        # The calls of `train` that wait behind those that were last returned.
        self._queued: list[ray.ObjectRef] | None = None
        on_cluster = config.plan.on_cluster
        with contextlib.nullcontext() if on_cluster else ray_private.learners_meeting_in_a_file():
            try:
                super().__init__(config=config, module_spec=no_policies())
            except Exception as error:
                # Ray Train may itself fail while it handles a death.
                for each in (error, error.__context__):
                    if isinstance(each, ray.exceptions.RayError):
                        raise _explained(each) from None
                raise
        self._actors = ray_private.learner_actors(self)

    def create(self, job: Job, link: DriverLink) -> None:
        """Introduce the learners to each other, and give each its worker."""
        self._link, secret = link, secrets.token_bytes(32)

        def create(learner: WorkerLearner, own: bytes) -> None:
            peers = join(secret, ray.util.get_node_ip_address(), _PATIENCE_SECONDS)
            learner.create_worker(pickle.loads(own), peers, link)

        # As bytes, since arrays would arrive as views that cannot be written to.
        parts = (ray.cloudpickle.dumps(job.part_of(rank)) for rank in range(len(self._actors)))
        works = (functools.partial(create, own=own) for own in parts)
        _results(
            [actor.attempt.remote(work) for actor, work in zip(self._actors, works, strict=True)]
        )
        # A runner's process would inherit this from Ray's, and must answer its simulator at once.
        if (own_ray := os.environ.get(reaper.MARK)) and not job.plan.path.runner_processes:
            for process in reaper.marked_processes(own_ray):
                take_long_turns(process.pid)

    def call(self, work: Callable[[Worker], T]) -> list[T]:
        """Return `work` of each worker, or raise `WorkerFailedError`."""
        return _results(self._submit(work))

    def train(self, judged_at: float) -> list[TrialResult]:
        """Return `Worker.train` of each worker. They go straight on, unless they need an answer."""
        calls = self._queued or self._submit(lambda worker: worker.train(judged_at))
        self._queued = self._submit(lambda w: None if w.is_waiting else w.train(judged_at))
        results: list[TrialResult] = _results(calls)
        if results[0].is_awaited:
            self._queued = None
        return results

    def foreach_learner(self, func: Callable[..., Any], **options: Any) -> RemoteCallResults:
        """Return `func` of each learner. It may take any time, but a frozen learner is noticed."""

        def call(learner: WorkerLearner, **arguments: Any) -> Any:
            with learner.link.excused():
                return func(learner, **arguments)

        with self._link.excused(False):
            return super().foreach_learner(call, **options)

    def shutdown(self) -> None:
        """Let the workers end their games, but do not wait for one that is busy or hangs."""
        actors, self._actors = self._actors, ()
        if closing := [actor.shutdown.remote() for actor in actors]:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        ray_private.kill_learners(self)

    def _submit(self, work: Callable[[Worker], Any]) -> list[ray.ObjectRef]:
        on_learner = functools.partial(_on_worker, work)
        return [actor.attempt.remote(on_learner) for actor in self._actors]


def _on_worker(work: Callable[[Worker], T], learner: WorkerLearner) -> T:
    assert learner.worker is not None
    return work(learner.worker)


def _results(calls: list[ray.ObjectRef]) -> list[Any]:
    """Return the calls' results. After a failure the others may never answer, so do not wait."""
    results: dict[ray.ObjectRef, Any] = {}
    pending, deadline = calls, None
    while pending:
        left = None if deadline is None else max(0.0, deadline - time.monotonic())
        if not ray.wait(pending, timeout=left)[0]:
            break
        ready, pending = ray.wait(pending, num_returns=len(pending), timeout=0)
        try:
            results.update(zip(ready, ray.get(ready), strict=True))
        except ray.exceptions.RayError as error:
            raise _explained(error) from None
        for failure in (results[each] for each in ready if isinstance(results[each], Failure)):
            if not failure.is_secondary:
                raise WorkerFailedError(failure.result)
            deadline = deadline or time.monotonic() + _CAUSE_SECONDS
    return _checked([results[call] for call in calls if call in results])


def _checked(results: Sequence[T | Failure]) -> list[T]:
    """Return the workers' results, or raise for the failure that has caused any others."""
    failures = [each for each in results if isinstance(each, Failure)]
    for failure in failures:
        if not failure.is_secondary:
            raise WorkerFailedError(failure.result)
    if failures:
        raise LearnerLostError("A learner died, or lost its connection to the others.")
    return [each for each in results if not isinstance(each, Failure)]


def _explained(error: ray.exceptions.RayError) -> HarnessError:
    """Return an error of ours that a worker has raised, or else one that says it is lost."""
    if isinstance(cause := getattr(error, "cause", None), HarnessError):
        return cause
    print(error)
    return LearnerLostError(
        "A learner died (a crash in native code, a signal, too little memory, or a lost node)."
    )
