"""Each built-in algorithm's settings, and the table that `algorithm.name` chooses from."""

from typing import Annotated, Any

from pydantic import Field, SerializeAsAny, ValidationInfo, WrapValidator, field_validator

from harness.spec.blocks.algorithm import METHODS, AlgorithmSpec, GradientNorm, MaxLag, Needs
from harness.spec.blocks.named import find_settings, stored_name
from harness.spec.blocks.stock import StockSpec
from harness.spec.quantities import Count, Flag, Number
from harness.spec.schedule import NonNegativeSchedule, PositiveSchedule, Schedule, ShareSchedule
from harness.spec.section import PositiveCount, Share

_NSteps = Annotated[Count, Field(gt=0, le=1000)]


class PolicyGradientSpec(AlgorithmSpec):
    """The keys of the actor-critic methods that learn from fresh trajectories."""

    implementation = "harness.algorithms.ppo:Ppo"
    needs = Needs(
        supports_messages=True, supports_signals=True, state_values=True, takes_tiles=True
    )

    epochs: PositiveCount = 2
    # The weight of the entropy bonus.
    entropy: NonNegativeSchedule = Schedule.constant(0.01)
    gae_lambda: Share = 0.95
    # Agent steps after which an advantage relies on the critic alone.
    horizon: PositiveCount | None = None
    value_weight: Annotated[Number, Field(ge=0)] = 0.5
    # Advantages are divided by their deviation, or by this if it is larger.
    advantage_floor: Annotated[Number, Field(ge=0)] = 0.0


class PpoSpec(PolicyGradientSpec):
    """PPO: the policy gradient with a clipped probability ratio."""

    clip: PositiveSchedule = Schedule.constant(0.2)


class MappoSpec(PpoSpec):
    """MAPPO: PPO with a critic that sees the whole team."""

    implementation = "harness.algorithms.mappo:Mappo"
    needs = Needs(
        supports_own_network=False, supports_signals=True, team_batches=True, central_critic=True
    )

    # Whether the critic also sees the game's global state.
    global_state: Flag = False

    @property
    def requires_global_state(self) -> bool:
        return self.global_state or super().requires_global_state


class PocaSpec(PpoSpec):
    """MA-POCA: PPO on a team's reward, with a counterfactual baseline for each member."""

    implementation = "harness.algorithms.poca:Poca"
    needs = Needs(
        supports_own_network=False,
        supports_signals=True,
        team_batches=True,
        team_rewards=True,
        central_critic=True,
        # Its critic is a separate network.
        fixed_network={"shared_trunk": True},
    )


class AppoSpec(PpoSpec):
    """APPO: PPO on samples that lag behind the weights, corrected by V-trace."""

    max_lag: MaxLag = 2


class ImpalaSpec(PolicyGradientSpec):
    """IMPALA: the unclipped policy gradient on samples that lag, corrected by V-trace."""

    default_env_steps_per_update = 256

    max_lag: MaxLag = 2
    epochs: PositiveCount = 1
    gae_lambda: Share = 1.0


class OffPolicySpec(AlgorithmSpec):
    """The keys of the methods that learn from a replay buffer, with a target network."""

    default_env_steps_per_update = 256

    minibatch_size: PositiveCount = 128
    max_gradient_norm: GradientNorm = 10.0
    # In agent steps of one policy, summed over all learners.
    replay_size: Annotated[Count, Field(ge=100, le=10**9)] = 200_000
    # Agent steps to gather before the first gradient step.
    warmup: Annotated[Count, Field(ge=0)] = 1000
    agent_steps_per_gradient: Annotated[Number, Field(ge=0.001)] = 16.0
    # The number of rewards in a TD target, before it relies on the target network.
    n_step: _NSteps = 1
    # How far the target network moves towards the online one at each gradient step.
    tau: Annotated[Number, Field(gt=0, le=1)] = 0.005


class DqnSpec(OffPolicySpec):
    """DQN: Q-learning for discrete actions."""

    implementation = "harness.algorithms.dqn:Dqn"
    needs = Needs(policy_style="greedy")

    n_step: _NSteps = 3
    # Epsilon: the share of actions that are taken at random.
    exploration: ShareSchedule = Schedule.model_construct(
        start=1.0, end=0.05, over=50_000, unit="agent_steps"
    )


