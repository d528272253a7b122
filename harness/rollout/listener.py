"""The interface through which sampling reports to users' callbacks, without knowing RLlib."""

from typing import Any, Protocol

from harness.data.messages import Rollout
from harness.rollout.episode import AgentDict, Episode, Step


class EpisodeListener(Protocol):
    """Receives what happens in one runner's games. `index` is a game's number in that runner."""

    # Whether to call the three `on_episode_` methods, and to fill `Episode.outputs` for them.
    watches_episodes: bool

    def on_env_created(self, index: int, env: Any, env_args: dict[str, Any]) -> None:
        """Receive a game that has just been made from `env_args`."""

    def on_episode_start(
        self, index: int, env: Any, episode: Episode, observations: AgentDict, infos: AgentDict
    ) -> None:
        """Receive a new episode and its first observations."""

    def on_episode_step(self, index: int, env: Any, episode: Episode, step: Step) -> None:
        """Receive what the game returned for `episode.actions`."""

    def on_episode_end(self, index: int, env: Any, episode: Episode) -> None:
        """Receive an episode that is over, after its last `on_episode_step`."""

    def on_sample_end(self, rollout: Rollout) -> dict[str, Any]:
        """Receive a rollout before it is sent, and return the metrics to send with it."""


class NullListener(EpisodeListener):
    """A listener that does nothing, for evaluation."""

    watches_episodes = False

    def on_env_created(self, index: int, env: Any, env_args: dict[str, Any]) -> None:
        pass

    def on_episode_start(
        self, index: int, env: Any, episode: Episode, observations: AgentDict, infos: AgentDict
    ) -> None:
        pass

    def on_episode_step(self, index: int, env: Any, episode: Episode, step: Step) -> None:
        pass

    def on_episode_end(self, index: int, env: Any, episode: Episode) -> None:
        pass

    def on_sample_end(self, rollout: Rollout) -> dict[str, Any]:
        return {}
