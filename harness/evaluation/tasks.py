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
from harness.spec.environment import Parameter
from harness.spec.reporting import MAX_LENGTH


@dataclass(frozen=True)
class PolicySet:
    """One run's policies, and the game as they last knew it."""

    plan: Plan
    # None is uniform play.
    policies: Mapping[str, FrozenPolicy] | None
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    # Lets a worker keep the networks between matches.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def in_game_of(self, other: "PolicySet") -> "PolicySet":
        spec = self.plan.spec.model_copy(update={"env": other.plan.spec.env})
        plan = dataclasses.replace(self.plan, spec=spec)
        return dataclasses.replace(self, plan=plan, parameters=other.parameters)


@dataclass(frozen=True)
class EvalTask:
    """A set of episodes whose results belong together."""

    name: str
    episodes: int
    seed: int
    # Indices of entrants. A second one fills half of the slots, as the background.
    sides: tuple[int, ...] = (0,)
    scenario: Scenario | None = None
    models: Path | None = None
    greedy: bool = False
    # Of its first episode.
    video: bool = False
    max_length: int = MAX_LENGTH


@dataclass(frozen=True)
class EpisodeJob:
    """One episode of a fixture. In Unity, those that one start of a player gives."""

    task: EvalTask
    number: int
    episodes: int = 1

    @property
    def seed(self) -> int:
        """The same whichever worker plays it, and whoever the entrants are."""
        scenario = self.task.scenario
        return derive_seed(self.task.seed, "match", scenario and scenario.name, self.number)


@dataclass(frozen=True)
class EvalReply:
    """A worker answers several times a second, so that a stop or a hang is noticed."""

    episodes: int = 0
    # Once the match is over.
    records: list[EpisodeRecord] | None = None
    video: bytes | None = None
    notes: tuple[str, ...] = ()
    # A crash, after which the match can be played again; and what would only recur.
    fault: str | None = None
    failure: str | None = None


def episode_jobs(task: EvalTask, plan: Plan, workers: int) -> list[EpisodeJob]:
    if not plan.has_late_spaces:
        return [EpisodeJob(task, number) for number in range(task.episodes)]
    # A player is slow to start. Two entrants change teams between its starts.
    sides = len(task.sides)
    count = min(task.episodes, -(-workers // sides) * sides)
    share, extra = divmod(task.episodes, count)
    return [EpisodeJob(task, number, share + (number < extra)) for number in range(count)]


def for_playing(plan: Plan) -> Plan:
    """Only the run's own policies play, and nothing watches them."""
    env = kind_of(plan.spec.env).for_evaluation()
    alone: dict[str, object] = {"env": env, "self_play": None, "population": None, "callbacks": []}
    spec = plan.spec.model_copy(update=alone)
    return dataclasses.replace(plan, spec=spec, guests={}, global_state_shape=None)
