"""A network's input of the agent's previous reward, wherever the policy plays."""

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

import harness
from harness.algorithms.rewards.base import ObservationEncoder
from harness.exporting.plain_model import plain_model
from harness.policy.description import PolicyDescription
from harness.policy.forward import TorchForward
from harness.policy.network import arrays_of
from harness.policy.onnx.runtime import session_for
from harness.spec.blocks.network import NetworkSpec
from tests.method_games import Pair
from tests.support import QUICK

SHOWN = {"network.previous_reward": True, "stop.env_steps": 300, "shaping.sharing": 0.5}
SHOWN |= {"algorithm.env_steps_per_update": 100, "callbacks": f"{__name__}:Watch"}
HARVEST = {"substrate": "commons_harvest__open", "max_length": 60}


class Counting(Pair):
    """Only `a` is paid, by the number of the step. It sits out the second."""

    length = 4

    def play(self, actions):
        return {"b": []} | ({} if self.tick == 1 else {"a": []}), {"a": float(self.tick)}


class Watch(RLlibCallback):
    fragments = ()

    def on_sample_end(self, *, samples, **_):
        Watch.fragments += (samples.fragments["shared"],)


def shown_by_sequence():
    for fragment in Watch.fragments:
        columns = (
            fragment.inputs["previous_reward"][:, 0],
            *map(fragment.steps.get, ["tick", "reward"]),
        )
        ends = fragment.row_counts.cumsum()[:-1]
        yield from zip(*(np.split(each, ends) for each in columns), strict=True)


@pytest.fixture(autouse=True)
def nothing_seen(monkeypatch):
    monkeypatch.setattr(Watch, "fragments", ())


def test_it_is_the_games_own_reward_since_the_last_decision_and_0_in_a_new_episode(train):
    run = train(SHOWN, QUICK | {"env": {"factory": f"{__name__}:Counting"}})
    whole = {tuple(shown) for shown, ticks, _ in shown_by_sequence() if np.ptp(ticks) == 4}
    assert whole == {(0, 1 + 2, 3, 4), (0, 0, 0, 0, 0)}

    policy, seen = harness.load_policy(run.policies["shared"]), {"a": np.zeros(4, np.float32)}
    unpaid = policy.logits(seen)["a"]
    policy.act(seen)
    with pytest.raises(harness.InputError, match="add_rewards"):
        policy.act(seen)
    policy.add_rewards({"a": 1, "b": 5})
    policy.add_rewards({"a": 2})
    given = {"observation": seen["a"][None], "previous_reward": np.float32([[3]])}
    expected = TorchForward(policy.module)(given).logits[0]
    assert np.allclose(policy.logits(seen)["a"], expected) and not np.allclose(unpaid, expected)
    model = plain_model(policy.module.description, arrays_of(policy.module))
    exported = session_for(model.SerializeToString())
    assert exported.run(["greedy_action"], given)[0] == [expected.argmax()]
    policy.act(seen)
    policy.add_rewards({})
    assert np.allclose(policy.logits(seen)["a"], unpaid)


def test_so_it_is_in_games_that_step_together(train):
    train(SHOWN | {"shaping.sharing": 0}, QUICK | {"env": HARVEST})
    sequences = list(shown_by_sequence())
    assert any(shown.any() for shown, _, _ in sequences)
    for shown, ticks, rewards in sequences:
        assert np.array_equal(shown[1:], rewards[:-1])
        assert ticks[0] or not shown[0]


def test_the_built_in_reward_models_do_not_see_it():
    spaces = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)
    policy = PolicyDescription.for_spaces(NetworkSpec(previous_reward=True), *spaces)
    assert "previous_reward" in policy.input_names
    assert ObservationEncoder(policy, [4]).vector_size == 4
