"""Intrinsic rewards, the normalising of rewards, and the steps that reward models are given."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness.algorithms.learner_info import LearnerInfo
from harness.algorithms.rewards.curiosity import Curiosity
from harness.algorithms.rewards.rare_colours import RareColours
from harness.algorithms.rewards.rnd import Rnd
from harness.algorithms.step_source import StepSource
from harness.algorithms.steps import Steps
from harness.data import trajectories
from harness.policy.inputs import Spaces
from harness.spec.blocks.algorithms import ALGORITHMS
from harness.training.rewards import PolicyRewards
from tests.support import ROOT, game, last_checkpoint, lines, method_game, same_arrays, weights
from tests.support.rollouts import start_runner

OWN = "tests.own_methods"
KEY = "algorithm.intrinsic_rewards"


def sources_of(runner, *quotas):
    """Return each policy's `StepSource` for some rollouts, joined."""
    rollouts = [runner.roll_out(quota) for quota in quotas]
    joined = {
        name: trajectories.join(parts)
        for name in runner.plan.policies
        if (parts := [each.fragments[name] for each in rollouts if name in each.fragments])
    }
    learner = LearnerInfo(torch.device("cpu"), descriptions=dict(runner.plan.policies))
    everyone = {name: [fragment] for name, fragment in joined.items()}
    return {
        name: StepSource(fragment, runner.plan.policies[name], learner, everyone)
        for name, fragment in joined.items()
    }


@settings(max_examples=20)
@given(st.integers(0, 99), st.lists(st.integers(3, 12), min_size=1, max_size=3), st.booleans())
def test_all_agents_are_aligned_by_step_however_they_come_and_go(seed, quotas, shared):
    sharing = {"policies.sharing": "shared" if shared else "independent"}
    runner = start_runner(game("Scripted", seed=seed) | sharing | {KEY: f"{OWN}:Matching"})
    every = [Steps(source) for source in sources_of(runner, *quotas).values()]
    every = [steps for steps in every if len(steps)]
    decided = {
        (episode, tick, agent): (flat, action, logits, reward)
        for s in every
        for episode, tick, agent, flat, action, logits, reward in zip(
            *(each.tolist() for each in (s.episodes, s.ticks, s.agents, s.flat)),
            *(each.tolist() for each in (s.actions, s.logits, s.rewards)),
            strict=True,
        )
    }
    for steps in every:
        joint = steps.all
        for row, agent in np.ndindex(*joint.acted.shape):
            key = int(steps.episodes[row]), int(steps.ticks[row]), agent
            assert joint.acted[row, agent] == (key in decided)
            if key in decided:
                fields = joint.flat, joint.actions, joint.logits, joint.rewards
                assert tuple(each[row, agent].tolist() for each in fields) == decided[key]
            else:
                assert not joint.actions[row, agent].any()


def test_the_next_frame_and_discounted_sums_stay_within_an_episode():
    runner = start_runner({"env.factory": f"{OWN}:Repeated", KEY: f"{OWN}:Matching"})
    steps = Steps(sources_of(runner, 20)["shared"])
    assert torch.equal(steps.terminated, steps.ticks == 9)
    assert torch.equal(steps.all_next.acted.all(1), steps.ticks < 9)
    # Each sees the other's last action.
    assert torch.equal(steps.all_next.flat[:, :, 0], steps.all.actions[:, :, 0].flip(1))
    assert torch.equal(steps.next.flat, steps.all_next.flat[range(40), steps.agents])
    sums = steps.discounted_sums(torch.ones(40), 0.5)
    assert torch.allclose(sums, 2 - 0.5 ** (9.0 - steps.ticks))


def test_agents_with_other_spaces_are_padded():
    env = {"factory": "mpe2.simple_speaker_listener_v4:parallel_env"}
    runner = start_runner({"env": env, "policies.sharing": "independent", KEY: f"{OWN}:Matching"})
    steps = Steps(sources_of(runner, 5)["speaker_0"])
    assert (steps.all.flat.shape, steps.all.logits.shape) == ((5, 2, 11), (5, 2, 5))
    assert torch.equal(steps.all.flat[:, 0, :3], steps.flat)
    assert not steps.all.flat[:, 0, 3:].any()


