"""All that is needed, besides weights, to rebuild a policy."""

from collections.abc import Sequence
from typing import Any, Self

import gymnasium as gym
from pydantic import BaseModel, ConfigDict

from harness.policy import spaces
from harness.policy.spaces import ActionCodec, Part
from harness.spec.algorithm import PolicyStyle
from harness.spec.network import NetworkSpec

# The network's inputs besides the observation's parts.
AGENT_INDEX = "agent_index"
PREVIOUS_ACTION = "previous_action"

# Both forms of the network have these: torch's, and the ONNX graph.
LOG_STD_RANGE = (-5, 2)
NORMALIZED_RANGE = (-5, 5)
VARIANCE_FLOOR = 1e-6
# Taken off the logit of what is masked. It is finite, so that a mask of all zeros masks nothing.
MASK_PENALTY = 1e4
ATTENTION_ROUNDS = 2


class PolicyDescription(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    network: NetworkSpec
    observations: tuple[Part, ...]
    actions: tuple[Part, ...]
    # All of the environment's agents, whichever policy they have, so that an agent keeps its
    # index when weights pass from one policy to another. Any other agent has the index after them.
    agents: tuple[str, ...]
    # It plays a Unity behaviour, and is exported as a model for Unity.
    is_for_unity: bool = False
    style: PolicyStyle = "stochastic"

    @classmethod
    def for_spaces(
        cls,
        network: NetworkSpec,
        observation_space: gym.Space,
        action_space: gym.Space,
        agents: Sequence[object] = (),
        is_for_unity: bool = False,
        style: PolicyStyle = "stochastic",
    ) -> Self:
        """Raises `ValueError` for spaces that no network can take."""
        actions = spaces.action_parts(action_space)
        choices = sum(ActionCodec(actions).branches)
        return cls(
            network=network,
            observations=spaces.observation_parts(observation_space, choices),
            actions=actions,
            agents=tuple(map(str, agents)),
            is_for_unity=is_for_unity,
            style=style,
        )

    @property
    def images(self) -> list[Part]:
        """The parts that go through the convolutions."""
        has_own = self.network.conv and not self.network.encoder
        return [part for part in self.observations if part.is_image and has_own]

    @property
    def tables(self) -> list[Part]:
        """The parts that go through attention."""
        has_own = self.network.attention and not self.network.encoder
        return [part for part in self.observations if part.is_table and has_own]

    @property
    def flat(self) -> list[Part]:
        """The parts that are flattened, and that the normaliser scales."""
        special = [*self.images, *self.tables]
        arrays = [part for part in self.observations if part.kind in ("numbers", "pixels")]
        return [part for part in arrays if part.size and part not in special]

    @property
    def choices(self) -> list[Part]:
        return [part for part in self.observations if part.kind == "choices"]

    @property
    def mask(self) -> Part | None:
        """The mask that is obeyed."""
        masks = (part for part in self.observations if part.kind == "mask")
        return next(masks, None) if self.network.action_masks else None

    def codec(self) -> ActionCodec:
        return ActionCodec(self.actions, self.network.action_scale)

    def convolved_size(self, image: Part) -> tuple[int, int]:
        height, width, _ = image.shape
        for layer in self.network.conv:
            height, width = layer.output_side(height), layer.output_side(width)
        return height, width

    def too_small_image(self) -> Part | None:
        return next((part for part in self.images if min(self.convolved_size(part)) < 1), None)

    def has_spaces_of(self, other: "PolicyDescription") -> bool:
        return self.model_copy(update={"network": other.network, "style": other.style}) == other

    def with_network(self, **changes: Any) -> Self:
        return self.model_copy(update={"network": self.network.model_copy(update=changes)})

    def action_mismatch(self, algorithm: str) -> str | None:
        """Return why the named algorithm, which set `style`, cannot learn these actions."""
        continuous = [part for part in self.actions if part.kind == "numbers" and part.size]
        if self.style == "greedy" and continuous:
            return f"{algorithm} cannot learn continuous actions. Use sac or ppo."
        bounds = [bound for part in continuous for bound in (*part.low, *part.high)]
        if self.style == "squashed" and any(b is None or abs(b) > spaces.NO_BOUND for b in bounds):
            return (
                f"{algorithm} needs bounds on every continuous action. Give them some, or use ppo."
            )
        return None
