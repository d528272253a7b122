"""A stranger's algorithm needs one class, its settings and one row in the table.

QMIX spans several policies and uses the global state. RND adds a module and a reward to PPO.
"""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.algorithms.base import Algorithm
from harness.algorithms.dqn import action_values
from harness.algorithms.ppo import Ppo
from harness.spec.blocks.algorithm import AlgorithmSpec, Needs
from harness.spec.blocks.algorithms import ALGORITHMS, PpoSpec
from harness.spec.schedule import Schedule, ShareSchedule
from tests.method_games import Pair
from tests.support import last_checkpoint, lines, same_arrays, score

HERE = "tests.harness.algorithms.test_new_algorithms"


class Relay(Pair):
    """One step. Only `b` is paid: 1 if `a` names the bit that `a` sees, and 1 for its own action 1.

    So `a` can learn only through a loss that spans both policies.
    """

    state_space = gym.spaces.Box(0, 1, (3,))

    def begin(self):
        self.bit = int(self.np_random.integers(2))
        return {"a": [self.bit, 1 - self.bit], "b": [1]}

    def state(self):
        return np.float32([self.bit, 1 - self.bit, self.tick])

    def play(self, actions):
        return {"a": [], "b": []}, {"a": 0, "b": float(actions["a"] == self.bit) + actions["b"]}


class QmixSpec(AlgorithmSpec):
    implementation = f"{HERE}:Qmix"
    needs = Needs("greedy", False, team_batches=True, joint_loss=True, global_state=True)

    exploration: ShareSchedule = Schedule.constant(1.0)
    steps_per_update: int = 30


class Qmix(Algorithm):
    """QMIX with a linear mixer, for games of one step, which need no replay and no target."""

    def __init__(self, spec, networks, learner):
        super().__init__(spec, networks, learner)
        self.aux_modules = self.mixer = nn.Linear(*learner.global_state_shape, len(networks) + 1)

    def build_optimizer(self, parameters):
        return torch.optim.RMSprop(parameters)

    @classmethod
    def count_minibatches(cls, spec, batch, shards, agent_steps_before):
        return spec.steps_per_update

    def prepare_batch(self, batch):
        return batch.fragments

    def minibatches(self, data, count, seed):
        return iter([data] * count)

    def loss(self, minibatch, schedules):
        def decisions(fragment, column):
            return self.learner.tensor(column[fragment.is_decision()])

        values, rewards = [], []
        for name, fragment in minibatch.items():
            network = self.networks[name]
            inputs = {key: decisions(fragment, each) for key, each in fragment.inputs.items()}
            advantages, features, _ = network(inputs)
            actions = decisions(fragment, fragment.steps["action"]).long()
            values.append(action_values(network.values(features), [advantages], actions))
            rewards.append(decisions(fragment, fragment.steps["reward"]))
        mix = self.mixer(decisions(fragment, fragment.steps["global_state"]))
        total = mix[:, 0] + (mix[:, 1:].exp() * torch.stack(values, dim=1)).sum(1)
        loss = (total - sum(rewards)).square().mean()
        return loss, {"mixer_loss": loss}


class RndSpec(PpoSpec):
    implementation = f"{HERE}:Rnd"

    novelty_weight: float = 1.0


class Rnd(Ppo):
    """PPO with a bonus for observations on which a predictor fails to copy a random network."""

    def __init__(self, spec, networks, learner):
        super().__init__(spec, networks, learner)
        size = self.network.vector_size
        fixed = nn.Linear(size, 8).requires_grad_(False)
        self.aux_modules = nn.ModuleDict({"fixed": fixed, "predictor": nn.Linear(size, 8)})

    def novelty(self, inputs):
        vector = self.network.prepare(inputs).vector
        return (
            (self.aux_modules.predictor(vector) - self.aux_modules.fixed(vector)).square().mean(1)
        )

    def prepare_batch(self, batch):
        fragment = batch.fragments[self.policy]
        inputs = {key: self.learner.tensor(each) for key, each in fragment.inputs.items()}
        bonus = self.spec.novelty_weight * np.roll(self.novelty(inputs).detach().numpy(), -1)
        steps = {**fragment.steps, "reward": fragment.steps["reward"] + bonus}
        fragments = {self.policy: dataclasses.replace(fragment, steps=steps)}
        return super().prepare_batch(dataclasses.replace(batch, fragments=fragments))

    def loss(self, minibatch, schedules):
        loss, statistics = super().loss(minibatch, schedules)
        novelty = self.novelty(minibatch.observations).mean()
        return loss + novelty, {**statistics, "novelty": novelty}


@pytest.fixture(autouse=True)
def _table(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "qmix", QmixSpec)
    monkeypatch.setitem(ALGORITHMS, "rnd", RndSpec)


def test_a_joint_loss_trains_both_policies_and_resumes_with_its_mixer(train):
    algorithm = {"name": "qmix", "env_steps_per_update": 50, "learning_rate": 0.003}
    env = {"factory": f"{HERE}:Relay"}
    result = train({"algorithm": algorithm, "env": env, "policies.sharing": "independent"})
    policies = {name: harness.load_policy(folder) for name, folder in result.policies.items()}
    for bit in (0, 1):
        assert policies["a"].act({"a": np.float32([bit, 1 - bit, 0, 0])}) == {"a": bit}
    assert policies["b"].act({"b": np.float32([1, 0, 0, 0])}) == {"b": 1}
    assert lines(result.folder)[-1]["policies"]["b"]["mixer_loss"] < 0.05

    before = last_checkpoint(result.folder).policies["a"]
    assert before.aux_modules["weight"].shape == (3, 3)
    train({"stop.env_steps": 350, "algorithm.learning_rate": 0}, None, resume=result.folder)
    after = last_checkpoint(result.folder).policies["a"]
    assert same_arrays(before.aux_modules, after.aux_modules)
    assert after.optimizer["helpers.weight/step"] == 7 * 30
    assert "helpers.weight/square_avg" in after.optimizer


def test_an_intrinsic_reward_has_a_module_that_learns_and_is_kept(train):
    result = train({"algorithm.name": "rnd", "stop.env_steps": 1000})
    train({"stop.env_steps": 1100}, None, resume=result.folder)
    novelty = [line["policies"]["shared"]["novelty"] for line in lines(result.folder)]
    assert novelty == sorted(novelty, reverse=True)
    assert novelty[-1] < novelty[0] / 4
    assert score(result.policies["shared"], "envs.probes:Identity", episodes=3) == 10


def test_a_new_algorithms_keys_are_checked_like_any_other(train):
    with pytest.raises(harness.InputError, match="Did you mean 'novelty_weight'"):
        train({"algorithm.name": "rnd", "algorithm.novelty_wieght": 2})
