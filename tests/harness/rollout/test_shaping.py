"""Social preferences, and users' own parts."""

import math
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.data.context import Contexts
from harness.metrics.env_settings import EnvSettings, ShapingWeights
from harness.policy.description import PolicyDescription
from harness.policy.scripted import ScriptedActor
from harness.rollout.episode import Episode, Player, Slot
from harness.rollout.seats import Seats
from harness.rollout.shaping import Shaper
from harness.spec.blocks.network import NetworkSpec
from tests.support import lines, method_game, summary
from tests.support.unity import player, unity_spec

REWARDS = {"a": 6.0, "b": 0.0, "c": 3.0}


class Table:
    """Agents that each have a policy of their name, in the episodes that `episode_of` numbers."""

    def __init__(self, agents, teams=None, episode_of=lambda agent: 0):
        self.seats = Seats(teams or {}, [])
        self._shaper = Shaper(self.seats, Contexts())
        spaces = PolicyDescription.for_spaces(NetworkSpec(), *[gym.spaces.Discrete(2)] * 2)
        episodes = {}
        for agent in agents:
            number = episode_of(agent)
            episode = episodes.setdefault(number, Episode(number, 100 * number, 0))
            actor = ScriptedActor(spaces, True, None)
            self.seats.add(episode, agent, Player(agent, actor, Slot(agent, agent, "")))
            self.seats.join(episode, agent)

    def shape(self, rewards, settings, events=None):
        seats = self.seats
        seats.has_stepped[:] = [agent in rewards for agent in seats.agents]
        seats.rewards[:] = [rewards.get(agent, 0) for agent in seats.agents]
        for agent, counts in (events or {}).items():
            for name, count in counts.items():
                column = seats.event_column(name)
                seats.events[seats.agents.index(agent), column] = count
        return dict(zip(seats.agents, self._shaper.shape(settings).tolist(), strict=True))


def shape(rewards, events=None, teams=None, **shaping):
    return Table(rewards, teams).shape(rewards, EnvSettings(ShapingWeights(**shaping)), events)


def test_sharing_and_bonuses_by_hand():
    events = {"b": {"clean": 2, "zap": 1}}
    assert shape(REWARDS, events, sharing=0.5, bonuses={"clean": 0.25}) == {
        "a": 4.5,
        "b": 2,
        "c": 3,
    }
    teams = {"a": "red", "b": "red", "c": "blue"}
    assert shape(REWARDS, teams=teams, sharing=1) == {"a": 3, "b": 3, "c": 3}


def test_altruism_by_hand():
    assert shape(REWARDS, altruism=0.5) == pytest.approx({"a": 3.75, "b": 2.25, "c": 3})
    teams = {"a": "red", "b": "red", "c": "blue"}
    assert shape(REWARDS, teams=teams, altruism=0.5) == pytest.approx({"a": 4, "b": 2, "c": 3})
    for keys in {"altruism": 1}, {"altruism": 0.5, "sharing": 1}:
        assert shape(REWARDS, **keys) == pytest.approx(dict.fromkeys(REWARDS, 3))


def test_social_value_orientation_by_hand():
    assert shape(REWARDS, svo=90) == pytest.approx({"a": 1.5, "b": 4.5, "c": 3})
    assert shape(REWARDS, svo=30)["a"] == pytest.approx(3 * math.sqrt(3) + 0.75)
    assert shape(REWARDS, svo=-45)["b"] == pytest.approx(-4.5 / math.sqrt(2))
    assert shape({"a": 2.0}, svo=90) == {"a": 2}


def test_inequity_aversion_by_hand_and_by_policy():
    fair = ShapingWeights(envy=2, guilt=0.5, memory=0.5)
    table, settings = Table(REWARDS), EnvSettings(fair, {"b": ShapingWeights()})
    # a is ahead by 6 and 3. c is behind by 3 and ahead by 3.
    assert table.shape(REWARDS, settings) == {"a": 6 - 2.25, "b": 0, "c": 3 - 3 - 0.75}
    # The sums are now 3, 4 and 1.5.
    later = table.shape({"a": 0, "b": 4, "c": 0}, settings)
    assert later == {"a": -1 - 0.375, "b": 4, "c": -1.5 - 2.5}


def test_pocas_reward_has_the_teammates_sum_and_the_groups_reward_once():
    teams = {"a": "red", "b": "red", "c": "red", "d": "blue"}
    events = {agent: {"group_reward": 10} for agent in "abc"}
    rewards = {"a": 11, "b": 12, "c": 14, "d": 100}
    shaped = shape(rewards, events, teams, adds_teammates=True)
    assert shaped == {"a": 17, "b": 17, "c": 17, "d": 100}


