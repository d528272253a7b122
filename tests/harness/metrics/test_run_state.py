"""Statistics, stop criteria and lessons, on made-up episodes."""

import json

import pytest

from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.metrics.run_state import RunState
from harness.metrics.timers import as_tree
from tests.support import spec_of


def episode(red=(0,), blue=(0,), lesson=None, zaps=0):
    """Return an episode's record. `red` and `blue` are the returns of each policy's agents."""
    agents = {
        f"{policy}{index}": {
            "policy": policy,
            "return": earned,
            "shaped_return": 99,
            "behaviour": {},
        }
        for policy, returns in [("red", red), ("blue", blue)]
        for index, earned in enumerate(returns)
    }
    if zaps:
        agents["red0"]["behaviour"] = {"zap": zaps}
    return {"length": 10, "agents": agents, "lesson": lesson}


def state_of(overrides, saved=None):
    return RunState(spec_of({"stop.env_steps": 1000, **overrides}), ["red", "blue"], saved)


def test_there_is_no_return_before_the_first_episode():
    statistics = state_of({}).statistics()
    assert statistics["return_per_capita"] is None
    assert statistics["policies"]["red"]["return_per_capita"] is None


def test_a_policys_return_is_per_capita_over_the_last_twenty():
    state = state_of({})
    state.add_episodes([episode(red=(100,))] + [episode(red=(1, 2, 3), blue=(10,), zaps=6)] * 20)
    statistics = state.statistics()
    assert (statistics["return_per_capita"], statistics["total_return"]) == (4, 16)
    assert statistics["policies"]["red"]["return_per_capita"] == 2
    assert statistics["policies"]["red"]["behaviour"] == {"zap": 2}


@pytest.mark.parametrize(
    ("target", "is_met"),
    [
        ({"at_least": 4}, True),
        ({"at_least": 4.1}, False),
        ({"at_most": 4}, True),
        ({"at_most": 3}, False),
        ({"at_least": 3, "policy": "red"}, False),
        ({"at_least": 3, "policy": "blue"}, True),
        ({"at_least": 3, "policy": "*"}, False),
        ({"at_least": 2, "policy": "*"}, True),
        ({"at_least": 0, "over_episodes": 3}, False),
        ({"metric": "behaviour/zap", "at_most": 0.75}, True),
        ({"metric": "behaviour/zap", "at_most": 0.7}, False),
    ],
)
def test_targets(target, is_met):
    state = state_of({"stop.target": {"over_episodes": 2, **target}})
    state.add_episodes([episode((1, 2, 3), (10,), zaps=6), episode((1, 2, 3), (10,))])
    assert (state.stop() is not None) == is_met


@pytest.mark.parametrize("budget", ["env_steps", "agent_steps", "episodes", "iterations", "time"])
def test_each_budget_stops_exactly_when_it_is_used_up(budget):
    state = state_of({"stop": {budget: 50}})
    counter = "seconds" if budget == "time" else budget
    setattr(state.counters, counter, 49)
    assert state.stop() is None
    setattr(state.counters, counter, 50)
    assert state.stop().criterion == budget


def test_a_target_is_named_before_a_budget_that_ends_with_it():
    state = state_of({"stop.target": {"at_least": 1, "over_episodes": 1}})
    state.counters.env_steps = 1000
    assert state.stop().criterion == "env_steps"
    state.add_episodes([episode((1,), (1,))])
    assert state.stop().criterion == "target"


def test_policy_budgets_end_the_run_once_all_who_played_have_had_theirs():
    state = state_of({"stop": {"policy_agent_steps": {"red": 10, "blue": 20, "green": 5}}})
    assert state.stop() is None
    state.counters.policy_agent_steps = {"red": 10, "blue": 19}
    assert state.budget_exhausted("red")
    assert not state.budget_exhausted("blue")
    assert state.stop() is None
    state.counters.policy_agent_steps["blue"] = 20
    assert state.stop().reason.endswith("blue has had 20 of 20, green never played")


def test_a_plateau_starts_anew_when_it_measures_something_else():
    rule = {"patience_env_steps": 100, "over_episodes": 1}
    state = state_of({"stop.plateau": rule})
    state.add_episodes([episode()])
    state.counters.env_steps = 100
    saved = state.to_data()
    assert state_of({"stop.plateau": rule | {"min_change": 1}}, saved).stop().criterion == "plateau"
    assert state_of({"stop.plateau": rule | {"metric": "length"}}, saved).stop() is None


@pytest.mark.parametrize(("goal", "sign"), [("max", 1), ("min", -1)])
def test_a_plateau_counts_from_the_last_real_gain_also_across_a_restore(goal, sign):
    rule = {"patience_env_steps": 300, "min_change": 1, "over_episodes": 1, "goal": goal}
    saved = None
    stops = []
    for update, value in enumerate([0, 5, 5.5, 3, 5.9], start=1):
        state = state_of({"stop.plateau": rule}, saved)
        state.counters.env_steps = 100 * update
        state.add_episodes([episode((sign * value,), (sign * value,))])
        stops.append(state.stop())
        saved = json.loads(json.dumps(state.to_data()))
    assert stops[:4] == [None] * 4
    assert "since 200 env steps" in stops[4].reason


def test_a_lesson_counts_only_its_own_episodes_and_waits_for_its_minimum():
    until = {"target": {"at_least": 1, "over_episodes": 1}, "min_episodes": 2}
    lessons = [{"name": "a", "until": until}, {"name": "b", "until": until}, {"name": "c"}]
    state = state_of({"curriculum": lessons})
    seen = []
    for lesson, earned in [("a", 1), ("a", 1), ("a", 1), ("a", 1), ("b", 1), ("b", 0), ("b", 1)]:
        state.add_episodes([episode((earned,), (earned,), lesson)])
        state.advance_lessons()
        seen.append(state.statistics()["lesson"])
    assert seen == list("abbbbbc")


def test_a_lesson_keeps_what_it_does_not_set():
    lessons = [
        {
            "name": "a",
            "shaping": {"sharing": 0},
            "parameters": {"x": 1},
            "until": {"progress": 0.5},
        },
        {"name": "b", "shaping": {"bonuses": {"zap": -1}}},
    ]
    spec = spec_of({"curriculum": lessons, "shaping": {"sharing": 0.5, "bonuses": {"eat": 2}}})
    env_settings = env_settings_at(spec, {"": 1}, Counters())
    assert env_settings.shaping.weights() == {"sharing": 0, "bonuses": {"eat": 2, "zap": -1}}
    assert (env_settings.lesson, env_settings.parameters["x"].value) == ("b", 1)


def test_the_timer_tree_accounts_for_all_the_time():
    inner = {"seconds": 6, "children": {"b": {"seconds": 4}, "other": {"seconds": 2}}}
    expected = {"seconds": 7, "children": {"a": inner, "other": {"seconds": 1}}}
    assert as_tree({"a": 6, "a/b": 4}, 7) == expected
