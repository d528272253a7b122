"""Plays any game, also one whose agents take turns or come and go, with one object per agent."""

import math
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter

from envs.seeding import derive_seed
from harness.data.messages import Orders
from harness.data.trajectories import Fragment
from harness.data.user_state import decode_state, encode_state
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.rollout.adapters.adapter import EnvAdapter
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import AgentTrajectory, RolloutBuffer
from harness.rollout.collector import Collector
from harness.rollout.episode import Episode
from harness.rollout.inference import PolicyGroup, compute_actions, policy_groups
from harness.rollout.series import EpisodeSeries


class RaggedCollector(Collector):
    """Plays each game through an `EnvAdapter`, with one forward pass per policy per step."""

    def _set_up(self) -> None:
        kind = kind_of(self._plan.spec.env)
        self._policy_groups: list[PolicyGroup] = []
        self.adapters = [
            kind.make_adapter(self._context, index, derive_seed(self._seed, index))
            for index in range(self._plan.spec.resources.envs_per_runner)
        ]

    def close(self) -> None:
        # All are asked first, so that they shut down side by side.
        for adapter in self.adapters:
            adapter.hang_up()
        for adapter in self.adapters:
            adapter.close()

    def _open(self) -> None:
        for adapter in self.adapters:
            adapter.open()

    def _change_game(self) -> None:
        self.close()
        for index, old in enumerate(self.adapters):
            seed = derive_seed(self._seed, index)
            self.adapters[index] = kind_of(self._game).make_adapter(self._context, index, seed)
            self.adapters[index].series = old.series

    def _make_actor(
        self, description: PolicyDescription, network: PolicyNetwork, seed: int, learner: str | None
    ) -> Actor:
        return Actor(description, network, seed)

    def add_policy(self, name: str, network: PolicyNetwork) -> None:
        super().add_policy(name, network)
        self._policy_groups = policy_groups(self._matchmaker.learners.values())

    def _build_ahead(self) -> None:
        def age(adapter: EnvAdapter) -> float:
            return min((episode.length for episode in adapter.episodes), default=math.inf)

        for adapter in sorted(self.adapters, key=age, reverse=True):
            if adapter.build_ahead():
                break

    def _abandon_episodes(self) -> None:
        for adapter in self.adapters:
            adapter.abandon_episodes()

    def _prepare(self, request: Orders) -> bool:
        for adapter in self.adapters:
            if not adapter.is_ready:
                self._record_episodes(adapter.prepare(request.env_settings))
                return False
        return True

    def _step(self, games: int, request: Orders) -> None:
        adapters = self.adapters[:games]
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
                        adapter.series.steps_in_matchup += count
                self._record_episodes(ended)

    def _all_series(self) -> list[EpisodeSeries]:
        return [adapter.series for adapter in self.adapters]

    def _save_games(self) -> str | None:
        games = [adapter.save() for adapter in self.adapters]
        return None if None in games else encode_state({"games": games}, "the game")

    def _restore_games(self, saved: str, request: Orders) -> Iterator[None]:
        for adapter, game in zip(self.adapters, decode_state(saved)["games"], strict=True):
            adapter.restore(game)
            yield

    def _record_episodes(self, ended: list[Episode]) -> None:
        for episode in ended:
            if episode.agent_stats:
                self._record(episode, self._env_steps)

    def _cut(self, request: Orders) -> tuple[dict[RolloutBuffer, Fragment], set[RolloutBuffer]]:
        episodes = [episode for adapter in self.adapters for episode in adapter.episodes]
        undecided: dict[RolloutBuffer, list[AgentTrajectory]] = defaultdict(list)
        for episode in episodes:
            for trajectory in episode.cut():
                undecided[trajectory.buffer].append(trajectory)
        buffers = [*self._matchmaker.learners.values(), *self._matchmaker.guests.values()]
        fragments = {each: taken for each in buffers if (taken := each.take(undecided[each]))}
        in_play = {each.buffer for episode in episodes for each in episode.trajectories.values()}
        return fragments, in_play
