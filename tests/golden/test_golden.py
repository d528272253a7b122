"""Each golden run still gives the stored weights, optimiser state, losses and episodes.

The comparison allows for another CPU's rounding. `scripts/parity/same_weights.py` is exact.
"""

import numpy as np
import pytest

from harness.planning.planner import make_plan
from tests.golden.cases import CASES, train
from tests.golden.expectations import departures
from tests.golden.outcome import differences
from tests.support import phases_of


@pytest.mark.parametrize("name", CASES)
def test_a_golden_run_gives_the_stored_numbers(name, tmp_path):
    found = departures(name, train(CASES[name], tmp_path))
    assert not found, "\n".join([f"{len(found)} differences:", *found[:20]])


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("ppo", [False, False, False]),
        ("kernels", [True, True, False]),
        ("kernels_lstm", [True, True, False]),
        ("kernels_independent", [True, True, False]),
        ("dense_mappo", [True, True, False]),
        ("tiles", [True, False, True]),
        ("unity", [False, True, False]),
    ],
)
def test_a_golden_run_takes_the_path_that_it_guards(name, path):
    """That is whether it is dense, and whether it uses kernels and tiles."""
    plan = make_plan(phases_of(CASES[name])[0], local=True)
    assert [plan.path.arrays, plan.path.kernels, plan.path.tiles] == path


@pytest.mark.parametrize(
    ("name", "key", "value", "shows_in"),
    [
        ("ppo", "gamma", 0.989, "shared/optimizer/"),
        ("ppo", "entropy", 0.011, "shared/optimizer/"),
        ("ppo", "learning_rate", 0.0301, "shared/weights/"),
        ("appo", "gae_lambda", 0.949, "shared/optimizer/"),
        ("dqn", "tau", 0.006, "shared/helpers/target"),
        ("kernels", "gae_lambda", 0.94, "shared/optimizer/"),
        ("tiles", "gamma", 0.98, "shared/optimizer/"),
        ("unity", "value_weight", 0.505, "Balance/optimizer/"),
        ("qmix", "tau", 0.006, "shared/helpers/"),
        ("sac_continuous", "temperature", 0.201, "shared/helpers/log_temperatures"),
    ],
)
def test_a_slightly_different_setting_is_noticed(name, key, value, shows_in, tmp_path):
    found = departures(name, train(CASES[name], tmp_path, {f"algorithm.{key}": value}))
    assert any(line.startswith(shows_in) for line in found), found


@pytest.mark.parametrize(
    ("actual", "difference"),
    [
        (
            {"a": np.float32([1, 1 + 2**-23]), "b": [1]},
            "a differs by 1.2e-07, in values of up to 1",
        ),
        ({"a": np.float32([1, np.nan]), "b": [1]}, "a differs by nan, in values of up to 1"),
        ({"a": np.ones(2), "b": [1]}, "a is float64[2], not float32[2]"),
        ({"a": np.ones(2, np.float32), "b": [2]}, "b/0 is 2, not 1"),
        ({"a": np.ones(2, np.float32), "b": []}, "b has 0 items, not 1"),
        ({"a": np.ones(2, np.float32), "b": [1], "c": 0}, "c is new"),
        ({"b": [1]}, "a is missing"),
    ],
)
def test_the_exact_comparison_names_each_difference(actual, difference):
    assert list(differences({"a": np.ones(2, np.float32), "b": [1]}, actual)) == [difference]
