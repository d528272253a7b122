"""The shipped experiments' own code, against the games that it assumes things about."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from envs.meltingpot import MeltingPotEnv
from harness.recipes import coins, commons_harvest, territory_rooms
from tests.golden.outcome import read_json
from tests.support import ROOT
from tests.support.fixed_actions import exported_actions, greedy_actions


def test_only_a_players_first_claims_are_paid():
    shape = territory_rooms.FirstClaims()
    claim = {"events": {"claimed_resource": 1}}
    paid = [shape({"a": 1.0, "b": 1.0}, {}, {"a": claim, "b": {}}) for _ in range(37)]
    assert [each["a"] for each in paid] == [1.6] * 35 + [0.8] * 2
    assert {each["b"] for each in paid} == {1.0}
    assert shape({"a": 0.0, "b": 0.0}, {}, {"a": {}, "b": claim}) == {"a": 0.0, "b": 0.6}


def test_in_the_real_game_some_apples_are_fined_and_some_are_not():
    env = MeltingPotEnv(substrate="commons_harvest__open")
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    eaten = fined = 0
    for _ in range(900):
        actions = dict(zip(env.agents, rng.integers(7, size=7), strict=True))
        observations, rewards, *_, infos = env.step(actions)
        fines = commons_harvest.spare_the_last_apples(rewards, observations, infos)
        assert all(rewards[player] == 1 for player in fines)
        eaten += sum(rewards.values())
        fined += len(fines)
    assert 10 < fined < eaten - 10


def test_a_coin_that_looks_like_ones_own_costs_the_other_player_nothing():
    env = MeltingPotEnv(substrate="coins")
    encoder = coins.OwnColour({})
    rng = np.random.default_rng(0)
    distances = {0.0: [], -2.0: []}
    for seed in range(4):
        observations, _ = env.reset(seed=seed)
        for _ in range(299):
            view = torch.tensor(observations["player_0"]["RGB"][None]) / 255
            brightness, unlike = encoder({"RGB": view}).view(11, 11, 2)[coins.ROW - 1, coins.COLUMN]
            action = 1 if brightness > 0 and rng.random() < 0.7 else rng.integers(7)
            observations, rewards, *_ = env.step({"player_0": action, "player_1": 0})
            if action == 1 and rewards["player_0"] == 1 and brightness > 0:
                distances[rewards["player_1"]].append(float(unlike / brightness))
    assert max(distances[0.0]) < min(distances[-2.0])


@pytest.mark.system
def test_a_policy_with_a_shipped_encoder_exports_from_any_folder(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored_runs" / "format-1-coins", tmp_path / "run")
    policy = run / "policies" / "shared"
    command = [sys.executable, "-m", "harness.export", run]
    subprocess.run(command, check=True, cwd=tmp_path)
    actions = exported_actions(run / "exports" / "shared.onnx", read_json(policy / "policy.json"))
    np.testing.assert_array_equal(actions, greedy_actions(policy))
