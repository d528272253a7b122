"""A plan as RLlib's configuration."""

from typing import Any

from ray.rllib.algorithms.ppo import PPOConfig

from harness.data.plan import Plan
from harness.training.rllib.env_runner import ArrayEnvRunner
from harness.training.rllib.learner import FragmentLearner


class PlanConfig(PPOConfig):
    """Carries the plan to RLlib's runners and learners."""

    def __init__(self, algo_class: Any = None) -> None:
        super().__init__(algo_class=algo_class)
        self.plan: Plan | None = None
        self.gpu_without_ray = False


def build_config(plan: Plan, in_process: bool) -> PlanConfig:
    resources = plan.spec.resources
    learners = resources.learner_count
    config = PlanConfig()
    config.plan = plan
    # RLlib finds its GPU by asking Ray, which would start one.
    config.gpu_without_ray = in_process and resources.gpus > 0
    config.env_runners(
        env_runner_cls=ArrayEnvRunner,
        num_env_runners=0 if in_process else resources.runners,
        validate_env_runners_after_construction=False,
    )
    config.learners(
        learner_class=FragmentLearner,
        num_learners=learners if learners > 1 else 0,
        num_gpus_per_learner=0 if in_process else resources.gpus / learners,
        # Its bundle reserves a core. Asking for one too could take a runner's, which then waits.
        num_cpus_per_learner=0,
    )
    # The sampler replaces runners itself, within the spec's budget.
    config.fault_tolerance(restart_failed_env_runners=False)
    # Its monitor is a thread that takes most of a second to stop.
    config.debugging(log_sys_usage=False)
    config.experimental(_validate_config=False)
    config._dont_auto_sync_env_runner_states = True
    return config
