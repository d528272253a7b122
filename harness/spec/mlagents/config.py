"""ML-Agents' trainer configuration, with the keys and defaults of its release 1.1.0."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from harness.spec.quantities import Count, Flag, Number, OneOrMany, Text, show
from harness.spec.section import PositiveCount, Section, Share, one_of, without_nulls

_Decay = Annotated[Text, one_of("constant", "linear")]
_NonNegative = Annotated[Number, Field(ge=0)]
# -1 is no limit.
_Limit = Annotated[Count, Field(ge=-1)]


def _even(size: int) -> int:
    if size % 2:
        raise ValueError("must be even, as it holds both halves of the LSTM's state.")
    return size


class Hyperparameters(Section):
    """A behaviour's `hyperparameters` for the `ppo` and `poca` trainers."""

    batch_size: PositiveCount = 1024
    buffer_size: PositiveCount = 10240
    learning_rate: _NonNegative = 3e-4
    learning_rate_schedule: _Decay = "linear"
    beta: _NonNegative = 5e-3
    beta_schedule: _Decay = "linear"
    epsilon: Annotated[Number, Field(gt=0)] = 0.2
    epsilon_schedule: _Decay = "linear"
    lambd: Share = 0.95
    num_epoch: PositiveCount = 3
    shared_critic: Flag = False

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return with_schedules(data)


