"""Passes a loop's episodes on to users' callbacks, without knowing RLlib."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from envs.description import AgentId
from harness.policy.actor import log_probs
from harness.rollout.episode import AgentDict, Episode, Step
from harness.rollout.listener import Listener
from harness.rollout.loop import Loop
from harness.rollout.seats import Group

# Each action's log-probability and logits.
Outputs = dict[AgentId, tuple[float, np.ndarray]]


class EpisodeListener(Protocol):
    """Receives what happens in one runner's games. `index` is a game's number in that runner."""

    # Whether to call the three `on_episode_` methods.
    watches_episodes: bool

    def on_env_created(self, index: int, env: Any, env_args: dict[str, Any]) -> None:
        """Receive a game that has just been made from `env_args`."""

    def on_episode_start(
        self, index: int, env: Any, episode: Episode, observations: AgentDict, infos: AgentDict
    ) -> None:
        """Receive a new episode and its first observations."""

    def on_episode_step(
        self, index: int, env: Any, episode: Episode, step: Step, outputs: Outputs
    ) -> None:
        """Receive what the game returned for `episode.actions`."""

    def on_episode_end(self, index: int, env: Any, episode: Episode) -> None:
        """Receive an episode that is over, after its last `on_episode_step`."""


class Hooks(Listener):
    """Tells an `EpisodeListener` about games that speak in dicts."""

    def __init__(self, loop: Loop, user: EpisodeListener) -> None:
        self._loop = loop
        self._user = user
        self._envs: dict[int, Any] = {}
        # By seat, until its episode has taken the step.
        self._outputs: dict[int, tuple[float, np.ndarray]] = {}

    def on_env_created(self, game: int, env: Any, env_args: dict[str, Any]) -> None:
        self._envs[game] = env
        self._user.on_env_created(game, env, env_args)

    def on_start(self, episode: Episode) -> None:
        if self._user.watches_episodes:
            self._user.on_episode_start(
                episode.game, self._envs[episode.game], episode, *episode.result
            )

    def before_step(self, groups: Sequence[Group]) -> None:
        for group in groups if self._user.watches_episodes else ():
            columns = group.behaviour.columns
            for actor, seats in group.numbers_by_actor.items():
                logits = columns["logits"][seats]
                drawn = columns["drawn" if actor.is_squashed else "action"][seats]
                outputs = zip(log_probs(actor, logits, drawn), logits, strict=True)
                self._outputs.update(zip(seats, outputs, strict=True))

    def after_step(self) -> None:
        for episode in self._loop.stepped if self._user.watches_episodes else ():
            if episode.length:  # In Unity, a new episode is paid too.
                game, env = episode.game, self._envs[episode.game]
                outputs = {a: self._outputs.pop(episode.seats[a]) for a in episode.actions}
                self._user.on_episode_step(game, env, episode, episode.result, outputs)
                if episode.is_over:
                    self._user.on_episode_end(game, env, episode)
