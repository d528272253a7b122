"""Games with a `Tuple` of spaces, and RLlib's games that declare no agents, train as they are."""

import gymnasium as gym
import pytest
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envs.contract import check_env
from envs.custom import as_multi_agent_env, make_env
from envs.errors import EnvSetupError
from tests.batched_games import require_simulator
from tests.support import lines, score

LISTED = "tests.batched_games:Listed"
TWO_STEPS = "ray.rllib.examples.envs.classes.multi_agent.two_step_game:TwoStepGame"


@pytest.mark.learning
def test_each_agent_learns_from_its_own_reward(train):
    run = train({"env": {"factory": LISTED}, "algorithm.gamma": 0.3, "stop.env_steps": 1000})
    assert score(run.folder / "policies" / "shared", LISTED) == 8


@pytest.mark.filterwarnings("ignore:.*The reward returned")
@pytest.mark.parametrize("name", ["lbforaging:Foraging-5x5-2p-1f-v3", "rware:rware-tiny-2ag-v2"])
def test_a_published_game_trains(train, monkeypatch, name):
    require_simulator(name.partition(":")[0], monkeypatch)
    env = {"factory": "gymnasium:make", "args": {"id": name, "max_episode_steps": 20}}
    episodes = lines(train({"env": env, "stop.env_steps": 100}).folder, "episodes.jsonl")
    assert {tuple(each["agents"]) for each in episodes} == {("agent_0", "agent_1")}


def test_one_reward_for_a_tuple_of_spaces_is_one_agent():
    assert check_env(make_env(LISTED, {"pools": True})).agents == ["agent"]


def test_an_agent_that_ends_early_leaves_and_the_other_plays_on(train):
    run = train({"env": {"factory": LISTED, "args": {"leaves_at": 3}}, "stop.env_steps": 100})
    episode = lines(run.folder, "episodes.jsonl")[0]
    steps = {agent: each["agent_steps"] for agent, each in episode["agents"].items()}
    assert (steps, episode["truncated"]) == ({"agent_0": 3, "agent_1": 8}, True)


def test_a_wrong_number_of_rewards_is_explained():
    with pytest.raises(EnvSetupError, match=r"in step 1, .* as rewards, not one for each of 2"):
        check_env(make_env(LISTED, {"rewards": 3}))


def test_rllibs_two_step_game_trains(train):
    run = train({"env": {"factory": TWO_STEPS}, "stop.env_steps": 100})
    episodes = lines(run.folder, "episodes.jsonl")
    assert {tuple(each["agents"]) for each in episodes} == {("0", "1")}
    assert {each["return_per_capita"] for each in episodes} == {0, 0.5, 3.5, 4}


def test_agents_that_are_named_nowhere_are_those_of_a_reset():
    class Silent(MultiAgentEnv):
        observation_space = action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return {"b": 0, "a": 1}, {}

    assert as_multi_agent_env(Silent()).possible_agents == ["b", "a"]