def with_schedules(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Return the block with the schedules of beta and epsilon, which default to the rate's."""
    decay = hyperparameters.get("learning_rate_schedule") or "linear"
    return {"beta_schedule": decay, "epsilon_schedule": decay, **without_nulls(hyperparameters)}


class SacHyperparameters(Section):
    """A behaviour's `hyperparameters` for the `sac` trainer."""

    batch_size: PositiveCount = 128
    buffer_size: Annotated[Count, Field(ge=100)] = 50_000
    learning_rate: _NonNegative = 3e-4
    learning_rate_schedule: _Decay = "constant"
    buffer_init_steps: Annotated[Count, Field(ge=0)] = 0
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.005
    steps_per_update: Annotated[Number, Field(gt=0)] = 1.0
    init_entcoef: Annotated[Number, Field(gt=0)] = 1.0
    save_replay_buffer: Flag = False
    reward_signal_steps_per_update: Annotated[Number, Field(gt=0)] | None = None


def hyperparameters_of(trainer_type: object) -> type[Section]:
    """Return the class of the `hyperparameters` block for an unchecked `trainer_type`."""
    return SacHyperparameters if trainer_type == "sac" else Hyperparameters


class SelfPlay(Section):
    """A behaviour's `self_play` block."""

    save_steps: PositiveCount = 20_000
    # By default five times `save_steps`.
    team_change: PositiveCount | None = None
    swap_steps: PositiveCount = 2000
    window: PositiveCount = 10
    play_against_latest_model_ratio: Share = 0.5
    initial_elo: Number = 1200.0


class Memory(Section):
    """The `network_settings.memory` block, which adds an LSTM."""

    sequence_length: PositiveCount = 64
    memory_size: Annotated[PositiveCount, AfterValidator(_even)] = 128


class Network(Section):
    """A behaviour's `network_settings` block."""

    normalize: Flag = False
    hidden_units: Annotated[Count, Field(gt=0, le=16384)] = 128
    num_layers: Annotated[Count, Field(ge=0, le=100)] = 2
    vis_encode_type: Annotated[
        Text, one_of("simple", "nature_cnn", "resnet", "match3", "fully_connected")
    ] = "simple"
    memory: Memory | None = None
    goal_conditioning_type: Annotated[Text, one_of("hyper", "none")] = "hyper"
    deterministic: Flag = False


class LearnedSignal(Section):
    """The `reward_signals.curiosity` block, whose keys the other learned signals have too."""

    gamma: Share = 0.99
    strength: Number = 1.0
    learning_rate: _NonNegative = 3e-4
    network_settings: Network | None = None
    # The old name of `network_settings.hidden_units`. It counts only without that block.
    encoding_size: Annotated[Count, Field(gt=0, le=16384)] | None = None

    @property
    def network(self) -> Network:
        """The settings of its network."""
        return self.network_settings or Network(hidden_units=self.encoding_size or 128)


class Rnd(LearnedSignal):
    """The `reward_signals.rnd` block."""

    learning_rate: _NonNegative = 1e-4


class Gail(LearnedSignal):
    """The `reward_signals.gail` block."""

    demo_path: Text
    use_actions: Flag = False
    use_vail: Flag = False


class Cloning(Section):
    """A behaviour's `behavioral_cloning` block. For its counts, 0 is no limit."""

    demo_path: Text
    strength: _NonNegative = 1.0
    steps: Annotated[Count, Field(ge=0)] = 0
    samples_per_update: Annotated[Count, Field(ge=0)] = 0
    num_epoch: Annotated[Count, Field(ge=0)] = 0
    batch_size: Annotated[Count, Field(ge=0)] = 0


class Extrinsic(Section):
    """The `reward_signals.extrinsic` block, which is about the game's reward."""

    gamma: Share = 0.99
    strength: Number = 1.0
    # ML-Agents accepts these here, and uses them only for other signals.
    network_settings: Any = None
    encoding_size: Any = None


class RewardSignals(Section):
    """A behaviour's `reward_signals` block. Without `extrinsic`, the game's reward is not used."""

    extrinsic: Extrinsic | None = None
    curiosity: LearnedSignal | None = None
    rnd: Rnd | None = None
    gail: Gail | None = None

    @classmethod
    def with_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data or {"extrinsic": {}}

    @property
    def learned(self) -> dict[str, LearnedSignal]:
        """The signals besides the game's reward, by name."""
        return {name: each for name, each in self if isinstance(each, LearnedSignal)}


class Trainer(Section):
    """One behaviour's settings, or `default_settings`."""

    trainer_type: Annotated[Text, one_of("ppo", "poca", "sac")] = "ppo"
    hyperparameters: Any = Field(default_factory=dict, validate_default=True)
    self_play: SelfPlay | None = None
    network_settings: Network = Field(default_factory=Network)
    reward_signals: RewardSignals = Field(default_factory=RewardSignals)
    behavioral_cloning: Cloning | None = None
    init_path: Text | None = None
    max_steps: PositiveCount = 500_000
    time_horizon: PositiveCount = 64
    keep_checkpoints: PositiveCount = 5
    checkpoint_interval: PositiveCount = 500_000
    even_checkpoints: Flag = False
    summary_freq: Count | None = None
    threaded: Flag = False
    framework: Text | None = None

    @field_validator("hyperparameters")
    @classmethod
    def _of_its_trainer(cls, data: Any, info: ValidationInfo) -> Any:
        if "trainer_type" not in info.data:
            return data  # The error about `trainer_type` is enough.
        return hyperparameters_of(info.data["trainer_type"]).model_validate(data)


class SamplerParameters(Section):
    """The `sampler_parameters` of every type of sampler."""

    seed: Count = -1
    value: Number = 0.0
    min_value: Number = 0.0
    max_value: Number = 1.0
    mean: Number = 1.0
    st_dev: _NonNegative = 1.0
    intervals: list[tuple[Number, Number]] = Field(default=[(0.0, 1.0)], min_length=1)


_SAMPLER_KEYS = {
    "constant": {"value"},
    "uniform": {"min_value", "max_value"},
    "gaussian": {"mean", "st_dev"},
    "multirangeuniform": {"intervals"},
}


class Sampler(Section):
    """An environment parameter's fixed value or distribution."""

    sampler_type: Annotated[Text, one_of(*_SAMPLER_KEYS)]
    sampler_parameters: SamplerParameters

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        return {"sampler_type": "constant", "sampler_parameters": {"value": value}}

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        allowed = _SAMPLER_KEYS[self.sampler_type]
        given = self.sampler_parameters
        if foreign := sorted(given.model_fields_set - allowed - {"seed"}):
            raise ValueError(
                f"{self.sampler_type} takes {' and '.join(sorted(allowed))}, not {foreign[0]}."
            )
        if any(low > high for low, high in [(given.min_value, given.max_value), *given.intervals]):
            raise ValueError("has a minimum that is above its maximum. Swap them.")
        return self


class Criteria(Section):
    """A lesson's `completion_criteria` block."""

    behavior: Text
    measure: Annotated[Text, one_of("progress", "reward")] = "reward"
    threshold: Number = 0.0
    min_lesson_length: Annotated[Count, Field(ge=0)] = 0
    signal_smoothing: Flag = True
    require_reset: Flag = False

    @model_validator(mode="after")
    def _is_a_share(self) -> Self:
        if self.measure == "progress" and not 0 <= self.threshold <= 1:
            raise ValueError("a threshold of progress must lie between 0 and 1.")
        return self


class Lesson(Section):
    """One lesson of an environment parameter's curriculum."""

    name: Text
    value: Sampler
    completion_criteria: Criteria | None = None


class Curriculum(Section):
    """An environment parameter that changes from lesson to lesson."""

    curriculum: list[Lesson] = Field(min_length=1)

    @model_validator(mode="after")
    def _lessons_end(self) -> Self:
        for lesson in self.curriculum[:-1]:
            if lesson.completion_criteria is None:
                raise ValueError(f"{lesson.name} needs completion_criteria, or it never ends.")
        return self


class EnvSettings(Section):
    """The `env_settings` block. The spec checks the keys typed `Any`, and has their defaults."""

    env_path: Any = None
    env_args: Annotated[list[Any], OneOrMany] | None = None
    base_port: Any = None
    num_envs: Any = None
    num_areas: Any = None
    timeout_wait: Any = None
    seed: _Limit | None = None
    max_lifetime_restarts: _Limit | None = None
    restarts_rate_limit_n: _Limit | None = None
    restarts_rate_limit_period_s: PositiveCount | None = None


class EngineSettings(Section):
    """The `engine_settings` block. The spec checks its values, and has their defaults."""

    width: Any = None
    height: Any = None
    quality_level: Any = None
    time_scale: Any = None
    target_frame_rate: Any = None
    capture_frame_rate: Any = None
    no_graphics: Any = None
    no_graphics_monitor: Any = None


class CheckpointSettings(Section):
    """The `checkpoint_settings` block, whose keys stand for command-line flags."""

    run_id: Text | None = None
    results_dir: Text | None = None
    initialize_from: Text | None = None
    resume: Flag = False
    # The old name of `resume`.
    load_model: Flag = False
    force: Flag = False
    inference: Flag = False
    train_model: Flag = False


def check_device(name: str) -> str:
    """Return a torch device's name in lower case, or raise `ValueError` if it cannot be used."""
    if (device := name.lower()) in ("cpu", "mps", "cuda", "cuda:0"):
        return device
    if (index := device.removeprefix("cuda:")).isdecimal():
        raise ValueError(f"chooses a GPU. Set CUDA_VISIBLE_DEVICES={index}, and ask for cuda.")
    raise ValueError(f"must be cpu or cuda, not {show(name)}.")


class TorchSettings(Section):
    """The `torch_settings` block."""

    device: Annotated[Text, AfterValidator(check_device)] | None = None


class Config(Section):
    """A whole ML-Agents file."""

    default_settings: Trainer | None = None
    behaviors: dict[Text, Trainer] = Field(default_factory=dict)
    # Each is a `Curriculum` or a `Sampler`.
    environment_parameters: Annotated[dict[Text, Any], BeforeValidator(without_nulls)] = Field(
        default_factory=dict
    )
    env_settings: EnvSettings = Field(default_factory=EnvSettings)
    engine_settings: EngineSettings = Field(default_factory=EngineSettings)
    checkpoint_settings: CheckpointSettings = Field(default_factory=CheckpointSettings)
    torch_settings: TorchSettings = Field(default_factory=TorchSettings)
    debug: Flag = False
