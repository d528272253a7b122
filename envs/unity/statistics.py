"""What a game reports through its `StatsRecorder`, gathered in constant space."""

import math
from dataclasses import dataclass

MEAN, LATEST, SUM, HISTOGRAM = range(4)


@dataclass
class _Series:
    """The aggregates of one statistic's values."""

    aggregation: int
    count: int
    total: float
    minimum: float
    maximum: float
    latest: float


class GameStatistics:
    """Running aggregates of a game's statistics, by name."""

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}

    def add(self, name: str, value: float, aggregation: int) -> None:
        """Record one value. `aggregation` is `MEAN`, `LATEST`, `SUM` or `HISTOGRAM`."""
        self._add(name, _Series(aggregation, 1, value, value, value, value))

    def take_from(self, other: "GameStatistics") -> None:
        """Add everything that `other` has recorded, and empty `other`."""
        series, other._series = other._series, {}  # noqa: SLF001
        for name, part in series.items():
            self._add(name, part)

    def values(self) -> dict[str, float | None]:
        """Return each statistic, aggregated as the game asked, or None where it is not finite.

        A histogram gives three values: the mean, the minimum and the maximum.
        """
        values = {}
        for name, series in self._series.items():
            chosen = {LATEST: series.latest, SUM: series.total}
            values[name] = chosen.get(series.aggregation, series.total / series.count)
            if series.aggregation == HISTOGRAM:
                values |= {f"{name} min": series.minimum, f"{name} max": series.maximum}
        return {name: value if math.isfinite(value) else None for name, value in values.items()}

    def _add(self, name: str, part: _Series) -> None:
        if (series := self._series.setdefault(name, part)) is not part:
            series.count += part.count
            series.total += part.total
            series.minimum = min(series.minimum, part.minimum)
            series.maximum = max(series.maximum, part.maximum)
            series.latest = part.latest
