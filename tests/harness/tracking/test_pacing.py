"""A run at a GPU's speed stays within the limits that W&B advises."""

import numpy as np
import pytest

from harness.tracking import pacing


def sent_seconds(seconds, runs):
    """Return the training times of the lines that are sent, of those at these times."""
    sent = [0.0]
    for number, now in enumerate(seconds.tolist(), 1):
        if pacing.is_line_due({"iterations": number, "seconds": now}, sent[-1], runs):
            sent.append(now)
    return np.array(sent[1:])


@pytest.mark.parametrize("runs", [1, 49])
def test_fifteen_updates_a_second_become_at_most_five_lines_from_all_runs(runs):
    seconds = np.arange(1, 15 * 1000) / 15  # 10^9 env steps at a million a second.
    sent = sent_seconds(seconds, runs)
    assert np.array_equal(sent[:100], seconds[:100])
    gaps = np.diff(sent[99:])
    assert runs / gaps.min() <= 5 and gaps.min() >= 1 and gaps.max() < 10


def test_a_year_has_fewer_lines_than_a_metric_may_have_and_slow_updates_are_all_sent():
    assert 40_000 < len(sent_seconds(np.geomspace(1, 365 * 86_400, 300_000), runs=1)) < 50_000
    assert len(sent_seconds(np.arange(1, 5000) * 3.0, runs=1)) == 4999


@pytest.mark.parametrize("count", [1, 2, 10, 24])
def test_a_hundred_thousand_evaluations_leave_fewer_than_a_thousand_files(count):
    sent = [0]
    for env_steps in range(10**4, 10**9 + 1, 10**4):
        if pacing.are_files_due(count, env_steps, count * (len(sent) - 1), sent[-1]):
            sent.append(env_steps)
    assert 300 < count * len(sent) < 800
    assert sent[-1] > 10**9 / 2
