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
from harness.data.job import StopRequestedError
from harness.errors import HarnessError, RunError
from harness.evaluation.matchmaking import Lineup
from harness.evaluation.tasks import Entrant, Match, Standing
from harness.evaluation.video import Video
from harness.metrics.env_settings import Conditions
from harness.metrics.episodes import EpisodeRecord
from harness.policy.network import PolicyNetwork
from harness.policy.saved import network_with
from harness.rollout.adapters.base import Bench, Simulator
from harness.rollout.adapters.multi_agent_env import EnvSimulator
from harness.rollout.adapters.unity.adapter import UnitySimulator
from harness.rollout.episode import Episode, Tally
from harness.rollout.episode_record import episode_record
from harness.rollout.inference import decide
from harness.rollout.matchmaking import Seat
from harness.training.rllib.env_runner import REPLY_SECONDS
from harness.training.rllib.user_callbacks import UserHooks

# Yields, after each env step, how many episodes are done.
Play = Generator[int, None, Standing]


class Referee:
    def __init__(self, number: int, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self._number = number
        self._stop_requested = stop_requested
        self._networks: dict[tuple[str, str], PolicyNetwork] = {}
        # Kept for the next match, as bots are slow to load.
        self._env: Any = None
        self._env_is_for: tuple[object, ...] = ()
        self._play: Play | None = None
        self._notes: list[str] = []

    def begin(self, match: Match, *entrants: Entrant) -> Standing:
        self._play = self._played(match, entrants)
        return self.play_on()

    def play_on(self) -> Standing:
        assert self._play is not None
        torch.set_num_threads(1)
        deadline = perf_counter() + REPLY_SECONDS
        try:
            episodes = next(self._play)
            while perf_counter() < deadline and not self._notes:
                episodes = next(self._play)
        except StopIteration as end:
            standing: Standing = end.value
            return standing
        except StopRequestedError:
            raise
        except Exception as error:
            traceback.print_exc()
            is_known = isinstance(error, HarnessError | EnvSetupError)
            cause = str(error) if is_known else f"Playing raised {describe_exception(error)}."
            return Standing(failure=cause)
        return Standing(episodes, notes=self._take_notes())

    def close(self) -> None:
        if self._play is not None:
            self._play.close()
        self._close_env()

    def _played(self, match: Match, entrants: Sequence[Entrant]) -> Play:
        plan, keys = entrants[0].plan, {entrant.key for entrant in entrants}
        for entrant in entrants:
            extend_search_path(entrant.plan.search_path)
        self._networks = {key: kept for key, kept in self._networks.items() if key[0] in keys}
        random.seed(match.seed)
        np.random.seed(match.seed)
        lineup = Lineup(match, entrants, self._network_of)
        bench = Bench(plan, self._number, UserHooks([], plan, None), self._stop_requested, lineup)
        conditions = Conditions(parameters=dict(entrants[0].parameters))
        if not plan.discovers_policies:
            if self._env is None or self._env_is_for != (entrants[0].key, match.fixture.scenario):
                self._open_env(match, bench)
                self._env_is_for = entrants[0].key, match.fixture.scenario
            return (yield from self._episode(match, bench, conditions))
        simulator = UnitySimulator(bench, 0, match.seed)
        try:
            return (yield from self._scene(match, simulator, bench, lineup, conditions))
        finally:
            simulator.close()

    def _episode(self, match: Match, bench: Bench, conditions: Conditions) -> Play:
        fixture, simulator = match.fixture, EnvSimulator(bench, 0, match.seed)
        simulator.env, video = self._env, Video() if fixture.video and match.number == 0 else None
        simulator.prepare(conditions)
        episode = next(iter(simulator.episodes), None)
        if episode and fixture.scenario:
            _enrol_bots(episode, self._env.bots, bench)
        while episode and not bench.faults:
            if video and (problem := _film(simulator.env, video)):
                video = None
                self._notes.append(f"There is no video. {problem}")
            if episode.is_over or episode.length >= fixture.max_length:
                self._env = simulator.env
                content = video.finish() if video else None
                return Standing(1, [_record(episode)], content, self._take_notes())
            _step(simulator, conditions)
            yield 0
        self._env = None
        return Standing(fault=bench.faults[0].cause)

    def _scene(
        self, match: Match, simulator: Simulator, bench: Bench, lineup: Lineup, now: Conditions
    ) -> Play:
        """Counts each policy's first episodes to begin. The first to end would be the shortest."""
        begun, done = Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
        seen: set[Episode] = set()
        counted: dict[Episode, int] = {}
        records, steps, last_begun = [], 0, 0
        limit = match.fixture.max_length
        simulator.open()
        while not bench.faults:
            self._notes += [note for note in bench.notes if "Press Play" in note]
            bench.notes.clear()
            yield min(done.values(), default=0)
            while bench.wanted:
                self._notes += filter(None, [lineup.stand_in(*bench.wanted.popitem())])
            if simulator.is_ready:
                _step(simulator, now)
                steps += 1
            else:
                simulator.prepare(now)
            for episode in [each for each in simulator.episodes if each not in seen]:
                if any(begun[player] < match.episodes for player in _players(episode)):
                    counted[episode], last_begun = steps, steps
                    begun.update(_players(episode))
                    done.update(dict.fromkeys(_players(episode), 0))
            seen = set(simulator.episodes)
            for episode in [e for e, at in counted.items() if e.is_over or steps - at >= limit]:
                del counted[episode]
                records.append(_record(episode))
                done.update(_players(episode))
            is_full = bool(begun) and min(begun.values()) >= match.episodes
            if not counted and (is_full or steps - last_begun >= limit):
                return Standing(match.episodes, records, notes=self._take_notes())
        return Standing(fault=bench.faults[0].cause)

    def _open_env(self, match: Match, bench: Bench) -> None:
        """The simulator makes any but a scenario's by itself."""
        self._close_env()
        scenario, models = match.fixture.scenario, match.fixture.models
        if scenario and models:
            from envs.meltingpot.scenario_env import ScenarioEnv

            trained_with = bench.plan.spec.env.model_dump(exclude={"kind", "substrate", "roles"})
            self._env = ScenarioEnv(scenario, models, **trained_with)

    def _close_env(self) -> None:
        env, self._env = self._env, None
        try:
            if env is not None:
                env.close()
        except Exception:
            traceback.print_exc()

    def _network_of(self, entrant: Entrant, policy: str) -> PolicyNetwork:
        if (key := (entrant.key, policy)) not in self._networks:
            saved = (entrant.policies or {})[policy]
            self._networks[key] = network_with(saved.description, saved.weights)
        return self._networks[key]

    def _take_notes(self) -> tuple[str, ...]:
        notes, self._notes = tuple(self._notes), []
        return notes


def _step(simulator: Simulator, conditions: Conditions) -> None:
    decide([simulator], keep_outputs=False)
    simulator.send(conditions)
    simulator.receive(conditions)


def _film(env: Any, video: Video) -> str | None:
    """Gives what went wrong. The scores are worth having without a video."""
    try:
        video.add(env.render())
    except RunError as error:
        return str(error)
    except Exception as error:
        return f"Rendering raised {describe_exception(error)}."
    return None


def _enrol_bots(episode: Episode, bots: dict[str, str], bench: Bench) -> None:
    """They never ask for a decision, so any recorder will do."""
    recorder = next(iter(bench.seating.learners.values()))
    for agent, bot in bots.items():
        seat = Seat(bot, recorder, is_guest=True)
        episode.tallies[agent] = Tally(slot=bench.seating.slot_of(agent), seat=seat)


def _players(episode: Episode) -> set[tuple[str, bool]]:
    return {(tally.seat.player, tally.seat.is_guest) for tally in episode.tallies.values()}


def _record(episode: Episode) -> EpisodeRecord:
    return {**episode_record(episode), **({} if episode.is_over else {"cut_short": True})}
