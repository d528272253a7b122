"""What passes between a worker and its runners."""

from dataclasses import dataclass, field
from typing import Any

from envs.unity.statistics import GameStatistics
from harness.data.trajectories import Fragment
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord
from harness.store.formats import Arrays


@dataclass(frozen=True)
class OpponentPool:
    """Self-play's opponents, by policy and then by each snapshot's `taken_at`."""

    # How often the learning team has changed.
    turn: int
    # The chance of meeting each snapshot. The key None is the current weights.
    chances: dict[str, dict[int | None, float]]
    weights: dict[str, dict[int, Arrays]]


@dataclass(frozen=True)
class Orders:
    """How a runner is to play for one update."""

    # The number of updates that the weights have had.
    version: int
    env_settings: EnvSettings
    # A runner's rollout ends early when any of these policies has had so many agent steps.
    agent_quotas: dict[str, int] = field(default_factory=dict)
    # By policy, the chance of taking a random action.
    exploration: dict[str, float] = field(default_factory=dict)
    opponent_pool: OpponentPool | None = None
    # The run's so far.
    env_steps: int = 0


@dataclass(frozen=True)
class Rollout:
    """One runner's experience for one update. Callbacks receive it as `samples`."""

    env_steps: int
    # By player, guests included.
    agent_steps: dict[str, int]
    fragments: dict[str, Fragment]
    # Each with `env_steps`: how many this runner had taken for this rollout when it ended.
    episodes: list[EpisodeRecord]
    seconds: dict[str, float] = field(default_factory=dict)
    # The runner's `MetricsLogger`, reduced.
    metrics: dict[str, Any] = field(default_factory=dict)
    game: GameStatistics = field(default_factory=GameStatistics)
    # Guests' experience, by the policy whose slots they filled, if that learns from whole teams.
    critic_only: dict[str, list[Fragment]] = field(default_factory=dict)
    # The sides in self-play, with their policies.
    teams: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether anyone, guests included, acted and then observed again or ended.
    has_samples: bool = True
    # `Contexts.states`, under the runner's number.
    user_state: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Fault:
    """An environment had to be dropped. Lines after the cause's first are a simulator's log."""

    cause: str
    dropped_episodes: int
