"""Social measures, scores and their uncertainty, against numbers worked out by hand."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.metrics import scores, uncertainty
from harness.metrics.social import PlayerOutcome, equality, social_measures
from tests.support import lines, scored_game, summary

RETURNS = st.lists(st.integers(-1000, 1000).map(float), min_size=2, max_size=16)


@pytest.mark.parametrize(
    ("returns", "expected"),
    [([0, 0], 1), ([5, 5], 1), ([-5, -5], 1), ([8, 0, 0, 0], 0.25), ([1, -1], 0.5), ([1, 3], 0.75)],
)
def test_equality_by_hand(returns, expected):
    assert equality(returns) == pytest.approx(expected)


@given(RETURNS)
def test_equality_is_its_formula_and_stays_in_range_for_any_signs(returns):
    gaps = sum(abs(a - b) for a, b in itertools.product(returns, repeat=2))
    scale = 2 * len(returns) * sum(map(abs, returns))
    assert equality(returns) == pytest.approx(1 - gaps / scale if scale else 1)
    assert 1 / len(returns) - 1e-9 <= equality(returns) <= 1 + 1e-9
    assert equality([-3 * each for each in returns]) == pytest.approx(equality(returns))


def test_a_measure_that_is_undefined_is_absent():
    assert social_measures([PlayerOutcome(reward=-4)], 8) == {"efficiency": -0.5}


def test_training_reports_the_social_measures_and_can_stop_on_one(train):
    target = {"metric": "social/peace", "at_least": 0.7, "over_episodes": 5}
    result = train(scored_game("Quarrel") | {"stop.target": target})
    expected = {"efficiency": 0.4, "equality": 0.5, "sustainability": 0.5, "peace": 0.75}
    assert lines(result.folder, "episodes.jsonl")[0]["social"] == pytest.approx(expected)
    assert summary(result.folder)["social"] == pytest.approx(expected)
    assert result.stop_criterion == "target"


def test_the_default_is_the_mean_with_students_interval():
    found = uncertainty.estimate([100, 110, 120])
    margin = 4.3027 * 10 / 3**0.5
    assert (found["value"], found["runs"], found["statistic"]) == (110, 3, "mean")
    assert [found["low"], found["high"]] == pytest.approx([110 - margin, 110 + margin], abs=0.001)
    assert uncertainty.estimate([7.0])["low"] is None


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    found = uncertainty.estimate([-1000, 1, 2, 3, 4, 5, 6, 1000], "iqm")
    assert (found["value"], found["runs"]) == (3.5, 8)
    assert found["low"] < 3.5 < found["high"]
    few = uncertainty.estimate([1, 2, 4, 100], "iqm")
    assert (few["value"], few["low"], few["high"]) == (3, None, None)


@pytest.mark.parametrize(
    ("statistic", "runs", "least"), [("mean", 2, 0.92), ("mean", 3, 0.92), ("iqm", 10, 0.87)]
)
def test_the_interval_covers_the_truth_about_as_often_as_it_says(statistic, runs, least):
    values = np.random.default_rng(0).normal(size=(200, runs))
    _, (low, high) = uncertainty.summarise(values, statistic)
    assert least <= np.mean((low <= 0) & (high >= 0)) <= 0.98


@given(RETURNS, RETURNS)
def test_the_probability_of_improvement_counts_pairs(first, second):
    wins = [0.5 if a == b else a > b for a in first for b in second]
    found = uncertainty.probability_of_improvement(first, second)
    assert found["value"] == pytest.approx(np.mean(wins))
    if min(len(first), len(second)) < 5:
        assert found["low"] is None
    else:
        assert 0 <= found["low"] <= found["high"] <= 1


def entry(name, focal, baseline):
    return scores.with_baseline(
        {"scenario": name, "episodes": 2, scores.FOCAL: focal, "standard_error": 2.0}, baseline
    )


def test_a_substrate_has_a_score_only_from_all_its_scenarios():
    spread = {"lowest": 10, "highest": 30}
    flat = {"lowest": 0, "highest": 0}
    entries = [entry("a", 40, spread), entry("b", 0, spread), entry("c", 5, flat)]
    assert [each["normalised_score"] for each in entries] == [1.5, -0.5, 1]
    assert entries[0]["normalised_standard_error"] == pytest.approx(0.1)
    assert scores.substrate_score(entries, "abc") == pytest.approx(2 / 3)
    assert "1 of its 4 scenarios were not played" in scores.substrate_score(entries, "abcd")
    assert "no baselines" in scores.substrate_score([*entries, entry("d", 1, None)], "abcd")


@given(st.floats(-1e4, 1e4), st.floats(-1e4, 1e4), st.sampled_from([0, 1e-12, 1e-9]))
def test_where_all_baselines_tie_a_score_is_one_or_zero(value, tie, rounding):
    baseline = {"lowest": tie, "highest": tie + rounding}
    assert entry("a", tie, baseline)["normalised_score"] == 1
    found = entry("a", value, baseline)
    assert found["normalised_score"] == (value >= tie - 1e-6)
    assert found["normalised_standard_error"] == 0


def test_random_play_alone_and_results_against_another_bot_give_no_scale():
    alone = {"lowest": 1, "highest": 2, "methods": {"random": 1.5}}
    learned = alone | {"methods": {"random": 1, "acb": 2}}
    assert entry("clean_up_9", 3, alone)["normalised_score"] is None
    assert entry("clean_up_9", 3, learned)["normalised_score"] == 2
    assert entry("clean_up_20", 3, learned)["normalised_score"] is None


def test_a_score_names_its_scenarios_and_its_table():
    names = [f"clean_up_{number}" for number in (10, 0, 1, 2, 9, 17)]
    expected = "over the 6 scenarios in the table t.csv (clean_up 0-2, 9-10, 17)"
    assert scores.describe_scale(names, "t.csv") == expected
