"""One iteration of any method, top to bottom: sample, learn, count."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from ray.rllib.algorithms.ppo import PPO

from envs.references import extend_search_path
from envs.unity.statistics import GameStatistics
from harness.data.job import Job, Update
from harness.data.messages import Rollout, SampleRequest
from harness.errors import RunError
from harness.metrics.env_settings import EnvSettings, env_settings_at
from harness.metrics.run_state import RunState
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.spec.patterns import matching
from harness.store.checkpoints import TrainingState
from harness.training.accumulator import BatchAccumulator
from harness.training.async_sampler import AsyncSampler
from harness.training.rllib.callbacks import CheckpointReporter, users_metrics
from harness.training.rllib.config import PlanConfig, build_config
from harness.training.rllib.learner_group import Learners
from harness.training.rllib.runner_group import LocalRunners, RayRunners
from harness.training.rllib.user_callbacks import load_callbacks
from harness.training.sampler import Sampler, episodes_in_order
from harness.training.self_play import SelfPlay


class ArrayAlgorithm(PPO):
    """After each `train()`, `update` says what happened and `snapshot` holds the new state."""

    env_runner_group: RayRunners | LocalRunners

    def __init__(self, job: Job, stop_requested: Callable[[], bool]) -> None:
        self._job = job
        self._spec = job.plan.spec
        self._stop_requested = stop_requested
        self.progress = RunState(self._spec, list(job.plan.policies), job.progress)
        self._accumulator = BatchAccumulator(job.plan, self.progress)
        self._self_play = None
        if self._spec.self_play is not None:
            self._self_play = SelfPlay(self._spec, self.progress, job.policies)
        self._async_sampler: AsyncSampler | None = None
        self.update: Update | None = None
        self.snapshot: TrainingState | None = None
        self.custom_metrics: dict[str, Any] = {}
        super().__init__(build_config(job.plan, job.local))

    @classmethod
    def get_default_config(cls) -> PlanConfig:
        return PlanConfig(cls)

    def setup(self, config: PlanConfig) -> None:
        """RLlib's own needs a running Ray even for one process, and builds connectors."""
        plan, resources = self._job.plan, self._spec.resources
        extend_search_path(plan.search_path)
        if resources.gpus and self._job.local and not torch.cuda.is_available():
            raise RunError("torch finds no GPU on this machine. Set --num-gpus 0.")
        self.callbacks = [CheckpointReporter(), *load_callbacks(plan)]
        if config.num_env_runners:
            self.env_runner_group = RayRunners(config)
        else:
            self.env_runner_group = LocalRunners(
                config, resources.runner_count, self._stop_requested
            )
        try:
            counters = self.progress.counters
            self.sampler = Sampler(
                self.env_runner_group, self._spec, counters, self._stop_requested
            )
            self._learners = Learners(config, plan, self._job.policies)
            self.learner_group = self._learners.group
            if self._self_play:
                self._self_play.take_snapshots(self._learners.states)
            if self._spec.algorithm.max_lag:
                self._async_sampler = AsyncSampler(self.sampler, self._spec, counters)
            self.sampler.wait_until_started()
            self._set_up_metrics()
            for callback in self.callbacks:
                callback.on_algorithm_init(algorithm=self, metrics_logger=self.metrics)
        except BaseException:
            self.cleanup()
            raise
        self.start_clock()

    def connect(self) -> None:
        """Waits for games that run elsewhere. Nobody's time to press Play counts as training."""
        self.sampler.connect(self._make_request)
        patterns = dict.fromkeys(pattern for _, pattern in self._spec.policy_patterns())
        if absent := [p for p in patterns if p != "*" and not matching(p, self.progress.players)]:
            self.sampler.notes.append(
                f"The spec names {', '.join(absent)}, which the game has not shown so far."
            )
        self.take_snapshot()
        self.start_clock()

    def training_step(self) -> None:
        stop, counters = self._spec.stop, self.progress.counters
        env_settings, stopwatch = self._env_settings(), Stopwatch()
        remaining = (stop.env_steps or math.inf) - counters.env_steps
        size, deadline = (
            self._accumulator.env_steps_per_round(),
            self._clock_origin + (stop.time or math.inf),
        )
        with stopwatch.timing("waiting" if self._async_sampler else "sampling"):
            if self._async_sampler:
                rollouts = self._async_sampler.collect(self._make_request, size, deadline)
            else:
                ahead = self._learners.thread_plan.build_ahead
                size = int(min(size, remaining))
                rollouts = self.sampler.collect(self._make_request, size, deadline, ahead)
        env_steps = sum(rollout.env_steps for rollout in rollouts)
        with stopwatch.timing("learning"):
            due = self._accumulator.take_ready(rollouts, is_last=env_steps >= remaining)
            learning = self._learners.learn(due, counters, stopwatch)

        took_turns = isinstance(self.env_runner_group, LocalRunners)
        stopwatch.add_workers("sampling", [rollout.seconds for rollout in rollouts], took_turns)
        if self._async_sampler:
            parts = stopwatch.seconds.items()
            stopwatch.seconds["sampling"] = sum(s for n, s in parts if n.startswith("sampling/"))
        agent_steps, game = Counter[str](), GameStatistics()
        for rollout in rollouts:
            agent_steps.update(rollout.agent_steps)
            game.take_from(rollout.game)
        self.update = Update(
            env_steps=env_steps,
            player_steps=dict(agent_steps),
            seconds=time.monotonic() - self._clock_origin - counters.seconds,
            has_samples=any(rollout.has_samples for rollout in rollouts),
            episodes=episodes_in_order(rollouts, counters.env_steps),
            learning=learning,
            game=game.values(),
            pipeline=self._async_sampler.statistics if self._async_sampler else {},
            env_settings=env_settings,
            times=stopwatch.take(),
        )
        self._count(self.update, rollouts)
        self.metrics.aggregate([rollout.metrics for rollout in rollouts], key="env_runners")

    def take_snapshot(self) -> None:
        """There is none until a game has shown a behaviour to train."""
        if states := self._learners.states:
            if self._self_play:
                pools = self._self_play.pools
                states = {
                    n: dataclasses.replace(s, pool=pools.get(n, {})) for n, s in states.items()
                }
            described = self._learners.descriptions.items()
            descriptions = {name: each.model_dump(mode="json") for name, each in described}
            progress = self.progress
            self.snapshot = TrainingState(
                states, progress.to_data(), progress.scores(), descriptions
            )

    def start_clock(self) -> None:
        """The time since the last update does not count as training."""
        self._clock_origin = time.monotonic() - self.progress.counters.seconds

    def cleanup(self) -> None:
        if self._async_sampler:
            self._async_sampler.close()
        super().cleanup()

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        return []  # The sampler has done so already.

    def _compile_iteration_results(self, *, train_results: Any, eval_results: Any) -> Any:
        self.custom_metrics = users_metrics(train_results)
        env_steps = self.progress.counters.env_steps
        return {**train_results, "num_env_steps_sampled_lifetime": env_steps}

    def _setup_logdir(self) -> None:
        """Tune's would make a folder in `~/ray_results`."""

    def _env_settings(self) -> EnvSettings:
        return env_settings_at(self._spec, self.progress.lesson_indices, self.progress.counters)

    def _make_request(self, missing_policies: Mapping[str, PolicyDescription]) -> SampleRequest:
        learners, runners = self._learners, self._spec.resources.runner_count
        for name in [name for name in missing_policies if name not in learners.states]:
            self._adopt(name, missing_policies[name])
        known = self._job.plan.policies
        return SampleRequest(
            version=self.progress.counters.iterations,
            weights={name: state.weights for name, state in learners.states.items()},
            env_settings=self._env_settings(),
            descriptions={n: each for n, each in learners.descriptions.items() if n not in known},
            agent_quotas={n: -(-lack // runners) for n, lack in self._accumulator.quotas().items()},
            exploration={name: self._exploration(name) for name in learners.states},
            opponent_pool=self._self_play.opponent_pool() if self._self_play else None,
        )

    def _exploration(self, policy: str) -> float:
        counters, algorithm = self.progress.counters, self._spec.algorithm_for(policy)
        now = algorithm.schedules_at(*counters.position_of(policy))
        return 0.0 if self._job.plan.is_frozen(policy) else now.get("exploration", 0.0)

    def _adopt(self, name: str, description: PolicyDescription) -> None:
        if clash := [other for other in self.progress.players if other.lower() == name.lower()]:
            raise RunError(
                f"The names {clash[0]} and {name} are too alike for two players. Rename one, or "
                "map the behaviour to another name in policies.sharing."
            )
        state = None
        if self._job.inherit is not None:
            state, origin = self._job.inherit(name, description)
            self.sampler.notes.append(origin)
        self._learners.add({name: description}, {name: state} if state else {})
        self.progress.policies.append(name)
        if self._self_play:
            self._self_play.take_snapshots(self._learners.states)

    def _count(self, update: Update, rollouts: Sequence[Rollout]) -> None:
        progress, counters = self.progress, self.progress.counters
        learning = [name for name in progress.policies if not progress.budget_exhausted(name)]
        counters.env_steps += update.env_steps
        counters.agent_steps += update.agent_steps
        for name in [name for name in progress.policies if name in update.player_steps]:
            count = update.player_steps[name]
            counters.policy_agent_steps[name] = counters.policy_agent_steps.get(name, 0) + count
        counters.iterations += update.env_steps > 0
        counters.seconds += update.seconds
        progress.add_times(update.times)
        progress.add_episodes(update.episodes)
        self.sampler.notes.extend(progress.advance_lessons())
        if self._self_play:
            self._self_play.take_snapshots(self._learners.states)
            self.sampler.notes.extend(self._self_play.count(rollouts, self._job.plan.is_frozen))
        for name in filter(progress.budget_exhausted, learning if progress.stop() is None else ()):
            self.sampler.notes.append(f"{name} has had its budget, and plays on without learning.")
