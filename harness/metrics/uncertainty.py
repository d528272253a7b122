"""Statistics over a few runs, as Agarwal et al. (2021) recommend. Resampling is over runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_RESAMPLES = 2000
# With fewer runs, a bootstrap interval is narrower than it should be.
ENOUGH_RUNS = 5


def interquartile_mean(values: Any, axis: int = -1) -> Any:
    """Drops the highest and the lowest quarter, rounded down. Up to three runs, it is the mean."""
    from scipy import stats

    return stats.trim_mean(values, 0.25, axis=axis)


def estimate(values: Sequence[float]) -> dict[str, Any]:
    """The interquartile mean as `value`, with a 95% interval if there are several `runs`."""
    low, high = interval(np.array(values, float)) if len(values) > 1 else (None, None)
    return _described(interquartile_mean(values), low, high) | {"runs": len(values)}


def interval(values: np.ndarray) -> tuple[Any, Any]:
    """Of the interquartile mean. `values` is [runs], or [points, runs] for a curve."""
    return _bootstrap([values], interquartile_mean)


def probability_of_improvement(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """That a run of the first beats a run of the second. A tie counts half."""
    samples = [np.array(first, float), np.array(second, float)]
    has_spread = min(len(first), len(second)) > 1
    low, high = _bootstrap(samples, _wins) if has_spread else (None, None)
    return _described(_wins(samples[0], samples[1]), low, high)


def _wins(first: np.ndarray, second: np.ndarray, axis: int = -1) -> Any:
    return (np.sign(first[..., :, None] - second[..., None, :]).mean((-2, -1)) + 1) / 2


def _bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., Any]) -> tuple[Any, Any]:
    """Seeded, so that a report repeats."""
    from scipy import stats

    options = {"n_resamples": _RESAMPLES, "batch": 200, "method": "percentile", "axis": -1}
    found = stats.bootstrap(samples, statistic, rng=np.random.default_rng(0), **options)
    return found.confidence_interval.low, found.confidence_interval.high


def _described(value: Any, low: Any, high: Any) -> dict[str, Any]:
    numbers = {"value": value, "low": low, "high": high}
    return {name: None if each is None else float(each) for name, each in numbers.items()}
