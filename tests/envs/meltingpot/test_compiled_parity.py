"""A sample of what scripts/parity/engine_parity.py does for every compiled substrate."""

import dataclasses

import pytest

from envs.meltingpot import COMPILED_SUBSTRATES
from envs.meltingpot.compiled.games import CompiledGames
from envs.meltingpot.substrate import Substrate
from tests.support.engine_parity import VARIANTS, Case, compare, replays, role_sets, train_player
from tests.support.rule_branches import audit

pytestmark = pytest.mark.system

SAMPLE = [*VARIANTS, "territory__inside_out", "running_with_scissors_in_the_matrix__one_shot"]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_whole_episode_equals_the_lua_engines(name):
    recording = compare(Case(name, 1, "persistent", role_sets(name)[-1]))
    assert len(recording.actions) > 50


@pytest.mark.parametrize(
    ("name", "changes"), [(name, each) for name, variants in VARIANTS.items() for each in variants]
)
def test_a_changed_argument_changes_both_engines_alike(name, changes):
    changed = compare(Case(name, 2, "random", changes=changes, max_steps=600))
    assert not replays(dataclasses.replace(changed, case=Case(name, 2, "random", max_steps=600)))


def test_trained_cooks_serve_the_same_soups(tmp_path):
    name = "collaborative_cooking__cramped"
    # Enough for any seed to learn it, since another CPU's rounding gives another run.
    algorithm = {"env_steps_per_update": 2048, "minibatch_size": 512, "epochs": 4, "entropy": 0.02}
    algorithm |= {"learning_rate": 1e-3, "gamma": 0.98, "reward_scale": 0.1}
    shaping = {"bonuses": {"item_dropped_into_pot": 3, "cooked_food_collected_from_pot": 10}}
    cooks = train_player(name, tmp_path, 600_000, algorithm=algorithm, shaping=shaping)
    recording = compare(Case(name, 3, "trained"), cooks)
    games = CompiledGames(Substrate(name), 1)
    games.start([0], [3])
    reward = 0
    for actions in recording.actions:
        games.advance(actions[None])
        reward += games.rewards[0, 0]
    assert reward >= 20  # One soup.


def test_every_list_of_roles_in_a_scenario_is_compiled():
    for name in COMPILED_SUBSTRATES:
        for roles in role_sets(name):
            assert CompiledGames(Substrate(name, roles), 1).rewards.shape == (1, len(roles))


def test_every_branch_of_a_level_is_reached_and_a_fault_in_it_is_caught():
    cases = [Case("coins", 4, "persistent", changes=each) for each in ({}, *VARIANTS["coins"])]
    found = audit([compare(case) for case in cases])
    own = [branch for branch in found.branches if branch.startswith("coins.")]
    assert len(own) >= 8
    assert set(own) <= set(found.caught)
    # As a control: coins has no zapper, so its avatars are never removed.
    assert "avatar.update: player.frames_until_removal == 1 is True" not in found.reached
    assert "avatar.update: player.frames_until_removal == 1 is True" in found.branches
