"""Turns a plan into RLlib's configuration."""

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from harness.data.job import Job
from harness.data.plan import Plan
from harness.training.rllib.rl_module import PolicyModule


class PlanConfig(AlgorithmConfig):
    """Carries the plan to RLlib's runners and learners."""

    plan: Plan

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.gpu_without_ray = False
        # The cores that a runner process reserves.
        self.runner_cpus = 1.0

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(PolicyModule)

    def validate(self) -> None:
        """Check nothing. The plan has been checked, and RLlib's own settings are not in use."""


def build_config(job: Job, learner_class: type) -> PlanConfig:
    """Return the configuration for a job. If that is `local`, nothing in it needs a running Ray."""
    resources = job.plan.spec.resources
    learners = resources.learner_count
    worker, *others = job.bundles or resources.bundles()
    config = PlanConfig()
    config.plan = job.plan
    # RLlib finds its GPU by asking Ray, which would start one.
    config.gpu_without_ray = job.local and job.plan.path.device == "cuda"
    config.runner_cpus = others[-1]["CPU"] if resources.runner_processes else 0
    config.env_runners(num_env_runners=0 if job.local else resources.runner_processes)
    config.learners(
        learner_class=learner_class,
        num_learners=0 if job.local or learners == 1 else learners,
        num_cpus_per_learner=worker["CPU"],
        num_gpus_per_learner=0 if job.local else worker["GPU"],
    )
    # Tune's monitor is a thread that takes most of a second to stop.
    config.debugging(log_sys_usage=False)
    return config
