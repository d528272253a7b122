"""Plays games that step together into arrays. Rewards are shaped and counted once a rollout."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from envs.errors import describe_exception
from envs.games import Games
from envs.seeding import derive_seed
from harness.data.messages import Fault, Orders
from harness.data.plan import STAGGERED_GAMES
from harness.data.trajectories import Fragment
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.rollout.adapters.kind import kind_of
from harness.rollout.buffer import RolloutBuffer
from harness.rollout.collector import Collector
from harness.rollout.dense.acting import Players, fastest_forward
from harness.rollout.dense.episode import DenseEpisode
from harness.rollout.dense.replaying import replay_episodes
from harness.rollout.dense.table import Segment, Table, fragment_of
from harness.rollout.episode_state import restore_episode
from harness.rollout.series import EpisodeSeries
from harness.store.formats import Arrays

_ALL = slice(None)
_NEVER = np.iinfo(np.int64).max


class DenseCollector(Collector):
    """Gives the same rollouts as `RaggedCollector`, for a kind of environment that has `Games`.

    Games that began together would all be in the same part of an episode, and end in waves. So with
    many games, each but one first plays part of an episode, which is learned from but not logged.
    """

    def _set_up(self) -> None:
        plan = self._plan
        count = plan.spec.resources.envs_per_runner
        self._series = [
            EpisodeSeries(
                plan, self._matchmaker, derive_seed(self._seed, game), self._context.contexts
            )
            for game in range(count)
        ]
        self._table = Table(len(plan.assignment))
        # By game. One without an episode has to be started.
        self._episodes: dict[int, DenseEpisode] = {}
        self._cut_at = np.full(count, _NEVER)
        self._is_fresh = np.ones(count, bool)
        # The decisions in one step of all games, by player.
        self._decisions = Counter[str]()
        # Of the rollout in progress: the first frame of each step, and by game the step with which
        # its open segment began and the number of steps in that.
        self._first_frames: list[int] = []
        self._opened_at = np.zeros(count, np.int64)
        self._open_steps = np.zeros(count, np.int64)
        self._segments: list[Segment] = []

    def close(self) -> None:
        """Do nothing, as the games are freed with the collector."""

    def _open(self) -> None:
        self._games = kind_of(self._game).make_games(self._plan, len(self._series))
        self._players = Players(self._plan, self._games)

    def _change_game(self) -> None:
        self._open()

    def _make_actor(
        self, description: PolicyDescription, network: PolicyNetwork, seed: int, learner: str | None
    ) -> Actor:
        spec = self._plan.spec
        # The learner can use the values only if it has the same weights and sees the same inputs.
        with_values = (
            learner is not None
            and spec.algorithm_for(learner).needs.state_values
            and not spec.algorithm_for(learner).signals
            and description.traits.global_state_shape is None
            and not (spec.algorithm.max_lag or spec.callbacks or self._plan.is_frozen(learner))
        )
        return Actor(description, network, seed, fastest_forward(self._plan, network, with_values))

    def _build_ahead(self) -> None:
        ages = [
            self._games.steps[g] if g in self._episodes else _NEVER
            for g in range(len(self._series))
        ]
        for game in np.argsort(ages, kind="stable")[::-1].tolist():
            try:
                if self._games.build_ahead(game, self._series[game].next_seed):
                    break
            except Exception:  # The start will raise the same, and report it.
                break

    def _abandon_episodes(self) -> None:
        for game in self._episodes:
            self._forget_open_steps(game)
        self._episodes = {}
        self._decisions = Counter()
        self._is_fresh[:] = True

    def _prepare(self, request: Orders) -> bool:
        if len(self._episodes) == len(self._series):
            return True
        game = next(game for game in range(len(self._series)) if game not in self._episodes)
        episode = self._series[game].new_episode(request.env_settings, {})
        try:
            with self._context.stopwatch.timing("reset"):
                self._games.start([game], [episode.seed])
                observations = self._games.observations(slice(game, game + 1))
        except Exception as error:
            self._drop_games(error)
            return False
        episode.assign_all_slots(self._plan.assignment)
        self._episodes[game] = dense = DenseEpisode(episode, self._warm_up_length(game))
        self._cut_at[game] = dense.cut_at or _NEVER
        self._is_fresh[game] = False
        self._opened_at[game] = len(self._first_frames)
        self._decisions += dense.decisions
        self._players.begin(game, dense, observations)
        return False

    def _all_series(self) -> list[EpisodeSeries]:
        return self._series

    def _save_games(self) -> dict[str, Any]:
        return {
            "episodes": {g: each.save(self._matchmaker) for g, each in self._episodes.items()},
            "is_fresh": self._is_fresh.copy(),
            "memories": self._players.memories(),
        }

    def _restore_games(self, saved: dict[str, Any], request: Orders) -> Iterator[None]:
        contexts, states = self._context.contexts, saved["episodes"]
        episodes = {
            game: DenseEpisode(
                restore_episode(each, self._plan, self._matchmaker, contexts), each["cut_at"]
            )
            for game, each in states.items()
        }
        yield from replay_episodes(
            self._games, self._players, episodes, states, request.env_settings
        )
        self._players.restore(saved["memories"])
        self._episodes = episodes
        self._is_fresh = saved["is_fresh"]
        for game, episode in episodes.items():
            self._cut_at[game] = episode.cut_at or _NEVER
            self._decisions += episode.decisions

    def _warm_up_length(self, game: int) -> int | None:
        """Return the steps after which a game's first episode is cut off, if it is."""
        resources = self._plan.spec.resources
        if resources.env_count < STAGGERED_GAMES or not self._is_fresh[game]:
            return None
        place = game * resources.runner_count + self._context.runner_index - 1
        return self._plan.episode_length * place // resources.env_count or None

    def _step(self, games: int, request: Orders) -> None:
        simulator = self._games
        games = min(games, len(self._series))
        seconds = self._context.stopwatch.seconds
        began = perf_counter()
        block = self._players.act(games)
        acted = perf_counter()
        try:
            simulator.advance(block["action"].reshape(games, -1).astype(np.int64))
            advanced = perf_counter()
            self._players.observe(simulator.observations(_ALL))
        except Exception as error:
            self._drop_games(error)
            return
        seconds["acting"] += acted - began
        seconds["simulator"] += advanced - acted
        seconds["decoding"] += perf_counter() - advanced
        self._first_frames.append(self._add_block(block, slice(games)))
        self._open_steps[:games] += 1
        env_steps_before = self._env_steps
        self._env_steps += games
        if games == len(self._series):
            self._agent_steps.update(self._decisions)
        else:
            for game in range(games):
                self._agent_steps.update(self._episodes[game].decisions)
        has_ended = (simulator.is_running == 0) | (simulator.steps >= self._cut_at)
        if has_ended.any():
            for game in np.flatnonzero(has_ended).tolist():
                self._end_episode(simulator, game, env_steps_before + game + 1)

    def _add_block(self, block: Arrays, games: slice) -> int:
        """Add these games' rows to the table, with the rewards and events of their last step."""
        size = len(block["action"])
        block["game_reward"] = self._games.rewards[games].flatten()
        block["events"] = (
            self._games.event_counts[games].copy().reshape(size, len(self._plan.event_names))
        )
        block["weight_version"] = np.full(size, self.weight_version, np.int32)
        return self._table.add(block)

    def _end_episode(self, simulator: Games, game: int, env_steps: int) -> None:
        episode = self._episodes[game]
        terminated = not simulator.is_running[game] and simulator.steps[game] < simulator.max_steps
        if simulator.steps_out_of_play is not None and not simulator.is_running[game]:
            episode.steps_out_of_play = simulator.steps_out_of_play[game].tolist()
        last_frame = self._add_block(self._players.evaluate(game, game + 1), slice(game, game + 1))
        self._close_segment(game, last_frame, bool(terminated), is_open=False, env_steps=env_steps)
        self._decisions -= episode.decisions
        del self._episodes[game]

    def _close_segment(
        self, game: int, last_frame: int, terminated: bool, is_open: bool, env_steps: int
    ) -> None:
        count = int(self._open_steps[game])
        first_frames = self._first_frames[self._opened_at[game] :][:count]
        frames = np.array([*first_frames, last_frame - game]) + game
        first_tick = int(self._games.steps[game]) - count
        episode = self._episodes[game]
        self._segments.append(Segment(episode, frames, first_tick, terminated, is_open, env_steps))
        self._forget_open_steps(game)

    def _forget_open_steps(self, game: int) -> None:
        learner_steps = self._open_steps[game] * self._episodes[game].learner_count
        self._series[game].steps_in_matchup += int(learner_steps)
        self._open_steps[game] = 0

    def _drop_games(self, error: Exception) -> None:
        """Give up every episode in progress, as one fault. The games share their simulator."""
        traceback.print_exception(error)
        cause = f"The environment crashed with {describe_exception(error)}"
        self._context.faults.append(Fault(cause, max(1, len(self._episodes))))
        self._abandon_episodes()

    def _cut(self, request: Orders) -> tuple[dict[RolloutBuffer, Fragment], set[RolloutBuffer]]:
        if self._open_steps.any():
            first = self._add_block(self._players.evaluate(0, len(self._series)), _ALL)
            for game in np.flatnonzero(self._open_steps).tolist():
                self._close_segment(game, first + game, False, True, self._env_steps)
        segments, columns = self._segments, self._table.take()
        self._segments = []
        self._first_frames = []
        self._opened_at[:] = 0
        by_buffer = defaultdict(list)
        if segments:
            columns["reward"] = np.zeros(len(columns["action"]), np.float32)
        for segment in segments:
            self._count(segment, columns, request)
            for buffer in segment.episode.slots:
                by_buffer[buffer].append(segment)
        fragments = {
            buffer: fragment_of(buffer, own, columns, self._players)
            for buffer, own in by_buffer.items()
        }
        return fragments, {buffer for each in self._episodes.values() for buffer in each.slots}

    def _count(self, segment: Segment, columns: Arrays, request: Orders) -> None:
        """Add a segment to its episode's statistics, and its shaped rewards to the columns."""

        def by_frame(name: str) -> np.ndarray:
            column = columns[name]
            players = self._players.count
            return column.reshape(len(column) // players, players, *column.shape[1:])

        def observations() -> Arrays:
            return self._players.by_key(lambda name: by_frame(name)[segment.frames[1:]])

        frames = segment.frames[:-1]
        episode = segment.episode
        if segment.is_open:
            episode.history += by_frame("action")[frames].astype(np.uint16).tobytes()
        by_frame("reward")[frames] = episode.add_steps(
            by_frame("game_reward")[frames],
            by_frame("events")[frames],
            request.env_settings,
            observations,
            is_last=not segment.is_open,
        )
        if not segment.is_open and episode.cut_at is None:
            self._record(episode.finish(truncated=not segment.terminated), segment.env_steps)
