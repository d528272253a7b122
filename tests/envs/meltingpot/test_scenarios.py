"""Scenarios, with bots that Melting Pot's code loads from models that are built here."""

import json
import subprocess
import sys

import numpy as np
import pytest

from envs.meltingpot import MeltingPotEnv, scenarios
from envs.meltingpot.scenario_env import ScenarioEnv
from tests.support import ROOT

# TensorFlow gets a separate process.
CHECK_BOTS = "import sys, tests.envs.meltingpot.stand_in_bots as bots; bots.main(sys.argv[1])"


def test_twelve_scenarios_need_no_bots(tmp_path):
    every = scenarios.all_scenarios().values()
    assert len(every) == 312
    assert sum(scenarios.why_unplayable(each, tmp_path) is None for each in every) == 12


def test_only_focal_players_act_and_everyone_is_paid(tmp_path):
    scenario = scenarios.all_scenarios()["territory__rooms_14"]
    env = ScenarioEnv(scenario, tmp_path, observations=["RGB"])
    observations, _ = env.reset(seed=0)
    assert list(observations) == ["player_2", "player_3", "player_4"]
    assert observations["player_2"]["RGB"].shape == (11, 11, 3)
    assert env.bots == {"player_0": "noop_bot", "player_1": "noop_bot"}
    assert len(env.step(dict.fromkeys(observations, 1))[1]) == 5


def test_steps_out_of_play_follow_from_the_zaps():
    """A hit takes a player out of clean_up for 50 steps."""
    env = MeltingPotEnv(substrate="clean_up", deterministic=True)
    rng = np.random.default_rng(0)
    hits = []
    env.reset(seed=0)
    over = False
    step = 0
    while not over:
        actions = dict(zip(env.agents, rng.integers(8, size=7), strict=True))
        _, _, ended, cut, infos = env.step(actions)
        over = ended["__all__"] or cut["__all__"]
        step += 1
        hits += [step for info in infos.values() if "zap_received" in info.get("events", {})]
    expected = sum(min(50, step - at) for at in hits)
    assert len(hits) > 5
    reported = sum(info["steps_out_of_play"] for info in infos.values())
    assert abs(reported - expected) <= 3 * len(hits)


@pytest.mark.system
def test_saved_model_bots_see_what_they_see_in_the_official_scenario(tmp_path):
    command = [sys.executable, "-c", CHECK_BOTS, str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    played, broken = json.loads((tmp_path / "found.json").read_text())
    assert played["episodes"] == 2
    assert played["background_per_capita_return"] is not None
    assert "does not load" in broken
