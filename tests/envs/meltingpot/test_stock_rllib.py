import math

import pytest
import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

from envs.meltingpot import MeltingPotEnv
from harness.cluster.local_ray import LocalRay, confined_to_loopback

pytestmark = pytest.mark.system


def test_the_environment_trains_under_stock_ppo(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    config = (
        PPOConfig()
        .environment(MeltingPotEnv, env_config={"substrate": "coins"})
        .env_runners(
            num_env_runners=0,
            env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True),
        )
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .training(train_batch_size_per_learner=128, minibatch_size=64, num_epochs=1)
    )
    with confined_to_loopback():
        private_ray = LocalRay()
        try:
            private_ray.start(1, tmp_path / "logs", "INFO")
            algorithm = config.build_algo()
            result = algorithm.train()
            algorithm.stop()
        finally:
            private_ray.stop()
    assert result["num_env_steps_sampled_lifetime"] == 128
    assert math.isfinite(result["learners"]["shared"]["total_loss"])
    assert not ray.is_initialized()
