"""Whole Unity runs: behaviours, their policies and budgets, groups and phases."""

import pytest

import harness
from harness.rollout.adapters.unity import adapter
from harness.store.run_folder import RunFolder
from harness.training import stall
from tests.support import lines, same_arrays, weights
from tests.support.unity import (
    Echo,
    assert_exported,
    player,
    replaying,
    two_behaviour_messages,
    two_behaviours,
    unity_spec,
)


def test_each_behaviour_has_separate_settings_budgets_and_updates(train, tmp_path, capsys):
    spec = unity_spec(two_behaviours(tmp_path), {"Early": 120, "Late": 60, "Never": 5}, 40)
    late = {"network": {"hidden": [5]}, "algorithm": {"agent_steps_per_update": 25}}
    late["algorithm"]["learning_rate"] = {
        "start": 1e-3,
        "end": 0,
        "over": 100,
        "unit": "agent_steps",
    }
    result = train({"policies.overrides.Late": late}, spec)
    learned = {
        name: [
            (line["policy_agent_steps"][name], line["policies"][name]["schedules"]["learning_rate"])
            for line in lines(result.folder)
            if "policy_loss" in line["policies"].get(name, {})
        ]
        for name in ("Early", "Late")
    }
    assert [steps for steps, _ in learned["Early"]] == [40, 80, 120]
    assert [steps for steps, _ in learned["Late"]] == [25, 50, 60]
    assert learned["Late"][-1][1] == pytest.approx(5e-4)
    assert result.stop_reason.endswith("of 120, Late has had 60 of 60, Never never played")
    assert weights(result.folder, "Late")["action_head.weight"].shape == (3, 5)
    assert "Early has had its budget" in capsys.readouterr().out
    for policy in ("Early", "Late"):
        assert_exported(result.folder, policy)


def test_a_late_behaviour_that_is_not_named_is_reported(train, tmp_path, capsys):
    result = train({"env.behaviours": "Early"}, unity_spec(two_behaviours(tmp_path), 100, 50))
    assert list(result.policies) == ["Early"]
    out = capsys.readouterr().out
    assert "Late?team=1 (observations 2; actions branches of 3) is not trained" in out


def test_a_late_behaviour_inherits_also_after_a_resume(train, tmp_path, capsys):
    spec = unity_spec(two_behaviours(tmp_path), 100, 20)
    first = train(spec=spec)
    frozen = {"policies.frozen": "Late", "stop.env_steps": 20}
    second = train(frozen, spec, init_from=first.folder)
    assert list(second.policies) == ["Early"]
    train({"stop.env_steps": 60}, None, resume=second.folder)
    assert same_arrays(weights(second.folder, "Late"), weights(first.folder, "Late"))
    assert "Late starts from the latest weights of Late" in capsys.readouterr().out
    with pytest.raises(harness.InputError, match="does not fit"):
        train({"network.hidden": [7]}, spec, init_from=first.folder)


@pytest.fixture
def short_wait(monkeypatch):
    """Look for the behaviours that the spec names after 20 exchanges, and not after thousands."""
    monkeypatch.setattr(adapter, "_EXCHANGES_BEFORE_NAME_CHECK", 20)


def test_a_misspelt_behaviour_fails_with_the_names_in_the_game(train, short_wait):
    with pytest.raises(harness.RunError, match=r"shown only Duel.*Did you mean 'Duel'"):
        train({"env.behaviours": "Dual"}, unity_spec(player("duel"), per_update=5000))


@pytest.mark.parametrize(
    ("sharing", "policies"),
    [
        ("by_role", ["Duel", "Duel"]),
        ("by_team", ["Duel-team0", "Duel-team1"]),
        ({"Duel?team=1": "blue", "*": "red"}, ["red", "blue"]),
    ],
)
def test_teams_share_a_policy_or_not(train, sharing, policies):
    result = train({"policies.sharing": sharing}, unity_spec(player("duel"), 200))
    agents = [a for line in lines(result.folder, "episodes.jsonl") for a in line["agents"].values()]
    assert {(int(agent["team"]), agent["policy"]) for agent in agents} == set(enumerate(policies))


def test_a_groups_return_has_its_reward_and_hooks_see_its_episode(train):
    result = train({"callbacks": "tests.games:CountsSteps"}, unity_spec(player("relay")))
    for episode in lines(result.folder, "episodes.jsonl"):
        first, second = episode["agents"].values()
        shared = second["behaviour"].get("group_reward", 0)
        assert shared == pytest.approx((first["return"] + second["return"] - shared) / 3)
        assert first["agent_steps"] == second["agent_steps"] == 3
        assert first["behaviour"] == {}
    assert lines(result.folder)[-1]["custom"]["agent_steps_in_an_episode"] == 6


def test_a_budget_that_can_never_be_met_fails_the_run(train, tmp_path, monkeypatch):
    monkeypatch.setattr(stall, "_UPDATES_WITHOUT_A_BUDGET", 5)
    with pytest.raises(harness.RunError, match="no policy that it names has played"):
        train(spec=unity_spec(player("duel"), {"Dual": 100}, 32))
    # The last message has only Early's agents, and is repeated for ever.
    game = replaying(tmp_path, two_behaviour_messages()[:34], "--loop-from", 33)
    with pytest.raises(harness.RunError, match="Late has not played"):
        train(spec=unity_spec(game, 100, 20))


def test_a_named_behaviour_may_take_its_time(train, tmp_path, short_wait):
    spec = unity_spec(two_behaviours(tmp_path, late_at=60), 20, 100)
    assert list(train({"env.behaviours": "Late"}, spec).policies) == ["Late"]


def test_settings_that_need_a_group_or_name_no_behaviour_are_reported(train, capsys):
    population = {"mix": {"learner": 1, "idle": 1}, "slots": "Dual"}
    train({"shaping.svo": 45, "population": population}, unity_spec(player("duel"), 100))
    out = capsys.readouterr().out
    assert "Agents of Duel are in no group" in out
    assert "population.slots has 'Dual'" in out


def test_checkpoints_by_count_outlive_those_by_the_clock(train):
    rule = {"every": 1e-9, "every_agent_steps": 480, "keep": 2}
    result = train({"checkpoints": rule}, unity_spec(player("balance", "--steps", 500), 1680, 120))
    assert {80, 120, 130, 140} <= set(map(int, RunFolder(result.folder).checkpoints.names()))


def test_a_changed_game_is_noticed_on_resuming(train, tmp_path):
    result = train(spec=unity_spec(player("maze"), 100))
    more = {"stop.policy_agent_steps": 200, "env.args": ["--camera", "grey"]}
    with pytest.raises(harness.RunError, match="does not have the sensors and actions"):
        train(more, None, resume=result.folder)
    assert train(more | {"env.args": []}, None, resume=result.folder).agent_steps >= 200


def test_phases_and_side_channels(train):
    Echo.received.clear()
    spec = unity_spec({**player("recall"), "side_channels": "tests.support.unity:Echo"}, 200)
    spec["phases"] = [{"name": "a"}, {"name": "b", "inference": "greedy"}]
    first, second = train(spec=spec).phases
    assert same_arrays(weights(first.folder, "Recall"), weights(second.folder, "Recall"))
    assert Echo.received == [b"olleh"] * 2
    with pytest.raises(harness.InputError, match="does not fit"):
        train({"phases.b.network.hidden": [3]}, spec)
