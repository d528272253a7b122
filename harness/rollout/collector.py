"""Plays one runner's games for training, and cuts the play into rollouts."""

import bisect
import contextlib
import copy
import json
import random
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from envs.errors import describe_exception
from envs.seeding import derive_seed
from harness.data.context import Contexts
from harness.data.messages import Orders, Rollout
from harness.data.plan import Plan
from harness.data.trajectories import Fragment
from harness.data.user_state import encode_state
from harness.metrics.records import EpisodeRecord
from harness.policy.network import PolicyNetwork
from harness.redaction import redact
from harness.rollout.episode import Episode
from harness.rollout.failures import reporting
from harness.rollout.game import Game
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.matchmaking import Matchmaker
from harness.rollout.resuming import restore_draws, restore_play, save_draws, save_play
from harness.rollout.table import Cut, Table

# A resume compares the fork by its content, and the observations by their spaces.
_NO_RULES = ("fork", "observations", "device")


def seed_runner(
    plan: Plan, runner_index: int, restart_key: object, saved: dict[str, Any] | None = None
) -> int:
    """Return a runner's seed, and seed the global generators that users' games may draw from.

    `restart_key` goes into the seed, so that a lost runner's replacement plays other episodes. A
    runner that goes on from a `saved` state keeps the seed of that.
    """
    seed: int = derive_seed(plan.spec.seed, plan.attempt, runner_index, restart_key)
    seed = saved["seed"] if saved else seed
    random.seed(seed)
    np.random.seed(seed)
    return seed


