"""What a subclass of PPO is given: the hook on advantages, states that last, and a joint loss."""

import dataclasses

import numpy as np
import pytest
import torch

import harness
from harness.data.trajectories import TrainBatch, join
from harness.data.user_state import decode_state, encode_state
from harness.methods import Mappo, Needs, Ppo, RewardModel
from tests.harness.algorithms.batches import (
    batch_of,
    learn,
    learn_together,
    learning_for,
    record_advantages,
    signals_plan,
    worked_batch,
)
from tests.harness.algorithms.test_workers import LSTM, WHOLE, alone, apart, arrays, assert_alike
from tests.support import lines, method_game, same_arrays, weights

INDEPENDENT = {"policies.sharing": "independent"}
SIGNALS = {"env": {"factory": "tests.frozen_games:Signals", "args": {"players": 3}}}


def named(kind):
    return {"algorithm.name": f"{__name__}:{kind.__name__}"}


class Same(Ppo):
    def adjust_advantages(self, steps, schedules):
        self.log("threads", torch.get_num_threads())
        return super().adjust_advantages(steps, schedules)


class Empty(Ppo):
    pass


class Caring(Ppo):
    """Learns from the sum of everyone's advantages, and logs how far they are from TD errors."""

    class Settings(Ppo.Settings):
        sees_all_agents = True

    def adjust_advantages(self, steps, schedules):
        now, later = steps.all, steps.all_next
        errors = now.rewards + self.spec.gamma * later.values - now.values
        self.log("gap", (errors - now.advantages)[now.acted].abs().max())
        self.log("target_gap", (now.value_targets - now.values - now.advantages)[now.acted].abs())
        self.log("known", (now.advantages != 0).sum(1))
        return steps.standardised(now.advantages.sum(1))


class Counting(Ppo):
    """Counts each agent's decisions, which in some games gives the tick."""

    def adjust_advantages(self, steps, schedules):
        for _ in range(2):
            counts = steps.unroll("count", torch.add, torch.ones(len(steps), 1), 1)[:, 0]
        self.log("gap", (counts - 1 - steps.ticks).abs().max())
        return counts


class Joint(Ppo):
    class Settings(Ppo.Settings):
        needs = Needs(team_batches=True, joint_loss=True)


class Agreeing(Joint):
    """Draws two policies' values together."""

    def joint_terms(self, minibatches, outputs, schedules):
        (a, ours), (b, theirs) = minibatches.items()
        same = (ours.steps.episodes == theirs.steps.episodes) & (
            ours.steps.ticks == theirs.steps.ticks
        )
        self.log("aligned", same)
        return {"discord": 30 * (outputs[a].values - outputs[b].values).square() @ ours.weights}


