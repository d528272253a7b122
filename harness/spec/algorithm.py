"""The `algorithm` block."""

from typing import Annotated, Any, Self

from pydantic import Field, model_serializer, model_validator

from harness.spec.quantities import Count, Number, Text
from harness.spec.schedule import NonNegativeSchedule, PositiveSchedule, Schedule, ShareSchedule
from harness.spec.section import PositiveCount, Section, Share, one_of

_UpdateSize = Annotated[Count, Field(gt=0, le=10**7)]

_POLICY_GRADIENT = {"epochs", "entropy", "gae_lambda", "horizon", "value_weight"}
_REPLAY = {"replay_size", "warmup", "agent_steps_per_gradient", "n_step", "tau"}
# The keys that only some algorithms have.
_OWN_KEYS = {
    **dict.fromkeys(["ppo", "mappo", "appo"], _POLICY_GRADIENT | {"clip"}),
    "impala": _POLICY_GRADIENT,
    "dqn": _REPLAY | {"exploration"},
    "sac": _REPLAY | {"temperature"},
}
_REPLAY_DEFAULTS = {"env_steps_per_update": 256, "minibatch_size": 128, "max_gradient_norm": 10}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "appo": {"max_lag": 2},
    "impala": {"max_lag": 2, "epochs": 1, "gae_lambda": 1, "env_steps_per_update": 256},
    "dqn": {**_REPLAY_DEFAULTS, "n_step": 3},
    "sac": _REPLAY_DEFAULTS,
}
ALGORITHMS = tuple(_OWN_KEYS)
# They govern sampling, which all policies share.
RUN_WIDE_KEYS = ("env_steps_per_update", "max_lag")


def foreign_keys(name: object) -> set[str]:
    """Those that belong only to other algorithms."""
    own = _OWN_KEYS.get(str(name or "ppo").lower())
    return set() if own is None else set().union(*_OWN_KEYS.values()) - own


class AlgorithmSpec(Section):
    name: Annotated[Text, one_of(*ALGORITHMS)] = "ppo"
    # One of these, summed over all runners. With agent steps, each policy learns at its own pace.
    env_steps_per_update: _UpdateSize | None = None
    agent_steps_per_update: _UpdateSize | None = None
    # By how many updates sampling may run ahead of learning. With 0 they take turns.
    max_lag: Annotated[Count, Field(ge=0, le=100)] = 0
    # In agent steps of one policy, summed over all learners.
    minibatch_size: PositiveCount = 1024
    learning_rate: NonNegativeSchedule = Schedule.constant(5e-4)
    gamma: Share = 0.99
    # Multiplies the rewards that it learns from.
    reward_scale: Number = 1.0
    # 0 turns clipping off.
    max_gradient_norm: Annotated[Number, Field(ge=0)] = 0.5

    epochs: PositiveCount = 2
    # The weight of the entropy bonus.
    entropy: NonNegativeSchedule = Schedule.constant(0.01)
    gae_lambda: Share = 0.95
    # Agent steps after which an advantage relies on the critic alone.
    horizon: PositiveCount | None = None
    value_weight: Annotated[Number, Field(ge=0)] = 0.5
    clip: PositiveSchedule = Schedule.constant(0.2)

    # In agent steps of one policy, summed over all learners.
    replay_size: Annotated[Count, Field(ge=100, le=10**9)] = 200_000
    # Agent steps to gather before the first gradient step, also after resuming.
    warmup: Annotated[Count, Field(ge=0)] = 1000
    agent_steps_per_gradient: Annotated[Number, Field(ge=0.001)] = 16.0
    # The rewards in a target, before it relies on the target network.
    n_step: Annotated[Count, Field(gt=0, le=1000)] = 1
    # How far the target network moves at each gradient step.
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.005
    # The share of choices that are made at random.
    exploration: ShareSchedule = Schedule.model_construct(
        start=1.0, end=0.05, over=50_000, unit="agent_steps"
    )
    # The entropy's first weight, which is then tuned.
    temperature: Annotated[Number, Field(gt=0)] = 0.2

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Another algorithm's keys draw a warning, so that --algo works on any spec."""
        name = data.get("name")
        defaults = {"env_steps_per_update": 2048, **_DEFAULTS.get(str(name).lower(), {})}
        if "agent_steps_per_update" in data:
            del defaults["env_steps_per_update"]
        return defaults | {key: data[key] for key in data if key not in foreign_keys(name)}

    @model_validator(mode="after")
    def _has_one_update_size(self) -> Self:
        if self.env_steps_per_update and self.agent_steps_per_update:
            raise ValueError(
                "takes env_steps_per_update or agent_steps_per_update. Set the other to null."
            )
        return self

    @model_serializer(mode="wrap")
    def _write(self, as_mapping: Any) -> Any:
        return {
            k: value for k, value in as_mapping(self).items() if k not in foreign_keys(self.name)
        }

    @property
    def replays(self) -> bool:
        return "replay_size" in _OWN_KEYS[self.name]

    def schedules_at(self, env_steps: int, agent_steps: int) -> dict[str, float]:
        return {
            key: value.at(env_steps, agent_steps)
            for key, value in self
            if isinstance(value, Schedule) and key not in foreign_keys(self.name)
        }