@given(st.permutations("abcdefg"), st.lists(st.integers(-5, 5), min_size=7, max_size=7))
def test_only_those_in_play_in_an_agents_episode_are_its_teammates(agents, paid):
    """a, b and c play one episode, from which g has left. d and e play another, and f waits."""
    weights = {"sharing": 0.3, "svo": 20, "envy": 0.5, "guilt": 0.1, "memory": 0.9}
    rewards = dict(zip("abcdeg", map(float, paid), strict=False))
    table = Table(agents, episode_of=lambda agent: {"d": 1, "e": 1, "f": 2}.get(agent, 0))
    table.seats.leave([agents.index("g")])
    expected = {"f": 0, "g": rewards["g"]}
    for episode in ("abc", "de"):
        expected |= shape({agent: rewards[agent] for agent in episode}, **weights)
    assert table.shape(rewards, EnvSettings(ShapingWeights(**weights))) == pytest.approx(expected)


def test_inequity_is_neither_felt_nor_forgotten_while_an_episode_waits():
    table, settings = Table("ab"), EnvSettings(ShapingWeights(envy=1, memory=0.5))
    assert table.shape({"a": 4, "b": 0}, settings) == {"a": 4, "b": -4}
    assert table.shape({}, settings) == {"a": 0, "b": 0}
    assert table.shape({"a": 0, "b": 0}, settings) == {"a": 0, "b": -2}


@pytest.mark.parametrize(
    ("shaping", "gives"),
    [({}, False), ({"svo": 45}, True), ({"inequity": {"guilt": 1}}, True)],
)
def test_only_a_policy_with_the_preference_gives(train, shaping, gives):
    # Guilt needs someone to be ahead of: a partner who gives at random.
    overrides = {"policies.sharing": "independent", "policies.frozen": "b", "stop.env_steps": 2000}
    result = train(method_game("Dilemma") | overrides | {"policies.overrides.a.shaping": shaping})
    seen = {"a": np.float32([1, 0, 0, 0])}
    assert harness.load_policy(result.policies["a"]).act(seen, greedy=True) == {"a": gives}
    other = summary(result.folder)["policies"]["b"]
    assert other["shaped_return_per_capita"] == other["return_per_capita"]


def test_inequity_is_felt_also_at_steps_without_a_reward(train):
    shaping = {"shaping.inequity": {"envy": 1, "memory": 0.5}}
    result = train(method_game("Stag") | shaping | {"population.mix": {"idle": 1}})
    idle = [
        a
        for e in lines(result.folder, "episodes.jsonl")
        for a in e["agents"].values()
        if "guest" in a
    ]
    # One hare, at the first of five steps.
    assert pytest.approx(-0.6 * (1 + 0.5 + 0.25 + 0.125 + 0.0625)) in [
        a["shaped_return"] for a in idle
    ]


def test_a_reward_function_has_the_last_word_for_its_policy(train):
    own = {"agent_0": {"shaping": {"function": "tests.method_games:Contrary"}}}
    result = train({"policies": {"sharing": "independent", "overrides": own}})
    for episode in lines(result.folder, "episodes.jsonl"):
        first, second = episode["agents"].values()
        assert (first["shaped_return"], second["shaped_return"]) == (
            55 - first["return"],
            second["return"],
        )
    with pytest.raises(harness.RunError, match="must return a dict from agents to finite numbers"):
        train({"shaping.function": "tests.method_games:wordy"})


@pytest.mark.learning
def test_the_shipped_example_of_own_parts(train):
    result = train({"stop": {"episodes": 1}, "algorithm.env_steps_per_update": 512}, "own_parts")
    assert "best_return" in lines(result.folder)[-1]["custom"]
    actor = harness.load_policy(result.policies["shared"])._actor
    assert actor.network.trunk.encoder.module.conv.out_channels == 16
    # Another process must find the module by itself.
    subprocess.run([sys.executable, "-m", "harness.export", result.folder], check=True)
    assert (result.folder / "exports" / "shared.onnx").exists()


@pytest.mark.parametrize("algorithm", ["mappo", "sac"])
def test_an_own_encoder_is_exported_for_unity(train, algorithm):
    overrides = {"network.encoder": "tests.method_games:Squares", "network.normalize": True}
    overrides |= {
        "algorithm.name": algorithm,
        "algorithm.warmup": 0,
        "algorithm.learning_rate": 0.02,
    }
    result = train(overrides, unity_spec(player("recall")))
    rng = np.random.default_rng(0)
    seen = {key: rng.random((3, n), np.float32) for key, n in [("obs_0", 1), ("obs_1", 4)]}
    masks = np.ones((3, 5), np.float32)
    session = onnxruntime.InferenceSession(result.exports["Recall"])
    (numbers,) = session.run(["deterministic_continuous_actions"], {**seen, "action_masks": masks})
    observations = {
        i: {**{k: v[i] for k, v in seen.items()}, "action_mask": masks[i]} for i in range(3)
    }
    actions = harness.load_policy(result.policies["Recall"]).act(observations, greedy=True)
    assert np.allclose(numbers, [each["continuous"] for each in actions.values()], atol=1e-5)


def test_an_encoder_that_cannot_be_exported_is_refused_before_training(train, capfd):
    with pytest.raises(harness.InputError, match="cannot be exported to ONNX opset 9"):
        train({"network.encoder": "tests.method_games:Spectral"}, unity_spec(player("duel")))
    assert "Torch IR" not in "".join(capfd.readouterr())