@pytest.mark.parametrize("name", [n for n, each in ALGORITHMS.items() if not each.is_stock])
def test_every_algorithm_learns_from_it_and_the_return_stays_the_games(train, name):
    """The game pays nothing for an action, so only the model's reward can decide it."""
    reward = {"name": f"{OWN}:Matching", "weight": 5, "action": 1}
    overrides = method_game("Weather") | {"algorithm.name": name, KEY: reward}
    overrides |= {"algorithm.warmup": 0, "algorithm.agent_steps_per_gradient": 4}
    result = train(overrides | {"stop.env_steps": 600, "algorithm.learning_rate": 0.01})
    seen = {"a": np.float32([1, 0, 0, 0]), "b": np.float32([0, 1, 0, 0])}
    assert harness.load_policy(result.policies["shared"]).act(seen, True) == {"a": 1, "b": 1}
    episodes = lines(result.folder, "episodes.jsonl")
    assert {each["return_per_capita"] for each in episodes} == {-1, 1}
    assert 2 < lines(result.folder)[-1]["policies"]["shared"]["matching_reward"] <= 5


def test_a_model_sees_guests_and_frozen_policies(train):
    overrides = method_game("Weather") | {"policies.sharing": "independent", "stop.env_steps": 1500}
    overrides["policies.overrides"] = {
        "b": {"algorithm": {"intrinsic_rewards": {"name": f"{OWN}:Matching", "weight": 5}}}
    }
    overrides["population"] = {
        "mix": {"one": 1},
        "guests": {"one": f"{OWN}:Constant"},
        "slots": "a",
    }
    policy = harness.load_policy(train(overrides).policies["b"])
    assert policy.probabilities({"b": np.float32([0, 1, 0, 0])})["b"][1] > 0.9


def test_a_model_is_trained_reported_and_resumed(train):
    result = train({KEY: {"name": f"{OWN}:Learned", "learning_rate": 0.1, "epochs": 4}})
    train({"stop.env_steps": 400}, None, resume=result.folder)
    logged = [line["policies"]["shared"] for line in lines(result.folder)]
    assert [each["learned_calls"] for each in logged] == [1, 2, 3, 4]
    assert logged[3]["learned_loss"] < 0.7 * logged[0]["learned_loss"]
    saved = last_checkpoint(result.folder).policies["shared"].rewards
    assert saved["learned/optimizer/layer.weight/step"] == 4

    later = train({KEY: {"name": f"{OWN}:Learned", "epochs": 0}}, init_from=result.folder)
    kept = last_checkpoint(later.folder).policies["shared"].rewards
    key = "learned/weights/model.layer.weight"
    assert (kept[key] == saved[key]).all()


def test_a_weight_of_zero_leaves_the_policy_as_it_would_be(train):
    with_models = train({KEY: [{"name": name, "weight": 0} for name in ("rnd", "curiosity")]})
    assert same_arrays(weights(with_models.folder), weights(train().folder))


def model_and_steps(model_class, overrides, **settings):
    torch.manual_seed(0)
    runner = start_runner(overrides)
    source = sources_of(runner, 40)["shared"]
    spec = model_class.Settings(name="any", **settings)
    return model_class(spec, Spaces.of(source.description, None)), Steps(source)


def fit(model, steps):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        model.loss(steps).mean().backward()
        optimizer.step()


def test_rnd_pays_more_for_what_it_has_not_been_trained_on():
    model, steps = model_and_steps(Rnd, {"env.factory": f"{OWN}:Repeated"})
    model.reward(steps)
    is_familiar = steps.next.flat[:, 0] == 0
    fit(model, steps[is_familiar])
    rewards = model.reward(steps)
    assert rewards[~is_familiar].min() > 100 * rewards[is_familiar].max()


def test_curiosity_pays_for_what_an_action_does_not_explain():
    """What an agent sees next is the other's random action, or with `a` alone, nothing new."""
    errors = {}
    for name in ("Repeated", "Secret"):
        model, steps = model_and_steps(Curiosity, {"env.factory": f"{OWN}:{name}"})
        steps = steps[steps.agents == 1]
        before = model.reward(steps).mean().item()
        model.encoder.requires_grad_(False)
        fit(model, steps)
        errors[name] = model.reward(steps).mean().item(), before
    assert errors["Secret"][0] < 1e-3 < errors["Repeated"][0] < errors["Repeated"][1]


