"""Algorithms, reward models, networks and scripts as a user writes them, with public names only."""

import math
import random
from collections import Counter

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from torch import nn

from harness.methods import (
    Algorithm,
    Distribution,
    Needs,
    Network,
    Ppo,
    RewardModel,
    Schedule,
    teammate_mean,
)
from tests.method_games import Pair


class Pulled(Ppo):
    """PPO with one more term, which pulls the policy towards action 0."""

    class Settings(Ppo.Settings):
        pull: Schedule = 0.0

    def loss_terms(self, minibatch, outputs, schedules):
        terms = super().loss_terms(minibatch, outputs, schedules)
        terms["pull_loss"] = -schedules["pull"] * outputs.logits.log_softmax(1)[:, 0]
        return terms


class Bookkeeper(Ppo):
    """Has a head that the loss trains, a model with its own optimiser, a state and random draws."""

    def __init__(self, spec, networks, learner):
        super().__init__(spec, networks, learner)
        self.head = nn.Linear(self.spaces().action_size, 1)
        self.models = {"reward": nn.Linear(self.spaces().observation_size, 1)}
        self.adam = torch.optim.Adam(self.models["reward"].parameters(), 0.01)
        self.state["steps"] = 0

    def loss_terms(self, minibatch, outputs, schedules):
        steps = minibatch.steps
        error = (self.models["reward"](steps.flat)[:, 0] - steps.rewards).square().mean()
        self.adam.zero_grad()
        error.backward()
        self.adam.step()
        self.state["steps"] += 1
        self.log("steps", self.state["steps"])
        noise = torch.rand(()) + random.random() + np.random.rand()
        terms = super().loss_terms(minibatch, outputs, schedules)
        return terms | {"head_loss": (self.head(outputs.logits)[:, 0] - noise).square()}


class TeamReinforce(Algorithm):
    """One loss over all policies: REINFORCE on the sum of everyone's rewards."""

    class Settings(Algorithm.Settings):
        needs = Needs(team_batches=True, joint_loss=True)
        sees_all_agents = True

    def prepare_batch(self, batch):
        return self.steps(batch)

    def minibatches(self, data, count, seed):
        return [data] * count

    def loss(self, minibatch, schedules):
        total = 0
        for name, steps in minibatch.items():
            network = self.networks[name]
            returns = steps.discounted_sums(steps.all.rewards.sum(1), self.spec.gamma)
            log_probs = Distribution(network(steps.inputs)[0], network.codec).logp(steps.actions)
            total = total - (log_probs * (returns - returns.mean())).mean()
        return total


