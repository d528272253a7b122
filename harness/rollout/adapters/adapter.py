"""The interface through which a runner plays each of its games, whichever kind they are."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from envs.errors import describe_exception
from envs.unity.statistics import GameStatistics
from harness.data.context import Contexts
from harness.data.messages import Fault
from harness.data.plan import Plan
from harness.errors import HarnessError, StopRequestedError
from harness.metrics.env_settings import EnvSettings
from harness.metrics.timers import Stopwatch
from harness.policy.description import PolicyDescription
from harness.rollout.episode import AgentDict, Episode, Step
from harness.rollout.listener import EpisodeListener
from harness.rollout.matchmaking import Matchmaker
from harness.rollout.series import EpisodeSeries


@dataclass(frozen=True)
class RunnerContext:
    """What a runner shares with its adapters."""

    plan: Plan
    runner_index: int
    listener: EpisodeListener
    stop_requested: Callable[[], bool]
    matchmaker: Matchmaker
    contexts: Contexts = field(default_factory=Contexts)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    # These go to the trainer with the runner's next reply.
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing_policies: dict[str, PolicyDescription] = field(default_factory=dict)
    game: GameStatistics = field(default_factory=GameStatistics)


class EnvAdapter(ABC):
    """Plays one game, and reports what happens in it to `Episode` objects.

    The runner calls `prepare` until `is_ready`. It then fills each episode's `actions`, and calls
    `send` and `receive`. A step has these two halves so that games in other processes can run side
    by side. `MultiAgentEnvAdapter` is a short example.

    A subclass makes each episode with its `series`, and calls `_announce_env`, `_after_begin` and
    `_after_step` for the users' callbacks. It passes a game's exceptions to `_drop_game`. The next
    `prepare` then makes the game anew.
    """

    def __init__(self, context: RunnerContext, index: int, seed: int) -> None:
        # The game, as users' callbacks receive it. It needs a `close` method.
        self.env: Any = None
        # Whether its episodes wait for their decisions. If not, it needs `prepare`.
        self.is_ready = False
        self._context = context
        self._index = index
        self._seed = seed
        self.series = EpisodeSeries(context.plan, context.matchmaker, seed, context.contexts)

    @property
    @abstractmethod
    def episodes(self) -> Collection[Episode]:
        """The episodes in progress."""

    @abstractmethod
    def prepare(self, env_settings: EnvSettings) -> list[Episode]:
        """Bring the game to its first decisions, and return any episodes that ended meanwhile."""

    @abstractmethod
    def receive(self, env_settings: EnvSettings) -> list[Episode] | None:
        """Finish a step, and return the episodes that it ended. Return None if the game broke."""

    @abstractmethod
    def abandon_episodes(self) -> None:
        """Forget the episodes in progress, and set `is_ready` to false."""

    def open(self) -> None:
        """Start what is slow to start, without waiting for it."""

    def send(self, env_settings: EnvSettings) -> None:
        """Pass on the episodes' actions, without waiting."""

    def build_ahead(self) -> bool:
        """Do the slow part of the next reset, and return whether there was any left to do."""
        return False

    def save(self) -> dict[str, Any] | None:
        """Return the game and its episode at a rollout's end, or None if they cannot be saved."""
        return None

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from a result of `save`."""
        raise NotImplementedError

    def hang_up(self) -> None:
        """Ask the game to end, without waiting."""

    def close(self) -> None:
        """Close the game, if there is one. An exception from it is only printed."""
        env = self.env
        self.env = None
        if env is not None:
            try:
                env.close()
            except Exception:
                traceback.print_exc()

    def _announce_env(self, env_args: dict[str, Any]) -> None:
        """Tell the listener that `env` has been made from these arguments."""
        self._context.listener.on_env_created(self._index, self.env, env_args)

    def _after_begin(self, episode: Episode, observations: AgentDict, infos: AgentDict) -> None:
        """Tell the listener about an episode. Call this after `Episode.begin`."""
        listener = self._context.listener
        if listener.watches_episodes:
            listener.on_episode_start(self._index, self.env, episode, observations, infos)

    def _after_step(self, episode: Episode, step: Step) -> None:
        """Tell the listener about a step, and clear its actions. Call this after each `advance`."""
        listener = self._context.listener
        if listener.watches_episodes:
            listener.on_episode_step(self._index, self.env, episode, step)
            if episode.is_over:
                listener.on_episode_end(self._index, self.env, episode)
        episode.actions = {}
        episode.outputs = {}

    def _drop_game(self, error: BaseException, cause: str | None = None) -> None:
        """Close a game that has raised `error`, discard its episodes' rows and note a fault.

        The harness's errors and stop requests are no fault of the game, so they are raised again.
        """
        if isinstance(error, HarnessError | StopRequestedError):
            raise error
        traceback.print_exception(error)
        for episode in self.episodes:
            for buffer in {stats.assignment.buffer for stats in episode.agent_stats.values()}:
                buffer.discard(episode.id)
        cause = cause or f"The environment crashed with {describe_exception(error)}"
        self._context.faults.append(Fault(cause, max(1, len(self.episodes))))
        self.abandon_episodes()
        self.close()
