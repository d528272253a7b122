"""Turns a plan into RLlib's configuration."""

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from harness.data.plan import Plan
from harness.training.rllib.env_runner import ArrayEnvRunner
from harness.training.rllib.learner import FragmentLearner
from harness.training.rllib.rl_module import PolicyModule


class PlanConfig(AlgorithmConfig):
    """Carries the plan to RLlib's runners and learners."""

    plan: Plan

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        self.gpu_without_ray = False

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(PolicyModule)

    def validate(self) -> None:
        """Check nothing. The plan has been checked, and RLlib's own settings are not in use."""


def build_config(plan: Plan, in_process: bool) -> PlanConfig:
    """Return the configuration for a plan. With `in_process`, nothing in it needs a running Ray."""
    resources = plan.spec.resources
    learners = resources.learner_count
    config = PlanConfig()
    config.plan = plan
    # RLlib finds its GPU by asking Ray, which would start one.
    config.gpu_without_ray = in_process and resources.gpus > 0
    config.env_runners(
        env_runner_cls=ArrayEnvRunner,
        num_env_runners=0 if in_process else resources.runner_processes,
    )
    config.learners(
        learner_class=FragmentLearner,
        num_learners=learners if learners > 1 else 0,
        num_gpus_per_learner=0 if in_process else resources.gpus / learners,
        # Its bundle reserves a core. Asking for one too could take a runner's, which then waits.
        num_cpus_per_learner=0,
    )
    # Tune's monitor is a thread that takes most of a second to stop.
    config.debugging(log_sys_usage=False)
    return config
