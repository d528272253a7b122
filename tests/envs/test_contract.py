"""The checker of a user's environment, and the factories that make one."""

import gymnasium as gym
import numpy as np
import pytest

from envs.contract import check_env
from envs.custom import make_env
from envs.errors import EnvSetupError
from envs.probes import Identity


def with_step(change):
    """Return the identity probe, with `change` applied to the result of each step."""

    class Broken(Identity):
        def step(self, action_dict):
            return change(*super().step(action_dict))

    return Broken()


@pytest.mark.parametrize(
    ("change", "explanation"),
    [
        (lambda o, r, d, t, i: (o, r, d, i), "returned 4 values"),
        (lambda o, r, d, t, i: (o, 1.0, d, t, i), "rewards as float"),
        (lambda o, r, d, t, i: (o, r, {"agent_0": False}, t, i), "no '__all__'"),
        (lambda o, r, d, t, i: (o, {"agent_0": np.nan}, d, t, i), "one finite number"),
        (lambda o, r, d, t, i: ({"agent_0": np.zeros(5)}, r, d, t, i), r"shape \(5,\)"),
        (lambda o, r, d, t, i: ({"agent_0": np.full(4, np.inf)}, r, d, t, i), "NaN or infinity"),
        (
            lambda o, r, d, t, i: ({"stranger": np.zeros(4)}, r, d, t, i),
            "'stranger', which has",
        ),
        (lambda o, r, d, t, i: (o, r, d, t, {"agent_0": {"events": ["x"]}}), "behaviour counts"),
        (lambda o, r, d, t, i: 1 / 0, r"step 1 raised ZeroDivisionError.*test_contract.py"),
    ],
)
def test_a_breach_is_explained(change, explanation):
    with pytest.raises(EnvSetupError, match=explanation):
        check_env(with_step(change))


def test_play_shows_events_and_episode_length():
    description = check_env(Identity())
    assert (description.event_names, description.episode_length) == (("scored",), 10)


@pytest.mark.parametrize(
    ("factory", "explanation"),
    [
        ("no_such_module:make", "Cannot find the module"),
        ("envs.mine:make", "belongs to marl-harness"),
        ("envs.probes:Identiti", "Did you mean 'Identity'"),
        ("gymnasium.spaces:Dict", "returned Dict"),
        ("numpy:pi", "must be a function or class"),
    ],
)
def test_a_wrong_factory_is_explained(factory, explanation):
    with pytest.raises(EnvSetupError, match=explanation):
        make_env(factory)


def test_pettingzoo_time_limit_is_a_truncation_and_seeds_repeat():
    env = make_env("mpe2.simple_adversary_v3:parallel_env", {"max_cycles": 2})
    first, again = env.reset(seed=3)[0], env.reset(seed=3)[0]
    assert (first["agent_0"] == again["agent_0"]).all()
    endings = [env.step(dict.fromkeys(first, 0))[2:4] for _ in range(2)]
    assert [(a["__all__"], b["__all__"]) for a, b in endings] == [(False, False), (False, True)]


def test_gymnasium_is_one_agent():
    env = make_env("gymnasium:make", {"id": "CartPole-v1"})
    assert check_env(env).action_spaces == {"agent": gym.spaces.Discrete(2)}
