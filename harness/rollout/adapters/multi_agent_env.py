"""Plays a `MultiAgentEnv`, one episode after another."""

import random
from collections.abc import Callable
from time import perf_counter
from typing import Any

from harness.metrics.env_settings import EnvSettings
from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext
from harness.rollout.episode import Episode


class MultiAgentEnvAdapter(EnvAdapter):
    """Plays one `MultiAgentEnv` in the runner's process, one episode after another."""

    def __init__(
        self,
        context: RunnerContext,
        index: int,
        seed: int,
        make_env: Callable[[], Any],
        env_args: dict[str, Any],
    ) -> None:
        """`env_args` is what `on_environment_created` is told that the game was made with."""
        super().__init__(context, index, seed)
        self._make_env = make_env
        self._env_args = env_args
        self._reads_global_state = context.plan.global_state_shape is not None
        self._episode: Episode | None = None

    @property
    def episodes(self) -> list[Episode]:
        return [self._episode] if self._episode else []

    def prepare(self, env_settings: EnvSettings) -> list[Episode]:
        episode = self._new_episode(env_settings, {})
        rng = random.Random(episode.seed)
        episode.parameters = {
            name: each.draw(rng) for name, each in env_settings.parameters.items()
        }
        try:
            with self._context.stopwatch.timing("reset"):
                if self.env is None:
                    self.env = self._make_env()
                    self._announce_env(self._env_args)
                if episode.parameters:
                    self.env.set_parameters(dict(episode.parameters))
                observations, infos = self.env.reset(seed=episode.seed)
            self._take_decoding_time("reset")
            if self._reads_global_state:
                episode.set_global_state(self.env.state())
            episode.begin(observations)
        except (Exception, SystemExit) as error:
            self._break(error)
            return []
        self._episode, self.is_ready = episode, True
        self._after_begin(episode, observations, infos)
        return []

    def receive(self, env_settings: EnvSettings) -> list[Episode] | None:
        episode = self._episode
        assert episode is not None
        try:
            start = perf_counter()
            step = self.env.step(episode.actions)
            self._context.stopwatch.seconds["simulator"] += perf_counter() - start
            self._take_decoding_time("simulator")
            if self._reads_global_state:
                episode.set_global_state(self.env.state())
            episode.advance(step, env_settings)
        except (Exception, SystemExit) as error:
            self._break(error)
            return None
        self._after_step(episode, step)
        if not episode.is_over:
            return []
        self.abandon_episodes()
        return [episode]

    def build_ahead(self) -> bool:
        """Only for Melting Pot."""
        if self.env is None:
            return False
        try:
            return bool(self.env.build_ahead(self._next_seed()))
        except Exception:  # The reset will meet it again, and report it.
            return False

    def abandon_episodes(self) -> None:
        self._episode, self.is_ready = None, False

    def _take_decoding_time(self, out_of: str) -> None:
        """A game that renders or decodes its observations can say how long that took."""
        if spent := getattr(self.env, "decoding_seconds", 0):
            self.env.decoding_seconds = 0.0
            self._context.stopwatch.seconds["decoding"] += spent
            self._context.stopwatch.seconds[out_of] -= spent
