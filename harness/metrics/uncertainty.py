"""Statistics over a few runs, as Agarwal et al. (2021) recommend. Resampling is over runs."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np

_RESAMPLES = 2000
# With fewer runs, a bootstrap interval is narrower than it should be.
ENOUGH_RUNS = 5


class Estimate(TypedDict):
    """A value and the ends of its 95% interval. A single run gives no interval."""

    value: float
    # Both are None without an interval.
    low: float | Any
    high: float | Any


class MeanEstimate(Estimate):
    """An interquartile mean, and the number of runs that it is over."""

    runs: int


def interquartile_mean(values: Any, axis: int = -1) -> Any:
    """Return the mean along `axis` without the highest and the lowest quarter.

    The quarter is rounded down, so up to three runs this is the plain mean.
    """
    from scipy import stats

    return stats.trim_mean(values, 0.25, axis=axis)


def estimate(values: Sequence[float]) -> MeanEstimate:
    """Return the runs' interquartile mean, with a 95% interval if there are several runs."""
    low, high = interval(np.array(values, float)) if len(values) > 1 else (None, None)
    return {**_as_estimate(interquartile_mean(values), low, high), "runs": len(values)}


def interval(values: np.ndarray) -> tuple[Any, Any]:
    """Return the low and high end of the interquartile mean's 95% interval.

    `values` is [runs], which gives two numbers, or [points, runs], which gives two of [points].
    """
    return _bootstrap([values], interquartile_mean)


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean, and half the width of its 95% interval by Student's t. One run has none."""
    from scipy import stats

    if len(values) == 1:
        return float(values[0]), None
    return float(np.mean(values)), float(stats.sem(values) * stats.t.ppf(0.975, len(values) - 1))


def probability_of_improvement(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Return the probability that a run of `first` beats a run of `second`. A tie counts half."""
    samples = [np.array(first, float), np.array(second, float)]
    has_spread = min(len(first), len(second)) > 1
    low, high = _bootstrap(samples, _wins) if has_spread else (None, None)
    return _as_estimate(_wins(samples[0], samples[1]), low, high)


def _wins(first: np.ndarray, second: np.ndarray, axis: int = -1) -> Any:
    """Return the share of pairs that `first` wins: [..., runs] and [..., runs] give [...]."""
    return (np.sign(first[..., :, None] - second[..., None, :]).mean((-2, -1)) + 1) / 2


def _bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., Any]) -> tuple[Any, Any]:
    """Return the ends of a 95% percentile interval. It is seeded, so that a report repeats."""
    from scipy import stats

    options = {"n_resamples": _RESAMPLES, "batch": 200, "method": "percentile", "axis": -1}
    found = stats.bootstrap(samples, statistic, rng=np.random.default_rng(0), **options)
    return found.confidence_interval.low, found.confidence_interval.high


def _as_estimate(value: float, low: float | None, high: float | None) -> Estimate:
    low, high = (None if end is None else float(end) for end in (low, high))
    return {"value": float(value), "low": low, "high": high}