class Recomputing(TeamReinforce):
    """Logs how far the network is from what it gave while acting, on rows in any order."""

    def minibatches(self, data, count, seed):
        return [data]

    def loss(self, minibatch, schedules):
        for name, steps in minibatch.items():
            some = steps[torch.randint(len(steps), (len(steps) // 2,))]
            network = self.networks[name]
            self.log("gap", (network(some.inputs)[0] - some.logits).abs().max())
            is_followed = torch.isin(torch.tensor(steps.next.rows), torch.tensor(steps.rows))
            later = steps[is_followed].next
            self.log("gap", (network(later.inputs)[0] - later.logits).abs().max())
        return super().loss(minibatch, schedules)


class Copying(TeamReinforce):
    def loss(self, minibatch, schedules):
        return self.network(dict(minibatch["shared"].inputs))[0].sum()


class Unfinished(Algorithm):
    def prepare_batch(self, batch):
        return batch


class Broadcast(Ppo):
    def loss_terms(self, minibatch, outputs, schedules):
        return {"policy_loss": outputs.values[:, None] - minibatch.value_targets}


class Clumsy(Ppo):
    def __init__(self, spec, networks, learner):
        super().__init__(spec, networks, learner)
        self.layer = nn.Linear(self.spaces().nothing, 1)


class Raises(Ppo):
    def loss_terms(self, minibatch, outputs, schedules):
        return 1 / 0


class Matching(RewardModel):
    """Pays an agent for taking the action that the first agent takes, or else `action`."""

    class Settings(RewardModel.Settings):
        sees_all_agents = True
        action: int | None = None

    def reward(self, steps):
        wanted = steps.all.actions[:, 0, 0] if self.spec.action is None else self.spec.action
        return (steps.actions[:, 0] == wanted).float()


class Learned(RewardModel):
    """Learns to predict the others' rewards, and pays noise."""

    class Settings(RewardModel.Settings):
        sees_all_agents = True

    def __init__(self, spec, spaces):
        super().__init__(spec, spaces)
        self.layer = nn.Linear(spaces.observation_size, 1)

    def reward(self, steps):
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.log("calls", self.state["calls"])
        return torch.rand(len(steps))

    def loss(self, steps):
        return (self.layer(steps.flat)[:, 0] - 1 - steps.all.rewards.sum(1)).square()


class Nosy(RewardModel):
    def reward(self, steps):
        return steps.all.rewards.sum(1)


class Column(RewardModel):
    def reward(self, steps):
        return steps.rewards[:, None]


class Gru(Network):
    """A GRU with one more head."""

    def __init__(self, spaces, width=16):
        super().__init__()
        self.state_size = width
        self.gru = nn.GRU(spaces.observation_size, width, batch_first=True)
        self.heads = nn.Linear(width, spaces.action_size + 2)

    def forward(self, inputs, state):
        features, state = self.gru(inputs["flat"], state[None].contiguous())
        outputs = self.heads(features)
        return {
            "logits": outputs[..., 2:],
            "value": outputs[..., 0],
            "guess": outputs[..., 1],
            "state": state[0],
        }


class Guessing(Ppo):
    """Trains `Gru`'s further head to give 3."""

    def loss_terms(self, minibatch, outputs, schedules):
        terms = super().loss_terms(minibatch, outputs, schedules)
        return terms | {"guess_loss": (outputs.extras["guess"] - 3).square()}


class Window(Network):
    """A transformer's attention over the last three observations, which are its memory."""

    def __init__(self, spaces):
        super().__init__()
        self.state_size = 3 * 8
        self.embed = nn.Linear(spaces.observation_size, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.heads = nn.Linear(8, spaces.action_size + 1)

    def forward(self, inputs, state):
        memory, features = state.reshape(-1, 3, 8), []
        for token in self.embed(inputs["flat"]).split(1, dim=1):
            memory = torch.cat([memory[:, 1:], token], dim=1)
            features.append(token + self.attention(token, memory, memory)[0])
        outputs = self.heads(torch.cat(features, dim=1))
        return {"logits": outputs[..., 1:], "value": outputs[..., 0], "state": memory.flatten(1)}


class Talking(Network):
    """CommNet: each agent hears the mean of its teammates' messages."""

    def __init__(self, spaces, talks=True, memory=False):
        super().__init__()
        self.has_messages = talks
        self.state_size = 16 * memory
        self.speak = nn.GRU(spaces.observation_size, 16, batch_first=True)
        self.heads = nn.Sequential(
            nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, spaces.action_size + 1)
        )

    def forward(self, inputs, state):
        own, after = self.speak(inputs["flat"], None if state is None else state[None].contiguous())
        heard = teammate_mean(own, inputs["team"]) if self.has_messages else 0 * own
        outputs = self.heads(torch.cat([own, heard], dim=2))
        result = {"logits": outputs[..., 1:], "value": outputs[..., 0]}
        return result if state is None else result | {"state": after[0]}


class Informed(Network):
    """Its critic sees the global state."""

    sees_global_state = True

    def __init__(self, spaces):
        super().__init__()
        self.actor = nn.Linear(spaces.observation_size, spaces.action_size)
        self.value = nn.Linear(math.prod(spaces.global_state), 1)

    def forward(self, inputs, state):
        assert "global_state" not in inputs
        return {"logits": self.actor(inputs["flat"])}

    def critic(self, inputs, outputs):
        return self.value(inputs["global_state"].flatten(2))[..., 0]


class Flattened(Informed):
    sees_global_state = False

    def __init__(self, spaces):
        Network.__init__(self)
        self.actor = nn.Linear(spaces.observation_size, spaces.action_size)

    def forward(self, inputs, state):
        return {"logits": self.actor(inputs["flat"])[:, 0]}


class Attending(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.embed = nn.Linear(1, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, observations):
        tokens = self.embed(torch.cat(list(observations.values()), dim=1)[..., None])
        return self.attention(tokens, tokens, tokens, need_weights=False)[0].flatten(1)


class Branching(Attending):
    def forward(self, observations):
        values = torch.cat(list(observations.values()), dim=1)
        return values * len(values)


class Secret(Pair):
    """Both are paid if `b` names the bit that only `a` sees."""

    length = 3

    def begin(self):
        self.bit = int(self.np_random.integers(2))
        return {"a": [2 * self.bit - 1, 1], "b": [0, 0, 1]}

    def play(self, actions):
        paid = float(actions["b"] == self.bit)
        return self.begin(), dict.fromkeys("ab", paid)


class Luck(Pair):
    """Both are paid a random amount, which only the global state shows."""

    state_space = gym.spaces.Box(-1, 1, (1,))

    def begin(self):
        self.luck = self.np_random.choice([-1, 1])
        return super().begin()

    def state(self):
        return np.float32([self.luck])

    def play(self, actions):
        return {"a": [], "b": []}, dict.fromkeys("ab", float(self.luck))


class TwoStep(Pair):
    """The game of Rashid et al. (2018). `a` chooses a sure 7, or a game that pays 8 or nearly 0."""

    length = 2
    state_space = gym.spaces.Box(0, 1, (3,))

    def begin(self):
        self.room = 0
        return self.views()

    def views(self):
        return {agent: [*self.state(), agent == "a"] for agent in "ab"}

    def state(self):
        return np.eye(3, dtype=np.float32)[self.room]

    def play(self, actions):
        paid = [0, 7, [[0, 1], [1, 8]][actions["a"]][actions["b"]]][self.room]
        self.room = self.room or 1 + actions["a"]
        return self.views(), dict.fromkeys("ab", float(paid))


class Repeated(Pair):
    """Ten rounds of the prisoner's dilemma. Each sees whether the other has just defected."""

    length = 10

    def begin(self):
        return {"a": [0], "b": [0]}

    def play(self, actions):
        a, b = actions["a"], actions["b"]
        pay = [[3, 0], [4, 1]]
        return {"a": [b], "b": [a]}, {"a": pay[a][b], "b": pay[b][a]}


class TitForTat:
    def act(self, observation):
        return int(observation[0])


class Constant:
    def __init__(self, action=1):
        self.action = action

    def act(self, observation):
        return self.action


class Walker:
    """Turns round and round in Melting Pot, and checks what it is given."""

    def __init__(self, agent, rng):
        assert agent.startswith("player_")
        self.steps = int(rng.integers(1))

    def act(self, observation):
        assert observation["RGB"].dtype == np.uint8
        assert observation["RGB"].shape[2] == 3
        self.steps += 1
        return 5 if self.steps > 2 else 6


def visits(rewards, observations, infos, bonus, context):
    """Counts its calls over the whole run."""
    counts = context.state.setdefault("counts", Counter())
    counts["calls", 1] += 1
    context.log("calls", counts["calls", 1])
    return {agent: bonus + 1e-3 * context.rng.random() for agent in rewards}


class Updates(RLlibCallback):
    def __init__(self, context, step=1):
        self.context = context
        self.step = step

    def on_train_result(self, **_):
        self.context.state["total"] = self.context.state.get("total", 0) + self.step
        self.context.log("total", self.context.state["total"])

    def on_checkpoint_saved(self, *, checkpoint, **_):
        (checkpoint.parents[1] / "total.txt").write_text(str(self.context.state.get("total")))


class Follower(Pair):
    """`b` sees `a`'s last action, and is paid for copying it. Nobody sees `b`'s."""

    length = 10

    def begin(self):
        self.last = 0
        return {"a": [1], "b": [0, 1]}

    def play(self, actions):
        paid = float(actions["b"] == self.last)
        self.last = actions["a"]
        return {"a": [1], "b": [0, 1, 2 * self.last - 1]}, {"a": 0, "b": paid}


# The overrides of a run that has each kind of a user's code.
EVERYTHING = {
    "network": {"module": f"{__name__}:Gru", "module_args": {"width": 8}},
    "algorithm.name": f"{__name__}:Guessing",
    "algorithm.learning_rate": 0.02,
    "algorithm.intrinsic_rewards": [{"name": f"{__name__}:Learned", "learning_rate": 0.2}],
    "shaping": {"function": f"{__name__}:visits", "function_args": {"bonus": 0.1}},
    "callbacks": {"name": f"{__name__}:Updates", "args": {"step": 2}},
}
