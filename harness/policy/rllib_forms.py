"""Spaces and logits in the forms that RLlib's modules have. Nothing here imports Ray."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from harness.policy.spaces import ActionCodec, Part, unstack_observations


def nested(parts: Sequence[Part], value_of: Callable[[Part], Any]) -> Any:
    """Return a value for each part, inside the dicts and tuples that the game has them in."""
    rows: dict[str, Any] = {part.name: [value_of(part)] for part in parts}
    return unstack_observations(parts, rows)[0]


def space_of(parts: Sequence[Part]) -> gym.Space:
    """Return the space that has these parts. Those of an observation have lost their bounds."""
    return _as_space(nested(parts, _leaf_space))


def logit_columns(actions: Sequence[Part]) -> list[int]:
    """Return the place among our logits of each of RLlib's.

    We have all branches, then all means, then all log deviations. RLlib has one part after another,
    by their sorted keys, and a continuous one has its means and then its log deviations.
    """
    codec = ActionCodec(actions)
    discrete, continuous = 0, sum(codec.branches)
    columns = {}
    for part in actions:
        if part.kind == "choices":
            columns[part.path] = [*range(discrete, discrete := discrete + sum(part.sizes))]
        else:
            means = range(continuous, continuous := continuous + part.size)
            columns[part.path] = [*means, *(each + codec.continuous for each in means)]
    return [column for path in sorted(columns) for column in columns[path]]


def space_to_data(space: gym.Space) -> Any:
    """Return a space as data for `encode_state`. RLlib's own form needs pickle to be read."""
    if isinstance(space, gym.spaces.Dict):
        return "Dict", [[(key, space_to_data(each)) for key, each in space.items()]], {}
    if isinstance(space, gym.spaces.Tuple):
        return "Tuple", [list(map(space_to_data, space))], {}
    if isinstance(space, gym.spaces.Box):
        bounds = [b.flat[0] if np.unique(b).size == 1 else b for b in (space.low, space.high)]
        return "Box", [*bounds, space.shape, str(space.dtype)], {}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return "MultiDiscrete", [space.nvec, str(space.dtype)], {"start": space.start}
    if isinstance(space, gym.spaces.Discrete):
        return "Discrete", [space.n], {"start": space.start}
    assert isinstance(space, gym.spaces.MultiBinary)
    return "MultiBinary", [space.n], {}


def space_from_data(data: Any) -> gym.Space:
    """Undo `space_to_data`."""
    kind, arguments, options = data
    if kind == "Dict":
        return gym.spaces.Dict([(key, space_from_data(each)) for key, each in arguments[0]])
    if kind == "Tuple":
        return gym.spaces.Tuple(map(space_from_data, arguments[0]))
    leaves = (gym.spaces.Box, gym.spaces.MultiDiscrete, gym.spaces.Discrete, gym.spaces.MultiBinary)
    return {each.__name__: each for each in leaves}[kind](*arguments, **options)


def _leaf_space(part: Part) -> gym.Space:
    dtype = np.dtype(part.dtype).type
    if part.kind == "choices" and not part.shape:
        return gym.spaces.Discrete(part.sizes[0], start=part.starts[0])
    if part.kind == "choices":
        sizes, starts = (np.reshape(each, part.shape) for each in (part.sizes, part.starts))
        return gym.spaces.MultiDiscrete(sizes, start=starts)
    if part.low:
        low, high = (
            np.array([absent if each is None else each for each in bounds], dtype)
            for bounds, absent in ((part.low, -np.inf), (part.high, np.inf))
        )
        return gym.spaces.Box(low.reshape(part.shape), high.reshape(part.shape), dtype=dtype)
    least, most = {"pixels": (0, 255), "mask": (0, 1)}.get(part.kind, (-np.inf, np.inf))
    return gym.spaces.Box(least, most, part.shape, dtype)


def _as_space(spaces: Any) -> gym.Space:
    if isinstance(spaces, dict):
        return gym.spaces.Dict([(key, _as_space(each)) for key, each in spaces.items()])
    return gym.spaces.Tuple(map(_as_space, spaces)) if isinstance(spaces, tuple) else spaces
