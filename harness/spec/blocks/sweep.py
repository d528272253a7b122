"""The `sweep` block, which says what is tried and how, and the `substrates` of a suite."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from envs.errors import suggest
from envs.meltingpot.names import SUBSTRATES
from harness.spec.blocks.criteria import Metric
from harness.spec.patterns import matching
from harness.spec.quantities import Count, Number, OneOrMany, Text, show
from harness.spec.section import PositiveCount, Section, one_of, without_nulls

MAX_TRIALS = 10_000
_NOT_SWEPT = ("name", "seeds", "substrates", "sweep", "wandb", "format_version")


def substrates_named(pattern: str) -> list[str]:
    """Return the substrates that a name, a pattern or `all` stands for."""
    return matching("*" if pattern.lower() == "all" else pattern.lower(), SUBSTRATES)


def with_first_substrate(spec: dict[str, Any]) -> dict[str, Any]:
    """Return an unchecked suite with its first substrate in `env`, on which it is checked."""
    given, env = spec["substrates"], spec.get("env", {})
    if not isinstance(env, dict) or env.keys() & {"factory", "path"}:
        return spec
    patterns = given if isinstance(given, list) else [given]
    # A pattern that matches none is reported under its own key.
    first = [*(name for each in patterns for name in substrates_named(str(each))), *SUBSTRATES][0]
    return {**spec, "env": {**env, "substrate": first}}


def _as_substrates(patterns: list[str]) -> list[str]:
    for pattern in (each for each in patterns if not substrates_named(each)):
        around = f"*{pattern}*"
        remedy = f"Did you mean '{around}'?" if substrates_named(around) else ""
        raise ValueError(
            f"no substrate matches {show(pattern)}. {remedy or suggest(pattern, SUBSTRATES)}"
        )
    return list(dict.fromkeys(name for each in patterns for name in substrates_named(each)))


# Names or patterns, which become the names that they match.
Substrates = Annotated[list[Text], OneOrMany, Field(min_length=1), AfterValidator(_as_substrates)]


class Axis(Section):
    """The values that one key can take."""

    choices: Annotated[list[Any], Field(min_length=1)] | None = None
    uniform: tuple[Number, Number] | None = None
    log_uniform: tuple[Number, Number] | None = None
    # Both ends included.
    integers: tuple[Count, Count] | None = None

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"choices": value if isinstance(value, list) else [value]}

    @model_validator(mode="after")
    def _is_one_range(self) -> Self:
        if sum(setting is not None for _, setting in self) != 1:
            raise ValueError("must be a list, or have one of uniform, log_uniform and integers.")
        if self.choices is None and self.bounds[0] >= self.bounds[1]:
            raise ValueError("must be [low, high], with low below high.")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("log_uniform needs bounds above 0.")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        """The range's (low, high), or (0, 0) for a list of choices."""
        return self.uniform or self.log_uniform or self.integers or (0, 0)


class SchedulerSpec(Section):
    """The `sweep.scheduler` block: ASHA stops weak trials, and PBT replaces them."""

    name: Annotated[Text, one_of("asha", "pbt")]
    # For asha, the first rung: no trial is stopped earlier. For pbt, the length of a generation.
    env_steps: PositiveCount
    # For asha: one trial in this many passes a rung, and the next rung is this many times as far.
    reduction: Annotated[Number, Field(gt=1, le=1000)] | None = None
    # For pbt: the share of worst trials that is replaced, and of best trials that is copied.
    share: Annotated[Number, Field(gt=0, le=0.5)] | None = None

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        is_asha = str(data.get("name")).lower() == "asha"
        return {**({"reduction": 3} if is_asha else {"share": 0.25}), **data}

    @model_validator(mode="after")
    def _has_only_its_own_keys(self) -> Self:
        other = "share" if self.name == "asha" else "reduction"
        if getattr(self, other) is not None:
            raise ValueError(f"{self.name} has no use for `{other}`. Leave it out.")
        return self


class SweepSpec(Section):
    """The `sweep` block: the keys to vary, the search, and how trials are ranked."""

    # By key, as `--set` names it.
    parameters: Annotated[dict[Text, Axis], BeforeValidator(without_nulls), Field(min_length=1)]
    # By default `random` if `trials` is given, and else `grid`.
    search: Annotated[Text, one_of("grid", "random", "optuna")] = "grid"
    trials: Annotated[Count, Field(gt=0, le=MAX_TRIALS)] | None = None
    # Trials are ranked by this metric's mean over their final windows.
    metric: Metric = "return_per_capita"
    policy: Text | None = None
    goal: Annotated[Text, one_of("max", "min")] = "max"
    scheduler: SchedulerSpec | None = None

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {"search": "random", **data} if "trials" in data else data

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        for key in self.parameters:
            if key.partition(".")[0] in _NOT_SWEPT:
                raise ValueError(f"{key} cannot be swept. Leave it out of `parameters`.")
        ranges = [key for key, axis in self.parameters.items() if axis.choices is None]
        if self.search != "grid" and self.trials is None:
            raise ValueError(f"a search by {self.search} needs `trials`, the number to try.")
        if self.search == "grid" and ranges:
            raise ValueError(f"a grid needs a list for {ranges[0]}. Give one, or set `trials`.")
        if self.search == "grid" and self.trials is not None:
            raise ValueError("a grid tries every combination. Leave `trials` out.")
        if self.size > MAX_TRIALS:
            raise ValueError(
                f"the grid has {self.size:,} trials. Set `trials` to try some of them."
            )
        return self

    @property
    def size(self) -> int:
        """The number of trials."""
        return self.trials or math.prod(len(a.choices or ()) for a in self.parameters.values())

    @property
    def sign(self) -> int:
        """1 if higher scores are better, and -1 if lower ones are."""
        return 1 if self.goal == "max" else -1
