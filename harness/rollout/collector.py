"""The sampling loop of one runner: it plays any game, with one forward pass per policy per step."""

import dataclasses
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch

from envs.seeding import derive_seed
from harness.data.messages import REPLY_SECONDS, Reply, Rollout, SampleRequest
from harness.data.plan import Plan
from harness.data.trajectories import Fragment
from harness.errors import StopRequestedError
from harness.metrics.records import EpisodeRecord
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork, load_arrays
from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.episode import Episode
from harness.rollout.episode_record import episode_record
from harness.rollout.failures import report_failure
from harness.rollout.inference import PolicyGroup, compute_actions, policy_groups
from harness.rollout.listener import EpisodeListener
from harness.rollout.matchmaking import Matchmaker

# Returns the network in which the collector keeps the named policy's weights. Called once for each.
NetworkSource = Callable[[str, PolicyDescription], PolicyNetwork]


def seed_runner(plan: Plan, runner_index: int, restart_key: object) -> int:
    """Return a runner's seed, and seed the global generators that users' games may draw from.

    `restart_key` goes into the seed, so that a lost runner's replacement plays other episodes.
    """
    seed = derive_seed(plan.spec.seed, plan.attempt, runner_index, restart_key)
    random.seed(seed)
    np.random.seed(seed)
    return seed


