"""All kinds of a user's own code at once: on Ray, with two learners, in a sweep and resumed."""

import pytest

from tests.own_methods import EVERYTHING
from tests.support import Command, last_checkpoint, lines, same_arrays, weights

pytestmark = pytest.mark.system

OWN = "tests.own_methods"


def on_ray(folder, *flags, **overrides):
    with Command(folder, *flags, overrides=EVERYTHING | overrides) as command:
        assert command.finish() == 0, command.output
    return command.run


def logged(run):
    """Return what the user's code has logged, for each update."""
    return [(line["policies"], line["custom"]) for line in lines(run)]


def test_a_sweep_on_ray_gives_the_runs_that_local_gives(tmp_path, train):
    key = "algorithm.intrinsic_rewards.0.weight"
    sweep = on_ray(tmp_path, "--num-workers", 1, **{"sweep.parameters": {key: [0.5, 2]}})
    first, second = sorted(sweep.glob("trial-*"))
    local = train(spec=second / "spec.yaml").folder
    assert same_arrays(weights(second), weights(local))
    assert logged(second) == logged(local)
    assert not same_arrays(weights(first), weights(second))


def test_two_learners_train_every_part_and_resume(tmp_path):
    flags = ["--num-learners", 2, "--num-workers", 1]
    run = on_ray(tmp_path, *flags)
    before = last_checkpoint(run).policies["shared"].rewards
    on_ray(tmp_path, *flags, "--resume", **{"stop.env_steps": 600})
    policies = [policies["shared"] for policies, _ in logged(run)]
    assert [each["learned_calls"] for each in policies] == [1, 2, 3, 4, 5, 6]
    assert [custom["total"] for _, custom in logged(run)] == [2, 4, 6, 8, 10, 12]
    for name in ("guess_loss", "learned_loss"):
        assert policies[-1][name] < policies[0][name] / 2
    after = last_checkpoint(run).policies["shared"].rewards
    step = "learned/optimizer/layer.weight/step"
    assert after[step] == 2 * before[step]


def test_two_learners_share_a_mixer(tmp_path):
    algorithm = {"name": "qmix", "warmup": 100, "agent_steps_per_gradient": 2, "tau": 0.05}
    algorithm |= {"exploration": 1, "learning_rate": 0.005, "n_step": 1}
    overrides = {"env": f"{OWN}:TwoStep", "algorithm": algorithm, "stop.env_steps": 1000}
    overrides["evaluation"] = {"every_env_steps": 1000, "episodes": 1}
    with Command(tmp_path, "--num-learners", 2, "--num-workers", 0, overrides=overrides) as command:
        assert command.finish() == 0, command.output
    assert lines(command.run)[-1]["evaluation"]["own"]["focal_per_capita_return"] == 8
