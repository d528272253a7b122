"""Several workers, each with rows of its own, learn what one would from all the rows."""

import numpy as np
import pytest
import torch

from harness.algorithms.common.minibatches import OnPolicyData
from harness.errors import RunError
from harness.methods import Algorithm, Distribution, Needs, Ppo, RewardModel
from harness.peers import ThreadGroup
from tests.harness.algorithms.batches import (
    batch_of,
    learn,
    learn_together,
    learning_for,
    signals_plan,
)

# Each worker's episodes in two updates. They are uneven, and some workers have none.
UPDATES = [[[0, 1, 2, 3], [], [4]], [[], [5, 6], [7, 8, 9]]]
WHOLE = {"algorithm.minibatch_size": 10_000, "algorithm.epochs": 2, "network.normalize": True}
REPLAY = {"algorithm.warmup": 0, "algorithm.minibatch_size": 24}
LSTM = {"network.lstm": 4, "network.sequence_length": 3, "network.previous_action": True}
REWARDS = "algorithm.intrinsic_rewards"


class Fitting(Algorithm):
    """A whole method with a joint loss in which all rows count alike, and a second optimiser."""

    class Settings(Algorithm.Settings):
        needs = Needs(team_batches=True, joint_loss=True)
        sees_all_agents = True

    def __init__(self, spec, networks, learner):
        super().__init__(spec, networks, learner)
        self.guess = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.sgd = torch.optim.SGD([self.guess], 0.1)

    def build_optimizer(self, parameters):
        matrices = [each for each in parameters if each.ndim == 2]
        return torch.optim.SGD(matrices, momentum=0.5)

    def prepare_batch(self, batch):
        return self.steps(batch)

    def minibatches(self, data, count, seed):
        return [data, data]

    def loss(self, minibatch, schedules):
        terms = []
        for name, steps in minibatch.items():
            network = self.networks[name]
            log_probs = Distribution(network(steps.inputs)[0], network.codec).logp(steps.actions)
            terms.append(-log_probs * steps.all.rewards.sum(1))
        self.sgd.zero_grad()
        (
            self.guess - torch.cat([each.rewards for each in minibatch.values()])
        ).square().mean().backward()
        self.sgd.step()
        return torch.cat(terms).mean()


class Tallying(RewardModel):
    def reward(self, steps):
        self.state["rows"] = self.state.get("rows", torch.zeros(1)) + len(steps)
        return steps.flat[:, 0]


def arrays(learning):
    states = learning.states().items()
    return {f"{name}/{key}": each for name, own in states for key, each in own.to_arrays().items()}


def assert_alike(together, alone=None):
    """Check that all workers have the same bits, and nearly those of a lone worker."""
    (first, statistics), *others = together
    ours = arrays(first)
    for other, theirs in others:
        np.testing.assert_equal(arrays(other), ours)
        assert theirs == statistics
    if alone:
        for key, expected in arrays(alone[0]).items():
            np.testing.assert_allclose(ours[key], expected, 2e-3, 2e-5, err_msg=key)
        for policy, expected in alone[1].items():
            found, expected = ({**each, "schedules": 0} for each in (statistics[policy], expected))
            assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def apart(plan):
    return learn_together(plan, *([batch_of(plan, own) for own in each] for each in UPDATES))


def alone(plan):
    return learn_together(
        plan, *([batch_of(plan, np.hstack(each).astype(int))] for each in UPDATES)
    )[0]


@pytest.mark.parametrize(
    ("overrides", "kernels"),
    [
        ({}, False),
        ({"algorithm.normalize_rewards": True, "network.agent_id": True}, True),
        (LSTM | {"algorithm.name": "appo"}, True),
        ({"algorithm.name": "mappo", "policies.sharing": "independent"}, True),
        ({"algorithm.name": "poca"}, False),
        ({REWARDS: {"name": "rnd", "epochs": 0, "gamma": 0.5, "until_reward_density": 1}}, False),
        ({REWARDS: "rare_colours"}, False),
    ],
)
def test_workers_learn_what_one_would_from_the_same_rows(overrides, kernels):
    plan = signals_plan(WHOLE | overrides, kernels, players=3, actions="hybrid", senses=["picture"])
    assert_alike(apart(plan), alone(plan))


def test_so_does_a_users_whole_method_with_its_own_optimisers():
    overrides = {"algorithm.name": f"{__name__}:Fitting", "policies.sharing": "independent"}
    plan = signals_plan(overrides, kernels=True)
    updates = [[batch_of(plan, own) for own in each] for each in UPDATES]
    del updates[0][2].fragments["agent_1"]
    whole = [batch_of(plan, np.hstack(each).astype(int)) for each in UPDATES]
    whole[0].fragments["agent_1"] = updates[0][0].fragments["agent_1"]
    together, (lone,) = (
        learn_together(plan, *updates),
        learn_together(plan, *zip(whole, strict=True)),
    )
    assert_alike(together)
    assert arrays(lone[0])["agent_0/helpers/own_guess"] > 1
    for key, expected in arrays(lone[0]).items():
        np.testing.assert_allclose(arrays(together[0][0])[key], expected, 1e-4, 1e-6, err_msg=key)


