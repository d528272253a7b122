"""The compiled passes, held equal to torch's own layers under autograd."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from harness.kernels import passes
from harness.kernels.forward import KernelForward
from harness.kernels.passes import use_kernels
from harness.policy.description import RNN_STATE, PolicyDescription
from harness.policy.inputs import SelectedRows
from harness.policy.network import PolicyNetwork
from harness.spec.blocks.network import NetworkSpec

PIXELS = gym.spaces.Box(0, 255, (5, 5, 3), np.uint8)
NUMBERS = gym.spaces.Box(-9, 9, (3,))
MASKED = gym.spaces.Dict(
    a=NUMBERS, action_mask=gym.spaces.MultiBinary(5), view=PIXELS, z=gym.spaces.Box(-9, 9, ())
)
HYBRID = gym.spaces.Tuple([gym.spaces.MultiDiscrete([2, 3]), gym.spaces.Box(-1, 1, (2,))])
SPACES = [(PIXELS, gym.spaces.Discrete(9)), (NUMBERS, NUMBERS), (MASKED, HYBRID)]
EVERYTHING = {"agent_id": True, "normalize": True, "previous_action": True, "lstm": 5}


def networks(spaces=SPACES[2], threads=1, **keys):
    """Return a network with random weights, and a copy of it that uses the kernels."""
    spec = NetworkSpec(**{"hidden": [20, 7], **keys})
    plain = PolicyNetwork(PolicyDescription.for_spaces(spec, *spaces, agents="abc"))
    for each in plain.state_dict().values():
        if each.is_floating_point():
            each.data += 0.1 * torch.randn(each.shape)
    compiled = copy.deepcopy(plain)
    use_kernels(compiled, threads)
    assert compiled.passes is not None
    return plain, compiled


def inputs_for(network, sequences=4, length=3):
    """Return random inputs, and any state before each of their sequences."""
    rows, codec, inputs = sequences * length, network.codec, {}
    for part in network.description.observations:
        shape = rows, *part.shape
        kinds = {
            "pixels": torch.randint(256, shape).byte(),
            "mask": torch.randint(2, shape).float(),
        }
        inputs[part.name] = kinds.get(part.kind, 3 * torch.randn(shape))
    inputs["agent_index"] = torch.randint(4, (rows,))
    chosen = [torch.randint(-1, size, (rows, 1)) for size in codec.branches]
    inputs["previous_action"] = torch.cat([*chosen, torch.randn(rows, codec.continuous)], 1)
    size = network.rnn_state_size
    return inputs, torch.randn(sequences, size) if size else None


def gradients(network, loss):
    network.zero_grad()
    loss.backward()
    return {name: each.grad for name, each in network.named_parameters()}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)


def is_compiled(outputs):
    return "_Function" in outputs.logits.grad_fn.name()


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    spaces=st.sampled_from(SPACES),
    keys=st.fixed_dictionaries(
        {
            "hidden": st.lists(st.integers(1, 150), min_size=1, max_size=3),
            "activation": st.sampled_from(["tanh", "swish"]),
            "lstm": st.sampled_from([0, 0, 3, 20]),
            "min_gru": st.booleans(),
            "cells": st.sampled_from([0, 1, 4, 17]),
            **dict.fromkeys(
                ["shared_trunk", "agent_id", "normalize", "previous_action", "layer_norm"],
                st.booleans(),
            ),
        }
    ),
    sizes=st.tuples(st.sampled_from([1, 7, 41, 300]), st.integers(1, 8)),
    used=st.sets(st.sampled_from(["logits", "critic_features", "values"]), min_size=1),
)
def test_outputs_and_gradients_equal_torchs(seed, spaces, keys, sizes, used):
    """A parameter that the used outputs do not depend on gets None from both."""
    torch.manual_seed(seed)
    keys["min_gru"] &= not keys["lstm"]
    keys["layer_norm"] &= min(keys["hidden"]) > 8  # Rounding is magnified in narrower ones.
    keys["cells"] *= spaces[0] is not NUMBERS
    pair = networks(spaces, **keys)
    columns, state = inputs_for(pair[0], *sizes)
    rows = torch.randperm(sizes[0] * sizes[1])
    expected, found = (each.outputs(SelectedRows(columns, rows), state) for each in pair)
    assert is_compiled(found)
    assert_close(found, expected)
    slopes = {name: torch.randn(getattr(found, name).shape) / len(rows) for name in sorted(used)}
    theirs, ours = (
        gradients(network, sum((getattr(outputs, n) * slope).sum() for n, slope in slopes.items()))
        for network, outputs in zip(pair, (expected, found), strict=True)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("colours", [2, 256])
def test_cells_are_encoded_alike_whether_few_or_all_of_their_colours_differ(colours):
    """A block of these rows has more cells than the kernel takes at a time."""
    view = gym.spaces.Box(0, 255, (13, 12, 3), np.uint8)
    pair = networks((view, SPACES[0][1]), cells=3, own_cell=(2, 11), activation="tanh")
    inputs = {"observation": 255 - torch.randint(colours, (300, *view.shape)).byte()}
    expected, found = (each.outputs(inputs) for each in pair)
    assert is_compiled(found)
    assert_close(found, expected)
    assert_close(
        gradients(pair[1], found.values.mean()), gradients(pair[0], expected.values.mean())
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"hidden": [300, 270]},
        EVERYTHING | {"shared_trunk": False},
        EVERYTHING | {"shared_trunk": False, "lstm": 0, "min_gru": True, "cells": 2},
        {"layer_norm": True, "cells": 2},
    ],
)
@pytest.mark.parametrize("critic", [True, False])
def test_relu_learns_and_acts_as_in_torch(keys, critic):
    plain, compiled = networks(activation="relu", **keys)
    inputs, state = inputs_for(plain, 12, 1)
    expected, found = (each.outputs(inputs, state, critic) for each in (plain, compiled))
    assert_close(found, expected)
    arrays = {name: each.numpy() for name, each in inputs.items()}
    acted = KernelForward(plain, critic)(
        arrays | ({} if state is None else {RNN_STATE: state.numpy()})
    )
    for ours, learned in zip(acted, (found.logits, found.rnn_state, found.values), strict=True):
        assert ours is learned is None or np.array_equal(ours, learned.detach())
    slope = torch.randn(found.logits.shape)
    assert_close(
        gradients(compiled, (found.logits * slope).sum()),
        gradients(plain, (expected.logits * slope).sum()),
    )


def test_a_rows_outputs_do_not_depend_on_the_other_rows():
    _, network = networks(hidden=[100, 70])
    inputs, _ = inputs_for(network, 700, 1)
    alone = network.outputs({name: each[-1:] for name, each in inputs.items()})
    assert torch.equal(alone.logits, network.outputs(inputs).logits[-1:])


def test_acting_follows_the_weights_and_the_normaliser_without_being_told():
    network, _ = networks(normalize=True)
    inputs, _ = inputs_for(network)
    forward = KernelForward(network, with_values=True)
    network.load_state_dict(networks(normalize=True)[0].state_dict())
    values = forward({name: each.numpy() for name, each in inputs.items()}).values
    assert_close(torch.tensor(values), network.outputs(inputs).values)


def test_a_deviation_beyond_its_limit_is_held_there():
    _, network = networks()
    network.log_std.data[:] = torch.tensor([3, 1])
    logits = network(inputs_for(network)[0])[0]
    assert logits[0, -2:].tolist() == [2, 1]
    assert gradients(network, logits.sum())["log_std"].tolist() == [0, len(logits)]


@pytest.mark.parametrize("activation", ["tanh", "swish"])
def test_smooth_activations_hold_for_large_inputs(activation):
    pair = networks(SPACES[1], activation=activation)
    inputs = {"observation": 100 * torch.randn(50, 3)}
    expected, found = (each.outputs(inputs).values for each in pair)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("keys", [{}, EVERYTHING])
def test_the_number_of_threads_does_not_change_a_bit(monkeypatch, keys):
    monkeypatch.setattr(passes, "_LEAST_SHARED_WORK", 0)
    _, network = networks(**keys)
    inputs, state = inputs_for(network, 515, 4)
    results = []
    for threads in (1, 2, 3):
        use_kernels(network, threads)
        outputs = network.outputs(inputs, state)
        loss = outputs.logits.sin().sum() + outputs.values.square().sum()
        results.append((outputs, gradients(network, loss)))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def gradient_penalty(network, inputs, state):
    slopes = torch.autograd.grad(
        network.outputs(inputs, state).values.square().sum(),
        list(network.trunk.parameters()),
        create_graph=True,
    )
    return sum(each.square().sum() for each in slopes) / 1000


def step_by_step(network, inputs, state):
    return network.outputs(inputs, network(inputs, state)[2]).values.sum()


def saliency(network, inputs, state):
    seen = inputs["observation/a"].clone().requires_grad_()
    values = network.outputs(inputs | {"observation/a": seen}, state).values
    return values.sum() * torch.autograd.grad(values.sum(), seen, retain_graph=True)[0].sum()


def other_weights(network, inputs, state):
    doubled = {name: 2 * each for name, each in network.named_parameters()}
    return torch.func.functional_call(network, doubled, (inputs, state))[1].sum()


def changed_pixels(network, inputs, state):
    rows = SelectedRows(inputs, torch.arange(12).flip(0))
    rows["observation/view"] = rows["observation/view"] / 300
    return network.outputs(rows, state).values.sum()


def heads_twice(network, inputs, state):
    outputs = network.outputs(inputs, state)
    return (outputs.values * network.values(network(inputs, state)[1])).sum()


def frozen_trunk(network, inputs, state):
    network.trunk.hidden.requires_grad_(False)
    return network.outputs(inputs, state).values.sum()


def moved_weights(network, inputs, state):
    network(inputs, state)
    moved = nn.utils.parameters_to_vector(network.parameters()).detach() / 2
    nn.utils.vector_to_parameters(moved, network.parameters())
    return network.outputs(inputs, state).values.sum()


@pytest.mark.parametrize(
    "loss",
    [
        gradient_penalty,
        step_by_step,
        saliency,
        other_weights,
        changed_pixels,
        heads_twice,
        frozen_trunk,
        moved_weights,
    ],
)
def test_whatever_a_loss_does_with_the_network_it_gets_torchs_gradient(loss):
    pair = networks(activation="tanh", **EVERYTHING)
    arguments = inputs_for(pair[0])
    expected, found = (gradients(each, loss(each, *arguments)) for each in pair)
    assert_close(found, expected)


def test_a_copy_of_the_network_computes_with_its_own_weights():
    _, network = networks()
    target = copy.deepcopy(network)
    target.value_head.bias.data += 1
    inputs, _ = inputs_for(network)
    assert is_compiled(target.outputs(inputs))
    assert_close(target.outputs(inputs).values, network.outputs(inputs).values + 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.trunk.hidden[0].register_forward_hook(lambda *call: 2 * call[2]),
        lambda network: network.trunk.hidden.append(nn.Linear(7, 7)),
        lambda network: setattr(network.trunk, "activation", nn.GELU()),
        lambda network: setattr(network, "value_head", nn.Linear(7, 2)),
        lambda network: setattr(network, "value_head", nn.Linear(7, 1, bias=False)),
        lambda network: nn.utils.parametrizations.weight_norm(network.value_head),
        lambda network: setattr(network, "trains_in_bfloat16", True),
    ],
)
def test_a_network_that_has_been_changed_is_left_to_torch(change):
    network, _ = networks()
    change(network)
    use_kernels(network)
    assert not is_compiled(network.outputs(inputs_for(network)[0]))


def test_a_weight_that_is_stepped_between_the_passes_is_refused_as_in_torch():
    _, network = networks()
    loss = network.outputs(inputs_for(network)[0]).values.sum()
    with torch.no_grad():
        network.value_head.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "name",
    ["observation/view", "observation/z", "observation/action_mask", "previous_action", RNN_STATE],
)
def test_the_kernels_are_not_handed_an_array_of_another_width(name):
    network, _ = networks(**EVERYTHING)
    inputs, state = inputs_for(network, 3, 1)
    arrays = {key: each.numpy() for key, each in (inputs | {RNN_STATE: state}).items()}
    forward = KernelForward(network, with_values=True)
    assert len(forward(arrays).logits) == 3
    with pytest.raises(ValueError, match="but was given an array of the shape"):
        forward(arrays | {name: np.tile(arrays[name], 2)})


@pytest.mark.parametrize("index", [-1, 12])
def test_nor_an_index_outside_its_array(index):
    _, network = networks(SPACES[0], agent_id=True)
    inputs, _ = inputs_for(network)
    with pytest.raises(IndexError):
        network.outputs(inputs | {"agent_index": torch.full((12,), index)})
    pixels = {"observation": inputs["observation"], "agent_index": torch.zeros(13).long()}
    with pytest.raises((IndexError, RuntimeError), match="index"):
        network.outputs(SelectedRows(pixels, torch.tensor([index])))
