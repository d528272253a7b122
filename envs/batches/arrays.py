"""Turns a batch's nested observations and actions into checked NumPy arrays, and back."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from envs.step_checks import LARGEST_FLOAT32, BreachError

# The keys that lead through a space's dicts and tuples to one array.
Path = tuple[str | int, ...]
# One player's observations or actions: an array [games, ...] for each path.
Leaves = dict[Path, np.ndarray]


def is_tensor(value: Any) -> bool:
    """Return whether a value is one of torch's tensors. Whoever made one has imported torch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def checked_array(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return finite numbers of this shape, from any library and device, or raise `BreachError`."""
    if is_tensor(value):
        is_half = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16.
        value = (value.float() if is_half else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise BreachError(f"it has {value!r:.60} as {name}, not an array of the shape {shape}")
    if array.shape != shape:
        raise BreachError(f"{name} must have the shape {shape}, not {array.shape}")
    if array.dtype.kind == "f" and not float(abs(array).max(initial=0)) <= LARGEST_FLOAT32:
        raise BreachError(f"there is NaN, infinity or more than float32 can hold in {name}")
    return array


def checked_leaves(value: Any, space: gym.Space, rows: tuple[int, ...], name: str) -> Leaves:
    """Return the arrays [*rows, ...] of a value that holds so many elements of a space."""
    leaves = {}
    for path, leaf in _leaves_of(space):
        own, part = name + "".join(f"[{key!r}]" for key in path), value
        for key in path:
            if not _has(part, key):
                raise BreachError(f"there is no {own}, though the space has it")
            part = part[key]
        array = leaves[path] = checked_array(part, (*rows, *(leaf.shape or ())), own)
        if not _can_hold(leaf, array):
            raise BreachError(
                f"the values of {own} run from {array.min():g} to {array.max():g}, which the "
                f"space {leaf} cannot hold"
            )
    return leaves


def nested(space: gym.Space, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """Return the leaves inside the dicts and tuples that the space has."""
    if isinstance(space, gym.spaces.Dict):
        return {key: nested(part, leaves, (*path, key)) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(nested(part, leaves, (*path, index)) for index, part in enumerate(space))
    return leaves[path]


def row_of(space: gym.Space, leaves: Leaves, game: int) -> Any:
    """Return a copy of one game's element of the space."""
    return nested(space, {path: array[game].copy() for path, array in leaves.items()})


def stacked(space: gym.Space, rows: list[Any], name: str) -> Leaves:
    """Return the leaves of these elements of a space, one for each game."""
    each = [checked_leaves(row, space, (), name) for row in rows]
    return {path: np.stack([own[path] for own in each]) for path in each[0]}


def merged(chosen: np.ndarray, these: list[Leaves], others: list[Leaves]) -> list[Leaves]:
    """Return each player's leaves, from `these` for the `chosen` games and else from `others`."""
    return [
        {path: np.where(chosen, own[path].T, rest[path].T).T for path in own}
        for own, rest in zip(these, others, strict=True)
    ]


def _leaves_of(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, gym.Space]]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from _leaves_of(part, (*path, key))
    else:
        yield path, space


def _has(container: Any, key: str | int) -> bool:
    if isinstance(container, tuple | list):
        return key in range(len(container))
    return isinstance(container, Mapping) and key in container


def _can_hold(space: gym.Space, array: np.ndarray) -> bool:
    """As in a single game, a `Box` may be outside its bounds unless it holds pixels."""
    low: Any
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        low = space.start
        high = low + (space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
    elif isinstance(space, gym.spaces.MultiBinary):
        low, high = 0, 2
    elif space.dtype == np.uint8 != array.dtype:
        low, high = 0, 256
    else:
        return True
    return bool(((array >= low) & (array < high) & (array % 1 == 0)).all())