@pytest.mark.parametrize("network", [{}, LSTM])
def test_each_step_is_that_of_the_whole_minibatch_however_its_rows_are_spread(monkeypatch, network):
    """The last worker has fewer units than there are minibatches."""
    plan = signals_plan({"algorithm.minibatch_size": 6, "algorithm.epochs": 1} | network)
    batches = [batch_of(plan, own) for own in ([1, 2, 3, 4], [], [0])]
    dealt, shuffled_parts = {}, OnPolicyData.shuffled_parts

    def recording(data, *arguments):
        parts = shuffled_parts(data, *arguments)
        dealt[data._learner.rank] = parts
        return parts

    monkeypatch.setattr(OnPolicyData, "shuffled_parts", recording)
    together = learn_together(plan, batches)
    first = sum(map(len, dealt[0]))
    joined = [np.r_[a, first + b] for a, b in zip(dealt[0], dealt[2], strict=True)]
    assert min(map(len, dealt[2])) == 0
    assert max(map(len, joined)) - min(map(len, joined)) <= 1
    monkeypatch.setattr(OnPolicyData, "shuffled_parts", lambda *_: joined)
    ((lone, _),) = learn_together(plan, [batch_of(plan, [1, 2, 3, 4, 0])])
    for key, expected in arrays(lone).items():
        np.testing.assert_allclose(arrays(together[0][0])[key], expected, 2e-3, 2e-5, err_msg=key)


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm.name": "dqn"},
        {"algorithm.name": "sac", **LSTM},
        {"algorithm.name": "qmix", "policies.sharing": "independent"},
    ],
)
def test_each_worker_keeps_only_its_own_rows_and_the_warm_up_is_for_the_run(overrides):
    plan = signals_plan(REPLAY | overrides | {"algorithm.warmup": 40}, kernels=True)
    together = apart(plan)
    assert_alike(together)
    played = [sum(batch_of(plan, each[rank]).agent_steps for each in UPDATES) for rank in range(3)]
    algorithms = [next(iter(own.updaters.values())).algorithm for own, _ in together]
    assert [len(each.buffer) for each in algorithms] == played
    assert [each.gradient_share(None) for each in algorithms] == [
        3 * n / sum(played) for n in played
    ]
    assert next(iter(together[0][1].values()))["replay_size"] == sum(played)
    steps = {each.item() for key, each in arrays(together[0][0]).items() if key.endswith("/step")}
    assert steps == {(sum(played) - 40) // 16}


@pytest.mark.parametrize("name", ["dqn", "vdn"])
def test_the_size_of_the_replay_buffer_is_for_the_run(name):
    plan = signals_plan(REPLAY | {"algorithm.name": name, "algorithm.replay_size": 100})
    together = learn_together(plan, [batch_of(plan, range(20)), batch_of(plan, range(20, 40))])
    assert 60 < together[0][1]["shared"]["replay_size"] <= 100


def test_reward_models_that_learn_stay_equal():
    plan = signals_plan({REWARDS: ["rnd", "curiosity"], "algorithm.minibatch_size": 16})
    together = apart(plan)
    assert_alike(together)
    assert together[0][1]["shared"]["rnd_loss"] > 0


def test_each_workers_own_state_is_restored():
    plan = signals_plan({REWARDS: f"{__name__}:Tallying"})
    batches = [batch_of(plan, [0]), batch_of(plan, [1, 2])]
    workers = [own for own, _ in learn_together(plan, batches)]
    saved = {"kept": [entry for each in workers for entry in each.save()["kept"]]}
    group = ThreadGroup(2, take_turns=True)

    def resume(rank):
        learning = learning_for(plan, group.peers[rank], states=workers[0].states())
        assert learning.restore(saved, {})
        return learning._rewards["shared"].models["tallying"].model.state["rows"].item()

    assert group.run(resume) == [each.agent_steps for each in batches]


class Dividing(Ppo):
    """Has a term that is NaN on a single sequence, such as a borrowed one."""

    def loss_terms(self, minibatch, outputs, schedules):
        spread = minibatch.steps.agents.float().std(correction=0)
        return super().loss_terms(minibatch, outputs, schedules) | {"more": outputs.values / spread}


def test_borrowed_rows_count_for_nothing_even_if_their_loss_is_not_finite():
    plan = signals_plan(WHOLE | {"algorithm.name": f"{__name__}:Dividing"})
    (lone,) = learn_together(plan, [batch_of(plan, [0, 1])])
    assert_alike(learn_together(plan, [batch_of(plan, []), batch_of(plan, [0, 1])]), lone)


@pytest.mark.parametrize("kernels", [False, True])
def test_a_loss_that_is_not_finite_is_named(kernels):
    plan = signals_plan({}, kernels)
    batch = batch_of(plan, [0, 1])
    batch.fragments["shared"].steps["reward"][1] = np.inf
    with pytest.raises(RunError, match="The loss of policy shared is not finite"):
        learn(learning_for(plan), batch)
