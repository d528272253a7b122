"""Plays a `MultiAgentEnv`, one episode after another."""

import random
from collections.abc import Callable
from time import perf_counter
from typing import Any

from harness.metrics.env_settings import EnvSettings
from harness.rollout.adapters.adapter import EnvAdapter, RunnerContext
from harness.rollout.episode import AgentDict, Episode, Step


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
        """Make the game if there is none, draw its parameters, and reset it."""
        episode = self.series.new_episode(env_settings, {})
        rng = random.Random(episode.seed)
        episode.parameters = {
            name: each.draw(rng) for name, each in env_settings.parameters.items()
        }
        try:
            with self._context.stopwatch.timing("reset"):
                self._set_up_game(episode.parameters)
                observations, infos = self._reset(episode.seed)
            self._take_decoding_time("reset")
            if self._reads_global_state:
                episode.set_global_state(self.env.state())
            episode.begin(observations)
        except (Exception, SystemExit) as error:
            self._drop_game(error)
            return []
        self._episode = episode
        self.is_ready = True
        self._after_begin(episode, observations, infos)
        return []

    def receive(self, env_settings: EnvSettings) -> list[Episode] | None:
        """Step the game with the episode's actions."""
        episode = self._episode
        assert episode is not None
        try:
            start = perf_counter()
            step = self._step(episode.actions)
            self._context.stopwatch.seconds["simulator"] += perf_counter() - start
            self._take_decoding_time("simulator")
            if self._reads_global_state:
                episode.set_global_state(self.env.state())
            episode.advance(step, env_settings)
        except (Exception, SystemExit) as error:
            self._drop_game(error)
            return None
        self._after_step(episode, step)
        if not episode.is_over:
            return []
        self.abandon_episodes()
        return [episode]

    def build_ahead(self) -> bool:
        """Call the game's `build_ahead(seed)`, which it has if `EnvKind.can_build_ahead` is set."""
        if self.env is None:
            return False
        try:
            return bool(self.env.build_ahead(self.series.next_seed))
        except Exception:  # The reset will raise the same, and report it.
            return False

    def abandon_episodes(self) -> None:
        self._episode = None
        self.is_ready = False

    def _set_up_game(self, parameters: dict[str, Any]) -> None:
        """Make the game if there is none, and give it an episode's parameters."""
        if self.env is None:
            self.env = self._make_env()
            self._announce_env(self._env_args)
        if parameters:
            self.env.set_parameters(dict(parameters))

    def _reset(self, seed: int) -> Step:
        return self.env.reset(seed=seed)

    def _step(self, actions: AgentDict) -> Step:
        return self.env.step(actions)

    def _take_decoding_time(self, timer: str) -> None:
        """Move the time in the game's optional `decoding_seconds` from `timer` to "decoding"."""
        if spent := getattr(self.env, "decoding_seconds", 0):
            self.env.decoding_seconds = 0.0
            self._context.stopwatch.seconds["decoding"] += spent
            self._context.stopwatch.seconds[timer] -= spent


class AdapterWithBots(MultiAgentEnvAdapter):
    """Plays a game that computes its bots' actions, as `EnvWithBots` does."""

    def send(self, env_settings: EnvSettings) -> None:
        assert self._episode is not None
        with self._context.stopwatch.timing("acting"):
            self._episode.actions.update(self.env.bot_actions())

    def _after_begin(self, episode: Episode, observations: AgentDict, infos: AgentDict) -> None:
        self.env.seat_bots(episode.bots, episode.seed)
        super()._after_begin(episode, observations, infos)
