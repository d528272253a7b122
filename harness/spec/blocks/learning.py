"""The `policies` and `shaping` blocks: which policies learn, and from which rewards."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from envs.errors import suggest
from harness.spec.blocks.algorithms import AnyAlgorithmSpec
from harness.spec.blocks.network import NetworkSpec
from harness.spec.blocks.preferences import schedule_or_draw
from harness.spec.quantities import Count, Number, OneOrMany, Text, parse_name, parse_text, show
from harness.spec.schedule import Schedule
from harness.spec.section import Reference, Section, without_nulls

SHARING = ("shared", "independent", "by_role", "by_team")


def _parse_sharing(value: Any) -> str | dict[str, str]:
    if isinstance(value, dict) and value:
        return {parse_text(agent): parse_name(policy) for agent, policy in value.items()}
    if value not in SHARING:
        raise ValueError(
            f"{show(value)} is neither a mapping from agents to policies nor a way of sharing. "
            + suggest(value, SHARING)
        )
    return str(value)


class InequitySpec(Section):
    """Inequity aversion (Hughes et al., 2018). It is off with the default weights."""

    # The penalty for each unit by which others are ahead (envy) or behind (guilt).
    envy: Annotated[Any, schedule_or_draw("envy")] = Schedule.constant(0.0)
    guilt: Annotated[Any, schedule_or_draw("guilt")] = Schedule.constant(0.0)
    # The decay, per env step, of the smoothed rewards that are compared.
    memory: Annotated[Number, Field(ge=0, lt=1)] = 0.95


# The keys of `shaping` whose entries a lesson or an override changes one by one.
SHAPING_TABLES = ("bonuses", "function_args")


class ShapingSpec(Section):
    """The `shaping` block. In a lesson or an override, keys that are left out keep their values."""

    # The part of each reward that is pooled and split evenly.
    sharing: Annotated[Any, schedule_or_draw("sharing")] = None
    # What the reward of each other agent counts for, where one's own counts for 1.
    altruism: Annotated[Any, schedule_or_draw("altruism")] = None
    # Social value orientation, in degrees: 0 is selfish, 45 prosocial and -45 competitive.
    svo: Annotated[Any, schedule_or_draw("svo")] = None
    inequity: InequitySpec | None = None
    # Extra reward for each event of that name, to the agent that it is counted for.
    bonuses: Annotated[dict[Text, Schedule], BeforeValidator(without_nulls)] = Field(
        default_factory=dict
    )
    # The user's shaping function, which is applied last.
    function: Reference | None = None
    # Keyword arguments for it, or for its constructor if it is a class.
    function_args: dict[Text, Any] | None = None


class PolicyOverrides(Section):
    """The blocks that differ for some policies. The spec's top-level blocks fill in the rest."""

    network: NetworkSpec | None = None
    algorithm: AnyAlgorithmSpec | None = None
    shaping: ShapingSpec | None = None


class PoliciesSpec(Section):
    """The `policies` block: how agents share policies, and which are frozen or set apart."""

    # A mapping's keys are agents' ids or patterns such as `player_*`. The first match counts.
    sharing: Annotated[Any, PlainValidator(_parse_sharing)] = "shared"
    # Train so many independent members in place of each policy. Each episode draws who plays.
    pool: Annotated[Count, Field(ge=2, le=256)] | None = None
    # Names or patterns of policies that act but do not learn.
    frozen: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    # Keyed by policy name or pattern. The first match counts.
    overrides: Annotated[dict[Text, PolicyOverrides], BeforeValidator(without_nulls)] = Field(
        default_factory=dict
    )

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"sharing": value} if isinstance(value, str) else value
