"""The check of what Unity asks of a model, on Unity's models and on broken ones."""

import gymnasium as gym
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from harness.exporting import contract, to_onnx
from harness.policy.description import PolicyDescription
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.network import NetworkSpec
from tests.support.unity import unity_file

REAL_MODELS = {
    "3DBall.onnx": contract.Agent([[8]], 2, []),
    "deterDiscrete1obs3action_v2_0.onnx": contract.Agent([[20]], 0, [3]),
    "hybrid0vis8vec_2c_2_3d_v2_0.onnx": contract.Agent([[8]], 2, [2, 3]),
}


@pytest.mark.parametrize("name", REAL_MODELS)
def test_the_contract_accepts_unitys_own_models_for_their_own_agents(name):
    model = onnx.load(unity_file(name))
    assert contract.breaches(model) == []
    assert [
        other for other, agent in REAL_MODELS.items() if not contract.breaches(model, agent)
    ] == [name]


def set_constant(name, values):
    """Return a function that gives a graph's constant output these values."""

    def damage(graph):
        (constant,) = [each for each in graph.initializer if each.name == name]
        constant.CopyFrom(numpy_helper.from_array(values, name))
        (output,) = [each for each in graph.output if each.name == name]
        output.type.tensor_type.elem_type = constant.data_type

    return damage


def drop_output(name):
    """Return a function that removes an output from a graph."""
    return lambda graph: graph.output.remove(next(e for e in graph.output if e.name == name))


def rename_input(name, new):
    """Return a function that renames an input of a graph."""

    def damage(graph):
        next(each for each in graph.input if each.name == name).name = new
        for node in graph.node:
            node.input[:] = [new if each == name else each for each in node.input]

    return damage


def fix_the_batch(graph):
    """Give a graph's first input a batch of fixed size."""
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
    weights = {k: value.numpy() for k, value in PolicyNetwork(description).state_dict().items()}
    model = onnx.load_from_string(to_onnx(description, weights))
    assert contract.breaches(model) == []
    damage(model.graph)
    assert breach in "; ".join(contract.breaches(model))


def test_the_contract_rejects_an_opset_that_unity_does_not_load():
    model = onnx.version_converter.convert_version(onnx.load(unity_file("3DBall.onnx")), 17)
    assert "opsets" in contract.breaches(model)[0]
