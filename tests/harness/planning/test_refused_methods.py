"""Algorithms, partners, shaping and encoders that cannot work with a game."""

import pytest

import harness
from tests.support import (
    game,
    method_game,
)


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"algorithm": "dqn", **game("Mixed")}, "dqn cannot learn continuous actions"),
        ({"algorithm": "sac", **method_game("Unbounded")}, "sac needs bounds"),
        ({"policies.overrides.shared.algorithm.max_lag": 1}, "is the same for every policy"),
        ({"stop.target": {"metric": "elo", "at_least": 1}}, "only self-play gives a rating"),
        ({"self_play": True, "env.args.players": 1}, "needs two sides"),
        ({"population.mix": {"randon": 1}}, "Did you mean 'random'"),
        ({"population": {"mix": {"idle": 1}, "slots": "x"}}, "matches none of"),
        ({"population": {"mix": {"idle": 1}, "min_learners": 2}}, "leaves none"),
        ({"population": {"mix": {"old": 1}, "guests": {"old": "nowhere"}}}, "not a run's folder"),
        ({"self_play": True, "population.mix": {"learner": 1, "idle": 1}}, "leaves none"),
        ({"shaping.svo": 200}, "between -180 and 180"),
        ({"shaping.function": "tests.support:summary"}, "must take"),
        ({"network.encoder": "tests.method_games:Sqares"}, "Did you mean 'Squares'"),
        ({"network.encoder": "torch.nn:Identity"}, "must give a tensor"),
        ({"network.encoder": "torch.nn:Linear"}, "raised TypeError"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(train, tmp_path, overrides, problem):
    with pytest.raises(harness.InputError, match=problem):
        train(overrides, local=False)
    assert not list(tmp_path.iterdir())
