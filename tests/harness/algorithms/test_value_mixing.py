"""VDN and QMIX, and their joint replay buffer."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.qmix import Mixer
from harness.algorithms.registry import algorithm_class
from harness.data import trajectories
from harness.data.trajectories import TrainBatch
from harness.peers import Peers
from harness.policy.layers import initialised
from tests.support import game, last_checkpoint, lines, same_arrays, score
from tests.support.rollouts import start_runner

OWN = "tests.own_methods"
TWO_STEP = {"env.factory": f"{OWN}:TwoStep", "algorithm.exploration": 1, "algorithm.n_step": 1}


def algorithm_after(overrides, *quotas):
    """Return an algorithm that has been given one update's random play, and that play."""
    torch.manual_seed(0)
    runner = start_runner(overrides)
    for network in runner.networks.values():
        initialised(network.action_head)
    for actor in runner.collector._matchmaker.learners.values():
        actor.choose = lambda logits, greedy, actor=actor: type(actor).choose(
            actor, 0 * logits, False
        )
        actor.description = actor.description.model_copy(update={"style": "stochastic"})
    rollouts = [runner.roll_out(quota) for quota in quotas]
    plan = runner.plan
    fragments = {
        name: trajectories.join(parts)
        for name in plan.policies
        if (parts := [each.fragments[name] for each in rollouts if name in each.fragments])
    }
    learner = LearnerInfo(torch.device("cpu"), Peers(), plan.global_state_shape, plan.agent_teams)
    settings = plan.spec.algorithm
    algorithm = algorithm_class(settings)(settings, runner.networks, learner)
    algorithm.prepare_batch(TrainBatch(fragments))
    return algorithm, fragments


def set_values(network, value, advantages):
    """Make a network give these for any observation."""
    with torch.no_grad():
        for head, bias in [(network.value_head, [value]), (network.action_head, advantages)]:
            head.weight.zero_()
            head.bias.copy_(torch.tensor(bias))


def test_vdns_loss_by_hand():
    overrides = TWO_STEP | {"algorithm.name": "vdn", "algorithm.gamma": 0.5}
    vdn, _ = algorithm_after(overrides | {"policies.sharing": "independent"}, 40)
    # Q is (1, 3) for `a` and (2, 1) for `b`. Their targets have (10, 6) and (5, 8).
    for name, online, target in [("a", (3, [0, 2]), (10, [4, 0])), ("b", (2, [1, 0]), (8, [0, 3]))]:
        set_values(vdn.networks[name], *online)
        set_values(vdn.targets[name], *target)
    minibatch = vdn.buffer.sample(64, np.random.default_rng(0))
    a, b = (minibatch.members[name].actions[::2, 0] for name in "ab")
    room = minibatch.members["a"].inputs["observation"][::2, :3].argmax(1)
    q = torch.tensor([1.0, 3])[a] + torch.tensor([2.0, 1])[b]
    # The online networks choose (1, 0), which the targets value at 6 + 5.
    last = torch.tensor([[0.0, 1], [1, 8]])[a, b]
    target = torch.where(room == 0, 0.5 * 11, torch.where(room == 1, 7, last))
    assert set(room.tolist()) == {0, 1, 2}
    assert vdn.loss(minibatch, {})[0].item() == pytest.approx((q - target).square().mean().item())


def test_the_mixer_by_hand():
    mixer = Mixer(agents=2, state_size=1, width=2)
    weights = {
        "first_weights": [[1], [-2], [0.5], [1]],
        "first_bias": [[0], [-10]],
        "second_weights": [[-1], [3]],
        "value.0": [[1], [-1]],
        "value.2": [[4, 4]],
    }
    state = {key: torch.zeros_like(value) for key, value in mixer.state_dict().items()}
    mixer.load_state_dict(
        state | {f"{k}.weight": torch.tensor(v) * 1.0 for k, v in weights.items()}
    )
    # With the state 1 and q = (1, 2), the hidden layer gets 1 + 1 = 2 and 2 + 2 − 10 = −6.
    expected = 1 * 2 + 3 * (math.exp(-6) - 1) + 4
    assert mixer(torch.tensor([1.0, 2]), torch.ones(1)).item() == pytest.approx(expected)


@given(st.integers(0, 999))
def test_the_mix_never_falls_when_a_members_value_rises(seed):
    torch.manual_seed(seed)
    values = torch.randn(50, 3, requires_grad=True)
    Mixer(3, 4, 8)(values, torch.randn(50, 4)).sum().backward()
    assert (values.grad >= 0).all()


