"""Statistics over a few runs, each with its 95% interval."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from harness.text import counted, figure

Statistic = Literal["mean", "iqm"]
# The default is the mean, as only its interval holds for as few as two or three runs.
MEAN: Statistic = "mean"
# The name of each statistic, and the method of its interval.
NAMES: dict[Statistic, tuple[str, str]] = {
    "mean": ("mean", "Student's t"),
    "iqm": ("interquartile mean", "percentile bootstrap"),
}
_RESAMPLES = 2000
# A bootstrap of fewer runs gives far too narrow an interval, so they get none.
ENOUGH_RUNS = 5


class Estimate(TypedDict):
    """A value and the ends of its 95% interval."""

    value: float
    # Both are None where the runs are too few for an interval.
    low: float | Any
    high: float | Any


class MeanEstimate(Estimate):
    """A statistic, and the number of runs that it is over."""

    runs: int
    statistic: Statistic


def summarise(values: np.ndarray, statistic: Statistic) -> tuple[Any, tuple[Any, Any] | None]:
    """Return the statistic over runs, and the ends of its interval if there are enough runs.

    `values` is [runs], which gives numbers, or [points, runs], which gives arrays of [points].
    """
    count = values.shape[-1]
    if count == 1:
        return values[..., 0], None
    if statistic == "iqm":
        ends = _bootstrap([values], _interquartile_mean) if count >= ENOUGH_RUNS else None
        return _interquartile_mean(values), ends
    from scipy import special

    mean = values.mean(-1)
    margin = special.stdtrit(count - 1, 0.975) * values.std(-1, ddof=1) / np.sqrt(count)
    return mean, (mean - margin, mean + margin)


def estimate(values: Sequence[float], statistic: Statistic = MEAN) -> MeanEstimate:
    """Return the statistic of the runs' values, with its interval."""
    found = _as_estimate(*summarise(np.array(values, float), statistic))
    return {**found, "runs": len(values), "statistic": statistic}


def describe_method(statistic: Statistic) -> str:
    """Return the words that name a statistic and its interval, wherever it is shown."""
    name, method = NAMES[statistic]
    least = f", from {ENOUGH_RUNS} seeds on" if statistic == "iqm" else ""
    return f"{name.capitalize()} over seeds, with its 95% interval ({method}{least})"


def describe(found: MeanEstimate) -> str:
    """Return an estimate in words, as in "mean 7 over 3 seeds (95% interval ...)"."""
    name, method = NAMES[found["statistic"]]
    text = f"{name} {figure(found['value'])} over {counted(found['runs'], 'seed')}"
    if found["low"] is None:
        return text
    return f"{text} (95% interval {figure(found['low'])} to {figure(found['high'])}, by {method})"


def probability_of_improvement(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Return the probability that a run of `first` beats a run of `second`. A tie counts half."""
    samples = [np.array(first, float), np.array(second, float)]
    ends = _bootstrap(samples, _wins) if min(len(first), len(second)) >= ENOUGH_RUNS else None
    return _as_estimate(_wins(samples[0], samples[1]), ends)


def _interquartile_mean(values: np.ndarray, axis: int = -1) -> Any:
    """Return the mean without the highest and the lowest quarter, which is rounded down."""
    from scipy import stats

    return stats.trim_mean(values, 0.25, axis=axis)


def _wins(first: np.ndarray, second: np.ndarray, axis: int = -1) -> Any:
    """Return the share of pairs that `first` wins: [..., runs] and [..., runs] give [...]."""
    return (np.sign(first[..., :, None] - second[..., None, :]).mean((-2, -1)) + 1) / 2


def _bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., Any]) -> tuple[Any, Any]:
    """Return the ends of a 95% percentile interval. It is seeded, so that a report repeats."""
    from scipy import stats

    options = {"n_resamples": _RESAMPLES, "batch": 200, "method": "percentile", "axis": -1}
    found = stats.bootstrap(samples, statistic, rng=np.random.default_rng(0), **options)
    return found.confidence_interval.low, found.confidence_interval.high


def _as_estimate(value: float, ends: tuple[float, float] | None) -> Estimate:
    low, high = map(float, ends) if ends else (None, None)
    return {"value": float(value), "low": low, "high": high}
