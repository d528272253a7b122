"""Numbers that change as training goes on."""

import itertools
import math
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from harness.spec.quantities import Count, Number, Text, parse_number
from harness.spec.section import PositiveCount, Section, one_of


class Schedule(Section):
    """A number, a ramp `{start, end, over}`, or `{points: [[position, value], ...]}`."""

    start: Number | None = None
    end: Number | None = None
    # By default `stop.env_steps`, fixed when the run starts.
    over: PositiveCount | None = None
    points: list[tuple[Count, Number]] | None = None
    # The unit of positions, by default env steps. In `algorithm`, agent steps are one policy's.
    unit: Annotated[Text, one_of("env_steps", "agent_steps")] | None = None
    # The way from each corner to the next: by default a straight line, or half a cosine wave.
    shape: Annotated[Text, one_of("linear", "cosine")] | None = None

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        return {"points": value if isinstance(value, list) else [(0, parse_number(value))]}

    @classmethod
    def constant(cls, value: float) -> Self:
        """Return a schedule that always has this value."""
        return cls.model_construct(points=[(0, value)])

    @model_validator(mode="after")
    def _complete(self, info: ValidationInfo) -> Self:
        if self.points is not None:
            if (self.start, self.end, self.over) != (None, None, None):
                raise ValueError("takes either points, or start and end, not both.")
            steps = [env_steps for env_steps, _ in self.points]
            if not steps or steps[0] < 0 or any(a >= b for a, b in itertools.pairwise(steps)):
                raise ValueError("points must be [env_steps, value] pairs with rising env steps.")
            return self
        if self.start is None or self.end is None:
            raise ValueError("must be a number, or have both start and end, or have points.")
        if self.unit == "agent_steps" and self.over is None:
            raise ValueError("needs `over`, its length in agent steps.")
        over = self.over or (info.context or {}).get("env_steps")
        if over is None:
            raise ValueError("needs `over`, its length in env steps, as stop.env_steps is not set.")
        return self.model_copy(update={"over": over})

    @model_serializer(mode="wrap")
    def _write(self, as_mapping: SerializerFunctionWrapHandler) -> Any:
        return self.at(0) if len(self.corners()) == 1 else as_mapping(self)

    def corners(self) -> list[tuple[int, float]]:
        """Return the (position, value) pairs that the schedule passes through."""
        if self.points is not None:
            return self.points
        assert self.start is not None and self.end is not None and self.over is not None
        return [(0, self.start), (self.over, self.end)]

    def at(self, env_steps: int, agent_steps: int = 0) -> float:
        """Return the value at this point of the run. It is constant outside the corners."""
        corners = self.corners()
        position = agent_steps if self.unit == "agent_steps" else env_steps
        for (begin, first), (finish, last) in itertools.pairwise(corners):
            if position < finish:
                done, length = max(0, position - begin), finish - begin
                if self.shape == "cosine":
                    return first + (last - first) * math.sin(math.pi / 2 * done / length) ** 2
                return first + (last - first) * done / length
        return corners[-1][1]


def _within(lowest: float, highest: float, wording: str) -> AfterValidator:
    def check(schedule: Schedule) -> Schedule:
        for _, value in schedule.corners():
            if not lowest <= value <= highest:
                raise ValueError(f"must {wording}, not {value:g}.")
        return schedule

    return AfterValidator(check)


NonNegativeSchedule = Annotated[Schedule, _within(0, math.inf, "be 0 or more")]
PositiveSchedule = Annotated[Schedule, _within(math.ulp(0), math.inf, "be more than 0")]
ShareSchedule = Annotated[Schedule, _within(0, 1, "lie between 0 and 1")]
