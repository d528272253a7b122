"""Gymnasium spaces as flat lists of parts, which turn into arrays and are stored as JSON."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

from envs.description import ACTION_MASK

# The largest float32 is a common way to write "no bound".
NO_BOUND = 1e30

# In the game's form, which its space decides: a number, an array, or a dict or tuple of these.
Observation = Any
Action = Any


class Part(BaseModel):
    """One array inside an observation or an action."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # The keys that lead to it, and whether each is a dict's or a tuple's.
    path: tuple[str | int, ...] = ()
    containers: tuple[Literal["dict", "tuple"], ...] = ()
    # These values are stored. "numbers" are continuous, and "choices" are discrete.
    kind: Literal["numbers", "pixels", "choices", "mask"]
    shape: tuple[int, ...]
    dtype: str
    # For a discrete part: how many values each element has, and the lowest one.
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    # For a continuous part of an action: each element's bounds. None is unbounded.
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()

    @property
    def name(self) -> str:
        """The name of an observation's part among a network's inputs."""
        return "/".join(["observation", *map(str, self.path)])

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        """Whether it has the shape [height, width, channels]."""
        return self.kind in ("numbers", "pixels") and len(self.shape) == 3

    @property
    def is_entity_list(self) -> bool:
        """Whether it has the shape [entities, features]."""
        return self.kind == "numbers" and len(self.shape) == 2 and self.size > 0


def observation_parts(space: gym.Space, mask_size: int = 0) -> tuple[Part, ...]:
    """Return the parts of an observation space. Raise `ValueError` if no network can take it.

    `mask_size` is the length that an action mask must have: the sum of the action's branch sizes.
    """
    parts = []
    for place, leaf in _leaves(space, (), ()):
        is_array = isinstance(leaf, gym.spaces.Box | gym.spaces.MultiBinary)
        is_mask = mask_size and place["path"] == (ACTION_MASK,) and leaf.shape == (mask_size,)
        if is_array and is_mask:
            parts.append(Part(**place, kind="mask", shape=(mask_size,), dtype="float32"))
        elif isinstance(leaf, gym.spaces.Box | gym.spaces.MultiBinary):
            pixels = leaf.dtype == np.uint8 and bool(np.all(getattr(leaf, "high", 1) == 255))
            place["kind"], dtype = ("pixels", "uint8") if pixels else ("numbers", "float32")
            parts.append(Part(**place, shape=leaf.shape, dtype=dtype))
        else:
            parts.append(_discrete_part(place, leaf, "observations"))
    names = [part.name for part in parts]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two parts of the observation have the name {twice[0]}. Rename a key.")
    return _not_empty(parts, "observation")


def action_parts(space: gym.Space) -> tuple[Part, ...]:
    """Return the parts of an action space. Raise `ValueError` if no network can act in it."""
    parts = []
    for place, leaf in _leaves(space, (), ()):
        if not isinstance(leaf, gym.spaces.Box):
            parts.append(_discrete_part(place, leaf, "actions"))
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


def stack_observations(
    parts: Sequence[Part], observations: Sequence[Observation]
) -> dict[str, np.ndarray]:
    """Return a copy of each part of these observations as [agents, *part.shape], by its name."""
    arrays = {}
    for part in parts:
        values = observations
        for key in part.path:
            values = [value[key] for value in values]
        array = np.array(values, part.dtype)
        is_shaped = array.shape[1:] == part.shape
        arrays[part.name] = array if is_shaped else array.reshape(len(values), *part.shape)
    return arrays


def unstack_observations(parts: Sequence[Part], arrays: dict[str, np.ndarray]) -> list[Observation]:
    """Undo `stack_observations`."""
    rows = zip(*(arrays[part.name] for part in parts), strict=True)
    return [_nest(list(zip(parts, row, strict=True))) for row in rows]


def part_of(value: Any, part: Part) -> np.ndarray:
    """Return a part of an observation or an action, or raise `ValueError` if it does not fit.

    The message is the end of a sentence about the value.
    """
    at = "".join(f"[{key!r}]" for key in part.path)
    try:
        array = np.asarray(functools.reduce(operator.getitem, part.path, value))
    except (LookupError, TypeError, ValueError):
        raise ValueError(f" has no array at {at}" if at else " is no array") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{at} must hold numbers, not {repr(array.tolist())[:60]}")
    if array.squeeze().shape != tuple(size for size in part.shape if size != 1):
        hint = ", with its channels last" if part.is_image else ""
        raise ValueError(f"{at} must have the shape {part.shape}{hint}, not {array.shape}")
    array = array.reshape(part.shape)
    if not np.isfinite(array).all():
        raise ValueError(f"{at} holds NaN or infinity")
    is_whole = (array % 1 == 0).all() if array.dtype.kind == "f" else True
    if part.kind == "pixels":
        is_scaled = array.dtype.kind == "f" and array.max() == 1
        if is_scaled or not is_whole or array.min() < 0 or array.max() > 255:
            raise ValueError(
                f"{at} must hold whole numbers from 0 to 255, such as uint8 pixels, but it is "
                f"{array.dtype} from {array.min():.3g} to {array.max():.3g}"
            )
    if part.kind == "choices":
        indices = array.ravel() - np.array(part.starts)
        if not is_whole or (indices < 0).any() or (indices >= part.sizes).any():
            highest = (np.add(part.starts, part.sizes) - 1).squeeze().tolist()
            lowest = np.squeeze(part.starts).tolist()
            raise ValueError(
                f"{at} must be whole, from {lowest} to {highest}, not {array.tolist()}"
            )
    return array


