"""The environments train under RLlib's stock PPO, without the harness. All share one Ray."""

import math
import runpy

import pytest
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

from envs.unity import UnityEnv
from harness.cluster.local_ray import LocalRay, confined_to_loopback
from tests.support import ROOT, tiers
from tests.support.manual import write_files
from tests.support.unity import player

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("private_ray")]


@pytest.fixture(scope="module")
def private_ray(tmp_path_factory):
    """Start a Ray on loopback, and keep Tune's files out of the home folder."""
    folder = tmp_path_factory.mktemp("stock_rllib")
    with pytest.MonkeyPatch.context() as patch, confined_to_loopback():
        patch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(folder))
        local_ray = LocalRay()
        try:
            local_ray.start(1, folder / "logs", "INFO")
            yield
        finally:
            local_ray.stop()
    assert not ray.is_initialized()


def train_stock_ppo(config):
    """Train for two iterations of 64 env steps, check the loss, and return the last result."""
    algorithm = (
        config.env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1)
        .build_algo()
    )
    try:
        algorithm.train()
        result = algorithm.train()
    finally:
        algorithm.stop()
    assert math.isfinite(result["learners"]["shared"]["total_loss"])
    return result


def test_melting_pot_trains_with_the_manuals_config(tmp_path):
    write_files(ROOT / "docs" / "python.md", tmp_path)
    result = train_stock_ppo(runpy.run_path(str(tmp_path / "stock.py"))["config"])
    assert result["num_env_steps_sampled_lifetime"] == 128


@pytest.mark.parametrize(("game", "flatten"), [("balance", False), ("relay", True)])
def test_a_unity_game_trains(game, flatten):
    options = {**player(game), "episode_steps": 40, "max_agents": 64}
    connector = (lambda *_: FlattenObservations(multi_agent=True)) if flatten else None
    result = train_stock_ppo(
        PPOConfig()
        .environment(UnityEnv, env_config=options)
        .env_runners(env_to_module_connector=connector)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    )
    assert result["num_env_steps_sampled_lifetime"] == 128
    assert result["env_runners"]["num_episodes_lifetime"] >= 3


def test_the_guard_of_the_quick_tier_recognises_a_real_ray():
    assert tiers.ray_heads()
