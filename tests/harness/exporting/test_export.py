"""Exported files, run by onnxruntime beside the policies that they come from."""

import contextlib

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from envs.unity.scene import Scene
from envs.unity.settings import Settings
from harness.data.trajectories import concatenate
from harness.exporting import contract, to_onnx
from harness.policy.actor import Actor, next_state
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.policy.spaces import stack_observations
from harness.spec.blocks.algorithms import ALGORITHMS
from harness.spec.blocks.network import NetworkSpec
from tests.games import Mixed
from tests.support.unity import player

SMALL_CONV = [{"filters": 3, "kernel": 3, "stride": 2}]
RESIDUAL = [{"filters": 3, "kernel": 3, "stride": 2, "residual_blocks": 2}]


def random_actor(description):
    """Return an actor and its export. The weights are large, so that a wrong operator shows."""
    torch.manual_seed(0)
    network = PolicyNetwork(description)
    layers = {name: 0.3 * torch.randn(value.shape) for name, value in network.state_dict().items()}
    network.load_state_dict({k: v.abs() if "variance" in k else v for k, v in layers.items()})
    weights = {name: value.numpy() for name, value in network.state_dict().items()}
    return Actor(network, seed=0), to_onnx(description, weights)


def run(session, inputs):
    """Return a model's outputs by name."""
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def as_unity_feeds_it(observations):
    """Return a Unity model's inputs: floats, with images from 0 to 1 and channels first."""
    named = [each if isinstance(each, dict) else {"obs_0": each} for each in observations]
    inputs = {}
    for key in named[0]:
        values = np.array([each[key] for each in named])
        values = (values / 255 if values.dtype == np.uint8 else values).astype(np.float32)
        name = "action_masks" if key == "action_mask" else key
        inputs[name] = values.transpose(0, 3, 1, 2) if values.ndim == 4 else values
    return inputs


