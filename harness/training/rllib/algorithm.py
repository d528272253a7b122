"""RLlib's `Algorithm`, as a shell around a `Trainer`."""

from collections.abc import Callable
from typing import Any

import psutil
from ray.rllib.algorithms.algorithm import Algorithm

from envs.references import extend_search_path
from envs.seeding import derive_seed
from harness.cluster.ray_private import WithoutLogFolder
from harness.data.context import TRAINER, Contexts
from harness.data.job import Job, Update
from harness.kernels import blas
from harness.training.gpu import require_cuda
from harness.training.rllib.callbacks import users_metrics
from harness.training.rllib.config import PlanConfig, build_config
from harness.training.rllib.learner_group import RllibLearnerPool
from harness.training.rllib.runner_group import LocalRunners, RayRunners
from harness.training.trainer import Trainer


class ArrayAlgorithm(WithoutLogFolder, Algorithm):
    """What users' callbacks receive as `algorithm`.

    It gives a `Trainer` its runners and learners, and calls the callbacks. After each `train()`,
    `update` says what happened, and `custom_metrics` has what the callbacks logged.
    """

    env_runner_group: RayRunners | LocalRunners
    trainer: Trainer

    def __init__(self, job: Job, stop_requested: Callable[[], bool]) -> None:
        self._job = job
        self._stop_requested = stop_requested
        self.update: Update | None = None
        self.custom_metrics: dict[str, Any] = {}
        super().__init__(build_config(job.plan, job.local))

    @classmethod
    def get_default_config(cls) -> PlanConfig:
        return PlanConfig(cls)

    def setup(self, config: PlanConfig) -> None:
        """Start the trainer. RLlib's own `setup` needs a running Ray even for one process."""
        plan = self._job.plan
        extend_search_path(plan.search_path)
        if plan.spec.resources.gpus and (self._job.local or plan.spec.resources.learner_count == 1):
            require_cuda()
        saved = (self._job.progress or {}).get("user_state", {}).get(TRAINER)
        self._contexts = Contexts(saved, derive_seed(plan.spec.seed, plan.attempt, TRAINER))
        self._contexts.restore_generators(self._job.experience.in_play.get("generators", {}))
        self.callbacks = self._contexts.make_callbacks(plan.spec)
        if config.num_env_runners:
            self.env_runner_group = RayRunners(config)
        else:
            self.env_runner_group = LocalRunners(config, self._stop_requested)

        def start_learners() -> RllibLearnerPool:
            pool = RllibLearnerPool(config)
            self.learner_group = pool.group
            return pool

        try:
            self.trainer = Trainer(
                self._job, self.env_runner_group, start_learners, self._stop_requested
            )
            self._contexts.env_steps = self.trainer.run_state.counters.env_steps
            for callback in self.callbacks:
                callback.on_algorithm_init(algorithm=self, metrics_logger=self.metrics)
        except BaseException:
            super().cleanup()
            raise
        self.trainer.start_clock()

    def step(self) -> dict[str, Any]:
        """Run one update, and return the `result` that callbacks receive."""
        with self.metrics.log_time(("timers", "training_iteration")):
            self.update = self.trainer.step()
        self.metrics.aggregate(self.update.runner_metrics, key="env_runners")
        logged = self.metrics.compile()
        self.custom_metrics = users_metrics(logged)
        usage = {
            "cpu_util_percent": psutil.cpu_percent(),
            "ram_util_percent": psutil.virtual_memory().percent,
        }
        env_steps = self.trainer.run_state.counters.env_steps
        return {**logged, "perf": usage, "num_env_steps_sampled_lifetime": env_steps}

    def log_result(self, result: dict[str, Any]) -> None:
        """Call the users' `on_train_result`."""
        self._contexts.env_steps = self.trainer.run_state.counters.env_steps
        for callback in self.callbacks:
            callback.on_train_result(algorithm=self, metrics_logger=self.metrics, result=result)
        self.custom_metrics |= users_metrics(self._contexts.take_means())
        self.trainer.keep_user_state(self._contexts.states())
        if self.update:
            self.update.experience.in_play["generators"] = self._contexts.generators()

    def cleanup(self) -> None:
        """Stop the trainer, the learners and the runners."""
        self.trainer.close()
        super().cleanup()
        blas.restore_threads()
