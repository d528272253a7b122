import json

import pytest

from harness.metrics.counters import Counters
from harness.metrics.env_settings import env_settings_at
from harness.metrics.run_state import RunState
from harness.metrics.timers import as_tree
from tests.support import spec_of


def episode(red=(0,), blue=(0,), lesson=None, zaps=0):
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


def progress_of(overrides, saved=None):
    return RunState(spec_of({"stop.env_steps": 1000, **overrides}), ["red", "blue"], saved)


def test_there_is_no_return_before_the_first_episode():
    statistics = progress_of({}).statistics()
    assert statistics["return_per_capita"] is None
    assert statistics["policies"]["red"]["return_per_capita"] is None


def test_a_policys_return_is_per_capita_over_the_last_twenty():
    progress = progress_of({})
    progress.add_episodes([episode(red=(100,))] + [episode(red=(1, 2, 3), blue=(10,), zaps=6)] * 20)
    statistics = progress.statistics()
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
    progress = progress_of({"stop.target": {"over_episodes": 2, **target}})
    progress.add_episodes([episode((1, 2, 3), (10,), zaps=6), episode((1, 2, 3), (10,))])
    assert (progress.stop() is not None) == is_met


@pytest.mark.parametrize("budget", ["env_steps", "agent_steps", "episodes", "iterations", "time"])
def test_each_budget_stops_exactly_when_it_is_used_up(budget):
    progress = progress_of({"stop": {budget: 50}})
    counter = "seconds" if budget == "time" else budget
    setattr(progress.counters, counter, 49)
    assert progress.stop() is None
    setattr(progress.counters, counter, 50)
    assert progress.stop().criterion == budget


@pytest.mark.parametrize(("goal", "sign"), [("max", 1), ("min", -1)])
def test_a_plateau_counts_from_the_last_real_gain_also_across_a_restore(goal, sign):
    rule = {"patience_env_steps": 300, "min_change": 1, "over_episodes": 1, "goal": goal}
    saved, stops = None, []
    for update, value in enumerate([0, 5, 5.5, 3, 5.9], start=1):
        progress = progress_of({"stop.plateau": rule}, saved)
        progress.counters.env_steps = 100 * update
        progress.add_episodes([episode((sign * value,), (sign * value,))])
        stops.append(progress.stop())
        saved = json.loads(json.dumps(progress.to_data()))
    assert stops[:4] == [None] * 4
    assert "since 200 env steps" in stops[4].reason


def test_a_lesson_counts_only_its_own_episodes_and_waits_for_its_minimum():
    until = {"target": {"at_least": 1, "over_episodes": 1}, "min_episodes": 2}
    lessons = [{"name": "a", "until": until}, {"name": "b", "until": until}, {"name": "c"}]
    progress, seen = progress_of({"curriculum": lessons}), []
    for lesson, earned in [("a", 1), ("a", 1), ("a", 1), ("a", 1), ("b", 1), ("b", 0), ("b", 1)]:
        progress.add_episodes([episode((earned,), (earned,), lesson)])
        progress.advance_lessons()
        seen.append(progress.statistics()["lesson"])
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
