"""The settings that every algorithm has, and what an algorithm can ask of the harness."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from envs.references import resolve
from harness.spec.blocks.named import NamedSettings
from harness.spec.blocks.rewards import AnyRewardSpec, GailSpec, RewardSpec, by_label
from harness.spec.quantities import Count, Flag, Number, OneOrMany, Text
from harness.spec.schedule import NonNegativeSchedule, Schedule
from harness.spec.section import PositiveCount, Section, Share, one_of

# How a policy turns its network's outputs into actions. The values are stored in policy.json.
#   stochastic  It samples from logits, and from Gaussians whose deviations are parameters.
#   greedy      Its outputs are action values, and it takes the highest. Discrete actions only.
#   squashed    It samples, with deviations that depend on the observation, and applies tanh.
PolicyStyle = Literal["stochastic", "greedy", "squashed"]

# These keys govern sampling, which all the policies of a run share.
RUN_WIDE_KEYS = ("env_steps_per_update", "max_lag")

# The shipped methods that are written as a user's is, with their settings in their own files.
METHODS = {
    "happo": "harness.methods.happo:Happo",
    "advantage_alignment": "harness.methods.advantage_alignment:AdvantageAlignment",
}

MaxLag = Annotated[Count, Field(ge=0, le=100)]
GradientNorm = Annotated[Number, Field(ge=0)]
_UpdateSize = Annotated[Count, Field(gt=0, le=10**7)]


@dataclass(frozen=True)
class Needs:
    """What an algorithm requires. Runners, batching and checks read this, and never its name."""

    policy_style: PolicyStyle = "stochastic"
    # Whether it can train a network that has a memory, a user's whole network, and one of those
    # whose agents exchange messages.
    supports_memory: bool = True
    supports_own_network: bool = True
    supports_messages: bool = False
    # It learns from whole teams. Its policies are then updated together, and each batch also has
    # the trajectories of teammates that are not trained, such as guests.
    team_batches: bool = False
    # One instance, with one loss and one optimiser, trains all the policies that use it. This is
    # for a module that spans them, such as a mixer of Q-values. It needs `team_batches`.
    joint_loss: bool = False
    # Its policies learn in an order that is drawn for each update, as each depends on the last.
    sequential: bool = False
    # It can give an intrinsic reward a value head and a discount of its own.
    supports_signals: bool = False
    # Each agent's reward also has the sum of its teammates'.
    team_rewards: bool = False
    # The network's own value is only a part of its critic's.
    central_critic: bool = False
    # It learns from the values that the network's own critic gives each row. A runner may then
    # send those along, as `steps["value"]`.
    state_values: bool = False
    # It only selects rows of a fragment's images, so those may be `TiledImages`.
    takes_tiles: bool = False
    # Keys of the `network` block that it sets itself, with their values.
    fixed_network: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.joint_loss and not self.team_batches:
            raise ValueError("An algorithm with joint_loss must also ask for team_batches.")


class CloningSpec(Section):
    """The `algorithm.cloning` block: supervised steps on demonstrations, after each update."""

    # A `.demo` or `.parquet` file, or a folder of either.
    demonstrations: Text
    # Of its own optimiser. While it is 0, no steps are taken.
    learning_rate: NonNegativeSchedule = Schedule.constant(3e-4)
    epochs: Annotated[Count, Field(gt=0, le=1000)] = 3
    # The most decisions in an epoch. By default all that there are.
    samples: PositiveCount | None = None
    minibatch_size: PositiveCount = 256

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"demonstrations": value} if isinstance(value, str) else value


def _false_as_none(value: Any) -> Any:
    return None if value is False else value


class AlgorithmSpec(NamedSettings):
    """Base class of the `algorithm` block. Each algorithm has a subclass that adds its keys.

    This module does not import torch, so that a spec is checked at once.
    """

    needs: ClassVar[Needs] = Needs()
    # Whether RLlib's own runners and learners carry it out, in place of our workers.
    is_stock: ClassVar[bool] = False
    # The value of `env_steps_per_update` where the spec gives no size for an update.
    default_env_steps_per_update: ClassVar[int] = 2048

    # The size of an update, summed over all runners. Give one of the two. With agent steps, each
    # policy is updated whenever it has gathered that many.
    env_steps_per_update: _UpdateSize | None = None
    agent_steps_per_update: _UpdateSize | None = None
    # The number of updates by which sampling may run ahead of learning. With 0 they take turns.
    max_lag: MaxLag = 0
    # In agent steps of one policy, summed over all learners.
    minibatch_size: PositiveCount = 1024
    learning_rate: NonNegativeSchedule = Schedule.constant(5e-4)
    optimizer: Annotated[Text, one_of("adam", "muon")] = "adam"
    gamma: Share = 0.99
    # Multiplies the rewards that the algorithm learns from.
    reward_scale: Number = 1.0
    # Divide them by the running deviation of the discounted return, before any intrinsic reward.
    normalize_rewards: Flag = False
    intrinsic_rewards: Annotated[list[AnyRewardSpec], OneOrMany] = Field(default_factory=list)
    # In an override, `false` turns off what the top level has.
    cloning: Annotated[CloningSpec | None, BeforeValidator(_false_as_none)] = None
    # 0 turns gradient clipping off.
    max_gradient_norm: GradientNorm = 0.5
    # Of the learner's matrix products. The weights, the losses and acting stay in float32.
    precision: Annotated[Text, one_of("float32", "bfloat16")] = "float32"

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Add the default size of an update, unless one is given in agent steps."""
        if "agent_steps_per_update" in data:
            return data
        return {"env_steps_per_update": cls.default_env_steps_per_update, **data}

    @model_validator(mode="after")
    def _has_one_update_size(self) -> Self:
        if self.env_steps_per_update and self.agent_steps_per_update:
            raise ValueError(
                "takes env_steps_per_update or agent_steps_per_update. Set the other to null."
            )
        return self

    def load_class(self) -> Any:
        return resolve(METHODS[self.name]) if self.name in METHODS else super().load_class()

    def schedules_at(self, env_steps: int, agent_steps: int) -> dict[str, float]:
        """Return the value of each `Schedule`. A reward model's keys begin with its label."""
        values = super().schedules_at(env_steps, agent_steps)
        for label, reward in by_label(self.intrinsic_rewards).items():
            own = reward.schedules_at(env_steps, agent_steps)
            values |= {f"{label}_{key}": value for key, value in own.items()}
        if self.cloning:
            values["cloning_learning_rate"] = self.cloning.learning_rate.at(env_steps, agent_steps)
        return values

    @property
    def signals(self) -> dict[str, RewardSpec]:
        """The intrinsic rewards that have their own discount and value head, by label."""
        rewards = by_label(self.intrinsic_rewards).items()
        return {label: each for label, each in rewards if each.gamma is not None}

    @property
    def demonstrations(self) -> dict[str, str]:
        """The paths of the demonstrations that it learns from, by their keys within this block."""
        rewards = enumerate(self.intrinsic_rewards)
        owners = {"cloning": self.cloning, **{f"intrinsic_rewards.{i}": r for i, r in rewards}}
        return {
            f"{key}.demonstrations": owner.demonstrations
            for key, owner in owners.items()
            if isinstance(owner, CloningSpec | GailSpec)
        }

    @property
    def parts(self) -> list[NamedSettings]:
        """These settings, and those of its reward models."""
        return [self, *self.intrinsic_rewards]

    @property
    def requires_global_state(self) -> bool:
        """Whether it cannot train on a game that has no global state."""
        return any(each.sees_global_state for each in self.parts)

    @property
    def takes_global_state(self) -> bool:
        """Whether it learns from the game's global state, if there is one."""
        return self.requires_global_state