class VdnSpec(DqnSpec):
    """VDN: Q-learning for a team, whose value is the sum of its members'."""

    implementation = "harness.algorithms.vdn:Vdn"
    needs = Needs("greedy", supports_messages=True, team_batches=True, joint_loss=True)


class QmixSpec(VdnSpec):
    """QMIX: Q-learning for a team, whose value is a monotonic mix of its members'."""

    implementation = "harness.algorithms.qmix:Qmix"

    mixer_width: Annotated[Count, Field(gt=0, le=4096)] = 32
    # Whether the mixer sees the game's global state, or else all the members' observations. By
    # default it sees the state if there is one.
    global_state: Flag | None = None

    @property
    def requires_global_state(self) -> bool:
        return bool(self.global_state) or super().requires_global_state

    @property
    def takes_global_state(self) -> bool:
        return self.global_state is None or self.requires_global_state


class SacSpec(OffPolicySpec):
    """SAC: an off-policy actor-critic that also maximises entropy."""

    implementation = "harness.algorithms.sac:Sac"
    needs = Needs(
        policy_style="squashed",
        supports_own_network=False,
        supports_signals=True,
        # Its critics are separate networks, and tanh keeps its actions within their bounds.
        fixed_network={"shared_trunk": True, "action_scale": 1.0},
    )

    # The first weight of the entropy, which is then tuned.
    temperature: Annotated[Number, Field(gt=0)] = 0.2


ALGORITHMS: dict[str, type[AlgorithmSpec]] = {
    "ppo": PpoSpec,
    "mappo": MappoSpec,
    "poca": PocaSpec,
    "appo": AppoSpec,
    "impala": ImpalaSpec,
    "dqn": DqnSpec,
    "sac": SacSpec,
    "vdn": VdnSpec,
    "qmix": QmixSpec,
    "rllib": StockSpec,
}
DEFAULT_ALGORITHM = "ppo"


class _UnknownAlgorithmSpec(PpoSpec):
    """Stands in for a name that leads to no class, so that all mistakes are reported at once."""

    @field_validator("name")
    @classmethod
    def _refuse(cls, name: str) -> str:
        _find(name)
        return name


def _find(name: str) -> type[AlgorithmSpec]:
    return find_settings(name, {**ALGORITHMS, **METHODS}, AlgorithmSpec, "Algorithm")


def settings_class(name: object) -> type[AlgorithmSpec]:
    """Return the class for an unchecked `algorithm.name`. None stands for the default."""
    try:
        return _find(DEFAULT_ALGORITHM if name is None else str(name))
    except ValueError:
        return _UnknownAlgorithmSpec


def foreign_keys(name: object) -> set[str]:
    """Return the keys that other algorithms have, and that the named one lacks."""
    every_key = {key for settings in ALGORITHMS.values() for key in settings.model_fields}
    return every_key - settings_class(name).model_fields.keys()


def _validate_by_name(block: Any, as_base_class: Any, info: ValidationInfo) -> Any:
    """Check an `algorithm` block against the class that its name chooses."""
    block = {"name": block} if isinstance(block, str) else block
    if not isinstance(block, dict):
        return as_base_class(block)
    # Another algorithm's keys only draw a warning, so that --algo works on any spec.
    name = block.get("name")
    dropped = foreign_keys(name)
    own = {key: value for key, value in block.items() if key not in dropped}
    own["name"] = DEFAULT_ALGORITHM if name is None else name
    settings = settings_class(name)
    if settings is _UnknownAlgorithmSpec and ":" in str(name):
        # Any other key may be one of the class that could not be loaded.
        own = {key: value for key, value in own.items() if key in settings.model_fields}
    spec = settings.model_validate(own, context=info.context)
    return spec.model_copy(update={"name": stored_name(spec.name)})


# The type of an `algorithm` block: whichever subclass its name chooses.
AnyAlgorithmSpec = Annotated[SerializeAsAny[AlgorithmSpec], WrapValidator(_validate_by_name)]
