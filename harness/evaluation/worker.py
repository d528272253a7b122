"""One worker of an evaluation. It plays matches with the machinery that training plays with."""

import random
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from envs.errors import EnvSetupError, describe_exception
from envs.references import extend_search_path
from harness.data.messages import REPLY_SECONDS
from harness.errors import RunError, StopRequestedError
from harness.evaluation.matchmaking import EvalMatchmaker
from harness.evaluation.tasks import EpisodeJob, EvalReply, PolicySet
from harness.evaluation.video import Video
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord
from harness.policy.network import PolicyNetwork
from harness.policy.saved import network_with
from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext
from harness.rollout.adapters.kind import kind_of
from harness.rollout.episode import AgentStats, Episode
from harness.rollout.episode_record import episode_record
from harness.rollout.failures import report_failure
from harness.rollout.inference import compute_actions
from harness.rollout.listener import NullListener
from harness.rollout.matchmaking import SlotAssignment

# Yields, after each env step, how many episodes are done.
Play = Generator[int, None, EvalReply]


class EvalWorker:
    def __init__(self, number: int, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self._number = number
        self._stop_requested = stop_requested
        self._networks: dict[tuple[str, str], PolicyNetwork] = {}
        # Kept for the next match, as bots are slow to load.
        self._env: Any = None
        self._env_is_for: tuple[object, ...] = ()
        self._play: Play | None = None
        self._notes: list[str] = []

    def begin(self, match: EpisodeJob, *policy_sets: PolicySet) -> EvalReply:
        self._play = self._played(match, policy_sets)
        return self.play_on()

    def play_on(self) -> EvalReply:
        assert self._play is not None
        torch.set_num_threads(1)
        deadline = perf_counter() + REPLY_SECONDS
        try:
            episodes = next(self._play)
            while perf_counter() < deadline and not self._notes:
                episodes = next(self._play)
        except StopIteration as end:
            reply: EvalReply = end.value
            return reply
        except StopRequestedError:
            raise
        except Exception as error:
            return EvalReply(failure=report_failure(error, "Playing", (EnvSetupError,)))
        return EvalReply(episodes, notes=self._take_notes())

    def close(self) -> None:
        if self._play is not None:
            self._play.close()
        self._close_env()

    def _played(self, match: EpisodeJob, policy_sets: Sequence[PolicySet]) -> Play:
        plan, keys = policy_sets[0].plan, {policy_set.key for policy_set in policy_sets}
        for policy_set in policy_sets:
            extend_search_path(policy_set.plan.search_path)
        self._networks = {key: kept for key, kept in self._networks.items() if key[0] in keys}
        random.seed(match.seed)
        np.random.seed(match.seed)
        matchmaker = EvalMatchmaker(match, policy_sets, self._network_of)
        context = RunnerContext(
            plan, self._number, NullListener(), self._stop_requested, matchmaker
        )
        env_settings = EnvSettings(parameters=dict(policy_sets[0].parameters))
        if not plan.has_late_spaces:
            if self._env is None or self._env_is_for != (policy_sets[0].key, match.task.scenario):
                self._open_env(match, context)
                self._env_is_for = policy_sets[0].key, match.task.scenario
            return (yield from self._episode(match, context, env_settings))
        adapter = kind_of(plan.spec.env).make_adapter(context, 0, match.seed)
        try:
            return (yield from self._scene(match, adapter, context, matchmaker, env_settings))
        finally:
            adapter.close()

    def _episode(
        self, match: EpisodeJob, context: RunnerContext, env_settings: EnvSettings
    ) -> Play:
        task, adapter = (
            match.task,
            kind_of(context.plan.spec.env).make_adapter(context, 0, match.seed),
        )
        adapter.env, video = self._env, Video() if task.video and match.number == 0 else None
        adapter.prepare(env_settings)
        episode = next(iter(adapter.episodes), None)
        if episode and task.scenario:
            _assign_bots(episode, self._env.bots, context)
        while episode and not context.faults:
            if video and (problem := _film(adapter.env, video)):
                video = None
                self._notes.append(f"There is no video. {problem}")
            if episode.is_over or episode.length >= task.max_length:
                self._env = adapter.env
                content = video.finish() if video else None
                return EvalReply(1, [_record(episode)], content, self._take_notes())
            _step(adapter, env_settings)
            yield 0
        self._env = None
        return EvalReply(fault=context.faults[0].cause)

    def _scene(
        self,
        match: EpisodeJob,
        adapter: EnvAdapter,
        context: RunnerContext,
        matchmaker: EvalMatchmaker,
        now: EnvSettings,
    ) -> Play:
        """Counts each policy's first episodes to begin. The first to end would be the shortest."""
        begun, done = Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
        seen: set[Episode] = set()
        counted: dict[Episode, int] = {}
        records, steps, last_begun = [], 0, 0
        limit = match.task.max_length
        adapter.open()
        while not context.faults:
            self._notes += [note for note in context.notes if "Press Play" in note]
            context.notes.clear()
            yield min(done.values(), default=0)
            while context.missing_policies:
                self._notes += filter(
                    None, [matchmaker.stand_in(*context.missing_policies.popitem())]
                )
            if adapter.is_ready:
                _step(adapter, now)
                steps += 1
            else:
                adapter.prepare(now)
            for episode in [each for each in adapter.episodes if each not in seen]:
                if any(begun[player] < match.episodes for player in _players(episode)):
                    counted[episode], last_begun = steps, steps
                    begun.update(_players(episode))
                    done.update(dict.fromkeys(_players(episode), 0))
            seen = set(adapter.episodes)
            for episode in [e for e, at in counted.items() if e.is_over or steps - at >= limit]:
                del counted[episode]
                records.append(_record(episode))
                done.update(_players(episode))
            is_full = bool(begun) and min(begun.values()) >= match.episodes
            if not counted and (is_full or steps - last_begun >= limit):
                return EvalReply(match.episodes, records, notes=self._take_notes())
        return EvalReply(fault=context.faults[0].cause)

    def _open_env(self, match: EpisodeJob, context: RunnerContext) -> None:
        """The simulator makes any but a scenario's by itself."""
        self._close_env()
        scenario, models = match.task.scenario, match.task.models
        if scenario and models:
            from envs.meltingpot.scenario_env import ScenarioEnv

            trained_with = context.plan.spec.env.model_dump(exclude={"kind", "substrate", "roles"})
            self._env = ScenarioEnv(scenario, models, **trained_with)

    def _close_env(self) -> None:
        env, self._env = self._env, None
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

    def _take_notes(self) -> tuple[str, ...]:
        notes, self._notes = tuple(self._notes), []
        return notes


def _step(adapter: EnvAdapter, env_settings: EnvSettings) -> None:
    compute_actions([adapter.episodes], keep_outputs=False)
    adapter.send(env_settings)
    adapter.receive(env_settings)


def _film(env: Any, video: Video) -> str | None:
    """Gives what went wrong. The scores are worth having without a video."""
    try:
        video.add(env.render())
    except RunError as error:
        return str(error)
    except Exception as error:
        return f"Rendering raised {describe_exception(error)}."
    return None


def _assign_bots(episode: Episode, bots: dict[str, str], context: RunnerContext) -> None:
    """They never ask for a decision, so any recorder will do."""
    buffer = next(iter(context.matchmaker.learners.values()))
    for agent, bot in bots.items():
        assignment = SlotAssignment(bot, buffer, is_guest=True)
        episode.agent_stats[agent] = AgentStats(
            slot=context.matchmaker.slot_of(agent), assignment=assignment
        )


def _players(episode: Episode) -> set[tuple[str, bool]]:
    return {
        (stats.assignment.player, stats.assignment.is_guest)
        for stats in episode.agent_stats.values()
    }


def _record(episode: Episode) -> EpisodeRecord:
    record = episode_record(episode)
    return record if episode.is_over else {**record, "cut_short": True}
