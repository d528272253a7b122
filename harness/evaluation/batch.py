"""Plays a job's episodes together, for a kind of environment that has `Games`."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence

import numpy as np

from envs.errors import EnvSetupError, describe_exception
from envs.games import WAIT, Games
from harness.data.plan import Plan
from harness.evaluation.decisions import BatchRecorder, Sink
from harness.evaluation.matchmaking import EvalMatchmaker
from harness.evaluation.tasks import EpisodeJob, EvalReply, Play, PolicySet
from harness.evaluation.video import Video
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.rollout.adapters.kind import kind_of
from harness.rollout.dense.acting import Players, fastest_forward
from harness.rollout.dense.episode import DenseEpisode
from harness.rollout.episode_record import episode_record
from harness.rollout.series import EpisodeSeries
from harness.spec.section import is_reference

# Rewards and events are added to the episodes' totals after so many steps.
_COUNT_EVERY = 100


class _GameCrashedError(Exception):
    """The simulator raised its `__cause__`."""


class Batch:
    """One job's episodes. They all begin at once, and those that have ended wait for the rest."""

    def __init__(
        self,
        job: EpisodeJob,
        policy_sets: Sequence[PolicySet],
        network_of: Callable[[PolicySet, str], PolicyNetwork],
        sink: Sink | None = None,
    ) -> None:
        """With `EvalTask.trajectories`, `sink` takes the pieces of the recording."""
        self._job = job
        # Is shown the games before each step, and may change the actions [games, players].
        self.steer: Callable[[Games, np.ndarray], None] | None = None
        self._plan = plan = _plan_for(job, policy_sets)

        def make_actor(
            description: PolicyDescription, network: PolicyNetwork, seed: int, _: str | None
        ) -> Actor:
            return Actor(description, network, seed, fastest_forward(plan, network, False))

        self._matchmaker = EvalMatchmaker(job, plan, policy_sets, network_of, make_actor)
        self._games: Games = kind_of(plan.spec.env).make_games(plan, job.episodes)
        self._players = Players(plan, self._games)
        # By game: the episodes in progress, and the records of the others.
        self._episodes: dict[int, DenseEpisode] = {}
        self._records: dict[int, EpisodeRecord] = {}
        # [steps, games, ...] of the steps that have not been counted yet.
        self._rewards = np.zeros((_COUNT_EVERY, *self._games.rewards.shape))
        counts = self._games.event_counts
        self._events = np.zeros((_COUNT_EVERY, *counts.shape), counts.dtype)
        self._uncounted = 0
        self._video = Video() if job.task.video and job.number == 0 else None
        self._recorder = None
        if job.task.trajectories and sink:
            with_observations = job.task.observations
            self._recorder = BatchRecorder(self._games, plan.event_names, with_observations, sink)
        self._filmed_returns = np.zeros(len(plan.assignment))

    def play(self) -> Play:
        """Play all the episodes to their end."""
        try:
            for game in range(self._job.episodes):
                self._start(game)
                yield 0
            self._film()
            while self._episodes:
                self._step()
                yield len(self._records)
        except _GameCrashedError as crash:
            assert crash.__cause__ is not None
            traceback.print_exception(crash.__cause__)
            cause = describe_exception(crash.__cause__)
            return EvalReply(fault=f"The environment crashed with {cause}")
        records = [self._records[game] for game in sorted(self._records)]
        video = self._video.finish() if self._video else None
        return EvalReply(len(records), records, video)

    def _start(self, game: int) -> None:
        number = self._job.number + game
        self._matchmaker.begin(number)
        series = EpisodeSeries(self._plan, self._matchmaker, self._job.seed_of(number))
        episode = series.new_episode(EnvSettings(), {})
        episode.assign_all_slots(self._plan.assignment)
        _simulate(lambda: self._games.start([game], [episode.seed]))
        self._episodes[game] = dense = DenseEpisode(episode, None)
        self._players.begin(game, dense, self._games.observations(slice(game, game + 1)))

    def _step(self) -> None:
        games, count = self._games, self._job.episodes
        actions = self._players.act(count)["action"].reshape(count, -1).astype(np.int64)
        actions[list(self._records)] = WAIT
        if self.steer:
            self.steer(games, actions)
        if self._recorder:
            self._recorder.before(actions)
        _simulate(lambda: games.advance(actions))
        if self._recorder:
            self._recorder.after()
        self._players.observe(games.observations(slice(None)))
        self._rewards[self._uncounted] = games.rewards
        self._events[self._uncounted] = games.event_counts
        self._uncounted += 1
        self._film()
        has_ended = ((games.is_running == 0) | (games.steps >= self._job.task.max_length)).tolist()
        is_full = self._uncounted == _COUNT_EVERY
        for game, episode in list(self._episodes.items()):
            if has_ended[game] or is_full:
                steps = slice(self._uncounted), game
                episode.add_steps(
                    self._rewards[steps], self._events[steps], EnvSettings(), dict, has_ended[game]
                )
            if has_ended[game]:
                self._end(game)
        self._uncounted %= _COUNT_EVERY
        if self._recorder:
            self._recorder.make_room({game: each.episode for game, each in self._episodes.items()})

    def _end(self, game: int) -> None:
        games, episode = self._games, self._episodes.pop(game)
        is_over = not games.is_running[game]
        if is_over and games.steps_out_of_play is not None:
            episode.steps_out_of_play = games.steps_out_of_play[game].tolist()
        truncated = is_over and bool(games.steps[game] >= games.max_steps)
        record = episode_record(episode.finish(truncated))
        self._records[game] = record if is_over else {**record, "cut_short": True}
        if self._recorder:
            self._recorder.end(game, episode.episode)
        self._players.end(game)

    def _film(self) -> None:
        """Add the first game's picture to the video, if there is one."""
        if not (self._video and (dense := self._episodes.get(0))):
            return
        games = self._games
        self._filmed_returns += games.rewards[0]
        is_focal = [not each.assignment.is_guest for each in dense.episode.agent_stats.values()]
        boxes = {slot: box for slot, box in games.player_boxes(0).items() if is_focal[slot]}
        returns = list(zip(self._filmed_returns.tolist(), is_focal, strict=True))
        self._video.add(games.world_view(0), int(games.steps[0]), returns, boxes)


def _simulate(call: Callable[[], None]) -> None:
    try:
        call()
    except EnvSetupError:
        raise
    except Exception as error:
        raise _GameCrashedError from error


def _plan_for(job: EpisodeJob, policy_sets: Sequence[PolicySet]) -> Plan:
    """Return the job's game, with each network as a guest, so that `Players` has its inputs."""
    plan = policy_sets[0].plan
    if job.task.scenario:
        plan = kind_of(plan.spec.env).in_scenario(plan, job.task.scenario)
    guests = {
        f"{side}/{name}": policy
        for side, policy_set in enumerate(policy_sets)
        for name, policy in (policy_set.policies or {}).items()
    }
    needs_pixels = job.task.observations or any(is_reference(each.script) for each in policy_sets)
    return dataclasses.replace(plan, guests=guests, is_dense=True, needs_pixels=needs_pixels)
