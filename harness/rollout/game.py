"""What the loop must know of the game that it plays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from envs.description import AgentId
from harness.data.plan import Plan
from harness.spec.blocks.environment import EnvSpec
from harness.spec.model import Spec


@dataclass(frozen=True)
class Game:
    """A game, and how it is played. It says nothing of who plays, or of what is learned."""

    # The run's. It names and describes the policies of behaviours that the game reports late.
    spec: Spec
    # The block that is played, which a lesson or a scenario may have changed.
    env: EnvSpec
    # The agents that the game declares.
    agents: tuple[AgentId, ...]
    # Returns the policy that the spec gives an agent.
    policy_for: Callable[[AgentId], str]
    teams: Mapping[AgentId, str]
    event_names: tuple[str, ...]
    # As in `Plan`.
    engine: str | None
    global_state_shape: tuple[int, ...] | None
    log_folder: str | None
    # Whether it is played through `Games`, and whether those give `TiledImages`.
    is_arrays: bool
    uses_tiles: bool
    # Whether its arrays come from a user's `Batch` instead.
    is_batch: bool
    # Whether a policy takes an action mask, which a user's game may keep in its infos.
    has_masks: bool
    # The bots that may play, in a scenario or a population.
    bots: tuple[str, ...] = ()

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """Return the game that a plan trains on."""
        parts = (part for each in plan.descriptions for part in each.observations)
        population = plan.spec.population
        return cls(
            spec=plan.spec,
            env=plan.spec.env,
            agents=tuple(plan.assignment),
            policy_for=plan.policy_for,
            teams=plan.teams,
            event_names=plan.event_names,
            engine=plan.engine,
            global_state_shape=plan.global_state_shape,
            log_folder=plan.log_folder,
            is_arrays=plan.path.arrays,
            uses_tiles=plan.path.tiles,
            is_batch=plan.is_batch,
            has_masks=any(part.kind == "mask" for part in parts),
            bots=(*plan.bots, *(population.bots.values() if population else ())),
        )
