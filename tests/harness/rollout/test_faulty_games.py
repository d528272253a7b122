"""A mistake in a user's game is named, or does no harm. It never gives wrong numbers."""

import math

import gymnasium as gym
import numpy as np
import pytest

import harness
from envs.step_checks import StepChecks
from harness.policy.spaces import observation_parts
from harness.spec import resolving, sources
from tests import faulty_games
from tests.support import lines, summary

BASE = {
    "algorithm": {"env_steps_per_update": 40},
    "network": {"hidden": [4]},
    "resources": {"runners": 0, "envs_per_runner": 1},
    "stop": {"env_steps": 80},
    "report": False,
}


def game(name, **args):
    return BASE | {"env": {"factory": f"tests.faulty_games:{name}", "args": args}}


@pytest.mark.parametrize("at", [3, 50], ids=["at the start", "in mid-run"])
@pytest.mark.parametrize(
    ("slip", "named"),
    [
        ({"part": "rewards", "key": "__all__", "value": 2}, "a reward under '__all__'"),
        ({"part": "rewards", "key": "A", "value": 1}, "no agent. Did you mean 'a'\\?( The run|$)"),
        ({"part": "rewards", "value": 1e30}, "the reward of 'a' is 1e\\+30"),
        ({"part": "terminateds", "key": "c", "value": True}, "an ending under 'c'"),
        ({"part": "observations", "value": [1, 2]}, r"observation of 'a' has shape \(2,\)"),
        ({"part": "observations", "value": "oops"}, "observation of 'a' is "),
        ({"part": "observations", "value": -1, "discrete": True}, "observation of 'a' .*cannot"),
        ({"part": "observations", "value": 11, "discrete": True}, "observation of 'a' .*cannot"),
        ({"part": "observations", "value": [1e300]}, "observation of 'a' holds NaN or infinity"),
        ({"part": "infos", "value": {"events": {"far": math.nan}}}, "'far': nan"),
        ({"part": "infos", "value": {"steps_out_of_play": math.nan}}, "steps_out_of_play of 'a'"),
        ({"part": "infos", "value": {"action_mask": [1, 0, 1]}}, "none had one at the reset"),
    ],
)
def test_a_breach_is_named(train, slip, named, at):
    with pytest.raises(harness.InputError if at == 3 else harness.RunError, match=named):
        train({}, game("Slip", at=at, **slip))


def test_counts_in_small_integers_do_not_wrap(train):
    episodes = lines(train({}, game("Slip")).folder, "episodes.jsonl")
    assert episodes[0]["agents"]["a"]["behaviour"] == {"hits": 1000}


def test_agents_that_logs_could_not_tell_apart_are_refused(train):
    with pytest.raises(harness.InputError, match="the agents 1 and '1' have one name"):
        train({}, game("Slip", agents=[1, "1"]))


def test_parts_of_an_observation_that_have_one_name_are_refused():
    space = gym.spaces.Dict(
        {"a/b": faulty_games.BOX, "a": gym.spaces.Dict({"b": faulty_games.BOX})}
    )
    with pytest.raises(ValueError, match="have the name observation/a/b"):
        observation_parts(space)


def test_an_observation_is_copied_before_another_game_can_change_it():
    games = [faulty_games.OneArray() for _ in range(2)]
    seen = [StepChecks(each).reset(each.reset(seed=seed))[0] for seed, each in enumerate(games)]
    assert np.array_equal([each["a"] for each in seen], [[0], [1]])


@pytest.mark.parametrize("place", ["info", "choices", "row"])
def test_a_mask_is_obeyed_wherever_it_is(train, place):
    result = train({}, game("Masked", place=place))
    assert (result.return_per_capita, summary(result.folder)["restarts"]) == (10, 0)


def test_a_nested_mask_is_refused(train):
    with pytest.raises(harness.InputError, match="is nested in its observation"):
        train({}, game("Masked", place="nested"))


def test_a_stored_run_without_the_key_keeps_its_spaces(train):
    spec = train({}, game("Slip")).folder / "spec.yaml"
    text = spec.read_text().replace("  find_masks: true\n", "")
    spec.write_text(text.replace("format_version: 2", "format_version: 1"))
    assert not resolving.resolve(sources.read(spec))[0].spec.env.find_masks


def test_a_hang_is_noticed_at_the_start_and_in_the_trainers_process(train):
    impatient = {"faults.hang_timeout": 2, "faults.max_restarts": 0}
    with pytest.raises(harness.InputError, match=r"step 1 hung for longer than faults\.hang"):
        train(impatient, game("Slip", part="hang", at=1))
    with pytest.raises(harness.RunError, match=r"hung for longer than faults\.hang_timeout"):
        train(impatient, game("Slip", part="hang"))


def test_a_games_own_keyboard_interrupt_saves_the_run(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train({}, game("Slip", part="interrupt"), run_id="r")
    stored = summary(next(tmp_path.rglob("r/summary.json")).parent)
    assert (stored["status"], stored["env_steps"]) == ("interrupted", 40)


def test_a_parameter_that_cannot_be_logged_is_named(train):
    with pytest.raises(harness.InputError, match=r"limit.*NaN or infinity"):
        train({"env.parameters.limit": math.inf}, game("Slip"))