class Collector(Listener):
    """A loop with training's players, and a table that stores their decisions.

    Its methods raise `RunError` when the run cannot go on, and `StopRequestedError`.
    """

    def __init__(
        self,
        plan: Plan,
        runner_index: int,
        seed: int,
        listeners_for: Callable[[Loop], list[Listener]] = lambda loop: [],
        contexts: Contexts | None = None,
        stop_requested: Callable[[], bool] = lambda: False,
        saved: dict[str, Any] | None = None,
    ) -> None:
        """Start the games that are slow to start. `saved` is a result of `save` to go on from."""
        self._spec = plan.spec
        self._seed = seed
        self._contexts = contexts or Contexts()
        game, count = Game.of(plan), plan.spec.resources.envs_per_runner
        self._matchmaker = Matchmaker(plan, game, seed, runner_index)
        loop = Loop(game, self._matchmaker, count, runner_index, stop_requested, contexts)
        self.loop = loop
        self._table = Table(loop)
        loop.listeners += listeners_for(loop)
        # The caller empties these three.
        self.faults, self.notes = loop.faults, loop.notes
        self.missing_policies = self._matchmaker.missing_policies
        self._saved = saved
        self._restoring = self._restore(copy.deepcopy(saved))
        self._version: int | None = None
        self._resets: int | None = None
        # Of the rollout in progress.
        self._episodes: list[EpisodeRecord] = []
        self._env_steps = 0
        self._agent_steps: Counter[str] = Counter()
        with reporting():
            loop.open()

    def add_policy(self, name: str, network: PolicyNetwork) -> None:
        """Let a policy act with this very network."""
        self._matchmaker.add_learner(name, network)

    def connect(self, orders: Orders, should_pause: Callable[[], bool] = lambda: False) -> bool:
        """Bring every game to its first decisions. Return false if it paused, as `collect` does."""
        with reporting():
            self._apply(orders)
            is_ready = False
            while not (is_ready or self.faults or self.missing_policies or should_pause()):
                is_ready = self._prepare()
        self.loop.stopwatch.take()  # This is start-up, not training time.
        return is_ready

    def collect(
        self, orders: Orders, env_steps: int, should_pause: Callable[[], bool] = lambda: False
    ) -> Rollout | None:
        """Return a rollout of so many env steps, or fewer if one of the agent quotas is met.

        After a fault, with a missing policy, or once `should_pause`, it returns None and keeps what
        it has played. Call it again then.
        """
        loop, quotas = self.loop, orders.agent_quotas.items()
        with reporting(), loop.stopwatch.timing_the_rest("recording"):
            self._apply(orders)
            while self._env_steps < env_steps and all(self._agent_steps[p] < n for p, n in quotas):
                if self.faults or self.missing_policies or should_pause():
                    return None
                if self._prepare():
                    loop.step(env_steps - self._env_steps)
            rollout = self._take_rollout()
        rollout.seconds.update(loop.stopwatch.take())
        return rollout

    def build_ahead(self) -> float:
        """Prepare the next reset of the oldest game that allows it, and return the seconds taken.

        This is for the time in which other runners finish and the learner learns.
        """
        start, loop = perf_counter(), self.loop
        ages = {episode.game: episode.length for episode in loop.episodes}
        with contextlib.suppress(Exception):  # The reset will raise the same, and report it.
            for game in sorted(range(loop.count), key=lambda game: -ages.get(game, np.inf)):
                if loop.adapter.build_ahead(game, self._matchmaker.next_seed(game)):
                    break
        return perf_counter() - start

    def save(self) -> dict[str, Any] | None:
        """Return all that it needs to go on from the last rollout, if its games can be saved.

        That shares nothing that is changed later.
        """
        if self._saved:
            return self._saved
        with reporting():
            play = save_play(self.loop, self._table, self._matchmaker)
        return play and {
            "seed": self._seed,
            "game": (json.dumps(self._rules()), self._resets),
            "play": play,
            "matchmaker": self._matchmaker.save(),
            **save_draws(self._contexts, self._spec),
        }

    def close(self) -> None:
        """End all games."""
        self.loop.close()

    def after_step(self) -> None:
        self._env_steps += len(self.loop.played)
        for group in self.loop.decided:
            self._agent_steps.update(group.counts)
            if self._spec.self_play:
                self._matchmaker.count_steps(group.games[0], group.learners)

    def on_end(self, episode: Episode) -> None:
        if episode.max_length is None and episode.players:
            # As if the games had taken their steps in turn.
            later = len(self.loop.played) - bisect.bisect_right(self.loop.played, episode.game)
            self._episodes.append(
                {"env_steps": self._env_steps - later, **self.loop.record(episode)}
            )

    def on_drop(self, episode: Episode) -> None:
        self._matchmaker.stagger()

    def _apply(self, orders: Orders) -> None:
        """Take over the orders' weights, opponents, settings and demand for a reset."""
        loop, settings = self.loop, orders.env_settings
        if orders.version != self._version:
            self._matchmaker.refresh()
        self._table.weight_version = self._version = orders.version
        self._matchmaker.follow(orders)
        self._contexts.env_steps = orders.env_steps
        loop.env_settings = settings
        is_other_game = settings.env and settings.env != loop.game.env
        if is_other_game or self._resets not in (None, settings.resets):
            loop.abandon()
            self._matchmaker.stagger()
        self._resets = settings.resets
        if settings.env and is_other_game:
            loop.change_game(settings.env)

    def _prepare(self) -> bool:
        """Return true if the games are ready. If not, take one step towards that."""
        return next(self._restoring, True) is True and self.loop.prepare()

    def _restore(self, saved: dict[str, Any] | None) -> Iterator[None]:
        """Go on from any saved state, and then begin to listen. It yields after each small part."""
        loop, matchmaker, contexts = self.loop, self._matchmaker, self._contexts
        if saved:
            users_states = contexts.states()
            try:
                matchmaker.restore_series(saved["matchmaker"])
                game, resets = saved["game"]
                # Otherwise a lesson has just begun, which ends the episodes in progress.
                if _rules_of(game) == self._rules() and resets == self._resets:
                    yield from restore_play(loop, self._table, matchmaker, saved["play"])
                else:
                    matchmaker.stagger()
                matchmaker.restore_generators(saved["matchmaker"])
            except Exception as error:
                traceback.print_exc()
                self.notes.append(
                    f"The games begin new episodes, as going on with theirs raised "
                    f"{describe_exception(error)}."
                )
                loop.abandon()
                matchmaker.stagger()
                self._table = Table(loop)
                self._table.weight_version = self._version or 0
            # Playing the episodes again has run the users' code again.
            contexts.load(dict.fromkeys(contexts.states(), encode_state({}, "")) | users_states)
            contexts.take_means()
            restore_draws(contexts, saved)
        self._saved = None
        loop.listeners += [self._table, self]

    def _rules(self) -> Any:
        return _rules_of(self.loop.game.env.model_dump_json())

    def _take_rollout(self) -> Rollout:
        """Cut every episode in progress, and return all that was played since the last rollout."""
        matchmaker, shares_rows = self._matchmaker, self._spec.shares_rows
        taken, has_samples = Cut({}, False)
        if self._table in self.loop.listeners:
            taken, has_samples = self._table.cut(lambda player: shares_rows(player.slot.policy))
        critic_only: dict[str, list[Fragment]] = {}
        for (policy, _), actor in matchmaker.guests.items():
            if actor in taken:
                critic_only.setdefault(policy, []).append(taken[actor])
        if not self._saved:
            matchmaker.forget_old_snapshots(self.loop.episodes)
        rollout = Rollout(
            self._env_steps,
            dict(self._agent_steps),
            {name: taken[actor] for name, actor in matchmaker.learners.items() if actor in taken},
            self._episodes,
            critic_only=critic_only,
            teams={team: tuple(policies) for team, policies in matchmaker.teams.items()},
            has_samples=has_samples,
        )
        rollout.game.take_from(self.loop.statistics)
        self._env_steps, self._agent_steps, self._episodes = 0, Counter(), []
        return rollout


def _rules_of(env: str) -> Any:
    """Return what in an `env` block's JSON decides how an episode goes on."""
    block = json.loads(env)
    return redact({k: v for k, v in block.items() if v is not None and k not in _NO_RULES})
