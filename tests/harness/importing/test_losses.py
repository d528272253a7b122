"""Each method's numbers on one batch, against those of `mlagents` 1.1.0 with the same weights."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.poca import Poca
from harness.algorithms.rewards.curiosity import Curiosity
from harness.algorithms.rewards.gail import Gail
from harness.algorithms.rewards.rnd import Rnd
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
from harness.data import demonstrations
from harness.data.trajectories import Fragment, TrainBatch
from harness.importing.checkpoint import MlAgentsCheckpoint
from harness.importing.exporting import describe
from harness.importing.weights import convert_actor, copy_team_network
from harness.policy.inputs import Spaces
from harness.spec.blocks.algorithm import CloningSpec
from harness.training.cloning import Cloner
from tests.harness.importing.cases import CASES, team_batch

pytestmark = pytest.mark.system

CPU = LearnerInfo(torch.device("cpu"))
HIDDEN = {"hidden": [128, 128]}


@pytest.fixture
def own(reference, monkeypatch):
    """The batch in our form. The first agent's part of it is also the demonstration."""
    checkpoint = MlAgentsCheckpoint(reference / "poca" / "Agent" / "checkpoint.pt")
    description = describe(checkpoint, CASES["poca"].shapes).with_network(action_scale=1)
    seen, discrete, continuous, rewards = team_batch()
    actions = np.pad(np.concatenate([discrete, continuous], 2), [(0, 0), (0, 1), (0, 0)])
    steps = {"action": actions.reshape(21, 4), "reward": np.tile([*rewards, 0], 3)}
    steps = {name: np.float32(each) for name, each in steps.items()}
    steps |= {"tick": np.tile(np.arange(7), 3), "log_prob": np.zeros(21, np.float32)}
    sequences = {"length": 6, "terminated": True, "is_open": False, "episode_id": 0, "group": 0}
    sequences = {key: np.full(3, value) for key, value in sequences.items()}
    inputs = {"observation/obs_0": seen.reshape(21, 4), "observation/action_mask": np.ones((21, 5))}
    inputs = {name: np.float32(each) for name, each in inputs.items()}
    fragment = Fragment(inputs, steps, sequences | {"track": np.arange(3)}, None, 1)
    first = fragment.select(np.array([0]))
    monkeypatch.setattr(demonstrations, "load", lambda *_: first)
    return SimpleNamespace(
        checkpoint=checkpoint,
        network=convert_actor(checkpoint, description),
        spaces=Spaces.of(description, None),
        fragment=fragment,
        steps=Steps(StepSource(first, description, CPU)),
        expected=torch.load(reference / "poca" / "expected.pth", weights_only=True),
    )


def load(parameters, tensors):
    for parameter, tensor in zip(parameters, tensors, strict=True):
        parameter.data.copy_(tensor)


def part(weights, name):
    return [tensor for key, tensor in weights.items() if name in key]


def with_discrete_first(weight, further=0):
    """Reorder a layer's action inputs. Theirs have two continuous ones before five others."""
    *others, continuous, discrete, last = weight.split(
        [weight.shape[1] - 7 - further, 2, 5, further], 1
    )
    return torch.cat([*others, discrete, continuous, last], 1)


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(
        torch.as_tensor(ours).float(), theirs.float(), rtol=tolerance, atol=tolerance
    )


def test_pocas_values_baselines_and_losses(own):
    poca = Poca(Poca.Settings(name="poca", gamma=0.9, gae_lambda=0.8), {"a": own.network}, CPU)
    copy_team_network(poca.team_network, own.checkpoint.part("Optimizer:critic"))
    data = poca.prepare_batch(TrainBatch({"a": own.fragment}))
    returns, values, baselines = (own.expected[name] for name in ("returns", "values", "baselines"))
    assert_close(data.advantages[:6], returns - baselines)
    (minibatch,) = data.minibatches([np.arange(6)])
    loss, terms = poca.loss(minibatch, {"clip": 0.2, "entropy": 0.01})
    assert_close(terms["value_loss"], (values - returns).square().mean())
    assert_close(terms["baseline_loss"], (baselines - returns).square().mean())
    critics = 0.5 * terms["value_loss"] + 0.25 * terms["baseline_loss"]
    assert_close(loss, terms["policy_loss"] + critics - 0.01 * terms["entropy"])


def test_curiosity(own):
    model = Curiosity(Curiosity.Settings(name="curiosity", **HIDDEN), own.spaces)
    weights = own.expected["curiosity_weights"]
    load(model.encoder.parameters(), part(weights, "_state_encoder"))
    first, *others = part(weights, "forward_model")
    load(model.forward_model.parameters(), [with_discrete_first(first), *others])
    heads = zip(part(weights, "discrete_action"), part(weights, "continuous_action"), strict=True)
    load(
        model.inverse_model.parameters(), [*part(weights, "inverse_model"), *map(torch.cat, heads)]
    )
    assert_close(model.replayed_reward(own.steps), own.expected["curiosity_reward"])
    assert_close(model.loss(own.steps).mean(), own.expected["curiosity_loss"])


def test_rnd_which_here_judges_the_next_observation(own):
    model = Rnd(Rnd.Settings(name="rnd", **HIDDEN), own.spaces)
    load(model.target.parameters(), own.expected["target_weights"].values())
    load(model.predictor.parameters(), own.expected["predictor_weights"].values())
    assert_close(model.loss(own.steps)[:-1], own.expected["rnd_reward"][1:])


@pytest.mark.parametrize("name", ["gail", "vail"])
def test_gail(own, name):
    flags = {"vail": True, "use_actions": True} if name == "vail" else {}
    model = Gail(Gail.Settings(name="gail", demonstrations="", **HIDDEN, **flags), own.spaces)
    model.inputs.normalizer.count += 1  # Theirs does not normalise here.
    model.rng = SimpleNamespace(
        integers=lambda count, size: np.arange(count), random=np.zeros, standard_normal=np.zeros
    )
    weights = own.expected[f"{name}_weights"]
    first, *others = part(weights, "encoder.")
    load(model.encoder.parameters(), [with_discrete_first(first, 1) if flags else first, *others])
    load(model.head.parameters(), part(weights, "_estimator"))
    expected = own.expected[f"{name}_loss"] + own.expected[f"{name}_penalty"]
    if flags:
        load([model.code_deviation, *model.code_mean.parameters()], part(weights, "_z_"))
        model.beta[:] = 0.01
        expected += 0.01 * (own.expected["vail_divergence"] - 0.5)
    assert_close(model.reward(own.steps), -(1 - own.expected[f"{name}_estimate"][:, 0]).log())
    # Their penalty leaves out the gradient along the actions.
    assert_close(model.loss(own.steps), expected, 0.005 if flags else 1e-4)


def test_cloning_whose_loss_is_the_mean_of_their_sampled_one(own):
    cloner = Cloner(CloningSpec(demonstrations=""), own.network, CPU, {})
    assert_close(cloner.loss(np.arange(6)), own.expected["cloning_loss"], 0.01)
