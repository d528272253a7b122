"""The `env` block: which game, and with which parameters."""

import ipaddress
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    Field,
    SerializeAsAny,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from envs.errors import suggest
from envs.meltingpot.names import ENGINES, SUBSTRATES
from envs.unity.settings import EDITOR_PORT, Settings
from harness.redaction import is_variable
from harness.spec.blocks.algorithms import settings_class
from harness.spec.blocks.parameter import Parameter
from harness.spec.blocks.variant import VariantSpec
from harness.spec.quantities import Count, Flag, Number, OneOrMany, Text, show
from harness.spec.section import PositiveDuration, Reference, Section, one_of

_Folder = Annotated[Text, Field(min_length=1)]


class EnvSpec(Section):
    """Base class of the `env` block. Each kind of environment has a subclass with its own keys."""

    # The `harness.rollout.adapters.kind.EnvKind` that plays such games, as `module:Class`.
    implementation: ClassVar[str]
    # Whether the game reports its agents and spaces only while it runs, so that policies are
    # created during training.
    has_late_spaces: ClassVar[bool] = False

    kind: str

    @classmethod
    def spec_defaults(cls, data: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return this kind's defaults for other blocks, by block. `data` is the unchecked spec."""
        return {}

    def game_parameters(self) -> dict[str, Parameter]:
        """Return the parameters that the game is given, before any lesson changes them."""
        return {}

    @property
    def has_bot_slots(self) -> bool:
        """Whether bots play some of its agents."""
        return False

    @property
    def wanted_device(self) -> str:
        """Its `device`, if it is of a kind that can play on a GPU."""
        return getattr(self, "device", "auto")

    @property
    def fork_folder(self) -> str | None:
        """Its `fork`, if it is of a kind that can play one of Melting Pot."""
        return getattr(self, "fork", None)

    def references(self) -> list[str]:
        """Return the user's own code that this block names, each as `module:name`."""
        return []

    def changed_by(self, variant: VariantSpec) -> Self:
        """Return the block with a lesson's changes. Raise `ValueError` if it can take none."""
        raise ValueError("only a Melting Pot lesson has `env`. Use `parameters` for this game.")


def _check_module(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise ValueError(f"must be a module's name, such as my_game, not {show(name)}.")
    return name


class MeltingPotSpec(VariantSpec, EnvSpec):
    """A Melting Pot substrate, or a variant of one."""

    implementation = "harness.rollout.adapters.meltingpot:MeltingPotKind"

    # With `config` it is optional, and only says whose scenarios the run can be scored on.
    substrate: Annotated[Text, one_of(*SUBSTRATES)] | None = None
    # The user's module with `get_config` and `build`, like those of Melting Pot.
    config: Annotated[Text, AfterValidator(_check_module)] | None = None
    # The folder that holds a fork's `meltingpot` package. Resolving fills it in if it finds one.
    fork: _Folder | None = None
    # So many players, in the proportions of the substrate's standard roles.
    players: Annotated[Count, Field(gt=0, le=100)] | None = None
    # One role for each player. By default the substrate's standard roles.
    roles: Annotated[list[Text], Field(min_length=1, max_length=100)] | None = None
    # By default all that Melting Pot's scenarios permit.
    observations: Annotated[list[Text], OneOrMany] | None = None
    downsample: Flag = True
    deterministic: Flag = True
    # "auto" is the compiled engine wherever that plays the same game as DeepMind's Lua engine.
    engine: Annotated[Text, one_of(*ENGINES)] = "auto"
    # Where training plays. "auto" is the run's GPU, wherever that can and is faster.
    device: Annotated[Text, one_of("auto", "cpu", "cuda")] = "auto"
    # Train in this scenario's focal slots, beside its bots.
    scenario: Annotated[Text, AfterValidator(str.lower)] | None = None
    # The folder of the bots' models, or `download`.
    bots: Text | None = None

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        substrate = str(data.get("scenario")).lower().rpartition("_")[0]
        return {"substrate": substrate, **data} if substrate in SUBSTRATES else data

    @model_validator(mode="after")
    def _scenario_has_its_own_roles(self) -> Self:
        if self.scenario and (self.roles or self.players):
            key = "roles" if self.roles else "players"
            raise ValueError(f"a scenario has its own roles. Leave out `{key}` or `scenario`.")
        return self

    @model_validator(mode="after")
    def _names_a_game(self) -> Self:
        if not (self.substrate or self.config):
            raise ValueError("`substrate` is missing. Add it, as in {substrate: clean_up}.")
        return self

    def references(self) -> list[str]:
        return [f"{self.config}:get_config"] if self.config else []

    def changed_by(self, variant: VariantSpec) -> Self:
        given = variant.model_dump(exclude_none=True)
        if variant.components:
            before = self.components or {}
            merged = {key: before.get(key, {}) | own for key, own in variant.components.items()}
            given["components"] = before | merged
        return self.model_copy(update=given)

    @property
    def has_bot_slots(self) -> bool:
        return self.scenario is not None


class CustomEnvSpec(EnvSpec):
    """A user's own environment."""

    implementation = "harness.rollout.adapters.custom:CustomKind"

    factory: Reference
    args: dict[Text, Any] = Field(default_factory=dict)
    # Given to the environment's `set_parameters` before each episode.
    parameters: dict[Text, Parameter] = Field(default_factory=dict)
    # Whether an action mask is also taken from infos, and from spaces of other forms.
    find_masks: Flag = True
    # As for a substrate, for a factory that builds on Melting Pot.
    fork: _Folder | None = None

    def game_parameters(self) -> dict[str, Parameter]:
        return self.parameters

    def references(self) -> list[str]:
        return [self.factory]


def _as_argument(value: Any, as_text: Callable[[Any], str]) -> Any:
    if is_variable(value):
        return value
    return as_text(str(value).lower() if isinstance(value, bool | float) else value)


# A word of a player's command line, or the variable that holds it.
_Argument = SerializeAsAny[Annotated[Text, WrapValidator(_as_argument)]]
_Port = Annotated[Count, Field(gt=0, le=65535)]
_Pixels = Annotated[Count, Field(gt=0, le=32768)]


def _as_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise ValueError("must be an IP address of this machine, or 0.0.0.0 for all.") from None


class UnitySpec(EnvSpec):
    """A Unity ML-Agents game."""

    implementation = "harness.rollout.adapters.unity.kind:UnityKind"
    has_late_spaces = True

    # The build. Without one, the Editor is waited for.
    path: Annotated[Text, Field(min_length=1)] | None = None
    args: Annotated[list[_Argument], OneOrMany] = Field(default_factory=list)
    # Names or patterns of the behaviours to train. Any others get actions of zero.
    behaviours: Annotated[list[Text], OneOrMany] = Field(default=["*"], min_length=1)
    # A distribution is sent to the game, which draws from it.
    parameters: dict[Text, Parameter] = Field(default_factory=dict)
    side_channels: Annotated[list[Reference], OneOrMany] = Field(default_factory=list)
    # Players get this port and those after it. By default the system picks free ones.
    base_port: _Port | None = None
    editor_port: _Port = EDITOR_PORT
    editor_address: Annotated[Text, AfterValidator(_as_address)] = Settings.editor_address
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

    @classmethod
    def spec_defaults(cls, data: dict[str, Any]) -> dict[str, dict[str, Any]]:
        defaults: dict[str, dict[str, Any]] = {
            # A player is a process of its own, so the trainer can drive it without runners.
            "resources": {"runners": 0},
            "policies": {"sharing": "by_role"},
            "network": {"kind": "unity"},
        }
        algorithm = data.get("algorithm", {})
        algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
        if isinstance(algorithm, dict) and algorithm.get("env_steps_per_update") is None:
            # A scene has an unknown number of agents, so an update is sized by their decisions.
            env_steps = settings_class(algorithm.get("name")).default_env_steps_per_update
            defaults["algorithm"] = {"agent_steps_per_update": 5 * env_steps}
        if data.get("self_play") is not None:
            # A match's two sides have separate episodes, which need not begin together.
            defaults["self_play"] = {"swap_every": 2000}
        return defaults

    def game_parameters(self) -> dict[str, Parameter]:
        return self.parameters

    def references(self) -> list[str]:
        return self.side_channels


ENV_KINDS: dict[str, type[EnvSpec]] = {
    "meltingpot": MeltingPotSpec,
    "custom": CustomEnvSpec,
    "unity": UnitySpec,
}


def expand_env(text: str) -> dict[str, str]:
    """Return the `env` block that a bare value stands for."""
    return {"kind" if text == "unity" else "factory" if ":" in text else "substrate": text}


def spec_defaults_for(data: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the defaults that an unchecked spec's kind of environment sets in other blocks."""
    block = data.get("env")
    block = expand_env(block) if isinstance(block, str) else block
    settings = ENV_KINDS.get(str(_kind_name(block))) if isinstance(block, dict) else None
    return settings.spec_defaults(data) if settings else {}


def _kind_name(block: dict[str, Any]) -> Any:
    """Return the kind that an unchecked `env` block states, or that its keys imply."""
    if block.get("kind"):
        return block["kind"]
    if "factory" in block:
        return "custom"
    return "unity" if "path" in block and "substrate" not in block else "meltingpot"


def _validate_by_kind(block: Any, _: object, info: ValidationInfo) -> EnvSpec:
    """Check an `env` block against the class that its kind chooses."""
    if isinstance(block, EnvSpec):
        return block
    block = expand_env(block) if isinstance(block, str) else block
    if not isinstance(block, dict):
        raise ValueError("must be a mapping, such as {kind: meltingpot, substrate: clean_up}.")
    kind = _kind_name(block)
    if not isinstance(kind, str) or kind not in ENV_KINDS:
        raise ValueError(f"the kind {show(kind)} is not known. {suggest(kind, ENV_KINDS)}")
    return ENV_KINDS[kind].model_validate({**block, "kind": kind}, context=info.context)


# The type of an `env` block: whichever subclass its kind chooses.
AnyEnvSpec = Annotated[SerializeAsAny[EnvSpec], WrapValidator(_validate_by_kind)]
