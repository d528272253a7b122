"""The social preferences of `shaping`, each of which is a schedule or is drawn for each player."""

import math
import random
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from harness.spec.blocks.parameter import Parameter
from harness.spec.quantities import Number
from harness.spec.schedule import Schedule


class Preference(NamedTuple):
    """The values that a preference can have."""

    lowest: float
    highest: float
    wording: str
    # A network is shown the value times this.
    scale: float = 1.0


PREFERENCES = {
    "svo": Preference(-180, 180, "lie between -180 and 180 degrees", math.radians(1)),
    "sharing": Preference(0, 1, "lie between 0 and 1"),
    "altruism": Preference(0, 1, "lie between 0 and 1"),
    "envy": Preference(0, math.inf, "be 0 or more"),
    "guilt": Preference(0, math.inf, "be 0 or more"),
}


class Draw(Parameter):
    """A distribution of numbers, from which each player draws one in each episode."""

    value: Number | None = None
    choices: Annotated[list[Number], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(setting is not None for _, setting in self) != 1:
            raise ValueError("must have one of uniform, gaussian, ranges and choices.")
        return self

    def draw(self, rng: random.Random) -> Any:
        return rng.choice(self.choices) if self.choices else super().draw(rng)

    def landmarks(self) -> list[float]:
        """Return its choices, the ends of its ranges, or its mean."""
        ends = [end for each in self.ranges or () for end in each]
        return [*(self.choices or ()), *(self.uniform or ()), *ends, *(self.gaussian or ())[:1]]


def schedule_or_draw(name: str) -> PlainValidator:
    """Return the validator of the preference that has this name."""
    lowest, highest, wording, _ = PREFERENCES[name]

    def parse(value: Any, info: ValidationInfo) -> Schedule | Draw:
        if isinstance(value, dict) and not value.keys() & {"value", *Schedule.model_fields}:
            value = Draw.model_validate(value)
        if not isinstance(value, Draw):
            value = Schedule.model_validate(value, context=info.context)
        is_drawn = isinstance(value, Draw)
        for number in value.landmarks() if is_drawn else dict(value.corners()).values():
            if not lowest <= number <= highest:
                raise ValueError(f"must {wording}, not {number:g}.")
        return value

    return PlainValidator(parse)


def draw_preferences(draws: Mapping[str, Draw], seed: int) -> dict[str, float]:
    """Return a value within its bounds for each name. It depends only on its `Draw` and `seed`."""
    drawn = {name: each.draw(random.Random(f"{name} {seed}")) for name, each in draws.items()}
    return {n: min(max(v, PREFERENCES[n].lowest), PREFERENCES[n].highest) for n, v in drawn.items()}
