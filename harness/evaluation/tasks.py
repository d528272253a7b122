"""What an evaluation asks its workers to play, and what they answer."""

import dataclasses
import uuid
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from envs.description import AgentId
from envs.meltingpot.scenarios import Scenario
from envs.seeding import derive_seed
from harness.data.plan import FrozenPolicy, Plan, TrainedAgent
from harness.metrics.records import EpisodeRecord
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.environment import Parameter
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.blocks.reporting import MAX_LENGTH
from harness.spec.model import ResourcesSpec
from harness.spec.section import is_reference

if TYPE_CHECKING:
    from harness.store.trajectories import Piece

# The episodes that one job plays together. They do not depend on the number of workers, so that
# the scores do not either.
_BATCH_SIZES = {"compiled": 50, "lua": 5}


@dataclass(frozen=True)
class PolicySet:
    """One run's policies or a scripted player, and the game that they are to play."""

    plan: Plan
    # None if `script` plays.
    policies: Mapping[str, FrozenPolicy] | None
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    # The agents that the policies were trained as.
    cast: Sequence[TrainedAgent] = ()
    # `random`, `idle`, a bot's name or a user's `module:Class`.
    script: str = RANDOM
    # Lets a worker keep the networks between jobs.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def bot(self) -> str | None:
        """The name of the bot that plays, if one does."""
        return None if self.script in (RANDOM, IDLE) or is_reference(self.script) else self.script

    def scripted(self, script: str) -> "PolicySet":
        """Return the set in which `random`, `idle`, a bot or a script plays this game."""
        return PolicySet(self.plan, None, self.parameters, script=script)

    def candidates(self, agent: AgentId, game: Plan) -> list[TrainedAgent]:
        """Return the trained agents of which one is drawn to play an agent of `game`.

        They are those of the first of these groups that has any with the right spaces: the same
        agent in the same role, the policy that the spec gives it, its role, and the same agent.
        """
        assert self.policies is not None
        spaces = game.policies[game.assignment[agent]]
        policies = {n for n, each in self.policies.items() if each.description.plays_like(spaces)}
        fitting = [each for each in self.cast if each.policy in policies]
        same_role = [each for each in fitting if each.role == game.roles.get(agent)]
        return (
            [each for each in same_role if each.agent == agent]
            or [each for each in fitting if each.policy == self.plan.assignment.get(agent)]
            or same_role
            or [each for each in fitting if each.agent == agent]
        )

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
    # Indices of policy sets. A second one plays as the background.
    sides: tuple[int, ...] = (0,)
    # How many slots the first of two sides fills. By default it is half, or every other team.
    players: int | None = None
    scenario: Scenario | None = None
    greedy: bool = False
    # Whether to record its first episode.
    video: bool = False
    # Whether to record every decision, and with those the observations.
    trajectories: bool = False
    observations: bool = False
    # The env steps after which an episode is cut short.
    max_length: int = MAX_LENGTH


@dataclass(frozen=True)
class EpisodeJob:
    """The episodes of a task that one worker plays in one go."""

    task: EvalTask
    # The number of its first episode. With late spaces, it counts the starts of the game.
    number: int
    episodes: int = 1

    @property
    def seed(self) -> int:
        """The job's seed, which depends on neither the worker nor the policies."""
        return self.seed_of(self.number)

    def seed_of(self, number: int) -> int:
        """Return the seed of the task's episode with this number."""
        scenario = self.task.scenario
        return derive_seed(self.task.seed, "match", scenario and scenario.name, number)


@dataclass(frozen=True)
class EvalReply:
    """A worker's progress. It comes several times a second, so that a stop or a hang is noticed."""

    # How many of the job's episodes are done.
    episodes: int = 0
    # None until the job is done.
    records: list[EpisodeRecord] | None = None
    video: bytes | None = None
    notes: tuple[str, ...] = ()
    # With `EvalTask.trajectories`: what has been recorded since the last reply.
    decisions: "tuple[Piece, ...]" = ()
    # A crash, after which the job can be played again.
    fault: str | None = None
    # An error that would only recur.
    failure: str | None = None


# A job in progress. After each env step it yields how many of its episodes are done.
Play = Generator[int, None, EvalReply]


def episode_jobs(task: EvalTask, plan: Plan, workers: int) -> list[EpisodeJob]:
    """Split a task into jobs: batches of episodes, or with late spaces one for each worker."""
    if not plan.has_late_spaces:
        size = _BATCH_SIZES.get(str(plan.engine), 1)
        firsts = range(0, task.episodes, size)
        return [EpisodeJob(task, first, min(size, task.episodes - first)) for first in firsts]
    # A player is slow to start. Two policy sets swap teams between its starts.
    sides = len(task.sides)
    count = min(task.episodes, -(-workers // sides) * sides)
    share, extra = divmod(task.episodes, count)
    return [EpisodeJob(task, number, share + (number < extra)) for number in range(count)]


def for_playing(plan: Plan) -> Plan:
    """Return a plan for evaluation: without opponents, guests, callbacks, a GPU or a state."""
    env = kind_of(plan.spec.env).for_evaluation()
    alone: dict[str, object] = {"env": env, "self_play": None, "population": None, "callbacks": []}
    spec = plan.spec.model_copy(update={**alone, "resources": ResourcesSpec()})
    return dataclasses.replace(plan, spec=spec, guests={}, global_state_shape=None)
