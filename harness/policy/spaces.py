"""Gymnasium spaces as flat lists of parts, which turn into arrays and are stored as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from pydantic import BaseModel, ConfigDict

from envs.description import ACTION_MASK

# The largest float32 is a common way to write "no bound".
NO_BOUND = 1e30


class Part(BaseModel):
    """One array inside an observation or an action."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # The keys that lead to it, and whether each is a dict's or a tuple's.
    path: tuple[str | int, ...] = ()
    containers: tuple[Literal["dict", "tuple"], ...] = ()
    kind: Literal["numbers", "pixels", "choices", "mask"]
    shape: tuple[int, ...]
    dtype: str
    # Choices: how many each element has, and the lowest one.
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    # Numbers in an action: each element's bounds. None is unbounded.
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()

    @property
    def name(self) -> str:
        return "/".join(["observation", *map(str, self.path)])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        """[height, width, channels]"""
        return self.kind in ("numbers", "pixels") and len(self.shape) == 3

    @property
    def is_table(self) -> bool:
        """[rows, features]"""
        return self.kind == "numbers" and len(self.shape) == 2 and self.size > 0


def observation_parts(space: gym.Space, choices: int = 0) -> tuple[Part, ...]:
    """`choices` is the sum of the action's branch sizes, which is the length of a mask."""
    parts = []
    for place, leaf in _leaves(space, (), ()):
        is_array = isinstance(leaf, gym.spaces.Box | gym.spaces.MultiBinary)
        if is_array and choices and place["path"] == (ACTION_MASK,) and leaf.shape == (choices,):
            parts.append(Part(**place, kind="mask", shape=leaf.shape, dtype="float32"))
        elif isinstance(leaf, gym.spaces.Box | gym.spaces.MultiBinary):
            pixels = leaf.dtype == np.uint8 and bool(np.all(getattr(leaf, "high", 1) == 255))
            place["kind"], dtype = ("pixels", "uint8") if pixels else ("numbers", "float32")
            parts.append(Part(**place, shape=leaf.shape, dtype=dtype))
        else:
            parts.append(_choices(place, leaf, "observations"))
    return _not_empty(parts, "observation")


def action_parts(space: gym.Space) -> tuple[Part, ...]:
    parts = []
    for place, leaf in _leaves(space, (), ()):
        if not isinstance(leaf, gym.spaces.Box):
            parts.append(_choices(place, leaf, "actions"))
            continue
        if np.dtype(leaf.dtype).kind != "f":
            raise ValueError(f"{leaf} holds whole numbers. Use MultiDiscrete for such actions.")
        low, high = (
            tuple(float(bound) if np.isfinite(bound) else None for bound in bounds.flat)
            for bounds in (leaf.low, leaf.high)
        )
        dtype = str(leaf.dtype)
        parts.append(
            Part(**place, kind="numbers", shape=leaf.shape, dtype=dtype, low=low, high=high)
        )
    return _not_empty(parts, "action")


def stack_observations(parts: Sequence[Part], observations: Sequence[Any]) -> dict[str, np.ndarray]:
    """Copies of each part, as [agents, ...]."""
    arrays = {}
    for part in parts:
        values = observations
        for key in part.path:
            values = [value[key] for value in values]
        array = np.array(values, part.dtype)
        is_shaped = array.shape[1:] == part.shape
        arrays[part.name] = array if is_shaped else array.reshape(len(values), *part.shape)
    return arrays


