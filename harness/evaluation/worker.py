"""One worker of an evaluation. It plays episodes with the same adapters as training does."""

import dataclasses
import random
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from envs.errors import EnvSetupError, describe_exception
from envs.references import extend_search_path
from harness.data.messages import REPLY_SECONDS
from harness.errors import RunError, StopRequestedError
from harness.evaluation.batch import Batch
from harness.evaluation.decisions import EpisodeRecorder
from harness.evaluation.matchmaking import EvalMatchmaker
from harness.evaluation.tasks import EpisodeJob, EvalReply, EvalTask, Play, PolicySet
from harness.evaluation.video import Video
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord
from harness.policy.network import PolicyNetwork
from harness.policy.saved import network_with
from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext
from harness.rollout.adapters.kind import kind_of
from harness.rollout.episode import Episode
from harness.rollout.episode_record import episode_record
from harness.rollout.failures import report_failure
from harness.rollout.inference import compute_actions
from harness.rollout.listener import NullListener
from harness.store.trajectories import Piece

# A player's name, and whether it is a guest.
_Player = tuple[str, bool]


class EvalWorker:
    """Plays one `EpisodeJob` at a time, in calls that each return within moments."""

    def __init__(self, number: int, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self._number = number
        self._stop_requested = stop_requested
        # By the policy set's key and the policy.
        self._networks: dict[tuple[str, str], PolicyNetwork] = {}
        # The game is kept for the next job whose first policy set has this key.
        self._env: Any = None
        self._env_key = ""
        self._play: Play | None = None
        self._notes: list[str] = []
        # The recorded decisions that the next reply takes along.
        self._pieces: list[Piece] = []
        self._libraries = ThreadpoolController()

    def begin(self, job: EpisodeJob, *policy_sets: PolicySet) -> EvalReply:
        """Start a job with the policy sets of its `task.sides`, and return the first reply."""
        self._pieces.clear()
        self._play = self._play_job(job, policy_sets)
        return self.play_on()

    def play_on(self) -> EvalReply:
        """Play for a moment. The job's last reply has `records`, a `fault` or a `failure`."""
        assert self._play is not None
        torch.set_num_threads(1)
        deadline = perf_counter() + REPLY_SECONDS
        try:
            # Each worker has one core. The bots' matrix products would take them all.
            with self._libraries.limit(limits=1, user_api="blas"):
                episodes = next(self._play)
                while perf_counter() < deadline and not self._notes:
                    episodes = next(self._play)
        except StopIteration as end:
            reply: EvalReply = end.value
            return dataclasses.replace(reply, decisions=self._take_pieces())
        except StopRequestedError:
            raise
        except Exception as error:
            return EvalReply(failure=report_failure(error, "Playing", (EnvSetupError,)))
        return EvalReply(episodes, notes=self._take_notes(), decisions=self._take_pieces())

    def close(self) -> None:
        """Abandon the job in progress, and close its game."""
        if self._play is not None:
            self._play.close()
        self._close_env()

    def _play_job(self, job: EpisodeJob, policy_sets: Sequence[PolicySet]) -> Play:
        plan = policy_sets[0].plan
        keys = {policy_set.key for policy_set in policy_sets}
        for policy_set in policy_sets:
            extend_search_path(policy_set.plan.search_path)
        self._networks = {key: kept for key, kept in self._networks.items() if key[0] in keys}
        random.seed(job.seed)
        np.random.seed(job.seed)
        if kind_of(plan.spec.env).has_games:
            return (
                yield from Batch(job, policy_sets, self._network_of, self._pieces.append).play()
            )
        matchmaker = EvalMatchmaker(job, plan, policy_sets, self._network_of)
        context = RunnerContext(
            plan, self._number, NullListener(), self._stop_requested, matchmaker
        )
        env_settings = EnvSettings(parameters=dict(policy_sets[0].parameters))
        if not plan.has_late_spaces:
            if self._env_key != policy_sets[0].key:
                self._close_env()
                self._env_key = policy_sets[0].key
            return (yield from self._play_episode(job, context, env_settings))
        adapter = kind_of(plan.spec.env).make_adapter(context, 0, job.seed)
        try:
            return (yield from self._play_scene(job, adapter, context, matchmaker, env_settings))
        finally:
            adapter.close()

    def _play_episode(
        self, job: EpisodeJob, context: RunnerContext, env_settings: EnvSettings
    ) -> Play:
        """Play one episode of a game that is stepped in this process."""
        task = job.task
        adapter = kind_of(context.plan.spec.env).make_adapter(context, 0, job.seed)
        adapter.env = self._env
        video = Video() if task.video and job.number == 0 else None
        recorder = self._recorder_for(task)
        adapter.prepare(env_settings)
        episode = next(iter(adapter.episodes), None)
        while episode and not context.faults:
            if video and (problem := _add_frame(adapter.env, episode, video)):
                video = None
                self._notes.append(f"There is no video. {problem}")
            if episode.is_over or episode.length >= task.max_length:
                self._env = adapter.env
                content = video.finish() if video else None
                if recorder:
                    recorder.end(episode, 0)
                return EvalReply(1, [_record(episode)], content, self._take_notes())
            _step(adapter, env_settings, recorder)
            yield 0
        self._env = None
        return EvalReply(fault=context.faults[0].cause)

    def _play_scene(
        self,
        job: EpisodeJob,
        adapter: EnvAdapter,
        context: RunnerContext,
        matchmaker: EvalMatchmaker,
        env_settings: EnvSettings,
    ) -> Play:
        """Play a game in which many episodes run at once, until each player has had its share.

        The episodes that begin first are the ones that count. The first to end would be the
        shortest.
        """
        begun = Counter[_Player]()
        done = Counter[_Player]()
        seen: set[Episode] = set()
        # The episodes in progress that count, with the step at which each began.
        counted: dict[Episode, int] = {}
        records: list[EpisodeRecord] = []
        recorder = self._recorder_for(job.task)
        steps = last_begun = 0
        limit = job.task.max_length
        adapter.open()
        # The user may have to start the game by hand. Later notes are about training.
        self._notes += context.notes
        while not context.faults:
            context.notes.clear()
            yield min(done.values(), default=0)
            while context.missing_policies:
                self._notes += filter(
                    None, [matchmaker.add_scripted(*context.missing_policies.popitem())]
                )
            if adapter.is_ready:
                _step(adapter, env_settings, recorder, counted)
                steps += 1
            else:
                adapter.prepare(env_settings)
            for episode in [each for each in adapter.episodes if each not in seen]:
                if any(begun[player] < job.episodes for player in _players(episode)):
                    counted[episode] = last_begun = steps
                    begun.update(_players(episode))
                    done.update(dict.fromkeys(_players(episode), 0))
            seen = set(adapter.episodes)
            for episode in [e for e, at in counted.items() if e.is_over or steps - at >= limit]:
                del counted[episode]
                if recorder:
                    recorder.end(episode, len(records))
                records.append(_record(episode))
                done.update(_players(episode))
            is_full = bool(begun) and min(begun.values()) >= job.episodes
            if not counted and (is_full or steps - last_begun >= limit):
                return EvalReply(job.episodes, records, None, self._take_notes())
        return EvalReply(fault=context.faults[0].cause)

    def _close_env(self) -> None:
        env = self._env
        self._env = None
        try:
            if env is not None:
                env.close()
        except Exception:
            traceback.print_exc()

    def _network_of(self, policy_set: PolicySet, policy: str) -> PolicyNetwork:
        if (key := (policy_set.key, policy)) not in self._networks:
            saved = (policy_set.policies or {})[policy]
            self._networks[key] = network_with(saved.description, saved.weights)
        return self._networks[key]

    def _recorder_for(self, task: EvalTask) -> EpisodeRecorder | None:
        sink = self._pieces.append
        return EpisodeRecorder(task.observations, sink) if task.trajectories else None

    def _take_pieces(self) -> tuple[Piece, ...]:
        pieces = tuple(self._pieces)
        self._pieces.clear()
        return pieces

    def _take_notes(self) -> tuple[str, ...]:
        notes = tuple(self._notes)
        self._notes = []
        return notes


def _step(
    adapter: EnvAdapter,
    env_settings: EnvSettings,
    recorder: EpisodeRecorder | None,
    recorded: Collection[Episode] | None = None,
) -> None:
    """Play one env step. A recorder is shown the `recorded` episodes, by default all."""
    if recorder:
        recorder.before(adapter.episodes if recorded is None else recorded)
    compute_actions([adapter.episodes], keep_outputs=False)
    if recorder:
        recorder.after()
    adapter.send(env_settings)
    adapter.receive(env_settings)


def _add_frame(env: Any, episode: Episode, video: Video) -> str | None:
    """Add the game's picture to `video`, and return what went wrong, if anything.

    It does not raise, because the scores are worth having without a video.
    """
    returns = [(each.reward, not each.assignment.is_guest) for each in episode.agent_stats.values()]
    try:
        video.add(env.render(), episode.length, returns, {})
    except RunError as error:
        return str(error)
    except Exception as error:
        return f"Rendering raised {describe_exception(error)}."
    return None


def _players(episode: Episode) -> set[_Player]:
    return {
        (stats.assignment.player, stats.assignment.is_guest)
        for stats in episode.agent_stats.values()
    }


def _record(episode: Episode) -> EpisodeRecord:
    record = episode_record(episode)
    if episode.plan.has_late_spaces and episode.is_over and not episode.truncated:
        record["result"] = (1 + float(np.sign(episode.final_reward))) / 2
    return record if episode.is_over else {**record, "cut_short": True}
