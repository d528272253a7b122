"""A user's scripted policies, as guests and in evaluation."""

import pytest

from tests.support import lines

OWN = "tests.own_methods"
DILEMMA = {"env": f"{OWN}:Repeated", "algorithm.gamma": 0.8, "algorithm.normalize_rewards": True}
FOCAL, BACKGROUND = "focal_per_capita_return", "background_per_capita_return"


def beside(guest):
    return {"population": {"mix": {"it": 1}, "guests": {"it": guest}, "slots": "b"}}


@pytest.mark.parametrize(
    ("guest", "best"),
    [(f"{OWN}:TitForTat", 30), ({"script": f"{OWN}:Constant", "args": {"action": 0}}, 40)],
)
def test_the_best_reply_to_a_scripted_guest_is_learned(train, guest, best):
    result = train(DILEMMA | beside(guest) | {"stop.env_steps": 4000})
    # Always defecting earns 13 against tit for tat, and always cooperating earns 30 against either.
    assert best - 4 < result.return_per_capita <= best + 1


def test_scripts_play_each_other_in_a_specs_game(evaluate, tmp_path):
    spec = tmp_path / "dilemma.yaml"
    spec.write_text(f"env: {OWN}:Repeated\nstop: {{env_steps: 1}}")
    flags = ["--exp", spec, "--episodes", 4, "--local"]
    assert evaluate(f"{OWN}:TitForTat", *flags)[0][FOCAL] == 30
    (entry,) = evaluate(f"{OWN}:TitForTat", "--with", f"{OWN}:Constant", "--players", 1, *flags)
    assert (entry[FOCAL], entry[BACKGROUND]) == (9, 13)


def test_a_script_sees_a_substrates_pixels_in_training_and_in_evaluation(train, evaluate):
    overrides = {"env": {"substrate": "coins", "max_length": 20}}
    overrides["population"] = {"mix": {"it": 1}, "guests": {"it": f"{OWN}:Walker"}}
    run = train(overrides).folder
    players = {a["policy"] for e in lines(run, "episodes.jsonl") for a in e["agents"].values()}
    assert players == {"shared", "it"}
    (entry,) = evaluate(run, "--with", f"{OWN}:Walker", "--players", 1, "--episodes", 2, "--local")
    assert entry["episodes"] == 2


@pytest.mark.parametrize(
    ("guest", "status", "message"),
    [
        (f"'{OWN}:Pulled'", 2, "method `act(observation)`"),
        (f"{{script: '{OWN}:Constant', args: {{colour: 1}}}}", 2, "colour"),
        (f"{{script: '{OWN}:Constant', args: {{action: 7}}}}", 1, "The action of"),
    ],
)
def test_a_wrong_script_is_named(cli, guest, status, message):
    population = f"population={{mix: {{learner: 1, it: 1}}, guests: {{it: {guest}}}}}"
    found, out, err = cli("train", "--exp", "quick.yaml", "--local", "--set", population)
    assert (found, message in out + err) == (status, True), out + err