class ActionCodec:
    """An action as one row of float32: the index chosen in each branch, then the numbers.

    A number is multiplied by `scale`, stretched from [-1, 1] if it has both bounds, and clipped.
    """

    def __init__(self, parts: Sequence[Part], scale: float = 1.0) -> None:
        self._parts = parts
        self.branches = [size for part in parts for size in part.sizes]
        self.continuous = sum(len(part.low) for part in parts)
        self.width = len(self.branches) + self.continuous
        self.logit_count = sum(self.branches) + 2 * self.continuous
        first = parts[0]
        self._is_discrete = first.kind == "choices" and not (first.path or first.shape)
        # By a part's path: the centre, the factor, and the lowest and highest values.
        self.bounds = {p.path: _bounds(p, scale) for p in parts if p.kind == "numbers"}

    def decode(self, rows: np.ndarray) -> list[Any]:
        """The environment's own form of each row."""
        if self._is_discrete:
            lowest = self._parts[0].starts[0]
            return [int(index) + lowest for (index,) in rows.tolist()]
        branch, number = 0, len(self.branches)
        columns = []
        for part in self._parts:
            if part.kind == "choices":
                values = rows[:, branch : branch + part.size] + part.starts
                branch += part.size
            else:
                centre, reach, low, high = self.bounds[part.path]
                values = np.clip(centre + reach * rows[:, number : number + part.size], low, high)
                number += part.size
            values = values.astype(part.dtype).reshape(len(rows), *part.shape)
            columns.append(values.tolist() if part.kind == "choices" and not part.shape else values)
        if not self._parts[0].path:
            return list(columns[0])
        return [
            _nest(list(zip(self._parts, row, strict=True))) for row in zip(*columns, strict=True)
        ]


def _bounds(part: Part, scale: float) -> tuple[np.ndarray, ...]:
    low = np.array([-np.inf if bound is None else bound for bound in part.low])
    high = np.array([np.inf if bound is None else bound for bound in part.high])
    bounded = (low > -NO_BOUND) & (high < NO_BOUND)
    bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return (top + bottom) / 2, scale * (top - bottom) / 2, low, high


def _nest(values: list[tuple[Part, Any]], depth: int = 0) -> Any:
    first, value = values[0]
    if len(first.path) == depth:
        return value
    groups: dict[Any, list[tuple[Part, Any]]] = {}
    for member in values:
        groups.setdefault(member[0].path[depth], []).append(member)
    nested = {key: _nest(members, depth + 1) for key, members in groups.items()}
    return nested if first.containers[depth] == "dict" else tuple(nested.values())


def _leaves(
    space: gym.Space, path: tuple[Any, ...], containers: tuple[str, ...]
) -> Iterator[tuple[dict[str, Any], gym.Space]]:
    if isinstance(space, gym.spaces.Dict):
        for key, member in space.spaces.items():
            yield from _leaves(member, (*path, key), (*containers, "dict"))
    elif isinstance(space, gym.spaces.Tuple):
        for index, member in enumerate(space.spaces):
            yield from _leaves(member, (*path, index), (*containers, "tuple"))
    else:
        yield {"path": path, "containers": containers}, space


def _choices(place: dict[str, Any], space: gym.Space, use: str) -> Part:
    sizes: Any
    starts: Any
    if isinstance(space, gym.spaces.Discrete):
        sizes, starts = space.n, space.start
    elif isinstance(space, gym.spaces.MultiDiscrete):
        sizes, starts = space.nvec, space.start
    elif isinstance(space, gym.spaces.MultiBinary):
        sizes, starts = np.full(space.shape, 2), np.zeros(space.shape, int)
    else:
        raise ValueError(
            f"{type(space).__name__} spaces cannot be {use}. Use Box, Discrete, MultiDiscrete "
            "or MultiBinary, alone or in a Dict or Tuple."
        )
    return Part(
        **place,
        kind="choices",
        shape=np.shape(sizes),
        dtype=str(space.dtype),
        sizes=tuple(np.ravel(sizes).tolist()),
        starts=tuple(np.ravel(starts).tolist()),
    )


def _not_empty(parts: list[Part], kind: str) -> tuple[Part, ...]:
    if not any(part.size for part in parts if part.kind != "mask"):
        raise ValueError(f"the {kind} space is empty.")
    return tuple(parts)
