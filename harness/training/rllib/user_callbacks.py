"""Fires users' `RLlibCallback` hooks in the runner, with the arguments that RLlib gives."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner

from envs.errors import describe_exception
from harness.data.context import Contexts
from harness.data.messages import Rollout
from harness.data.plan import Plan
from harness.errors import RunError
from harness.rollout.adapters.one_by_one import OneByOne
from harness.rollout.episode import Episode
from harness.rollout.hook_names import EPISODE_HOOKS, overrides_any
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.seats import Behaviour
from harness.training.rllib.episodes import EpisodeBuilder, Snapshot


class UserHooks(Listener):
    """Passes a runner's events on to users' callbacks."""

    def __init__(self, contexts: Contexts, plan: Plan, runner: EnvRunner) -> None:
        self._contexts = contexts
        self._callbacks = contexts.make_callbacks(plan.spec)
        self._runner = runner
        self._has_logged = False
        self._sees_samples = self._has_any(["on_sample_end"])

    def listeners_for(self, loop: Loop) -> list[Listener]:
        """Return what fires the hooks for a loop."""
        hooks = [hook for hook in EPISODE_HOOKS if self._has_any([hook])]
        fire = functools.partial(self._fire, rl_module=self._runner.module)
        return [self, _EpisodeHooks(loop, hooks, fire)] if hooks else [self]

    def on_env_created(self, game: int, env: Any, env_args: dict[str, Any]) -> None:
        context = EnvContext(env_args, worker_index=self._runner.worker_index, vector_index=game)
        self._fire("on_environment_created", env=env, env_context=context)

    def on_sample_end(self, rollout: Rollout) -> dict[str, Any]:
        """Log the episodes under RLlib's usual names, fire the hook, and return all metrics."""
        if not (self._callbacks or self._contexts.logged or self._has_logged):
            return {}
        self._has_logged = True
        metrics = self._runner.metrics
        for record in rollout.episodes:
            total = sum(agent["return"] for agent in record["agents"].values())
            metrics.log_value("episode_return_mean", total, reduce="mean")
            metrics.log_value("episode_len_mean", record["length"], reduce="mean")
        if self._sees_samples:
            # The originals are logged, and stop criteria are judged on them.
            episodes = copy.deepcopy(rollout.episodes)
            self._fire("on_sample_end", samples=dataclasses.replace(rollout, episodes=episodes))
        for name, mean in self._contexts.take_means().items():
            metrics.log_value(name, mean, reduce="mean")
        reduced: dict[str, Any] = metrics.reduce()
        return reduced

    def _has_any(self, hooks: Sequence[str]) -> bool:
        return any(overrides_any(type(each), RLlibCallback, hooks) for each in self._callbacks)

    def _fire(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(
                    env_runner=self._runner, metrics_logger=self._runner.metrics, **arguments
                )
            except Exception as error:
                name = f"{type(callback).__name__}.{hook}"
                raise RunError(
                    f"The callback {name} raised {describe_exception(error)}."
                ) from error


class _EpisodeHooks(Listener):
    """Fires the `hooks` that take an episode. It follows the steps only if one of them sees any."""

    def __init__(self, loop: Loop, hooks: Sequence[str], fire: Callable[..., None]) -> None:
        self._loop = loop
        self._hooks = hooks
        self._fire_hook = fire
        self._follows_steps = "on_episode_step" in hooks or "on_episode_end" in hooks
        self._builders: dict[Episode, EpisodeBuilder] = {}
        # Those of the seats, as of this `Seats.version`.
        self._behaviours: tuple[int, set[Behaviour]] = -1, set()

    def on_start(self, episode: Episode) -> None:
        builder = self._builders[episode] = EpisodeBuilder(self._loop, episode)
        self._fire("on_episode_created", episode)
        builder.start()
        self._fire("on_episode_start", episode)

    def after_step(self) -> None:
        if not self._follows_steps:
            return
        loop, seats = self._loop, self._loop.seats
        if self._behaviours[0] != seats.version:
            self._behaviours = seats.version, set(filter(None, seats.behaviours))
        snapshot, fires_steps = (
            Snapshot(loop, self._behaviours[1]),
            "on_episode_step" in self._hooks,
        )
        for episode in loop.stepped:
            if not episode.length:  # In Unity, an episode that has just begun is among them.
                continue
            self._builders[episode].add_step(snapshot)
            if fires_steps:
                self._fire("on_episode_step", episode)
            if episode.is_over:
                # RLlib's episode is never cut, so it has no earlier chunks.
                self._fire("on_episode_end", episode, prev_episode_chunks=[])

    def on_end(self, episode: Episode) -> None:
        self._builders.pop(episode, None)

    on_drop = on_end

    def _fire(self, hook: str, episode: Episode, **arguments: Any) -> None:
        if hook in self._hooks:
            adapter, built = self._loop.adapter, self._builders[episode].built()
            # Games step together only if no hook reads `env`.
            env = adapter.env_of(episode.game) if isinstance(adapter, OneByOne) else None
            self._fire_hook(hook, episode=built, env=env, env_index=episode.game, **arguments)
