"""The `env` block: which game, and with which parameters."""

import random
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from envs.errors import suggest
from envs.meltingpot import SUBSTRATES
from envs.unity.settings import EDITOR_PORT, Settings
from harness.spec.quantities import Count, Flag, Number, OneOrMany, Text, show
from harness.spec.section import PositiveDuration, Reference, Section, one_of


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
    # Uniform over their union: a range is drawn in proportion to its width.
    ranges: Annotated[list[_Range], Field(min_length=1)] | None = None

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, cls) else {"value": value}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(setting is not None for _, setting in self) != 1:
            raise ValueError("must be a value, or have one of uniform, gaussian and ranges.")
        return self

    @model_serializer(mode="wrap")
    def _write(self, as_mapping: Any) -> Any:
        bare = self.value is not None and not isinstance(self.value, dict)
        return self.value if bare else as_mapping(self)

    def draw(self, rng: random.Random) -> Any:
        if self.gaussian:
            return rng.gauss(*self.gaussian)
        if self.uniform:
            return rng.uniform(*self.uniform)
        if self.ranges:
            widths = [high - low for low, high in self.ranges]
            return rng.uniform(*rng.choices(self.ranges, widths if any(widths) else None)[0])
        return self.value


class MeltingPotSpec(Section):
    kind: Literal["meltingpot"]
    substrate: Annotated[Text, one_of(*SUBSTRATES)]
    # One for each player. By default the substrate's standard ones.
    roles: Annotated[list[Text], Field(min_length=1, max_length=100)] | None = None
    # By default all that Melting Pot's scenarios permit.
    observations: Annotated[list[Text], OneOrMany] | None = None
    downsample: Flag = True
    deterministic: Flag = True

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {}


class CustomEnvSpec(Section):
    kind: Literal["custom"]
    factory: Reference
    args: dict[Text, Any] = Field(default_factory=dict)
    # Given to the environment's `set_parameters` before each episode.
    parameters: dict[Text, Parameter] = Field(default_factory=dict)


def _as_argument(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool | float) else value


_Port = Annotated[Count, Field(gt=0, le=65535)]
_Pixels = Annotated[Count, Field(gt=0, le=32768)]


class UnitySpec(Section):
    kind: Literal["unity"]
    # The build. Without one, the Editor is waited for.
    path: Annotated[Text, Field(min_length=1)] | None = None
    args: Annotated[list[Annotated[Text, BeforeValidator(_as_argument)]], OneOrMany] = Field(
        default_factory=list
    )
    # Names or patterns of those that are trained. Any others get actions of zero.
    behaviours: Annotated[list[Text], OneOrMany] = Field(default=["*"], min_length=1)
    # The game draws from the samplers itself.
    parameters: dict[Text, Parameter] = Field(default_factory=dict)
    side_channels: Annotated[list[Reference], OneOrMany] = Field(default_factory=list)
    # Players get this port and those after it. By default the system picks free ones.
    base_port: _Port | None = None
    editor_port: _Port = EDITOR_PORT
    # The first player keeps its graphics, and the others have none.
    no_graphics_monitor: Flag = False
    # `Settings` explains the rest.
    timeout: PositiveDuration = Settings.timeout
    num_areas: Annotated[Count, Field(gt=0, le=10**6)] = Settings.num_areas
    no_graphics: Flag = Settings.no_graphics
    width: _Pixels = Settings.width
    height: _Pixels = Settings.height
    quality_level: Annotated[Count, Field(ge=0, le=1000)] = Settings.quality_level
    time_scale: Annotated[Number, Field(gt=0, le=10**6)] = Settings.time_scale
    target_frame_rate: Annotated[Count, Field(ge=-1, le=10**6)] = Settings.target_frame_rate
    capture_frame_rate: Annotated[Count, Field(ge=0, le=10**6)] = Settings.capture_frame_rate


ENV_KINDS = ("meltingpot", "custom", "unity")


def expand_env(text: str) -> dict[str, str]:
    """What a bare value stands for."""
    return {"kind" if text == "unity" else "factory" if ":" in text else "substrate": text}


def kind_of(data: Any) -> Any:
    """The kind that an unchecked `env` block states or implies."""
    data = expand_env(data) if isinstance(data, str) else data
    if not isinstance(data, dict):
        return getattr(data, "kind", None)
    is_build = "path" in data and "substrate" not in data
    return data.get("kind") or (
        "custom" if "factory" in data else "unity" if is_build else "meltingpot"
    )


def _with_kind(data: Any) -> Any:
    if isinstance(data, Section):
        return data
    data = expand_env(data) if isinstance(data, str) else data
    if not isinstance(data, dict):
        raise ValueError("must be a mapping, such as {kind: meltingpot, substrate: clean_up}.")
    if (kind := kind_of(data)) not in ENV_KINDS:
        raise ValueError(f"the kind {show(kind)} is not known. {suggest(kind, ENV_KINDS)}")
    return {**data, "kind": kind}


EnvSpec = Annotated[
    MeltingPotSpec | CustomEnvSpec | UnitySpec,
    Field(discriminator="kind"),
    BeforeValidator(_with_kind),
]
