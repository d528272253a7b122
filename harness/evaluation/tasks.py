"""What an evaluation asks its workers to play, and what they answer."""

import dataclasses
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from envs.meltingpot.scenarios import Scenario
from envs.seeding import derive_seed
from harness.data.plan import FrozenPolicy, Plan
from harness.metrics.records import EpisodeRecord
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.environment import Parameter
from harness.spec.blocks.reporting import MAX_LENGTH


@dataclass(frozen=True)
class PolicySet:
    """One run's policies, and the game as they last knew it."""

    plan: Plan
    # None is uniform play.
    policies: Mapping[str, FrozenPolicy] | None
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    # Lets a worker keep the networks between jobs.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def in_game_of(self, other: "PolicySet") -> "PolicySet":
        """Return these policies with the other set's environment and parameters, for cross-play."""
        spec = self.plan.spec.model_copy(update={"env": other.plan.spec.env})
        plan = dataclasses.replace(self.plan, spec=spec)
        return dataclasses.replace(self, plan=plan, parameters=other.parameters)


@dataclass(frozen=True)
class EvalTask:
    """A set of episodes whose results belong together."""

    name: str
    episodes: int
    seed: int
    # Indices of policy sets. A second one fills half of the slots, as the background.
    sides: tuple[int, ...] = (0,)
    scenario: Scenario | None = None
    # The folder of the scenario's bots.
    models: Path | None = None
    greedy: bool = False
    # Whether to record its first episode.
    video: bool = False
    # The env steps after which an episode is cut short.
    max_length: int = MAX_LENGTH


@dataclass(frozen=True)
class EpisodeJob:
    """One episode of a task. With late spaces, the `episodes` that one start of the game gives."""

    task: EvalTask
    number: int
    episodes: int = 1

    @property
    def seed(self) -> int:
        """The job's seed, which depends on neither the worker nor the policies."""
        scenario = self.task.scenario
        return derive_seed(self.task.seed, "match", scenario and scenario.name, self.number)


@dataclass(frozen=True)
class EvalReply:
    """A worker's progress. It comes several times a second, so that a stop or a hang is noticed."""

    # How many of the job's episodes are done.
    episodes: int = 0
    # None until the job is done.
    records: list[EpisodeRecord] | None = None
    video: bytes | None = None
    notes: tuple[str, ...] = ()
    # A crash, after which the job can be played again.
    fault: str | None = None
    # An error that would only recur.
    failure: str | None = None


def episode_jobs(task: EvalTask, plan: Plan, workers: int) -> list[EpisodeJob]:
    """Split a task into jobs: one for each episode, or with late spaces one for each worker."""
    if not plan.has_late_spaces:
        return [EpisodeJob(task, number) for number in range(task.episodes)]
    # A player is slow to start. Two policy sets swap teams between its starts.
    sides = len(task.sides)
    count = min(task.episodes, -(-workers // sides) * sides)
    share, extra = divmod(task.episodes, count)
    return [EpisodeJob(task, number, share + (number < extra)) for number in range(count)]


def for_playing(plan: Plan) -> Plan:
    """Return a plan for evaluation: without opponents, guests, callbacks or a global state."""
    env = kind_of(plan.spec.env).for_evaluation()
    alone: dict[str, object] = {"env": env, "self_play": None, "population": None, "callbacks": []}
    spec = plan.spec.model_copy(update=alone)
    return dataclasses.replace(plan, spec=spec, guests={}, global_state_shape=None)
