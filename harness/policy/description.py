"""All that is needed, besides weights, to rebuild a policy."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import gymnasium as gym
import numpy as np
from pydantic import BaseModel, ConfigDict

from harness.policy import spaces
from harness.policy.spaces import ActionCodec, Part
from harness.spec.blocks.algorithm import AlgorithmSpec, PolicyStyle
from harness.spec.blocks.network import NetworkSpec
from harness.spec.blocks.preferences import PREFERENCES, Draw

# The network's inputs besides the observation's parts.
AGENT_INDEX = "agent_index"
PREVIOUS_ACTION = "previous_action"
# The game's own rewards to the agent since its previous decision.
PREVIOUS_REWARD = "previous_reward"
# Exported models have an input of this name, so it must not change.
RNN_STATE = "memory"
# int64: a number that teammates share who decide together. Only a user's network can take it.
TEAM = "team"
# Only a learner has it, and only a critic is given it.
GLOBAL_STATE = "global_state"
# The agent's own rewards in its episode, added up. A loop gives it to an actor whose state has it.
RETURN_SO_FAR = "return_so_far"

# The torch network and the ONNX graph share these constants.
LOG_STD_RANGE = (-5, 2)
NORMALIZED_RANGE = (-5, 5)
VARIANCE_FLOOR = 1e-6
LAYER_NORM_FLOOR = 1e-5
# Taken off a masked action's logit. It is finite, so that a mask of all zeros masks nothing.
MASK_PENALTY = 1e4
ATTENTION_ROUNDS = 2
# A cell encoder takes sin(speed × v + phase) of each channel's value v, from 0 to 255. The short
# waves set apart colours that differ little, as those of a pot with two or three tomatoes do.
CELL_WAVES = [(2 * math.pi / 512 * 4**n, phase) for n in range(4) for phase in (0, math.pi / 2)]
CELL_WIDTH = 32
MOST_CELLS = 1024


class StockTraits(BaseModel):
    """What RLlib needs, besides the config, to build a policy that its own algorithm trains."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    module_id: str
    # Every policy's agents and spaces, as `harness.rllib.stock.described` writes them.
    cast: str


class ShownPart(Part):
    """A number that a network takes like an observed one, though the game does not give it."""

    @classmethod
    def of(cls, *path: str) -> Self:
        """Return the part whose name has these words."""
        return cls(path=path, kind="numbers", shape=(1,), dtype="float32")

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))


def preference_inputs(values: Mapping[str, float]) -> dict[str, np.ndarray]:
    """Return a network's inputs, each [1, 1], for an agent that has these preferences."""
    scaled = {name: [[value * PREFERENCES[name].scale]] for name, value in values.items()}
    return {
        ShownPart.of("preferences", name).name: np.array(each, np.float32)
        for name, each in scaled.items()
    }


