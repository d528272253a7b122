"""The sampling loop of one runner: it takes the trainer's requests, and answers with rollouts."""

import copy
import dataclasses
import json
import random
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch

from envs.errors import describe_exception
from envs.seeding import derive_seed
from harness.data.context import Contexts
from harness.data.messages import REPLY_SECONDS, Reply, Rollout, SampleRequest
from harness.data.plan import Plan
from harness.data.trajectories import Fragment
from harness.data.user_state import encode_state
from harness.errors import StopRequestedError
from harness.metrics.records import EpisodeRecord
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork, load_arrays
from harness.redaction import redact
from harness.rollout.adapters.adapter import RunnerContext
from harness.rollout.buffer import RolloutBuffer
from harness.rollout.episode import Episode
from harness.rollout.episode_record import episode_record
from harness.rollout.failures import report_failure
from harness.rollout.listener import EpisodeListener
from harness.rollout.matchmaking import Matchmaker
from harness.rollout.series import EpisodeSeries

# Returns the network in which the collector keeps the named policy's weights. Called once for each.
NetworkSource = Callable[[str, PolicyDescription], PolicyNetwork]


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
    """Plays one runner's games with the trainer's weights, and cuts the play into rollouts.

    Call `open`, then `connect` and `sample` until their replies are done, and at last `close`. Each
    call returns within moments, so that a stop or a hang is noticed. An exception becomes the
    reply's `failure`, except for `StopRequestedError`. A subclass does the playing.
    """

    def __init__(
        self,
        plan: Plan,
        runner_index: int,
        seed: int,
        network_for: NetworkSource,
        listener: EpisodeListener,
        stop_requested: Callable[[], bool] = lambda: False,
        contexts: Contexts | None = None,
    ) -> None:
        # The `SampleRequest.version` of the weights that act.
        self.weight_version: int | None = None
        self._plan = plan
        self._seed = seed
        self._network_for = network_for
        self._matchmaker = Matchmaker(plan, seed, self._make_actor)
        self._context = RunnerContext(
            plan, runner_index, listener, stop_requested, self._matchmaker, contexts or Contexts()
        )
        self._actors: dict[str, Actor] = {}
        self._resets: int | None = None
        # A `Rollout.runner_state` to go on from, until that has been done, and the steps of that.
        self.saved: dict[str, Any] | None = None
        self._restoring: Iterator[None] | None = None
        # The `env` block that is played, which lessons can change.
        self._game = plan.spec.env
        # Of the rollout in progress.
        self._episode_records: list[EpisodeRecord] = []
        self._env_steps = 0
        self._agent_steps: Counter[str] = Counter()
        self._set_up()
        for name, description in plan.policies.items():
            self._add_policy(name, description)

    def open(self) -> Reply:
        """Start the games that are slow to start, without waiting for them."""

        def work() -> Reply:
            self._open()
            return Reply()

        return self._reply(work)

    def connect(self, request: SampleRequest) -> Reply:
        """Bring one more game to its first decisions. The reply is done once all are there."""

        def work() -> Reply:
            self._apply(request)
            is_done = self._is_restored(request) and self._prepare(request)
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
                    if self._is_restored(request) and self._prepare(request):
                        self._step(quota - self._env_steps, request)
            if not is_full():
                return Reply(seconds=perf_counter() - start)
            with context.stopwatch.timing("transfer"):
                rollout = self._take_rollout(request)
            rollout.seconds.update(context.stopwatch.take())
            return Reply(True, rollout, seconds=perf_counter() - start)

        return self._reply(work)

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
        """Do `open`."""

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
    def _prepare(self, request: SampleRequest) -> bool:
        """Return whether all games were ready. If not, prepare only one, as a reply may be due."""

    @abstractmethod
    def _step(self, games: int, request: SampleRequest) -> None:
        """Take one env step in each game, or in only so many. Count it, and any episode's end."""

    @abstractmethod
    def _cut(
        self, request: SampleRequest
    ) -> tuple[dict[RolloutBuffer, Fragment], set[RolloutBuffer]]:
        """Return each actor's experience since the last cut, and the actors that are in play."""

    @abstractmethod
    def _all_series(self) -> list[EpisodeSeries]:
        """Return each game's series."""

    @abstractmethod
    def _save_games(self) -> Any:
        """Return the games and episodes just after a cut, as plain data, or None if it cannot."""

    @abstractmethod
    def _restore_games(self, saved: Any, request: SampleRequest) -> Iterator[None]:
        """Go on from a result of `_save_games`, and yield often, as a reply may be due."""

    def _save(self) -> dict[str, Any] | None:
        """Return the `Rollout.runner_state`. It shares nothing that is changed later."""
        if self.saved or self._plan.spec.algorithm.max_lag:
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

    def _is_restored(self, request: SampleRequest) -> bool:
        """Take one step of restoring `saved`, and return whether there was none left to take."""
        if self.saved is None:
            return True
        self._restoring = self._restoring or self._restore(copy.deepcopy(self.saved), request)
        if next(self._restoring, True):
            self.saved = self._restoring = None
        return False

    def _restore(self, saved: dict[str, Any], request: SampleRequest) -> Iterator[None]:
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

    def _reply(self, work: Callable[[], Reply]) -> Reply:
        """Return the reply of `work`, or its failure, with what the games have to report."""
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
        self._actors[name] = self._make_actor(
            description, network, derive_seed(self._seed, name), name
        )
        self._matchmaker.add_learner(name, self._actors[name])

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

    def _take_rollout(self, request: SampleRequest) -> Rollout:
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
        metrics = self._context.listener.on_sample_end(rollout)
        user_state = {str(self._context.runner_index): self._context.contexts.states()}
        return dataclasses.replace(
            rollout, metrics=metrics, user_state=user_state, runner_state=self._save()
        )


def _rules_of(env: str) -> Any:
    """Return what in an `env` block's JSON decides how an episode goes on."""
    block = json.loads(env)
    return redact({k: v for k, v in block.items() if v is not None and k not in _NO_RULES})
