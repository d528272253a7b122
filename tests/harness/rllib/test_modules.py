"""RLlib's modules in our loop, and our policies as RLlib's modules."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, unsquash_action

import harness
from harness.data.user_state import decode_state, encode_state
from harness.exporting import to_onnx
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork, arrays_of
from harness.policy.onnx.runtime import session_for
from harness.policy.rllib_forms import space_from_data, space_to_data
from harness.policy.user_network import with_traits
from harness.spec.blocks.network import NetworkSpec
from tests.rllib_project import Recording
from tests.support import plan_of, score
from tests.support.unity import assert_exported, player, unity_spec

EXAMPLES = "ray.rllib.examples.rl_modules.classes"
LSTM = f"{EXAMPLES}.lstm_containing_rlm:LSTMContainingRLModule"
DEFAULT = "ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module:DefaultPPOTorchRLModule"
OBSERVATIONS = gym.spaces.Dict(
    {"view": gym.spaces.Box(0, 255, (4, 4, 3), np.uint8), "choice": gym.spaces.Discrete(3, start=1)}
)
# Not in the order of their keys, by which RLlib sorts them.
ACTIONS = gym.spaces.Dict(
    [
        ("turn", gym.spaces.Discrete(3)),
        ("push", gym.spaces.Box(0, 4, (2,))),
        ("aim", gym.spaces.MultiDiscrete([2, 2])),
    ]
)


def policy_of(actions=ACTIONS, style="stochastic", **network):
    spec = NetworkSpec(**network)
    description = PolicyDescription.for_spaces(spec, OBSERVATIONS, actions, "ab", style=style)
    made = PolicyNetwork(with_traits(description) if spec.module else description)
    return harness.Policy(Actor(made, 0))


def test_a_module_gets_the_games_observations_and_its_own_state():
    policy = policy_of(module="tests.rllib_project:Recording", module_args={"logits": 11})
    for step in range(3):
        seen = OBSERVATIONS.sample()
        policy.act({"a": seen})
        space, batch = Recording.seen
        assert space == OBSERVATIONS
        assert batch["obs"]["view"].dtype == torch.uint8
        assert np.array_equal(batch["obs"]["view"][0, 0], seen["view"])
        assert batch["obs"]["choice"].tolist() == [[seen["choice"]]]
        assert batch["state_in"]["steps"]["count"].tolist() == [[[5 + step]]]
    # RLlib's are aim's 4, push's 2 means and 2 log deviations, and turn's 3.
    assert policy.logits({"a": seen})["a"] * 10 == pytest.approx([8, 9, 10, 0, 1, 2, 3, 4, 5, 6, 7])
    assert policy.values({"a": seen})["a"] == pytest.approx(seen["choice"] / 10)


@pytest.mark.learning
def test_rllibs_recurrent_example_learns_to_remember_in_our_loop(train):
    network = {"module": LSTM, "module_args": {"lstm_cell_size": 16, "dense_layers": []}}
    overrides = {"env.factory": "envs.probes:Memory", "env.args": {"length": 3}}
    overrides |= {"network": network | {"sequence_length": 4}, "algorithm.learning_rate": 0.02}
    result = train(overrides | {"stop.env_steps": 1500, "resources.envs_per_runner": 5})
    assert score(result.policies["shared"], "envs.probes:Memory", length=3) == 1


def test_rllibs_default_module_trains_on_unity_and_is_exported(train):
    network = {"module": DEFAULT, "module_args": {"fcnet_hiddens": [8]}, "flatten": True}
    result = train({"network": network}, unity_spec(player("balance"), 200))
    assert_exported(result.folder, next(iter(result.policies)))


def test_the_export_has_a_modules_own_deviations():
    args = {"fcnet_hiddens": [8]}
    policy = policy_of(
        gym.spaces.Box(-np.inf, np.inf, (2,)), module=DEFAULT, module_args=args, flatten=True
    )
    network, seen = policy.module, OBSERVATIONS.sample()
    *_, bias = network.own.module.rl_module.pi.parameters()
    bias.data[2:] = torch.tensor([-2.0, 1.0])
    session = session_for(to_onnx(network.description, arrays_of(network)))
    inputs = {i.name: np.array([seen[i.name.split("/")[-1]]] * 4000) for i in session.get_inputs()}
    drawn, greedy = session.run(["action", "greedy_action"], inputs)
    means, log_stds = np.split(policy.logits({"a": seen})["a"], 2)
    assert greedy[0] == pytest.approx(means, abs=1e-5)
    assert drawn.std(0) == pytest.approx(np.exp(log_stds), rel=0.15)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env": "coins", "network": {"module": LSTM}}, "set network.flatten: true"),
        ({"network": {"module": LSTM, "normalize": True}}, "Set network.flatten: true, or"),
        ({"network": {"module": LSTM, "module_args": {"max_seq_len": 4}}}, "sequence_length"),
        (
            {
                "network": {
                    "module": f"{EXAMPLES}.vpg_torch_rlm:VPGTorchRLModule",
                    "module_args": {"hidden_dim": 4},
                }
            },
            "has no critic",
        ),
        ({"network": {"flatten": True}}, "flatten is for a module of RLlib's"),
    ],
)
def test_what_a_module_cannot_have_is_refused(overrides, message):
    with pytest.raises(harness.InputError, match=message):
        plan_of(overrides)


@pytest.mark.parametrize(
    "network",
    [
        {"action_scale": 0.5},
        {"lstm": 8, "previous_action": True, "agent_id": True, "action_scale": 0.5},
        {"style": "squashed"},
    ],
)
def test_a_policy_acts_alike_as_an_rl_module(network):
    policy = policy_of(hidden=[8], **network)
    for each in policy.module.parameters():
        torch.nn.init.normal_(each, std=0.3)
    # As RLlib builds it in another process.
    module = RLModuleSpec.from_module(policy.as_rl_module("b")).build()
    assert (module.observation_space, module.action_space) == (OBSERVATIONS, ACTIONS)
    first = tree.map_structure(lambda a: torch.tensor(a)[None], module.get_initial_state())
    state, batches, outputs = first, [], []
    for _ in range(4):
        seen = OBSERVATIONS.sample()
        lead = (None, None) if state else (None,)
        batches.append({"obs": {k: torch.as_tensor(v)[lead] for k, v in seen.items()}})
        output = module.forward_inference(batches[-1] | ({"state_in": state} if state else {}))
        outputs.append(output)
        state = output.get("state_out")
        actions = {key: each.numpy()[(0,) * len(lead)] for key, each in output["actions"].items()}
        played = unsquash_action(actions, get_base_struct_from_space(ACTIONS))
        for key, expected in policy.act({"b": seen}, greedy=True)["b"].items():
            assert played[key] == pytest.approx(expected, abs=1e-5)
    if first:  # A learner gives it whole sequences.
        whole, given = (
            tree.map_structure(lambda *a: torch.cat(a, 1), *e) for e in (batches, outputs)
        )
        again = module.forward_train(whole | {"state_in": first, "actions": given["actions"]})
        torch.testing.assert_close(again["action_dist_inputs"], given["action_dist_inputs"])


def test_a_policy_that_knows_its_agent_must_be_told_which():
    with pytest.raises(harness.InputError, match="Give `agent`: one of a, b"):
        policy_of(agent_id=True).as_rl_module()


def test_spaces_are_stored_without_pickle():
    others = [gym.spaces.Box(np.float32([0, -np.inf]), 3), gym.spaces.MultiBinary(3)]
    space = gym.spaces.Tuple([OBSERVATIONS, ACTIONS, *others])
    stored = encode_state({"space": space_to_data(space)}, "a test")
    assert space_from_data(decode_state(stored)["space"]) == space
