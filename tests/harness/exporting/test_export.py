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
from onnx import numpy_helper

import harness
from envs.unity.scene import Scene
from envs.unity.settings import Settings
from harness.commands import run_command
from harness.exporting import contract, to_onnx
from harness.policy.actor import Actor
from harness.policy.description import PolicyDescription
from harness.policy.forward import TorchForward
from harness.policy.network import PolicyNetwork
from harness.spec.algorithms import ALGORITHMS
from harness.spec.network import NetworkSpec
from tests.games import Mixed
from tests.support import fingerprint
from tests.unity_support import player, unity_spec, unitys

SMALL_CONV = [{"filters": 3, "kernel": 3, "stride": 2}]
RESIDUAL = [{"filters": 3, "kernel": 3, "stride": 2, "residual_blocks": 2}]


def random_actor(description):
    """Large weights, so that a wrong operator changes what is chosen."""
    torch.manual_seed(0)
    network = PolicyNetwork(description)
    layers = {name: 0.3 * torch.randn(value.shape) for name, value in network.state_dict().items()}
    network.load_state_dict({k: v.abs() if "variance" in k else v for k, v in layers.items()})
    weights = {name: value.numpy() for name, value in network.state_dict().items()}
    actor = Actor(description, network, seed=0)
    actor.forward = TorchForward(network)  # Its usual one is made from the exporter's graph.
    return actor, to_onnx(description, weights)


def run(session, inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def as_unity_feeds_it(observations):
    named = [each if isinstance(each, dict) else {"obs_0": each} for each in observations]
    inputs = {}
    for key in named[0]:
        values = np.array([each[key] for each in named])
        values = (values / 255 if values.dtype == np.uint8 else values).astype(np.float32)
        name = "action_masks" if key == "action_mask" else key
        inputs[name] = values.transpose(0, 3, 1, 2) if values.ndim == 4 else values
    return inputs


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
        session, policy = onnxruntime.InferenceSession(model), harness.Policy(actor)
        fed = as_unity_feeds_it([entries[0].observation])
        sensors = [values.shape[1:] for name, values in fed.items() if name.startswith("obs")]
        agent = contract.Agent(sensors, kind.continuous, kind.branches)
        assert contract.breaches(onnx.load_from_string(model), agent) == []
        memories, outcomes, size = {}, 0, 2 * description.network.lstm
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
                for key in ["continuous"] * bool(kind.continuous) + ["discrete"] * bool(
                    kind.branches
                ):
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
    assert (outputs["version_number"], outputs["memory_size"]) == ([3], [size])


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
    session, states = onnxruntime.InferenceSession(model), list(map(actor.initial_state, "abc"))
    carried = {"memory": np.zeros((3, 8), np.float32)} if network["lstm"] else {}
    for _ in range(4):
        inputs = actor.inputs([space.sample() for _ in states], states)
        inputs["observation/rows"][0] = inputs["observation/rows"][1, 1:] = 0
        expected = actor.codec.decode(actor.compute_actions(inputs, states, greedy=True).actions)
        if "agent_index" in inputs:
            inputs["agent_index"] = inputs["agent_index"].astype(np.int64)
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


REAL_MODELS = {
    "3DBall.onnx": contract.Agent([[8]], 2, []),
    "deterDiscrete1obs3action_v2_0.onnx": contract.Agent([[20]], 0, [3]),
    "hybrid0vis8vec_2c_2_3d_v2_0.onnx": contract.Agent([[8]], 2, [2, 3]),
}


@pytest.mark.parametrize("name", REAL_MODELS)
def test_the_contract_accepts_unitys_own_models_for_their_own_agents(name):
    model = onnx.load(unitys(name))
    assert contract.breaches(model) == []
    assert [
        other for other, agent in REAL_MODELS.items() if not contract.breaches(model, agent)
    ] == [name]


def set_constant(name, values):
    def damage(graph):
        (constant,) = [each for each in graph.initializer if each.name == name]
        constant.CopyFrom(numpy_helper.from_array(values, name))
        (output,) = [each for each in graph.output if each.name == name]
        output.type.tensor_type.elem_type = constant.data_type

    return damage


def drop_output(name):
    return lambda graph: graph.output.remove(next(e for e in graph.output if e.name == name))


def rename_input(name, new):
    def damage(graph):
        next(each for each in graph.input if each.name == name).name = new
        for node in graph.node:
            node.input[:] = [new if each == name else each for each in node.input]

    return damage


def fix_the_batch(graph):
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


@pytest.mark.parametrize(
    ("damage", "breach"),
    [
        (set_constant("version_number", np.float32([2])), "its version is [2]"),
        (set_constant("version_number", np.int64([3])), "version_number is not a float constant"),
        (set_constant("memory_size", np.float32([6])), "recurrent_in has the shape [1, 8]"),
        (set_constant("discrete_action_output_shape", np.float32([[4]])), "action_masks has"),
        (drop_output("memory_size"), "memory_size is not"),
        (drop_output("discrete_actions"), "discrete_actions is missing"),
        (drop_output("recurrent_out"), "recurrent_out is missing"),
        (rename_input("obs_0", "vector_observation"), "vector_observation is unexpected"),
        (rename_input("action_masks", "epsilon"), "action_masks is missing"),
        (fix_the_batch, "batch of fixed size"),
        (lambda graph: graph.node.pop(0), "not valid ONNX"),
    ],
)
def test_the_contract_rejects_a_broken_model(damage, breach):
    spaces = gym.spaces.Dict(
        obs_0=gym.spaces.Box(0, 1, (2,)), action_mask=gym.spaces.Box(0, 1, (3,))
    )
    description = PolicyDescription.for_spaces(
        NetworkSpec(lstm=4), spaces, gym.spaces.MultiDiscrete([3]), is_for_unity=True
    )
    model = onnx.load_from_string(random_actor(description)[1])
    damage(model.graph)
    assert breach in "; ".join(contract.breaches(model))


def test_the_contract_rejects_an_opset_that_unity_does_not_load():
    model = onnx.version_converter.convert_version(onnx.load(unitys("3DBall.onnx")), 17)
    assert "opsets" in contract.breaches(model)[0]


def export(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        run_command("export", list(map(str, arguments)))
    return exit.value.code, "".join(capsys.readouterr())


def test_the_command_exports_any_run(train, tmp_path, capsys):
    plain = train({"policies.sharing": "independent"})
    before = fingerprint(plain.folder)
    assert export(capsys, plain.folder, "--out", tmp_path / "out")[0] == 0
    assert fingerprint(plain.folder) == before
    session = onnxruntime.InferenceSession(tmp_path / "out" / "agent_1.onnx")
    seen = np.eye(session.get_inputs()[0].shape[1], dtype=np.float32)
    expected = harness.load_policy(plain.policies["agent_1"]).act(dict(enumerate(seen)), True)
    assert run(session, {"observation": seen})["greedy_action"].tolist() == [*expected.values()]

    unity = train(spec=unity_spec(player("duel")))
    written = unity.exports["Duel"].read_bytes()
    unity.exports["Duel"].unlink()
    assert export(capsys, unity.folder) == (0, f"{unity.exports['Duel']}\n")
    assert unity.exports["Duel"].read_bytes() == written
    assert export(capsys, unity.folder, "--weights", "best")[1].endswith("Duel.best.onnx\n")

    assert export(capsys, tmp_path)[0] == 2
    assert "Did you mean 'Duel'" in export(capsys, unity.folder, "--policy", "Dual")[1]
    (unity.policies["Duel"] / "latest.safetensors").write_bytes(b"")
    assert "is damaged" in export(capsys, unity.folder)[1]
