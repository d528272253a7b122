"""The small blocks on how a run starts, is saved, is watched and survives faults."""

from typing import Annotated, Any, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from harness.spec.quantities import ALL, Count, Flag, Text, WeightsChoice
from harness.spec.section import (
    PositiveCount,
    PositiveDuration,
    Reference,
    Section,
)


class CheckpointsSpec(Section):
    """The `checkpoints` block: how often to save, and how many checkpoints to keep."""

    # Whichever comes first, counted from the last checkpoint.
    every: PositiveDuration = 60.0
    every_env_steps: PositiveCount | None = None
    every_agent_steps: PositiveCount | None = None
    # So many of the latest, and as many of those written for a step count. Without it, three of
    # the former and all of the latter. Each policy's best is kept as well.
    keep: PositiveCount | None = None


class FaultsSpec(Section):
    """The `faults` block: when a simulator counts as hung, and how many restarts are allowed."""

    # The most runners and simulators that may be replaced in any period of `within` seconds.
    max_restarts: Annotated[Count, Field(ge=0)] = 3
    within: PositiveDuration = 3600.0
    # How long one step or reset may take before the simulator counts as hung.
    hang_timeout: PositiveDuration = 120.0


class InitSpec(Section):
    """The `init_from` block: the run whose weights the policies start from."""

    # A run folder, or the results of `mlagents-learn`. In a phase, by default the phase before.
    run: Text | None = None
    # ML-Agents' `.pt` files, by the names or patterns of policies. They come before those of `run`.
    checkpoints: dict[Text, Text] | None = None
    # From the results of `mlagents-learn`, also keep the step counts, the lessons and the ratings.
    progress: Flag | None = None
    weights: WeightsChoice = "latest"
    # Maps names or patterns of new policies to old policies. A policy that is left out starts
    # afresh. By default each takes the old policy of the same name, or the only old policy.
    policies: dict[Text, Text] | None = None
    # Load the layers that fit, and start the others afresh.
    partial: Flag = False

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"run": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        # With a run, the message comes later, and lists its checkpoints.
        if self.weights == ALL and not self.run:
            raise ValueError("a phase starts from one checkpoint, and not all. Give its env steps.")
        return self


class CallbackSpec(Section):
    """One member of `callbacks`: a class, and keyword arguments for its constructor."""

    name: Reference
    args: dict[Text, Any] = Field(default_factory=dict)

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _write(self, as_mapping: SerializerFunctionWrapHandler) -> Any:
        return as_mapping(self) if self.args else self.name
