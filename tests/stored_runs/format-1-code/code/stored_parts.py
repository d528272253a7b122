"""An encoder, and a shaping function that has a state."""

import torch


class Squares(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(shapes["observation"][0], 3)

    def forward(self, observations):
        return self.layer(observations["observation"].square())


def fading(rewards, observations, infos, context):
    calls = context.state["calls"] = context.state.get("calls", 0) + 1
    return {agent: reward + context.rng.random() / calls for agent, reward in rewards.items()}
