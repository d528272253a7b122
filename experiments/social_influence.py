"""Social influence (Jaques et al., 2019), as an example of a user's own reward model."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.methods import RewardModel, Spaces, Steps


class SocialInfluence(RewardModel):
    """Pays an agent for how much its action changes what the others are expected to do next.

    It is for games with one branch of discrete actions, which all agents share.
    """

    class Settings(RewardModel.Settings):  # type: ignore[misc, valid-type]
        sees_all_agents = True
        width: int = 64

    def __init__(self, spec: Any, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        self.view = nn.Linear(spaces.observation_size, spec.width)
        self.own_action = nn.Parameter(torch.zeros(spaces.action_size, spec.width))
        self.head = nn.Linear(spec.width, spaces.agents * spaces.action_size)

    def predict(self, steps: Steps, actions: Tensor) -> Tensor:
        """Return the log-probabilities of everyone's next actions, if the agent took `actions`.

        `actions` is [rows, options], and the result is [rows, options, agents, actions].
        """
        hidden = (self.view(steps.flat)[:, None] + self.own_action[actions]).relu()
        return self.head(hidden).unflatten(2, (self.spaces.agents, -1)).log_softmax(3)

    def reward(self, steps: Steps) -> Tensor:
        """Return the sum over the others of KL(p(next | this action) ‖ p(next))."""
        every = torch.arange(self.spaces.action_size).expand(len(steps), -1)
        weights = steps.logits.log_softmax(1)[:, :, None, None]
        marginal = (weights + self.predict(steps, every)).logsumexp(1)
        taken = self.predict(steps, steps.actions.long())[:, 0]
        divergences = (taken.exp() * (taken - marginal)).sum(2)
        return (divergences * self.others(steps)).sum(1)

    def loss(self, steps: Steps) -> Tensor:
        """Return the cross-entropy of the others' next actions."""
        predicted = self.predict(steps, steps.actions.long())[:, 0]
        errors = -(predicted * steps.all_next.one_hot_actions).sum(2)
        return (errors * self.others(steps)).sum(1)

    def others(self, steps: Steps) -> Tensor:
        """Return [rows, agents]: true for the other agents that act at the next step."""
        return steps.all_next.acted.scatter(1, steps.agents[:, None], False)
