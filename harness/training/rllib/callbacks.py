"""Picks out what users' callbacks have logged from RLlib's metrics."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

_NOT_THE_USERS = {"timers", "episode_return_mean", "episode_len_mean"}


def users_metrics(logged: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the finite numbers that users' callbacks logged, in the runners or in the trainer."""
    found: dict[str, Any] = {}
    for name, value in logged.items():
        if name == "env_runners":
            found |= users_metrics(value)
        elif name not in _NOT_THE_USERS:
            found |= finite_numbers({name: value})
    return found


def finite_numbers(logged: Mapping[Any, Any]) -> dict[str, Any]:
    """Return nested mappings with only their finite numbers, as JSON can hold them."""
    found: dict[str, Any] = {}
    for name, value in logged.items():
        if isinstance(value, Mapping) and (inner := finite_numbers(value)):
            found[str(name)] = inner
        elif isinstance(value, numbers.Real) and math.isfinite(value):
            found[str(name)] = float(value)
    return found
