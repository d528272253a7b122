"""What an evaluation is made of: `Side`s play a `Match`, which has a `Result`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from envs.description import AgentId
from envs.meltingpot.scenarios import Scenario
from envs.seeding import derive_seed
from harness.data.plan import FrozenPolicy, Plan, TrainedAgent
from harness.metrics.records import EpisodeRecord
from harness.planning.devices import why_players_on_cpu
from harness.policy.description import PolicyDescription
from harness.rollout.adapters.kind import kind_of
from harness.spec.blocks.parameter import Parameter
from harness.spec.blocks.partners import IDLE, RANDOM
from harness.spec.blocks.reporting import MAX_LENGTH
from harness.spec.resolving import Phase
from harness.spec.section import is_reference
from harness.store.evaluations import SideRecord, script_record

if TYPE_CHECKING:  # It imports pyarrow.
    from harness.store.trajectories import Piece, TrajectoryFile

# By engine: how many episodes a worker plays together. This does not depend on the number of
# workers, so that the scores do not either.
_BATCH_SIZES = {"compiled": 50, "lua": 5}
_USERS_BATCH_SIZE = 50
_GPU_BATCH_SIZE = 2048


@dataclass(frozen=True, eq=False)
class Side:
    """Who plays: a run's policies, or a script."""

    # A run's name, or the script: `random`, `idle`, a bot's name or a user's `module:Class`.
    label: str
    # Its own game, and the values of that game's parameters.
    plan: Plan
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    # None for a script.
    policies: Mapping[str, FrozenPolicy] | None = None
    # The agents that the policies were trained as.
    cast: Sequence[TrainedAgent] | None = None

    # The rest is for the command. An evaluation during training has none of it.
    phase: Phase | None = None
    # Where its evaluations belong.
    folder: Path = Path()
    record: SideRecord = field(default_factory=lambda: script_record(""))
    # The scenarios and the bots that it was trained with.
    met: frozenset[str] = frozenset()
    # A rough guess at how long one episode takes.
    seconds: float = 0.0

    @property
    def bot(self) -> str | None:
        """The name of the bot that plays, if one does."""
        is_other = self.policies or self.label in (RANDOM, IDLE) or is_reference(self.label)
        return None if is_other else self.label

    @property
    def checkpoint(self) -> int | None:
        """The env steps of the checkpoint that its weights are from, if they are from one."""
        weights = self.record["weights"] or ""
        return int(weights) if weights.isdecimal() else None

    def candidates(self, agent: AgentId, game: Plan) -> list[TrainedAgent]:
        """Return the trained agents of which one is drawn to play an agent of `game`.

        They are those of the first of these groups that has any with the right spaces: the same
        agent in the same role, the policy that the spec gives it, its role, and the same agent.
        """
        assert self.policies is not None and self.cast is not None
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

    def unplayable(self, game: Plan) -> list[AgentId]:
        """Return the agents of `game` that none of its policies can play."""
        agents = [agent for agent in game.assignment if agent not in game.bot_slots]
        return [agent for agent in agents if self.policies and not self.candidates(agent, game)]


@dataclass(frozen=True)
class Rules:
    """How all the matches of an evaluation are played. These are the flags of the same names."""

    episodes: int
    seed: int
    greedy: bool = False
    video: bool = False
    trajectories: bool = False
    observations: bool = False
    max_length: int = MAX_LENGTH
    num_gpus: int = 0


@dataclass(frozen=True, eq=False)
class Match:
    """Episodes whose results belong together: a scenario, a line-up or a pair in cross-play."""

    name: str
    rules: Rules
    # The game that is played, and the values of its parameters.
    plan: Plan
    parameters: Mapping[str, Parameter]
    # A second side's agents count as guests, as a scenario's bots do.
    sides: tuple[Side, ...]
    scenario: Scenario | None = None
    # How many slots the first of two sides fills. By default it is half, or every other team.
    players: int | None = None

    @property
    def networks(self) -> list[PolicyDescription]:
        """The descriptions of the sides' policies."""
        return [each.description for side in self.sides for each in (side.policies or {}).values()]

    @property
    def bots(self) -> list[str]:
        """The names of the bots that may play, in a scenario or as a side."""
        return [*self.plan.bots, *filter(None, (side.bot for side in self.sides))]

    @property
    def has_scripts(self) -> bool:
        """Whether a user's script plays."""
        return any(side.policies is None and is_reference(side.label) for side in self.sides)

    @functools.cached_property
    def why_on_cpu(self) -> str | None:
        """Why it is not played on a GPU, or None if it is."""
        env, rules = self.plan.spec.env, self.rules
        obstacles = {
            "no GPU is asked for": not rules.num_gpus,
            "a video or decisions are recorded": rules.video or rules.trajectories,
            "a scripted policy plays": self.has_scripts,
        }
        return (
            next(filter(obstacles.get, obstacles), None)
            or kind_of(env).why_no_device_games()
            or why_players_on_cpu(env, self.networks or self.plan.descriptions, self.bots)
        )

    def seed_of(self, episode: int) -> int:
        """Return the seed of the episode with this number. It does not depend on who plays."""
        return derive_seed(self.rules.seed, "match", self.scenario and self.scenario.name, episode)

    def batches(self, workers: int) -> list[range]:
        """Return the numbers of the episodes, in the batches that a worker plays in one go.

        A game with late spaces is slow to start, so it has one batch for each worker. Its batches
        begin at 0, 1, 2 and so on, and two sides swap teams from one to the next.
        """
        episodes = self.rules.episodes
        if self.plan.is_batch:
            # A video shows the first episode, and some simulators render all their games at once.
            firsts = [0, *range(1, episodes, _USERS_BATCH_SIZE), episodes]
            return list(map(range, firsts, firsts[1:]))
        if not self.plan.has_late_spaces:
            size = _BATCH_SIZES.get(str(self.plan.engine), 1)
            size = size if self.why_on_cpu else _GPU_BATCH_SIZE
            return [range(n, min(n + size, episodes)) for n in range(0, episodes, size)]
        count = min(episodes, -(-workers // len(self.sides)) * len(self.sides))
        return [range(first, episodes, count) for first in range(count)]


@dataclass(frozen=True)
class Reply:
    """What has happened in a worker's batch since its last reply."""

    # How many of its episodes are done. One in progress counts with its likely share.
    progress: float = 0.0
    notes: tuple[str, ...] = ()
    decisions: "tuple[Piece, ...]" = ()
    # None until the batch is done.
    records: list[EpisodeRecord] | None = None
    video: bytes | None = None
    # A crash, after which the batch can be played again.
    fault: str | None = None
    # An error that would only recur.
    failure: str | None = None


@dataclass(frozen=True)
class Result:
    """A match's episodes in the order of their numbers, and the video of the first."""

    match: Match
    records: list[EpisodeRecord]
    video: bytes | None
    # With `Rules.trajectories`. They last until the scheduler is asked for the next result.
    decisions: "TrajectoryFile | None"
