"""The members of `algorithm.intrinsic_rewards`, and the table that their names choose from."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, SerializeAsAny, ValidationInfo, WrapValidator, model_validator

from harness.spec.blocks.named import NamedSettings, find_settings, stored_name
from harness.spec.quantities import Count, Flag, Number, OneOrMany, Text, parse_text
from harness.spec.schedule import NonNegativeSchedule, Schedule
from harness.spec.section import PositiveCount, Share

_Widths = Annotated[list[Annotated[Count, Field(gt=0, le=16384)]], OneOrMany, Field(min_length=1)]


class RewardSpec(NamedSettings):
    """The keys of every reward model."""

    # Whether it reads only images of uint8 pixels.
    needs_pixels: ClassVar[bool] = False
    # Whether its own value is 0 after a termination. Otherwise ending an episode would cost all
    # the novelty that is still to come.
    is_episodic: ClassVar[bool] = True

    # The factor with which its reward is added to the one that the policy learns from.
    weight: Schedule = Schedule.constant(0.01)
    # The weight falls to 0 as the share of decisions that the game rewards rises to this.
    until_reward_density: Annotated[Number, Field(gt=0, le=1)] | None = None
    # The most that it adds at one step, after its weight.
    limit: Annotated[Number, Field(gt=0)] | None = None
    # With a discount of its own it is not added to the game's reward, but has its own value head.
    gamma: Share | None = None
    # Divide its reward by the root mean square of all that it has given so far.
    normalize: Flag = False
    learning_rate: NonNegativeSchedule = Schedule.constant(3e-4)
    # Passes over each update's experience. A fraction trains on that share of it.
    epochs: Annotated[Number, Field(ge=0, le=1000)] = 1.0
    # In agent steps of one policy, summed over all learners.
    minibatch_size: PositiveCount = 1024


class RndSpec(RewardSpec):
    """Random network distillation: a reward for observations that are seldom seen."""

    implementation = "harness.algorithms.rewards.rnd:Rnd"
    is_episodic = False

    normalize: Flag = True
    epochs: Annotated[Number, Field(ge=0, le=1000)] = 0.25
    hidden: _Widths = Field(default=[64, 64])


class CuriositySpec(RewardSpec):
    """The intrinsic curiosity module: a reward for consequences that are hard to predict."""

    implementation = "harness.algorithms.rewards.curiosity:Curiosity"
    is_episodic = False

    normalize: Flag = True
    hidden: _Widths = Field(default=[64, 64])
    # The forward model's share of the loss. The inverse model has the rest.
    forward_share: Share = 0.2


class GailSpec(RewardSpec):
    """Generative adversarial imitation: a reward for steps that pass for an expert's."""

    implementation = "harness.algorithms.rewards.gail:Gail"

    # A `.demo` or `.parquet` file, or a folder of either.
    demonstrations: Text
    hidden: _Widths = Field(default=[64, 64])
    # Whether the discriminator sees the actions, besides the observations.
    use_actions: Flag = False
    # Whether it has a variational bottleneck.
    vail: Flag = False


class RareColoursSpec(RewardSpec):
    """A reward for bringing a colour into view that is seldom seen. It has nothing to train."""

    implementation = "harness.algorithms.rewards.rare_colours:RareColours"
    needs_pixels = True

    # The factor by which its counts fade at each update.
    memory: Share = 0.99

    @model_validator(mode="after")
    def _has_no_training_keys(self) -> Self:
        for key in ("learning_rate", "epochs", "minibatch_size"):
            if getattr(self, key) != getattr(RewardSpec(name=self.name), key):
                raise ValueError(f"{self.name} only counts, so it has no use for `{key}`.")
        return self

    def schedules_at(self, env_steps: int, agent_steps: int) -> dict[str, float]:
        """Return only the weight, so that no learning rate is logged for it."""
        return {"weight": self.weight.at(env_steps, agent_steps)}


REWARD_MODELS: dict[str, type[RewardSpec]] = {
    "curiosity": CuriositySpec,
    "gail": GailSpec,
    "rare_colours": RareColoursSpec,
    "rnd": RndSpec,
}


def by_label(rewards: Sequence[RewardSpec]) -> dict[str, RewardSpec]:
    """Return the rewards by the names of their statistics: `my:NewReward` gives `new_reward`."""
    labelled = {}
    seen = Counter[str]()
    for reward in rewards:
        name = re.split(r"[:.]", reward.name)[-1]
        label = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
        seen[label] += 1
        labelled[label if seen[label] == 1 else f"{label}_{seen[label]}"] = reward
    return labelled


def _validate_by_name(block: Any, as_base_class: Any, info: ValidationInfo) -> Any:
    """Check a reward's block against the class that its name chooses."""
    block = {"name": block} if isinstance(block, str) else block
    if not isinstance(block, dict):
        return as_base_class(block)
    if block.get("name") is None:
        raise ValueError(f"needs a name: {', '.join(REWARD_MODELS)} or your own module:Class.")
    name = parse_text(block["name"])
    settings = find_settings(name, REWARD_MODELS, RewardSpec, "RewardModel")
    return settings.model_validate({**block, "name": stored_name(name)}, context=info.context)


AnyRewardSpec = Annotated[SerializeAsAny[RewardSpec], WrapValidator(_validate_by_name)]
