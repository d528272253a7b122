"""The env runner: plays any game, with one forward pass per policy per step."""

import dataclasses
import math
import random
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import ray
import torch
from ray.rllib.env.env_runner import EnvRunner

from envs.errors import describe_exception
from envs.references import extend_search_path
from envs.seeding import derive_seed
from harness.data.messages import REPLY_SECONDS, Reply, Rollout, SampleRequest
from harness.data.plan import Plan
from harness.errors import HarnessError, StopRequestedError
from harness.metrics.records import EpisodeRecord
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.episode import Episode
from harness.rollout.inference import PolicyGroup, compute_actions, policy_groups
from harness.rollout.matchmaking import Matchmaker
from harness.training.rllib.callbacks import EpisodeReporter
from harness.training.rllib.rl_module import module_spec, policy_spec
from harness.training.rllib.user_callbacks import UserHooks, load_callbacks


class ArrayEnvRunner(EnvRunner):
    def __init__(self, *, config: Any, worker_index: int, **kwargs: Any) -> None:
        super().__init__(config=config, worker_index=worker_index, **kwargs)
        self._plan: Plan = config.plan
        extend_search_path(self._plan.search_path)
        self.module = module_spec(self._plan.policies).build()
        self.weight_version: int | None = None
        # Only a runner in the trial's own process can hear of a stop while it waits for its game.
        self.stop_requested: Callable[[], bool] = lambda: False
        self._reporter = EpisodeReporter()
        self._actors: dict[str, Actor] = {}
        self._policy_groups: list[PolicyGroup] = []
        self._adapters: list[EnvAdapter] = []
        self._episodes: list[EpisodeRecord] = []
        self._resets: int | None = None
        self._env_steps = 0
        self._agent_steps: Counter[str] = Counter()

    def start(self, moment: object) -> Reply:
        """`moment` sets this runner apart from its predecessors, so it plays other episodes."""
        plan = self._plan
        self._seed = derive_seed(plan.spec.seed, plan.attempt, self.worker_index, moment)
        random.seed(self._seed)
        np.random.seed(self._seed)
        self._matchmaker = Matchmaker(plan, self._seed)
        hooks = UserHooks(load_callbacks(plan), plan, self)
        self._context = RunnerContext(
            plan, self.worker_index, hooks, self.stop_requested, self._matchmaker
        )
        for name, description in plan.policies.items():
            self._add_policy(name, description)
        kind = kind_of(plan.spec.env)
        self._adapters = [
            kind.make_adapter(self._context, index, derive_seed(self._seed, index))
            for index in range(plan.spec.resources.envs_per_runner)
        ]

        def work() -> Reply:
            for adapter in self._adapters:
                adapter.open()
            return Reply(node=ray.get_runtime_context().get_node_id() if plan.on_cluster else None)

        return self._reply(work)

    def connect(self, request: SampleRequest) -> Reply:
        """Works towards having every game at its first decisions."""

        def work() -> Reply:
            self._follow(request)
            is_done = self._prepare(request)
            self._context.stopwatch.take()  # This is start-up, not training time.
            return Reply(is_done)

        return self._reply(work)

    def sample(self, request: SampleRequest, quota: int) -> Reply:
        """Plays on for a moment, towards a rollout of `quota` env steps."""

        def is_full() -> bool:
            quotas = request.agent_quotas.items()
            return self._env_steps >= quota or any(self._agent_steps[p] >= n for p, n in quotas)

        def work() -> Reply:
            start, context = perf_counter(), self._context
            torch.set_num_threads(1)
            with context.stopwatch.timing("transfer"):
                self._follow(request)
            deadline = perf_counter() + REPLY_SECONDS
            with context.stopwatch.timing_the_rest("recording"):
                while (
                    not (is_full() or context.faults or context.missing_policies)
                    and perf_counter() < deadline
                ):
                    if self._prepare(request):
                        self._step(self._adapters[: quota - self._env_steps], request)
            if not is_full():
                return Reply(seconds=perf_counter() - start)
            with context.stopwatch.timing("transfer"):
                rollout = self._take_rollout()
            rollout.seconds.update(context.stopwatch.take())
            return Reply(True, rollout, seconds=perf_counter() - start)

        return self._reply(work)

    def build_ahead(self) -> float:
        """Prepares one reset while others finish and the learner learns. Gives its seconds."""
        start = perf_counter()

        def age(adapter: EnvAdapter) -> float:
            return min((episode.length for episode in adapter.episodes), default=math.inf)

        for adapter in sorted(self._adapters, key=age, reverse=True):
            if adapter.build_ahead():
                break
        return perf_counter() - start

    def report_episode(self, record: EpisodeRecord) -> None:
        self._episodes.append({"env_steps": self._env_steps, **record})

    def get_spaces(self) -> dict[str, Any]:
        return {}  # Each policy's description has them.

    def assert_healthy(self) -> None:
        assert self._adapters, "The runner has not been started."

    def stop(self) -> None:
        for adapter in self._adapters:
            adapter.hang_up()
        for adapter in self._adapters:
            adapter.close()

    def _reply(self, work: Callable[[], Reply]) -> Reply:
        try:
            reply = work()
        except StopRequestedError:
            raise
        except Exception as error:
            traceback.print_exc()
            known = isinstance(error, HarnessError)
            reply = Reply(
                failure=str(error) if known else f"Acting raised {describe_exception(error)}."
            )
        context = self._context
        reply = dataclasses.replace(
            reply,
            faults=tuple(context.faults),
            notes=tuple(context.notes),
            missing_policies=dict(context.missing_policies),
        )
        context.faults.clear()
        context.notes.clear()
        context.missing_policies.clear()
        return reply

    def _add_policy(self, name: str, description: PolicyDescription) -> None:
        actor = Actor(description, self.module[name].network, derive_seed(self._seed, name))
        self._actors[name] = actor
        self._matchmaker.add_learner(name, actor)
        self._policy_groups = policy_groups(self._matchmaker.learners.values())

    def _follow(self, request: SampleRequest) -> None:
        for name in request.descriptions.keys() - self._actors.keys():
            self.module.add_module(name, policy_spec(request.descriptions[name]).build())
            self._add_policy(name, request.descriptions[name])
            self.weight_version = None
        if request.version != self.weight_version:
            for name, buffer in self._matchmaker.learners.items():
                self.module[name].load_weights(request.weights[name])
                buffer.weight_version = request.version
                self._actors[name].exploration = request.exploration.get(name, 0.0)
            self.weight_version = request.version
        self._matchmaker.follow(request.opponent_pool)
        if self._resets not in (None, request.env_settings.resets):
            for adapter in self._adapters:
                adapter.abandon_episodes()
        self._resets = request.env_settings.resets

    def _prepare(self, request: SampleRequest) -> bool:
        """True if all were ready. If not, it prepares only one, as a reply may then be due."""
        for adapter in self._adapters:
            if not adapter.is_ready:
                self._report(adapter.prepare(request.env_settings))
                return False
        return True

    def _step(self, adapters: list[EnvAdapter], request: SampleRequest) -> None:
        start = perf_counter()
        decisions = compute_actions(
            adapters, self._context.hooks.watch_episodes, self._policy_groups
        )
        self._context.stopwatch.seconds["acting"] += perf_counter() - start
        for adapter in adapters:
            adapter.send(request.env_settings)
        for adapter, counts in zip(adapters, decisions, strict=True):
            if (ended := adapter.receive(request.env_settings)) is not None:
                self._env_steps += 1
                for player, count in counts.items():
                    self._agent_steps[player] += count
                    adapter.steps_in_matchup += count * (player in self._actors)
                self._report(ended)

    def _report(self, ended: list[Episode]) -> None:
        for episode in ended:
            self._reporter.on_episode_end(
                episode=episode, env_runner=self, metrics_logger=self.metrics
            )

    def _take_rollout(self) -> Rollout:
        context, matchmaker = self._context, self._matchmaker
        episodes = [each for adapter in self._adapters for each in adapter.episodes]
        undecided: dict[RolloutBuffer, list[AgentTrajectory]] = defaultdict(list)
        for trajectory in (trajectory for episode in episodes for trajectory in episode.cut()):
            undecided[trajectory.buffer].append(trajectory)
        fragments, critic_only, others = {}, defaultdict(list), []
        for policy, buffer in matchmaker.learners.items():
            if fragment := buffer.take(undecided[buffer]):
                fragments[policy] = fragment
        for (policy, _), buffer in matchmaker.guests.items():
            if fragment := buffer.take(undecided[buffer]):
                others.append(fragment)
                if self._plan.spec.algorithm_for(policy).needs.team_batches:
                    critic_only[policy].append(fragment)
        matchmaker.forget_old_snapshots(
            t.buffer for each in episodes for t in each.trajectories.values()
        )
        rollout = Rollout(
            self._env_steps,
            dict(self._agent_steps),
            fragments,
            self._episodes,
            critic_only=dict(critic_only),
            teams={team: tuple(policies) for team, policies in matchmaker.teams.items()},
            has_samples=any(each.agent_steps for each in [*fragments.values(), *others]),
        )
        rollout.game.take_from(context.game)
        self._env_steps, self._agent_steps, self._episodes = 0, Counter(), []
        self._reporter.on_sample_end(samples=rollout, metrics_logger=self.metrics)
        context.hooks.fire("on_sample_end", samples=rollout)
        return dataclasses.replace(rollout, metrics=self.metrics.reduce())
