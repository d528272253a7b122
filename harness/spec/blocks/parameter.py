"""A game's parameter, as the `env` block and lessons give it."""

import json
import random
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from harness.spec.quantities import Number
from harness.spec.section import Section


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"must be [low, high], but {bounds[0]:g} is above {bounds[1]:g}.")
    return bounds


_Range = Annotated[tuple[Number, Number], AfterValidator(_ordered)]


class Parameter(Section):
    """A fixed value, or a distribution from which each episode draws one."""

    value: Any = None
    uniform: _Range | None = None
    # [mean, standard deviation]
    gaussian: tuple[Number, Annotated[Number, Field(ge=0)]] | None = None
    # Uniform over the union of these ranges: a range is drawn in proportion to its width.
    ranges: Annotated[list[_Range], Field(min_length=1)] | None = None

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, cls) else {"value": value}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(setting is not None for _, setting in self) != 1:
            raise ValueError("must be a value, or have one of uniform, gaussian and ranges.")
        try:
            json.dumps(self.value, allow_nan=False, default=str)
        except ValueError:
            raise ValueError("cannot be logged with NaN or infinity. Use a large number.") from None
        return self

    @model_serializer(mode="wrap")
    def _write(self, as_mapping: SerializerFunctionWrapHandler) -> Any:
        is_bare = self.value is not None and not isinstance(self.value, dict)
        return self.value if is_bare else as_mapping(self)

    def draw(self, rng: random.Random) -> Any:
        """Return the value for one episode."""
        if self.gaussian:
            return rng.gauss(*self.gaussian)
        if self.uniform:
            return rng.uniform(*self.uniform)
        if self.ranges:
            widths = [high - low for low, high in self.ranges]
            return rng.uniform(*rng.choices(self.ranges, widths if any(widths) else None)[0])
        return self.value