def test_a_subclass_that_changes_nothing_learns_as_ppo_does_on_the_threads_it_may_have(
    train, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    game = {"env": {"substrate": "coins", "max_length": 30}}
    built_in, empty, same = (train(game | each) for each in ({}, named(Empty), named(Same)))
    assert same_arrays(weights(empty.folder), weights(built_in.folder))
    for name, expected in weights(built_in.folder).items():
        np.testing.assert_allclose(weights(same.folder)[name], expected, atol=1e-5)
    assert {line["policies"]["shared"]["threads"] for line in lines(same.folder)} == {1}


@pytest.mark.parametrize("sharing", ["shared", "independent"])
def test_the_loss_gets_what_the_hook_makes_of_everyones_advantages(monkeypatch, sharing):
    plan = signals_plan(named(Caring) | {"algorithm.gae_lambda": 0, "policies.sharing": sharing})
    seen = record_advantages(monkeypatch)
    learn(learning_for(plan), worked_batch(plan, [[5, 1, 0, 2], [0, 0, 5, -1]]))
    assert seen == dict.fromkeys([0, 1], pytest.approx({0: 1, 1: -1, 2: 1, 3: -1}))


@pytest.mark.parametrize("method", [{}, named(Same)])
@pytest.mark.parametrize(("floor", "size"), [(0, 1), (1, 1), (8, 0.25)])
def test_advantages_that_deviate_by_less_than_the_floor_stay_small(
    monkeypatch, method, floor, size
):
    plan = signals_plan(method | {"algorithm.gae_lambda": 0, "algorithm.advantage_floor": floor})
    seen = record_advantages(monkeypatch)
    learn(learning_for(plan), worked_batch(plan, [[5, 1], [1, 5]]))
    assert seen == {0: pytest.approx({0: size, 1: -size}), 1: pytest.approx({0: -size, 1: size})}


@pytest.mark.parametrize(
    "overrides",
    [
        INDEPENDENT | LSTM,
        INDEPENDENT | {"policies.frozen": "agent_2", "network.agent_id": True},
        LSTM | {"population.mix": {"learner": 1, "random": 1}, "network.agent_id": True},
        LSTM | {"self_play": {"save_every": 50}},
    ],
    ids=["independent", "frozen", "guests", "self-play"],
)
def test_every_agent_has_values_and_advantages_at_each_step(train, overrides):
    result = train(SIGNALS | named(Caring) | {"algorithm.gae_lambda": 0} | overrides)
    for line in lines(result.folder):
        logged = next(iter(line["policies"].values()))
        assert logged["known"] == 3
        assert max(logged["gap"], logged["target_gap"]) < 1e-5


def test_a_guests_rewards_are_normalised_like_the_policys(monkeypatch):
    overrides = {"algorithm.gae_lambda": 0, "algorithm.gamma": 0}
    plan = signals_plan(named(Caring) | overrides | {"algorithm.normalize_rewards": True})
    both = worked_batch(plan, [[8, -8, 8, -8], [8, 8, -8, -8]]).fragments["shared"]
    own, guest = (both.select(np.array([index])) for index in (0, 1))
    seen = record_advantages(monkeypatch)
    learn(learning_for(plan), TrainBatch({"shared": own}, {"shared": [guest]}))
    assert list(seen[0].values()) == pytest.approx([2**0.5, 0, 0, -(2**0.5)])


@pytest.mark.parametrize(
    "overrides",
    [named(Caring) | INDEPENDENT | LSTM, named(Joint) | INDEPENDENT | LSTM, named(Joint)],
    ids=["hook", "joint", "joint and shared"],
)
def test_workers_learn_what_one_would(overrides):
    plan = signals_plan(WHOLE | overrides, kernels=True, players=3)
    assert_alike(apart(plan), (alone(plan)[0], {}))


def test_a_joint_loss_allows_for_a_worker_that_lacks_one_policy():
    plan = signals_plan(WHOLE | named(Joint) | INDEPENDENT)
    first, second, whole = (batch_of(plan, each) for each in ([0, 1], [2], [0, 1, 2]))
    del second.fragments["agent_1"]
    whole.fragments["agent_1"] = first.fragments["agent_1"]
    ((lone, _),) = learn_together(plan, [whole])
    assert_alike(learn_together(plan, [first, second]), (lone, {}))


def test_a_joint_loss_is_the_sum_of_the_policies_losses():
    unclipped = WHOLE | INDEPENDENT | LSTM | {"algorithm.max_gradient_norm": 0}
    joint, separate = (alone(signals_plan(unclipped | each))[0] for each in (named(Joint), {}))
    for key, expected in arrays(separate).items():
        np.testing.assert_allclose(arrays(joint)[key], expected, 2e-3, 2e-5, err_msg=key)


def test_a_joint_term_trains_policies_on_the_same_env_steps(train):
    result = train(named(Agreeing) | INDEPENDENT | LSTM | {"stop.env_steps": 600})
    logged = [line["policies"]["agent_1"] for line in lines(result.folder)]
    assert {each["aligned"] for each in logged} == {1}
    assert logged[-1]["discord"] < logged[0]["discord"] / 3


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm.env_steps_per_update": 9, "resources.envs_per_runner": 3},
        {"algorithm": {"agent_steps_per_update": 40}, "resources.learners": 2} | INDEPENDENT,
    ],
)
def test_a_state_lasts_through_an_episode_and_a_resume(train, overrides):
    game = {"env": {"substrate": "coins", "max_length": 31}, "stop.env_steps": 45}
    result = train(game | overrides | named(Counting))
    train({"stop.env_steps": 135}, None, resume=result.folder)
    logged = [own for line in lines(result.folder) for own in line["policies"].values()]
    gaps = [own["gap"] for own in logged if "gap" in own]
    assert len(gaps) > 3
    assert set(gaps) == {0}


