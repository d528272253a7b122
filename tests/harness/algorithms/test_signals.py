"""Rewards with their own discount, POCA's reward, and replay with a memory."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.algorithms.common.minibatches import OnPolicyData
from harness.algorithms.common.replay import WindowReplay
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.registry import algorithm_class
from harness.algorithms.step_source import StepSource
from harness.data.trajectories import Fragment, TrainBatch
from harness.policy.network import PolicyNetwork
from tests.support import lines, method_game, plan_of

KEY = "algorithm.intrinsic_rewards"
RND = {"name": "rnd", "gamma": 0.5}


def two_steps(**columns):
    """Return a fragment with one agent's two decisions, after which it terminated."""
    steps = {"action": np.zeros((3, 1)), "log_prob": np.zeros(3), "reward": [1, 2, 0], **columns}
    return Fragment(
        {"observation": np.eye(3, 4, dtype=np.float32)},
        {name: np.float32(each) for name, each in steps.items()},
        {"length": np.array([2]), "terminated": np.array([True])},
        None,
        1,
    )


@pytest.mark.parametrize(
    ("heads", "advantages"),
    [
        # The game's returns are 1 + 0.9 × 2 and 2. The signal's go on past the end, to its value of
        # 8: 4 + 0.5 × 8 = 8, and 6 + 0.5 × 8 = 10.
        ([1, 8], [(2.8 - 1) + (10 - 8), (2 - 1) + (8 - 8)]),
        # With baselines, the advantages are measured from those.
        ([1, 8, 2, 3], [(2.8 - 2) + (10 - 3), (2 - 2) + (8 - 3)]),
    ],
)
def test_each_signal_has_its_own_discount_and_their_advantages_add_up(heads, advantages):
    plan = plan_of({KEY: RND, "algorithm.gamma": 0.9, "algorithm.gae_lambda": 1})
    description = plan.policies["shared"]
    fragment = two_steps(**{"reward/rnd": [6, 4, 0]})
    source = StepSource(fragment, description, LearnerInfo(torch.device("cpu")))

    def critic(rows):
        return [lambda outputs: torch.tensor(heads).float().expand(len(outputs.values), -1)]

    data = OnPolicyData(source, PolicyNetwork(description), plan.spec.algorithm, critic)
    assert data.advantages[:2].tolist() == pytest.approx(advantages)
    (minibatch,) = data.minibatches([np.arange(2)])
    assert minibatch.value_targets.tolist() == pytest.approx([2.8, 2])
    assert minibatch.signal_targets.tolist() == [[10], [8]]


def test_sac_values_each_signal_apart_and_asks_for_its_reward_anew():
    overrides = {"algorithm": {"name": "sac", "gamma": 0.9, "intrinsic_rewards": RND}}
    plan = plan_of(overrides | method_game("Dilemma"))
    learner = LearnerInfo(torch.device("cpu"))
    learner.rewards_anew["shared"] = lambda own: (own.steps["reward/rnd"].fill(7), own)[1]
    spec = plan.spec.algorithm
    sac = algorithm_class(spec)(spec, {"shared": PolicyNetwork(plan.policies["shared"])}, learner)
    for head in sac.target.heads:
        torch.nn.init.zeros_(head.weight)
        head.bias.data[:] = torch.tensor([10.0, 0, 0, 4, 0, 0])
    buffer = sac.prepare_batch(TrainBatch({"shared": two_steps(**{"reward/rnd": [6, 4, 0]})}))
    minibatch = next(sac.minibatches(buffer, 1, seed=0))
    targets = sac.td_target(minibatch, temperatures=torch.zeros(2)).unique(dim=0)
    assert targets.tolist() == [[2, 7 + 0.5 * 4], [1 + 0.9 * 10, 7 + 0.5 * 4]]


@pytest.mark.parametrize("name", ["ppo", "mappo", "poca", "sac"])
def test_a_signal_with_its_own_value_is_learned_from(train, name):
    model = {"name": "tests.own_methods:Matching", "action": 1, "weight": 3, "gamma": 0.5}
    algorithm = {"name": name, "intrinsic_rewards": model, "learning_rate": 0.01, "gamma": 0}
    algorithm |= {"env_steps_per_update": 100, "minibatch_size": 50}
    if name == "sac":
        algorithm |= {"warmup": 100, "agent_steps_per_gradient": 8}
    result = train({"algorithm": algorithm, "stop.env_steps": 800})
    assert lines(result.folder)[-1]["policies"]["shared"]["matching_reward"] > 2.6
    assert result.return_per_capita < 4


def test_an_algorithm_with_one_value_refuses_a_second_discount():
    with pytest.raises(harness.InputError, match="dqn has one value, so rnd cannot"):
        plan_of({"algorithm": {"name": "dqn", "intrinsic_rewards": RND}})


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=6))
def test_a_window_is_a_whole_chunk_with_its_own_memory_however_the_ring_wraps(updates):
    replay, first = WindowReplay(25), 0
    for lengths in map(np.array, updates):
        numbers = first + np.arange((lengths + 1).sum(), dtype=np.float32)
        first += len(numbers)
        sequences = {"length": lengths, "terminated": lengths % 2 == 0}
        fragment = Fragment({}, {}, sequences, None, 4)
        starts = numbers[fragment.chunk_rows()[0][:, :1]]
        steps = {
            "action": numbers,
            "reward": fragment.by_row("terminated") & ~fragment.is_decision(),
        }
        replay.add(Fragment({"seen": numbers}, steps, sequences, starts, 4), 0.9, 1)
    if not len(replay):
        return
    drawn = replay.sample(40, np.random.default_rng(0))
    rows, is_real = drawn.chunk_rows()
    expected = drawn.memories + np.arange(rows.shape[1])
    assert (drawn.inputs["seen"][rows] == expected)[is_real].all()
    assert (drawn.memories >= first - 25).all()
    assert (drawn.steps["reward"][rows[:, -1]] == drawn.sequences["terminated"]).all()


@pytest.mark.learning
@pytest.mark.parametrize("name", ["dqn", "sac"])
@pytest.mark.parametrize(("lstm", "low", "high"), [(16, 0.95, 1), (0, 0.3, 0.7)])
def test_replay_with_a_memory_learns_the_memory_probe(train, cli, name, lstm, low, high):
    algorithm = {"name": name, "learning_rate": 0.005, "warmup": 200, "tau": 0.05, "gamma": 0.9}
    algorithm |= {"agent_steps_per_gradient": 12, "minibatch_size": 64}
    overrides = {"env": "envs.probes:Memory", "algorithm": algorithm, "stop.env_steps": 4000}
    overrides["evaluation"] = {"every_env_steps": 4000, "episodes": 100, "greedy": True}
    last = lines(train(overrides | {"network.lstm": lstm}).folder)[-1]
    assert low <= last["evaluation"]["own"]["focal_per_capita_return"] <= high
