"""Policies that act in one pass and learn side by side do what they would have done alone."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.ensemble import Ensemble, is_plain
from harness.policy.forward import TorchForward
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.algorithms import ALGORITHMS
from harness.spec.blocks.network import NetworkSpec
from harness.training import learners
from harness.training.rllib import learner
from harness.training.threads import ThreadPlan
from tests.games import Mixed
from tests.harness.rollout.test_trajectories import roll_out, start_runner
from tests.support import game, same_arrays, weights

INDEPENDENT = {"policies.sharing": "independent"}
SEEN = {
    "picture": gym.spaces.Box(0, 255, (4, 5, 3), np.uint8),
    "number": gym.spaces.Box(-9, 9, ()),
    "row": gym.spaces.Box(-1, 1, (2,)),
}
BRANCHES = gym.spaces.MultiDiscrete([3, 2])
PLAIN = st.fixed_dictionaries(
    {
        **dict.fromkeys(["normalize", "agent_id", "shared_trunk"], st.booleans()),
        "activation": st.sampled_from(["relu", "tanh", "swish"]),
        "hidden": st.sampled_from([[6], [8, 5]]),
    }
)


def describe(network, seen=SEEN, actions=BRANCHES, algorithm="ppo"):
    spec, space = NetworkSpec(**network), gym.spaces.Dict(seen)
    return PolicyDescription.for_spaces(
        spec, space, actions, "ab", style=ALGORITHMS[algorithm].needs.policy_style
    )


@given(PLAIN, st.integers(1, 3))
def test_the_ensemble_gives_each_policys_own_logits_also_after_new_weights(network, rows):
    description, space = describe(network), gym.spaces.Dict(SEEN, seed=0)
    assert is_plain(description)
    torch.manual_seed(0)
    actors = [Actor(description, PolicyNetwork(description), seed=0) for _ in range(3)]
    ensemble = Ensemble(actors)
    for changed in actors:
        layers = {k: torch.randn(v.shape) / 2 for k, v in changed.network.state_dict().items()}
        changed.network.load_state_dict(
            {k: v.abs() if "variance" in k else v for k, v in layers.items()}
        )
        states = [changed.initial_state("abcb"[row % 4]) for row in range(3 * rows)]
        inputs = changed.inputs([space.sample() for _ in states], states)
        ours = ensemble.logits(inputs)
        assert ours.dtype == np.float32
        for index, actor in enumerate(actors):
            own = slice(index * rows, (index + 1) * rows)
            torchs = TorchForward(actor.network)(inputs)[0][own]
            assert np.allclose(ours[own], torchs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "description",
    [
        describe({"lstm": 4}),
        describe({"previous_action": True}),
        describe({"kind": "conv", "conv": [{"filters": 2, "kernel": 2}]}),
        describe({"attention": 4}, {"table": gym.spaces.Box(-1, 1, (3, 2))}),
        describe({"encoder": "own:Encoder"}),
        describe({}, {**SEEN, "choice": gym.spaces.Discrete(2)}),
        describe({}, {**SEEN, "action_mask": gym.spaces.MultiBinary(5)}),
        describe({}, actions=Mixed.action_space),
        describe({}, algorithm="dqn"),
    ],
)
def test_what_the_ensemble_cannot_compute_acts_alone(description):
    assert not is_plain(description)


@pytest.mark.parametrize("regular", [True, False])
def test_deciding_together_records_what_deciding_alone_does(regular, monkeypatch):
    overrides = game("Scripted", regular=regular, length=21) | INDEPENDENT
    overrides |= {"inference": "greedy", "resources.envs_per_runner": 2, "network.agent_id": True}
    passes, logits = [], Ensemble.logits
    monkeypatch.setattr(Ensemble, "logits", lambda *given: passes.append(1) or logits(*given))
    rollouts = []
    for is_together in (True, False):
        torch.manual_seed(0)
        runner, _ = start_runner(overrides)
        for module in runner.module.values():
            torch.nn.init.normal_(module.network.action_head.weight, std=0.1)
        if not is_together:
            runner._collector._policy_groups.clear()
        rollouts.append(roll_out(runner, 294).fragments)
    assert len(passes) == 147 if regular else 0 < len(passes) < 147
    together, alone = rollouts
    assert together.keys() == alone.keys() == {"a0", "a1", "a2"}
    for name, fragment in together.items():
        for table in ("inputs", "steps", "sequences"):
            for key, column in getattr(fragment, table).items():
                assert np.allclose(column, getattr(alone[name], table)[key], atol=1e-4), key


@pytest.mark.parametrize("algorithm", ["ppo", "mappo", "dqn"])
def test_learning_side_by_side_gives_the_same_weights(train, monkeypatch, algorithm):
    overrides = game("Scripted", regular=True) | INDEPENDENT | {"algorithm.name": algorithm}
    if algorithm == "dqn":
        overrides["algorithm.warmup"] = 50
    pools, pool = [], learner.ThreadPoolExecutor
    monkeypatch.setattr(learner, "ThreadPoolExecutor", lambda *a: pools.append(1) or pool(*a))
    monkeypatch.setattr(learners, "plan_threads", lambda *_: ThreadPlan(1, build_ahead=False))
    in_turn = train(overrides).folder
    assert not pools
    monkeypatch.setattr(learners, "plan_threads", lambda *_: ThreadPlan(2, build_ahead=False))
    side_by_side = train(overrides).folder
    assert pools
    for policy in ("a0", "a1", "a2"):
        assert same_arrays(weights(in_turn, policy), weights(side_by_side, policy))