class ModuleTraits(BaseModel):
    """What a user's whole network has said about itself."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    state_size: int = 0
    has_messages: bool = False
    # The shape of the global state, if its critic sees that.
    global_state_shape: tuple[int, ...] | None = None
    # With messages: the index of each agent's team, in the order of `PolicyDescription.agents`.
    teams: tuple[int, ...] = ()
    # Whether its logits end with the log deviations of continuous actions, as RLlib's do.
    has_log_std: bool = False
    # With this, `network.module` names a config, and the policy has no `PolicyNetwork`.
    stock: StockTraits | None = None


class PolicyDescription(BaseModel):
    """A policy's network and spaces. Its fields are stored in policy.json."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    network: NetworkSpec
    observations: tuple[Part, ...]
    actions: tuple[Part, ...]
    # All of the environment's agents, whichever policy they have, so that an agent keeps its
    # index when weights pass from one policy to another. Any other agent has the index after them.
    agents: tuple[str, ...]
    # Whether it plays a Unity behaviour, and is exported as a model for Unity.
    is_for_unity: bool = False
    style: PolicyStyle = "stochastic"
    traits: ModuleTraits = ModuleTraits()
    # The social preferences that it is shown, with what they are drawn from outside training.
    preferences: dict[str, Draw] = {}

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
        """Return the description for these spaces. Raise `ValueError` if no network takes them."""
        actions = spaces.action_parts(action_space)
        mask_size = sum(ActionCodec(actions).branches)
        return cls(
            network=network,
            observations=spaces.observation_parts(observation_space, mask_size),
            actions=actions,
            agents=tuple(map(str, agents)),
            is_for_unity=is_for_unity,
            style=style,
        )

    @property
    def parts(self) -> list[Part]:
        """The observation's parts, and then those that it is shown."""
        return [*self.observations, *self.shown]

    @property
    def shown(self) -> list[Part]:
        """The agent's social preferences and its previous reward, as far as it is shown them."""
        paths = [("preferences", name) for name in self.preferences]
        rewards = [(PREVIOUS_REWARD,)] if self.network.previous_reward else []
        return [ShownPart.of(*path) for path in [*paths, *rewards]]

    @property
    def images(self) -> list[Part]:
        """The parts that go through the convolutions."""
        is_used = self.network.conv and not self.network.users_class
        return [part for part in self.observations if part.is_image and is_used]

    @property
    def pixel_images(self) -> list[Part]:
        """The images of uint8 pixels, whatever the network does with them."""
        return [part for part in self.observations if part.is_image and part.kind == "pixels"]

    @property
    def cell_count(self) -> int:
        """With `network.cells`: the number of pixels in its one image."""
        return math.prod(self.pixel_images[0].shape[:2])

    @property
    def own_cell(self) -> int:
        """With `network.cells`: the own cell's place among those, counted row by row."""
        height, width, _ = self.pixel_images[0].shape
        row, column = self.network.own_cell or (max(0, height - 2), width // 2)
        return row * width + column

    def why_no_cells(self) -> str | None:
        """Return why `network.cells` does not suit the observations, if it is set and does not."""
        if not self.network.cells:
            return None
        if [part.shape[2] for part in self.pixel_images] != [3]:
            return "needs exactly one image of uint8 pixels, with 3 channels. Set it to 0."
        height, width, _ = self.pixel_images[0].shape
        if self.cell_count > MOST_CELLS:
            return (
                f"takes each pixel for a cell, and {height}×{width} are more than {MOST_CELLS}. "
                "Downsample the image, or use conv."
            )
        row, column = self.network.own_cell or (0, 0)
        if row >= height or column >= width:
            return f"own_cell lies outside the image of {height}×{width}. Count from 0."
        return None

    @property
    def entity_parts(self) -> list[Part]:
        """The parts that go through attention."""
        is_used = self.network.attention and not self.network.users_class
        return [part for part in self.observations if part.is_entity_list and is_used]

    @property
    def flat(self) -> list[Part]:
        """The parts that are flattened, and that the normaliser scales."""
        special = [*self.images, *self.entity_parts]
        arrays = [part for part in self.parts if part.kind in ("numbers", "pixels")]
        return [part for part in arrays if part.size and part not in special]

    @property
    def discrete_parts(self) -> list[Part]:
        """The parts that are encoded as one-hot vectors."""
        return [part for part in self.observations if part.kind == "choices"]

    @property
    def mask(self) -> Part | None:
        """The action mask, if there is one and the network obeys masks."""
        masks = (part for part in self.observations if part.kind == "mask")
        return next(masks, None) if self.network.action_masks else None

    @property
    def input_names(self) -> list[str]:
        """The names of the network's inputs, without the LSTM's state."""
        further = {
            AGENT_INDEX: self.network.agent_id,
            PREVIOUS_ACTION: self.network.previous_action,
            TEAM: self.traits.has_messages,
        }
        return [*(part.name for part in self.parts), *filter(further.get, further)]

    @property
    def rnn_state_size(self) -> int:
        """The size of the memory, for the actor and any critic that has a separate one."""
        is_double = self.network.has_memory and not self.network.shared_trunk
        return self.actor_state_size * (2 if is_double else 1)

    @property
    def actor_state_size(self) -> int:
        """The size of the actor's memory: a user's, a minGRU's, or an LSTM's two halves."""
        network = self.network
        return self.traits.state_size or (
            network.hidden[0] if network.min_gru else 2 * network.lstm
        )

    @property
    def outputs_log_std(self) -> bool:
        """Whether the deviations of continuous actions depend on the observation."""
        return self.style == "squashed" or self.traits.has_log_std

    @property
    def has_kernels(self) -> bool:
        """Whether `harness.kernels` runs it: hidden layers on flat inputs, any cells and memory."""
        return (
            bool(self.flat and self.network.hidden)
            and self.flat == [part for part in self.parts if part.kind != "mask"]
            and sum(part.kind == "pixels" for part in self.flat) <= 1
            and not self.network.users_class
            and not (self.style == "squashed" and self.codec().continuous)
        )

    def convolves_by_tile(self, side: int) -> bool:
        """Return whether its first convolution sees each square tile of its images by itself."""
        if not self.images:
            return False
        first = self.network.conv[0]
        return (first.kernel, first.stride, first.residual_blocks) == (side, side, 0)

    def codec(self) -> ActionCodec:
        """Return the codec of the policy's actions, with the network's `action_scale`."""
        return ActionCodec(self.actions, self.network.action_scale)

    def convolved_size(self, image: Part) -> tuple[int, int]:
        """Return an image's height and width after the convolutions."""
        height, width, _ = image.shape
        for layer in self.network.conv:
            height, width = layer.output_side(height), layer.output_side(width)
        return height, width

    def too_small_image(self) -> Part | None:
        """Return the first image of which the convolutions would leave nothing, if any."""
        return next((part for part in self.images if min(self.convolved_size(part)) < 1), None)

    def has_spaces_of(self, other: "PolicyDescription") -> bool:
        """Return whether the two differ in nothing but their network, style and draws."""
        same = {"network": other.network, "style": other.style, "traits": other.traits}
        is_shown_alike = self.preferences.keys() == other.preferences.keys()
        alike = self.model_copy(update={**same, "preferences": other.preferences})
        return is_shown_alike and alike == other

    def plays_like(self, other: "PolicyDescription") -> bool:
        """Return whether the two have the same observations and actions."""
        return (self.observations, self.actions) == (other.observations, other.actions)

    def with_network(self, **changes: object) -> Self:
        """Return a copy with these keys of `network` changed."""
        return self.model_copy(update={"network": self.network.model_copy(update=changes)})

    def feed_forward(self, **changes: object) -> Self:
        """Return the same without a memory and without `agent_id`, for a critic or a reward."""
        return self.with_network(lstm=0, min_gru=False, agent_id=False, **changes)

    def mismatch(self, settings: AlgorithmSpec) -> str | None:
        """Return why the algorithm that set `style` cannot train this policy, if it cannot."""
        algorithm, needs = settings.name, settings.needs
        if self.traits.state_size and not needs.supports_memory:
            return f"{algorithm} learns from single steps, so it cannot train a memory. Use ppo."
        if self.traits.has_messages and not needs.supports_messages:
            return f"{algorithm} cannot train messages between teammates. Use ppo, vdn or qmix."
        for reward in settings.intrinsic_rewards:
            if reward.needs_pixels and not self.pixel_images:
                return f"{reward.name} needs an image of uint8 pixels to look at. Use rnd."
        continuous = [part for part in self.actions if part.kind == "numbers" and part.size]
        if self.style == "greedy" and continuous:
            return f"{algorithm} cannot learn continuous actions. Use sac or ppo."
        bounds = [bound for part in continuous for bound in (*part.low, *part.high)]
        if self.style == "squashed" and any(b is None or abs(b) > spaces.NO_BOUND for b in bounds):
            return (
                f"{algorithm} needs bounds on every continuous action. Give them some, or use ppo."
            )
        return None
