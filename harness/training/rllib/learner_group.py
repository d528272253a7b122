"""The trial's side of learning: RLlib's learner group, and the newest state of every policy."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray

from envs.seeding import derive_seed
from harness.algorithms.registry import METHODS
from harness.data.job import LearnerLostError
from harness.data.messages import Shard
from harness.data.plan import Plan
from harness.errors import RunError
from harness.metrics.counters import Counters
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.spec.machine import available_cores
from harness.store.checkpoints import PolicyState
from harness.training.accumulator import TrainBatch
from harness.training.rllib.config import PlanConfig
from harness.training.rllib.learner import Learned, not_finite
from harness.training.rllib.rl_module import module_spec

_MOST_THREADS = 8
# Weights times rows in a minibatch.
_WORK_PER_THREAD = 10**7
# With less, the other cores are better spent on building Melting Pot's next episodes.
_BRIEF_WORK = 1.5 * 10**8


class Learners:
    def __init__(self, config: PlanConfig, plan: Plan, states: Mapping[str, PolicyState]) -> None:
        self.group = config.build_learner_group(rl_module_spec=module_spec({}))
        self.descriptions: dict[str, PolicyDescription] = {}
        self.states: dict[str, PolicyState] = {}
        self._spec = plan.spec
        # The agent steps that each policy has been given since this start of the run.
        self._given: Counter[str] = Counter()
        for name, description in plan.policies.items():
            self.add(name, description, states.get(name))

    def add(self, name: str, description: PolicyDescription, state: PolicyState | None) -> None:
        start = dataclasses.replace(state or PolicyState({}), pool={})

        def add(learner: Any) -> Any:
            learner.add_policy(name, description, start)
            return learner.policy_states([name])

        results = [result.get() for result in self.group.foreach_learner(add)]
        for result in results:
            if isinstance(result, Exception):
                raise result
        self.descriptions[name], self.states = description, {**self.states, **results[0]}

    def learn(
        self, due: TrainBatch, counters: Counters, stopwatch: Stopwatch
    ) -> dict[str, dict[str, Any]]:
        """Gives each policy's losses, and the values that its schedules had."""
        if not due.fragments:
            return {}
        shards = self._shards(due, counters)
        try:
            learned: list[Learned] = self.group.update(batches=shards)
        except ray.exceptions.RayError as error:
            if isinstance(getattr(error, "cause", None), RunError):
                raise error.cause from None
            print(error)
            cause = str(error).strip().splitlines()[-1][:200]
            raise LearnerLostError(f"A learner died or lost its peers: {cause}") from None
        states = learned[0].states
        assert states is not None
        for name, state in states.items():
            if not all(np.isfinite(array).all() for array in state.weights.values()):
                raise not_finite(f"A weight of policy {name}")
        self.states = {**self.states, **states}
        stopwatch.add_workers("learning", [part.seconds for part in learned])
        return {
            name: {**_mean_statistics(learned, name), "schedules": shards[0].schedules[name]}
            for name in due.fragments
        }

    @property
    def leave_a_core(self) -> bool:
        """Threads that share an operation all wait for one that has lost its core."""
        return self._threads() * self._spec.resources.learner_count < available_cores()

    def _shards(self, due: TrainBatch, counters: Counters) -> list[Shard]:
        spec, count = self._spec, self._spec.resources.learner_count
        parts, minibatches, schedules = {}, {}, {}
        for name, whole in due.fragments.items():
            algorithm = spec.algorithm_for(name)
            method = METHODS[algorithm.name]
            parts[name] = method.deal(whole, count)
            minibatches[name] = method.count_minibatches(
                algorithm, whole, parts[name], self._given[name]
            )
            self._given[name] += whole.agent_steps
            schedules[name] = algorithm.schedules_at(*counters.position_of(name))
        return [
            Shard(
                fragments={name: parts[name][index] for name in parts},
                bystanders=due.bystanders,
                minibatches=minibatches,
                schedules=schedules,
                seed=derive_seed(spec.seed, "minibatches", counters.iterations),
                threads=self._threads(),
            )
            for index in range(count)
        ]

    def _threads(self) -> int:
        """The games' cores are idle meanwhile, but threads only get in a small network's way."""
        spec, resources = self._spec, self._spec.resources
        work = max(
            sum(array.size for array in state.weights.values())
            * spec.algorithm_for(name).minibatch_size
            for name, state in self.states.items()
        )
        wanted = work // _WORK_PER_THREAD
        has_images = any(each.images for each in self.descriptions.values())
        if spec.env.kind == "meltingpot" and work < _BRIEF_WORK and not has_images:
            wanted = min(wanted, len(self.states))
        idle = resources.env_count + 1 if spec.env.kind == "unity" else resources.runners
        if spec.algorithm.max_lag:  # Then the games keep theirs.
            idle = available_cores() - resources.env_count
        cores = min(available_cores(), idle, _MOST_THREADS) // resources.learner_count
        return max(1, min(cores, wanted))


def _mean_statistics(learned: Sequence[Learned], policy: str) -> dict[str, float | None]:
    means = {}
    for key in learned[0].statistics[policy]:
        known = [value for part in learned if (value := part.statistics[policy][key]) is not None]
        means[key] = float(np.mean(known)) if known else None
    return means
