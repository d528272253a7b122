"""The blocks that say who learns, and from which reward."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from envs.errors import suggest
from harness.spec.algorithms import AnyAlgorithmSpec
from harness.spec.network import NetworkSpec
from harness.spec.quantities import Number, OneOrMany, Text, parse_name, parse_text, show
from harness.spec.schedule import AngleSchedule, NonNegativeSchedule, Schedule, ShareSchedule
from harness.spec.section import Reference, Section

SHARING = ("shared", "independent", "by_role", "by_team")


def _sharing(value: Any) -> str | dict[str, str]:
    if isinstance(value, dict) and value:
        return {parse_text(agent): parse_name(policy) for agent, policy in value.items()}
    if value not in SHARING:
        raise ValueError(
            f"{show(value)} is neither a mapping from agents to policies nor a way of sharing. "
            + suggest(value, SHARING)
        )
    return str(value)


def without_removed(data: Any) -> Any:
    """In a table, an empty value takes its key out."""
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if value is not None}


class InequitySpec(Section):
    """Inequity aversion (Hughes et al., 2018). The defaults of its weights turn it off."""

    # The weights of others' being ahead, and of their being behind.
    envy: NonNegativeSchedule = Schedule.constant(0.0)
    guilt: NonNegativeSchedule = Schedule.constant(0.0)
    # What remains of past rewards at each env step, in the sums that are compared.
    memory: Annotated[Number, Field(ge=0, lt=1)] = 0.95


class ShapingSpec(Section):
    """What a lesson or a policy's override leaves out stays as it is."""

    # The part of each reward that is pooled and split evenly.
    sharing: ShareSchedule | None = None
    # Social value orientation, in degrees: 0 is selfish, 45 prosocial and -45 competitive.
    svo: AngleSchedule | None = None
    inequity: InequitySpec | None = None
    # Extra reward for each event of that name, to the agent that it is counted for.
    bonuses: Annotated[dict[Text, Schedule], BeforeValidator(without_removed)] = Field(
        default_factory=dict
    )
    # The user's own, which has the last word.
    function: Reference | None = None


class PolicyOverrides(Section):
    """Written as what differs from the spec's own blocks, which fill in the rest."""

    network: NetworkSpec | None = None
    algorithm: AnyAlgorithmSpec | None = None
    shaping: ShapingSpec | None = None


class PoliciesSpec(Section):
    # A mapping's keys are agents' ids or patterns such as `player_*`. The first match counts.
    sharing: Annotated[Any, PlainValidator(_sharing)] = "shared"
    # Names or patterns of policies that act but do not learn.
    frozen: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    # By names or patterns of policies. The first match counts.
    overrides: Annotated[dict[Text, PolicyOverrides], BeforeValidator(without_removed)] = Field(
        default_factory=dict
    )

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"sharing": value} if isinstance(value, str) else value
