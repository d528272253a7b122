"""The final window: the episodes behind a run's final means, its `best` weights and its rank.

It holds the episodes of the last tenth of the env steps, so it grows with the run, and lags a run
that is still improving by only a twentieth. It keeps sums over blocks of whole updates. About a
dozen blocks are enough, however long the run is.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from harness.metrics.episodes import EVERYONE, RETURN, as_statistics, values_in
from harness.metrics.records import Block, FinalMeans, Measures, Sums, WindowData
from harness.spec.blocks.criteria import BEHAVIOUR, ELO

# The window is one part in so many of the env steps, and a block is one in so many of the window.
_PARTS = 10
# An `assured` value lies so many standard errors below the mean.
_CAUTION = 2


class Score(NamedTuple):
    """A mean over the window. Only a return over two episodes or more has a standard error."""

    mean: float | None
    standard_error: float | None
    episodes: int


def assured(mean: float | None, standard_error: float | None) -> float | None:
    """Return the value by which weights are ranked, so that luck in a short window does not win."""
    return None if mean is None else mean - _CAUTION * (standard_error or 0)


def empty_window(env_steps: int) -> WindowData:
    """Return a window that takes the episodes which end after these env steps."""
    return {"since": env_steps, "until": env_steps, "longest_update": 0, "blocks": []}


def extended(
    window: WindowData, episodes: Sequence[Mapping[str, Measures]], env_steps: int, least: int
) -> WindowData:
    """Return the window after an update that ends at `env_steps`. The old one is unchanged.

    `episodes` are the update's, each with its metrics by player. The window spans at least the
    longest update, and reaches as far back for each player as it takes to hold `least` episodes.
    """
    span = (env_steps - window["since"]) / _PARTS
    longest = max(window["longest_update"], env_steps - window["until"])
    blocks = list(window["blocks"])
    if episodes:
        rows: dict[str, list[Measures]] = {}
        for episode in episodes:
            for player, row in episode.items():
                rows.setdefault(player, []).append(row)
        players = {player: _sums_of(own) for player, own in rows.items()}
        began = window["until"]
        if blocks and env_steps - blocks[-1]["since"] <= span / _PARTS:
            last = blocks.pop()
            began = last["since"]
            for player, sums in last["players"].items():
                players[player] = _joined(sums, players[player]) if player in players else sums
        blocks.append({"since": began, "until": env_steps, "players": players})
    blocks = _trimmed(blocks, env_steps - max(span, longest), least)
    return {**window, "until": env_steps, "longest_update": longest, "blocks": blocks}


def score(window: WindowData, metric: str, player: str) -> Score:
    """Return a player's mean of one metric."""
    parts = _parts(window, player)
    count = sum(part["episodes"] for part in parts)
    defined = sum(part["counts"].get(metric, 0) for part in parts)
    if not (divisor := count if metric.startswith(BEHAVIOUR) else defined):
        return Score(None, None, count)
    mean = math.fsum(part["totals"].get(metric, 0.0) for part in parts) / divisor
    if metric != RETURN or count < 2:
        return Score(mean, None, count)
    return Score(mean, _spread(parts) / math.sqrt(count * (count - 1)), count)


def final_means(window: WindowData, player: str = EVERYONE) -> FinalMeans:
    """Return a player's means of all metrics, with the return's error and its episodes."""
    names = {name for part in _parts(window, player) for name in part["totals"]}
    mean = functools.partial(_mean, window, player)
    earned = score(window, RETURN, player)
    means: FinalMeans = {
        **as_statistics(mean, names, player),
        "return_standard_error": earned.standard_error,
        "return_episodes": earned.episodes,
    }
    if player != EVERYONE and (rating := mean(ELO)) is not None:
        means["elo"] = rating
    return means


def _mean(window: WindowData, player: str, metric: str) -> float | None:
    return score(window, metric, player).mean


def _parts(window: WindowData, player: str) -> list[Sums]:
    return [block["players"][player] for block in window["blocks"] if player in block["players"]]


def _trimmed(blocks: Sequence[Block], start: float, least: int) -> list[Block]:
    """Drop what ended by `start`, except for the players who then had too few episodes."""
    kept: list[Block] = []
    later: dict[str, int] = {}
    for block in reversed(blocks):
        if block["until"] <= start:
            needed = {p: sums for p, sums in block["players"].items() if later.get(p, 0) < least}
            block = {**block, "players": needed}
        for player, sums in block["players"].items():
            later[player] = later.get(player, 0) + sums["episodes"]
        if block["players"]:
            kept.append(block)
    return kept[::-1]


def _sums_of(rows: Sequence[Measures]) -> Sums:
    columns = {name: values_in(rows, name) for name in sorted(set().union(*rows))}
    totals = {name: math.fsum(column) for name, column in columns.items()}
    mean = totals[RETURN] / len(rows)
    return {
        "episodes": len(rows),
        "totals": totals,
        "counts": {name: len(column) for name, column in columns.items()},
        "spread": math.hypot(*(value - mean for value in columns[RETURN])),
    }


def _joined(first: Sums, second: Sums) -> Sums:
    totals, counts = dict(first["totals"]), dict(first["counts"])
    for name, total in second["totals"].items():
        totals[name] = totals.get(name, 0.0) + total
        counts[name] = counts.get(name, 0) + second["counts"][name]
    episodes = first["episodes"] + second["episodes"]
    return {
        "episodes": episodes,
        "totals": totals,
        "counts": counts,
        "spread": _spread([first, second]),
    }


def _spread(parts: Iterable[Sums]) -> float:
    """Return the `spread` of the parts together, from that within them and that between them."""
    sizes, totals, within = zip(
        *((part["episodes"], part["totals"][RETURN], part["spread"]) for part in parts), strict=True
    )
    mean = math.fsum(totals) / sum(sizes)
    between = (math.sqrt(n) * (total / n - mean) for n, total in zip(sizes, totals, strict=True))
    return math.hypot(*within, *between)