def test_curiositys_loss_by_hand():
    model, steps = model_and_steps(Curiosity, {"env.factory": f"{OWN}:Repeated"}, hidden=[4])
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    torch.nn.init.constant_(model.encoder.hidden[0].bias, 20)
    # The features are four 20s and the prediction is 0. The inverse model guesses evenly.
    assert model.reward(steps).unique().tolist() == [800]
    assert model.loss(steps).mean().item() == pytest.approx(0.2 * 800 + 0.8 * math.log(2))


def test_rare_colours_pays_a_colours_surprisal_once_in_a_sequence():
    model, steps = model_and_steps(RareColours, {"env": "coins", "resources.envs_per_runner": 2})
    images = steps.source.fragment.inputs["observation/RGB"]
    images[:] = 0
    length = 21
    assert len(images) == 4 * length
    images[[3, 7], 0, 0] = 9  # Twice in the first sequence.
    images[[5, length + 5], 1, 1, 2] = 200  # In two of the four.
    rewards = model.reward(steps)
    paid = {row: reward for row, reward in enumerate(rewards.tolist()) if reward}
    assert paid == pytest.approx({2: math.log(4), 4: math.log(2), 24: math.log(2)})


def test_rare_colours_logs_no_learning_rate(train):
    run = train({"env": "coins", KEY: "rare_colours", "stop.env_steps": 100})
    logged = (run.folder / "metrics.jsonl").read_text()
    assert "rare_colours_weight" in logged
    assert "rare_colours_learning_rate" not in logged


def test_normalised_rewards_do_not_depend_on_the_games_scale():
    runner = start_runner({"env.factory": f"{OWN}:Repeated", "algorithm.normalize_rewards": True})
    source = sources_of(runner, 30)["shared"]
    results = []
    for scale in (1, 1000):
        source.fragment.steps["reward"] *= scale
        spaces = Spaces.of(source.description, None)
        rewards = PolicyRewards(runner.plan.spec.algorithm, spaces, source.learner, {}, 0)
        results.append(rewards.apply(source, 60, {}, 0)[0].steps["reward"])
    assert np.allclose(*results, rtol=1e-4)
    scaled = torch.from_numpy(results[0][source.is_decision])
    returns = Steps(source).discounted_sums(scaled, 0.99)
    assert returns.std(correction=0).item() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        ("rdn", harness.InputError, "'rdn' is not known"),
        ({"weight": 1}, harness.InputError, "needs a name"),
        ({"name": "rnd", "wieght": 1}, harness.InputError, "Did you mean 'weight'"),
        ("rare_colours", harness.InputError, "needs an image"),
        ({"name": "rare_colours", "epochs": 2}, harness.InputError, "no use for `epochs`"),
        (f"{OWN}:Pulled", harness.InputError, "subclass of harness.methods.RewardModel"),
        (f"{OWN}:Nosy", harness.RunError, "sees_all_agents = True"),
        (f"{OWN}:Column", harness.RunError, r"must have the shape \[\d+\]"),
    ],
)
def test_a_mistake_is_explained(train, reward, error, message):
    with pytest.raises(error, match=message):
        train({KEY: reward})


def test_social_influence_pays_the_leader_and_not_the_follower(train):
    influence = {"name": "social_influence:SocialInfluence", "weight": 1, "learning_rate": 0.01}
    overrides = {"env": f"{OWN}:Follower", "policies.sharing": "independent", KEY: influence}
    overrides |= {"python_path": [str(ROOT), str(ROOT / "experiments")], "stop.env_steps": 3000}
    overrides["policies.overrides"] = {"a": {"algorithm": {"learning_rate": 0}}}
    paid = lines(train(overrides | {"algorithm.gamma": 0.5}).folder)[-1]["policies"]
    # A fair coin that is copied without fail would give log 2 at nine of ten steps.
    assert 0.3 < paid["a"]["social_influence_reward"] < 0.9 * np.log(2) + 0.01
    assert paid["b"]["social_influence_reward"] < 0.05


@pytest.mark.parametrize("limit", [0.1, 1])
def test_the_weight_fades_as_the_games_rewards_get_dense(train, limit):
    model = {"name": f"{OWN}:Learned", "weight": 1, "until_reward_density": limit}
    line = lines(train({KEY: model, "stop.env_steps": 100}).folder)[0]
    density = line["return_per_capita"] / 10
    # Its reward is uniform from 0 to 1.
    expected = 0.5 * max(0, 1 - density / limit)
    assert line["policies"]["shared"]["learned_reward"] == pytest.approx(expected, rel=0.1)