class Collector:
    """Plays one runner's games with the trainer's weights, and cuts the play into rollouts.

    Call `open`, then `connect` and `sample` until their replies are done, and at last `close`. Each
    call returns within moments, so that a stop or a hang is noticed. An exception becomes the
    reply's `failure`, except for `StopRequestedError`.
    """

    def __init__(
        self,
        plan: Plan,
        runner_index: int,
        seed: int,
        network_for: NetworkSource,
        listener: EpisodeListener,
        stop_requested: Callable[[], bool] = lambda: False,
    ) -> None:
        # The `SampleRequest.version` of the weights that act.
        self.weight_version: int | None = None
        self._plan = plan
        self._seed = seed
        self._network_for = network_for
        self._matchmaker = Matchmaker(plan, seed)
        self._context = RunnerContext(
            plan, runner_index, listener, stop_requested, self._matchmaker
        )
        self._actors: dict[str, Actor] = {}
        self._policy_groups: list[PolicyGroup] = []
        self._resets: int | None = None
        # Of the rollout in progress.
        self._episode_records: list[EpisodeRecord] = []
        self._env_steps = 0
        self._agent_steps: Counter[str] = Counter()
        for name, description in plan.policies.items():
            self._add_policy(name, description)
        kind = kind_of(plan.spec.env)
        self.adapters = [
            kind.make_adapter(self._context, index, derive_seed(seed, index))
            for index in range(plan.spec.resources.envs_per_runner)
        ]

    def open(self) -> Reply:
        """Start the games that are slow to start, without waiting for them."""

        def work() -> Reply:
            for adapter in self.adapters:
                adapter.open()
            return Reply()

        return self._reply(work)

    def connect(self, request: SampleRequest) -> Reply:
        """Bring one more game to its first decisions. The reply is done once all are there."""

        def work() -> Reply:
            self._apply(request)
            is_done = self._prepare(request)
            self._context.stopwatch.take()  # This is start-up, not training time.
            return Reply(is_done)

        return self._reply(work)

    def sample(self, request: SampleRequest, quota: int) -> Reply:
        """Play on for a moment. The reply has the rollout once that holds `quota` env steps."""

        def is_full() -> bool:
            quotas = request.agent_quotas.items()
            return self._env_steps >= quota or any(self._agent_steps[p] >= n for p, n in quotas)

        def work() -> Reply:
            start = perf_counter()
            context = self._context
            torch.set_num_threads(1)
            with context.stopwatch.timing("transfer"):
                self._apply(request)
            deadline = perf_counter() + REPLY_SECONDS
            with context.stopwatch.timing_the_rest("recording"):
                while (
                    not (is_full() or context.faults or context.missing_policies)
                    and perf_counter() < deadline
                ):
                    if self._prepare(request):
                        self._step(self.adapters[: quota - self._env_steps], request)
            if not is_full():
                return Reply(seconds=perf_counter() - start)
            with context.stopwatch.timing("transfer"):
                rollout = self._take_rollout()
            rollout.seconds.update(context.stopwatch.take())
            return Reply(True, rollout, seconds=perf_counter() - start)

        return self._reply(work)

    def build_ahead(self) -> float:
        """Prepare the next reset of the oldest game that allows it, and return the seconds taken.

        This is for the time in which other runners finish and the learner learns.
        """
        start = perf_counter()

        def age(adapter: EnvAdapter) -> float:
            return min((episode.length for episode in adapter.episodes), default=math.inf)

        for adapter in sorted(self.adapters, key=age, reverse=True):
            if adapter.build_ahead():
                break
        return perf_counter() - start

    def close(self) -> None:
        """End all games. All are asked first, so that they shut down side by side."""
        for adapter in self.adapters:
            adapter.hang_up()
        for adapter in self.adapters:
            adapter.close()

    def _reply(self, work: Callable[[], Reply]) -> Reply:
        """Return the reply of `work`, or its failure, with what the adapters have to report."""
        try:
            reply = work()
        except StopRequestedError:
            raise
        except Exception as error:
            reply = Reply(failure=report_failure(error, "Acting"))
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
        """Make the actor and the buffer of a policy that learns."""
        network = self._network_for(name, description)
        self._actors[name] = Actor(description, network, derive_seed(self._seed, name))
        self._matchmaker.add_learner(name, self._actors[name])
        self._policy_groups = policy_groups(self._matchmaker.learners.values())

    def _apply(self, request: SampleRequest) -> None:
        """Take over the request's new policies, weights, opponents and demand for a reset."""
        for name in request.descriptions.keys() - self._actors.keys():
            self._add_policy(name, request.descriptions[name])
            self.weight_version = None
        if request.version != self.weight_version:
            for name, buffer in self._matchmaker.learners.items():
                load_arrays(self._actors[name].network, request.weights[name])
                buffer.weight_version = request.version
                self._actors[name].exploration = request.exploration.get(name, 0.0)
            self.weight_version = request.version
        self._matchmaker.opponent_pool = request.opponent_pool
        if self._resets not in (None, request.env_settings.resets):
            for adapter in self.adapters:
                adapter.abandon_episodes()
        self._resets = request.env_settings.resets

    def _prepare(self, request: SampleRequest) -> bool:
        """Return whether all games were ready. If not, prepare only one, as a reply may be due."""
        for adapter in self.adapters:
            if not adapter.is_ready:
                self._record_episodes(adapter.prepare(request.env_settings))
                return False
        return True

    def _step(self, adapters: list[EnvAdapter], request: SampleRequest) -> None:
        """Take one env step in each of these games."""
        start = perf_counter()
        decision_counts = compute_actions(
            [adapter.episodes for adapter in adapters],
            self._context.listener.watches_episodes,
            self._policy_groups,
        )
        self._context.stopwatch.seconds["acting"] += perf_counter() - start
        for adapter in adapters:
            adapter.send(request.env_settings)
        for adapter, counts in zip(adapters, decision_counts, strict=True):
            if (ended := adapter.receive(request.env_settings)) is not None:
                self._env_steps += 1
                for player, count in counts.items():
                    self._agent_steps[player] += count
                    if player in self._actors:
                        adapter.steps_in_matchup += count
                self._record_episodes(ended)

    def _record_episodes(self, ended: list[Episode]) -> None:
        for episode in ended:
            if episode.agent_stats:
                self._episode_records.append(
                    {"env_steps": self._env_steps, **episode_record(episode)}
                )

    def _take_rollout(self) -> Rollout:
        """Cut every episode in progress, and return all that was played since the last rollout."""
        matchmaker = self._matchmaker
        episodes = [episode for adapter in self.adapters for episode in adapter.episodes]
        undecided: dict[RolloutBuffer, list[AgentTrajectory]] = defaultdict(list)
        for episode in episodes:
            for trajectory in episode.cut():
                undecided[trajectory.buffer].append(trajectory)
        fragments: dict[str, Fragment] = {}
        for policy, buffer in matchmaker.learners.items():
            if fragment := buffer.take(undecided[buffer]):
                fragments[policy] = fragment
        has_samples = any(fragment.agent_steps for fragment in fragments.values())
        critic_only: dict[str, list[Fragment]] = {}
        for (policy, _), buffer in matchmaker.guests.items():
            if fragment := buffer.take(undecided[buffer]):
                has_samples = has_samples or fragment.agent_steps > 0
                if self._plan.spec.algorithm_for(policy).needs.team_batches:
                    critic_only.setdefault(policy, []).append(fragment)
        matchmaker.forget_old_snapshots(
            trajectory.buffer
            for episode in episodes
            for trajectory in episode.trajectories.values()
        )
        rollout = Rollout(
            self._env_steps,
            dict(self._agent_steps),
            fragments,
            self._episode_records,
            critic_only=critic_only,
            teams={team: tuple(policies) for team, policies in matchmaker.teams.items()},
            has_samples=has_samples,
        )
        rollout.game.take_from(self._context.game)
        self._env_steps = 0
        self._agent_steps = Counter()
        self._episode_records = []
        return dataclasses.replace(rollout, metrics=self._context.listener.on_sample_end(rollout))
