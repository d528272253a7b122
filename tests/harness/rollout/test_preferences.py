"""Social preferences that each player draws: its rewards, what it is shown, and a saved policy."""

import math

import numpy as np
import onnxruntime
import pytest

import harness
from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.spec.blocks.preferences import Draw, draw_preferences
from tests.support import (
    lines,
    method_game,
    plan_of,
    same_arrays,
    spec_of,
    stored_episodes,
    weights,
)
from tests.support.rollouts import start_runner

SVO = {"shaping.svo": {"uniform": [-30, 90]}}
COINS = {"env": {"substrate": "coins", "max_length": 30}, "resources.envs_per_runner": 3}
SIGNALS = {"env": {"factory": "tests.frozen_games:Signals", "args": {"players": 3}}}
ALL = SVO | {
    "shaping.sharing": {"choices": [0, 0.5]},
    "shaping.inequity": {"envy": {"gaussian": [1, 2]}, "guilt": 0.25, "memory": 0},
}


def roll_out(overrides, env_steps):
    runner = start_runner(overrides)
    return runner.roll_out(env_steps, settings=env_settings_at(runner.plan.spec, {}, Counters()))


def test_each_player_learns_from_the_preferences_that_it_is_shown():
    rollout = roll_out(method_game("Dilemma") | ALL, 40)
    fragment = rollout.fragments["shared"]
    columns = {name.rpartition("/")[2]: each[::2, 0] for name, each in fragment.inputs.items()}
    gives = fragment.steps["action"][::2, 0]
    own = 3 * gives.reshape(-1, 2)[:, ::-1].ravel() - gives
    other = own.reshape(-1, 2)[:, ::-1].ravel()
    expected = np.cos(columns["svo"]) * own + np.sin(columns["svo"]) * other
    expected += columns["sharing"] * (other - own) / 2
    expected -= columns["envy"] * (other - own).clip(0) + 0.25 * (own - other).clip(0)
    np.testing.assert_allclose(fragment.steps["reward"][::2], expected, atol=1e-5)
    assert len(set(columns["svo"])) == 80
    assert set(columns["sharing"]) == {0, 0.5}
    assert columns["envy"].min() == 0
    assert "guilt" not in columns
    logged = [a["preferences"]["svo"] for each in rollout.episodes for a in each["agents"].values()]
    np.testing.assert_allclose(np.radians(logged), columns["svo"], atol=1e-6)


def test_a_draw_lasts_for_its_episode_and_keeps_the_fast_path():
    fragment = roll_out(COINS | SVO, 120).fragments["shared"]
    sequences = np.split(
        fragment.inputs["preferences/svo"][:, 0], fragment.row_counts.cumsum()[:-1]
    )
    assert {len(set(each)) for each in sequences} == {1}
    assert len({each[0] for each in sequences}) == len(sequences) == 12
    assert plan_of(COINS | SVO).path == plan_of(COINS).path


def test_a_policy_is_shown_what_it_draws_in_any_lesson_or_what_the_network_names():
    def shown(overrides):
        policies = plan_of({"policies.sharing": "independent"} | overrides).policies
        return [each.preferences for each in policies.values()]

    wide = {"svo": Draw(uniform=(-30, 90))}
    assert shown({"policies.overrides.agent_1.shaping.svo": SVO["shaping.svo"]}) == [{}, wide]
    assert shown(SVO | {"network.preferences": []}) == [{}, {}]
    assert shown({"shaping.svo": 45, "network.preferences": "svo"}) == [{"svo": Draw(value=45)}] * 2
    lessons = [{"name": "a", "until": {"env_steps": 100}}, {"name": "b", "shaping": {"svo": 10}}]
    assert shown(SVO | {"curriculum": lessons}) == [{"svo": Draw(value=10)}] * 2


def test_lessons_change_what_is_drawn_and_shown(train):
    first = {"name": "a", "shaping": {"svo": {"choices": [1, 2]}}, "until": {"env_steps": 100}}
    result = train({"curriculum": [first, {"name": "b", "shaping": {"svo": 10}}]})
    found = {}
    for episode in lines(result.folder, "episodes.jsonl"):
        drawn = {each["preferences"]["svo"] for each in episode["agents"].values()}
        found.setdefault(episode["lesson"], set()).update(drawn)
    assert found == {"a": {1, 2}, "b": {10}}


