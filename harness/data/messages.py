"""The messages that pass between the trainer and its runners."""

from dataclasses import dataclass, field
from typing import Any

from envs.unity.statistics import GameStatistics
from harness.data.trajectories import Fragment
from harness.metrics.env_settings import EnvSettings
from harness.metrics.records import EpisodeRecord
from harness.policy.description import PolicyDescription
from harness.store.formats import Arrays

# A worker replies at least this often, so that a stop request or a hang is noticed.
REPLY_SECONDS = 0.25


@dataclass(frozen=True)
class OpponentPool:
    """Self-play's opponents, by policy and then by each snapshot's `taken_at`."""

    # How often the learning team has changed.
    turn: int
    # The chance of meeting each snapshot. The key None is the current weights.
    chances: dict[str, dict[int | None, float]]
    weights: dict[str, dict[int, Arrays]]


@dataclass(frozen=True)
class SampleRequest:
    """All that a runner needs for one update. It comes with every call, so a new runner has it."""

    # The number of updates that the weights have had.
    version: int
    weights: dict[str, Arrays]
    env_settings: EnvSettings
    # Of the policies that the plan lacks.
    descriptions: dict[str, PolicyDescription] = field(default_factory=dict)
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
    # All that the runner needs to go on from here, if its games can be saved.
    runner_state: dict[str, Any] | None = None


@dataclass(frozen=True)
class Fault:
    """An environment had to be dropped. Lines after the cause's first are a simulator's log."""

    cause: str
    dropped_episodes: int


@dataclass(frozen=True)
class Reply:
    """A runner's answer to one call. It comes within moments, so that a stop or a hang is seen."""

    # The work that it was asked for is done. If that was sampling, there is a rollout.
    is_done: bool = False
    rollout: Rollout | None = None
    faults: tuple[Fault, ...] = ()
    notes: tuple[str, ...] = ()
    # Policies that the game needs and the request lacks. The runner waits for them.
    missing_policies: dict[str, PolicyDescription] = field(default_factory=dict)
    # Why the run cannot go on.
    failure: str | None = None
    # How long it sampled for this reply.
    seconds: float = 0.0
    # On a cluster, in the reply to `start`: the id of its node.
    node: str | None = None
