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
from harness.data.job import StopRequestedError
from harness.data.messages import Briefing, Reply, Rollout
from harness.data.plan import Plan
from harness.errors import HarnessError
from harness.metrics.episodes import EpisodeRecord
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.base import Bench, Simulator
from harness.rollout.adapters.multi_agent_env import EnvSimulator
from harness.rollout.adapters.unity.adapter import UnitySimulator
from harness.rollout.buffer import Recorder, Track
from harness.rollout.episode import Episode
from harness.rollout.inference import Company, companies_of, decide
from harness.rollout.matchmaking import Seating
from harness.training.rllib.callbacks import EpisodeReporter
from harness.training.rllib.rl_module import module_spec, policy_spec
from harness.training.rllib.user_callbacks import UserHooks, load_callbacks

REPLY_SECONDS = 0.25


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
        self._companies: list[Company] = []
        self._simulators: list[Simulator] = []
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
        self._seating = Seating(plan, self._seed)
        hooks = UserHooks(load_callbacks(plan), plan, self)
        self._bench = Bench(plan, self.worker_index, hooks, self.stop_requested, self._seating)
        for name, description in plan.policies.items():
            self._add_recorder(name, description)
        kind = UnitySimulator if plan.discovers_policies else EnvSimulator
        self._simulators = [
            kind(self._bench, index, derive_seed(self._seed, index))
            for index in range(plan.spec.resources.envs_per_runner)
        ]

        def work() -> Reply:
            for simulator in self._simulators:
                simulator.open()
            return Reply(node=ray.get_runtime_context().get_node_id() if plan.on_cluster else None)

        return self._reply(work)

    def connect(self, briefing: Briefing) -> Reply:
        """Works towards having every game at its first decisions."""

        def work() -> Reply:
            self._follow(briefing)
            is_done = self._prepare(briefing)
            self._bench.stopwatch.take()  # This is start-up, not training time.
            return Reply(is_done)

        return self._reply(work)

    def sample(self, briefing: Briefing, quota: int) -> Reply:
        """Plays on for a moment, towards a rollout of `quota` env steps."""

        def is_full() -> bool:
            quotas = briefing.agent_quotas.items()
            return self._env_steps >= quota or any(self._agent_steps[p] >= n for p, n in quotas)

        def work() -> Reply:
            start, bench = perf_counter(), self._bench
            torch.set_num_threads(1)
            with bench.stopwatch.timing("transfer"):
                self._follow(briefing)
            deadline = perf_counter() + REPLY_SECONDS
            with bench.stopwatch.timing_the_rest("recording"):
                while not (is_full() or bench.faults or bench.wanted) and perf_counter() < deadline:
                    if self._prepare(briefing):
                        self._step(self._simulators[: quota - self._env_steps], briefing)
            if not is_full():
                return Reply(seconds=perf_counter() - start)
            with bench.stopwatch.timing("transfer"):
                rollout = self._take_rollout()
            rollout.seconds.update(bench.stopwatch.take())
            return Reply(True, rollout, seconds=perf_counter() - start)

        return self._reply(work)

    def build_ahead(self) -> float:
        """Prepares one reset while others finish and the learner learns. Gives its seconds."""
        start = perf_counter()

        def age(simulator: Simulator) -> float:
            return min((episode.length for episode in simulator.episodes), default=math.inf)

        for simulator in sorted(self._simulators, key=age, reverse=True):
            if simulator.build_ahead():
                break
        return perf_counter() - start

    def report_episode(self, record: EpisodeRecord) -> None:
        self._episodes.append({"env_steps": self._env_steps, **record})

    def get_spaces(self) -> dict[str, Any]:
        return {}  # Each policy's description has them.

    def assert_healthy(self) -> None:
        assert self._simulators, "The runner has not been started."

    def stop(self) -> None:
        for simulator in self._simulators:
            simulator.hang_up()
        for simulator in self._simulators:
            simulator.close()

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
        bench = self._bench
        reply = dataclasses.replace(
            reply, faults=tuple(bench.faults), notes=tuple(bench.notes), wanted=dict(bench.wanted)
        )
        bench.faults.clear()
        bench.notes.clear()
        bench.wanted.clear()
        return reply

    def _add_recorder(self, name: str, description: PolicyDescription) -> None:
        actor = Actor(description, self.module[name].network, derive_seed(self._seed, name))
        self._actors[name] = actor
        self._seating.add_learner(name, actor)
        self._companies = companies_of(self._seating.learners.values())

    def _follow(self, briefing: Briefing) -> None:
        for name in briefing.descriptions.keys() - self._actors.keys():
            self.module.add_module(name, policy_spec(briefing.descriptions[name]).build())
            self._add_recorder(name, briefing.descriptions[name])
            self.weight_version = None
        if briefing.version != self.weight_version:
            for name, recorder in self._seating.learners.items():
                self.module[name].load_weights(briefing.weights[name])
                recorder.weight_version = briefing.version
                self._actors[name].exploration = briefing.exploration.get(name, 0.0)
            self.weight_version = briefing.version
        self._seating.follow(briefing.rivals)
        if self._resets not in (None, briefing.conditions.resets):
            for simulator in self._simulators:
                simulator.abandon_episodes()
        self._resets = briefing.conditions.resets

    def _prepare(self, briefing: Briefing) -> bool:
        """True if all were ready. If not, it prepares only one, as a reply may then be due."""
        for simulator in self._simulators:
            if not simulator.is_ready:
                self._report(simulator.prepare(briefing.conditions))
                return False
        return True

    def _step(self, simulators: list[Simulator], briefing: Briefing) -> None:
        start = perf_counter()
        decisions = decide(simulators, self._bench.hooks.watch_episodes, self._companies)
        self._bench.stopwatch.seconds["acting"] += perf_counter() - start
        for simulator in simulators:
            simulator.send(briefing.conditions)
        for simulator, counts in zip(simulators, decisions, strict=True):
            if (ended := simulator.receive(briefing.conditions)) is not None:
                self._env_steps += 1
                for player, count in counts.items():
                    self._agent_steps[player] += count
                    simulator.steps_in_matchup += count * (player in self._actors)
                self._report(ended)

    def _report(self, ended: list[Episode]) -> None:
        for episode in ended:
            self._reporter.on_episode_end(
                episode=episode, env_runner=self, metrics_logger=self.metrics
            )

    def _take_rollout(self) -> Rollout:
        bench, seating = self._bench, self._seating
        episodes = [each for simulator in self._simulators for each in simulator.episodes]
        undecided: dict[Recorder, list[Track]] = defaultdict(list)
        for track in (track for episode in episodes for track in episode.cut()):
            undecided[track.recorder].append(track)
        fragments, bystanders, others = {}, defaultdict(list), []
        for policy, recorder in seating.learners.items():
            if fragment := recorder.take(undecided[recorder]):
                fragments[policy] = fragment
        for (policy, _), recorder in seating.guests.items():
            if fragment := recorder.take(undecided[recorder]):
                others.append(fragment)
                if self._plan.spec.algorithm_for(policy).name == "mappo":
                    bystanders[policy].append(fragment)
        seating.forget_old_snapshots(t.recorder for each in episodes for t in each.tracks.values())
        rollout = Rollout(
            self._env_steps,
            dict(self._agent_steps),
            fragments,
            self._episodes,
            bystanders=dict(bystanders),
            teams={team: tuple(policies) for team, policies in seating.teams.items()},
            has_samples=any(each.agent_steps for each in [*fragments.values(), *others]),
        )
        rollout.game.take_from(bench.game)
        self._env_steps, self._agent_steps, self._episodes = 0, Counter(), []
        self._reporter.on_sample_end(samples=rollout, metrics_logger=self.metrics)
        bench.hooks.fire("on_sample_end", samples=rollout)
        return dataclasses.replace(rollout, metrics=self.metrics.reduce())