@settings(max_examples=15)
@given(st.integers(0, 99), st.lists(st.integers(5, 15), min_size=1, max_size=3), st.booleans())
def test_a_replayed_memory_is_the_one_that_the_agent_acted_with(seed, quotas, shared):
    """Agents come, go and skip turns, so their chunks are not those of their team."""
    network = {"kind": "lstm", "lstm": 4, "hidden": [8], "sequence_length": 3}
    overrides = {"algorithm.name": "vdn", "network": network, "algorithm.n_step": 2}
    overrides["policies.sharing"] = "shared" if shared else "independent"
    torch.manual_seed(0)
    runner = start_runner(game("Scripted", seed=seed) | overrides)
    rollouts = [runner.roll_out(quota) for quota in quotas]
    plan = runner.plan
    learner = LearnerInfo(torch.device("cpu"), teams=plan.agent_teams)
    vdn = algorithm_class(plan.spec.algorithm)(plan.spec.algorithm, runner.networks, learner)
    acted_with = {name: [] for name in plan.policies}
    for rollout in rollouts:
        vdn.prepare_batch(TrainBatch(rollout.fragments))
        for name, fragment in rollout.fragments.items():
            acted_with[name] += list(fragment.steps["logits"][fragment.is_decision()])
    minibatch = vdn.buffer.sample(200, np.random.default_rng(0))
    for name, members in minibatch.members.items():
        logits = runner.networks[name](members.inputs, members.rnn_state)[0]
        replayed = logits[members.is_real & minibatch.acted.flatten()[members.places]]
        if len(replayed):
            recorded = torch.tensor(np.array(acted_with[name]))
            assert (replayed[:, None] - recorded).abs().amax(2).amin(1).max() < 1e-6


def test_the_ring_keeps_the_newest_whole_steps():
    overrides = {"env.factory": f"{OWN}:Repeated", "algorithm.name": "vdn", "algorithm.n_step": 1}
    vdn, fragments = algorithm_after(overrides | {"algorithm.replay_size": 100}, 70)
    for _ in range(2):
        vdn.prepare_batch(TrainBatch({"shared": fragments["shared"].select(np.arange(4))}))
    minibatch = vdn.buffer.sample(2000, np.random.default_rng(0))
    members = minibatch.members["shared"]
    actions = members.actions.view(-1, 2, 2)[:, :, 0]
    assert torch.equal(
        members.inputs["observation"].view(-1, 2, 2, 4)[:, :, 1, 0], actions.flip(1).float()
    )
    assert torch.equal(minibatch.rewards[:, 0], torch.tensor([3.0, 2, 1])[actions.sum(1)])
    assert 80 <= len(vdn.buffer) <= 100


@pytest.mark.learning
@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("vdn", {}, 7),
        ("qmix", {}, 8),
        ("qmix", {"algorithm.global_state": False, "network.lstm": 8}, 8),
    ],
)
def test_qmix_solves_the_two_step_game_and_vdn_does_not(train, name, more, expected):
    overrides = {"algorithm.name": name, "algorithm.warmup": 200, "algorithm.tau": 0.05}
    overrides |= {"algorithm.agent_steps_per_gradient": 4, "stop.env_steps": 2000}
    overrides |= {"network.sequence_length": 2} if "network.lstm" in more else {}
    result = train(TWO_STEP | overrides | more)
    assert score(result.policies["shared"], f"{OWN}:TwoStep", episodes=1) == expected


def test_qmix_resumes_with_its_mixer_and_sees_melting_pots_world(train):
    overrides = {"env": "coins", "algorithm.name": "qmix", "algorithm.warmup": 0}
    result = train(overrides | {"policies.sharing": "independent"})
    before = last_checkpoint(result.folder).policies["player_0"]
    assert before.aux_modules["mixer.first_bias.weight"].shape == (32, 17 * 17 * 3 + 2)
    assert lines(result.folder)[-1]["policies"]["player_1"]["value_loss"] > 0
    still = {"stop.env_steps": 400, "algorithm.learning_rate": 0, "algorithm.tau": 1e-30}
    train(still, None, resume=result.folder)
    after = last_checkpoint(result.folder).policies["player_0"]
    assert same_arrays(before.aux_modules, after.aux_modules)


def test_a_global_state_that_is_asked_for_must_be_there(train):
    with pytest.raises(harness.InputError, match="qmix needs a global state"):
        train({"algorithm.name": "qmix", "algorithm.global_state": True})


def test_a_restored_buffer_gives_the_same_windows_before_it_has_new_rows():
    memory = {"network.lstm": 4, "network.sequence_length": 2}
    vdn, _ = algorithm_after({"algorithm.name": "vdn", "algorithm.n_step": 3, **memory}, 20)
    restored = vdn.make_buffer(vdn.spec.replay_size)
    restored.restore(vdn.buffer.take_changes())
    found, expected = (each.sample(32, np.random.default_rng(0)) for each in (restored, vdn.buffer))
    assert found.alive.shape[1] == 2 + 3
    assert found.targets.max() == 1 + 3
    for name in ("alive", "rewards", "discounts", "targets"):
        assert torch.equal(getattr(found, name), getattr(expected, name))
