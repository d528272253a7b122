"""One PPO iteration, top to bottom: sample, learn, count."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import ray
import torch
from ray.rllib.algorithms.ppo import PPO

from envs.references import extend_search_path
from envs.seeding import derive_seed
from harness.errors import RunError
from harness.learning import fragment
from harness.learning.callbacks import CheckpointReporter, users_metrics
from harness.learning.config import PlanConfig, build_config
from harness.learning.job import Job, Update, available_cores
from harness.learning.learner import Learned, Shard, not_finite
from harness.learning.messages import Briefing, Rollout
from harness.learning.module import module_spec
from harness.learning.runner_pools import LocalRunners, RayRunners
from harness.learning.sampler import Sampler, episodes_in_order
from harness.learning.training_set import unit_count
from harness.learning.user_hooks import load_callbacks
from harness.metrics.conditions import conditions_at
from harness.metrics.progress import Progress
from harness.metrics.timers import Stopwatch
from harness.store.checkpoints import PolicyState, Snapshot

_MOST_THREADS = 8
# Weights times rows in a minibatch.
_WORK_PER_THREAD = 10**7


class ArrayPPO(PPO):
    """After each `train()`, `update` says what happened and `snapshot` holds the new state."""

    snapshot: Snapshot
    env_runner_group: RayRunners | LocalRunners

    def __init__(self, job: Job, stop_requested: Callable[[], bool]) -> None:
        self._job = job
        self._spec = job.plan.spec
        self._stop_requested = stop_requested
        self.progress = Progress(self._spec, list(job.plan.policies), job.progress)
        self.update: Update | None = None
        self.custom_metrics: dict[str, Any] = {}
        super().__init__(build_config(job.plan, job.local))

    @classmethod
    def get_default_config(cls) -> PlanConfig:
        return PlanConfig(cls)

    def setup(self, config: PlanConfig) -> None:
        """RLlib's own needs a running Ray even for one process, and builds connectors."""
        plan = self._job.plan
        extend_search_path(plan.search_path)
        if self._spec.resources.gpus and self._job.local and not torch.cuda.is_available():
            raise RunError("torch finds no GPU on this machine. Set --num-gpus 0.")
        self.callbacks = [CheckpointReporter(), *load_callbacks(plan)]
        if config.num_env_runners:
            self.env_runner_group = RayRunners(config)
        else:
            self.env_runner_group = LocalRunners(config, self._spec.resources.runner_count)
        try:
            counters = self.progress.counters
            self.sampler = Sampler(
                self.env_runner_group, self._spec, counters, self._stop_requested
            )
            self.learner_group = config.build_learner_group(rl_module_spec=module_spec(plan))
            self.policy_states = self._start_learners(self._job.policies)
            self.sampler.wait_until_started()
            self._set_up_metrics()
            for callback in self.callbacks:
                callback.on_algorithm_init(algorithm=self, metrics_logger=self.metrics)
        except BaseException:
            self.cleanup()
            raise
        self._clock_origin = time.monotonic() - counters.seconds

    def training_step(self) -> None:
        spec, counters = self._spec, self.progress.counters
        conditions = conditions_at(spec, self.progress.lesson_index, counters.env_steps)
        weights = {name: state.weights for name, state in self.policy_states.items()}
        remaining = (spec.stop.env_steps or math.inf) - counters.env_steps
        schedules = {
            "learning_rate": spec.algorithm.learning_rate.at(counters.env_steps),
            "entropy": spec.algorithm.entropy.at(counters.env_steps),
        }
        stopwatch = Stopwatch()
        with stopwatch.timing("sampling"):
            rollouts = self.sampler.collect(
                Briefing(counters.iterations, weights, conditions),
                env_steps=int(min(spec.algorithm.env_steps_per_update, remaining)),
                deadline=self._clock_origin + (spec.stop.time or math.inf),
            )
        with stopwatch.timing("learning"):
            learned = self._learn(self._fragments(rollouts), schedules)

        stopwatch.add_mean("sampling", [rollout.seconds for rollout in rollouts])
        stopwatch.add_mean("learning", [part.seconds for part in learned])
        self.update = Update(
            env_steps=sum(rollout.env_steps for rollout in rollouts),
            agent_steps=sum(rollout.agent_steps for rollout in rollouts),
            seconds=time.monotonic() - self._clock_origin - counters.seconds,
            has_samples=any(rollout.fragments for rollout in rollouts),
            episodes=episodes_in_order(rollouts, counters.env_steps),
            losses=_mean_losses(learned),
            schedules=schedules,
            conditions=conditions,
            times=stopwatch.take(),
        )
        self._count(self.update)
        self.metrics.aggregate([rollout.metrics for rollout in rollouts], key="env_runners")

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        return []  # The sampler has done so already.

    def _compile_iteration_results(self, *, train_results: Any, eval_results: Any) -> Any:
        self.custom_metrics = users_metrics(train_results)
        env_steps = self.progress.counters.env_steps
        return {**train_results, "num_env_steps_sampled_lifetime": env_steps}

    def _setup_logdir(self) -> None:
        """Tune's would make a folder in `~/ray_results`."""

    def _start_learners(self, states: Mapping[str, PolicyState]) -> dict[str, PolicyState]:
        def start(learner: Any) -> Any:
            learner.load_policy_states(states)
            return learner.policy_states()

        results = [result.get() for result in self.learner_group.foreach_learner(start)]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return dict(results[0])

    def _fragments(self, rollouts: Sequence[Rollout]) -> dict[str, fragment.Fragment]:
        fragments = {}
        for name in self._job.plan.policies:
            parts = [rollout.fragments[name] for rollout in rollouts if name in rollout.fragments]
            if parts and name not in self._job.plan.frozen:
                fragments[name] = fragment.join(parts)
                for key, column in fragments[name].inputs.items():
                    if column.dtype.kind == "f" and not np.isfinite(column).all():
                        raise RunError(
                            f"The environment gave policy {name} NaN or infinity in its {key}, "
                            "so its loss would not be finite. Mend the environment and resume."
                        )
        return fragments

    def _learn(
        self, fragments: dict[str, fragment.Fragment], schedules: dict[str, float]
    ) -> list[Learned]:
        if not fragments:
            return []
        spec, learners = self._spec, self._spec.resources.learner_count
        parts = {name: whole.shard(learners) for name, whole in fragments.items()}
        minibatches = {
            name: min(
                math.ceil(whole.agent_steps / spec.algorithm.minibatch_size),
                *map(unit_count, parts[name]),
            )
            for name, whole in fragments.items()
        }
        shards = [
            Shard(
                fragments={name: parts[name][index] for name in parts},
                minibatches=minibatches,
                seed=derive_seed(
                    spec.seed, "minibatches", self.progress.counters.iterations, index
                ),
                threads=self._learner_threads(),
                **schedules,
            )
            for index in range(learners)
        ]
        try:
            learned: list[Learned] = self.learner_group.update(batches=shards)
        except ray.exceptions.RayError as error:
            if isinstance(getattr(error, "cause", None), RunError):
                raise error.cause from None
            print(error)
            cause = str(error).strip().splitlines()[-1][:200]
            raise RunError(f"A learner died or lost its peers: {cause}") from None
        states = learned[0].states
        assert states is not None
        for name, state in states.items():
            if not all(np.isfinite(array).all() for array in state.weights.values()):
                raise not_finite(f"A weight of policy {name}")
        self.policy_states = states
        return learned

    def _learner_threads(self) -> int:
        """The runners' cores are idle meanwhile, but threads only get in a small network's way."""
        resources, rows = self._spec.resources, self._spec.algorithm.minibatch_size
        size = max(sum(a.size for a in s.weights.values()) for s in self.policy_states.values())
        cores = min(available_cores(), resources.runners, _MOST_THREADS) // resources.learner_count
        return max(1, min(cores, size * rows // _WORK_PER_THREAD))

    def _count(self, update: Update) -> None:
        counters = self.progress.counters
        counters.env_steps += update.env_steps
        counters.agent_steps += update.agent_steps
        counters.iterations += update.env_steps > 0
        counters.seconds += update.seconds
        self.progress.add_times(update.times)
        self.progress.add_episodes(update.episodes)
        if reason := self.progress.advance_lesson():
            assert self.progress.lesson is not None
            self.sampler.notes.append(
                f"Lesson {self.progress.lesson.name} begins at {counters.env_steps:,} env steps, "
                f"as {reason}."
            )


def _mean_losses(learned: Sequence[Learned]) -> dict[str, dict[str, float | None]]:
    losses: dict[str, dict[str, float | None]] = {}
    for name, first in learned[0].statistics.items() if learned else ():
        for key in first:
            known = [v for part in learned if (v := part.statistics[name][key]) is not None]
            losses.setdefault(name, {})[key] = float(np.mean(known)) if known else None
    return losses
