"""An algorithm that needs the environment's global state gets it with every row."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.probes import Identity
from harness.algorithms.ppo import Ppo
from harness.errors import InputError
from harness.spec.blocks.algorithm import Needs
from harness.spec.blocks.algorithms import ALGORITHMS, PpoSpec
from tests.method_games import Turns
from tests.support import game, lines, plan_of, same_arrays, weights
from tests.support.rollouts import start_runner

STATEFUL = {"algorithm.name": "stateful"}
# The fragments that `StatefulPpo` has been given.
RECEIVED = []


class StatefulPpo(Ppo):
    def prepare_batch(self, batch):
        RECEIVED.extend(batch.fragments.values())
        return super().prepare_batch(batch)


class StatefulSpec(PpoSpec):
    implementation = f"{__name__}:StatefulPpo"
    needs = Needs(team_batches=True)
    sees_global_state = True


class TurnsWithState(Turns):
    state_space = gym.spaces.Discrete(3)

    def state(self):
        return self.tick


class FaultyState(Identity):
    """Its global state goes wrong in the named way, from the call number `after` on."""

    def __init__(self, fault, after=0):
        super().__init__()
        self._fault = fault
        self._good_calls = after
        box = gym.spaces.Box(0, 1, (2,))
        self.state_space = gym.spaces.Dict(part=box) if fault == "dict" else box

    def state(self):
        self._good_calls -= 1
        if self._good_calls >= 0:
            return np.zeros(2)
        if self._fault == "raises":
            raise NotImplementedError
        return np.zeros(3) if self._fault == "shape" else np.full(2, np.nan)


def local_game(name, **args):
    return {"env": {"factory": f"{__name__}:{name}", "args": args}}


@pytest.fixture(autouse=True, scope="module")
def stateful_algorithm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ALGORITHMS, "stateful", StatefulSpec)
        yield


def assert_states_match_observations(fragment):
    """`Scripted` observes (agent, episode, tick), and its state is [[episode, tick]]."""
    states = fragment.steps["global_state"]
    assert states.dtype == np.float32
    assert states.tolist() == fragment.inputs["observation"][:, None, 1:].tolist()


@settings(max_examples=15)
@given(
    st.integers(0, 99),
    st.lists(st.integers(1, 12), min_size=2, max_size=6),
    st.sampled_from(["shared", "independent"]),
)
def test_every_row_has_the_state_of_its_tick(seed, quotas, sharing):
    overrides = {"policies.sharing": sharing, "resources.envs_per_runner": 2}
    runner = start_runner(game("ScriptedWithState", seed=seed) | STATEFUL | overrides)
    assert runner.plan.global_state_shape == (1, 2)
    fragments = [each for quota in quotas for each in runner.roll_out(quota).fragments.values()]
    assert fragments
    for fragment in fragments:
        assert_states_match_observations(fragment)


def test_guests_rows_have_the_state_too():
    population = {"population.mix": {"learner": 1, "random": 1}}
    rollout = start_runner(game("ScriptedWithState") | STATEFUL | population).roll_out(40)
    (fragment,) = rollout.critic_only["shared"]
    assert_states_match_observations(fragment)


def test_an_agent_without_a_last_observation_bootstraps_from_the_final_state():
    fragment = start_runner(local_game("TurnsWithState") | STATEFUL).roll_out(2).fragments["shared"]
    assert fragment.steps["global_state"].tolist() == [0, 2, 1, 2]


def test_a_pettingzoo_game_gives_its_state():
    env = {"env": "mpe2.simple_adversary_v3:parallel_env", "policies.sharing": "independent"}
    fragments = start_runner(env | STATEFUL).roll_out(25).fragments.values()
    # This game's state is its three agents' observations, one after another.
    joined = np.concatenate([fragment.inputs["observation"] for fragment in fragments], axis=1)
    assert [each.steps["global_state"].tolist() for each in fragments] == [joined.tolist()] * 3


def test_all_rows_have_the_state_if_one_policys_algorithm_needs_it():
    policies = {"sharing": "independent", "overrides": {"a1": {"algorithm": {"name": "stateful"}}}}
    runner = start_runner(game("ScriptedWithState", regular=True) | {"policies": policies})
    fragments = runner.roll_out(7).fragments
    assert ["global_state" in each.steps for each in fragments.values()] == [True] * 3


def test_the_state_is_not_read_unless_it_is_needed():
    runner = start_runner(local_game("FaultyState", fault="raises"))
    assert runner.plan.global_state_shape is None
    assert "global_state" not in runner.roll_out(12).fragments["shared"].steps


def test_an_evaluation_during_training_does_not_read_the_state(train):
    """A game has enough good states for the run, but not for the evaluation's 300 steps."""
    evaluation = {"every_env_steps": 100, "episodes": 30}
    overrides = {"evaluation": evaluation, "stop.env_steps": 100, "faults.max_restarts": 0}
    run = train(local_game("FaultyState", fault="nan", after=250) | STATEFUL | overrides).folder
    assert lines(run)[-1]["evaluation"]["own"]["episodes"] == 30


@pytest.mark.parametrize(
    ("env", "explanation"),
    [
        ({}, "stateful needs a global state here, but this environment has none"),
        ({"env": "unity", "resources.runners": 0}, "needs a global state"),
        ({"env": {"factory": "gymnasium:make", "args": {"id": "CartPole-v1"}}}, "has none"),
        (local_game("FaultyState", fault="dict"), "the space of one array"),
        (local_game("FaultyState", fault="raises"), r"state\(\) raised NotImplementedError"),
        (local_game("FaultyState", fault="shape"), r"the global state has shape \(3,\)"),
        (local_game("FaultyState", fault="nan", after=4), "step 4, the global state holds NaN"),
    ],
)
def test_a_missing_or_broken_state_is_refused_before_training(env, explanation):
    with pytest.raises(InputError, match=explanation):
        plan_of(env | STATEFUL)


@pytest.mark.parametrize(("fault", "cause"), [("shape", "has shape (3,)"), ("nan", "holds NaN")])
def test_a_state_that_breaks_later_is_a_fault_of_the_environment(fault, cause):
    runner = start_runner(local_game("FaultyState", fault=fault, after=30) | STATEFUL)
    assert runner.attempt(40) is None
    assert cause in runner.collector.faults[0].cause


def test_the_state_reaches_the_algorithm_and_changes_no_stored_policy(train):
    RECEIVED.clear()
    overrides = game("ScriptedWithState", regular=True) | {"stop.env_steps": 100}
    with_state, without = train(overrides | STATEFUL), train(overrides)
    (fragment,) = RECEIVED
    assert_states_match_observations(fragment)
    assert same_arrays(weights(with_state.folder), weights(without.folder))
    first, second = (run.policies["shared"] / "policy.json" for run in (with_state, without))
    assert first.read_text() == second.read_text()
