"""Each stand-in is learned to near its best score, and only with the feature that it needs."""

import statistics

import pytest
import yaml

from tests.envs.unity.recordings import lock_expert, write_demo
from tests.support import lines
from tests.support.unity import player, unity_spec

pytestmark = pytest.mark.learning

PPO = {"minibatch_size": 256, "epochs": 4, "learning_rate": 0.003, "entropy": 0.003, "gamma": 0.9}


def final_score(train, game, steps, network):
    """Train on a stand-in player, and return the mean return over the last 15% of the run."""
    spec = unity_spec(game, steps)
    spec |= {"network": {"hidden": [64], **network}}
    spec |= {"algorithm": {"agent_steps_per_update": 1024, **PPO}}
    result = train(spec=spec, quiet=True)
    episodes = lines(result.folder, "episodes.jsonl")
    late = [each for each in episodes if each["env_steps"] > 0.85 * result.env_steps]
    return statistics.fmean(each["return_per_capita"] for each in late)


def test_balance(train):
    assert final_score(train, player("balance", "--steps", 100), 25_000, {"normalize": True}) > 9.5


@pytest.mark.parametrize(
    ("game", "steps", "with_it", "without_it"),
    [
        ("maze", 15_000, {}, {"action_masks": False}),
        ("recall", 28_000, {"lstm": 32, "sequence_length": 5}, {}),
        ("relay", 14_000, {"attention": 32}, {"attention": 0}),
    ],
)
def test_a_game_needs_its_feature(train, game, steps, with_it, without_it):
    assert final_score(train, player(game), steps, with_it) > 0.9
    assert final_score(train, player(game), steps, without_it) < 0.5


def score_of_file(train, tmp_path, game, behaviour, steps, **settings):
    """Train from an ML-Agents file, and return the mean return of the last 100 episodes."""
    hyperparameters = {
        "batch_size": 128,
        "learning_rate": 0.003,
        "learning_rate_schedule": "constant",
    }
    if settings.get("trainer_type") == "sac":
        hyperparameters |= {"steps_per_update": 20, "tau": 0.05, "init_entcoef": 0.05}
    else:
        hyperparameters |= {"buffer_size": 512}
    block = {"max_steps": steps, "hyperparameters": hyperparameters}
    block |= {"network_settings": {"hidden_units": 32}, **settings}
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump({"behaviors": {behaviour: block}}))
    overrides = {"env.path": player(game)["path"], "resources.runners": 1, "report": False}
    episodes = lines(train(overrides, file, quiet=True).folder, "episodes.jsonl")
    return statistics.fmean(each["return_per_capita"] for each in episodes[-100:])


def test_scouts_give_up_their_own_reward_only_with_poca(train, tmp_path):
    assert score_of_file(train, tmp_path, "rescue", "Rescue", 8000, trainer_type="poca") > 0.6
    assert score_of_file(train, tmp_path, "rescue", "Rescue", 8000) < 0.2


def lock_settings(method, demo):
    """Return the keys of a behaviour that is helped by this method."""
    signal = {"strength": 0.05, "gamma": 0.9, "encoding_size": 32}
    imitation = signal | {"demo_path": str(demo), "use_actions": True, "learning_rate": 0.003}
    signals = {"curiosity": signal, "rnd": signal, "gail": imitation | {"strength": 0.1}}
    signals["vail"] = signals["gail"] | {"use_vail": True}
    chosen = {method.replace("vail", "gail"): signals[method]} if method in signals else {}
    settings = {"reward_signals": {"extrinsic": {"strength": 10}, **chosen}}
    if method == "cloning":
        settings["behavioral_cloning"] = {"demo_path": str(demo), "num_epoch": 20}
    return settings


@pytest.mark.parametrize(
    ("trainer", "method", "steps"),
    [
        ("ppo", "curiosity", 50_000),
        ("ppo", "rnd", 50_000),
        ("ppo", "gail", 30_000),
        ("poca", "vail", 30_000),
        ("sac", "gail", 20_000),
        ("ppo", "cloning", 12_000),
        ("ppo", "nothing", 50_000),
    ],
)
def test_the_lock_opens_only_with_help(train, tmp_path, trainer, method, steps):
    settings = lock_settings(method, write_demo(tmp_path / "expert.demo", lock_expert()))
    score = score_of_file(train, tmp_path, "lock", "Lock", steps, trainer_type=trainer, **settings)
    assert score < 0.05 if method == "nothing" else score > 0.8, score


def test_sac_recalls_only_with_a_memory(train, tmp_path):
    memory = {"hidden_units": 32, "memory": {"memory_size": 64, "sequence_length": 8}}
    work = train, tmp_path, "recall", "Recall", 20_000
    assert score_of_file(*work, trainer_type="sac", network_settings=memory) > 0.8
    assert score_of_file(*work, trainer_type="sac") < 0.5
