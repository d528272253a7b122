"""The sampling loop of one runner: it plays its games, and cuts the play into rollouts."""

import contextlib
import copy
import json
import random
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
from torch.autograd.graph import increment_version

from envs.errors import describe_exception
from envs.seeding import derive_seed
from harness.data.context import Contexts
from harness.data.messages import Orders, Rollout
from harness.data.plan import Plan
from harness.data.trajectories import Fragment
from harness.data.user_state import encode_state
from harness.errors import RunError, StopRequestedError
from harness.metrics.records import EpisodeRecord
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.redaction import redact
from harness.rollout.adapters.adapter import RunnerContext
from harness.rollout.buffer import RolloutBuffer
from harness.rollout.episode import Episode
from harness.rollout.episode_record import episode_record
from harness.rollout.failures import report_failure
from harness.rollout.listener import EpisodeListener
from harness.rollout.matchmaking import Matchmaker
from harness.rollout.series import EpisodeSeries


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


# A resume compares the fork by its content, and the observations by their spaces.
_NO_RULES = ("fork", "observations")


class Collector(ABC):
    """Plays one runner's games, and cuts the play into rollouts. A subclass does the playing.

    Its caller reads and clears `faults`, `notes` and `missing_policies`. Any exception but
    `StopRequestedError` becomes a `RunError`.
    """

    def __init__(
        self,
        plan: Plan,
        runner_index: int,
        seed: int,
        listener: EpisodeListener,
        contexts: Contexts,
        stop_requested: Callable[[], bool],
        saved: dict[str, Any] | None,
    ) -> None:
        # The `Orders.version` of the weights that act.
        self.weight_version: int | None = None
        self._plan = plan
        self._seed = seed
        self._matchmaker = Matchmaker(plan, seed, self._make_actor)
        self._context = RunnerContext(
            plan, runner_index, listener, stop_requested, self._matchmaker, contexts
        )
        self.faults, self.notes = self._context.faults, self._context.notes
        self.missing_policies = self._context.missing_policies
        self._actors: dict[str, Actor] = {}
        self._resets: int | None = None
        # A result of `save` to go on from, until that has been done, and the steps of that.
        self.saved = saved
        self._restoring: Iterator[None] | None = None
        # The `env` block that is played, which lessons can change.
        self._game = plan.spec.env
        # Of the rollout in progress.
        self._episode_records: list[EpisodeRecord] = []
        self._env_steps = 0
        self._agent_steps: Counter[str] = Counter()
        self._set_up()
        with _explaining_errors():
            self._open()

    def add_policy(self, name: str, network: PolicyNetwork) -> None:
        """Make the actor and the buffer of a policy that learns. It acts with this very network."""
        self._actors[name] = self._make_actor(
            network.description, network, derive_seed(self._seed, name), name
        )
        self._matchmaker.add_learner(name, self._actors[name])

    def connect(self, orders: Orders, should_pause: Callable[[], bool]) -> bool:
        """Return whether every game is at its first decisions. It pauses as `collect` does."""
        with _explaining_errors():
            self._apply(orders)
            while not (self._is_restored(orders) and self._prepare(orders)):
                if self.faults or self.missing_policies or should_pause():
                    return False
        self._context.stopwatch.take()  # This is start-up, not training time.
        return True

    def collect(
        self, orders: Orders, env_steps: int, should_pause: Callable[[], bool]
    ) -> Rollout | None:
        """Play until the rollout has `env_steps`, or meets one of the orders' quotas.

        Return None at a fault, at a missing policy, or if `should_pause`. The next call goes on.
        """

        def is_full() -> bool:
            quotas = orders.agent_quotas.items()
            return self._env_steps >= env_steps or any(self._agent_steps[p] >= n for p, n in quotas)

        stopwatch = self._context.stopwatch
        with _explaining_errors():
            self._apply(orders)
            with stopwatch.timing_the_rest("recording"):
                while not is_full():
                    if self.faults or self.missing_policies or should_pause():
                        return None
                    if self._is_restored(orders) and self._prepare(orders):
                        self._step(env_steps - self._env_steps, orders)
            with stopwatch.timing("transfer"):
                rollout = self._take_rollout(orders)
        rollout.seconds.update(stopwatch.take())
        return rollout

    def build_ahead(self) -> float:
        """Prepare the next reset of the oldest game that allows it, and return the seconds taken.

        This is for the time in which other runners finish and the learner learns.
        """
        start = perf_counter()
        self._build_ahead()
        return perf_counter() - start

    @abstractmethod
    def close(self) -> None:
        """End all games."""

    @abstractmethod
    def _set_up(self) -> None:
        """Make what the subclass keeps, without starting any game."""

    def _open(self) -> None:
        """Start the games that are slow to start, without waiting for them."""

    @abstractmethod
    def _make_actor(
        self, description: PolicyDescription, network: PolicyNetwork, seed: int, learner: str | None
    ) -> Actor:
        """Return an actor for a guest, or for the policy `learner`, which its play will train."""

    @abstractmethod
    def _build_ahead(self) -> None:
        """Do `build_ahead`."""

    @abstractmethod
    def _abandon_episodes(self) -> None:
        """Forget the episodes in progress, so that every game starts a new one."""

    @abstractmethod
    def _change_game(self) -> None:
        """Replace the games by ones of `_game`. No episode is in progress."""

    @abstractmethod
    def _prepare(self, request: Orders) -> bool:
        """Return whether all games were ready. If not, prepare only one, as a reply may be due."""

    @abstractmethod
    def _step(self, games: int, request: Orders) -> None:
        """Take one env step in each game, or in only so many. Count it, and any episode's end."""

    @abstractmethod
    def _cut(self, request: Orders) -> tuple[dict[RolloutBuffer, Fragment], set[RolloutBuffer]]:
        """Return each actor's experience since the last cut, and the actors that are in play."""

    @abstractmethod
    def _all_series(self) -> list[EpisodeSeries]:
        """Return each game's series."""

    @abstractmethod
    def _save_games(self) -> Any:
        """Return the games and episodes just after a cut, as plain data, or None if it cannot."""

    @abstractmethod
    def _restore_games(self, saved: Any, request: Orders) -> Iterator[None]:
        """Go on from a result of `_save_games`, and yield often, as a reply may be due."""

    def save(self) -> dict[str, Any] | None:
        """Return the games just after a rollout. It shares nothing that is changed later."""
        if self.saved:
            return self.saved
        if (games := self._save_games()) is None:
            return None
        # Only users' code draws from the global generators.
        has_code = bool(self._plan.spec.runner_code())
        return {
            "seed": self._seed,
            "game": (json.dumps(_rules_of(self._game.model_dump_json())), self._resets),
            "series": [each.save() for each in self._all_series()],
            "games": games,
            "matchmaker": self._matchmaker.save(),
            "contexts": self._context.contexts.generators(),
            "globals": (random.getstate(), np.random.get_state()) if has_code else None,
        }

    def _is_restored(self, request: Orders) -> bool:
        """Take one step of restoring `saved`, and return whether there was none left to take."""
        if self.saved is None:
            return True
        self._restoring = self._restoring or self._restore(copy.deepcopy(self.saved), request)
        if next(self._restoring, True):
            self.saved = self._restoring = None
        return False

    def _restore(self, saved: dict[str, Any], request: Orders) -> Iterator[None]:
        matchmaker, contexts = self._matchmaker, self._context.contexts
        for series, state in zip(self._all_series(), saved["series"], strict=True):
            series.restore(state)
        users_states = contexts.states()
        try:
            matchmaker.add_saved_guests(saved["matchmaker"])
            # Otherwise a lesson has just begun, which ends the episodes in progress.
            game, resets = saved["game"]
            if (_rules_of(game), resets) == (_rules_of(self._game.model_dump_json()), self._resets):
                yield from self._restore_games(saved["games"], request)
            matchmaker.restore(saved["matchmaker"])
        except Exception as error:
            traceback.print_exc()
            self._context.notes.append(
                f"The games begin new episodes, as going on with theirs raised "
                f"{describe_exception(error)}."
            )
            self._abandon_episodes()
        # Playing the episodes again has run the users' code again.
        contexts.load(dict.fromkeys(contexts.states(), encode_state({}, "")) | users_states)
        contexts.take_means()
        contexts.restore_generators(saved["contexts"])
        if saved["globals"]:
            random.setstate(saved["globals"][0])
            np.random.set_state(saved["globals"][1])

    def _apply(self, request: Orders) -> None:
        """Take over the orders' version, opponents and demand for a reset."""
        for name, buffer in self._matchmaker.learners.items():
            if request.version != self.weight_version:  # A fused optimiser leaves no such mark.
                increment_version(self._actors[name].network.parameters())
            buffer.weight_version = request.version
            self._actors[name].exploration = request.exploration.get(name, 0.0)
        self.weight_version = request.version
        self._context.contexts.env_steps = request.env_steps
        self._matchmaker.opponent_pool = request.opponent_pool
        if self._resets not in (None, request.env_settings.resets):
            self._abandon_episodes()
        self._resets = request.env_settings.resets
        if (env := request.env_settings.env) and env != self._game:
            self._abandon_episodes()
            self._game = env
            self._change_game()

    def _record(self, episode: Episode, env_steps: int) -> None:
        """Log an episode that ended when this rollout had so many env steps."""
        self._episode_records.append({"env_steps": env_steps, **episode_record(episode)})

    def _take_rollout(self, request: Orders) -> Rollout:
        """Cut every episode in progress, and return all that was played since the last rollout."""
        matchmaker = self._matchmaker
        taken, in_play = self._cut(request)
        fragments = {
            name: taken[each] for name, each in matchmaker.learners.items() if each in taken
        }
        critic_only: dict[str, list[Fragment]] = {}
        for (policy, _), buffer in matchmaker.guests.items():
            if buffer in taken and self._plan.spec.shares_rows(policy):
                critic_only.setdefault(policy, []).append(taken[buffer])
        matchmaker.forget_old_snapshots(in_play)
        rollout = Rollout(
            self._env_steps,
            dict(self._agent_steps),
            fragments,
            self._episode_records,
            critic_only=critic_only,
            teams={team: tuple(policies) for team, policies in matchmaker.teams.items()},
            has_samples=any(fragment.agent_steps for fragment in taken.values()),
        )
        rollout.game.take_from(self._context.game)
        self._env_steps = 0
        self._agent_steps = Counter()
        self._episode_records = []
        return rollout


def make_collector(
    plan: Plan,
    runner_index: int,
    seed: int,
    listener: EpisodeListener,
    contexts: Contexts,
    stop_requested: Callable[[], bool],
    saved: dict[str, Any] | None = None,
) -> Collector:
    """Return a runner's collector, whose games are starting. It goes on from `saved`, if given."""
    from harness.rollout.ragged_collector import RaggedCollector

    kind: type[Collector] = RaggedCollector
    if plan.path.arrays:  # It loads Numba, which other games do without.
        from harness.rollout.dense.collector import DenseCollector

        kind = DenseCollector
    return kind(plan, runner_index, seed, listener, contexts, stop_requested, saved)


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except StopRequestedError:
        raise
    except Exception as error:
        raise RunError(report_failure(error, "Acting")) from None


def _rules_of(env: str) -> Any:
    """Return what in an `env` block's JSON decides how an episode goes on."""
    block = json.loads(env)
    return redact({k: v for k, v in block.items() if v is not None and k not in _NO_RULES})