class ActionCodec:
    """The layout of an action as one row of float32, and its conversion to the game's form.

    A row holds the index chosen in each discrete branch, then the continuous actions. Each of those
    is multiplied by `scale`, mapped from [-1, 1] to its bounds if it has both, and clipped.
    """

    def __init__(self, parts: Sequence[Part], scale: float = 1.0) -> None:
        self._parts = parts
        # The number of actions in each discrete branch, and the number of continuous actions.
        self.branches = [size for part in parts for size in part.sizes]
        self.continuous = sum(len(part.low) for part in parts)
        self.width = len(self.branches) + self.continuous
        self.logit_count = sum(self.branches) + 2 * self.continuous
        # The row that stands for the previous action when an episode begins.
        self.no_action = [-1] * len(self.branches) + [0] * self.continuous
        first = parts[0]
        self._is_discrete = first.kind == "choices" and not (first.path or first.shape)
        # By a part's path: the centre, the factor, and the lowest and highest values.
        self.bounds = {p.path: _bounds(p, scale) for p in parts if p.kind == "numbers"}

    def encode(self, action: Action) -> np.ndarray:
        """Return the row [width] that `decode` gives this action for. Raise as `part_of` does."""
        parts = [part_of(action, part).reshape(1, -1) for part in self._parts]
        return self.encode_parts(parts)[0]

    def encode_parts(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Return rows [n, width] for the game's values of each part, which are [n, part.size]."""
        discrete, continuous = [], []
        for part, values in zip(self._parts, parts, strict=True):
            if part.kind == "choices":
                discrete.append(values - np.array(part.starts))
            else:
                centre, factor, _, _ = self.bounds[part.path]
                continuous.append((values - centre) / np.where(factor, factor, 1))
        return np.concatenate([*discrete, *continuous], axis=1).astype(np.float32)

    def limits(self) -> np.ndarray:
        """Return [2, continuous]: the lowest and highest values of a row that are not clipped."""
        limits = [
            (np.array([low, high]) - centre) / np.where(factor, factor, 1)
            for centre, factor, low, high in self.bounds.values()
        ]
        return np.concatenate([np.zeros((2, 0)), *limits], axis=1, dtype=np.float32)

    def decode(self, rows: np.ndarray) -> list[Action]:
        """Return each of `rows` [agents, width] as an element of the game's action space."""
        if self._is_discrete:
            lowest = self._parts[0].starts[0]
            return [int(index) + lowest for (index,) in rows.tolist()]
        columns = [
            values.tolist() if part.kind == "choices" and not part.shape else values
            for part, values in zip(self._parts, self.decode_parts(rows), strict=True)
        ]
        if not self._parts[0].path:
            return list(columns[0])
        return [
            _nest(list(zip(self._parts, row, strict=True))) for row in zip(*columns, strict=True)
        ]

    def decode_parts(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the game's values [n, *part.shape] of each part, for `rows` [n, width]."""
        discrete_at = 0
        continuous_at = len(self.branches)
        parts = []
        for part in self._parts:
            if part.kind == "choices":
                values = rows[:, discrete_at : discrete_at + part.size] + part.starts
                discrete_at += part.size
            else:
                centre, factor, low, high = self.bounds[part.path]
                unscaled = rows[:, continuous_at : continuous_at + part.size]
                values = np.clip(centre + factor * unscaled, low, high)
                continuous_at += part.size
            parts.append(values.astype(part.dtype).reshape(len(rows), *part.shape))
        return parts


def _bounds(part: Part, scale: float) -> tuple[np.ndarray, ...]:
    """Return a continuous part's centre, factor, lowest and highest values, each [part.size]."""
    low = np.array([-np.inf if bound is None else bound for bound in part.low])
    high = np.array([np.inf if bound is None else bound for bound in part.high])
    bounded = (low > -NO_BOUND) & (high < NO_BOUND)
    bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return (top + bottom) / 2, scale * (top - bottom) / 2, low, high


def _nest(values: list[tuple[Part, Any]], depth: int = 0) -> Action:
    """Return the parts' values inside the dicts and tuples that their paths go through."""
    first, value = values[0]
    if len(first.path) == depth:
        return value
    groups: dict[str | int, list[tuple[Part, Any]]] = {}
    for item in values:
        groups.setdefault(item[0].path[depth], []).append(item)
    nested = {key: _nest(inner, depth + 1) for key, inner in groups.items()}
    return nested if first.containers[depth] == "dict" else tuple(nested.values())


def _leaves(
    space: gym.Space, path: tuple[str | int, ...], containers: tuple[str, ...]
) -> Iterator[tuple[dict[str, Any], gym.Space]]:
    """Yield each space that is no container, with its `Part.path` and `Part.containers`."""
    if isinstance(space, gym.spaces.Dict):
        for key, item in space.spaces.items():
            yield from _leaves(item, (*path, key), (*containers, "dict"))
    elif isinstance(space, gym.spaces.Tuple):
        for index, item in enumerate(space.spaces):
            yield from _leaves(item, (*path, index), (*containers, "tuple"))
    else:
        yield {"path": path, "containers": containers}, space


def _discrete_part(place: dict[str, Any], space: gym.Space, use: str) -> Part:
    sizes: ArrayLike
    starts: ArrayLike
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
