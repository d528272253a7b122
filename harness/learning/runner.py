"""The env runner: plays any `MultiAgentEnv`, with one forward pass per policy per step."""

import dataclasses
import random
import traceback
from time import perf_counter
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.env.env_runner import EnvRunner

from envs.errors import describe_exception
from envs.references import extend_search_path
from envs.seeding import derive_seed
from harness.errors import RunError
from harness.learning.callbacks import EpisodeReporter
from harness.learning.messages import Briefing, Reply, Rollout
from harness.learning.module import module_spec
from harness.learning.plan import Plan
from harness.learning.recorder import Recorder, Track
from harness.learning.simulator import Simulator, SimulatorError
from harness.learning.user_hooks import UserHooks, load_callbacks
from harness.metrics.episodes import EpisodeRecord
from harness.metrics.timers import Stopwatch
from harness.policy.actor import Actor

REPLY_SECONDS = 0.25


class ArrayEnvRunner(EnvRunner):
    def __init__(self, *, config: Any, worker_index: int, **kwargs: Any) -> None:
        super().__init__(config=config, worker_index=worker_index, **kwargs)
        self._plan: Plan = config.plan
        extend_search_path(self._plan.search_path)
        self.module = module_spec(self._plan).build()
        self.weight_version: int | None = None
        self._reporter = EpisodeReporter()
        self._stopwatch = Stopwatch()
        self._recorders: dict[str, Recorder] = {}
        self._simulators: list[Simulator] = []
        self._episodes: list[EpisodeRecord] = []
        self._faults: list[str] = []
        self._env_steps = self._agent_steps = 0

    def start(self, moment: object) -> Reply:
        """`moment` sets this runner apart from its predecessors, so it plays other episodes."""
        plan = self._plan
        seed = derive_seed(plan.spec.seed, plan.attempt, self.worker_index, moment)
        random.seed(seed)
        np.random.seed(seed)
        self._recorders = {
            name: Recorder(Actor(description, self.module[name].network, derive_seed(seed, name)))
            for name, description in plan.policies.items()
        }
        self._hooks = UserHooks(load_callbacks(plan), plan, self)
        self._simulators = [
            Simulator(
                plan,
                (self.worker_index, index),
                derive_seed(seed, index),
                self._recorders,
                self._hooks,
                self._stopwatch,
            )
            for index in range(plan.spec.resources.envs_per_runner)
        ]
        return Reply()

    def sample(self, briefing: Briefing, quota: int) -> Reply:
        """Plays on for a moment, towards a rollout of `quota` env steps."""
        deadline = perf_counter() + REPLY_SECONDS
        torch.set_num_threads(1)
        try:
            self._follow(briefing)
            while self._env_steps < quota and perf_counter() < deadline and not self._faults:
                self._step(self._simulators[: quota - self._env_steps], briefing)
            reply = Reply(rollout=self._take_rollout() if self._env_steps >= quota else None)
        except Exception as error:
            traceback.print_exc()
            known = isinstance(error, RunError)
            reply = Reply(
                failure=str(error) if known else f"Acting raised {describe_exception(error)}."
            )
        faults, self._faults = tuple(self._faults), []
        return dataclasses.replace(reply, faults=faults)

    def report_episode(self, record: EpisodeRecord) -> None:
        self._episodes.append({"env_steps": self._env_steps, **record})

    def get_spaces(self) -> dict[str, Any]:
        return {}  # The plan has them, before any runner starts.

    def assert_healthy(self) -> None:
        assert self._simulators, "The runner has not been started."

    def stop(self) -> None:
        for simulator in self._simulators:
            simulator.close()

    def _follow(self, briefing: Briefing) -> None:
        if briefing.version != self.weight_version:
            for name, recorder in self._recorders.items():
                self.module[name].load_weights(briefing.weights[name])
                recorder.weight_version = briefing.version
            self.weight_version = briefing.version

    def _step(self, simulators: list[Simulator], briefing: Briefing) -> None:
        for simulator in simulators:
            if simulator.episode is None:
                try:
                    simulator.begin_episode(briefing.conditions)
                except SimulatorError as fault:
                    self._faults.append(str(fault))
                return  # Resets are slow, so the reply may be due.
        start = perf_counter()
        actions, outputs = self._decide(simulators)
        self._stopwatch.seconds["acting"] += perf_counter() - start
        for simulator, chosen, extras in zip(simulators, actions, outputs, strict=True):
            try:
                simulator.step(chosen, extras, briefing.conditions)
            except SimulatorError as fault:
                self._faults.append(str(fault))
                continue
            self._env_steps += 1
            self._agent_steps += len(chosen)
            if simulator.episode is not None and simulator.episode.is_over:
                self._end_episode(simulator)

    def _decide(self, simulators: list[Simulator]) -> tuple[list[dict], list[dict]]:
        """For each simulator, by agent: the action, and what RLlib's episode keeps beside it."""
        waiting: dict[str, list[tuple[int, Any, Track, Any, int]]] = {}
        for position, simulator in enumerate(simulators):
            episode = simulator.episode
            assert episode is not None
            for agent, observation in episode.deciding.items():
                tally = episode.tallies[agent]
                tally.agent_steps += 1
                entry = (position, agent, episode.tracks[agent], observation, episode.length)
                waiting.setdefault(tally.policy, []).append(entry)
        actions: list[dict] = [{} for _ in simulators]
        outputs: list[dict] = [{} for _ in simulators]
        for policy, entries in waiting.items():
            positions, agents, tracks, observations, ticks = zip(*entries, strict=True)
            recorder = self._recorders[policy]
            decisions = recorder.decide(tracks, observations, ticks)
            for row, action in enumerate(recorder.actor.codec.decode(decisions.actions)):
                actions[positions[row]][agents[row]] = action
                if self._hooks.watch_episodes:
                    outputs[positions[row]][agents[row]] = {
                        Columns.ACTION_LOGP: decisions.log_probs[row],
                        Columns.ACTION_DIST_INPUTS: decisions.logits[row],
                    }
        return actions, outputs

    def _end_episode(self, simulator: Simulator) -> None:
        episode, simulator.episode = simulator.episode, None
        assert episode is not None
        self._reporter.on_episode_end(episode=episode, env_runner=self, metrics_logger=self.metrics)
        if self._hooks.watch_episodes:
            self._hooks.ended(simulator.index, simulator.env)

    def _take_rollout(self) -> Rollout:
        undecided: dict[str, list[Track]] = {policy: [] for policy in self._recorders}
        for simulator in self._simulators:
            for policy, tracks in simulator.episode.cut().items() if simulator.episode else ():
                undecided[policy] += tracks
        fragments = {
            name: recorder.take(undecided[name]) for name, recorder in self._recorders.items()
        }
        rollout = Rollout(
            self._env_steps,
            self._agent_steps,
            {name: fragment for name, fragment in fragments.items() if fragment is not None},
            self._episodes,
            self._stopwatch.take(),
        )
        self._env_steps, self._agent_steps, self._episodes = 0, 0, []
        self._reporter.on_sample_end(samples=rollout, metrics_logger=self.metrics)
        self._hooks.fire("on_sample_end", samples=rollout)
        return dataclasses.replace(rollout, metrics=self.metrics.reduce())
