"""Plays a user's own game: it checks each of its answers, times it, and saves it if it can."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from envs.errors import describe_exception
from envs.step_checks import BreachError, StepChecks
from envs.watchdog import HangError, watching
from harness.errors import RunError
from harness.rollout.adapters.multi_agent_env import MultiAgentEnvAdapter
from harness.rollout.episode import AgentDict, Episode, Step
from harness.rollout.stage import Stage
from harness.spec.blocks.environment import CustomEnvSpec
from harness.spec.variables import with_values

# A runner that has a process of its own is replaced before this margin is over, which is safer.
_MARGIN_SECONDS = 2.0
_PROGRESS = ("length", "deciding", "tracks", "joined", "sides")


class _HungError(Exception):
    """A `HangError` that has left the game's code."""


class Guard:
    """Calls the game of a factory. One that hangs has crashed, and a breach fails the run."""

    def __init__(self, factory: str, timeout: float | None) -> None:
        self._factory = factory
        self._timeout = timeout

    @contextlib.contextmanager
    def calling(self, what: str, episode: Episode | None = None) -> Iterator[None]:
        """Watch a block that calls the game. A message names the episode's step, or `what`."""
        try:
            with watching(self._timeout, _MARGIN_SECONDS):
                yield
        except HangError as error:
            raise _HungError(error) from error
        except BreachError as error:
            where = f"step {episode.length + 1} of an episode" if episode else what
            text = f"The environment '{self._factory}' is broken: in {where}, {error.ending}"
            raise RunError(text) from None

    def cause_of(self, error: BaseException) -> str | None:
        """Return the cause of a fault, if what `calling` has raised is a hang."""
        return f"The environment {error}" if isinstance(error, _HungError) else None

    def saved_game(self, game: Any) -> Any:
        """Return the result of a game's `save_game`."""
        try:
            return game.save_game()
        except Exception as error:
            cause = describe_exception(error)
            raise RunError(f"save_game of '{self._factory}' raised {cause}.") from error

    def close(self, close: Callable[[], None]) -> None:
        """Call what closes a game. An exception or a hang is only printed."""
        try:
            with self.calling("closing"):
                close()
        except Exception:
            traceback.print_exc()


class UsersEnvAdapter(MultiAgentEnvAdapter):
    """A game that breaks its contract fails the run, since its numbers could not be trusted."""

    def __init__(
        self, stage: Stage, index: int, make_env: Callable[[], Any], spec: CustomEnvSpec
    ) -> None:
        super().__init__(stage, index, make_env, with_values(spec.args))
        self._spec = spec
        self._guard = Guard(spec.factory, stage.game.spec.faults.hang_timeout)

    def save(self) -> dict[str, Any] | None:
        if not (hasattr(self.env, "save_game") and hasattr(self.env, "restore_game")):
            return None
        saved = {"game": self._guard.saved_game(self.env), "global_state": self.global_state}
        if self._episode:
            saved |= {name: getattr(self._episode, name) for name in _PROGRESS}
        return saved

    def restore(self, saved: dict[str, Any], episode: Episode | None) -> None:
        self._set_up_game(episode.parameters if episode else {})
        self._reset(episode.seed if episode else 0)  # Some wrappers refuse to step without one.
        self.env.restore_game(saved["game"])
        if episode is None:
            return
        self._episode, self.global_state, self.is_ready = episode, saved["global_state"], True
        episode.length, episode.sides = saved["length"], saved["sides"]
        self._seat(episode, dict(episode.players))
        for agent in episode.players:
            self._checks.admit(agent)
        for agent, track in saved["tracks"].items():
            episode.joined = track
            self._stage.seats.join(episode, agent)
        episode.joined = saved["joined"]
        self._begin(episode, saved["deciding"], {})

    def close(self) -> None:
        self._guard.close(super().close)

    def _set_up_game(self, parameters: dict[str, Any]) -> None:
        with self._guard.calling("its set-up"):
            super()._set_up_game(parameters)
        self._checks = StepChecks(self.env, self._spec.find_masks)

    def _reset(self, seed: int) -> Step:
        with self._guard.calling("a reset"):
            return self._checks.reset(self.env.reset(seed=seed))

    def _step(self, actions: AgentDict) -> Step:
        with self._guard.calling("a step", self._episode):
            return self._checks.step(self.env.step(actions))

    def _drop_game(self, error: BaseException, cause: str | None = None) -> None:
        super()._drop_game(error, cause or self._guard.cause_of(error))