@pytest.mark.system
@pytest.mark.parametrize(
    ("game", "network"),
    [
        (player("balance", "--steps", 20), {"normalize": True}),
        (player("maze"), {}),
        (player("maze", "--package", "2.3.0", "--camera", "mapped"), {"conv": RESIDUAL}),
        (player("maze", "--camera", "floats"), {"conv": [], "normalize": True}),
        (player("recall"), {"lstm": 8, "normalize": True}),
        (player("relay"), {"attention": 8, "lstm": 4, "shared_trunk": True}),
    ],
)
def test_a_unity_model_acts_like_its_policy_over_whole_episodes(game, network):
    with contextlib.closing(Scene(Settings(**game))) as scene:
        entries = scene.reset()
        kind = entries[0].behaviour
        description = PolicyDescription.for_spaces(
            NetworkSpec(kind="unity", hidden=[16, 8], **network),
            kind.observation_space,
            kind.action_space,
            is_for_unity=True,
        )
        actor, model = random_actor(description)
        session = onnxruntime.InferenceSession(model)
        policy = harness.Policy(actor)
        fed = as_unity_feeds_it([entries[0].observation])
        sensors = [values.shape[1:] for name, values in fed.items() if name.startswith("obs")]
        agent = contract.Agent(sensors, kind.continuous, kind.branches)
        assert contract.breaches(onnx.load_from_string(model), agent) == []
        memories = {}
        outcomes = 0
        size = 2 * description.network.lstm
        sizes = {"continuous": kind.continuous, "discrete": len(kind.branches)}
        for _ in range(45):
            outcomes += sum(entry.done for entry in entries)
            asking = {entry.agent: entry.observation for entry in entries if not entry.done}
            actions = policy.act(asking, greedy=True)
            if asking:
                inputs = as_unity_feeds_it(asking.values())
                if size:
                    blank = np.zeros((1, size), np.float32)
                    inputs["recurrent_in"] = np.array([memories.get(a, blank) for a in asking])
                outputs = run(session, inputs)
                memories |= dict(zip(asking, outputs.get("recurrent_out", ()), strict=False))
                for key in filter(sizes.get, sizes):
                    ours = [
                        each[key] if isinstance(each, dict) else each for each in actions.values()
                    ]
                    assert np.allclose(outputs[f"deterministic_{key}_actions"], ours, atol=1e-4)
                if "action_masks" in inputs:
                    first = outputs["discrete_actions"][:, :1]
                    assert np.take_along_axis(inputs["action_masks"], first, axis=1).all()
            entries = scene.step(actions)
    assert outcomes >= 12
    # Later packages read the constants from a run on zeros, in which every action is forbidden.
    outputs = run(session, {name: np.zeros_like(values) for name, values in inputs.items()})
    assert all(np.isfinite(values).all() for values in outputs.values())
    assert outputs["version_number"] == [3]
    assert outputs["memory_size"] == [size]


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_sampled_actions_have_the_policys_distribution(algorithm):
    observations = gym.spaces.Dict(
        obs_0=gym.spaces.Box(-1, 1, (3,)),
        obs_1=gym.spaces.Box(-1, 1, (0,)),
        action_mask=gym.spaces.Box(0, 1, (5,)),
    )
    actions = gym.spaces.Dict(
        continuous=gym.spaces.Box(-1, 1, (2,)), discrete=gym.spaces.MultiDiscrete([3, 2])
    )
    network = NetworkSpec(kind="unity", hidden=[8], action_scale=0.8)
    actor, model = random_actor(
        PolicyDescription.for_spaces(
            network, observations, actions, (), True, ALGORITHMS[algorithm].needs.policy_style
        )
    )
    seen = {"obs_0": np.float32([1, -1, 0]), "obs_1": np.float32([])}
    seen["action_mask"] = np.float32([1, 0, 1, 1, 1])
    ours = harness.Policy(actor).act(dict.fromkeys(range(20_000), seen)).values()
    onnxruntime.set_seed(0)
    theirs = run(onnxruntime.InferenceSession(model), as_unity_feeds_it([seen] * 20_000))
    numbers, choices = (
        np.array([each[key] for each in ours]) for key in ("continuous", "discrete")
    )
    assert ((np.abs(numbers) == 1).mean() > 0.1) == (algorithm == "ppo")
    levels = np.linspace(0.05, 0.95, 10)
    quantiles = (
        np.quantile(each, levels, axis=0) for each in (numbers, theirs["continuous_actions"])
    )
    assert np.allclose(*quantiles, atol=0.05)
    for branch in range(2):
        counts = [np.bincount(each[:, branch]) for each in (choices, theirs["discrete_actions"])]
        assert np.allclose(*counts, atol=400)
    assert 1 not in theirs["discrete_actions"][:, 0]


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {
            "conv": st.sampled_from([[], SMALL_CONV, RESIDUAL]),
            "activation": st.sampled_from(["relu", "tanh", "swish"]),
            "lstm": st.sampled_from([0, 4]),
            "attention": st.sampled_from([0, 4]),
            "action_scale": st.sampled_from([1, 0.5]),
            **dict.fromkeys(["agent_id", "previous_action", "normalize"], st.booleans()),
            **dict.fromkeys(["shared_trunk", "action_masks"], st.booleans()),
        }
    ),
    st.sampled_from(["ppo", "sac"]),
)
def test_a_plain_model_acts_like_any_policy(network, algorithm):
    choices = sum(
        PolicyDescription.for_spaces(NetworkSpec(), *[Mixed.action_space] * 2).codec().branches
    )
    extra = {"rows": gym.spaces.Box(-1, 1, (3, 2)), "action_mask": gym.spaces.MultiBinary(choices)}
    space = gym.spaces.Dict({**Mixed.observation_space, **extra}, seed=0)
    description = PolicyDescription.for_spaces(
        NetworkSpec(kind="unity", hidden=[8], **network),
        space,
        Mixed.action_space,
        "ab",
        style=ALGORITHMS[algorithm].needs.policy_style,
    )
    actor, model = random_actor(description)
    onnx.checker.check_model(onnx.load_from_string(model), full_check=True)
    session = onnxruntime.InferenceSession(model)
    actor.is_greedy = True
    state = concatenate([actor.first_state(agent) for agent in "abc"])
    carried = {"memory": np.zeros((3, 8), np.float32)} if network["lstm"] else {}
    for _ in range(4):
        inputs = stack_observations(description.observations, [space.sample() for _ in "abc"])
        inputs["observation/rows"][0] = inputs["observation/rows"][1, 1:] = 0
        output = actor.act(inputs | state)
        expected = actor.codec.decode(output.actions)
        inputs |= {name: each for name, each in state.items() if name != "memory"}
        state |= {name: each for name, each in next_state(output).items() if name in state}
        outputs = run(session, inputs | carried)
        carried = {
            k.partition("next_")[2]: v
            for k, v in outputs.items()
            if k.startswith(("next_m", "greedy_next"))
        }
        for part in description.actions:
            values = expected
            for key in part.path:
                values = [value[key] for value in values]
            name = "/".join(["greedy_action", *map(str, part.path)])
            assert np.allclose(outputs[name], values, atol=2e-3)
