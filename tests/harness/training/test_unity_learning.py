"""Each stand-in is learned to near its best score, and only with the feature that it needs."""

import statistics

import pytest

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
