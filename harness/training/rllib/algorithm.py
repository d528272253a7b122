"""RLlib's `Algorithm`, as a shell around a run's workers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psutil
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback

from envs.references import extend_search_path
from envs.seeding import derive_seed
from harness.cluster.ray_private import WithoutLogFolder
from harness.data.context import TRAINER, Contexts
from harness.data.experience import Experience
from harness.data.job import DriverLink, Job, LearnerLostError, Update
from harness.data.trial_result import TrialResult, outcome_of
from harness.metrics.records import MetricsLine
from harness.planning.hooks import callback_with
from harness.store.checkpoints import TrainingState
from harness.training.rllib.callbacks import users_metrics
from harness.training.rllib.config import PlanConfig, build_config
from harness.training.rllib.env_runner import ArrayEnvRunner
from harness.training.rllib.learner import WorkerLearner
from harness.training.rllib.learner_group import LocalWorkers, RemoteWorkers, WorkerFailedError
from harness.training.worker import Worker

T = TypeVar("T")


class RunnerGroup:
    """All workers' runners. Users' callbacks receive it as `algorithm.env_runner_group`."""

    def __init__(self, workers: LocalWorkers | RemoteWorkers) -> None:
        self._workers = workers

    @property
    def local_env_runner(self) -> ArrayEnvRunner | None:
        """The first runner, if it is in this process."""
        if self._workers.is_remote or self._workers.config.plan.path.runner_processes:
            return None
        return self.foreach_env_runner(lambda runner: runner)[0]

    def foreach_env_runner(
        self, func: Callable[[ArrayEnvRunner], T], *, local_env_runner: bool = True
    ) -> list[T]:
        """Return `func` of each runner. The trainer has no runner of its own to leave out."""

        def on_runners(learner: Any) -> list[T]:
            return [runner.apply(func) for runner in learner.worker.runners.members]

        found = []
        for reply in self._workers.foreach_learner(on_runners):
            if not reply.ok:
                raise reply.get()
            found += reply.get()
        return found

    def stop(self) -> None:
        """Do nothing, as each worker stops its own."""


class ArrayAlgorithm(WithoutLogFolder, Algorithm):
    """What users' callbacks receive as `algorithm`. It calls the workers and those callbacks.

    `start`, `connect` and `train_to_report` each return a report for the driver. Only a callback
    with `on_train_result` makes the workers wait after every update.
    """

    learner_group: LocalWorkers | RemoteWorkers

    def __init__(self, job: Job, link: DriverLink) -> None:
        extend_search_path(job.plan.search_path)
        self._job = job
        self._link = link
        self._callers_threads = torch.get_num_threads()
        self._sees_each_update = callback_with(job.plan.spec, ["on_train_result"]) is not None
        # With that hook: what users' code has logged in each update since the last report.
        self._logged: list[dict[str, Any]] = []
        super().__init__(build_config(job, WorkerLearner))

    @classmethod
    def get_default_config(cls) -> PlanConfig:
        return PlanConfig(cls)

    def setup(self, config: PlanConfig) -> None:
        """Place the learners. RLlib's own `setup` needs a running Ray even for one process."""
        job, plan = self._job, self._job.plan
        saved = (job.progress or {}).get("user_state", {}).get(TRAINER)
        self._contexts = Contexts(saved, derive_seed(plan.spec.seed, plan.attempt, TRAINER))
        self._contexts.restore_generators(job.experience.in_play.get("generators", {}))
        self._contexts.env_steps = job.counters().env_steps
        self.callbacks = self._contexts.make_callbacks(plan.spec)
        self.learner_group = (RemoteWorkers if config.num_learners else LocalWorkers)(config)
        self.env_runner_group = RunnerGroup(self.learner_group)

    def start(self) -> TrialResult:
        """Start the workers, and call the users' hooks for a start and for a resume."""

        def start() -> list[TrialResult]:
            self.learner_group.create(self._job, self._link)
            self._job.experience.replay.clear()  # The workers have their own copies.
            results = self.learner_group.call(Worker.start)
            self.fire("on_algorithm_init")
            if self._job.policies and self._job.counters().iterations:
                self.fire("on_checkpoint_loaded")
            return results

        return self._report_of(start)

    def connect(self) -> TrialResult:
        """Do `Worker.connect`."""
        return self._report_of(lambda: self.learner_group.call(Worker.connect))

    def train_to_report(self, judged_at: float) -> TrialResult:
        """Do `Worker.train`."""
        self._judged_at = judged_at
        if self._sees_each_update:
            return self._report_of(self._train_in_step)
        return self._report_of(lambda: self.learner_group.train(judged_at))

    def step(self) -> dict[str, Any]:
        """Run one update, and return the `result` that callbacks receive."""
        judged_at = self._judged_at
        with self.metrics.log_time(("timers", "training_iteration")):
            self._update = self.learner_group.call(lambda worker: worker.update(judged_at))[0]
        logged = self._metrics_after(self._update)
        self._logged.append(users_metrics(logged))
        usage = {
            "cpu_util_percent": psutil.cpu_percent(),
            "ram_util_percent": psutil.virtual_memory().percent,
        }
        return {**logged, "perf": usage, "num_env_steps_sampled_lifetime": self._update.env_steps}

    def log_result(self, result: dict[str, Any]) -> None:
        """Call the users' `on_train_result`."""
        self._contexts.env_steps = self._update.env_steps
        self.fire("on_train_result", result=result)
        self._logged[-1] |= users_metrics(self._contexts.take_means())

    def fire(self, hook: str, **arguments: Any) -> None:
        """Call one of the users' hooks that take the algorithm."""
        if hook not in ("on_checkpoint_loaded", "on_env_runners_recreated"):
            arguments["metrics_logger"] = self.metrics
        with self._link.excused():
            make_callback(hook, self.callbacks, kwargs={"algorithm": self, **arguments})

    def add_logged(self, line: MetricsLine, snapshot: TrainingState) -> None:
        """Add what the hooks of an evaluation have logged and kept to its line and its state."""
        # The runners' numbers are in the line already.
        in_trainer = {**self.metrics.compile(), "env_runners": {}}
        if logged := users_metrics(in_trainer | self._contexts.take_means()):
            line["custom"] = line.get("custom", {}) | logged
        self._add_states(snapshot)

    def cleanup(self) -> None:
        """Stop the workers."""
        super().cleanup()
        torch.set_num_threads(self._callers_threads)

    def _train_in_step(self) -> list[TrialResult]:
        """Run updates one by one until a report is due. A callback's failure loses none."""
        self._logged, outcome = [], None
        try:
            self.train()
            while not self._update.is_reported:
                self.train()
        except (WorkerFailedError, LearnerLostError):
            raise
        except Exception as error:
            outcome = outcome_of(error)
        first, *others = self.learner_group.call(Worker.report)
        if outcome:
            first = dataclasses.replace(first, outcome=outcome, evaluation=None)
        return [first, *others]

    def _report_of(self, work: Callable[[], Sequence[TrialResult]]) -> TrialResult:
        """Return the workers' reports as one, with what the callbacks here have added."""
        try:
            result, *others = work()
        except WorkerFailedError as failure:
            return failure.result
        for index, update in enumerate(result.updates):
            if self._sees_each_update:
                logged = self._logged[index]
            else:
                logged = users_metrics(self._metrics_after(update) | self._contexts.take_means())
            if logged and update.metrics:
                update.metrics["custom"] = logged
            update.runner_metrics = []
            if update.replaced_runners:
                self.fire(
                    "on_env_runners_recreated",
                    env_runner_group=self.env_runner_group,
                    env_runner_indices=update.replaced_runners,
                    is_evaluation=False,
                )
        if result.snapshot:
            self._add_states(result.snapshot)
        if result.experience is None:
            return result
        experience = Experience.joined(
            [each.experience for each in (result, *others) if each.experience]
        )
        experience.in_play["generators"] = self._contexts.generators()
        return dataclasses.replace(result, experience=experience)

    def _add_states(self, snapshot: TrainingState) -> None:
        if states := self._contexts.states():
            snapshot.progress.setdefault("user_state", {})[TRAINER] = states

    def _metrics_after(self, update: Update) -> dict[str, Any]:
        self.metrics.aggregate(update.runner_metrics, key="env_runners")
        logged: dict[str, Any] = self.metrics.compile()
        return logged
