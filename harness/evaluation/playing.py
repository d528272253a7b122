"""Plays batches of a match's episodes, on the same loop as training."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from envs.errors import EnvSetupError
from envs.references import extend_search_path
from envs.seeding import seeded_globals
from harness.evaluation.casting import MatchCasting
from harness.evaluation.records import Match, Reply
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord
from harness.rollout.adapters.kind import kind_of
from harness.rollout.episode import Episode
from harness.rollout.game import Game
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop

if TYPE_CHECKING:  # They import pyarrow and FFmpeg.
    from harness.evaluation.decisions import Recorder
    from harness.evaluation.video import Camera


class MatchPlay(Listener):
    """One worker's part in a match. It keeps the networks, and a user's game, between batches.

    Where many episodes run at once, those that begin first count, until each player has had its
    share. The first to end would be the shortest.
    """

    def __init__(
        self, match: Match, worker: int = 1, stop_requested: Callable[[], bool] = lambda: False
    ) -> None:
        for side in match.sides:
            extend_search_path(side.plan.search_path)
        self.notes: list[str] = []
        self._match = match
        self._game = game_of(match)
        with _isolated(0, ThreadpoolController()):  # Building a network draws its first weights.
            self._casting = MatchCasting(match, self._game, self.notes.append)
        self._libraries = ThreadpoolController()  # The networks may have loaded another BLAS.
        self._worker = worker
        self._stop_requested = stop_requested
        self._is_scene = match.plan.has_late_spaces
        self._loop: Loop | None = None

    @property
    def loop(self) -> Loop:
        """The loop of the batch that has begun."""
        assert self._loop is not None
        return self._loop

    def begin(self, batch: range) -> None:
        """Get ready to play the episodes with these numbers."""
        match, game = self._match, self._game
        self._casting.begin(batch)
        if self._loop is None or game.is_arrays or self._is_scene:
            self.close()
            count = len(batch) if game.is_arrays else 1
            self._loop = Loop(game, self._casting, count, self._worker, self._stop_requested)
            self._loop.env_settings = EnvSettings(parameters=dict(match.parameters))
            self._loop.fatal_errors += (EnvSetupError,) * game.is_arrays
        self._size = len(batch)
        self._steps = self._last_begun = 0
        # The episodes in progress that count, with the step at which each began.
        self._counted: dict[Episode, int] = {}
        # By a player's name, and whether it is a guest: the episodes that count.
        self._begun, self._done = Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
        self._records: dict[int, EpisodeRecord] = {}
        self._is_done = False
        self._camera: Camera | None = None
        self._recorder: Recorder | None = None
        if match.rules.video and batch.start == 0:
            from harness.evaluation import video

            self._camera = video.Camera(self.loop, self.notes.append)
        if match.rules.trajectories:
            from harness.evaluation import decisions

            self._recorder = decisions.Recorder(self.loop, self._counted, match.rules.observations)
        self.loop.listeners = [*filter(None, [self._camera, self._recorder]), self]

    def steps(self) -> Iterator[None]:
        """Play the batch until it is done or its game has crashed. Yield after every step."""
        loop = self.loop
        with _isolated(self._casting.seeds[0], self._libraries):
            loop.open()
            # The user may have to start the game by hand. Later notes are about training.
            self.notes += loop.notes
            while not (loop.faults or self._has_enough()):
                yield
                # Each game has one episode, so none is left to start after the first step.
                if (self._steps and not self._is_scene) or loop.prepare():
                    self._steps += 1
                    loop.step()
        self._is_done = not loop.faults
        if self._is_scene:
            loop.close()

    def reply(self) -> Reply:
        """Return what has happened since the last reply."""
        if faults := self.loop.faults:
            return Reply(fault=faults[0].cause)
        video = self._camera.finish() if self._camera and self._is_done else None
        pieces = self._recorder.take(self._is_done) if self._recorder else ()
        notes, self.notes[:] = tuple(self.notes), []
        if self._is_done:
            records = [self._records[number] for number in sorted(self._records)]
            return Reply(self._size, notes, pieces, records, video)
        if self._is_scene:
            return Reply(min(self._done.values(), default=0), notes, pieces)
        usual = self._match.plan.mean_episode_length or self._match.plan.episode_length
        usual = min(usual, self._match.rules.max_length)
        shares = sum(min(episode.length / usual, 0.99) for episode in self._counted)
        return Reply(len(self._records) + shares, notes, pieces)

    def close(self) -> None:
        """End the games."""
        if self._loop:
            self._loop.close()

    def on_start(self, episode: Episode) -> None:
        players = _players(episode)
        if any(self._begun[player] < self._size for player in players):
            self._counted[episode] = self._last_begun = self._steps
            self._begun.update(players)
            self._done.update(dict.fromkeys(players, 0))

    def after_step(self) -> None:
        cut_before = self._steps - self._match.rules.max_length
        for episode in [e for e, at in self._counted.items() if e.is_over or at <= cut_before]:
            number = len(self._records) if self._is_scene else episode.game
            record = self._records[number] = self.loop.record(episode)
            if not episode.is_over:
                record["cut_short"] = True
            elif self._is_scene and not episode.truncated:
                record["result"] = (1 + float(np.sign(episode.final_reward))) / 2
            if self._recorder:
                self._recorder.end(episode, number)
            self._done.update(_players(episode))
            del self._counted[episode]

    def _has_enough(self) -> bool:
        if not self._is_scene:
            return len(self._records) == self._size
        is_full = bool(self._begun) and min(self._begun.values()) >= self._size
        has_waited = self._steps - self._last_begun >= self._match.rules.max_length
        return not self._counted and (is_full or has_waited)


@contextlib.contextmanager
def _isolated(seed: int, libraries: ThreadpoolController) -> Iterator[None]:
    """Use one core and seeded global generators, and leave a training in this process as it was."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with (
            seeded_globals(seed),
            torch.random.fork_rng([]),
            libraries.limit(limits=1, user_api="blas"),
        ):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def _players(episode: Episode) -> set[tuple[str, bool]]:
    return {(player.name, player.is_guest) for player in episode.players.values()}


def game_of(match: Match) -> Game:
    """Return the match's game, played in the quickest way that all its players allow."""
    plan = match.plan
    tile = 0 if match.has_scripts else plan.tile_side or 0
    return dataclasses.replace(
        Game.of(plan),
        is_arrays=kind_of(plan.spec.env).has_games or plan.is_batch,
        uses_tiles=tile > 0 and all(each.convolves_by_tile(tile) for each in match.networks),
        global_state_shape=None,
    )
