"""All that is needed, besides weights, to rebuild a policy."""

from pydantic import BaseModel, ConfigDict

from harness.policy.spaces import Part
from harness.spec.learning import NetworkSpec

# The network's inputs besides the observation's parts.
AGENT_INDEX = "agent_index"
PREVIOUS_ACTION = "previous_action"


class PolicyDescription(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    network: NetworkSpec
    observations: tuple[Part, ...]
    actions: tuple[Part, ...]
    # All of the environment's agents, whichever policy they have, so that an agent keeps its
    # index when weights pass from one policy to another. Any other agent has the index after them.
    agents: tuple[str, ...]

    @property
    def images(self) -> list[Part]:
        """The parts that go through the convolutions."""
        return [part for part in self.observations if part.is_image and self.network.conv]

    def convolved_size(self, image: Part) -> tuple[int, int]:
        height, width, _ = image.shape
        for layer in self.network.conv:
            height, width = ((side - layer.kernel) // layer.stride + 1 for side in (height, width))
        return height, width
