"""A spec joined with its environment's description: who plays with which network."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from envs.description import AgentId, team_indices
from harness.errors import RunError
from harness.policy.description import PolicyDescription
from harness.spec.blocks.environment import EnvSpec
from harness.spec.blocks.stock import StockSpec
from harness.spec.model import Spec
from harness.spec.patterns import first_match, matches
from harness.store.formats import Arrays

# With so many games or more, the dense collector staggers their first episodes.
STAGGERED_GAMES = 8
# Only a runner that has played with `RunPath.device_games` saves this key.
ON_DEVICE = "on_device"


@dataclass(frozen=True)
class FrozenPolicy:
    """A policy that plays but does not learn: a guest, or a policy under evaluation."""

    description: PolicyDescription
    weights: Arrays
    # For a guest: the id of the run that it is from, if that is known.
    run_id: str | None = None

    def mismatch(self, name: str, policy: str, slot: PolicyDescription) -> str | None:
        """Return why the guest `name` cannot fill the slots of `policy`, or None if it can."""
        if self.description.plays_like(slot):
            return None
        return (
            f"The guest {name} does not have the observations and actions of {policy}, whose "
            "slots it would fill. Leave those out of population.slots, or choose another guest."
        )


@dataclass(frozen=True)
class TrainedAgent:
    """An agent, and a policy that is trained to play it."""

    agent: AgentId
    policy: str
    role: str | None


@dataclass(frozen=True)
class RunPath:
    """How a run is carried out. `harness.planning.path` decides it once, in the driver."""

    # Whether a runner's games step together, into arrays.
    arrays: bool = False
    # Whether images are kept as `TiledImages`, which all that see them must be able to take.
    tiles: bool = False
    # Whether `harness.kernels` computes the networks that `has_kernels`.
    kernels: bool = False
    # Whether acting gives the critic's values too, for the policies that can use them.
    values_from_acting: bool = False
    # Whether each runner is a process. If not, so many of a worker's runners play at once.
    runner_processes: bool = False
    playing_threads: int = 1
    # Of each learner. A game with late spaces may turn out to have images, which can use more.
    threads: int = 1
    image_threads: int = 1
    # Whether runner processes prepare their next resets while the learners work.
    build_ahead: bool = False
    # Where the workers learn, and where their policies act.
    device: str = "cpu"
    acting_device: str = "cpu"
    # Whether the games are on the learner's device too, and whether their samples stay there.
    device_games: bool = False
    device_samples: bool = False
    # Sentences that explain these choices to the user.
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """All that the trainer, the runners and the learners know about a run before it starts."""

    spec: Spec
    # The policies whose spaces are known before the run starts.
    policies: Mapping[str, PolicyDescription] = field(default_factory=dict)
    # The policy of each agent that the environment declares.
    assignment: Mapping[AgentId, str] = field(default_factory=dict)
    # With `policies.pool`, `assignment` only names a member. This has all that share its pool.
    pools: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    teams: Mapping[AgentId, str] = field(default_factory=dict)
    event_names: tuple[str, ...] = ()
    # The env steps that an episode usually lasts at the least, and on average if that is known.
    episode_length: int = 1
    mean_episode_length: int | None = None
    roles: Mapping[AgentId, str] = field(default_factory=dict)
    # The shape of each row's `steps["global_state"]`. None if nothing learns from it.
    global_state_shape: tuple[int, ...] | None = None
    # As in `EnvDescription`.
    engine: str | None = None
    engine_note: str | None = None
    tile_side: int | None = None
    is_batch: bool = False
    batch_device: str | None = None
    # These agents' policies in `assignment` only say which spaces they have.
    bot_slots: Mapping[AgentId, tuple[str, ...]] = field(default_factory=dict)
    path: RunPath = RunPath()
    # Why it has so many workers, and a line on how to use cores that it leaves idle.
    workers_note: str | None = None
    idle_note: str | None = None
    # By guest and then by member, such as `seed-0@128000`.
    guests: Mapping[str, Mapping[str, FrozenPolicy]] = field(default_factory=dict)
    # Whether anything but networks reads the images, such as a scripted policy.
    needs_pixels: bool = False
    # How often the run has been started before, or 0 if it has kept no step. Seeds depend on it.
    attempt: int = 0
    # Where the starting process finds modules, so that workers find the user's code too.
    search_path: tuple[str, ...] = ()
    # Where games that run in separate processes write their logs.
    log_folder: str | None = None
    # Whether it runs on a Ray that may have several nodes, any of which may be lost.
    on_cluster: bool = False
    # False for one of several seeds or trials.
    is_alone: bool = True
    # What one of RLlib's own algorithms reserves.
    stock_bundles: tuple[dict[str, float], ...] = ()

    @property
    def bundles(self) -> list[dict[str, float]]:
        """The resources that Ray must reserve for the run."""
        return list(self.stock_bundles) or self.spec.resources.bundles()

    @property
    def cpus(self) -> int:
        """The number of cores in `bundles`."""
        return math.ceil(sum(bundle.get("CPU", 0) for bundle in self.bundles))

    @property
    def has_late_spaces(self) -> bool:
        """Whether the game reports its agents and spaces only while it runs, as Unity does."""
        return self.spec.env.has_late_spaces

    @property
    def guest_members(self) -> list[FrozenPolicy]:
        """The members of all guests that are from runs."""
        return [each for members in self.guests.values() for each in members.values()]

    @property
    def descriptions(self) -> list[PolicyDescription]:
        """The descriptions of all the policies and guests that are known."""
        return [*self.policies.values(), *(each.description for each in self.guest_members)]

    @property
    def bots(self) -> list[str]:
        """The names of the bots that may fill `bot_slots`."""
        return sorted({bot for own in self.bot_slots.values() for bot in own})

    @property
    def trained_agents(self) -> list[TrainedAgent]:
        """Each agent that no bot plays, once with each policy that may play it."""
        return [
            TrainedAgent(agent, member, self.roles.get(agent))
            for agent, policy in self.assignment.items()
            if agent not in self.bot_slots
            for member in self.pools.get(policy, [policy])
        ]

    @property
    def playing_cores(self) -> int:
        """The number of runners that play at once, in all workers together."""
        resources = self.spec.resources
        return resources.runner_processes or resources.learner_count * self.path.playing_threads

    @property
    def shares_networks(self) -> bool:
        """Whether the runners act with their learner's own networks, and not with copies."""
        path = self.path
        is_apart = path.runner_processes or path.acting_device != path.device
        return not (is_apart or self.spec.algorithm.max_lag)

    @property
    def min_learners(self) -> int:
        """The fewest slots of an episode that a population must leave to learners."""
        return self.spec.population.min_learners if self.spec.population else 0

    @functools.cached_property
    def team_indices(self) -> dict[str | None, int]:
        """The index of each team, as `envs.description.team_indices` gives it."""
        return team_indices(self.teams)

    @property
    def agent_teams(self) -> tuple[int, ...]:
        """The index of each declared agent's team."""
        return tuple(self.team_indices[self.teams.get(agent)] for agent in self.assignment)

    def with_discovered_policies(self, descriptions: Mapping[str, Mapping[str, Any]]) -> "Plan":
        """Return the plan with the policies that a game with late spaces reported before a resume.

        `descriptions` are a checkpoint's. The game may take long to report those policies again.
        """
        if not self.has_late_spaces:
            return self
        algorithm = self.spec.algorithm
        stock = algorithm.network if isinstance(algorithm, StockSpec) else None
        policies = {
            name: PolicyDescription.model_validate(
                {**data, "network": stock or self.spec.network_for(name)}
            )
            for name, data in descriptions.items()
        }
        return dataclasses.replace(self, policies=policies)

    def in_game(self, env: EnvSpec | None) -> "Plan":
        """Return the plan with another `env` block, which has the same agents and spaces."""
        spec = self.spec.model_copy(update={"env": env}) if env else self.spec
        return dataclasses.replace(self, spec=spec)

    def can_use_values(self, policy: str, description: PolicyDescription) -> bool:
        """Return whether a policy learns from just the values that its acting network gives."""
        algorithm = self.spec.algorithm_for(policy)
        sees_more = algorithm.signals or description.traits.global_state_shape is not None
        return algorithm.needs.state_values and not (sees_more or self.is_frozen(policy))

    def acts_with_values(self, policy: str, description: PolicyDescription) -> bool:
        """Return whether acting computes the critic's values for a policy that is trained."""
        return self.path.values_from_acting and self.can_use_values(policy, description)

    def threads_for(self, descriptions: Iterable[PolicyDescription]) -> int:
        """Return the threads of a learner that has these policies."""
        has_late_images = self.has_late_spaces and any(each.images for each in descriptions)
        return self.path.image_threads if has_late_images else self.path.threads

    def is_frozen(self, policy: str) -> bool:
        """Return whether the policy's weights must not change."""
        patterns = ["*"] if self.spec.inference else self.spec.policies.frozen
        return any(matches(pattern, policy) for pattern in patterns)

    def policy_for(self, agent: AgentId) -> str:
        """Return the name of an agent's policy. Raise `RunError` for an agent that has none."""
        if agent in self.assignment:
            return self.assignment[agent]
        sharing = self.spec.policies.sharing
        policy = "shared" if sharing == "shared" else None
        if isinstance(sharing, dict):
            policy = first_match(sharing, str(agent))
        if policy not in self.policies:
            raise RunError(
                f"The agent {agent!r} has no policy, as it is not in the environment's "
                "`possible_agents`. List it there, or match it by a pattern in policies.sharing."
            )
        return str(policy)
