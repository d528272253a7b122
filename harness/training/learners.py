"""Splits each update among the learners, and keeps the newest state of every policy."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from envs.seeding import derive_seed
from harness.algorithms.registry import algorithm_class, policies_by_instance
from harness.data.experience import Experience, ReplayRows
from harness.data.learning import LearnerReply, LearnerRequest
from harness.data.plan import Plan
from harness.data.trajectories import TrainBatch
from harness.metrics.counters import Counters
from harness.metrics.records import LearningStatistics
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.store.checkpoints import PolicyState
from harness.training.gradients import not_finite
from harness.training.threads import plan_threads


class LearnerPool(Protocol):
    """The learners, which all hold the same weights."""

    def add_policies(
        self, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
    ) -> dict[str, PolicyState]:
        """Create these policies on every learner, and return their whole first states."""

    def restore_replay(self, replay: Mapping[str, ReplayRows]) -> list[str]:
        """Fill the replay buffers that have rows here, and return the keys of those."""

    def update(self, requests: Sequence[LearnerRequest]) -> list[LearnerReply]:
        """Give each learner its request, and return their replies in the same order."""


class Learners:
    """Sends batches to the learners. `descriptions` and `states` hold their policies, by name."""

    def __init__(self, pool: LearnerPool, plan: Plan, states: Mapping[str, PolicyState]) -> None:
        self._pool = pool
        self.descriptions: dict[str, PolicyDescription] = {}
        self.states: dict[str, PolicyState] = {}
        self._plan = plan
        self._spec = plan.spec
        # The agent steps that each instance of an algorithm has been given. Warming up counts them.
        self._agent_steps: Counter[tuple[str, ...]] = Counter()
        # The keys of the replay buffers that hold anything, and their rows since `take_replay`.
        self._buffers: set[str] = set()
        self._replay: dict[str, ReplayRows] = {}
        self.add(plan.policies, states)

    def save(self) -> dict[str, Any]:
        """Return what `restore` needs in `Experience.in_play`."""
        return {"given": dict(self._agent_steps), "buffers": sorted(self._buffers)}

    def restore(self, experience: Experience) -> bool:
        """Refill the replay buffers, and return whether all were. If not, they warm up again."""
        saved = experience.in_play
        if experience.replay:
            self._buffers = set(self._pool.restore_replay(experience.replay))
        is_whole = self._buffers == set(saved.get("buffers", ()))
        if is_whole:
            self._agent_steps.update(saved.get("given", {}))
        return is_whole

    def take_replay(self) -> dict[str, ReplayRows]:
        """Return the rows that the last update has added to the replay buffers, only once."""
        replay, self._replay = self._replay, {}
        return replay

    def add(
        self, descriptions: Mapping[str, PolicyDescription], states: Mapping[str, PolicyState]
    ) -> None:
        """Create these policies on every learner. One that `states` lacks starts afresh."""
        starts = {
            name: dataclasses.replace(states.get(name) or PolicyState({}), pool={})
            for name in descriptions
        }
        created = self._pool.add_policies(descriptions, starts)
        self.descriptions |= descriptions
        self.states = {**self.states, **{name: created[name] for name in descriptions}}
        # How the cores are used during an update of the present policies.
        self.thread_plan = plan_threads(self._plan, self.descriptions, self.states)

    def learn(
        self, batch: TrainBatch, counters: Counters, stopwatch: Stopwatch
    ) -> dict[str, LearningStatistics]:
        """Update the policies that have fragments in `batch`, and return their statistics."""
        if not batch.fragments:
            return {}
        requests = self._make_requests(batch, counters)
        replies = self._pool.update(requests)
        for name, state in replies[0].states.items():
            if not all(np.isfinite(array).all() for array in state.weights.values()):
                raise not_finite(f"A weight of policy {name}")
        self.states = {**self.states, **replies[0].states}
        self._replay = {key: rows for reply in replies for key, rows in reply.replay.items()}
        self._buffers.update(self._replay)
        stopwatch.add_workers("learning", [reply.seconds for reply in replies])
        return {
            name: {**_mean_statistics(replies, name), "schedules": requests[0].schedules[name]}
            for name in batch.fragments
        }

    def _make_requests(self, batch: TrainBatch, counters: Counters) -> list[LearnerRequest]:
        """Return each learner's part of the update, split as the algorithms ask."""
        spec = self._spec
        count = spec.resources.learner_count
        everyone = batch.by_policy() if spec.aligns_all_agents else None
        shards = [TrainBatch({}, batch.critic_only, everyone) for _ in range(count)]
        minibatches = {}
        for policies in policies_by_instance(spec, self.descriptions):
            own = batch.select(policies)
            if not own.fragments:
                continue
            settings = spec.algorithm_for(policies[0])
            algorithm = algorithm_class(settings)
            parts = algorithm.shard(settings, own, count)
            before = self._agent_steps[policies]
            minibatches[policies] = algorithm.count_minibatches(settings, own, parts, before)
            self._agent_steps[policies] += own.agent_steps
            for shard, part in zip(shards, parts, strict=True):
                shard.fragments.update(part.fragments)
        schedules = {
            name: spec.algorithm_for(name).schedules_at(*counters.position_of(name))
            for name in batch.fragments
        }
        seed = derive_seed(spec.seed, "minibatches", counters.iterations)
        threads = self.thread_plan.threads
        sizes = {name: fragment.agent_steps for name, fragment in batch.fragments.items()}
        return [
            LearnerRequest(shard, minibatches, schedules, sizes, seed, threads) for shard in shards
        ]


def _mean_statistics(replies: Sequence[LearnerReply], policy: str) -> dict[str, float | None]:
    """Return each of the policy's statistics, averaged over the learners that have a value."""
    means = {}
    reported = [reply.statistics[policy] for reply in replies]
    for key in dict.fromkeys(key for each in reported for key in each):
        known = [value for each in reported if (value := each.get(key)) is not None]
        means[key] = float(np.mean(known)) if known else None
    return means
