"""How a sweep chooses settings: the searches, and PBT's selection and mutation."""

import random

import pytest

from harness.runs.sweep import pbt, search
from harness.spec.blocks.sweep import SweepSpec

AXES = {
    "x": {"uniform": [0, 1]},
    "n": {"integers": [1, 3]},
    "c": [[1], {"a": 2}],
    "r": {"log_uniform": ["1e-5", 1]},
}


def drawn(sweep, score=lambda index, params: None, seed=0):
    """Return the settings and the scores of all a sweep's trials, run one after another."""
    trials = []
    scores = []
    for index in range(sweep.size):
        trials.append(search.next_params(sweep, seed, trials, scores))
        scores.append(score(index, trials[-1]))
    return trials, scores


def population(**keys):
    scheduler = {"name": "pbt", "env_steps": 1, "share": keys.pop("share", 0.25)}
    return SweepSpec(**{"parameters": AXES, "trials": 8, "scheduler": scheduler, **keys})


def test_a_grid_has_every_combination_and_its_last_key_changes_fastest():
    trials, _ = drawn(SweepSpec(parameters={"a": [1, 2], "b": ["x", "y", "z"]}))
    assert " ".join(f"{params['a']}{params['b']}" for params in trials) == "1x 1y 1z 2x 2y 2z"


def test_a_random_search_depends_on_the_seed_and_not_on_the_scores():
    sweep = SweepSpec(parameters=AXES, trials=8)
    trials, _ = drawn(sweep)
    assert drawn(sweep, lambda index, params: params["x"])[0] == trials
    assert drawn(sweep, seed=1)[0] != trials


def test_searches_stay_in_range_repeat_and_optuna_homes_in():
    def error(index, params):
        return None if index == 2 else abs(params["x"] - 0.8)

    late_errors = {}
    for kind in ("random", "optuna"):
        sweep = SweepSpec(parameters=AXES, search=kind, trials=40, goal="min")
        trials, errors = drawn(sweep, error)
        assert search.next_params(sweep, 0, trials[:9], errors[:9]) == trials[9]
        assert {params["n"] for params in trials} == {1, 2, 3}
        assert all(1e-5 <= params["r"] <= 1 for params in trials)
        assert all(params["c"] in AXES["c"] for params in trials)
        late_errors[kind] = sum(errors[20:])
    assert late_errors["optuna"] < 0.7 * late_errors["random"]


@pytest.mark.parametrize(("goal", "worst", "best"), [("max", "ab", "gh"), ("min", "gh", "ab")])
def test_the_worst_share_copies_the_best_share(goal, worst, best):
    scores = {name: float(rank) for rank, name in enumerate("abcdefgh")}
    sweep = population(goal=goal)
    pairs = [pbt.pair_up(sweep, scores, random.Random(seed)) for seed in range(20)]
    assert {pair for found in pairs for pair in found.items()} == {
        (target, source) for target in worst for source in best
    }


@pytest.mark.parametrize(
    ("scores", "pairs"),
    [
        ({"a": 1, "b": 1}, {}),
        ({"a": None, "b": 1}, {}),
        ({"a": None, "b": 1, "c": 2}, {"b": "c"}),
        ({"a": 1, "b": 2, "c": 3}, {"a": "c"}),
    ],
)
def test_only_a_run_with_a_lower_score_copies_another(scores, pairs):
    assert pbt.pair_up(population(share=0.5), scores, random.Random(0)) == pairs


@pytest.mark.parametrize(
    ("axis", "value", "neighbours"),
    [
        ({"uniform": [0, 2]}, 1, {0.8, 1.2}),
        ({"uniform": [0, 2]}, 1.9, {1.7, 2}),
        ({"log_uniform": [0.1, 10]}, 2, {1.6, 2.5}),
        ({"integers": [1, 3]}, 2, {1, 3}),
        (list("abcde"), "c", set("bcd")),
        (list("abcde"), "a", set("ab")),
    ],
)
def test_a_mutation_is_one_step_within_the_axis(axis, value, neighbours):
    sweep = population(parameters={"key": axis})
    rng = random.Random(0)
    assert {pbt.mutate(sweep, {"key": value}, rng)["key"] for _ in range(50)} == neighbours
