"""The numbers that a method reports. They stay on the device until the update is over."""

import math

from torch import Tensor

# By name: single numbers.
Logged = dict[str, list[Tensor | float]]
Statistics = dict[str, float | None]


def log(logged: Logged, name: str, value: Tensor | float) -> None:
    """Add a number, or a tensor's mean."""
    number = value.detach().float().mean() if isinstance(value, Tensor) else float(value)
    logged.setdefault(name, []).append(number)


def take_means(logged: Logged) -> Statistics:
    """Empty `logged`, and return each name's mean, or None where that is not finite."""
    means = {name: sum(map(float, values)) / len(values) for name, values in logged.items()}
    logged.clear()
    return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
