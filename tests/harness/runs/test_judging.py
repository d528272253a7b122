"""What the final return, the best weights and a sweep's winner rest on."""

import pytest

from harness import InputError
from harness.planning import planner
from harness.store.run_folder import RunFolder
from tests.harness.runs.fake_training import wage_of
from tests.support import QUICK, game, lines, phases_of, scored_game, summary

WAGE = "env.parameters.wage"
RATE = "algorithm.learning_rate"
LESSONS = [{"name": "easy", "until": {"env_steps": 400}}, {"name": "hard"}]
SWITCH = "curriculum.0.until.env_steps"


def best_of(folder):
    return RunFolder(folder).policy("shared").read_weights("best").notes


def by_lesson(spec, env_steps):
    """The easy lesson pays 20. The hard one pays 5, and 8 from 1,000 env steps on."""
    return 20 if env_steps <= spec.curriculum[0].until.env_steps else 5 if env_steps < 1000 else 8


def test_the_final_return_has_its_error_and_the_curve_does_not_lag(simulate, capsys):
    result = simulate({"stop.env_steps": 10_000}, returns=lambda _, at: [at - 1, at + 1])
    assert (result.return_per_capita, result.return_episodes) == (9550, 100)
    assert result.return_standard_error == pytest.approx(28.87, abs=0.01)
    assert lines(result.folder)[-1]["return_per_capita"] == 9950
    closing = "Return per capita: 9,550.0 ± 29 (standard error, over the last 100 episodes)."
    assert closing in capsys.readouterr().out


def test_luck_in_a_short_window_does_not_make_the_best_weights(simulate):
    def returns(spec, env_steps):
        return [0, 22] if env_steps <= 200 else [9, 11] if env_steps <= 3000 else 0

    best = best_of(simulate({"stop.env_steps": 4000}, returns=returns).folder)
    assert (best["env_steps"], best["return_per_capita"], best["episodes"]) == (3000, 10, 30)


@pytest.mark.parametrize("updates", [3, 4, 5, 20])
def test_the_best_weights_and_checkpoint_belong_to_the_last_lesson(simulate, updates):
    overrides = {"curriculum": LESSONS, "stop.env_steps": 1500, "checkpoints.every": "1s"}

    def returns(spec, env_steps):
        return 20 if env_steps <= 400 else 8 if env_steps <= 800 else 5

    folder = simulate(overrides, returns=returns, updates=updates).folder
    assert simulate(spec=None, returns=returns, resume=folder).return_per_capita == 5
    assert (best_of(folder)["env_steps"], best_of(folder)["return_per_capita"]) == (800, 8)
    assert list(map(int, RunFolder(folder).checkpoints.names())) == [800, 1300, 1400, 1500]


def test_a_target_is_met_only_in_the_last_lesson(simulate, capsys):
    overrides = {"curriculum": LESSONS, "stop.target": {"at_least": 8}}
    short = simulate(overrides, returns=by_lesson)
    assert (short.stop_criterion, summary(short.folder)["lessons_left"]) == ("env_steps", 1)
    assert "1 lesson before the last" in capsys.readouterr().out
    result = simulate({"stop.env_steps": 5000}, None, by_lesson, resume=short.folder)
    assert (result.stop_criterion, result.env_steps) == ("target", 1100)


def test_returns_from_before_a_change_of_the_game_no_longer_count(simulate):
    folder = simulate(scored_game("Wage") | {WAGE: 9, "stop.target": {"at_least": 9}}).folder
    result = simulate({WAGE: 2, "stop.env_steps": 500}, None, resume=folder)
    assert (result.stop_criterion, result.return_per_capita) == ("env_steps", 2)
    assert best_of(folder)["return_per_capita"] == 2
    assert best_of(folder / "superseded" / "1")["return_per_capita"] == 9


@pytest.mark.parametrize("scheduler", [None, "asha", "pbt"])
def test_a_sweep_is_not_won_by_its_last_twenty_episodes(simulate, scheduler):
    def returns(spec, env_steps):
        is_lucky = wage_of(spec) == 1 and env_steps % 5000 in (0, 4900)
        return 9 if is_lucky else wage_of(spec)

    rule = scheduler and {"name": scheduler, "env_steps": 5000}
    sweep = {"parameters": {WAGE: [5, 1]}, "scheduler": rule}
    overrides = scored_game("Wage") | {"sweep": sweep, "stop.env_steps": 5200 if rule else 5000}
    # The interruption comes after the first trial has passed ASHA's rung.
    folder = simulate(overrides, returns=returns, updates=60).folder
    simulate(spec=None, returns=returns, resume=folder)
    assert summary(folder)["winner"] == 0
    second = summary(folder)["runs"][1]
    assert second["stop_criterion"] == ("scheduler" if scheduler == "asha" else "env_steps")
    assert (folder / "trial-001" / "inherited").exists() == (scheduler == "pbt")


@pytest.mark.parametrize("scheduler", [None, {"name": "asha", "env_steps": 800}])
def test_a_trial_in_an_easier_lesson_neither_wins_nor_stops_another(simulate, scheduler):
    sweep = {"parameters": {SWITCH: [9000, 400]}, "scheduler": scheduler}
    overrides = {"curriculum": LESSONS, "sweep": sweep, "stop.env_steps": 1200}
    result = simulate(overrides, returns=by_lesson)
    assert [row["score"] for row in summary(result.folder)["runs"]] == [None, 8]
    assert (summary(result.folder)["winner"], result.return_per_capita) == (1, 8)


