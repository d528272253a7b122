"""Plays a `MultiAgentEnv`, one episode after another."""

import random
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.rollout.adapters.kind import kind_of
from harness.rollout.adapters.one_by_one import EnvAdapter
from harness.rollout.episode import AgentDict, Episode, Step
from harness.rollout.stage import Stage

if TYPE_CHECKING:
    from envs.meltingpot.bots.players import BotPlayers


class MultiAgentEnvAdapter(EnvAdapter):
    """Plays one `MultiAgentEnv` in the loop's process, one episode after another."""

    def __init__(
        self, stage: Stage, index: int, make_env: Callable[[], Any], env_args: dict[str, Any]
    ) -> None:
        """`env_args` is what `on_environment_created` is told that the game was made with."""
        super().__init__(stage, index)
        self._make_env = make_env
        self._env_args = env_args
        self._episode: Episode | None = None
        self._bots: BotPlayers | None = None

    @property
    def episodes(self) -> list[Episode]:
        return [self._episode] if self._episode else []

    def prepare(self) -> bool:
        """Make the game if there is none, draw its parameters, and reset it."""
        stage = self._stage
        if (episode := stage.new_episode(self._index)) is None:
            return False
        if parameters := stage.env_settings.parameters:
            rng = random.Random(episode.seed)
            episode.parameters = {name: each.draw(rng) for name, each in parameters.items()}
        try:
            with stage.stopwatch.timing("reset"):
                self._set_up_game(episode.parameters)
                observations, infos = self._reset(episode.seed)
            self._after_call("reset")
            self._episode = episode
            self._seat(episode, stage.cast(episode, observations, True))
            if episode.bots or self._bots:
                self._bots = self._bots or kind_of(stage.game.env).make_bots(self.env.games)
                self._bots.seat(0, episode.bots, episode.seed)
            self._begin(episode, observations, infos)
            self.is_ready = True
        except (Exception, SystemExit) as error:
            self._drop_game(error)
        return True

    def act_for_bots(self) -> None:
        if self._bots and self._episode:
            seats = list(self._episode.seats.values())
            column = self._stage.seats.behaviours[seats[0]].columns["action"]
            self._bots.act(actions := column[seats].T)
            column[seats] = actions.T

    def receive(self) -> bool:
        """Step the game with the episode's actions."""
        episode = self._episode
        assert episode is not None
        try:
            start = perf_counter()
            step = self._step(episode.actions)
            self._stage.stopwatch.seconds["simulator"] += perf_counter() - start
            self._after_call("simulator")
            self._advance(episode, step)
        except (Exception, SystemExit) as error:
            self._drop_game(error)
            return False
        if episode in self._stage.news.ended:
            self.forget_episodes()
        return True

    def forget_episodes(self) -> None:
        self._episode = None
        self.is_ready = False

    def _set_up_game(self, parameters: dict[str, Any]) -> None:
        """Make the game if there is none, and give it an episode's parameters."""
        if self.env is None:
            self.env, self._bots = self._make_env(), None
            self._announce_env(self._env_args)
        if parameters:
            self.env.set_parameters(dict(parameters))

    def _reset(self, seed: int) -> Step:
        return self.env.reset(seed=seed)

    def _step(self, actions: AgentDict) -> Step:
        return self.env.step(actions)

    def _after_call(self, timer: str) -> None:
        """Copy any global state, and take the game's optional `decoding_seconds` from `timer`."""
        if spent := getattr(self.env, "decoding_seconds", 0):
            self.env.decoding_seconds = 0.0
            self._stage.stopwatch.seconds["decoding"] += spent
            self._stage.stopwatch.seconds[timer] -= spent
        if (shape := self._stage.game.global_state_shape) is None:
            return
        given = self.env.state()
        is_pixels = getattr(given, "dtype", None) == np.uint8 and np.ndim(given) == 3
        state = self.global_state = np.array(given, np.uint8 if is_pixels else np.float32)
        if state.shape != shape:
            raise ValueError(f"the global state has shape {state.shape}, but must have {shape}")
        if not np.isfinite(state).all():
            raise ValueError("the global state holds NaN or infinity")
