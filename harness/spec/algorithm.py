"""The `algorithm` block."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from harness.spec.quantities import Count, Number, Text
from harness.spec.schedule import NonNegativeSchedule, PositiveSchedule, Schedule
from harness.spec.section import PositiveCount, Section, Share, one_of

_UpdateSize = Annotated[Count, Field(gt=0, le=10**7)]


class AlgorithmSpec(Section):
    name: Annotated[Text, one_of("ppo")] = "ppo"
    # One of these, summed over all runners. With agent steps, each policy learns at its own pace.
    env_steps_per_update: _UpdateSize | None = None
    agent_steps_per_update: _UpdateSize | None = None
    epochs: PositiveCount = 2
    # In agent steps of one policy, summed over all learners.
    minibatch_size: PositiveCount = 1024
    learning_rate: NonNegativeSchedule = Schedule.constant(5e-4)
    # The weight of the entropy bonus.
    entropy: NonNegativeSchedule = Schedule.constant(0.01)
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    # Agent steps after which an advantage relies on the critic alone.
    horizon: PositiveCount | None = None
    # Multiplies the rewards that it learns from.
    reward_scale: Number = 1.0
    clip: PositiveSchedule = Schedule.constant(0.2)
    value_weight: Annotated[Number, Field(ge=0)] = 0.5
    # 0 turns clipping off.
    max_gradient_norm: Annotated[Number, Field(ge=0)] = 0.5

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data if "agent_steps_per_update" in data else {"env_steps_per_update": 2048, **data}

    @model_validator(mode="after")
    def _has_one_update_size(self) -> Self:
        if self.env_steps_per_update and self.agent_steps_per_update:
            raise ValueError(
                "takes env_steps_per_update or agent_steps_per_update. Set the other to null."
            )
        return self

    def schedules_at(self, env_steps: int, agent_steps: int) -> dict[str, float]:
        return {
            name: value.at(env_steps, agent_steps)
            for name, value in self
            if isinstance(value, Schedule)
        }
