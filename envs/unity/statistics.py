"""What a game reports through its `StatsRecorder`, gathered in constant space."""

import math
from dataclasses import dataclass

MEAN, LATEST, SUM, HISTOGRAM = range(4)


@dataclass
class _Series:
    aggregation: int
    count: int
    total: float
    least: float
    most: float
    latest: float


class GameStatistics:
    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}

    def add(self, name: str, value: float, aggregation: int) -> None:
        self._add(name, _Series(aggregation, 1, value, value, value, value))

    def take_from(self, other: "GameStatistics") -> None:
        """Empties the other one."""
        series, other._series = other._series, {}  # noqa: SLF001
        for name, part in series.items():
            self._add(name, part)

    def values(self) -> dict[str, float | None]:
        """Each as the game asks. A histogram gives three, and what is not finite is None."""
        values = {}
        for name, series in self._series.items():
            chosen = {LATEST: series.latest, SUM: series.total}
            values[name] = chosen.get(series.aggregation, series.total / series.count)
            if series.aggregation == HISTOGRAM:
                values |= {f"{name} min": series.least, f"{name} max": series.most}
        return {name: value if math.isfinite(value) else None for name, value in values.items()}

    def _add(self, name: str, part: _Series) -> None:
        if (series := self._series.setdefault(name, part)) is not part:
            series.count += part.count
            series.total += part.total
            series.least, series.most = min(series.least, part.least), max(series.most, part.most)
            series.latest = part.latest