def test_a_state_goes_on_through_sequences_and_absences_and_to_another_worker(monkeypatch):
    plan = signals_plan(named(Counting))
    first, second, bystander = (learning_for(plan) for _ in range(3))

    def steps_from(tick):
        return worked_batch(plan, [[0, 1], [1, 0]], tick, True).fragments["shared"]

    learn(first, TrainBatch({"shared": join([steps_from(0), steps_from(2)])}))
    bystander.restore(first.save(), {})
    learn(bystander, batch_of(plan, [2]))
    stale, seen = bystander.save()["carried"], record_advantages(monkeypatch)
    learn(first, TrainBatch({"shared": steps_from(4).select(np.array([1]))}))
    saved = {"carried": [*first.save()["carried"], *stale]}
    second.restore(decode_state(encode_state(saved, "")), {})
    learn(second, TrainBatch({"shared": steps_from(6)}))
    assert seen == {0: {6: 5, 7: 6}, 1: {4: 5, 5: 6, 6: 7, 7: 8}}

    learn(second, worked_batch(plan, [[0, 1], [1, 0]], 8))
    assert [states for _, states in second.save()["carried"]] == [{}]


def test_a_memory_of_ones_own_is_unrolled_with_its_gradient():
    plan = signals_plan({})
    (ppo,) = (each.algorithm for each in learning_for(plan).updaters.values())
    steps, cell = ppo.steps(batch_of(plan, [3, 0, 5]))["shared"], torch.nn.GRUCell(4, 3)
    expected = []
    for tick, observation in zip(steps.ticks, steps.flat, strict=True):
        expected.append(cell(observation, expected[-1] if tick else None))
    results = steps.unroll("model", cell, steps.flat, 3), torch.stack(expected)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.sum(), cell.weight_hh) for r in results))


class Flat(Ppo):
    def adjust_advantages(self, steps, schedules):
        return steps.advantages[:, None]


class Partial(Ppo):
    def adjust_advantages(self, steps, schedules):
        return steps[:5].unroll("count", torch.add, torch.ones(5, 1), 1)


class Apart(Ppo):
    def joint_terms(self, minibatches, outputs, schedules):
        return {}


class Central(Mappo):
    class Settings(Mappo.Settings):
        needs = dataclasses.replace(Mappo.Settings.needs, joint_loss=True)


class Early(RewardModel):
    def reward(self, steps):
        return steps.advantages


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (named(Flat), r"for each of the 200 steps, not \[200, 1\]"),
        (named(Partial), "take all of a policy's steps"),
        (named(Apart), "joint_terms needs joint_loss"),
        (named(Central) | INDEPENDENT, "with joint_loss there are several policies"),
        (named(Central), "A central critic cannot have joint_loss"),
        ({"algorithm.intrinsic_rewards": f"{__name__}:Early"}, "after the reward models have run"),
        (
            named(Caring) | INDEPENDENT | {"policies.overrides.agent_1.algorithm": "dqn"},
            "no values or advantages for all who play as agent_1",
        ),
    ],
)
def test_a_mistake_is_named(train, overrides, message):
    with pytest.raises((harness.InputError, harness.RunError), match=message):
        train(overrides)


def test_the_hook_decides_what_is_learned(train):
    """Giving costs the giver, so it takes the other's advantage to learn it."""
    overrides = method_game("Dilemma") | INDEPENDENT | {"stop.env_steps": 1000}
    assert train(overrides | named(Caring)).return_per_capita > 1.8