def test_pbt_copies_only_within_a_lesson(simulate):
    lessons = [{"name": "easy", "until": {"target": {"at_least": 5}}}, {"name": "hard"}]
    sweep = {"parameters": {WAGE: [9, 3]}, "scheduler": {"name": "pbt", "env_steps": 500}}

    def returns(spec, env_steps):
        return 1 if wage_of(spec) == 9 and env_steps > 200 else wage_of(spec)

    overrides = {"curriculum": lessons, "sweep": sweep, "stop.env_steps": 600}
    folder = simulate(scored_game("Wage") | overrides, returns=returns).folder
    assert not list(folder.glob("*/inherited"))
    assert summary(folder)["winner"] == 0


OWN_RATE = {"algorithm": {"learning_rate": 0.1}}


@pytest.mark.parametrize(
    ("overrides", "parameters", "explanation"),
    [
        ({"policies.overrides.shared": OWN_RATE}, {RATE: [1, 2]}, "overridden"),
        ({"policies.overrides.shared.algorithm": "dqn"}, {RATE: [1, 2]}, "overridden"),
        (
            {"policies": {"sharing": "independent", "frozen": "agent_0"}}
            | {"policies.overrides.agent_1": OWN_RATE},
            {RATE: [1, 2]},
            "any policy that learns",
        ),
        (
            {"policies.overrides": {"*": OWN_RATE}},
            {f"policies.overrides.shared.{RATE}": [1, 2]},
            "overridden",
        ),
        ({"algorithm": "dqn"}, {"algorithm.clip": [0.1, 0.2]}, "dqn, which has no such setting"),
        ({"algorithm": "dqn"}, {"algorithm.clip": {"uniform": [0.1, 0.2]}}, "no such setting"),
        ({}, {"algorithm.name": ["dqn", "sac"], "algorithm.clip": [0.1, 0.2]}, "clip has no eff"),
        ({"algorithm": "dqn"}, {"network.shared_trunk": [True, False]}, "has no critic"),
        ({"algorithm": "sac"}, {"network.shared_trunk": [True, False]}, "no effect with sac"),
        ({"algorithm.gamma": 0}, {"algorithm.gae_lambda": [0.5, 1]}, "gamma: 0"),
        ({}, {"network.sequence_length": [4, 8]}, "without network.lstm"),
        ({}, {"network.action_scale": [1, 2]}, "without continuous actions"),
        ({}, {"network.action_masks": [True, False]}, "without action masks"),
        ({}, {"shaping.inequity.memory": [0.1, 0.2]}, "not used"),
        ({}, {"checkpoints.keep": [1, 2]}, "no effect on training"),
        ({"curriculum": [{"name": "a", "shaping": {"svo": 9}}]}, {"shaping.svo": [1, 2]}, "overr"),
        (
            scored_game("Wage") | {"curriculum": [{"name": "a", "parameters": {"wage": 1}}]},
            {WAGE: [1, 2]},
            "overridden",
        ),
        ({"env.args.players": 1}, {"policies.sharing": ["shared", "independent"]}, "not used"),
        ({}, {RATE: [0.1, 0.1]}, "lists only 0.1"),
        ({}, {"algorithm.minibatch_size": [8, "1k", 1000]}, "same trial with '1k' as with 1000"),
    ],
)
def test_a_sweep_over_a_key_without_effect_is_refused(
    simulate, tmp_path, overrides, parameters, explanation
):
    is_range = any(isinstance(axis, dict) for axis in parameters.values())
    sweep = {"parameters": parameters, **({"trials": 2} if is_range else {})}
    with pytest.raises(InputError, match=explanation):
        simulate(overrides | {"sweep": sweep})
    assert not (tmp_path / "quick").exists()


@pytest.mark.parametrize(
    ("overrides", "parameters"),
    [
        ({}, {"algorithm.name": ["dqn", "ppo"], "algorithm.clip": [0.1, 0.2]}),
        ({}, {"network.lstm": [0, 8], "network.sequence_length": [4, 8]}),
        (
            {"policies.sharing": "independent", "policies.overrides.agent_1": OWN_RATE},
            {RATE: [1, 2]},
        ),
        ({}, {"policies.sharing": ["shared", "independent"]}),
        ({}, {RATE: [0.1, 0.2, 0.1]}),
        ({"shaping.inequity.envy": 1}, {"shaping.inequity.memory": [0.1, 0.2]}),
        (
            {"curriculum": [LESSONS[0], {"name": "b", "shaping": {"svo": 9}}]},
            {"shaping.svo": [1, 2]},
        ),
    ],
)
def test_a_key_that_reaches_some_policy_in_some_trial_can_be_swept(simulate, overrides, parameters):
    started = simulate(overrides | {"sweep": {"parameters": parameters}}, updates=0)
    assert started.status == "interrupted"


def test_a_key_that_only_the_finished_trials_show_to_be_idle_has_no_winner(train):
    sweep = {"parameters": {"env.args.at": [1000, 2000]}}
    folder = train(game("Faulty") | {"sweep": sweep, "stop.env_steps": 100}).folder
    assert (summary(folder)["without_effect"], summary(folder)["winner"]) == (["env.args.at"], None)
    assert not (folder / "winner.yaml").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"policies.overrides.shared": OWN_RATE}, f"{RATE} has no effect here"),
        ({"policies.overrides": {"*": {}, "shared": OWN_RATE}}, "overrides.shared has no effect"),
        ({"policies.overrides.shared.network.sequence_length": 4}, "without network.lstm"),
        ({"network.action_scale": 2}, "without continuous actions"),
        ({"network.sequence_length": 4, "policies.overrides.shared.network.lstm": 8}, None),
    ],
)
def test_a_single_run_says_which_settings_have_no_effect(overrides, expected):
    [phase] = phases_of(QUICK, overrides)
    warnings = planner.warnings_about(phase, planner.make_plan(phase, True), True)
    found = [each for each in warnings if "no effect" in each]
    assert [expected in each for each in found] == ([True] if expected else [])