def test_a_policy_acts_on_its_preference_wherever_it_plays(train, cli):
    """Giving is right for an altruist alone."""
    overrides = {"shaping.svo": {"choices": [0, 90]}, "network.normalize": True}
    result = train(method_game("Dilemma") | overrides | {"stop.env_steps": 1200})
    seen = {"a": np.float32([1, 0, 0, 0]), "b": np.float32([0, 1, 0, 0])}

    policy = harness.load_policy(result.policies["shared"], seed=0)
    policy.reset({"a": {"svo": 90}, "b": {"svo": 0}})
    assert policy.act(seen, greedy=True) == {"a": 1, "b": 0}
    drawn = set()
    for _ in range(20):
        policy.reset()
        chance, svo = policy.probabilities(seen)["a"][1], policy.preferences["a"]["svo"]
        assert policy.act(seen, greedy=True)["a"] == round(chance) == svo / 90
        drawn.add(svo)
    assert drawn == {0, 90}
    for wrong, message in [({"envy": 1}, "which are: svo"), ({"svo": math.nan}, "must lie")]:
        with pytest.raises(harness.InputError, match=message):
            policy.reset({"a": wrong})
    with pytest.raises(harness.InputError, match="an RLModule gets only"):
        policy.as_rl_module()

    assert cli("evaluate", result.folder, "--episodes", 12, "--greedy", "--local")[0] == 0
    returns = set()
    for episode in stored_episodes(result.folder):
        a, b = (episode["agents"][agent]["preferences"]["svo"] / 90 for agent in "ab")
        assert episode["agents"]["a"]["return"] == 3 * b - a
        returns.add(3 * b - a)
    assert len(returns) > 2

    assert cli("export", result.folder)[0] == 0
    session = onnxruntime.InferenceSession(result.folder / "exports" / "shared.onnx")
    inputs = {"observation": np.tile(seen["a"], (3, 1))}
    inputs["preferences/svo"] = np.float32([[0], [5], [90]])
    assert session.run(["greedy_action"], inputs)[0].tolist() == [0, 0, 1]

    guest = {"mix": {"learner": 1, "old": 1}, "guests": {"old": {"run": str(result.folder)}}}
    beside = train(method_game("Dilemma") | {"population": guest, "stop.env_steps": 100})
    agents = [a for each in lines(beside.folder, "episodes.jsonl") for a in each["agents"].values()]
    assert {a["preferences"]["svo"] for a in agents if a.get("guest")} == {0, 90}
    assert not any("preferences" in a for a in agents if not a.get("guest"))


def test_a_resumed_run_goes_on_with_its_draws_and_may_change_later_ones(train):
    overrides = COINS | ALL | {"network.lstm": 4, "algorithm.env_steps_per_update": 50}
    whole, part = (train(overrides | {"stop.env_steps": steps}) for steps in (200, 100))
    train({"stop.env_steps": 200}, None, resume=part.folder)
    assert same_arrays(weights(part.folder), weights(whole.folder))
    train({"stop.env_steps": 250, "shaping.svo": {"choices": [7]}}, None, resume=part.folder)
    policy = harness.load_policy(part.policies["shared"])
    policy.reset({"player_0": {}})
    assert policy.preferences["player_0"]["svo"] == 7
    with pytest.raises(harness.InputError, match=r"network\.preferences: cannot change"):
        train({"stop.env_steps": 300, "shaping.svo": 7}, None, resume=part.folder)


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithm.name": "mappo"},
        {"algorithm.name": "poca", "policies.sharing": "independent"},
        {"algorithm.name": "advantage_alignment", "network.lstm": 4},
        {"algorithm.name": "qmix", "algorithm.warmup": 0},
        {
            "algorithm.name": "sac",
            "algorithm.warmup": 0,
            "algorithm.intrinsic_rewards": "curiosity",
        },
        {"network": {"module": "tests.own_methods:Gru"}},
    ],
    ids=lambda overrides: str(next(iter(overrides.values()))),
)
def test_every_kind_of_learner_takes_them_beside_guests(train, overrides):
    mixed = {"population.mix": {"learner": 2, "random": 1}, "stop.env_steps": 100}
    if "policies.sharing" in overrides:
        mixed["policies.overrides.agent_0.network.preferences"] = []
    result = train(SIGNALS | SVO | mixed | overrides)
    policy = harness.load_policy(list(result.policies.values())[-1])
    logits = []
    for svo in (0, 90):
        policy.reset({"agent_2": {"svo": svo}})
        logits.append(policy.logits({"agent_2": np.ones(4, np.float32)})["agent_2"])
    assert (logits[0] != logits[1]).any()


def test_the_encoder_of_the_experiment_coins_passes_them_on():
    overrides = COINS | {"network.encoder": "harness.recipes.coins:OwnColour"}
    plain, shown = (start_runner(overrides | each).networks["shared"] for each in ({}, SVO))
    assert shown.trunk.encoder.size == plain.trunk.encoder.size + 1


def test_draws_are_independent_and_follow_their_distributions():
    draws = {"svo": Draw(uniform=(0, 1)), "sharing": Draw(uniform=(0, 1))}
    table = np.array([list(draw_preferences(draws, seed).values()) for seed in range(2000)])
    assert table.mean(0) == pytest.approx([0.5, 0.5], abs=0.03)
    assert abs(np.corrcoef(table.T)[0, 1]) < 0.1


def test_a_draw_is_stored_as_it_was_written():
    assert spec_of(SVO).to_data()["shaping"]["svo"] == SVO["shaping.svo"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"shaping.svo": {"uniform": [0, 200]}}, "shaping.svo: must lie between -180 and 180"),
        ({"shaping.sharing": {"choices": [0, 2]}}, "must lie between 0 and 1, not 2"),
        ({"shaping.inequity.envy": {"gaussian": [-1, 1]}}, "must be 0 or more"),
        ({"shaping.svo": {"unifrom": [0, 1]}}, "Did you mean 'uniform'"),
        ({"shaping.svo": {"uniform": [0, 1], "choices": [1]}}, "must have one of"),
        ({"network.preferences": "svp"}, "'svp' is not known"),
        (SVO | {"env": {"kind": "unity"}}, "take only sensors"),
        (SVO | {"network": {"module": "tests.rllib_project:Recording"}}, "network.flatten: true"),
    ],
)
def test_what_cannot_be_drawn_or_shown_is_refused(overrides, message):
    with pytest.raises(harness.InputError, match=message):
        plan_of(overrides)
