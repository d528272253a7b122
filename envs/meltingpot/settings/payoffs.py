"""Checks a matrix game's changed payoffs, and changes the settings that depend on them."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from envs.errors import EnvSetupError
from envs.meltingpot.components import arguments_of

_INTERVALS = "resultIndicatorColorIntervals"
_ROWS, _COLUMNS = "matrix", "columnPlayerMatrix"
_CHANGE_REWARDS = ("rewardMultiplier", "zeroInitialInventory", "disallowUnreadyInteractions")
_COLOURS = 5
# A reward is a weighted mean of payoffs, which rounding can push just past them.
_MARGIN = 1e-6


def fit_payoffs(
    simulation: Mapping[str, Any], stock: Mapping[str, Any], changes: Mapping[str, Any]
) -> None:
    """Keep a symmetric game symmetric, and give every possible reward a colour, in place.

    `simulation` is `stock` after the `changes`. Melting Pot crashes on a reward with no colour.
    """
    changed = {argument for arguments in changes.values() for argument in arguments}
    games = arguments_of("TheMatrix", simulation)
    if not games or not changed & {_ROWS, _COLUMNS, _INTERVALS, *_CHANGE_REWARDS}:
        return
    (game,) = games
    zappers = arguments_of("GameInteractionZapper", simulation)
    size = zappers[0]["numResources"]
    (before,) = arguments_of("TheMatrix", stock)
    was_symmetric = np.array_equal(np.transpose(before[_ROWS]), before.get(_COLUMNS, ()))
    if was_symmetric and _COLUMNS not in changed:
        game[_COLUMNS] = _square(_ROWS, game[_ROWS], size).T.tolist()
    payoffs = [_square(name, game[name], size) for name in (_ROWS, _COLUMNS) if name in game]
    rewards = np.multiply.outer([each.get("rewardMultiplier", 1) for each in zappers], payoffs)
    low, high = float(rewards.min()), float(rewards.max())
    if game.get("zeroInitialInventory") and not game.get("disallowUnreadyInteractions"):
        low, high = min(low, 0), max(high, 0)  # An empty inventory earns nothing.
    # With one of each resource in an inventory, the highest payoff is never reached.
    reaches_high = game.get("zeroInitialInventory") or low == high
    if _covers(game[_INTERVALS], low, high + _MARGIN if reaches_high else high):
        return
    if _INTERVALS in changed:
        raise EnvSetupError(
            f"components: TheMatrix.{_INTERVALS} must be up to {_COLOURS} pairs [from, below] "
            f"that hold every reward from {low:g} to {high:g}. Leave it out to have them fitted."
        )
    edges = np.linspace(low - _MARGIN, high + _MARGIN, _COLOURS + 1).tolist()
    game[_INTERVALS] = list(itertools.pairwise(edges))


def _square(name: str, rows: Any, size: int) -> np.ndarray:
    if len(rows) != size or any(len(row) != size for row in rows) or not np.isfinite(rows).all():
        raise EnvSetupError(
            f"components: TheMatrix.{name} must be {size} rows of {size} finite numbers, "
            f"as GameInteractionZapper.numResources is {size}."
        )
    return np.array(rows, float)


def _covers(intervals: Any, low: float, high: float) -> bool:
    """Return whether the half-open intervals leave no gap from `low` to below `high`."""
    if len(intervals) > _COLOURS or any(len(each) != 2 for each in intervals):
        return False
    for start, end in sorted(map(tuple, intervals)):
        if start <= low < end:
            low = end
    return low >= high
