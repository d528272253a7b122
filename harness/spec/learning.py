"""The blocks that say who learns, with which network, by which rule and from which reward."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from envs.errors import suggest
from harness.spec.quantities import (
    Count,
    Flag,
    Number,
    OneOrMany,
    Text,
    parse_name,
    parse_text,
    show,
)
from harness.spec.schedule import NonNegativeSchedule, Schedule, ShareSchedule
from harness.spec.section import PositiveCount, Section, Share, one_of

SHARING = ("shared", "independent", "by_role", "by_team")

_Width = Annotated[Count, Field(gt=0, le=16384)]


def _sharing(value: Any) -> str | dict[str, str]:
    if isinstance(value, dict) and value:
        return {parse_text(agent): parse_name(policy) for agent, policy in value.items()}
    if value not in SHARING:
        raise ValueError(
            f"{show(value)} is neither a mapping from agents to policies nor a way of sharing. "
            + suggest(value, SHARING)
        )
    return str(value)


class PoliciesSpec(Section):
    # A mapping's keys are agents' ids or patterns such as `player_*`. The first match counts.
    sharing: Annotated[Any, PlainValidator(_sharing)] = "shared"
    # Names or patterns of policies that act but do not learn.
    frozen: Annotated[list[Text], OneOrMany] = Field(default_factory=list)

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"sharing": value} if isinstance(value, str) else value


class ConvLayer(Section):
    filters: _Width
    kernel: _Width
    stride: _Width = 1


_NETWORK_KINDS: dict[str, dict[str, Any]] = {
    "mlp": {},
    "lstm": {"hidden": [128], "lstm": 128},
    "conv": {
        "conv": [{"filters": 16, "kernel": 3}, {"filters": 32, "kernel": 3, "stride": 2}],
        "hidden": [128],
    },
    "deepmind": {
        "conv": [{"filters": 16, "kernel": 8, "stride": 8}, {"filters": 32, "kernel": 4}],
        "hidden": [64, 64],
        "lstm": 128,
        "previous_action": True,
    },
}


class NetworkSpec(Section):
    # A set of defaults for the keys below.
    kind: Annotated[Text, one_of(*_NETWORK_KINDS)] = "mlp"
    # Applied to each image. Without them, images are flattened.
    conv: list[ConvLayer] = Field(default_factory=list)
    hidden: Annotated[list[_Width], OneOrMany] = Field(default=[128, 128], min_length=1)
    activation: Annotated[Text, one_of("relu", "tanh")] = "relu"
    # Units of memory after the hidden layers; 0 for none.
    lstm: Annotated[Count, Field(ge=0, le=16384)] = 0
    # Agent steps through which gradients flow back in the LSTM.
    sequence_length: _Width = 32
    # Tell the network which agent it plays, so that agents who share it can take different jobs.
    agent_id: Flag = False
    previous_action: Flag = False
    # Scale flat inputs by their running mean and deviation.
    normalize: Flag = False
    # Whether the critic shares the actor's layers, or has a copy of its own.
    shared_trunk: Flag = True

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {**_NETWORK_KINDS.get(str(data.get("kind")).lower(), {}), **data}

    @model_validator(mode="after")
    def _is_of_its_kind(self) -> Self:
        # A resolved spec states every key, so changing only its kind would change nothing.
        for key in ("conv", "lstm"):
            if key in _NETWORK_KINDS[self.kind] and not getattr(self, key):
                raise ValueError(f"kind {self.kind} needs {key}. Set it to null for the default.")
        if self.kind == "mlp" and self.conv:
            raise ValueError("kind mlp has no conv layers. Remove them, or set kind: conv.")
        return self


class AlgorithmSpec(Section):
    name: Annotated[Text, one_of("ppo")] = "ppo"
    # Summed over all runners.
    env_steps_per_update: Annotated[Count, Field(gt=0, le=10**7)] = 2048
    epochs: PositiveCount = 2
    # In agent steps of one policy, summed over all learners.
    minibatch_size: PositiveCount = 1024
    learning_rate: NonNegativeSchedule = Schedule.constant(5e-4)
    # The weight of the entropy bonus.
    entropy: NonNegativeSchedule = Schedule.constant(0.01)
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    clip: Annotated[Number, Field(gt=0)] = 0.2
    value_weight: Annotated[Number, Field(ge=0)] = 0.5
    # 0 turns clipping off.
    max_gradient_norm: Annotated[Number, Field(ge=0)] = 0.5

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


def _without_removed(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if value is not None}


class ShapingSpec(Section):
    # The part of each reward that is pooled and split evenly. None is 0, or in a lesson, unchanged.
    sharing: ShareSchedule | None = None
    # Extra reward for each event of that name, to the agent that it is counted for.
    bonuses: Annotated[dict[Text, Schedule], BeforeValidator(_without_removed)] = Field(
        default_factory=dict
    )
